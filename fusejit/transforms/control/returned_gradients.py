"""What a backward rule returns, matched with the arguments of its function."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from fusejit import tree
from fusejit.ir import Shape
from fusejit.transforms.control.leaves import problem


def matched(rule: str, returned: object, args: Sequence[object]) -> Iterator[tuple[str, Any, Any]]:
    """For each leaf of `args`: its path, itself, and its gradient."""
    if not isinstance(returned, tuple | list) or len(returned) != len(args):
        given = f"{len(returned)} gradients" if isinstance(returned, tuple | list) else "no tuple"
        raise problem(
            TypeError,
            f"{rule} returns {given} for {len(args)} arguments.",
            "Return a tuple with one entry for each argument; None stands for zero.",
        )
    for position, (gradient, argument) in enumerate(zip(returned, args, strict=True)):
        yield from paired(rule, f"argument {position}", argument, gradient)


def check_shape(rule: str, path: str, leaf: Any, shape: Shape) -> None:
    if hasattr(leaf, "shape") and shape != leaf.shape:
        raise problem(ValueError, f"{rule} returns shape {shape} for {path}, which has shape {leaf.shape}.")


def paired(rule: str, path: str, argument: Any, gradient: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each leaf of `argument` with its gradient. One None may stand for a whole container."""
    parts, structure = tree.flatten(argument, lambda part: part is not argument)
    if structure.is_leaf:
        yield path, argument, gradient
        return
    paths = structure.paths(path)
    given, found = tree.flatten(gradient, lambda part: part is not gradient)
    by_path = dict.fromkeys(paths) if gradient is None else dict(zip(found.paths(path), given, strict=True))
    if parts and by_path.keys() != set(paths):
        cause = (
            f"{rule} returns {tree.flatten(gradient)[1]} for {path}, which is {tree.flatten(argument)[1]}."
        )
        raise problem(TypeError, cause)
    for inner, part in zip(paths, parts, strict=True):
        yield from paired(rule, inner, part, by_path[inner])
