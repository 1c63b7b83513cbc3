"""numba.cuda kernels, run through CuPy or the PTX emulator."""
