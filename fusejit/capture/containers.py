"""The containers among the arguments. A trace works on copies, as of any outside object."""

from __future__ import annotations

from collections.abc import Iterator

from fusejit.capture.environment import Environment
from fusejit.capture.guards import Place
from fusejit.capture.objects import watch_copy
from fusejit.tree import MAPPINGS, Structure, children_of


def copy_of(
    environment: Environment, real: object, structure: Structure, place: Place, leaves: Iterator[object]
) -> object:
    """`real`, which has `structure`, around the stand-ins of its leaves."""
    if structure.is_leaf:
        return next(leaves)
    parts, shallow = children_of(real)
    copies = [
        copy_of(environment, part, child, _place_of_part(environment, place, structure, k), leaves)
        for k, (part, child) in enumerate(zip(parts, structure.children, strict=True))
    ]
    if id(real) in environment.seen:  # it is passed twice
        return environment.read(real, place)
    copy = environment.structure(shallow).unflatten(copies)
    if copy is not real:
        watch_copy(environment, real, copy, place)
        if not isinstance(real, tuple):
            environment.unpinned[id(real)] = place
            environment.argument_kinds.add(type(real))
    return copy


def _place_of_part(environment: Environment, place: Place, structure: Structure, position: int) -> Place:
    if structure.children[position].is_leaf:  # a leaf is found among the inputs
        return place
    guards = environment.conditions
    if structure.kind in MAPPINGS:
        return guards.item(place, structure.keys[position], place.label)
    if structure.keys:
        return guards.call(_part, place, position, label=place.label)
    return guards.item(place, position, place.label)


def _part(container: object, position: int) -> object:
    return children_of(container)[0][position]
