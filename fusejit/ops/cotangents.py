"""Cotangents as plain arrays."""

from __future__ import annotations

from fusejit.ir import Cotangent, Value
from fusejit.ops.promotion import where


def dense(g: Cotangent) -> Value:
    """The gradient, with zeros outside its mask."""
    return g.value if g.selected is None or g.zeroed else where(g.selected, g.value, 0)


def zeroed(g: Cotangent) -> Cotangent:
    return Cotangent(dense(g), g.selected)
