"""Find families by searching atlas text. Start at `discover.py`."""
