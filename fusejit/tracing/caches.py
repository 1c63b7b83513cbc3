"""Noticing a hand-written cache under a gradient.

A branch on `key == w` returns a number that was stored for this very `w`, and which no gradient reaches.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from fusejit import ops
from fusejit.ir import Value
from fusejit.tracing.scopes import Scopes

FATE = "equals outside data, and Python branches on that as a cache does"
# Equality with these holds all around a point, so a branch on it loses nothing.
STEP_FUNCTIONS = ("sign", "floor", "ceil", "rint", "trunc", "floor_divide", "heaviside")


class Match(NamedTuple):
    key: Value
    ok: Value  # whether all of it equals the outside data


def matches_behind(flag: Value, scopes: Scopes, known: Container[Value]) -> Iterator[Match]:
    """The tests of a differentiated value against data that `flag` is made from."""
    pending, seen = [flag] if any(stretch.differentiated for stretch in scopes.open) else [], {flag}
    while pending:
        value = pending.pop()
        if value in known or value.op is None or ops.is_differentiable(value.dtype):
            continue
        if value.op.name in ("equal", "not_equal") and value.size:
            for key, other in (value.operands, value.operands[::-1]):
                is_step = key.op is not None and key.op.name in STEP_FUNCTIONS
                is_data = not isinstance(other.op, ops.Const) and not scopes.is_differentiated(other)
                if is_data and not is_step and scopes.is_differentiated(key):
                    yield Match(key, ops.reduce(np.bitwise_and, ops.ufuncs.equal(key, other)))
        pending.extend(operand for operand in value.operands if operand not in seen)
        seen.update(value.operands)
