"""Complex functions for a GPU, on the two real parts, so that they fuse.

They match NumPy to a few ulp of the modulus. Infinities and the sides of branch cuts are C99's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from fusejit import ops
from fusejit.ir import Graph, Node, Value, rewrite
from fusejit.ops import make_complex, parts, ufuncs, where
from fusejit.ops.ufunc_calls import UfuncCall

Parts = tuple[Value, Value]


def sqrt(a: Value, b: Value) -> Parts:
    info, largest = np.finfo(a.dtype), ufuncs.maximum(abs(a), abs(b))
    # By a power of four, so that the modulus neither overflows nor loses digits among the subnormals.
    root_scale = where(
        largest > info.max / 4, 0.5, where(largest < info.tiny * 4, 2.0**info.nmant, ops.full_like(a, 1))
    )
    x, y = a * root_scale * root_scale, b * root_scale * root_scale
    larger = ufuncs.sqrt((abs(x) + ufuncs.hypot(x, y)) * 0.5) / root_scale
    smaller = where(ufuncs.equal(largest, 0), 0, abs(b) / (2 * larger))
    re, im = where(a >= 0, larger, smaller), where(a >= 0, smaller, larger)
    return where(ufuncs.isinf(b), math.inf, re), ufuncs.copysign(where(ufuncs.isinf(b), math.inf, im), b)


def log(a: Value, b: Value) -> Parts:
    info, large, small = np.finfo(a.dtype), ufuncs.maximum(abs(a), abs(b)), ufuncs.minimum(abs(a), abs(b))
    scale = where(
        large > info.max / 4, 0.5, where(large < info.tiny * 4, 2.0**info.nmant, ops.full_like(a, 1))
    )
    far = ufuncs.log(ufuncs.hypot(a * scale, b * scale)) - ufuncs.log(scale)
    near = 0.5 * ufuncs.log1p((large - 1) * (large + 1) + small * small)
    return where((large > 0.6) & (large < 2), near, far), ufuncs.arctan2(b, a)


def _hyperbolic(a: Value, even: Value, odd: Value) -> Parts:
    """`cosh(a) * even` and `sinh(a) * odd`. A large `a` is applied in two halves, lest it overflow alone."""
    is_large, half = abs(a) > math.log(np.finfo(a.dtype).max) - 1, ufuncs.exp(0.5 * abs(a))
    return (
        where(is_large, 0.5 * half * even * half, ufuncs.cosh(a) * even),
        where(is_large, ufuncs.copysign(0.5 * half, a) * odd * half, ufuncs.sinh(a) * odd),
    )


def sinh(a: Value, b: Value) -> Parts:
    im, re = _hyperbolic(a, ufuncs.sin(b), ufuncs.cos(b))
    has_no_angle = ~ufuncs.isfinite(b) & (ufuncs.equal(a, 0) | ufuncs.isinf(a))
    return where(has_no_angle, where(ufuncs.isinf(a), math.inf, a), re), where(ufuncs.equal(b, 0), b, im)


def cosh(a: Value, b: Value) -> Parts:
    re, im = _hyperbolic(a, ufuncs.cos(b), ufuncs.sin(b))
    is_real = ufuncs.equal(b, 0) | (ufuncs.equal(a, 0) & ~ufuncs.isfinite(b))
    zero = ufuncs.copysign(ops.full_like(a, 0), a) * ufuncs.copysign(ops.full_like(a, 1), b)
    return where(ufuncs.isinf(a) & ~ufuncs.isfinite(b), math.inf, re), where(is_real, zero, im)


def tanh(a: Value, b: Value) -> Parts:
    sine, cosine, stretch = ufuncs.sin(b), ufuncs.cos(b), ufuncs.sinh(a)
    below = stretch * stretch + cosine * cosine
    is_large, decay = abs(a) > -math.log(np.finfo(a.dtype).eps) / 2 + 2, ufuncs.exp(-abs(a))
    is_flat = is_large & (ufuncs.isfinite(b) | ufuncs.isinf(a))
    re = where(is_flat, ufuncs.copysign(ops.full_like(a, 1), a), stretch * ufuncs.cosh(a) / below)
    im = where(is_large, 4 * sine * cosine * decay * decay, sine * cosine / below)
    im = where(ufuncs.isinf(a) & ~ufuncs.isfinite(b), 0, im)
    return where(ufuncs.equal(a, 0), a, re), where(ufuncs.equal(b, 0), b, im)


def _turned(function: Callable[[Value, Value], Parts]) -> Callable[[Value, Value], Parts]:
    """`-i * function(i * z)`"""

    def form(a: Value, b: Value) -> Parts:
        re, im = function(-b, a)
        return im, where(ufuncs.isinf(b) & ~ufuncs.isfinite(a) & ufuncs.isinf(re), math.inf, -re)

    return form


def _in_base(base: float) -> Callable[[Value, Value], Parts]:
    def form(a: Value, b: Value) -> Parts:
        re, im = log(a, b)
        return re * (1 / math.log(base)), im * (1 / math.log(base))

    return form


FORMS: dict[str, Callable[[Value, Value], Parts]] = {
    **{form.__name__: form for form in (sqrt, log, sinh, cosh, tanh)},
    "sin": _turned(sinh),
    "tan": _turned(tanh),
    "cos": lambda a, b: cosh(-b, a),
    "log2": _in_base(2),
    "log10": _in_base(10),
}


def in_real_parts(graph: Graph) -> Graph:
    def form_of(node: Node) -> Callable[[Value, Value], Parts] | None:
        is_complex = isinstance(node.op, UfuncCall) and node.output.dtype.kind == "c"
        return FORMS.get(node.op.name) if is_complex else None

    def copy(node: Node, inputs: list[Value]) -> Sequence[Value]:
        return (
            node.on(inputs) if (form := form_of(node)) is None else [make_complex(*form(*parts(inputs[0])))]
        )

    return rewrite(graph, copy) if any(map(form_of, graph.nodes)) else graph
