"""What the functions and containers that traced code has made hold."""

from __future__ import annotations

import functools
import types
from collections import deque

from fusejit.capture.cells import contents_of
from fusejit.capture.contents import instance_dict
from fusejit.capture.environment import Environment
from fusejit.capture.foreign import is_foreign
from fusejit.introspection import module_name
from fusejit.tracing.atoms import is_atom
from fusejit.tracing.conversion import is_traced


def contents_behind(environment: Environment, root: object) -> list[object]:
    """All that `root` leads to, in an order that stays the same until one of those objects is changed.

    The stand-ins of outside objects are not entered: they fill as they are read, and track their own writes.
    """
    found, seen, pending = [], set(), list(_parts(root))
    while pending:
        found.append(thing := pending.pop())
        is_closed = is_atom(thing) or is_traced(thing) or is_foreign(thing) or id(thing) in environment.links
        if not is_closed and id(thing) not in seen:
            seen.add(id(thing))
            pending.extend(_parts(thing))
    return found


def _parts(thing: object) -> list[object]:
    if isinstance(thing, types.FunctionType):
        return [*map(contents_of, thing.__closure__ or ()), thing.__defaults__, thing.__kwdefaults__]
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, dict):
        return [*thing, *thing.values()]
    if isinstance(thing, list | tuple | set | deque):
        return list(thing)
    is_ours = module_name(type(thing)).startswith("fusejit.") or isinstance(thing, type | types.ModuleType)
    return [] if is_ours else list((instance_dict(thing) or {}).values())
