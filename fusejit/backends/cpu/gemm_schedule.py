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
LEAST_SPARED = 12  # one vector in so many
NARROW_TILE_COST = 0.15  # more for a multiplication, for each vector fewer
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
    last_vectors: int  # in the last panel's tiles, if it pays to have narrower ones
    packing: Packing
    is_ragged: bool  # the columns end inside a vector
    masked: int | None
    # A narrow product waits for its first factor, whose rows are too many streams for the hardware to follow.
    prefetches: bool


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

    needed = ceil_div(launch.columns, width)

    def last_vectors(vectors: int) -> int:
        pays = (
            needed > vectors
            and -needed % vectors * LEAST_SPARED > needed
            and work_of_product(launch) > TASK_WORK
        )
        return needed % vectors if pays else vectors

    def cost(vectors: int) -> float:
        (height, each), last = tiles[vectors], last_vectors(vectors)
        spared = vectors - last * (1 + NARROW_TILE_COST * (vectors - last))
        return each * _rounded(launch.rows, height) * (_rounded(needed, vectors) - spared)

    vectors, (down, along) = min(tiles, key=cost), launch.strides[1][-2:]
    packing = Packing.ROWS if along == 1 else Packing.COLUMNS if down == 1 else Packing.NEITHER
    height, is_ragged = tiles[vectors][0], launch.columns % width != 0
    prefetches = (
        height == 8 and launch.columns <= 2 * width and launch.inner >= 48 and launch.strides[0][-1] == 1
    )
    return TileShape(
        launch.dtype,
        len(launch.stack),
        height,
        vectors,
        last_vectors(vectors),
        packing,
        is_ragged,
        launch.masked,
        prefetches,
    )


def deepest_panel(shape: TileShape, target: CpuTarget) -> int:
    """A whole number of vectors, as every panel's depth is."""
    return min(PANEL_BYTES // (shape.vectors * target.vector_bytes) // 16 * 16, DEEPEST_PANEL)


def work_of_product(launch: ProductLaunch) -> int:
    if launch.has_vector:
        return launch.rows * launch.inner * launch.columns * launch.dtype.itemsize // 2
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


def vector_share(launch: ProductLaunch, is_dot: bool, threads: int) -> int:
    """A task's elements of the result. Unless each is a line of its own, it is better to have few tasks."""
    tasks = (
        min(work_of_product(launch) // TASK_WORK, 8 * threads if is_dot else threads) if threads > 1 else 1
    )
    return _even(launch.rows * launch.columns, tasks, 8 if is_dot else 32)


def _rounded(extent: int, grain: int) -> int:
    return ceil_div(extent, grain) * grain


def _even(extent: int, parts: int, grain: int) -> int:
    return _rounded(ceil_div(extent, parts), grain)
