"""Stand-ins for functions, and for the objects that wrap them."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

from fusejit.capture.bytecode import only_peeks_at
from fusejit.capture.cells import Cell, contents_of
from fusejit.capture.environment import Environment
from fusejit.capture.foreign import Trust, is_foreign
from fusejit.capture.guards import Place
from fusejit.capture.memos import memoised
from fusejit.capture.namespaces import namespace_for
from fusejit.capture.objects import substitute_attribute_dict
from fusejit.capture.origins import Origin, origin_of
from fusejit.generated import function_of
from fusejit.introspection import annotations_field, module_name

Maker = Callable[[Environment, Any, Place], object]
CACHED = type(functools.cache(len))


def copy_function(environment: Environment, real: types.FunctionType, place: Place) -> types.FunctionType:
    """The same code over recording globals, with stand-ins in its cells, defaults and attributes."""
    guards, name = environment.conditions, real.__name__
    # IPython's autoreload swaps the code of a live function.
    guards.require("{}.__code__ is {}", place, real.__code__)
    environment.note_function(real)
    variables = [_cell(environment, real, position, place) for position in range(len(real.__closure__ or ()))]
    cells = tuple(variable.stand_in for variable in variables)
    copy = function_of(real.__code__, namespace_for(environment, real.__globals__), cells)
    copy.__name__ = name
    copy.__qualname__, copy.__module__, copy.__doc__ = real.__qualname__, real.__module__, real.__doc__
    setattr(copy, annotations_field(real), getattr(real, annotations_field(real)))
    environment.rewrite(copy)
    # Before the cells are filled: a recursive function is in its own.
    environment.remember(real, copy, place)
    for variable, label in zip(variables, real.__code__.co_freevars, strict=True):
        variable.fill(only_peeks=only_peeks_at(real.__code__, label))
    for field in ("__defaults__", "__kwdefaults__"):
        if (value := getattr(real, field)) is not None:
            setattr(copy, field, environment.read(value, guards.field(place, field, f"{name}.{field}")))
    copy.__dict__ = substitute_attribute_dict(environment, vars(real), guards.field(place, "__dict__", name))
    return copy


def _cell(environment: Environment, function: types.FunctionType, position: int, place: Place) -> Cell:
    guards, real = environment.conditions, (function.__closure__ or ())[position]
    label = function.__code__.co_freevars[position]
    found_at = guards.item(guards.field(place, "__closure__", label), position, label)._replace(
        address=id(real)
    )
    return environment.registry(Cell).get(id(real)) or Cell(environment, real, types.CellType(), found_at)


def wraps_user_code(function: types.FunctionType) -> bool:
    """Whether a library's function is a decorator's wrapper, as from `np.errstate` or `contextmanager`."""
    wrapped = vars(function).get("__wrapped__")
    if type(wrapped) is not types.FunctionType:
        return wrapped is not None and module_name(type(wrapped)).startswith("fusejit.")
    return origin_of(wrapped) is Origin.USER or wraps_user_code(wrapped)


def rewrap(environment: Environment, real: Any, place: Place) -> object:
    """A library's wrapper around the stand-in of the function that it wraps."""
    if "registry" in vars(real) and "dispatch" in vars(real):
        return _single_dispatch(environment, real, place)
    held = [contents_of(cell) is real.__wrapped__ for cell in real.__closure__ or ()]
    if not any(held) or origin_of(real) is Origin.OPAQUE:
        return environment.proxy(real, Trust.NONE, place.label)
    # Python's own wrappers can take stand-ins for all that they hold, such as a context manager to repeat.
    replaced = [holds or origin_of(real) is Origin.NEUTRAL for holds in held]
    variables = {
        k: _cell(environment, real, k, place) for k, is_replaced in enumerate(replaced) if is_replaced
    }
    cells = tuple(
        variables[k].stand_in if k in variables else cell for k, cell in enumerate(real.__closure__)
    )
    copy = function_of(real.__code__, real.__globals__, cells)
    copy.__defaults__, copy.__kwdefaults__ = real.__defaults__, real.__kwdefaults__
    environment.remember(real, copy, place)
    for variable in variables.values():
        variable.fill(only_peeks=False)
    return functools.update_wrapper(copy, environment.substitute(real.__wrapped__))


def _single_dispatch(environment: Environment, real: Any, place: Place) -> object:
    guards = environment.conditions

    def dispatch(first: object, /, *args: object, **kwargs: object) -> object:
        kind = environment.original(first.__class__)
        chosen = environment.read(
            real.dispatch(kind), guards.call(real.dispatch, guards.pin(kind, ""), label=place.label)
        )
        return chosen(first, *args, **kwargs)

    return dispatch


def is_bound_method(real: Any) -> bool:
    if type(real) in (types.BuiltinMethodType, types.MethodWrapperType):
        owner = real.__self__  # that of a pybind11 function is a record, which has no such method
        is_instance = owner is not None and not issubclass(type(owner), types.ModuleType)
        return is_instance and not module_name(type(owner)).startswith("pybind11")
    return type(real) is types.MethodType


def bind_again(environment: Environment, real: Any, place: Place) -> object:
    """Each look-up makes a new method, so its two halves are guarded instead."""
    guards = environment.conditions
    owner = environment.read(real.__self__, guards.field(place, "__self__", "self"))
    if is_foreign(owner) or type(real) is not types.MethodType:
        guards.require("{}.__name__ == {}", place, real.__name__)
        return real if owner is real.__self__ else getattr(owner, real.__name__)
    return types.MethodType(
        environment.read(real.__func__, guards.field(place, "__func__", place.label)), owner
    )


def _item_getter(environment: Environment, real: operator.itemgetter[object], place: Place) -> object:
    return operator.itemgetter(*map(environment.substitute, real.__reduce__()[1]))


def _partial(environment: Environment, real: Any, place: Place) -> object:
    function, args, keywords = (
        environment.read(
            getattr(real, field), environment.conditions.field(place, field, f"{place.label}.{field}")
        )
        for field in ("func", "args", "keywords")
    )
    return type(real)(function, *args, **keywords)


def _property(environment: Environment, real: Any, place: Place) -> object:
    return property(*map(environment.substitute, (real.fget, real.fset, real.fdel)))


def _cached_property(environment: Environment, real: Any, place: Place) -> object:
    copy = functools.cached_property(environment.substitute(real.func))
    copy.attrname = real.attrname
    return copy


def _redecorated(environment: Environment, real: Any, place: Place) -> object:
    return type(real)(environment.substitute(real.__func__))


WRAPPERS: dict[type, Maker] = {
    operator.itemgetter: _item_getter,
    functools.partial: _partial,
    functools.partialmethod: _partial,
    property: _property,
    functools.cached_property: _cached_property,
    classmethod: _redecorated,
    staticmethod: _redecorated,
    CACHED: memoised,
}
