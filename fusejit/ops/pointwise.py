"""Ops whose result at a position depends only on their inputs at that position."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fusejit.compile_thread import imported
from fusejit.ir import Array, Cotangent, DType, Namespace, Node, Op, Terms, Type, Value, apply
from fusejit.ir.verifier import require
from fusejit.ops.sources import Const, const, constant_of, full_like
from fusejit.ops.views import Broadcast, broadcast

BOOL = np.dtype(np.bool_)

# Rough costs, in simple instructions, that the fusion pass weighs against memory traffic.
CHEAP, DIVISION, TRANSCENDENTAL, SPECIAL = 1, 6, 20, 60

Rule = Callable[..., Any]


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def is_differentiable(dtype: DType) -> bool:
    return dtype.kind == "c" or is_float(dtype)


class Pointwise(Op):
    """All inputs have the shape of the result."""

    cost = CHEAP

    def result_dtype(self, *dtypes: DType) -> DType:
        return dtypes[-1]

    def derivative(self, position: int) -> Rule | None:
        """`rule(g, y, *inputs)` gives the input's gradient, or None if it is zero. None: there is no rule."""
        return None

    def identity(self, *inputs: Value) -> Value | None:
        """`simplified`, for what is particular to this op."""
        return None

    def infer(self, *inputs: Value) -> Sequence[Type]:
        require(len({x.shape for x in inputs}) == 1, "the operands of an elementwise op have one shape")
        return [(inputs[0].shape, self.result_dtype(*[x.dtype for x in inputs]))]

    def simplified(self, *inputs: Value) -> Value | None:
        shape = inputs[0].shape
        if all(isinstance(x.op, Const) for x in inputs):
            with np.errstate(all="ignore"):
                folded = self.evaluate(np, *[np.asarray(constant_of(x)) for x in inputs])
            return const(folded, self.result_dtype(*[x.dtype for x in inputs]), shape)
        if all(isinstance(x.op, Const | Broadcast) for x in inputs):
            small = np.broadcast_shapes(*[x.operands[0].shape for x in inputs if x.operands])
            if small != shape:
                shrunk = [
                    x.op.over(small) if isinstance(x.op, Const) else broadcast(x.operands[0], small)
                    for x in inputs
                ]
                return broadcast(apply(self, *shrunk), shape)
        return self.identity(*inputs)

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        gradients: list[Cotangent | None] = [None] * len(node.inputs)
        for position, x in enumerate(node.inputs):
            if wanted[position]:
                rule = self.derivative(position)
                if rule is None:
                    return super().pullback(node, g, wanted)
                if (result := rule(g.value, node.output, *node.inputs)) is not None:
                    gradient = g.derived(result)
                    gradients[position] = gradient._replace(value=cast(gradient.value, x.dtype))
        return gradients


class Elementwise(Pointwise):
    """A row of the table in `fusejit.ops.elementwise`. Calling it applies it to operands of one dtype."""

    def __init__(
        self,
        function: np.ufunc | str,
        *,
        cost: int = CHEAP,
        vjp: Rule | Sequence[Rule | None] | None = None,
        result: DTypeLike | None = None,
        reference: Callable[..., Array] | None = None,
        identity: Callable[..., Value | None] | None = None,
    ) -> None:
        """`function` is NumPy's ufunc, or a name: of a SciPy function, unless `reference` is given."""
        self.function = function
        self.cost = cost
        self.rules = [vjp] if callable(vjp) else list(vjp or ())
        self.result: DType | None = None if result is None else np.dtype(result)
        self.reference = reference
        self.shortcut = identity
        ELEMENTWISE[self.name] = self

    @property
    def name(self) -> str:
        return self.function if isinstance(self.function, str) else self.function.__name__

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Value | float) -> Value:
        values = [x for x in operands if isinstance(x, Value)]
        shape = np.broadcast_shapes(*[x.shape for x in values])
        dtype = values[-1].dtype
        return apply(
            self, *[broadcast(x, shape) if isinstance(x, Value) else const(x, dtype, shape) for x in operands]
        )

    def result_dtype(self, *dtypes: DType) -> DType:
        if self.result is not None:
            return self.result
        return dtypes[1] if self.name == "where" else dtypes[0]

    def derivative(self, position: int) -> Rule | None:
        return self.rules[position] if self.rules else None

    def identity(self, *inputs: Value) -> Value | None:
        return self.shortcut(*inputs) if self.shortcut else None

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        if self.reference:
            result = self.reference(xp, *arrays)
        else:
            result = getattr(special(xp) if isinstance(self.function, str) else xp, self.name)(*arrays)
        return xp.asarray(result, self.result_dtype(*[array.dtype for array in arrays]))


ELEMENTWISE: dict[str, Elementwise] = {}


def special(xp: Namespace) -> Namespace:
    return imported("scipy.special" if xp is np else "cupyx.scipy.special")


@dataclass(frozen=True)
class Cast(Pointwise):
    """Between real dtypes, as `astype`."""

    dtype: DType

    def result_dtype(self, *dtypes: DType) -> DType:
        return self.dtype

    def derivative(self, position: int) -> Rule:
        return lambda g, y, x: g

    def identity(self, *inputs: Value) -> Value | None:
        return inputs[0] if inputs[0].dtype == self.dtype else None

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return arrays[0].astype(self.dtype)


@dataclass(frozen=True)
class Bitcast(Pointwise):
    """Between real dtypes of one width, as `view`. Not to bool."""

    dtype: DType

    def result_dtype(self, *dtypes: DType) -> DType:
        require(dtypes[0].itemsize == self.dtype.itemsize, "bitcast keeps the width")
        return self.dtype

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return arrays[0].view(self.dtype)


@dataclass(frozen=True)
class ConstantPower(Pointwise):
    """A float to an exponent that the kernel is specialised on."""

    exponent: float

    @property
    def name(self) -> str:
        return "power"

    @property
    def cost(self) -> int:  # type: ignore[override]
        return CHEAP if self.exponent in (2, 3, 4) else DIVISION * 2

    def derivative(self, position: int) -> Rule:
        return lambda g, y, x: g * (self.exponent * x ** (self.exponent - 1))

    def identity(self, *inputs: Value) -> Value | None:
        (x,) = inputs
        return x if self.exponent == 1 else full_like(x, 1) if self.exponent == 0 else None

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        (x,) = arrays
        shortcut = {2: xp.square, 0.5: xp.sqrt, -1: xp.reciprocal}.get(self.exponent)
        return shortcut(x) if shortcut else xp.power(x, x.dtype.type(self.exponent))


def is_small_exponent(exponent: float) -> bool:
    """Whole and half numbers have cheap forms; any other exponent stays a launch argument."""
    return math.isfinite(exponent) and abs(exponent) <= 16 and 2 * exponent == int(2 * exponent)


@dataclass(frozen=True)
class Complex(Pointwise):
    """`(real, imaginary)`. Kernels only move complex numbers; their arithmetic is written on the parts.

    The cotangent of a complex value holds the gradients of its two parts.
    """

    def result_dtype(self, *dtypes: DType) -> DType:
        return np.result_type(dtypes[0], np.complex64)

    def derivative(self, position: int) -> Rule:
        return lambda g, y, re, im: apply(Part(position), g)

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        result = xp.empty(arrays[0].shape, self.result_dtype(arrays[0].dtype))
        result.real, result.imag = arrays
        return result


@dataclass(frozen=True)
class Part(Pointwise):
    """The real (0) or imaginary (1) part."""

    which: int

    @property
    def name(self) -> str:
        return ("real", "imag")[self.which]

    def result_dtype(self, *dtypes: DType) -> DType:
        return np.finfo(dtypes[0]).dtype

    def derivative(self, position: int) -> Rule:
        return lambda g, y, z: make_complex(*[g, full_like(g, 0)][:: -1 if self.which else 1])

    def identity(self, *inputs: Value) -> Value | None:
        (z,) = inputs
        return z.operands[self.which] if isinstance(z.op, Complex) else None

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return arrays[0].imag if self.which else arrays[0].real


def make_complex(re: Value, im: Value) -> Value:
    return apply(Complex(), re, im)


def parts(z: Value) -> tuple[Value, Value]:
    if z.dtype.kind != "c":
        return z, full_like(z, 0)
    return apply(Part(0), z), apply(Part(1), z)


def partwise(function: Callable[..., Value], *operands: Value) -> Value:
    """Apply a function that treats the two parts of a complex number separately."""
    if operands[0].dtype.kind != "c":
        return function(*operands)
    real, imaginary = zip(*map(parts, operands), strict=True)
    return make_complex(function(*real), function(*imaginary))


def cast(x: Value, to: DTypeLike) -> Value:
    dtype: DType = np.dtype(to)
    if x.dtype == dtype:
        return x
    if dtype.kind == "c":
        return make_complex(*[cast(part, np.finfo(dtype).dtype) for part in parts(x)])
    if x.dtype.kind == "c":
        re, im = parts(x)
        return cast(re, BOOL) | cast(im, BOOL) if dtype == BOOL else cast(re, dtype)
    return apply(Cast(dtype), x)
