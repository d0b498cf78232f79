"""Faster stand-ins for parts of a model."""
