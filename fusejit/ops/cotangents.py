"""Operations on gradients that carry a mask of the elements that the loss depends on."""

from __future__ import annotations

from collections.abc import Callable

from fusejit import ops
from fusejit.ir import Cotangent, Value
from fusejit.ops.sources import const, constant_of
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


def _add(first: Value, second: Value) -> Value:
    """Adding the gradient of a small slice costs the size of the slice."""
    for total, more in ((first, second), (second, first)):
        if isinstance(more.op, Update):
            base, piece = more.operands
            if constant_of(base) == 0 and 2 * piece.size <= base.size:
                return update(total, take_box(total, more.op.box) + piece, more.op.box)
    return first + second
