"""A variable whose type depends on the way that the loop has taken, such as a total that starts as `0`."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fusejit import ops, tree
from fusejit.ir import DType, Value, apply
from fusejit.nests.scalars import Narrowed
from fusejit.rolling.builder import NestBuilder, flag, open_nest
from fusejit.tracing.atoms import is_atom, same
from fusejit.tracing.conversion import is_python_number, parts_of, result_order, value_of
from fusejit.tracing.host import Request
from fusejit.tracing.operand import Operand
from fusejit.tracing.scalars import PYTHON_NUMBERS, Number
from fusejit.tracing.trace import Function, active_trace, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap

TAG = np.dtype(np.int8)
MOST_COMBINATIONS = 32


UNBOUND = object()  # the value of a name that has none
NumberType = tuple[Kind, DType]


def number_type(item: Any) -> NumberType | None:
    kind = type(item)
    if kind is Tracer:
        return None if item.kind is Kind.ARRAY else (item.kind, item.dtype)
    if kind in PYTHON_NUMBERS or kind is Number:
        return Kind.PYTHON, np.dtype(item.__class__)
    return (Kind.SCALAR, item.dtype) if issubclass(kind, np.number | np.bool_) else None


def widened(nest: NestBuilder, item: object, dtype: DType) -> Value:
    """A number in a dtype from which it can be taken back."""
    own = number_type(item)
    assert own is not None
    value = value_of(item, own[1])
    if isinstance(value.op, Narrowed) and value.operands[0].dtype == dtype:
        return value.operands[0]
    if value.dtype.kind in "iu" and value.dtype.itemsize == 8 and dtype.kind not in "iu":
        nest.doubt(
            (value <= 2**53) & (value >= -(2**53) * (value.dtype.kind == "i")), "an integer is too large."
        )
    return ops.cast(value, dtype)


def narrowed(payload: Value, kind: Kind, dtype: DType) -> Tracer:
    is_plain = payload.dtype == dtype or "c" in (payload.dtype.kind, dtype.kind)
    return wrap(ops.cast(payload, dtype) if is_plain else apply(Narrowed(dtype), payload), kind)


class Mixed(Operand):
    """It is `options[tag]`. The numbers among them are one `payload`, seen as several types."""

    __slots__ = ("_trace", "options", "payload", "tag")

    def __init__(self, options: dict[int, Any], tag: Value, payload: Value | None) -> None:
        self._trace, self.options, self.tag, self.payload = active_trace(), options, tag, payload

    @property
    def is_mutable(self) -> bool:
        return any(isinstance(option, Operand) and option.is_mutable for option in self.options.values())

    @property
    def is_number(self) -> bool:
        return all(map(number_type, self.options.values()))

    def holds(self, key: int) -> Value:
        return ops.ufuncs.equal(self.tag, key)

    def without(self, is_excluded: Callable[[object], bool]) -> object:
        """What it is, given that Python would raise on the excluded options."""
        kept = {key: option for key, option in self.options.items() if not is_excluded(option)}
        if len(kept) == len(self.options):
            return self
        ok = functools.reduce(operator.or_, map(self.holds, kept), flag(False))
        open_nest().doubt(ok, "a variable has no value here, or one of another type.")
        return Mixed(kept, self.tag, self.payload) if len(kept) > 1 else next(iter(kept.values()), None)

    def only(self) -> Any:
        """For a use that takes one type."""
        found = self.without(lambda option: not isinstance(option, Operand))
        if isinstance(found, Mixed):
            raise refuse("this operation needs a variable whose type does not change from step to step.")
        return found

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        if self.is_number and name in ("real", "imag"):
            return for_each_type(getattr, self, name)
        return getattr(self.only(), name)

    def __getitem__(self, key: object) -> object:
        return self.only()[key]

    def __setitem__(self, key: object, value: object) -> None:
        self.only()[key] = value

    def __len__(self) -> int:
        return len(self.only())

    def _refuse(self, *args: object) -> Any:
        raise refuse("Python needs the value of a variable that differs between steps of a loop.")

    __bool__ = __index__ = __int__ = __float__ = __complex__ = __hash__ = __iter__ = __array__ = _refuse
    __str__ = __round__ = _refuse

    def __format__(self, spec: str) -> str:
        if not (self.is_number and self._trace.texts.is_field(sys._getframe(1))):
            self._refuse()
        return self._trace.texts.field(self, spec)


def _ways(leaves: Sequence[object]) -> Iterator[tuple[Value, list[object]]]:
    mixed = list({id(leaf): leaf for leaf in leaves if type(leaf) is Mixed}.values())
    if np.prod([len(each.options) for each in mixed]) > MOST_COMBINATIONS:
        raise refuse("too many variables change their type from step to step.")
    for keys in itertools.product(*[each.options for each in mixed]):
        chosen = {id(each): each.options[key] for each, key in zip(mixed, keys, strict=True)}
        condition = functools.reduce(operator.and_, map(Mixed.holds, mixed, keys))
        yield condition, [chosen.get(id(leaf), leaf) for leaf in leaves]


def for_each_type(function: Function, /, *args: object, **kwargs: object) -> Any:
    """Call a pure function once for each combination of the types that its arguments may have."""
    leaves, structure = tree.flatten((args, kwargs), _is_leaf)
    if not any(type(leaf) is Mixed for leaf in leaves):
        return function(*args, **kwargs)
    nest, outcomes = open_nest(), []
    for condition, chosen in _ways(leaves):
        given, named = structure.unflatten(chosen)
        with nest.assuming(condition):
            try:
                if any(leaf is UNBOUND for leaf in chosen):
                    raise NameError
                outcomes.append((condition, function(*given, **named)))
            except (TypeError, NameError, AttributeError):
                nest.doubt(flag(False), "a variable has no value here, or one of another type.")
    if not outcomes:
        raise refuse("the operation fails for each type that its operands may have.")
    return selected(outcomes)


def _is_leaf(item: object) -> bool:
    return type(item) not in (tuple, list, dict)


def selected(outcomes: Sequence[tuple[Value, Any]]) -> object:
    """The outcome whose condition is the first to hold. That of the last need not be tested."""
    flat: list[tuple[Value, Any]] = []
    for condition, item in outcomes:
        options = item.options.items() if type(item) is Mixed else [(None, item)]
        flat += [
            (condition if key is None else condition & item.holds(key), option) for key, option in options
        ]
    conditions, items = zip(*flat, strict=True)
    first = items[0]
    if all(item is first or (is_atom(item) and same(item, first)) for item in items):
        return first
    if all(type(item) is tuple and len(item) == len(first) for item in items):
        return tuple(
            selected(list(zip(conditions, parts, strict=True))) for parts in zip(*items, strict=True)
        )

    def choice(values: Sequence[Value]) -> Value:
        result = values[-1]
        for condition, value in reversed(list(zip(conditions, values[:-1], strict=False))):
            result = result if value is result else ops.where(condition, value, result)
        return result

    are_arrays = all(type(item) is Tracer and item.kind is Kind.ARRAY for item in items)
    if are_arrays and len({(item.shape, item.dtype) for item in items}) == 1:
        return wrap(choice([item.value for item in items]), Kind.ARRAY, result_order(first))
    types = [own for item in items if (own := number_type(item))]
    if len(types) < len(items):
        raise refuse("the type of this result changes from step to step.")
    distinct, nest = list(dict.fromkeys(types)), open_nest()
    dtype, values = np.result_type(*[dtype for _, dtype in distinct]), []
    for condition, item in flat:
        with nest.assuming(condition):
            values.append(widened(nest, item, dtype))
    payload = choice(values)
    if len(distinct) == 1:
        return wrap(payload, distinct[0][0])
    tag = choice([ops.const(distinct.index(own), TAG) for own in types])
    return Mixed({key: narrowed(payload, *own) for key, own in enumerate(distinct)}, tag, payload)


def as_one_type(item: Any) -> Any:
    """For a use in which only a number's value counts, such as an index."""
    if type(item) is slice:
        return slice(*map(as_one_type, (item.start, item.stop, item.step)))
    if type(item) is tuple:
        return tuple(map(as_one_type, item))
    if type(item) is not Mixed:
        return item
    found = item.without(lambda option: not isinstance(option, Operand))
    if type(found) is not Mixed or not found.is_number or found.payload is None:
        return found.only() if type(found) is Mixed else found
    is_weak = all(map(is_python_number, found.options.values()))
    return wrap(found.payload, Kind.PYTHON if is_weak else Kind.SCALAR)


def intercept(nest: NestBuilder, request: Request) -> object:
    args, kwargs = request.args, request.kwargs
    parts = list(parts_of([*args, *kwargs.values()]))
    mixed = [part for part in parts if type(part) is Mixed]
    if not mixed or not callable(request.function):
        return NotImplemented
    function = _traceable(request.function)
    if request.function in (operator.getitem, operator.setitem):
        return function(*as_one_type(tuple(args)))
    arrays = [
        part for part in parts if isinstance(part, Operand) and type(part) is not Mixed and part.is_mutable
    ]
    if any(each.is_mutable for each in mixed):
        single: Callable[[Any], Any] = lambda leaf: (
            leaf.only() if type(leaf) is Mixed and leaf.is_mutable else leaf
        )
        has_number = any(number_type(x) for each in mixed if each.is_mutable for x in each.options.values())
        is_sum = has_number and request.function in (operator.add, operator.sub)  # of a total that began as 0
        if request.function not in (operator.eq, operator.ne) and not is_sum:
            return _on_leaves(function, single, args, kwargs)
    elif arrays and all(each.is_number and _promotes_alike(each, arrays) for each in mixed):
        return _on_leaves(function, as_one_type, args, kwargs)
    return for_each_type(function, *args, **kwargs)


def _traceable(function: Function) -> Function:
    """The library's own function would be given stand-ins that it cannot dispatch on."""
    is_dispatching = isinstance(function, np.ufunc) or getattr(function, "__module__", None) in (
        "_operator",
        "builtins",
    )
    if is_dispatching or isinstance(getattr(function, "__self__", None), np.ufunc):
        return function
    return active_trace().substitute(function)


def _on_leaves(function: Function, change: Callable[[Any], Any], *arguments: object) -> object:
    leaves, structure = tree.flatten((tuple(arguments[0]), dict(arguments[1])), _is_leaf)  # type: ignore[arg-type, call-overload]
    args, kwargs = structure.unflatten(map(change, leaves))
    return function(*args, **kwargs)


def _promotes_alike(number: Mixed, arrays: Sequence[Any]) -> bool:
    assert number.payload is not None
    examples = [option.example() for option in number.options.values()] + [np.zeros((), number.payload.dtype)]
    return all(
        array.dtype.kind in "fc" and len({np.result_type(array.dtype, x) for x in examples}) == 1
        for array in arrays
    )
