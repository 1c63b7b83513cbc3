"""Gradients compared with finite differences."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fusejit import ops, tree
from fusejit.api import jvp, vjp
from fusejit.errors import TraceError
from fusejit.tracing.trace import current_trace

# A larger array is perturbed in this many groups of elements, and the worst group element by element.
MOST_PROBES = 512

Reals: TypeAlias = NDArray[np.floating]
OnReals: TypeAlias = Callable[..., list[Reals]]


class Mismatch(NamedTuple):
    excess: float  # the error as a multiple of its tolerance
    argument: int
    elements: range
    computed: float
    estimated: float


def worst_of(mismatches: Iterable[Mismatch]) -> Mismatch:
    return max(mismatches, key=lambda mismatch: mismatch.excess)


def check_grad(f: Callable[..., object], *args: object, order: int = 1) -> None:
    """Compare the derivatives of `f` at `args`, up to `order`, with finite differences.

    Every float in `args` is checked, and `f` may return any nest of arrays. Forward mode is checked too,
    where `f` has one. Raises `AssertionError` with the element that is furthest off.
    """
    if order < 1:
        raise ValueError(f"order must be at least 1, not {order}")
    leaves, structure = tree.flatten(args)
    paths = structure.paths("args")
    # A complex number is checked as its two parts.
    parts = [
        (k, part)
        for k, leaf in enumerate(leaves)
        if is_inexact(leaf)
        for part in ((".real", ".imag") if np.iscomplexobj(leaf) else ("",))
    ]
    if not parts:
        raise TypeError("check_grad needs at least one floating-point argument")

    def on_real_arrays(*arrays: Reals) -> list[Reals]:
        trace = current_trace()
        user_function = f if trace is None else trace.substitute(f)
        given = [leaf if trace is None else trace.substitute(leaf) for leaf in leaves]
        for (k, part), array in zip(parts, arrays, strict=True):
            given[k] = given[k] + 1j * array if part == ".imag" else np.copy(array)
        results = [y for y in tree.leaves_of(user_function(*structure.unflatten(given))) if is_inexact(y)]
        return [part for y in results for part in ((y.real, y.imag) if np.iscomplexobj(y) else (y,))]

    point = [np.array(np.imag(leaves[k]) if part == ".imag" else np.real(leaves[k])) for k, part in parts]
    function: OnReals = on_real_arrays
    rng = np.random.default_rng(0)
    for current in range(1, order + 1):
        with warnings.catch_warnings():
            # A zero derivative is checked like any other.
            warnings.filterwarnings("ignore", "the result does not depend on", UserWarning)
            comparison = Comparison(function, point, rng)
            worst = worst_of(map(comparison.worst_in, range(len(point))))
        if worst.excess > 1:
            k, part = parts[worst.argument]
            index = [int(i) for i in np.unravel_index(worst.elements[0], point[worst.argument].shape)]
            raise AssertionError(
                f"the derivative of order {current} is wrong at {paths[k]}{part}{index or ''}: "
                f"computed {worst.computed:.9g}, but finite differences give {worst.estimated:.9g}"
            )
        for (k, part), mismatch in zip(parts, comparison.forward_mismatches(), strict=False):
            if mismatch.excess > 1:
                raise AssertionError(
                    f"the derivative of order {current} is wrong in forward mode, along {paths[k]}{part}: "
                    f"computed {mismatch.computed:.9g}, but the gradient gives {mismatch.estimated:.9g}"
                )
        function = comparison.gradient


def is_inexact(leaf: object) -> bool:
    return isinstance(leaf, float | complex) or (hasattr(leaf, "dtype") and ops.is_differentiable(leaf.dtype))


def precision(arrays: Sequence[Reals]) -> float:
    """The spacing of the coarsest dtype at 1."""
    dtypes = [np.asarray(array).dtype for array in arrays]
    return max(2.0**-7 if dtype.name == "bfloat16" else float(np.finfo(dtype).eps) for dtype in dtypes)


class Comparison:
    """The gradient of a weighted sum of a function's results, beside differences taken in float64."""

    def __init__(self, function: OnReals, point: Sequence[Reals], rng: np.random.Generator) -> None:
        self.function, self.rng = function, rng
        self.given = point
        self.point = [array.astype(np.float64) for array in point]
        results = function(*point)
        if not results:
            raise TypeError("check_grad needs a function with a floating-point result")
        # Few bits, so that every dtype holds them exactly. One result keeps its own gradient.
        is_scalar = sum(map(np.size, results)) == 1
        self.weights = weights = [
            np.ones(np.shape(y))
            if is_scalar
            else rng.integers(16, 48, np.shape(y)) * rng.choice([-1, 1], np.shape(y)) / 32
            for y in results
        ]

        def gradient(*arrays: Reals) -> list[Reals]:
            outputs, pullback = vjp(function, *arrays)
            return list(
                pullback([np.asarray(w, np.result_type(y)) for w, y in zip(weights, outputs, strict=True)])
            )

        self.gradient: OnReals = gradient
        self.computed = [np.asarray(part, np.float64).reshape(-1) for part in gradient(*point)]
        self.rounding = precision(function(*self.point))
        self.tolerance = max(precision([*point, *results]) ** 0.5, 1e-6)

    def forward_mismatches(self) -> Iterator[Mismatch]:
        """For each argument, a tangent along a random direction, against the gradient."""
        for argument, (x, gradient) in enumerate(zip(self.given, self.computed, strict=True)):
            direction = self.rng.choice([-1.0, 1.0], x.shape)
            tangents = [direction if k == argument else None for k in range(len(self.given))]
            try:
                moved = jvp(self.function, self.given, tangents)[1]
            except TraceError:  # a custom rule that is not linear
                return
            terms = np.concatenate([np.ravel(w * y) for w, y in zip(self.weights, moved, strict=True)])
            computed, expected = float(terms.sum()), float(gradient @ np.ravel(direction))
            allowed = self.tolerance * (np.abs(terms).sum() + np.abs(gradient).sum() + self.rounding**0.5)
            error = abs(computed - expected)
            excess = error / allowed if math.isfinite(error) else math.inf
            yield Mismatch(excess, argument, range(x.size), computed, expected)

    def worst_in(self, argument: int) -> Mismatch:
        elements = range(self.point[argument].size)
        worst = Mismatch(0, argument, elements, 0, 0)
        while elements:
            groups = [elements[k::MOST_PROBES] for k in range(min(len(elements), MOST_PROBES))]
            worst = worst_of(self.probe(argument, group) for group in groups)
            if len(worst.elements) == 1 or worst.excess <= 1:
                break
            elements = worst.elements
        return worst

    def probe(self, argument: int, elements: range) -> Mismatch:
        """Compare along a direction that moves only `elements`."""
        x, gradient = self.point[argument].reshape(-1), self.computed[argument]
        direction = self.rng.choice([-1.0, 1.0], len(elements)) * (len(elements) > 1) + (len(elements) == 1)
        computed, own = float(gradient[elements] @ direction), float(np.abs(x[elements]).max())
        # The second, smaller step is for an element close to the edge of the function's domain.
        for scale in (max(own, min(float(np.abs(x).max()), 1.0)) or 1.0, own or 1.0):
            step = scale * self.rounding ** (1 / 3)
            (near, noise), (far, _) = (
                self.difference(argument, elements, direction, h) for h in (step, 2 * step)
            )
            estimated = near + (near - far) / 3
            if abs(near - far) <= noise + 1e-3 * abs(near):
                break
        typical = float(np.median(np.nan_to_num(np.abs(gradient[:: -(-gradient.size // MOST_PROBES)]))))
        allowed = self.tolerance * (abs(estimated) + typical) + abs(near - far) + noise
        error = abs(computed - estimated)
        excess = 0.0 if error == 0 else error / allowed if math.isfinite(error) and allowed else math.inf
        return Mismatch(excess, argument, elements, computed, estimated)

    def difference(
        self, argument: int, elements: range, direction: Reals, step: float
    ) -> tuple[float, float]:
        """A central difference, and a bound on what rounding adds to it."""
        sides = []
        for sign in (1, -1):
            arrays = list(self.point)
            arrays[argument] = arrays[argument].copy()
            arrays[argument].reshape(-1)[elements] += sign * step * direction
            with np.errstate(all="ignore"):
                sides.append([np.asarray(y, np.float64) for y in self.function(*arrays)])
        change = size = 0.0
        for weight, above, below in zip(self.weights, *sides, strict=True):
            moved = above != below
            change += float(weight[moved] @ (above[moved] - below[moved]))
            size += float(np.abs(above[moved]).sum()) or float(
                np.abs(above[np.isfinite(above)]).max(initial=0)
            )
        return change / (2 * step), 16 * self.rounding * size / step
