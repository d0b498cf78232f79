"""`lesion expert`: what an expert or a family does on a run's atlas text."""
