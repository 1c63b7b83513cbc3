"""Stand-ins for functions, and for the objects that wrap them."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from fusejit.capture.atoms import is_atom
from fusejit.capture.bytecode import only_appends_to
from fusejit.capture.foreign import Trust, is_foreign
from fusejit.capture.guards import Source
from fusejit.capture.logs import Log, appendable
from fusejit.capture.objects import substitute_attribute_dict
from fusejit.capture.origins import Origin, origin_of
from fusejit.capture.writes import MISSING, Write

if TYPE_CHECKING:
    from fusejit.capture.environment import Environment

Maker = Callable[["Environment", Any, Source], Any]


def copy_function(environment: Environment, real: types.FunctionType, source: Source) -> types.FunctionType:
    """The same code over recording globals, with stand-ins in its cells, defaults and attributes."""
    guards, name = environment.conditions, real.__name__
    # IPython's autoreload swaps the code of a live function.
    guards.require("{}.__code__ is {}", source, real.__code__)
    environment.note_function(real)
    originals = zip(real.__closure__ or (), real.__code__.co_freevars, strict=True)
    variables = [environment.cells.setdefault(id(cell), Cell(cell, label)) for cell, label in originals]
    cells = tuple(variable.stand_in for variable in variables)
    copy = types.FunctionType(real.__code__, environment.namespace(real.__globals__), name, None, cells)
    copy.__qualname__, copy.__module__, copy.__doc__ = real.__qualname__, real.__module__, real.__doc__
    copy.__annotations__ = real.__annotations__
    # Before the cells are filled: a recursive function is in its own.
    environment.remember(real, copy, source)
    for variable in variables:
        variable.fill(environment, to_append=only_appends_to(real.__code__, variable.label))
    for field in ("__defaults__", "__kwdefaults__"):
        if (value := getattr(real, field)) is not None:
            setattr(copy, field, environment.read(value, guards.field(real, field, f"{name}.{field}")))
    attributes = guards.pin(vars(real), name)
    copy.__dict__ = substitute_attribute_dict(environment, vars(real), attributes)
    return copy


class Cell:
    """A closure variable, shared by the copies of all the functions that share the original."""

    def __init__(self, real: types.CellType, label: str) -> None:
        self.real, self.label = real, label
        self.stand_in = types.CellType()
        self.before = MISSING
        self.is_tracked = False

    def fill(self, environment: Environment, *, to_append: bool) -> None:
        if not self.is_tracked:
            self.is_tracked = True
            environment.tracked.append(self)
        elif type(self.before) is not Log or to_append:
            return
        if (value := _cell_contents(self.real)) is not MISSING:
            source = environment.conditions.field(self.real, "cell_contents", self.label)
            self.before = (
                appendable(environment, value, source) if to_append else environment.read(value, source)
            )
            self.stand_in.cell_contents = self.before
        else:
            environment.conditions.require("{}({}) is {}", _cell_contents, self.real, MISSING)

    def writes(self) -> Iterator[Write]:
        if (value := _cell_contents(self.stand_in)) is not self.before:
            yield Write(self.label, functools.partial(_bind_cell, self.real), (value,))


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _bind_cell(cell: types.CellType, value: Any) -> None:
    if value is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def wraps_user_code(function: types.FunctionType) -> bool:
    """Whether a library's function is a decorator's wrapper, as from `np.errstate` or `contextmanager`."""
    wrapped = vars(function).get("__wrapped__")
    if type(wrapped) is not types.FunctionType:
        return wrapped is not None and type(wrapped).__module__.startswith("fusejit.")
    return origin_of(wrapped) is Origin.USER or wraps_user_code(wrapped)


def rewrap(environment: Environment, real: Any, source: Source) -> Any:
    """A library's wrapper around the stand-in of the function that it wraps."""
    if "registry" in vars(real) and "dispatch" in vars(real):
        return _single_dispatch(environment, real, source)
    held = [_cell_contents(cell) is real.__wrapped__ for cell in real.__closure__ or ()]
    if not any(held) or origin_of(real) is Origin.OPAQUE:
        return environment.library.proxy(real, Trust.NONE, source.label)
    inner = types.CellType()
    cells = tuple(inner if holds else cell for holds, cell in zip(held, real.__closure__, strict=True))
    copy = types.FunctionType(real.__code__, real.__globals__, real.__name__, real.__defaults__, cells)
    copy.__kwdefaults__ = real.__kwdefaults__
    environment.remember(real, copy, source)
    inner.cell_contents = environment.substitute(real.__wrapped__)
    return functools.update_wrapper(copy, inner.cell_contents)


def _single_dispatch(environment: Environment, real: Any, source: Source) -> Any:
    guards = environment.conditions

    def dispatch(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = environment.original(first.__class__)
        chosen = environment.read(
            real.dispatch(kind), guards.call(real.dispatch, guards.pin(kind, ""), label=source.label)
        )
        return chosen(first, *args, **kwargs)

    return dispatch


def _memoised(environment: Environment, real: Any, source: Source) -> Any:
    """The real cache is asked, now and on every call: what it holds is the plain function's answer."""
    guards = environment.conditions

    def lookup(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = environment.library.plain_arguments(source.label, args, kwargs)
        if not all(is_atom(key) or id(key) in environment.links for key in (*args, *kwargs.values())):
            # No earlier call can have stored this key.
            return environment.substitute(real.__wrapped__)(*args, **kwargs)
        args = tuple(map(environment.original, args))
        kwargs = {name: environment.original(key) for name, key in kwargs.items()}
        ask = functools.partial(real, *args, **kwargs)
        answer = Source(f"{guards.constant(ask)}()", ask, f"{source.label}()", (id(real), *args))
        return environment.read(ask(), answer)

    return lookup


def _method(environment: Environment, real: Any, source: Source) -> Any:
    owner = environment.read(real.__self__, environment.conditions.field(real, "__self__", "self"))
    if is_foreign(owner) or type(real) is not types.MethodType:
        return real if owner is real.__self__ else getattr(owner, real.__name__)
    return types.MethodType(environment.substitute(real.__func__), owner)


def _partial(environment: Environment, real: Any, source: Source) -> Any:
    function, args, keywords = (
        environment.read(
            getattr(real, field), environment.conditions.field(real, field, f"{source.label}.{field}")
        )
        for field in ("func", "args", "keywords")
    )
    return type(real)(function, *args, **keywords)


def _property(environment: Environment, real: Any, source: Source) -> Any:
    return property(*map(environment.substitute, (real.fget, real.fset, real.fdel)))


def _cached_property(environment: Environment, real: Any, source: Source) -> Any:
    copy = functools.cached_property(environment.substitute(real.func))
    copy.attrname = real.attrname
    return copy


def _redecorated(environment: Environment, real: Any, source: Source) -> Any:
    return type(real)(environment.substitute(real.__func__))


WRAPPERS: dict[type, Maker] = {
    types.MethodType: _method,
    functools.partial: _partial,
    functools.partialmethod: _partial,
    property: _property,
    functools.cached_property: _cached_property,
    classmethod: _redecorated,
    staticmethod: _redecorated,
    type(functools.cache(len)): _memoised,
}


def wrapper_maker(real: Any) -> Maker | None:
    """How to rebuild `real` around stand-ins, if it is one of Python's function wrappers."""
    if type(real) in (types.BuiltinMethodType, types.MethodWrapperType):
        return None if real.__self__ is None or issubclass(type(real.__self__), types.ModuleType) else _method
    return WRAPPERS.get(type(real))
