"""Tiling: a band of products and kernels runs a block of rows at a time, so only its ends leave the cache.

Blocks and tasks depend on sizes alone, and so do the results.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from fusejit import ops
from fusejit.fusion.bands import Band, BandFinder, Slab, products_in
from fusejit.fusion.cuts import on_block
from fusejit.ir import DType, Graph, Node, Value, apply_many, sourced
from fusejit.ops.matmul import Matmul, multiplications
from fusejit.regions.tiled import Tiled, resized

BLOCK_BYTES = 256 << 10  # of the products' operands and results, which the second-level cache holds
LARGEST_BLOCK_BYTES = 2 << 20
CACHE_BYTES = 1 << 20
# Each block packs the matrices that all share, and adds to the totals: it needs the rows to repay that.
FEWEST_PRODUCT_ROWS = 48
FEWEST_COLUMNS = 128  # in a block that is cut across the lanes
NESTED_RATIO = 3  # a block this much too large is cut again
LONG_INNER = 32  # times the other extents
GRAIN = 24  # whole tiles of registers
MOST_TASKS = 64
ENOUGH_TASKS = 8
TOTALS_BYTES = 2 << 20  # of all tasks, once there are enough of them
TASK_PRODUCTS = 200  # multiplications that a task makes for each element of its own totals
SEARCH_BUDGET = 100_000  # nodes, over all searches of one graph


class Blocking(NamedTuple):
    saved_bytes: float
    block: int
    band: Band


def tile(graph: Graph, most_tasks: int = MOST_TASKS) -> Graph:
    """Replace bands by `Tiled` nodes, the dearest product's first. A block's own graph has fewer tasks."""
    if any(node.op.has_effects for node in graph.nodes):
        return graph
    tried: set[Node] = set()
    finder = None
    for _ in range(SEARCH_BUDGET // max(len(graph.nodes), 1) // 4):
        seeds = [node for node in graph.nodes if isinstance(node.op, Matmul) and node not in tried]
        seed = max(seeds, key=multiplications, default=None)
        if seed is None or (tried and multiplications(seed) * len(seeds) < BLOCK_BYTES):
            break
        finder = finder or BandFinder(graph)
        bands = [band for cut in finder.cuts(seed) for band in finder.bands(seed, cut)]
        choices = [
            each for band in bands if (each := blocking(band, most_tasks < MOST_TASKS)).saved_bytes > 0
        ]
        if not choices:
            tried.add(seed)
            tried.update(*[band.members for band in bands[:1]])
            continue
        # Of about equal ones, the first has the outermost axis.
        most = max(each.saved_bytes for each in choices)
        best = next(each for each in choices if each.saved_bytes > 0.9 * most)
        (graph, copies), finder = _with_tiled(finder, best, most_tasks), None
        tried = {copies.get(node, node) for node in tried}
    return graph


def blocking(band: Band, is_nested: bool) -> Blocking:
    products = products_in(band)
    uses = Counter(slab for node in products for slab in band.reads[node] if slab.axis is not None)
    uses.update(
        Slab(node.output, axis) for node in products if (axis := band.members[node].output) is not None
    )
    totals = sum(value.nbytes for value, axis in band.outputs if axis is None)
    shared = sum(value.nbytes for value, axis in band.inputs if axis is None)
    moving = sum(slab.value.nbytes for slab in uses)

    room = min(max(BLOCK_BYTES, shared + totals), LARGEST_BLOCK_BYTES)
    block = max(band.rows * room // moving, *[_fewest_rows(band, node) for node in products], 1)
    for value, axis in filter(_is_across_lanes, uses):
        if axis is not None:
            block = max(block, FEWEST_COLUMNS * band.rows // value.shape[axis])
    block = _even(band.rows, block)
    if block >= band.rows or not band.outputs or (is_nested and moving <= NESTED_RATIO * room):
        return Blocking(0, block, band)

    ends = {*band.inputs, *band.outputs}
    read = {slab for node in band.members if node not in products for slab in band.reads[node]}
    saved = sum(
        slab.value.nbytes * (count + (slab in read) - 1 if slab in ends else count + 1)
        for slab, count in uses.items()
    )
    if (
        len(products) == 1
        and totals
        and not is_nested
        and band.rows >= LONG_INNER * max(products[0].output.shape)
    ):
        saved += moving  # its long inner axis has no other way onto the threads
    extra = sum(slab.value.nbytes for slab in band.outputs if slab.axis is not None and slab not in uses)
    repeated = (shared / 4 + totals) * band.rows / block
    # These are trips to memory, where the others are to the cache and only rank the cuts of a band.
    spilled = max(shared + 2 * totals - CACHE_BYTES, 0) * (band.rows / block - 1)
    scattered = sum(slab.value.nbytes for slab in ends if _is_across_lanes(slab))
    return Blocking(saved - spilled - min(extra + repeated / 4 + scattered / 4, 0.9 * saved), block, band)


def _is_across_lanes(slab: Slab) -> bool:
    """Whether each block is a strip of columns."""
    value, axis = slab
    return axis is not None and 1 < math.prod(value.shape[:axis]) == value.size // value.shape[axis]


def _fewest_rows(band: Band, product: Node) -> int:
    x, axis = next(
        slab for slab in map(Slab, product.inputs, band.members[product].inputs) if slab[1] is not None
    )
    assert axis is not None
    return 1 if axis < x.ndim - 2 else -(-FEWEST_PRODUCT_ROWS * band.rows // x.shape[axis])


def _even(rows: int, block: int) -> int:
    """A size near `block`. The best leaves no shorter block, and as many for each of two threads."""
    near = range(max(block * 2 // 3, 1), min(block * 4 // 3, rows) + 1)
    exact = [size for size in near if rows % size == 0 and (rows // size % 2 == 0 or rows > 16 * size)]
    if exact:
        return min(exact, key=lambda size: (size > GRAIN and size % 8 != 0, abs(size - block)))
    count = -(-rows // block)
    size = -(-rows // (count + count % 2)) if count > 1 else rows
    return size if size < 4 * GRAIN else -(-size // 8) * 8


def _fold_of(node: Node) -> tuple[np.ufunc, DType]:
    """How a member's partial results are folded, and in which type."""
    if not isinstance(node.op, ops.Reduce):
        return np.add, node.output.dtype
    is_sum = node.op.kind == "add" and ops.is_float(node.output.dtype)
    return getattr(np, node.op.kind), np.dtype(np.float64) if is_sum else node.output.dtype


def _body(finder: BandFinder, band: Band, block: int) -> Graph:
    def extent(slab: Slab) -> int:
        return 0 if slab.axis is None else slab.value.shape[slab.axis] // band.rows * block

    def placeholder(slab: Slab) -> Value:
        value, axis = slab
        return Value(value.shape if axis is None else resized(value.shape, axis, extent(slab)), value.dtype)

    made = {slab: placeholder(slab) for slab in band.inputs}
    inputs = list(made.values())

    def piece(slab: Slab) -> Value:
        if slab not in made:
            node = slab.value.node
            assert node is not None
            cut = band.members.get(node) or finder.view_cut(slab, band.rows)
            assert cut is not None
            operands = [piece(each) for each in map(Slab, node.inputs, cut.inputs)]
            with sourced(node.source):
                made[slab] = on_block(node, cut, extent(slab), operands)
        return made[slab]

    for node, cut in band.members.items():
        piece(Slab(node.output, cut.output))
    outputs = []
    for slab in band.outputs:
        target, result, maker = placeholder(slab), made[slab], slab.value.node
        if slab.axis is None and maker:
            fold, dtype = _fold_of(maker)
            target = Value(target.shape, dtype)
            with sourced(maker.source):
                result = ops.call(fold, target, ops.cast(result, dtype))
        inputs.append(target)
        outputs.append(result)
    return Graph(inputs, outputs)


def _tiled(finder: BandFinder, choice: Blocking, most_tasks: int) -> Tiled:
    _, block, band = choice
    blocks, work = -(-band.rows // block), sum(map(multiplications, products_in(band)))
    starts, totals, total_bytes = [], 1, 1
    for value, axis in band.outputs:
        if axis is None and value.node:
            fold, dtype = _fold_of(value.node)
            starts.append(np.asarray(ops.neutral_element(fold.__name__, dtype), dtype).tobytes())
            totals += value.size
            total_bytes += value.nbytes
        else:
            starts.append(b"")
    affordable = 1 << max(work // (totals * TASK_PRODUCTS), 2).bit_length() - 1
    sizes = filter(None, (block, band.rows % block))
    return Tiled(
        tuple(_body(finder, band, size) for size in sizes),
        tuple(slab.axis for slab in (*band.inputs, *band.outputs)),
        tuple(starts),
        band.rows,
        block,
        min(blocks, most_tasks, affordable, max(TOTALS_BYTES // total_bytes // 2 * 2, ENOUGH_TASKS)),
    )


def _with_tiled(finder: BandFinder, choice: Blocking, most_tasks: int) -> tuple[Graph, dict[Node, Node]]:
    """Also gives the copy of each node that had to move."""
    band, graph, op = choice.band, finder.graph, _tiled(finder, choice, most_tasks)
    last = max(band.members, key=lambda node: node.serial)
    with sourced(max(products_in(band), key=multiplications).source):
        results = apply_many(op, *[slab.value for slab in band.inputs])
    new: dict[Value, Value] = {}
    for (value, axis), result in zip(band.outputs, results, strict=True):
        if axis is None and value.node:
            with sourced(value.node.source):
                result = ops.reduce(_fold_of(value.node)[0], result, [0] * (op.tasks > 1))
                result = ops.cast(result, value.dtype)
        new[value] = result
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        # Later nodes stay later, since an update is in place only after the reads of its base.
        if node not in band.members and (node.serial > last.serial or not new.keys().isdisjoint(node.inputs)):
            outputs = node.on([new.get(value, value) for value in node.inputs])
            new.update(zip(node.outputs, outputs, strict=True))
            copies[node] = outputs[0].node or node
    return Graph(graph.inputs, [new.get(value, value) for value in graph.outputs]), copies
