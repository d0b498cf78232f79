"""Sufficiency: keep only some experts a layer for an axis. Start at `running.py`."""
