"""Kernels and layers for what MLX's CUDA build runs slowly."""
