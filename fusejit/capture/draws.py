"""Draws from NumPy's generators: steps of the plan, and differentiable in a location and a scale."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusejit.capture import pure_calls
from fusejit.capture.environment import Environment
from fusejit.capture.foreign import Proxied, Trust
from fusejit.capture.hosting import on_host
from fusejit.capture.loops import draws as loop_draws
from fusejit.rolling.builder import NestBuilder
from fusejit.surface.functions.support import require, static
from fusejit.tracing.conversion import asarray, parts_of, python_float
from fusejit.tracing.trace import operation
from fusejit.tracing.tracer import Tracer

GENERATORS = (np.random.Generator, np.random.RandomState)
NOT_DRAWS = frozenset({"spawn", "seed", "get_state", "set_state"})


def generator_behind(environment: Environment, method: Proxied) -> Proxied | None:
    """The generator that a call of `method` would draw from. That of `np.random` is a `RandomState`."""
    owner, name = getattr(method.real, "__self__", None), getattr(method.real, "__name__", "_")
    if type(owner) not in GENERATORS or name in NOT_DRAWS or name.startswith("_"):
        return None
    slot = method.slot and environment.trace.recording.call(getattr, method.slot, "__self__")
    return method._replace(real=owner, slot=slot, label=method.label.rpartition(".")[0])


def draw(
    environment: Environment,
    generator: Proxied,
    name: str,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    """Every draw passes through here. A differentiated location or scale has been taken out of it."""
    method, label = getattr(generator.real, name), f"{generator.label}.{name}"
    if generator.trust is Trust.SEEDED:  # the same in every call
        return pure_calls.call(
            environment, generator._replace(real=method, label=label), method, args, kwargs
        )
    slot = generator.slot and environment.trace.recording.call(getattr, generator.slot, name)
    with loop_draws.catching_up(environment.trace.recording.journal, generator.real):
        return on_host(environment, method, slot, args, kwargs, label, is_effect=True)


class Reparameterisation(NamedTuple):
    """A distribution whose draws are a smooth function of a standard draw, which takes the same bits."""

    standard: Mapping[str, float]  # the parameters that have a gradient, with their defaults
    moved: Callable[..., Any]  # of the standard draw and those parameters
    kept: tuple[str, ...] = ()  # the parameters before them
    base: str | None = None  # the method for the standard draw, if it is another


_SHIFTED = Reparameterisation({"loc": 0.0, "scale": 1.0}, lambda z, loc, scale: loc + scale * z)
_SCALED = Reparameterisation({"scale": 1.0}, lambda z, scale: scale * z)
FAMILIES = {
    **dict.fromkeys(("normal", "laplace", "logistic", "gumbel"), _SHIFTED),
    **dict.fromkeys(("exponential", "rayleigh"), _SCALED),
    "gamma": _SCALED._replace(kept=("shape",)),
    "uniform": Reparameterisation({"low": 0.0, "high": 1.0}, lambda u, low, high: low + (high - low) * u),
    "lognormal": Reparameterisation(
        {"mean": 0.0, "sigma": 1.0}, lambda z, mean, sigma: np.exp(mean + sigma * z), base="normal"
    ),
}


def _check(generator: object, given: Mapping[str, Tracer]) -> None:
    """NumPy's own errors, which come before it takes any bits."""
    for name in given.keys() & {"scale", "sigma"}:
        require(np.isnan(given[name]) | ~np.signbit(given[name]), ValueError, f"{name} < 0")
    if "high" in given:
        width = given["high"] - given["low"]
        require(np.isfinite(width), OverflowError, "high - low range exceeds valid bounds")
        if type(generator) is np.random.Generator:
            require(~np.signbit(width), ValueError, "high - low < 0")


@operation
def call(
    environment: Environment,
    generator: Proxied,
    name: str,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    """A user's call of a generator's method."""
    trace, family = environment.trace, FAMILIES.get(name)
    if isinstance(trace.memory.nest, NestBuilder):
        return loop_draws.draw(trace.memory.nest, generator, name, args, kwargs)
    tracers = [part for part in parts_of([*args, *kwargs.values()]) if isinstance(part, Tracer)]
    if family and not trace.is_eager and any(trace.scopes.is_differentiated(x.value) for x in tracers):
        names = (*family.kept, *family.standard, "size")
        given = dict(zip(names, args, strict=False))
        if (
            len(args) <= len(names)
            and set(family.kept) <= {*given, *kwargs}
            and kwargs.keys() <= {*names} - {*given}
        ):
            return _reparameterised(environment, generator, name, {**given, **kwargs})
    return draw(environment, generator, name, args, kwargs)


def _reparameterised(
    environment: Environment, generator: Proxied, name: str, given: Mapping[str, Any]
) -> object:
    family = FAMILIES[name]
    kept = [asarray(given[key]) for key in family.kept]
    moving = {key: asarray(given.get(key, default)) for key, default in family.standard.items()}
    moving = {key: part.astype(np.float64, casting="safe") for key, part in moving.items()}
    shape = np.broadcast_shapes(*[part.shape for part in (*kept, *moving.values())])
    if (size := static(given.get("size"))) is not None:
        size = np.broadcast_shapes(size)
        if np.broadcast_shapes(size, shape) != size:
            raise ValueError(f"size {size} is not compatible with parameters of shape {shape}")
        shape = size
    _check(generator.real, moving)
    standard = (*[given[key] for key in family.kept], *family.standard.values(), shape)
    drawn = family.moved(draw(environment, generator, family.base or name, standard, {}), **moving)
    return python_float(drawn) if size is None and not shape else asarray(drawn)
