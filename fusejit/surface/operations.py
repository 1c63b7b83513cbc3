"""One operation of the user's, made by its rule, or failing that on the host, or failing that for real."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

import numpy as np

from fusejit import tree
from fusejit.errors import TraceError
from fusejit.ir import Value, current_source, mark
from fusejit.ir.graph import nodes_behind
from fusejit.plans.interrupts import is_interrupt
from fusejit.tracing import traps
from fusejit.tracing.atoms import is_atom
from fusejit.tracing.conversion import example_of, parts_of
from fusejit.tracing.guests import Guest
from fusejit.tracing.host import Request, host_call, run_on_host
from fusejit.tracing.layout import copy_order, dummy
from fusejit.tracing.locations import describe_problem, user_line
from fusejit.tracing.operand import Operand
from fusejit.tracing.reals import can_go_eager, go_eager, to_keep
from fusejit.tracing.trace import Trace, current, escaped, located
from fusejit.tracing.tracer import Tracer, wrap

T = TypeVar("T")

# These write to their first argument.
IN_PLACE = (
    *(np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask, operator.setitem),
    *(np.ndarray.fill, np.ndarray.partition, np.ndarray.put, np.ndarray.setfield, np.ndarray.sort),
)


def written_by(function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> list[object]:
    is_in_place = any(function is each for each in IN_PLACE) or getattr(function, "__name__", "") in (
        "at",
        "shuffle",
    )
    targets = parts_of([args[:is_in_place], kwargs.get("out"), kwargs.get("output")])
    return [target for target in targets if isinstance(target, np.ndarray | Operand)]


def perform(trace: Trace, traced: Callable[[], T], request: Request, *, is_pure: bool = True) -> T:
    """`traced()`, which means the same as `request`. Only a pure request can become a host call."""
    if trace.is_eager:
        return cast(T, on_real_arrays(trace, request))
    if trace is not current.get():
        raise escaped(trace)
    if (
        trace.memory.nest is not None
        and (result := trace.memory.nest.intercept(request)) is not NotImplemented
    ):
        return cast(T, result)
    if trace.depth:
        return traced()
    earlier, token = trace.failure, current_source.set(user_line())
    trace.depth += 1
    try:
        try:
            return _watched(trace, traced, request) if is_pure else traced()
        except TraceError as error:
            refusal = located(error)
            if not (is_pure and _is_hostable(request)):
                raise refusal from error.__cause__
        try:
            trace.failure = earlier
            return cast(T, host_call(trace, _with_writes(request)))
        except TraceError:
            trace.failure = earlier or refusal
            raise refusal from None
    except Exception as error:
        is_numpys = isinstance(error, FloatingPointError | Warning | MemoryError) or is_interrupt(error)
        if is_numpys or not can_go_eager(trace):
            raise
        # The call cannot start again, so NumPy gets its turn here.
        cause = str(error) if isinstance(error, TraceError) else None
        raised = describe_problem(user_line(), f"tracing raised {type(error).__name__}: {error}")
    finally:
        trace.depth -= 1
        current_source.reset(token)
        refusal = earlier = None  # type: ignore[assignment]  # their tracebacks hold this frame
    go_eager(trace, cause)
    result = on_real_arrays(trace, request)
    trace.eager_cause = trace.eager_cause or raised
    return cast(T, result)


def _with_writes(request: Request) -> Request:
    return request._replace(written=written_by(request.function, tuple(request.args), dict(request.kwargs)))


def _is_hostable(request: Request) -> bool:
    """Other libraries' arrays have methods that write, and gradients of their own."""
    return request.is_replayable() and not any(isinstance(leaf, Guest) for leaf in request.flatten()[0])


def on_real_arrays(trace: Trace, request: Request) -> object:
    (function, *leaves), structure = request.flatten()
    plain = cast(Callable[..., object], request.function)
    is_data = [isinstance(leaf, Operand | np.ndarray | slice | list) or is_atom(leaf) for leaf in leaves]
    if not all(is_data) and trace is current.get():
        return trace.environment.call_unknown(plain, request.args, request.kwargs, request.name)
    own = {k: leaf for k, leaf in enumerate(leaves) if isinstance(leaf, Operand) and leaf._trace is trace}
    for k, real in zip(own, to_keep(trace, list(own.values())), strict=True):
        leaves[k] = real
    _, args, kwargs = structure.unflatten([function, *leaves])
    return plain(*args, **kwargs)


def _watched(trace: Trace, traced: Callable[[], T], request: Request) -> T:
    if request.name.startswith("scipy.s"):
        trace.environment.require(traps.special_functions_are_quiet)
        if not traps.special_functions_are_quiet():
            _repeat_on_host(trace, _as_it_is_now(request))
    noticed = traps.active(trace)
    result = _trapping(trace, traced, request, noticed) if noticed else traced()
    if trace.memory.has_swapped and not isinstance(request.function, np.ufunc):
        _keep_byte_order(request, result)
    return result


def _trapping(trace: Trace, traced: Callable[[], T], request: Request, noticed: frozenset[str]) -> T:
    is_early = trace.scopes.conditional is None and issubclass(traps.Suspicion, trace.early_errors)
    before, since = _as_it_is_now(request) if is_early else request, mark()
    result = traced()
    made = list(_values_in([result, _with_writes(request).written]))
    suspicion = traps.suspicion(nodes_behind(made, lambda value: value.serial < since), noticed)
    if suspicion is None:
        return result
    if not is_early:
        message = describe_problem(user_line(), f"a floating-point error in {request.name}.")
        trace.require(~suspicion, lambda: traps.Suspicion(message))
    elif trace.force(suspicion):
        _repeat_on_host(trace, before)
    return result


def _values_in(results: object) -> Iterator[Value]:
    for leaf in tree.leaves_of(results):
        for part in leaf._parts() if isinstance(leaf, Guest) else [leaf]:
            if isinstance(part, Tracer) and part.concrete is None:
                yield part.elements


def _as_it_is_now(request: Request) -> Request:
    """With copies of its arrays, which the operation is about to write to."""
    written = _with_writes(request).written

    def copied(leaf: object) -> object:
        if isinstance(leaf, Tracer) and any(leaf is target for target in written):
            return wrap(leaf.value, leaf.kind, copy_order(leaf.shape, leaf.strides))
        return leaf

    args, kwargs = tree.map_leaves(copied, (tuple(request.args), dict(request.kwargs)))
    return _with_writes(request._replace(args=args, kwargs=kwargs))


def _repeat_on_host(trace: Trace, request: Request) -> None:
    """For the library's own error, warning or call of a handler."""
    if not request.is_replayable():
        raise TraceError(f"{request.name} cannot be compiled while floating-point errors are trapped.")
    trace.retrace_always(f"{user_line()}: {request.name} may signal a floating-point error, which is trapped")
    run_on_host(trace, request, is_effect=False)


def _keep_byte_order(request: Request, result: object) -> None:
    """Some functions copy their argument's dtype, byte order and all. NumPy shows which, on zeros."""
    arguments = tuple(request.args), dict(request.kwargs)
    swapped = {
        leaf.dtype for leaf in tree.leaves_of(arguments) if isinstance(leaf, Tracer) and leaf.is_swapped
    }
    made = [part for part in parts_of(result) if isinstance(part, Tracer) and part.is_mutable]
    if not callable(request.function) or not any(
        part.dtype in swapped and not part.is_swapped for part in made
    ):
        return

    def zeros(leaf: object) -> object:
        if isinstance(leaf, Tracer) and leaf.is_swapped:
            return dummy(leaf.shape, leaf.dtype.newbyteorder()).copy()
        return example_of(leaf)

    args, kwargs = tree.map_leaves(zeros, arguments)
    with np.errstate(all="ignore"):
        shown = [part for part in parts_of(request.function(*args, **kwargs)) if isinstance(part, np.ndarray)]
    for part, example in zip(made, shown, strict=False):
        part.is_swapped = bool(part.storage) and not example.dtype.isnative
