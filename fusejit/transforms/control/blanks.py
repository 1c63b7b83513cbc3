"""Nests with their arrays taken out, so that a graph can carry the arrays and an op the rest."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusejit import tree
from fusejit.capture import handover
from fusejit.capture.environment import Environment, converted
from fusejit.ir import Array, Value
from fusejit.plans.signature import is_device_array
from fusejit.plans.steps import Constant, constant
from fusejit.tracing.atoms import is_atom
from fusejit.tracing.conversion import value_of
from fusejit.tracing.guests import as_array
from fusejit.tracing.layout import is_supported
from fusejit.tracing.scalars import Number
from fusejit.tracing.tracer import Kind, Tracer

_numbers = itertools.count()
_ticketed: dict[int, list[object]] = {}


@dataclass(frozen=True)
class Blanks:
    """A `Kind` stands for an array, and None for an object that differs between calls."""

    structure: tree.Structure
    leaves: tuple[Constant | Kind | None, ...]

    def filled(self, arrays: Iterator[Array], objects: Iterable[object] = ()) -> Any:
        """With arrays of its own, which the receiver may keep or write to."""
        others = iter(objects)

        def real(leaf: Constant | Kind | None) -> object:
            if not isinstance(leaf, Kind):
                return next(others) if leaf is None else leaf.value
            array = next(arrays)
            return array.copy() if leaf is Kind.ARRAY else array[()] if leaf is Kind.SCALAR else array.item()

        return self.structure.unflatten(map(real, self.leaves))


def of_traced(environment: Environment, nest: object, label: str) -> tuple[Blanks, list[Value]]:
    """An object that could be another in the next call is handed over, so no plan is kept."""
    leaves, structure = tree.flatten(nest)
    values: list[Value] = []

    def blank(leaf: Any) -> Constant | Kind:
        leaf = as_array(leaf)
        if isinstance(leaf, Tracer) or type(leaf) in (Number, np.ndarray):
            values.append(value_of(leaf))
            return (
                leaf.kind if isinstance(leaf, Tracer) else Kind.PYTHON if type(leaf) is Number else Kind.ARRAY
            )
        if is_atom(leaf):
            return constant(leaf)
        link = environment.links.get(id(leaf))
        real = link.real if link and link.place.pinned else handover.hand_over(environment, leaf, label)
        return Constant(real, id(real))

    return Blanks(converted(structure, environment.original), tuple(map(blank, leaves))), values


def of_real(nest: object) -> tuple[Blanks, list[Array], list[object]]:
    """The arrays are copies, since a library may use its buffers again."""
    leaves, structure = tree.flatten(nest)
    arrays: list[Array] = []
    objects: list[object] = []

    def blank(leaf: Any) -> Constant | Kind | None:
        kind = type(leaf)
        if is_device_array(leaf):
            arrays.append(leaf.copy())
            return Kind.ARRAY
        if kind in (np.ndarray, float, complex) or issubclass(kind, np.generic):
            array = np.array(leaf, order="C")
            if is_supported(array.dtype) and array.dtype.isnative:
                arrays.append(array)
                return (
                    Kind.ARRAY
                    if kind is np.ndarray
                    else Kind.PYTHON
                    if kind in (float, complex)
                    else Kind.SCALAR
                )
        if kind is int and -(2**63) <= leaf < 2**63:
            arrays.append(np.array(leaf))
            return Kind.PYTHON
        if kind in (bool, str):
            return constant(leaf)
        objects.append(leaf)
        return None

    return Blanks(structure, tuple(map(blank, leaves))), arrays, objects


def ticket_for(objects: list[object]) -> Array:
    """A number that a graph can carry. The objects are kept for as long as this very array lives."""
    number = next(_numbers)
    ticket, _ticketed[number] = np.array(number), objects
    weakref.finalize(ticket, _ticketed.pop, number)
    return ticket


def redeemed(ticket: Array) -> list[object] | None:
    return _ticketed.get(int(ticket))
