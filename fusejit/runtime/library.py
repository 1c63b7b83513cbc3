"""Calls to NumPy or CuPy between kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusejit.ir import Array, Host, Node


def library_call(node: Node, host: Host) -> Callable[..., Any]:
    """The op as a function whose results kernels may assume to be row-major, and write over."""
    evaluate, xp = node.op.bind(host), host.xp
    dtypes = [value.dtype for value in node.outputs]

    def may_share(a: Array, b: Array) -> bool:
        are_owners = xp is np and a.base is None and b.base is None
        return a is b or (not are_owners and xp.may_share_memory(a, b))

    def call(*arrays: Array) -> Any:
        with np.errstate(all="ignore"):
            results = evaluate(*arrays)
        taken = list(arrays)
        for result, dtype in zip(
            results if isinstance(results, tuple | list) else [results], dtypes, strict=True
        ):
            array = xp.asarray(result, dtype, order="C")
            shared = any(may_share(array, other) for other in taken)
            taken.append(array.copy() if shared or (xp is np and not array.flags.writeable) else array)
        return taken[-1] if len(dtypes) == 1 else taken[len(arrays) :]

    return call
