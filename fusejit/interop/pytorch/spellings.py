"""How operators and NumPy's names meet tensors when nothing is compiled."""

from __future__ import annotations

import operator

import numpy as np

from fusejit.tracing.trace import Function

NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}  # PyTorch takes them too

_SAME_NAME = "add sub mul matmul pow neg abs eq ne lt le gt ge"
# The method of a tensor that each operator means.
OPERATORS: dict[Function, str] = {
    **{getattr(operator, name): name for name in _SAME_NAME.split()},
    **{operator.truediv: "div", operator.floordiv: "floor_divide", operator.mod: "remainder"},
    **{operator.and_: "bitwise_and", operator.or_: "bitwise_or", operator.xor: "bitwise_xor"},
    **{operator.lshift: "bitwise_left_shift", operator.rshift: "bitwise_right_shift"},
    **{operator.invert: "bitwise_not", operator.pos: "clone"},
}
# A NumPy scalar on the left of an operator calls the ufunc.
UFUNC_OPERATORS: dict[np.ufunc, Function] = {
    **{np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.power: operator.pow},
    **{np.divide: operator.truediv, np.floor_divide: operator.floordiv, np.remainder: operator.mod},
    **{np.bitwise_and: operator.and_, np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor},
    **{np.left_shift: operator.lshift, np.right_shift: operator.rshift},
    **{np.less: operator.lt, np.less_equal: operator.le, np.equal: operator.eq, np.not_equal: operator.ne},
    **{np.greater: operator.gt, np.greater_equal: operator.ge},
}

_KEEPING = """
argmax argmin argpartition argsort around array_split choose clip compress cumprod cumsum delete ediff1d fix
hsplit imag insert nonzero real repeat reshape round searchsorted split squeeze swapaxes take transpose vsplit
"""
_KEEPING_LINALG = "cholesky eigh inv lstsq pinv qr solve svd"
# Like ufuncs, these give tensors for a tensor. NumPy's other functions give arrays.
KEEP_TENSORS = {getattr(np, name) for name in _KEEPING.split()}
KEEP_TENSORS |= {getattr(np.linalg, name) for name in _KEEPING_LINALG.split()}
ARRAYS_AMONG_RESULTS: dict[Function, tuple[int, ...]] = {
    np.linalg.eigh: (0,),
    np.linalg.svd: (1,),
    np.linalg.lstsq: (2, 3),
}
