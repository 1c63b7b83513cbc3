"""Every import of numba-cuda and NVIDIA's tools. Importing this module takes about a second."""

from __future__ import annotations

import numpy as np

from fusejit.backends.cuda.availability import INSTALL_ADVICE

# numba-cuda 0.30 registers an overload of np.row_stack, which NumPy 2.5 no longer has.
_lacks_row_stack = not hasattr(np, "row_stack")
if _lacks_row_stack:
    np.row_stack = lambda arrays: np.vstack(arrays)  # type: ignore[attr-defined,assignment,misc,unused-ignore]
try:
    import numba.cuda.np.arrayobj  # noqa: F401
    from cuda.bindings import nvjitlink
    from numba import cuda
    from numba.cuda import types
    from numba.cuda.extending import intrinsic
except ImportError as error:
    raise ImportError(
        f"CUDA kernels are compiled by numba-cuda, which does not import ({error}). {INSTALL_ADVICE}"
    ) from error
finally:
    if _lacks_row_stack:
        delattr(np, "row_stack")

__all__ = ["cuda", "intrinsic", "nvjitlink", "types"]
