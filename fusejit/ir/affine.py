"""Index arithmetic: what a view does to the position of an element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from fusejit.ir.arrays import Shape
from fusejit.ir.graph import Value


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop variable."""

    extent: int


@dataclass(frozen=True)
class Quotient:
    """`dividend // divisor`. A remainder is written with it, so that the two cancel in an address."""

    dividend: Affine
    divisor: int


@dataclass(frozen=True)
class Lookup:
    """An element of an index array, known to lie below `extent`."""

    array: Value
    index: Index
    extent: int


Atom: TypeAlias = Axis | Quotient | Lookup


class FormSize(NamedTuple):
    operations: int  # divisions and lookups, with each counted wherever it occurs
    magnitude: int  # no number in the computation is larger


class Affine:
    """A constant plus whole multiples of atoms."""

    __slots__ = ("_bounds", "_hash", "_size", "constant", "terms")

    def __init__(self, terms: dict[Atom, int], constant: int = 0) -> None:
        self.terms = terms
        self.constant = constant
        self._hash = hash((frozenset(terms.items()), constant))
        self._bounds: tuple[int, int] | None = None
        self._size: FormSize | None = None

    @staticmethod
    def of(atom: Atom) -> Affine:
        return ZERO if isinstance(atom, Axis) and atom.extent == 1 else Affine({atom: 1})

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and self.constant == other.constant and self.terms == other.terms

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other) if other else self
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
        return Affine({atom: k for atom, k in terms.items() if k}, self.constant + other.constant)

    def __sub__(self, other: Affine | int) -> Affine:
        return self + other * -1

    def __mul__(self, factor: int) -> Affine:
        if factor in (0, 1):
            return self if factor else ZERO
        return Affine({atom: k * factor for atom, k in self.terms.items()}, self.constant * factor)

    def __floordiv__(self, divisor: int) -> Affine:
        if divisor == 1:
            return self
        whole = Affine({atom: k // divisor for atom, k in self.terms.items() if k % divisor == 0})
        rest = self - whole * divisor
        low, high = rest.bounds()
        # Shifting the dividend to start at zero or above lets a kernel divide unsigned numbers.
        whole, rest = whole + low // divisor, rest - low // divisor * divisor
        return whole if low // divisor == high // divisor else whole + Affine.of(Quotient(rest, divisor))

    def bounds(self) -> tuple[int, int]:
        """Limits that the value never passes."""
        if self._bounds is None:
            self._bounds = self._find_bounds()
        return self._bounds

    def _find_bounds(self) -> tuple[int, int]:
        for atom, factor in self.terms.items():
            if isinstance(atom, Quotient) and factor % atom.divisor == 0:
                # Seen term by term, a remainder would seem as wide as its dividend.
                scale = -factor // atom.divisor
                if all(self.terms.get(inner) == k * scale for inner, k in atom.dividend.terms.items()):
                    low, high = (self - atom.dividend * scale - Affine({atom: factor})).bounds()
                    reach = (atom.divisor - 1) * scale
                    return low + min(reach, 0), high + max(reach, 0)
        low = high = self.constant
        for atom, factor in self.terms.items():
            if isinstance(atom, Quotient):
                ends = [end // atom.divisor * factor for end in atom.dividend.bounds()]
            else:
                ends = [0, (atom.extent - 1) * factor]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def size(self) -> FormSize:
        if self._size is None:
            operations, total, within = 0, abs(self.constant), 0
            for atom, factor in self.terms.items():
                if isinstance(atom, Quotient):
                    inner = atom.dividend.size()
                    total += abs(factor) * (inner.magnitude // atom.divisor + 1)
                else:
                    inner = size_of(atom.index if isinstance(atom, Lookup) else ())
                    total += abs(factor) * atom.extent
                operations += inner.operations + (not isinstance(atom, Axis))
                within = max(within, inner.magnitude)
            self._size = FormSize(operations, max(total, within))
        return self._size

    def substitute(self, replace: Callable[[Axis], Affine]) -> Affine:
        result = Affine({}, self.constant)
        for atom, factor in self.terms.items():
            if isinstance(atom, Axis):
                term = replace(atom)
            elif isinstance(atom, Quotient):
                term = atom.dividend.substitute(replace) // atom.divisor
            else:
                index = tuple(part.substitute(replace) for part in atom.index)
                term = Affine.of(Lookup(atom.array, index, atom.extent))
            result += term * factor
        return result

    def axes(self) -> set[Axis]:
        found: set[Axis] = set()
        for atom in self.terms:
            if isinstance(atom, Axis):
                found.add(atom)
            else:
                found |= atom.dividend.axes() if isinstance(atom, Quotient) else axes_of(atom.index)
        return found


ZERO = Affine({})
Index: TypeAlias = tuple[Affine, ...]


def constant(value: int) -> Affine:
    return Affine({}, value)


def axes_of(index: Index) -> set[Axis]:
    return set().union(*[part.axes() for part in index])


def size_of(index: Index) -> FormSize:
    sizes = [part.size() for part in index]
    return FormSize(
        sum(size.operations for size in sizes), max([size.magnitude for size in sizes], default=0)
    )


def dot(index: Index, strides: Sequence[int]) -> Affine:
    return sum((part * stride for part, stride in zip(index, strides, strict=True)), ZERO)


def row_major_strides(shape: Shape) -> tuple[int, ...]:
    """In elements."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def unravel(flat: Affine, shape: Shape) -> Index:
    index = []
    for extent in reversed(shape[1:]):
        above = flat // extent
        index.append(flat - above * extent)
        flat = above
    return (flat, *reversed(index)) if shape else ()
