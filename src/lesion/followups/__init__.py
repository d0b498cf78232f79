"""Experiments on a finished run. None of them is registered."""
