"""Operations on gradients that carry a mask of the elements that the loss depends on."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fusejit import ops
from fusejit.ir import Cotangent, Value, apply
from fusejit.ops import boxes
from fusejit.ops.sources import const, constant_of, unset
from fusejit.ops.views import Update, take_box, update


def dense(cotangent: Cotangent) -> Value:
    """The gradient as a plain array."""
    if cotangent.selected is None or cotangent.zeroed:
        return cotangent.value
    return ops.where(cotangent.selected, cotangent.value, 0)


def zeroed(cotangent: Cotangent) -> Cotangent:
    return Cotangent(dense(cotangent), cotangent.selected)


def masked(cotangent: Cotangent) -> Cotangent:
    """With its mask spelled out, for a rule that is about to drop elements."""
    if cotangent.selected is not None:
        return cotangent
    return Cotangent(cotangent.value, const(True, bool, cotangent.value.shape))


def moved(cotangent: Cotangent, move: Callable[[Value], Value]) -> Cotangent:
    """Rearrange or sum the gradient and its mask alike. A sum of masks is their union."""
    value, selected, is_zeroed = cotangent
    return Cotangent(move(value), None if selected is None else move(selected), is_zeroed)


def restricted(cotangent: Cotangent, keep: Value) -> Cotangent:
    return Cotangent(
        cotangent.value, keep if cotangent.selected is None else cotangent.selected & keep, False
    )


def derived(incoming: Cotangent, result: Value | Cotangent) -> Cotangent:
    """Hand the mask of `incoming` on to what an element-by-element rule made of its value."""
    if isinstance(result, Value):
        return Cotangent(result, incoming.selected, incoming.zeroed and result is incoming.value)
    return result if incoming.selected is None else restricted(result, incoming.selected)


def accumulate(total: Cotangent, more: Cotangent) -> Cotangent:
    if total.selected is more.selected and not (total.zeroed or more.zeroed):
        return Cotangent(_add(total.value, more.value), total.selected, False)
    value = _add(dense(total), dense(more))
    if total.selected is None or more.selected is None:
        return Cotangent(value)
    return Cotangent(value, _add(total.selected, more.selected))


def joined(first: Cotangent, second: Cotangent) -> Cotangent | None:
    """The sum of the gradients of two slices that make up an array, as `roll` reads it: a concatenation."""
    if first.selected is None or second.selected is None or not (first.zeroed and second.zeroed):
        return None
    value, selected = _side_by_side(first.value, second.value), _side_by_side(first.selected, second.selected)
    if value is None or selected is None:
        return None
    is_full = all(constant_of(mask.operands[1]) for mask in (first.selected, second.selected))
    return Cotangent(value, None if is_full else selected)


def _side_by_side(a: Value, b: Value) -> Value | None:
    if not (isinstance(a.op, Update) and isinstance(b.op, Update) and _is_on_zeros(a) and _is_on_zeros(b)):
        return None
    if a.operands[1].size + b.operands[1].size != a.size or not boxes.disjoint(a.op.box, b.op.box):
        return None
    return update(update(unset(a.shape, a.dtype), a.operands[1], a.op.box), b.operands[1], b.op.box)


def _is_on_zeros(write: Value) -> bool:
    return bool(constant_of(write.operands[0]) == 0)


def _add(first: Value, second: Value) -> Value:
    """Adding the gradient of a small slice, or of a few indexed elements, costs only their size."""
    for total, more in ((first, second), (second, first)):
        if isinstance(more.op, Update | ops.Scatter) and _is_on_zeros(more):
            _, piece, *where = more.operands
            if isinstance(more.op, Update):
                if 2 * piece.size <= more.size:
                    old = take_box(total, more.op.box)
                    return update(total, piece if constant_of(old) == 0 else old + piece, more.op.box)
            elif (more.op.mode == "add" or constant_of(piece) is np.True_) and _takes_scatter(total, piece):
                return apply(more.op, total, piece, *where)
    return first + second


def _takes_scatter(total: Value, piece: Value) -> bool:
    """Whether writing into `total` is free, or worth storing it for."""
    return isinstance(total.op, ops.Scatter) or 2 * piece.size <= total.size
