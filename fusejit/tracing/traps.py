"""Floating-point errors that NumPy is set to raise.

Kernels keep no flags. While a trap is set, each operation gets a cheap test that is true wherever NumPy could
have signalled, and only then does NumPy itself make the operation, and raise or not.
"""

from __future__ import annotations

import functools
import operator
import sys
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from numpy._core.umath import _extobj_contextvar

from fusejit import ops
from fusejit.ir import Node, Value
from fusejit.ops import ufuncs
from fusejit.tracing.trace import Trace

# A new object after each change of the settings, and thirty times as quick to ask for as `np.geterr`.
error_state = _extobj_contextvar.get

QUIET = ("ignore", "warn")
# These choose among their operands, or round them to whole numbers.
EXACT = {"where", "maximum", "minimum", "fmax", "fmin", "negative", "positive", "absolute", "fabs", "sign"}
EXACT |= {"copysign", "floor", "ceil", "rint", "trunc", "heaviside", "conjugate", "bitcast", "part"}
# A small result of these is exact.
NO_UNDERFLOW = {
    "add",
    "subtract",
    "remainder",
    "fmod",
    "floor_divide",
    "log",
    "log2",
    "log10",
    "arccos",
    "arccosh",
}
WRAPPING = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
WRAPPING |= {"negative": operator.neg, "absolute": operator.abs}  # type: ignore[dict-item]

_quiet_modes: list[dict[str, str]] = []  # of `scipy.special`, for a warm call to compare with


class Suspicion(FloatingPointError):
    """NumPy may have signalled."""


@functools.lru_cache(maxsize=8)
def _modes(state: object) -> dict[str, str]:
    return {kind: str(mode) for kind, mode in np.geterr().items()}


@functools.lru_cache(maxsize=8)
def traps_in(state: object) -> frozenset[str]:
    """The kinds of error that do more than warn, given the current `error_state`."""
    return frozenset(kind for kind, mode in _modes(state).items() if mode not in QUIET)


def active(trace: Trace) -> frozenset[str]:
    """The kinds of error that the code being traced would notice."""
    if trace.on_device:
        return frozenset()
    state = error_state()
    if any(trace.warning_scopes) or (trace.sets_filters and _warning_may_raise()):
        return frozenset(kind for kind, mode in _modes(state).items() if mode != "ignore")
    return traps_in(state)


def _warning_may_raise() -> bool:
    # From Python 3.14 each context may have filters of its own.
    filters = vars(warnings)["_get_filters"]() if sys.version_info >= (3, 14) else warnings.filters
    for action, message, category, module, line in filters:
        if issubclass(RuntimeWarning, category) and (action == "error" or not (message or module or line)):
            return action == "error"
    return False


def settings(trace: Trace) -> tuple[tuple[str, str], ...]:
    """For a host call, which shows no warning of its own, as no kernel does."""
    noticed = active(trace)
    return tuple(
        (kind, mode if kind in noticed else "ignore") for kind, mode in _modes(error_state()).items()
    )


def special_functions_are_quiet() -> bool:
    special = sys.modules.get("scipy.special")
    if special is None or (modes := special.geterr()) in _quiet_modes:
        return True
    # Running out of memory raises by default.
    if is_quiet := {*{**modes, "memory": "ignore"}.values()} == {"ignore"}:
        _quiet_modes.append(modes)
    return is_quiet


def suspicion(nodes: Sequence[Node], traps: frozenset[str]) -> Value | None:
    """Whether NumPy could have signalled one of `traps` in any of these nodes."""
    flags = [flag for node in nodes if node.inputs for flag in _flags(node, traps) if flag.size]
    by_shape: dict[tuple[int, ...], Value] = {}
    for flag in flags:
        by_shape[flag.shape] = by_shape[flag.shape] | flag if flag.shape in by_shape else flag
    found = [ops.reduce(np.maximum, flag) for flag in by_shape.values()]
    return functools.reduce(operator.or_, found) if found else None


def _flags(node: Node, traps: frozenset[str]) -> Iterator[Value]:
    op, result = node.op, node.outputs[0]
    floats = [value for value in node.inputs if ops.is_differentiable(value.dtype)]
    if not isinstance(op, ops.Pointwise):
        if not isinstance(op, ops.View | ops.Update | ops.Gather) and floats:
            yield from (
                ~ufuncs.isfinite(value) for value in node.outputs if ops.is_differentiable(value.dtype)
            )
    elif result.dtype.kind in "iu":
        yield from _integer_flags(node)
    elif ops.is_differentiable(result.dtype) and op.name not in EXACT:
        if "invalid" in traps:
            yield functools.reduce(operator.and_, [~ufuncs.isnan(x) for x in floats], ufuncs.isnan(result))
        if traps & {"divide", "over"}:
            yield functools.reduce(operator.and_, map(ufuncs.isfinite, floats), ufuncs.isinf(result))
        if "under" in traps and op.name.startswith("logaddexp"):
            yield abs(floats[0] - floats[1]) > 9  # they take the exponential of the difference
        elif "under" in traps and op.name not in NO_UNDERFLOW and floats:
            tiny = abs(result) < float(np.finfo(result.dtype if result.dtype.kind != "V" else "f").tiny)
            yield functools.reduce(operator.and_, [ufuncs.not_equal(x, 0) for x in floats], tiny)


def _integer_flags(node: Node) -> Iterator[Value]:
    name, result, first = node.op.name, node.outputs[0], node.inputs[0]
    limits = np.iinfo(result.dtype)
    if isinstance(node.op, ops.Cast) and ops.is_float(first.dtype):
        yield may_exceed(ops.cast(first, np.float64), limits)
    elif name in ("floor_divide", "remainder", "fmod"):
        yield ufuncs.equal(node.inputs[1], 0) | (ufuncs.equal(first, limits.min) & (node.inputs[1] < 0))
    elif name in WRAPPING and not result.shape:  # NumPy's scalars signal an overflow, unlike its arrays
        yield may_exceed(WRAPPING[name](*[ops.cast(x, np.float64) for x in node.inputs]), limits)


def may_exceed(estimate: Value, limits: np.iinfo) -> Value:
    """Whether the whole number that this float approximates could lie outside the limits."""
    margin = 1 - 2.0**-48
    return ~((estimate > limits.min * margin - 0.5) & (estimate < limits.max * margin + 0.5))
