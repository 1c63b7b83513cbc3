"""The types of a loop's state and of a branch's results, alike for plain and traced arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusejit import tree
from fusejit.ir import DType, Shape
from fusejit.tracing.guests import as_array
from fusejit.tracing.locations import describe_problem, user_line
from fusejit.tracing.tracer import PYTHON_TYPES, Kind


class LeafType(NamedTuple):
    shape: Shape
    dtype: DType
    kind: Kind

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def is_weak(self) -> bool:
        return self.kind is Kind.PYTHON

    def yields_to(self, other: LeafType) -> bool:
        """Whether this is a Python number that takes the dtype of `other` when the two meet."""
        return self.is_weak and np.result_type(PYTHON_TYPES[self.dtype.kind](), other.dtype) == other.dtype

    def joined(self, other: LeafType) -> LeafType | None:
        """The type that holds both, if only a Python number has to change for it."""
        if self.shape == other.shape:
            if other.yields_to(self):
                return self
            if self.dtype == other.dtype:
                return self if self.kind is Kind.SCALAR else other
            if self.yields_to(other):
                return other
        return None


def problem(kind: type[Exception], cause: str, advice: str = "") -> Exception:
    """A mistake in the call, which is one with or without tracing."""
    return kind(describe_problem(user_line(), cause, advice))


def type_of(leaf: Any) -> LeafType | None:
    leaf = as_array(leaf)
    if isinstance(leaf, np.generic):
        return LeafType((), leaf.dtype, Kind.SCALAR)
    for python_type in (bool, int, float, complex):
        if isinstance(leaf, python_type):
            return LeafType((), np.dtype(python_type), Kind.PYTHON)
    if not isinstance(getattr(leaf, "dtype", None), np.dtype):
        return None
    return LeafType(leaf.shape, leaf.dtype, Kind.ARRAY)


class Typed(NamedTuple):
    """A nest of arrays, taken apart."""

    leaves: list[Any]
    structure: tree.Structure
    types: list[LeafType]

    @staticmethod
    def of(nest: Any, name: str) -> Typed:
        leaves, structure = tree.flatten(nest)
        types = [found for found in map(type_of, leaves) if found is not None]
        if len(types) < len(leaves):
            k = next(k for k, leaf in enumerate(leaves) if type_of(leaf) is None)
            path, found = structure.paths(name)[k], leaves[k].__class__.__name__
            raise problem(TypeError, f"{path} must be an array or a number, not {found}.")
        return Typed(leaves, structure, types)

    def like(self, structure: tree.Structure) -> Typed | None:
        """The same nest with its dicts in the order of `structure`, if that is all that differs."""
        order = leaf_order(self.structure, structure)
        if order is None:
            return None
        return Typed([self.leaves[k] for k in order], structure, [self.types[k] for k in order])


def _places(structure: tree.Structure) -> list[object]:
    return [*range(len(structure.children) - len(structure.keys)), *structure.keys]


def leaf_order(given: tree.Structure, wanted: tree.Structure, start: int = 0) -> list[int] | None:
    if given.kind is not wanted.kind or len(given.children) != len(wanted.children):
        return None
    if given.is_leaf:
        return [start]
    places = {}
    for key, child in zip(_places(given), given.children, strict=True):
        places[key] = child, start
        start += child.leaf_count
    order = []
    for key, child in zip(_places(wanted), wanted.children, strict=True):
        found = leaf_order(places[key][0], child, places[key][1]) if key in places else None
        if found is None:
            return None
        order += found
    return order


def matched(
    first: Typed, second: Typed, root: str, complaint: str, advice: str
) -> tuple[list[Any], list[LeafType]]:
    """The leaves of `second` in the order of `first`, and the types that hold both.

    `complaint` has a place for the path, and for each of the two types.
    """
    if second.structure == first.structure and second.types == first.types:
        return second.leaves, first.types
    aligned = second.like(first.structure)
    if aligned is None:
        raise problem(TypeError, complaint.format(root, first.structure, second.structure))
    types = []
    for k, (a, b) in enumerate(zip(first.types, aligned.types, strict=True)):
        if (both := a.joined(b)) is None:
            raise problem(TypeError, complaint.format(first.structure.paths(root)[k], a, b), advice)
        types.append(both)
    return aligned.leaves, types


def next_state(loop: str, old: Typed, nest: Any) -> Typed:
    leaves, types = matched(
        old,
        Typed.of(nest, "state"),
        "state",
        f"the body of {loop} takes {{}} as {{}}, but returns it as {{}}.",
        "A loop's state keeps its shape and dtype: give the initial state those that the body returns.",
    )
    return Typed(leaves, old.structure, types)


def state_and_output(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise problem(
            TypeError,
            f"the body of scan must return a pair (state, output), not {tree.flatten(result)[1]}.",
            "With nothing to stack, return (state, None).",
        )
    return result[0], result[1]


def scan_length(sequences: Typed, length: int | None) -> int:
    lengths = {} if length is None else {"length": length}
    for path, leaf in zip(sequences.structure.paths("xs"), sequences.types, strict=True):
        if not leaf.shape:
            raise problem(ValueError, f"scan steps along the first axis of {path}, which has no axes.")
        lengths[path] = leaf.shape[0]
    if not lengths:
        raise problem(ValueError, "scan needs xs or a length.")
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{count} for {path}" for path, count in lengths.items())
        raise problem(ValueError, f"scan is given different numbers of steps: {listed}.")
    if length is not None and length < 0:
        raise problem(ValueError, f"the length of a scan cannot be negative, but is {length}.")
    return next(iter(lengths.values()))


def check_predicate(predicate: Any, name: str) -> None:
    if (found := type_of(predicate)) is None or found.shape:
        given = found or predicate.__class__.__name__
        raise problem(TypeError, f"{name} must be a scalar, not {given}.", "Reduce it with .any() or .all().")


def sliced(sequences: Sequence[LeafType]) -> list[LeafType]:
    return [LeafType(x.shape[1:], x.dtype, Kind.ARRAY if x.shape[1:] else Kind.SCALAR) for x in sequences]
