"""Triton kernels. None waits for the device, none depends on the mask, and Triton caches each on disk."""
