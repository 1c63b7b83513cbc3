"""Reads of an array that a kernel writes in place. A read that comes too late costs a copy of all of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from fusejit import ops
from fusejit.fusion.groups import Group
from fusejit.ir import Node, Value
from fusejit.ir.affine import Index
from fusejit.ops.boxes import Box, disjoint
from fusejit.ops.views import is_cheap_to_copy


class InPlace(NamedTuple):
    group: Group
    position: Index  # of the kernel's root
    boxes: list[Box]  # none for a scatter, which may write anywhere


def is_small_read(node: Node, writes: Mapping[Value, InPlace]) -> bool:
    return (
        isinstance(node.op, ops.Slice | ops.Gather)
        and node.inputs[0] in writes
        and not is_cheap_to_copy(node.inputs[0], node.output.size)
    )


def must_save(
    node: Node, writes: Mapping[Value, InPlace], demands: Mapping[Group, Collection[Index]]
) -> bool:
    """Whether a kernel would make this read after the write."""
    return is_small_read(node, writes) and any(
        is_late(node, writes[node.inputs[0]], group, indices) for group, indices in demands.items()
    )


def is_late(read: Node, write: InPlace, group: Group, indices: Collection[Index]) -> bool:
    if group is not write.group:
        return group.number < write.group.number
    if not (isinstance(read.op, ops.Slice) and write.boxes):
        return True
    # The writing kernel itself may read an element only in the step that writes it.
    in_step = not group.swept and all(index == write.position for index in indices)
    return not all(disjoint(box, read.op.box) or (in_step and box == read.op.box) for box in write.boxes)


def reads_what_it_writes(group: Group, writes: Mapping[Value, InPlace]) -> bool:
    """If so, it cannot take up a sweep."""
    return any(
        write.group is group and getattr(node.op, "box", None) in write.boxes
        for node in group.members
        if is_small_read(node, writes)
        for write in [writes[node.inputs[0]]]
    )
