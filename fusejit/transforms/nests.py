"""`tree_map` and `flatten`: models as people hold them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fusejit import tree
from fusejit.ir import DType, Shape
from fusejit.plans.signature import is_device_array, is_foreign_array
from fusejit.tracing.conversion import python_float
from fusejit.tracing.guests import Guest
from fusejit.tracing.operand import Operand
from fusejit.tracing.trace import current_trace
from fusejit.transforms.differentiation import Floats

Nest = TypeVar("Nest")


def tree_map(f: Callable[..., object], nest: Nest, /, *rest: object) -> Nest:
    """`f` of each leaf, and of what the other nests hold in its place, in the containers of the first."""
    leaves, structure = tree.flatten(nest)
    columns = [leaves]
    for position, other in enumerate(rest, 2):
        if (column := tree.aligned(other, structure)) is None:
            given = tree.flatten(other)[1]
            raise ValueError(f"argument {position} must have the structure {structure}, not {given}")
        columns.append(column)
    mapped: Nest = structure.unflatten([f(*row) for row in zip(*columns, strict=True)])
    return mapped


class FloatType(NamedTuple):
    shape: Shape
    dtype: DType
    is_array: bool
    is_python_float: bool

    def cut(self, vector: NDArray[np.inexact], start: int) -> object:
        part = vector[start : start + math.prod(self.shape)].reshape(self.shape)
        part = (part if self.dtype.kind == "c" else part.real).astype(self.dtype)
        return part if self.is_array else python_float(part[()]) if self.is_python_float else part[()]


@dataclass(frozen=True, eq=False)
class Unflatten:
    """A vector back into the containers, shapes and dtypes that it came from, beside their settings."""

    nest: Floats
    types: tuple[FloatType, ...]

    def __call__(self, vector: ArrayLike) -> object:
        flat = vector if isinstance(vector, np.ndarray) else np.asarray(vector)
        *starts, size = np.cumsum([0, *[math.prod(leaf.shape) for leaf in self.types]]).tolist()
        if flat.shape != (size,):
            raise ValueError(f"unflatten takes a vector of shape {(size,)}, not {flat.shape}")
        nest = self.nest
        if (trace := current_trace()) is not None:
            nest = nest._replace(leaves=[trace.substitute(leaf) for leaf in nest.leaves])
        return nest.rebuilt(leaf.cut(flat, start) for leaf, start in zip(self.types, starts, strict=True))


def flatten(nest: object, /) -> tuple[NDArray[np.inexact], Callable[[ArrayLike], object]]:
    """All the floats of a nest as one vector, and a function that turns such a vector back into a nest."""
    floats = Floats.of(nest)
    for leaf, name in zip(floats.leaves, floats.structure.paths("nest"), strict=True):
        if isinstance(leaf, Guest) or (
            not isinstance(leaf, Operand) and (is_foreign_array(leaf) or is_device_array(leaf))
        ):
            raise TypeError(
                f"flatten takes NumPy arrays and numbers, but {name} is a {leaf.__class__.__name__}"
            )
    leaves = [leaf for leaf in floats.floats if isinstance(leaf, np.ndarray | np.generic | float | complex)]
    parts = [np.ravel(leaf) for leaf in leaves]
    types = [
        FloatType(np.shape(leaf), part.dtype, isinstance(leaf, np.ndarray), leaf.__class__ is float)
        for leaf, part in zip(leaves, parts, strict=True)
    ]
    return np.concatenate(parts) if parts else np.empty(0), Unflatten(floats.emptied(), tuple(types))
