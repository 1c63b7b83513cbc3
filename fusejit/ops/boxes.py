"""Boxes: the part of an array that a basic slice takes, as one range for each axis."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

from fusejit.ir import Shape

Box: TypeAlias = tuple[range, ...]


def whole(shape: Shape) -> Box:
    return tuple(range(extent) for extent in shape)


def along(shape: Shape, axis: int, span: range) -> Box:
    return (*whole(shape[:axis]), span, *whole(shape[axis + 1 :]))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def size_of(box: Box) -> int:
    return math.prod(map(len, box))


def as_slices(box: Box) -> tuple[slice, ...]:
    return tuple(
        slice(span.start, span.stop if span.stop >= 0 else None, span.step) if span else slice(0)
        for span in box
    )


def compose(outer: Box, inner: Box) -> Box:
    """The box in the original array that `inner` takes from the slice `outer`."""
    return tuple(span[part] for span, part in zip(outer, as_slices(inner), strict=True))


def relative(outer: Box, inner: Box) -> Box | None:
    """Undo `compose`; None if `inner` does not lie inside `outer`. Neither is empty."""
    spans = []
    for big, small in zip(outer, inner, strict=True):
        if small[0] not in big or small[-1] not in big or (len(small) > 1 and small.step % big.step):
            return None
        start, step = big.index(small[0]), small.step // big.step if len(small) > 1 else 1
        spans.append(range(start, start + step * len(small), step))
    return tuple(spans)


def ends(span: range) -> tuple[int, int]:
    return min(span[0], span[-1]), max(span[0], span[-1])


def disjoint(first: Box, second: Box) -> bool:
    """True only if no element is in both. Neither is empty."""
    for a, b in zip(first, second, strict=True):
        (a_low, a_high), (b_low, b_high) = ends(a), ends(b)
        if a_high < b_low or b_high < a_low or (a_low - b_low) % math.gcd(a.step, b.step):
            return True
    return False


def hull(first: Box, second: Box) -> Box:
    pairs = [ends(a) + ends(b) for a, b in zip(first, second, strict=True)]
    return tuple(range(min(pair), max(pair) + 1) for pair in pairs)


def cover(parts: Sequence[Box], more: Box) -> tuple[Box, ...]:
    """A few boxes around `parts` and `more`. They are exact for an array that is filled in nested loops."""
    parts = [*parts, more]
    while len(parts) > 1:
        pairs = list(itertools.pairwise(parts))
        gaps = [size_of(hull(a, b)) - size_of(a) - size_of(b) for a, b in pairs]
        if min(gaps) > 0 and len(parts) <= len(more):
            break
        k = gaps.index(min(gaps))
        parts[k : k + 2] = [hull(*pairs[k])]
    return tuple(parts)
