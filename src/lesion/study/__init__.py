"""What the user asked for: the study file, its sources, the items."""
