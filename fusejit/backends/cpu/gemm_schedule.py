"""How a matrix product is cut into tiles of registers, panels and tasks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from fusejit.backends.cpu.schedule import MOST_TASKS, ceil_div
from fusejit.backends.cpu.target import CpuTarget
from fusejit.ir import DType
from fusejit.lowering.product import ProductLaunch

PANEL_BYTES = 24 << 10  # of the second factor, which the first-level cache holds
DEEPEST_PANEL = 256
TASK_ROWS, TASK_COLUMNS = 192, 512
FEWEST_TASK_ROWS = 48
TASK_WORK = 1 << 17  # in the units of `schedule.py`
MULTIPLICATIONS_A_UNIT = 2


class Packing(Enum):
    """Which way the second factor's elements are adjacent."""

    ROWS = auto()
    COLUMNS = auto()
    NEITHER = auto()


@dataclass(frozen=True)
class TileShape:
    """What changes the machine code. A tile is `height` rows of `vectors` registers."""

    dtype: DType
    stack_rank: int
    height: int
    vectors: int
    packing: Packing
    is_ragged: bool  # the columns end inside a vector
    masked: int | None


class ProductCuts(NamedTuple):
    items: int  # of the stack, in a task
    rows: int
    columns: int
    depth: int  # of a panel


def tile_shape(launch: ProductLaunch, target: CpuTarget) -> TileShape:
    width = target.vector_bytes // launch.dtype.itemsize
    # By vectors in a row: the rows that fill the registers, and the relative cost of a multiplication.
    tiles = {4: (6, 1.0), 3: (8, 1.0), 2: (8, 1.1), 1: (8, 1.5)}
    if not (target.has_avx512 or target.is_arm):
        tiles = {2: (6, 1.0), 3: (4, 1.05), 1: (8, 1.5)}

    def cost(vectors: int) -> float:
        height, each = tiles[vectors]
        return each * _rounded(launch.rows, height) * _rounded(launch.columns, vectors * width)

    vectors, (down, along) = min(tiles, key=cost), launch.strides[1][-2:]
    packing = Packing.ROWS if along == 1 else Packing.COLUMNS if down == 1 else Packing.NEITHER
    is_ragged = launch.columns % width != 0
    return TileShape(
        launch.dtype, len(launch.stack), tiles[vectors][0], vectors, packing, is_ragged, launch.masked
    )


def deepest_panel(shape: TileShape, target: CpuTarget) -> int:
    return min(PANEL_BYTES // (shape.vectors * target.vector_bytes), DEEPEST_PANEL)


def work_of_product(launch: ProductLaunch) -> int:
    each = (
        _rounded(launch.rows, 8) * (launch.inner + 8) * _rounded(launch.columns, 16) * launch.dtype.itemsize
    )
    return math.prod(launch.stack) * each // (4 * MULTIPLICATIONS_A_UNIT)


def product_cuts(launch: ProductLaunch, shape: TileShape, target: CpuTarget, threads: int) -> ProductCuts:
    """Only the depth changes a result, so the rest may depend on the threads."""
    width, items = target.vector_bytes // launch.dtype.itemsize, math.prod(launch.stack)
    wanted = 1 if threads == 1 else min(max(work_of_product(launch) // TASK_WORK, 1), 2 * threads)
    depth = _even(launch.inner, ceil_div(launch.inner, deepest_panel(shape, target)), width)
    down, across = ceil_div(launch.rows, TASK_ROWS), ceil_div(launch.columns, TASK_COLUMNS)
    panel = shape.vectors * width
    while items * down * across < wanted or (threads > 1 and items * down * across in (3, 5, 7)):
        if launch.columns >= 2 * across * panel and launch.columns * down >= launch.rows * across // 2:
            across += 1
        elif launch.rows >= (down + 1) * FEWEST_TASK_ROWS // 2:
            down += 1
        else:
            break
    share = ceil_div(items, 1 if threads == 1 else min(MOST_TASKS, 8 * wanted)) if down * across == 1 else 1
    return ProductCuts(
        share, _even(launch.rows, down, shape.height), _even(launch.columns, across, panel), depth
    )


def _rounded(extent: int, grain: int) -> int:
    return ceil_div(extent, grain) * grain


def _even(extent: int, parts: int, grain: int) -> int:
    return _rounded(ceil_div(extent, parts), grain)
