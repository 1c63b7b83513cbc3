"""Distributions of `scipy.stats` that were frozen outside the function. Only their parameters are state."""

from __future__ import annotations

import functools
from typing import Any

from fusejit.capture.environment import Environment
from fusejit.capture.guards import Place
from fusejit.surface.distributions import (
    PASSED_ON,
    Method,
    is_frozen,
    passed_on,
    standard_of,
    whitened_normal,
)
from fusejit.tracing.trace import operation


def method_of(environment: Environment, real: Any, name: str) -> Method | None:
    if (
        name not in PASSED_ON
        or (link := environment.seen.get(id(real))) is None
        or environment.trace.is_eager
    ):
        return None
    guards = environment.conditions

    def place_of(path: str) -> Place:
        return guards.field(link.place, path, f"{link.place.label}.{path}")

    def read(path: str) -> Any:
        return environment.read(functools.reduce(getattr, path.split("."), real), place_of(path))

    if is_frozen(real) and (standard := standard_of(real.dist)) is not None:
        guards.require("type({}) is {}", place_of("dist"), type(standard))
        return passed_on(standard, name, read("args"), read("kwds"))
    if type(real).__name__ != "multivariate_normal_frozen" or name not in ("pdf", "logpdf"):
        return None
    if type(real.cov_object).__name__ != "CovViaPSD" or real.cov_object.rank < real.dim:
        return None
    guards.require("{} == {} == {}", place_of("cov_object.rank"), place_of("dim"), real.dim)
    parts = map(read, ("mean", "cov_object._LP", "cov_object._log_pdet"))
    return operation(functools.partial(whitened_normal, name, *parts))
