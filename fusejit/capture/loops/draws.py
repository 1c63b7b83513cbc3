"""Draws inside a rolled loop: NumPy's own samplers, on a copy of the generator."""

from __future__ import annotations

import contextlib
import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.backends.cpu.generators import (
    BINOMIAL,
    KNOWN_BITS,
    LEGACY_NORMAL,
    packed,
    same_state,
    state_of,
    take_state,
)
from fusejit.capture.environment import Environment
from fusejit.capture.foreign import Proxied, Trust
from fusejit.expansion.windows import Window
from fusejit.forks import renewed_lock
from fusejit.ir import Array, DType, Value
from fusejit.nests.scalars import FLOAT64, integer
from fusejit.nests.statements import Draw, For, Variable
from fusejit.ops.sources import INDEX
from fusejit.plans.journal import Journal, StreamMark
from fusejit.plans.steps import constant
from fusejit.rolling.builder import NestBuilder, flag
from fusejit.rolling.mixed import as_one_type, number_type
from fusejit.surface.functions.support import static
from fusejit.tracing.conversion import asarray, value_of
from fusejit.tracing.locations import user_line
from fusejit.tracing.nesting import RaisedInLoop
from fusejit.tracing.trace import refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap

# Samplers of positive parameters, which have no gradient here.
POSITIVE = {
    **{"standard_gamma": ("shape",), "beta": ("a", "b"), "chisquare": ("df",), "standard_t": ("df",)},
    **{"poisson": ("lam",), "weibull": ("a",), "pareto": ("a",), "standard_cauchy": ()},
}
LARGEST_PARAMETER = 1e18
CONTENDED = "another thread draws from the generator of a compiled loop. Give each thread its own."
_ending = renewed_lock()


class Sampler:
    """Its methods are named and signed as the generator's."""

    def __init__(self, nest: NestBuilder, is_legacy: bool) -> None:
        self.nest, self.is_legacy = nest, is_legacy

    def drawn(
        self, name: str, size: Any, *parameters: Value, dtype: DType = FLOAT64, kind: Kind = Kind.PYTHON
    ) -> Any:
        nest = self.nest
        if any(x.shape or nest.trace.scopes.is_differentiated(x) for x in parameters):
            raise refuse("a draw inside a loop cannot have this parameter.")
        result = Value((), dtype)
        if size is None:
            nest.emit(Draw(result, name, parameters))
            return wrap(result, kind)
        window, outside = Window.fresh(np.broadcast_shapes(static(size)), dtype), nest.here
        loop = For(Value((), INDEX), integer(count := math.prod(window.shape)), [], max(count, 1))
        nest.emit(loop)
        nest.enter(loop, loop.body, outside)
        nest.emit(Draw(result, name, parameters))
        nest.store(window._replace(extents=(), strides=(), offset=loop.index), result)
        nest.move(outside)
        return wrap(nest.load(window), Kind.ARRAY)

    def moved(
        self, standard: Callable[[Any], Any], size: Any, move: Callable[..., Any], *parameters: Any
    ) -> Any:
        arrays = [asarray(x).astype(np.float64, casting="safe") for x in parameters]
        shape = np.broadcast_shapes(*[x.shape for x in arrays], () if size is None else static(size))
        if size is not None and shape != np.broadcast_shapes(static(size)):
            raise ValueError("the size does not fit the parameters")
        result = move(standard(None if size is None and not shape else shape), *arrays)
        return wrap(value_of(result), Kind.PYTHON if size is None and not shape else Kind.ARRAY)

    def check(self, ok: Any) -> None:
        self.nest.doubt(ops.reduce(np.bitwise_and, value_of(ok)), "a parameter of a draw is out of range.")

    def scaled(self, z: Any, scale: Any) -> Any:
        self.check(np.isnan(scale) | ~np.signbit(scale))
        return scale * z

    def random(self, size: Any = None) -> Any:
        return self.drawn("random_standard_uniform", size)

    random_sample = random

    def rand(self, *shape: Any) -> Any:
        return self.random(shape or None)

    def standard_normal(self, size: Any = None) -> Any:
        return self.drawn(LEGACY_NORMAL if self.is_legacy else "random_standard_normal", size)

    def randn(self, *shape: Any) -> Any:
        return self.standard_normal(shape or None)

    def standard_exponential(self, size: Any = None) -> Any:
        if not self.is_legacy:
            return self.drawn("random_standard_exponential", size)
        return self.moved(self.random, size, lambda u: -np.log(1.0 - u))

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return self.moved(
            self.standard_normal, size, lambda z, loc, scale: loc + self.scaled(z, scale), loc, scale
        )

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        return self.moved(
            self.standard_normal, size, lambda z, m, s: np.exp(m + self.scaled(z, s)), mean, sigma
        )

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        return self.moved(self.standard_exponential, size, self.scaled, scale)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        def spread(u: Any, low: Any, high: Any) -> Any:
            self.check(np.isfinite(high - low) & (high >= low))
            return low + (high - low) * u

        return self.moved(self.random, size, spread, low, high)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
        return self.moved(lambda size: self.positive("standard_gamma", shape, size), size, self.scaled, scale)

    def integers(self, low: Any, high: Any = None, size: Any = None, *, endpoint: bool = False) -> Any:
        ends = (0, low) if high is None else (low, high)
        if not all((own := number_type(end)) and own[1].kind == "i" for end in ends):
            raise refuse("a draw inside a loop needs bounds that are integers.")
        first, last = value_of(ends[0], INDEX), value_of(ends[1], INDEX) - (not endpoint)
        width = mask = last - first
        self.check((last >= first) & (width >= 0))
        for shift in (1, 2, 4, 8, 16, 32):
            mask = mask | ops.ufuncs.right_shift(mask, shift)
        parameters = first, width, mask, ops.const(self.is_legacy, bool)
        kind = Kind.PYTHON if self.is_legacy else Kind.SCALAR
        return self.drawn("random_bounded_uint64", size, *parameters, dtype=INDEX, kind=kind)

    def randint(self, low: Any, high: Any = None, size: Any = None) -> Any:
        return self.integers(low, high, size)

    def choice(self, a: Any, size: Any = None, *, p: Any = None) -> Any:
        items = None if number_type(a) else asarray(a)
        count = a if items is None else len(items)
        if p is None:
            index = self.integers(count, size=size)
        else:
            weights = asarray(p, np.float64)
            totals = np.cumsum(weights)
            self.check((abs(totals[-1] - 1) < 1e-8) & np.all(weights >= 0) & (count == len(weights)))
            index = np.searchsorted(totals / totals[-1], self.random(size), side="right")
        return (
            items[index]
            if items is not None
            else index
            if size is not None
            else wrap(value_of(index), Kind.PYTHON)
        )

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        if self.is_legacy or not ((own := number_type(n)) and own[1].kind == "i"):
            raise refuse("binomial cannot be drawn inside a compiled loop in this way.")
        trials, chance = value_of(n, INDEX), value_of(p, FLOAT64)
        self.check((trials >= 0) & (chance >= 0) & (chance <= 1))
        return self.drawn(BINOMIAL, size, chance, trials, dtype=INDEX)

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        if self.is_legacy:
            raise refuse("laplace cannot be drawn inside a compiled loop in this way.")
        standard = lambda size: self.drawn("random_laplace", size, *[ops.const(x, FLOAT64) for x in (0, 1)])
        return self.moved(standard, size, lambda z, loc, scale: loc + self.scaled(z, scale), loc, scale)

    def multivariate_normal(self, mean: Any, cov: Any, size: Any = None) -> Any:
        centre, spread = asarray(mean).astype(np.float64, casting="safe"), asarray(cov, np.float64)
        if centre.ndim != 1 or spread.shape != centre.shape * 2:
            raise ValueError("mean and cov must be a vector and a square matrix of its length")
        shape = (*np.broadcast_shapes(() if size is None else static(size)), len(centre))
        z = self.standard_normal(shape).reshape(-1, len(centre))
        u, s, vh = np.linalg.svd(spread)
        self.check(np.isclose((vh.T * s) @ vh, spread, 1e-8, 1e-8))
        return (centre + z @ (np.sqrt(s)[:, None] * vh if self.is_legacy else (u * np.sqrt(s)).T)).reshape(
            shape
        )

    def permutation(self, x: Any) -> Any:
        items = None if number_type(x) else asarray(x)
        nest, count = self.nest, operator.index(x) if items is None else len(items)
        order, outside = Window.fresh((count,), INDEX), nest.here
        nest.store(order, ops.positions((count,), 0))
        loop = For(Value((), INDEX), integer(max(count - 1, 0)), [], max(count, 1))
        nest.emit(loop)
        nest.enter(loop, loop.body, outside)
        last, other = count - 1 - loop.index, Value((), INDEX)
        nest.emit(Draw(other, "random_interval", (last,)))
        places = [order._replace(extents=(), strides=(), offset=at) for at in (last, other)]
        for place, value in zip(places[::-1], [nest.load(place) for place in places], strict=True):
            nest.store(place, value)
        nest.move(outside)
        indices = wrap(nest.load(order), Kind.ARRAY)
        return indices if items is None else items[indices]

    def shuffle(self, x: Any) -> None:
        if type(x) is not Tracer or not x.shape:
            raise refuse("a compiled loop can shuffle only an array.")
        x[...] = self.permutation(x)

    def positive(self, name: str, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip((*POSITIVE[name], "size"), args, strict=False)) | kwargs
        if self.is_legacy or given.keys() - {"size"} != {*POSITIVE[name]}:
            raise refuse(f"{name} cannot be drawn inside a compiled loop in this way.")
        parameters = [value_of(given[key], FLOAT64) for key in POSITIVE[name]]
        for x in parameters:
            self.check((x >= 0 if name == "poisson" else x > 0) & (x < LARGEST_PARAMETER))
        return self.drawn(
            f"random_{name}", given.get("size"), *parameters, dtype=INDEX if name == "poisson" else FLOAT64
        )


METHODS = (
    *("random", "random_sample", "rand", "standard_normal", "randn", "standard_exponential", "normal"),
    *("lognormal", "exponential", "uniform", "gamma", "integers", "randint", "choice"),
    *("binomial", "laplace", "multivariate_normal", "permutation", "shuffle"),
)


def draw(
    nest: NestBuilder, generator: Proxied, name: str, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    sampler, label = Sampler(nest, type(generator.real) is np.random.RandomState), f"{generator.label}.{name}"
    is_other = nest.generator is not None and nest.generator.real is not generator.real
    if is_other or not nest.is_innermost or not all(x.differentiated for x in nest.trace.scopes.open[:-1]):
        raise refuse(
            f"a compiled loop can draw from one generator, and only in its own body; {label} is not that."
        )
    if state_of(generator.real)["bit_generator"] not in KNOWN_BITS or name not in (*METHODS, *POSITIVE):
        raise refuse(f"{label} cannot be drawn inside a compiled loop.")
    nest.generator, args = generator, as_one_type(tuple(args))
    kwargs = {key: as_one_type(value) for key, value in kwargs.items()}
    if name in POSITIVE:
        return sampler.positive(name, *args, **kwargs)
    try:
        inspect.signature(getattr(sampler, name)).bind(*args, **kwargs)
    except TypeError:
        raise refuse(f"{label} cannot be drawn inside a compiled loop with these arguments.") from None
    return getattr(sampler, name)(*args, **kwargs)


def _start(generator: Any) -> StreamMark:
    return StreamMark(packed(state_of(generator)), is_end=False)


def _end(generator: Any, start: StreamMark, state: Array) -> StreamMark:
    with _ending:
        start.is_void = not same_state(start.state, packed(state_of(generator)))
        if not start.is_void:
            take_state(generator, state)
    return StreamMark(state, is_end=True, is_void=start.is_void)


def _state_in(mark: StreamMark) -> Array:
    return mark.state


_start.makes_marks = _end.makes_marks = True  # type: ignore[attr-defined]


class Stream:
    """The generator that a nest draws from, if any."""

    def __init__(self, environment: Environment, nest: NestBuilder) -> None:
        self.trace, self.generator = environment.trace, nest.generator
        self.windows: list[Window] = []
        if self.generator is not None:
            environment.generators.note(self.generator.real)
            self.windows.append(Window.fresh(packed(state_of(self.generator.real)).shape, np.dtype(np.uint8)))

    def _effect(self, function: Callable[..., StreamMark], *items: object) -> Any:
        given = self.generator.slot or constant(self.generator.real)
        return self.trace.recording.host_call(
            function, [given, *items], self.generator.label, user_line(), True
        )

    def start(self) -> tuple[Value, Window] | None:
        if self.generator is None:
            return None
        recording = self.trace.recording
        if self.generator.trust is Trust.SEEDED:
            return ops.table(packed(state_of(self.generator.real))), self.windows[0]
        if not recording.journal.is_at_mark and (
            recording.journal.is_replaying or recording.journal.drawn_already()
        ):
            raise refuse("the call has made the draws of this loop already.")
        self.mark = self._effect(_start)
        return recording.bind(recording.call(_state_in, self.mark), (1,)), self.windows[0]

    def finish(self, results: Mapping[Variable, Value]) -> None:
        """The checks come first: a loop that fails is run again, and draws then."""
        for window in self.windows:
            if self.generator.trust is Trust.SEEDED:
                take_state(self.generator.real, self.trace.force(results[window.variable], is_lasting=True))
            else:
                end = self._effect(
                    _end, self.mark, *self.trace.evaluator.evaluate([results[window.variable]])
                )
                if self.trace.recording.guard(getattr, end, constant("is_void")):
                    self.trace.require(flag(False), lambda: RaisedInLoop(CONTENDED))


@contextlib.contextmanager
def catching_up(journal: Journal, generator: Any) -> Iterator[None]:
    """A rolled loop may have made this draw in an earlier try at the call. Then it is made again, aside."""
    stretch = journal.drawn_already()
    if stretch is None:
        yield
        return
    now = packed(state_of(generator))
    take_state(generator, stretch[0])
    try:
        with journal.inserting():
            yield
        stretch[0] = packed(state_of(generator))
    finally:
        take_state(generator, now)
