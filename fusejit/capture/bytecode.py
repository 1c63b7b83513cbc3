"""What is read from the user's bytecode, which is never changed."""

from __future__ import annotations

import dis
import re
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice, pairwise
from types import CodeType, FrameType

from fusejit.tracing.texts import CallSpan

_TRUTH_TEST = re.compile("POP_JUMP_.*IF_(TRUE|FALSE)")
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


def cannot_be_followed(code: CodeType) -> bool:
    """Whether a copy would differ: it cannot delete a real global, or find the subclasses of a mirror."""
    return _uses(code, "DELETE_GLOBAL") or mentions(code, "__subclasses__")


def catches_errors(code: CodeType) -> bool:
    """Whether the code has an `except` that names a class."""
    return _uses(code, "CHECK_EXC_MATCH")


def is_in_try(frame: FrameType) -> bool:
    """Whether such an `except` may be around the line that `frame` is running."""
    entries = vars(dis.Bytecode(frame.f_code))["exception_entries"] if catches_errors(frame.f_code) else ()
    return any(entry.start <= frame.f_lasti < entry.end for entry in entries)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [
        step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "NOP", "KW_NAMES")
    ]


def _only_pushes(step: dis.Instruction) -> bool:
    name = step.opname
    return name == "PUSH_NULL" or (
        name.startswith("LOAD_") and not name.endswith(("ATTR", "METHOD", "SPECIAL"))
    )


def _rearranges(step: dis.Instruction) -> bool:
    """Whether the stack cannot be followed past this by counting."""
    return step.opcode in dis.hasjrel or step.opname in (
        "COPY",
        "SWAP",
        "CALL_FUNCTION_EX",
        "RETURN_VALUE",
        "YIELD_VALUE",
    )


def _is_peeked(steps: Sequence[dis.Instruction], position: int) -> bool:
    """Whether what this instruction loads is used only for one item, its length, or to add to it."""
    following = steps[position + 1]
    if following.opname in ("LOAD_METHOD", "LOAD_ATTR"):
        return following.argval in ("append", "get")
    if following.opname in ("CONTAINS_OP", "TO_BOOL", "UNARY_NOT") or _TRUTH_TEST.fullmatch(following.opname):
        return True
    if following.opname in ("PRECALL", "CALL"):
        start = next(k for k in range(position, -1, -1) if steps[k].opname != "LOAD_ATTR")
        is_len = steps[start - 1].opname == "LOAD_GLOBAL" and steps[start - 1].argval == "len"
        return following.arg == 1 and is_len and _only_pushes(steps[start])
    above = 0
    for step in islice(steps, position + 1, None):
        is_subscript = step.opname in ("BINARY_SUBSCR", "STORE_SUBSCR") or step.argrepr == "[]"
        if (is_subscript and above == 1) or (step.opname == "BINARY_SLICE" and above == 2):
            return True
        if _rearranges(step) or not (above or _only_pushes(step)):
            return False
        above += dis.stack_effect(step.opcode, step.arg)
        if above < 1:
            return False
    return False


def is_loading_to_peek(frame: FrameType) -> bool:
    return frame.f_lasti in _peek_offsets(frame.f_code)


@lru_cache(maxsize=1024)
def _peek_offsets(code: CodeType) -> frozenset[int]:
    steps = _instructions(code)
    loads = [
        k
        for k, step in enumerate(steps[:-1])
        if (step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "BINARY_SUBSCR") or step.argrepr == "[]")
        and _is_peeked(steps, k)
    ]
    return frozenset(offset for k in loads for offset in range(steps[k].offset, steps[k + 1].offset, 2))


@lru_cache(maxsize=1024)
def only_peeks_at(code: CodeType, variable: str) -> bool:
    """Whether that is all that the code does with a closure variable."""
    steps = _instructions(code)
    uses = [k for k, step in enumerate(steps) if step.opname.endswith("_DEREF") and step.argval == variable]
    nested = [inner for inner in _nested(code) if variable in inner.co_freevars]
    is_own = all(steps[k].opname == "LOAD_DEREF" and _is_peeked(steps, k) for k in uses)
    return is_own and all(only_peeks_at(inner, variable) for inner in nested)


@lru_cache(maxsize=1024)
def call_span(code: CodeType, offset: int) -> CallSpan | None:
    """The call whose function is being loaded at `offset`, unless its arguments branch."""
    if offset not in _callee_offsets(code):
        return None
    steps = [step for step in _instructions(code) if step.offset > offset and step.opname != "PRECALL"]
    del steps[: NULL_FOLLOWS_CALLEE and steps[0].opname == "PUSH_NULL"]
    stack: list[frozenset[int]] = []  # for each item, the fields whose text it is made of
    for step, following in pairwise(steps):
        name, count, effect = step.opname, step.arg or 0, dis.stack_effect(step.opcode, step.arg)
        if name in ("CALL", "CALL_KW"):
            taken = count + (name == "CALL_KW")
            if len(stack) == taken:
                return CallSpan(code, range(offset, following.offset), frozenset().union(*stack))
            effect = -taken - 1
        if _rearranges(step) or (
            len(stack) + min(effect, 0) < 1 and not _only_pushes(step) and name[:6] != "BUILD_"
        ):
            return None
        if _only_pushes(step):
            stack += [frozenset()] * effect
            continue
        start = len(stack) - 1 + min(effect, 0) + (name.startswith("BUILD_") and count == 0)
        made = frozenset().union(*stack[start:]) if name == "BUILD_STRING" else frozenset[int]()
        if name.startswith("FORMAT_"):
            made = frozenset(range(step.offset, following.offset, 2))
        stack[start:] = [made] * (len(stack) + effect - start)
    return None


@lru_cache(maxsize=1024)
def compares_identities(code: CodeType) -> bool:
    """Whether the code uses `id`, or has an `is` whose right side is not a constant."""
    if "id" in code.co_names:
        return True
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
