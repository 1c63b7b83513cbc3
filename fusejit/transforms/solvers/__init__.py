"""SciPy's solvers on a compiled function, and their derivatives. Importing a module registers its solvers."""

from fusejit.transforms.solvers import integrals, odes, roots

__all__ = ["integrals", "odes", "roots"]
