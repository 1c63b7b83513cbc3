"""A matrix product as a launch: its extents, and where the elements of its buffers lie."""

from __future__ import annotations

from dataclasses import dataclass

from fusejit.ir import DType, Shape


@dataclass(frozen=True)
class ProductLaunch:
    """The buffers are the two factors, the result, the addend and the mask; a missing one repeats the result.

    Each has a stride, in elements, for every axis of the stack and then for its rows and its columns. The
    columns of the result, of the addend and of the second factor's mask are adjacent.
    """

    dtype: DType
    stack: Shape
    rows: int
    inner: int
    columns: int
    strides: tuple[tuple[int, ...], ...]
    adds: bool
    masked: int | None

    @property
    def has_vector(self) -> bool:
        """Such a product has no stack and no mask. Its vector is packed, as is one axis of its matrix."""
        return min(self.rows, self.columns) == 1
