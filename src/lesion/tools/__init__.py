"""Whole commands beside the protocol."""
