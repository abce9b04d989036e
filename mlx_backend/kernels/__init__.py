"""Turns functions written in MLX operations into kernels, and runs them on any device."""
