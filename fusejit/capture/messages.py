"""`print`, `logging` and `warnings`: effects that a plan makes in every call, on that call's values."""

from __future__ import annotations

import functools
import logging
import sys
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusejit import tree
from fusejit.capture import handover
from fusejit.capture.bytecode import call_span
from fusejit.capture.environment import Environment, Globals
from fusejit.capture.foreign import Proxied, is_foreign, subject_of
from fusejit.plans.recording import Slot
from fusejit.plans.signature import is_device_array
from fusejit.plans.steps import Constant, constant
from fusejit.tracing.host import Request, host_call, host_effect, replayed_outcome
from fusejit.tracing.locations import user_frame
from fusejit.tracing.scalars import pinned
from fusejit.tracing.texts import Template, filled_in
from fusejit.tracing.trace import Function, current, operation

LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40, "critical": 50}
LOGGERS = (logging.Logger, logging.RootLogger, logging.LoggerAdapter)
QUERIES = ("isEnabledFor", "getEffectiveLevel")
FILTERS = (warnings.simplefilter, warnings.filterwarnings, warnings.resetwarnings)


@dataclass(frozen=True)
class Site:
    """The user's line that a record or a warning names."""

    file: str
    line: int
    function: str
    namespace: dict[str, object] = field(compare=False)

    @staticmethod
    def at(frame: types.FrameType) -> Site:
        namespace = frame.f_globals.real if isinstance(frame.f_globals, Globals) else frame.f_globals
        return Site(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, namespace)

    def call(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        """From a frame that looks like the user's."""
        code = _CALLER.__code__.replace(
            co_filename=self.file, co_firstlineno=self.line, co_name=self.function
        )
        types.FunctionType(code, self.namespace)(function, args, kwargs)


_CALLER = lambda function, args, kwargs: function(*args, **kwargs)


def _user_frames(traced: bool) -> list[types.FrameType]:
    """Innermost first: those of the traced function, or those of its callers."""
    frames, frame = list[types.FrameType](), user_frame()
    while frame is not None and len(frames) < 16:
        if isinstance(frame.f_globals, Globals) == traced:
            frames.append(frame)
        frame = frame.f_back and user_frame(frame.f_back)
    return frames


def _emit(
    owner: Any, method: str, site: Site | int | None, args: Sequence[object], kwargs: Mapping[str, object]
) -> None:
    """An integer `site` counts the callers of the jitted function."""
    function = getattr(owner, method) if method else owner
    args, kwargs = [*map(filled_in, args)], {name: filled_in(value) for name, value in kwargs.items()}
    if site is None:
        function(*args, **kwargs)
        return
    # A handler may keep its record.
    args = tree.map_leaves(lambda x: x.copy() if hasattr(x, "flags") or is_device_array(x) else x, args)
    if isinstance(site, int):
        site = Site.at((_user_frames(traced=False)[: site + 1] or [sys._getframe()])[-1])
    site.call(function, args, kwargs)


def _emit_nothing(*arguments: object) -> None:
    """A report lists effects, and makes none."""


class Message:
    """Stands for `print`, `warnings.warn`, or one of the functions that log."""

    def __init__(self, environment: Environment, real: Function, logger: Proxied | None = None) -> None:
        self.environment, self.real, self.logger = environment, real, logger
        self.__name__ = real.__name__

    def expect_call(self, frame: types.FrameType) -> None:
        """`frame` is loading this to call it, so the f-strings in that call can wait for their values."""
        if span := call_span(frame.f_code, frame.f_lasti):
            self.environment.trace.texts.spans[id(frame)] = span

    def __call__(self, /, *args: object, **kwargs: object) -> None:
        trace = self.environment.trace
        if trace is not current.get():
            self.real(*args, **kwargs)
            return
        try:
            template = trace.texts.template
            self._send([*map(template, args)], {name: template(value) for name, value in kwargs.items()})
        finally:
            trace.texts.spans.pop(id(sys._getframe(1)), None)

    @operation
    def _send(self, args: list[object], kwargs: dict[str, object]) -> None:
        environment, trace, name = self.environment, self.environment.trace, self.__name__
        if self.real is print:
            site, label = None, name
            args = [part if _request([part]).is_replayable() else str(part) for part in args]
            if (file := kwargs.get("file")) is not None and not is_foreign(file):  # one of the user's own
                print(*map(filled_in, args), **{key: filled_in(value) for key, value in kwargs.items()})  # type: ignore[call-overload]
                return
        else:
            label = f"{'warnings' if self.real is warnings.warn else 'logging'}.{name}"
            level = LEVELS.get(name) or (args[0] if name == "log" and args else None)
            if (
                self.logger is not None
                and level is not None
                and not query(environment, self.logger, "isEnabledFor", level)
            ):
                return
            site = _site(
                args.pop(2) if self.real is warnings.warn and len(args) > 2 else kwargs.pop("stacklevel", 1)
            )
        owner, method = (self.real, "") if self.logger is None else (self.logger.real, name)
        emit = _emit_nothing if trace.is_rehearsal else _emit
        given = {
            key: _slot_of(environment, value) if key == "file" else value for key, value in kwargs.items()
        }
        found = constant(owner) if self.logger is None else self.logger.slot
        request = Request(emit, (found, method, Constant(site, site), args, given), {}, label)
        if trace.is_eager and trace.recording.journal.is_replaying:
            replayed_outcome(trace, request)
        # These need the state of this very call: its exception, or the filters that it has set.
        elif (
            trace.is_eager
            or trace.warning_scopes
            or name == "exception"
            or "exc_info" in kwargs
            or not request.is_replayable()
        ):
            args = [filled_in(part) if type(part) is Template else part for part in args]
            send = functools.partial(emit, owner, method, site)
            handover.call_unknown(environment, send, (args, kwargs), {}, label, loses_gradient=False)
        else:
            host_effect(trace, request)


def _request(args: Sequence[object]) -> Request:
    return Request(_emit, args, {}, "")


def _site(level: Any) -> Site | int:
    frames, level = _user_frames(traced=True), max(int(pinned(level)), 1)
    return Site.at(frames[level - 1]) if level <= len(frames) else level - len(frames) - 1


def _slot_of(environment: Environment, file: object) -> Slot | None:
    if file is None:
        return None
    if (link := environment.links.get(id(file))) is not None:
        return environment.fetch(link.real, link.place)
    subject = subject_of(file)
    if subject.slot is None:
        environment.trace.retrace_always(f"it prints to {subject.label}, which may be new in each call")
    return subject.slot or environment.trace.recording.slot(subject.real)


def query(environment: Environment, logger: Proxied, method: str, *args: object) -> object:
    """A logger's settings, as they are in each call."""
    if environment.trace.is_eager:
        return _ask(logger.real, method, *map(pinned, args))
    return host_call(environment.trace, Request(_ask, (logger.slot, method, *args), {}, ""))


def _ask(logger: object, method: str, *args: object) -> object:
    return getattr(logger, method)(*args)


def logger_attribute(environment: Environment, logger: Proxied, name: str) -> Callable[..., object] | None:
    if name in QUERIES:
        return functools.partial(query, environment, logger, name)
    if name in (*LEVELS, "log", "exception"):
        return Message(environment, getattr(logger.real, name), logger)
    return None


class WarningScope:
    """`warnings.catch_warnings`. What it changes it also restores, so it is no effect by itself."""

    def __init__(self, environment: Environment, /, **options: Any) -> None:
        self.trace, self.options = environment.trace, options
        self.real = warnings.catch_warnings(**options)

    def __enter__(self) -> object:
        log = self.real.__enter__()
        self.had_filters = self.trace.sets_filters
        self.trace.sets_filters |= "action" in self.options
        self.trace.warning_scopes.append(log is not None)
        return log

    def __exit__(self, *error: Any) -> None:
        self.trace.warning_scopes.pop()
        self.trace.sets_filters = self.had_filters
        self.real.__exit__(*error)


def _set_filter(environment: Environment, real: Function, /, *args: object, **kwargs: object) -> None:
    if environment.trace.warning_scopes:
        real(*map(pinned, args), **kwargs)
    else:
        environment.call_unknown(real, args, kwargs, f"warnings.{real.__name__}")
    environment.trace.sets_filters = True


def _get_logger(environment: Environment, name: str | None = None) -> object:
    guards = environment.conditions
    place = guards.call(logging.getLogger, guards.pin(name, ""), label=f"the logger {name}")
    return environment.read(logging.getLogger(name), place)


def replacement(environment: Environment, real: Any) -> object:
    """The stand-in of a function of these modules, if it is not unknown code."""
    if (
        real is print
        or real is warnings.warn
        or any(real is getattr(logging, name) for name in (*LEVELS, "log"))
    ):
        return Message(environment, real)
    if any(real is function for function in FILTERS):
        return functools.partial(_set_filter, environment, real)
    if real is warnings.catch_warnings:
        return functools.partial(WarningScope, environment)
    return functools.partial(_get_logger, environment) if real is logging.getLogger else None
