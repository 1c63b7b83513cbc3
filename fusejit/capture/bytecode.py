"""What is read from the user's bytecode, which is never changed."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

NULL_FOLLOWS_CALLEE = sys.version_info >= (3, 13)


def _pairs(code: CodeType) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    return pairwise(step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")


def _nested(code: CodeType) -> list[CodeType]:
    return [inner for inner in code.co_consts if isinstance(inner, CodeType)]


def mentions(code: CodeType, *names: str) -> bool:
    return any(name in code.co_names for name in names) or any(
        mentions(inner, *names) for inner in _nested(code)
    )


@lru_cache(maxsize=1024)
def _uses(code: CodeType, opname: str) -> bool:
    is_own = any(step.opname == opname for step, _ in _pairs(code))
    return is_own or any(_uses(inner, opname) for inner in _nested(code))


def deletes_a_global(code: CodeType) -> bool:
    return _uses(code, "DELETE_GLOBAL")


def catches_errors(code: CodeType) -> bool:
    """Whether the code has an `except` that names a class."""
    return _uses(code, "CHECK_EXC_MATCH")


def _is_append(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval == "append"


def is_loading_to_append(frame: FrameType) -> bool:
    """Whether the name that `frame` is loading is followed by `.append`."""
    return "append" in frame.f_code.co_names and frame.f_lasti in _append_offsets(frame.f_code)


@lru_cache(maxsize=1024)
def _append_offsets(code: CodeType) -> frozenset[int]:
    loads = (
        pair
        for pair in _pairs(code)
        if pair[0].opname in ("LOAD_GLOBAL", "LOAD_ATTR") and _is_append(pair[1])
    )
    return frozenset(
        offset for step, following in loads for offset in range(step.offset, following.offset, 2)
    )


def only_appends_to(code: CodeType, variable: str) -> bool:
    """Whether each use of a closure variable is followed by `.append`."""
    if "append" not in code.co_names or any(variable in inner.co_freevars for inner in _nested(code)):
        return False
    uses = [pair for pair in _pairs(code) if pair[0].opname.endswith("_DEREF") and pair[0].argval == variable]
    return all(step.opname == "LOAD_DEREF" and _is_append(following) for step, following in uses)


@lru_cache(maxsize=1024)
def compares_identities(code: CodeType) -> bool:
    """Whether the code has an `is` whose right side is not a constant."""
    if any(step.opname == "IS_OP" and before.opname != "LOAD_CONST" for before, step in _pairs(code)):
        return True
    return any(compares_identities(inner) for inner in _nested(code))


def is_loading_callee(frame: FrameType) -> bool:
    """Whether the name that `frame` is loading is about to be called.

    `float` and `np.float32` are both converters and dtypes. Only a call needs a stand-in, and everywhere
    else the real type keeps `x.dtype.type is np.float32`, `astype(float)` and `match` exact.
    """
    return frame.f_lasti in _callee_offsets(frame.f_code)


@lru_cache(maxsize=1024)
def _callee_offsets(code: CodeType) -> frozenset[int]:
    offsets: set[int] = set()
    in_callee = False  # inside the dotted name that follows a pushed NULL
    for step, following in _pairs(code):
        flagged = bool((step.arg or 0) & 1)
        if step.opname == "LOAD_METHOD" or (
            step.opname == "LOAD_ATTR" and flagged and sys.version_info >= (3, 12)
        ):
            is_callee, in_callee = True, False
        elif NULL_FOLLOWS_CALLEE:
            is_callee = (step.opname == "LOAD_GLOBAL" and flagged) or following.opname == "PUSH_NULL"
        elif step.opname == "PUSH_NULL":
            is_callee, in_callee = False, True
        else:
            in_callee = in_callee or (step.opname == "LOAD_GLOBAL" and flagged)
            is_callee = in_callee and following.opname not in ("LOAD_ATTR", "LOAD_METHOD")
            in_callee = in_callee and not is_callee
        if is_callee:
            # While a specialised instruction runs, the frame may point into its inline cache.
            offsets.update(range(step.offset, following.offset, 2))
    return frozenset(offsets)
