"""`lesion try`: an intervention beside the baseline, with no study. Start at `run.py`."""
