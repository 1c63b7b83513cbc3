"""What users call: `jit`, the derivatives, and loops and branches on traced values."""
