"""Complex functions for a GPU, on the two real parts, so that they fuse.

They match NumPy to a few ulp of the modulus. Infinities and the sides of branch cuts are C99's.
`exp2`, `expm1` and `log1p` are NumPy's own formulas, and `power` is CuPy's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from fusejit import ops
from fusejit.ir import Graph, Node, Value, rewrite
from fusejit.ops import complex_forms, make_complex, parts, ufuncs, where
from fusejit.ops.elementwise import LN2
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


def _log_modulus(a: Value, b: Value) -> Value:
    info, large = np.finfo(a.dtype), ufuncs.maximum(abs(a), abs(b))
    scale = where(
        large > info.max / 4, 0.5, where(large < info.tiny * 4, 2.0**info.nmant, ops.full_like(a, 1))
    )
    return ufuncs.log(ufuncs.hypot(a * scale, b * scale)) - ufuncs.log(scale)


def log(a: Value, b: Value) -> Parts:
    large, small = ufuncs.maximum(abs(a), abs(b)), ufuncs.minimum(abs(a), abs(b))
    near = 0.5 * ufuncs.log1p((large - 1) * (large + 1) + small * small)
    return where((large > 0.6) & (large < 2), near, _log_modulus(a, b)), ufuncs.arctan2(b, a)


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


def _arcsine_parts(a: Value, b: Value) -> Parts:
    """Where `arcsin(a + ib)` is `u + iv`: `a / tan(u)` and `abs(v)`.

    By Kahan's method, from the roots of `1 - z` and `1 + z`, in which nothing cancels.
    """
    x, y, far = abs(a), abs(b), 1 / np.finfo(a.dtype).eps
    (p, q), (r, s) = sqrt(1 - x, y), sqrt(1 + x, y)
    is_far = (x > far) | (y > far)
    height = where(is_far, _log_modulus(x, y) + LN2, ufuncs.arcsinh(p * s + q * r))
    return where(ufuncs.equal(a, 0), 1, where(is_far, y, p * r + q * s)), height


def arcsin(a: Value, b: Value) -> Parts:
    across, height = _arcsine_parts(a, b)
    return ufuncs.arctan2(a, across), ufuncs.copysign(height, b)


def arccos(a: Value, b: Value) -> Parts:
    across, height = _arcsine_parts(a, b)
    return ufuncs.arctan2(across, a), -ufuncs.copysign(height, b)


def arccosh(a: Value, b: Value) -> Parts:
    across, height = _arcsine_parts(a, b)
    return height, ufuncs.copysign(ufuncs.arctan2(across, a), b)


def arctanh(a: Value, b: Value) -> Parts:
    x, y, eps = abs(a), abs(b), np.finfo(a.dtype).eps
    is_far, modulus = (x > 1 / eps) | (y > 1 / eps), ufuncs.hypot(x, y)
    re = 0.25 * ufuncs.log1p(4 * x / ((1 - x) * (1 - x) + y * y))
    re = where(ufuncs.equal(x, 1) & (y < eps), 0.5 * (LN2 - ufuncs.log(y)), re)
    re = where(ufuncs.isinf(modulus) | ufuncs.equal(x, 0), 0, where(is_far, x / modulus / modulus, re))
    im = where(
        is_far & ~ufuncs.isnan(modulus + y),
        math.pi / 2,
        0.5 * ufuncs.arctan2(2 * y, (1 - x) * (1 + x) - y * y),
    )
    return ufuncs.copysign(re, a), ufuncs.copysign(im, b)


def exp2(a: Value, b: Value) -> Parts:
    return parts(complex_forms.exp(make_complex(a * LN2, b * LN2)))


def expm1(a: Value, b: Value) -> Parts:
    half = ufuncs.sin(0.5 * b)
    return ufuncs.expm1(a) * ufuncs.cos(b) - 2 * half * half, ufuncs.exp(a) * ufuncs.sin(b)


def log1p(a: Value, b: Value) -> Parts:
    return ufuncs.log(ufuncs.hypot(1 + a, b)), ufuncs.arctan2(b, 1 + a)


def power(a: Value, b: Value, c: Value, d: Value) -> Parts:
    w = make_complex(c, d)
    return parts(where(ufuncs.equal(w, 0), 1, complex_forms.exp(w * make_complex(*log(a, b)))))


def _mirrored(function: Callable[[Value, Value], Parts]) -> Callable[[Value, Value], Parts]:
    """`-i * function(i * z)`, for an odd function that keeps conjugates."""

    def form(a: Value, b: Value) -> Parts:
        im, re = function(b, a)
        return re, im

    return form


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


FORMS: dict[str, Callable[..., Parts]] = {
    **{form.__name__: form for form in (sqrt, log, log1p, exp2, expm1, sinh, cosh, tanh)},
    **{form.__name__: form for form in (arcsin, arccos, arccosh, arctanh)},
    "power": power,
    "arcsinh": _mirrored(arcsin),
    "arctan": _mirrored(arctanh),
    "sin": _turned(sinh),
    "tan": _turned(tanh),
    "cos": lambda a, b: cosh(-b, a),
    "log2": _in_base(2),
    "log10": _in_base(10),
}


def in_real_parts(graph: Graph, for_numpy: bool) -> Graph:
    """A power magnifies the last bit of a logarithm, so only NumPy can give NumPy's arrays its result."""
    names = FORMS.keys() - {"power"} if for_numpy else FORMS.keys()

    def is_complex_call(node: Node) -> bool:
        return isinstance(node.op, UfuncCall) and node.op.name in names and node.output.dtype.kind == "c"

    def copy(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if not is_complex_call(node):
            return node.on(inputs)
        return [make_complex(*FORMS[node.op.name](*[part for z in inputs for part in parts(z)]))]

    return rewrite(graph, copy) if any(map(is_complex_call, graph.nodes)) else graph
