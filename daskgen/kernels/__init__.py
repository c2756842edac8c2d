"""Compiled kernels, which take and return NumPy arrays."""
