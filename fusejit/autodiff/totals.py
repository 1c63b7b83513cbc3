"""Adding up the terms of one array's gradient."""

from __future__ import annotations

import math

import numpy as np

from fusejit import ops
from fusejit.ir import Cotangent, Shape, SparseCotangent, Term, Value
from fusejit.ops import boxes
from fusejit.ops.indexing import scatter_sum


class Total:
    """Each term is added as it comes, so that it need not stay alive until the last."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.terms: list[Term] = []
        self.sum: Cotangent | None = None
        self.sum_but_last: Cotangent | None = None

    def add(self, term: Term) -> None:
        if isinstance(term, Cotangent):
            term = unbroadcast(term, self.shape)
        elif self.terms and (whole := concatenated(self.terms[-1], term, self.shape)):
            self.terms.pop()
            self.sum, term = self.sum_but_last, whole
        self.sum_but_last, self.sum = self.sum, self.plus(term)
        self.terms.append(term)

    def plus(self, term: Term) -> Cotangent:
        if self.sum is None:
            return spread(term, self.shape)
        first, last = self.terms[0], self.terms[-1]
        if isinstance(term, SparseCotangent) and (self.is_small(term) or (scatters(term) and scatters(last))):
            return added_in_place(self.sum, term)
        if len(self.terms) == 1 and isinstance(first, SparseCotangent) and self.is_small(first):
            return added_in_place(spread(term, self.shape), first)
        return added(self.sum, spread(term, self.shape))

    def is_small(self, term: Term) -> bool:
        """Whether a total is worth storing, to write this term into it."""
        return isinstance(term, SparseCotangent) and 2 * term.piece.value.size <= math.prod(self.shape)

    def for_outer_total(self) -> list[Term]:
        """Sparse terms stay apart, or each kernel of a long loop would make a gradient of the whole array."""
        is_sparse = len(self.terms) == 1 or all(self.is_small(term) or scatters(term) for term in self.terms)
        return self.terms if is_sparse or self.sum is None else [self.sum]


def scatters(term: Term) -> bool:
    return isinstance(term, SparseCotangent) and term.box is None


def unbroadcast(g: Cotangent, shape: Shape) -> Cotangent:
    axes = [axis for axis, (a, b) in enumerate(zip(shape, g.value.shape, strict=True)) if a != b]
    return ops.zeroed(g).moved(lambda part: ops.reduce(np.add, part, axes, keepdims=True)) if axes else g


def spread(term: Term, shape: Shape) -> Cotangent:
    """Over the whole array."""
    if isinstance(term, Cotangent):
        return term
    nothing = Cotangent(ops.const(0, term.piece.value.dtype, shape), ops.const(False, bool, shape))
    return added_in_place(nothing, term)


def added(a: Cotangent, b: Cotangent) -> Cotangent:
    if a.selected is b.selected and not (a.zeroed or b.zeroed):
        return Cotangent(a.value + b.value, a.selected, False)
    value = ops.dense(a) + ops.dense(b)
    return Cotangent(value, None if a.selected is None or b.selected is None else a.selected + b.selected)


def added_in_place(total: Cotangent, term: SparseCotangent) -> Cotangent:
    piece, box, indices = term
    gradient, read, mask = ops.dense(piece), ops.mask_of(piece), total.selected
    if box is None:
        value = scatter_sum(ops.dense(total), indices, gradient)
        true = ops.full_like(read, True)
        return Cotangent(value, None if mask is None else ops.scatter("set", mask, indices, true, read))

    def plus_piece(whole: Value, part: Value) -> Value:
        old = ops.take_box(whole, box)
        return ops.update(whole, part if ops.constant_of(old) == 0 else old + part, box)

    return Cotangent(plus_piece(ops.dense(total), gradient), None if mask is None else plus_piece(mask, read))


def concatenated(first: Term, second: SparseCotangent, shape: Shape) -> Cotangent | None:
    """The sum of the gradients of two slices that make up an array, as `roll` reads it."""
    if isinstance(first, Cotangent):
        return None
    (a, a_box, _), (b, b_box, _) = first, second
    if a_box is None or b_box is None:
        return None
    if a.value.size + b.value.size != math.prod(shape) or not boxes.disjoint(a_box, b_box):
        return None

    def side_by_side(x: Value, y: Value) -> Value:
        return ops.update(ops.update(ops.unset(shape, x.dtype), x, a_box), y, b_box)

    value, masks = side_by_side(ops.dense(a), ops.dense(b)), (ops.mask_of(a), ops.mask_of(b))
    return Cotangent(value, None if all(map(ops.constant_of, masks)) else side_by_side(*masks))
