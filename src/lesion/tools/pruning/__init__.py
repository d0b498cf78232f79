"""`lesion prune`: a checkpoint without some experts, for stock transformers. Start at `prune.py`."""
