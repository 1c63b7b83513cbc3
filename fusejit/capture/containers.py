"""Lists, dicts and dataclasses among the arguments, which the function may change or return.

A trace works on copies of them. Each call then repeats the changes on the caller's own.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from fusejit.plans.recording import Slot
from fusejit.tracing.trace import Trace, refuse
from fusejit.tree import MAPPINGS, Structure, flatten

Deliver = Callable[[Any], Any]


def _mutable_containers(arguments: Any, structure: Structure) -> list[Any]:
    """In an order that `structure` fixes."""
    found, pending = [], [(arguments, structure)]
    while pending:
        node, shape = pending.pop()
        if shape.kind is not None:
            if not issubclass(shape.kind, tuple):
                found.append(node)
            pending.extend(zip(_contents(node)[0], shape.children, strict=True))
    return found


def _contents(container: Any) -> tuple[list[Any], Structure]:
    return flatten(container, lambda part: part is not container)


def _are_distinct(arguments: Any, structure: Structure) -> bool:
    containers = _mutable_containers(arguments, structure)
    return len(set(map(id, containers))) == len(containers)


def _holds_any(arguments: Any, structure: Structure, *others: Any) -> bool:
    return not set(map(id, others)).isdisjoint(map(id, _mutable_containers(arguments, structure)))


def _refill(container: Any, like: Any) -> None:
    if type(container) is list:
        container[:] = like
    elif type(container) in MAPPINGS:
        container.clear()
        container.update(like)
    else:
        parts, structure = _contents(like)
        for name in set(_contents(container)[1].keys) - set(structure.keys):
            object.__delattr__(container, name)
        for name, part in zip(structure.keys, parts, strict=True):
            object.__setattr__(container, name, part)


class ContainerCopies:
    def __init__(self, trace: Trace, originals: Slot, structure: Structure, copies: Any) -> None:
        """`originals` and `copies` are `(args, kwargs)`, which both have `structure`."""
        self.trace = trace
        self.originals = originals
        self.structure = structure
        self.copies = _mutable_containers(copies, structure)
        self.before = [_contents(copy) for copy in self.copies]

    def _changed(self) -> dict[int, Any]:
        """By position: a new container with the contents that the function left."""
        changed = {}
        for position, (copy, (old, old_shape)) in enumerate(zip(self.copies, self.before, strict=True)):
            parts, shape = _contents(copy)
            if shape != old_shape or not all(map(operator.is_, parts, old)):
                changed[position] = shape.unflatten(parts)
        return changed

    def _refuse_outside_aliases(self) -> None:
        """A container that is also a global or an attribute has two copies, blind to each other."""
        recording = self.trace.recording
        kinds = set(map(type, _mutable_containers(self.originals.content, self.structure)))
        links = [link for link in self.trace.environment.links.values() if type(link.real) in kinds]
        slots = [recording.fetch(link.real, link.source.fetch) for link in links]
        if slots and recording.guard(_holds_any, self.originals, self.structure, *slots):
            raise refuse(
                "a list, dict or dataclass that the function reads from outside is also an argument.",
                "Reach it in one way only, if the function writes to containers or uses `is`.",
            )

    def finish(self, result: Any) -> tuple[Any, Deliver | None]:
        """As `Environment.finish`, with the changes to containers in the delivery."""
        environment, structure = self.trace.environment, self.structure
        changed, positions = self._changed(), {id(copy): k for k, copy in enumerate(self.copies)}
        if changed or environment.sees_aliases():
            self._refuse_outside_aliases()
        leaves, outline = flatten(
            (result, changed), lambda x: id(x) in positions or id(x) in environment.links
        )
        given = {k: positions[id(leaf)] for k, leaf in enumerate(leaves) if id(leaf) in positions}
        if not changed and not given:
            unchanged: tuple[Any, Deliver | None] = environment.finish(result)
            return unchanged
        if changed and not self.trace.recording.guard(_are_distinct, self.originals, structure):
            raise refuse("the function changes a list, dict or dataclass that it reaches under two names.")
        skeleton = outline.unflatten(range(len(leaves)))
        tree, export = environment.finish(
            (skeleton, [None if k in given else x for k, x in enumerate(leaves)])
        )

        def deliver(computed: tuple[Any, Any]) -> Any:
            skeleton, leaves = computed[0] if export is None else export(computed[0])
            containers = _mutable_containers(computed[1], structure)
            filled = [containers[given[k]] if k in given else leaf for k, leaf in enumerate(leaves)]
            answer, contents = flatten(skeleton)[1].unflatten(filled)
            for position, like in contents.items():
                _refill(containers[position], like)
            return answer

        return (tree, self.originals), deliver
