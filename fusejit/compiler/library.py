"""Calls to NumPy or CuPy between kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from fusejit.backends.device import NestHost
from fusejit.ir import Array, DType, Node, Op


class Binder(NestHost, Protocol):
    def bind(self, op: Op) -> Callable[..., Any]:
        """`op.bind`, or something quicker that gives the same."""


def library_call(node: Node, host: Binder) -> Callable[..., Any]:
    """The op as a function whose results kernels may assume to be row-major, and write over."""
    evaluate, xp = np.errstate(all="ignore")(host.bind(node.op)), host.xp
    dtypes = [value.dtype for value in node.outputs]

    def own(result: Any, dtype: DType, others: Sequence[Array]) -> Array:
        array = xp.asarray(result, dtype, order="C")
        is_owner = xp is np and array.base is None
        for other in others:
            if array is other or (
                not (is_owner and other.base is None) and xp.may_share_memory(array, other)
            ):
                return array.copy()
        return array.copy() if xp is np and not array.flags.writeable else array

    def call(*arrays: Array) -> Any:
        results = evaluate(*arrays)
        if len(dtypes) == 1:
            return own(results[0] if isinstance(results, tuple | list) else results, dtypes[0], arrays)
        taken = list(arrays)
        for result, dtype in zip(results, dtypes, strict=True):
            taken.append(own(result, dtype, taken))
        return taken[len(arrays) :]

    return call
