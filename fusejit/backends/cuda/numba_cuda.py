"""Every import of numba-cuda and NVIDIA's tools. Importing this module takes about a second."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

import numpy as np

from fusejit.backends.cuda.availability import INSTALL_ADVICE

# numba-cuda 0.30 registers an overload of np.row_stack, which NumPy 2.5 no longer has.
_lacks_row_stack = not hasattr(np, "row_stack")
if _lacks_row_stack:
    np.row_stack = lambda arrays: np.vstack(arrays)  # type: ignore[attr-defined,assignment,misc,unused-ignore]
try:
    import numba.cuda.np.arrayobj  # noqa: F401
    from cuda.pathfinder import load_nvidia_dynamic_lib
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

__all__ = ["assembler", "cuda", "intrinsic", "types"]


def assembler() -> str:
    """The ptxas that came with the compiler. An older one would reject its PTX."""
    compiler = Path(load_nvidia_dynamic_lib("nvvm").abs_path)
    found = shutil.which("ptxas", path=os.pathsep.join(str(root / "bin") for root in compiler.parents[1:4]))
    if found is None:
        raise RuntimeError(f"CUDA's assembler, ptxas, is not installed beside {compiler}. {INSTALL_ADVICE}")
    return found
