"""The two facts that are read from the user's bytecode, which is never changed."""

from __future__ import annotations

import dis
import sys
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

NULL_FOLLOWS_CALLEE = sys.version_info >= (3, 13)


@lru_cache(maxsize=1024)
def compares_identities(code: CodeType) -> bool:
    """Whether the code has an `is` whose right side is not a constant."""
    steps = pairwise(dis.get_instructions(code))
    if any(step.opname == "IS_OP" and before.opname != "LOAD_CONST" for before, step in steps):
        return True
    return any(compares_identities(inner) for inner in code.co_consts if isinstance(inner, CodeType))


def is_loading_callee(frame: FrameType) -> bool:
    """Whether the name that `frame` is loading is about to be called.

    `float` and `np.float32` are both converters and dtypes. Only a call needs a stand-in, and everywhere
    else the real type keeps `x.dtype.type is np.float32`, `astype(float)` and `match` exact.
    """
    return frame.f_lasti in _callee_offsets(frame.f_code)


@lru_cache(maxsize=1024)
def _callee_offsets(code: CodeType) -> frozenset[int]:
    offsets: set[int] = set()
    instructions = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    in_callee = False  # inside the dotted name that follows a pushed NULL
    for step, following in pairwise(instructions):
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
