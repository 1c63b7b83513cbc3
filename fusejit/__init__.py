"""Fused CPU and CUDA kernels, with gradients, for NumPy functions."""
