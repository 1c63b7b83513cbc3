"""Turning graphs into programs that allocate buffers and launch kernels."""
