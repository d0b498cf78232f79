"""The typed documents of a run."""
