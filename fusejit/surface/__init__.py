"""NumPy's and SciPy's functions, methods and operators, on tracers."""
