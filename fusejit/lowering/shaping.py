"""Choosing a kernel's loops: which axes to split, unroll and merge, and which one the lanes run along."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fusejit.fusion.accesses import LONG, TINY
from fusejit.ir.affine import Affine, Axis, Quotient, dot
from fusejit.lowering.draft import Draft, Element, Loops, Scalar, lookups
from fusejit.lowering.kernel import Code

MOST_UNROLLED_COPIES = 16
MOST_UNROLLED_STEPS = 1200
FEWEST_UNROLLED_POINTS = 256  # below this, the larger kernel would never repay its compilation
MOST_SPLITS = 3

Strides = Sequence[tuple[int, ...]]


@dataclass
class Nest:
    """Loops after merging. A merged loop has its innermost axis's strides, and the extents' product."""

    parallel: list[Axis]
    swept: list[Axis]
    extents: dict[Axis, int]
    vector: Axis | None


class Addresses:
    """The part of a draft that its results need, with the memory positions that it touches."""

    def __init__(self, draft: Draft, strides: Strides) -> None:
        self.draft, self.strides = draft, strides
        self.steps = self.live_steps()
        self.loads = [(self.of(s.detail), s.dtype.itemsize) for s in self.steps if s.code is Code.LOAD]
        self.stores = [(self.of(result.element), result.step.dtype.itemsize) for result in draft.results]
        pending = [form for form, _ in self.loads + self.stores] + [s.form for s in self.steps if s.form]
        self.forms: list[Affine] = []
        while pending:
            self.forms.append(form := pending.pop())
            pending.extend(atom.dividend for atom in form.terms if isinstance(atom, Quotient))

    def of(self, element: Element) -> Affine:
        address = dot(element.position, self.strides[element.array])
        return address if element.part is None else address * 2 + element.part

    def looked_up(self, form: Affine) -> Iterator[Scalar]:
        return (self.draft.pulled[lookup.array, lookup.index, None] for lookup in lookups(form))

    def live_steps(self) -> list[Scalar]:
        draft = self.draft
        pending = [
            step
            for r in draft.results
            for step in (r.step, r.mask, *self.looked_up(self.of(r.element)))
            if step
        ]
        pending += [step for pair in draft.recurrence for step in pair]
        live: set[Scalar] = set()
        while pending:
            if (step := pending.pop()) not in live:
                live.add(step)
                pending.extend(step.args)
                if form := self.of(step.detail) if step.code is Code.LOAD else step.form:
                    pending.extend(self.looked_up(form))
        return [step for step in draft.steps.values() if step in live]

    def merge(self, axes: Sequence[Axis]) -> dict[Axis, int]:
        """Two loops are one if every index steps along the outer by the whole length of the inner."""
        extents = {axis: axis.extent for axis in axes}
        while pair := next(
            (
                (outer, inner)
                for inner in reversed(extents)
                for outer in reversed(extents)
                if outer is not inner
                and all(f.terms.get(outer, 0) == f.terms.get(inner, 0) * extents[inner] for f in self.forms)
            ),
            None,
        ):
            extents[pair[1]] *= extents.pop(pair[0])
        return extents

    def lane_cost(self, axis: Axis, extent: int) -> float:
        """How badly lanes along this axis would use memory, and how many of them would idle."""

        def penalty(form: Affine) -> int:
            if any(axis in Affine.of(atom).axes() for atom in form.terms if not isinstance(atom, Axis)):
                return 8
            stride = abs(form.terms.get(axis, 0))
            return 0 if stride <= 1 else 1 if stride <= TINY else 8

        traffic = sum(penalty(form) * size for form, size in self.loads)
        traffic += 2 * sum(penalty(form) * size for form, size in self.stores if axis in form.axes())
        return (traffic + 8) * max(1.0, LONG / 2 / extent)

    def nest(self) -> Nest:
        loops = self.draft.loops
        if self.draft.is_ordered:
            innermost = loops.parallel[-1] if loops.parallel else None
            return Nest(loops.parallel, [], {axis: axis.extent for axis in loops.parallel}, innermost)
        parallel, swept = self.merge(loops.parallel), self.merge(loops.swept)
        extents = parallel | swept
        candidates = list(extents)
        if self.draft.recurrence:
            candidates = list(parallel) if self.draft.wants_lanes else []
        elif any(result.mode == "across" for result in self.draft.results):
            # Only along the last swept axis are the totals of neighbouring lanes next to each other.
            candidates = [axis for axis in swept if axis is loops.swept[-1]]
        # Ties go to the last axis, which is a swept one if there is any.
        vector = min(reversed(candidates), key=lambda axis: self.lane_cost(axis, extents[axis]), default=None)

        def ordered(axes: dict[Axis, int]) -> list[Axis]:
            """The vector axis goes last, and before it one that a transposed operand is contiguous along."""
            return sorted(
                axes, key=lambda axis: (axis is vector, any(f.terms.get(axis) == 1 for f, _ in self.loads))
            )

        return Nest(ordered(parallel), ordered(swept), extents, vector)


def shape_loops(
    make_draft: Callable[[Loops], Draft], loops: Loops, strides: Strides, first: Draft
) -> Addresses:
    """`first` is the draft over `loops` as they are; it is made again whenever they change."""
    addresses = Addresses(first, strides)
    if first.recurrence or first.is_ordered or any(result.mode == "across" for result in first.results):
        return addresses
    for _ in range(MOST_SPLITS):
        if not split_divided_axis(addresses, loops):
            break
        addresses = Addresses(make_draft(loops), strides)
    return Addresses(make_draft(loops), strides) if unroll_tiny_axes(addresses, loops) else addresses


def split_divided_axis(addresses: Addresses, loops: Loops) -> bool:
    """Two nested loops need no division to find a position in a reshaped view."""
    for quotient in (atom for form in addresses.forms for atom in form.terms if isinstance(atom, Quotient)):
        for axis, factor in quotient.dividend.terms.items():
            length, remainder = divmod(quotient.divisor, factor)
            if (
                isinstance(axis, Axis)
                and not remainder
                and 1 < length < axis.extent
                and axis.extent % length == 0
            ):
                outer, inner = Axis(axis.extent // length), Axis(length)
                both = {axis: Affine.of(outer) * length + Affine.of(inner)}
                loops.binding = both | {
                    old: form.substitute(lambda other: both.get(other) or Affine.of(other))  # noqa: B023
                    for old, form in loops.binding.items()
                }
                axes = loops.parallel if axis in loops.parallel else loops.swept
                axes[axes.index(axis) : axes.index(axis) + 1] = [outer, inner]
                return True
    return False


def unroll_tiny_axes(addresses: Addresses, loops: Loops) -> bool:
    """Lanes would be wasted along such an axis, and its copies often share work."""
    extents = addresses.nest().extents
    if math.prod(extent for extent in extents.values() if extent > TINY) < FEWEST_UNROLLED_POINTS:
        return False
    copies = 1
    for axis in reversed(extents):
        is_innermost = any(
            abs(form.terms.get(axis, 0)) == 1 for form, _ in addresses.loads + addresses.stores
        )
        # Along the axis of a `stack`, each copy computes one piece instead of choosing among all of them.
        picks_piece = any(
            s.code is Code.WITHIN and s.form and s.form.axes() == {axis} for s in addresses.steps
        )
        grown = copies * axis.extent
        affordable = grown <= MOST_UNROLLED_COPIES and grown * len(addresses.steps) <= MOST_UNROLLED_STEPS
        if extents[axis] == axis.extent <= TINY and (is_innermost or picks_piece) and affordable:
            copies = grown
            if axis in loops.parallel:
                loops.parallel.remove(axis)
                loops.unrolled_parallel.append(axis)
            else:
                loops.swept.remove(axis)
                loops.unrolled_swept.append(axis)
    return copies > 1
