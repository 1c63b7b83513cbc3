"""Stand-ins for SciPy's sparse matrices, factorisations and interpolants."""
