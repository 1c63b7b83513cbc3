"""Which elements of a seed each element of a result can depend on, whatever the other inputs hold.

Each element carries the number of a set of the seed's elements, so a view only rearranges numbers. The graph
is a derivative's: linear in the seed, with custom rules and ties already spelled out.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fusejit import ops
from fusejit.ir import Graph, Node, Shape, Value
from fusejit.ops.cumulative import Cumulative
from fusejit.ops.elementwise import MULTIPLY, WHERE
from fusejit.ops.library import Stacked
from fusejit.ops.matmul import Matmul
from fusejit.ops.ufunc_calls import UfuncCall
from fusejit.passes.batch import Batch, Batched
from fusejit.passes.constants import Constants
from fusejit.regions.cond import Cond
from fusejit.regions.loop import Loop
from fusejit.regions.rules import Checkpoint, Identity
from fusejit.regions.scan import Scan

Integers: TypeAlias = NDArray[np.intp]
Known: TypeAlias = NDArray[np.generic] | None

EMPTY = 0  # the number of the empty set
MOST_MEMBERS = 1 << 28  # in the sets of one value
LARGE_SET, MOST_ABBREVIATED = 256, 64
LARGEST_EXACT_PRODUCT = 1 << 25
SHORT_SCAN = 32  # steps, which are followed one by one
LONGEST_MEMORY = 12  # steps of a longer scan, past which a state is taken to depend on every step


class Pattern(NamedTuple):
    """The positions of a matrix's entries, as in compressed sparse rows, each row in order."""

    starts: Integers
    columns: Integers
    width: int

    @property
    def height(self) -> int:
        return len(self.starts) - 1

    @property
    def rows(self) -> Integers:
        return np.repeat(np.arange(self.height), np.diff(self.starts))

    @staticmethod
    def of(rows: Integers, columns: Integers, height: int, width: int) -> Pattern:
        from scipy.sparse import csr_array

        matrix = csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(height, width))
        return Pattern(matrix.indptr.astype(np.intp), matrix.indices.astype(np.intp), width)

    def transposed(self) -> Pattern:
        return Pattern.of(self.columns, self.rows, self.width, self.height)


class IndexSets:
    """Sets of the numbers below `width`, one after another. Set `k + 1` holds `k` alone.

    The large set of a long sum is held once, and a member from `width` up stands for it. Otherwise each
    element of `x - x.mean()` would copy it, though the result may need few of them.
    """

    def __init__(self, width: int) -> None:
        self.width, self.count = width, width + 1
        self.starts, self.members = np.concatenate([[0], np.arange(width + 1)]), np.arange(width)
        self.large: list[Integers] = []
        self.abbreviations: dict[bytes, int] = {}  # the set that stands for each of those

    def sizes(self, sets: Integers) -> Integers:
        return np.asarray(self.starts[sets + 1] - self.starts[sets])

    def pattern(self, sets: Integers) -> Pattern:
        starts, members = _runs(self.members, self.starts[sets], self.sizes(sets))
        return Pattern(starts, members, self.width + len(self.large))

    def spelled_out(self, sets: Integers) -> Pattern:
        pattern = self.pattern(sets)
        is_plain = pattern.columns < self.width
        if is_plain.all():
            return pattern._replace(width=self.width)
        rows, chosen = pattern.rows, pattern.columns[~is_plain] - self.width
        sizes = np.array([len(members) for members in self.large])
        _, members = _runs(np.concatenate(self.large), (np.cumsum(sizes) - sizes)[chosen], sizes[chosen])
        rows = np.append(rows[is_plain], np.repeat(rows[~is_plain], sizes[chosen]))
        return Pattern.of(rows, np.append(pattern.columns[is_plain], members), len(sets), self.width)

    def abbreviated(self, sets: Integers) -> Integers:
        places = np.flatnonzero(self.sizes(sets) > LARGE_SET)
        if 0 < len(places) <= MOST_ABBREVIATED:
            found = self.spelled_out(sets[places])
            for place, members in zip(places, np.split(found.columns, found.starts[1:-1]), strict=True):
                if (key := members.tobytes()) not in self.abbreviations:
                    symbol = np.array([self.width + len(self.large)])
                    self.abbreviations[key] = int(self._add(np.array([1]), symbol)[0])
                    self.large.append(members)
                sets[place] = self.abbreviations[key]
        return sets

    def unions(self, groups: Integers, sets: Integers, count: int) -> Integers:
        """For each of `count` groups, the union of the sets in it."""
        distinct = Pattern.of(groups[sets != EMPTY], sets[sets != EMPTY], count, self.count)
        groups, sets = distinct.rows, distinct.columns
        result = np.full(count, EMPTY)
        result[groups] = sets
        shared = np.diff(distinct.starts)[groups] > 1
        groups, sets = groups[shared], sets[shared]
        parts = self.pattern(sets)
        whole = Pattern.of(groups[parts.rows], parts.columns, count, parts.width)
        sizes = np.diff(whole.starts)
        # A union that adds nothing to one of its sets is that set, so a loop's sets come to rest.
        is_enough = self.sizes(sets) == sizes[groups]
        result[groups[is_enough][::-1]] = sets[is_enough][::-1]
        is_new = sizes > 0
        is_new[groups[is_enough]] = False
        result[is_new] = self._add(sizes[is_new], whole.columns[np.repeat(is_new, sizes)])
        return result

    def _add(self, sizes: Integers, members: Integers) -> Integers:
        first, end = self.count, self.starts[self.count]
        self.count += len(sizes)
        self.starts = _written(self.starts, first + 1, end + np.cumsum(sizes))
        self.members = _written(self.members, end, members)
        return np.arange(first, self.count)

    def joined(self, *arrays: Integers) -> Integers:
        """Element by element."""
        shape = np.broadcast_shapes(*[array.shape for array in arrays])
        arrays = tuple(
            np.broadcast_arrays(*[_compact(array) for array in arrays if array.any()] or arrays[:1])
        )
        first = arrays[0]
        if not all(np.array_equal(first, array) for array in arrays[1:]):
            groups = np.tile(np.arange(first.size), len(arrays))
            first = self.unions(groups, np.ravel(arrays), first.size).reshape(first.shape)
        return np.broadcast_to(first, shape)

    def reduced(self, array: Integers, axes: Sequence[int]) -> Integers:
        """Along `axes`, which stay with length one."""
        kept, array = [1 if k in axes else n for k, n in enumerate(array.shape)], _compact(array)
        shape = [1 if k in axes else n for k, n in enumerate(array.shape)]
        groups = np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), array.shape)
        unions = self.unions(groups.ravel(), array.ravel(), math.prod(shape))
        return np.broadcast_to(self.abbreviated(unions).reshape(shape), kept)


def _runs(array: Integers, firsts: Integers, sizes: Integers) -> tuple[Integers, Integers]:
    """Runs of `array` one after another, and where each of them starts."""
    starts = np.concatenate([[0], np.cumsum(sizes)])
    if starts[-1] > MOST_MEMBERS:
        raise MemoryError(f"over {MOST_MEMBERS:,} of its entries may be nonzero")
    return starts, array[np.repeat(firsts - starts[:-1], sizes) + np.arange(starts[-1])]


def _written(array: Integers, start: int, items: Integers) -> Integers:
    end = start + len(items)
    if end > len(array):
        array = np.concatenate([array[:start], np.empty(2 * end - start, array.dtype)])
    array[start:end] = items
    return array


def _compact(array: Integers) -> Integers:
    """Without the repeats of a broadcast."""
    return np.asarray(array[tuple(slice(None) if stride else slice(1) for stride in array.strides)])


def _nothing(shape: Shape) -> Integers:
    return np.broadcast_to(np.intp(EMPTY), shape)


def patterns(graph: Graph, seed: Value) -> list[Pattern]:
    """For each output, a matrix with a row for each of its elements and a column for each of the seed's."""
    sets = IndexSets(seed.size)
    given = [
        np.arange(1, x.size + 1).reshape(x.shape) if x is seed else _nothing(x.shape) for x in graph.inputs
    ]
    return [
        sets.spelled_out(found.ravel()) for found in Dependence(sets, graph, [None] * len(given)).of(given)
    ]


class Dependence:
    """The walk over one graph. `known` has the contents of those inputs that are constants."""

    def __init__(self, sets: IndexSets, graph: Graph, known: Sequence[Known]) -> None:
        self.sets, self.graph, self.constants = sets, graph, Constants(math.inf)
        self.constants.known.update(zip(graph.inputs, known, strict=True))

    def of(self, given: Sequence[Integers]) -> list[Integers]:
        found = {x: sets for x, sets in zip(self.graph.inputs, given, strict=True) if _compact(sets).any()}
        last_reader = {value: node for node in self.graph.nodes for value in node.inputs}
        outputs = set(self.graph.outputs)

        def sets_of(value: Value) -> Integers:
            return found[value] if value in found else _nothing(value.shape)

        for node in self.graph.nodes:
            if not found.keys().isdisjoint(node.inputs) and any(map(_is_float, node.outputs)):
                for y, sets in zip(
                    node.outputs, self.through(node, [*map(sets_of, node.inputs)]), strict=True
                ):
                    if _is_float(y):
                        found[y] = np.broadcast_to(sets, y.shape)
            for value in node.inputs:
                if last_reader[value] is node and value not in outputs:
                    found.pop(value, None)
        return list(map(sets_of, self.graph.outputs))

    def through(self, node: Node, inputs: list[Integers]) -> Sequence[Integers]:
        op, sets, known = node.op, self.sets, self.constants.of
        if isinstance(op, ops.View | ops.Update):
            return [op.evaluate(np, *inputs)]
        if op == WHERE and (condition := known(node.inputs[0])) is not None:
            return [np.where(condition, *inputs[1:])]
        if op == MULTIPLY:
            for factor, other in zip(node.inputs, inputs[::-1], strict=True):
                if (contents := known(factor)) is not None:
                    return [other if contents.all() else np.where(contents, other, EMPTY)]
        if isinstance(op, ops.Pointwise | UfuncCall):
            return [sets.joined(*inputs)]
        if isinstance(op, ops.Reduce):
            return [sets.reduced(inputs[0], op.axes)]
        if isinstance(op, ops.Gather):
            indices, unknown = self.positions(node.inputs[1:])
            return [np.asarray((sets.reduced(inputs[0], unknown) if unknown else inputs[0])[indices])]
        if isinstance(op, ops.Scatter):
            return [self.scattered(op, node, *inputs[:2])]
        if isinstance(op, Matmul):
            return [self.product(op, node, inputs)]
        if isinstance(op, Cumulative):
            return [self.running(inputs[0], op.axis, op.reverse)]
        if isinstance(op, Identity):
            return inputs
        if isinstance(op, Cond | Checkpoint):
            given = slice(isinstance(op, Cond), None)
            operands = list(map(known, node.inputs[given]))
            sides = [Dependence(sets, graph, operands).of(inputs[given]) for graph in op.graphs]
            return [sets.joined(*alike) for alike in zip(*sides, strict=True)]
        if isinstance(op, Loop):
            return self.loop(op, inputs, list(map(known, node.inputs)))

        def within(value: Value) -> Sequence[int]:
            return op.item_axes(node, value) if isinstance(op, Stacked) else range(value.ndim)

        items = sets.joined(
            *[sets.reduced(x, within(v)).ravel() for x, v in zip(inputs, node.inputs, strict=True)]
        )
        return [
            items.reshape([1 if k in within(y) else n for k, n in enumerate(y.shape)]) for y in node.outputs
        ]

    def positions(self, indices: Sequence[Value]) -> tuple[tuple[Integers, ...], list[int]]:
        """The indices, with zeros along the axes where the data decides them, and those axes."""
        contents = list(map(self.constants.of, indices))
        arrays = [
            _nothing(indices[0].shape) if x is None else x.astype(np.intp, copy=False) for x in contents
        ]
        return tuple(arrays), [axis for axis, x in enumerate(contents) if x is None]

    def scattered(self, op: ops.Scatter, node: Node, base: Integers, values: Integers) -> Integers:
        (indices, unknown), active = self.positions(node.inputs[3:]), self.constants.of(node.inputs[2])
        shape = [1 if axis in unknown else n for axis, n in enumerate(base.shape)]
        chosen = np.ones(values.shape, bool) if active is None else active.astype(bool)
        places = np.ravel_multi_index(tuple(index[chosen] for index in indices), shape)
        if op.mode != "add" and active is not None and not unknown:
            base = base.copy()
            base.reshape(-1)[places] = values[chosen] if op.mode == "last" else EMPTY
            if op.mode == "last":
                return base
        return self.sets.joined(
            base, self.sets.unions(places, values[chosen], math.prod(shape)).reshape(shape)
        )

    def product(self, op: Matmul, node: Node, inputs: list[Integers]) -> Integers:
        def term(x: NDArray[np.generic], k: int) -> NDArray[np.generic]:
            """Over (stack, rows, inner, columns)."""
            return np.expand_dims(x.swapaxes(-1, -2) if op.turned[k] else x, -3 if k else -1)

        results, inner = [], node.output.ndim - 1
        for k in (0, 1):
            terms, other = (
                term(inputs[k], k).astype(np.intp, copy=False),
                self.constants.of(node.inputs[1 - k]),
            )
            if other is not None and node.output.size * terms.shape[inner] <= LARGEST_EXACT_PRODUCT:
                terms = np.where(term(other, 1 - k), terms, EMPTY)
            results.append(self.sets.reduced(terms, [inner]).squeeze(inner))
        return self.sets.joined(*results)

    def running(self, x: Integers, axis: int, reverse: bool) -> Integers:
        result, step = x.copy(), 1
        along = (np.flip(result, axis) if reverse else result).swapaxes(0, axis)
        while step < len(along):
            along[step:] = self.sets.joined(along[:-step], along[step:])
            step *= 2
        return result

    def loop(self, op: Loop, inputs: list[Integers], known: list[Known]) -> list[Integers]:
        count, first = op.carries, op.first_capture
        known[:count] = [None] * count
        if isinstance(op, Scan) and op.length <= SHORT_SCAN:
            state, steps = inputs[:count], {}
            for t in range(op.length)[:: -1 if op.reverse else 1]:
                now = [x if x is None or k >= first else x[t, ...] for k, x in enumerate(known)]
                given = [*state, *[x[t, ...] for x in inputs[count:first]], *inputs[first:]]
                results = Dependence(self.sets, op.body, now).of(given)
                state, steps[t] = results[:count], results[count:]
            return [*state, *map(np.stack, zip(*[steps[t] for t in range(op.length)], strict=True))]
        if isinstance(op, Scan) and op.sequences:
            return self.all_steps(op, inputs, known)
        # Every step as one: its state holds all that any state has held.
        known[count:first] = [None] * op.sequences
        walk, state = Dependence(self.sets, op.body, known), inputs[:count]
        shared = [*[self.sets.reduced(x, [0])[0, ...] for x in inputs[count:first]], *inputs[first:]]
        for _ in range(op.length if isinstance(op, Scan) else 1 << 62):
            results = walk.of([*state, *shared])
            old, state = state, list(map(self.sets.joined, state, results))
            if self.is_at_rest(old, state):
                break
        return [*state, *results[count:]]

    def is_at_rest(self, old: Sequence[Integers], new: Sequence[Integers]) -> bool:
        def agree(a: Integers, b: Integers) -> bool:
            differs = np.ravel(a != b)
            first, second = (self.sets.pattern(x.ravel()[differs]) for x in (a, b))
            return np.array_equal(first.starts, second.starts) and np.array_equal(
                first.columns, second.columns
            )

        return all(map(agree, old, new))

    def all_steps(self, op: Scan, inputs: list[Integers], known: list[Known]) -> list[Integers]:
        """The steps side by side, handing states on until nothing changes."""
        count, batch, order = op.carries, Batch(op.length), slice(None, None, -1 if op.reverse else 1)
        parameters = [
            Batched(Value(batch.shape(x.shape), x.dtype))
            if k < op.first_capture
            else Batched(x.placeholder(), False)
            for k, x in enumerate(op.body.inputs)
        ]
        graph = Graph([x.value for x in parameters], map(batch.spread, batch.apply(op.body, parameters)))
        walk, state = Dependence(self.sets, graph, known), [_nothing(x.shape) for x in graph.inputs[:count]]
        handed, is_merged = state, [False] * count
        for sweep in itertools.count():
            old, state = state, []
            for k, (first, previous) in enumerate(zip(inputs, handed, strict=False)):
                carry = np.concatenate([first[None], previous[order][:-1]])[order]
                is_merged[k] |= sweep > LONGEST_MEMORY and not self.is_at_rest([old[k]], [carry])
                if is_merged[k]:
                    both = self.sets.reduced(np.concatenate([carry, old[k][:1]]), [0])
                    carry = np.broadcast_to(both, carry.shape)
                state.append(carry)
            results = walk.of([*state, *inputs[count:]])
            if sweep and self.is_at_rest(old, state):
                break
            handed = results[:count]
        return [*[y[order][-1, ...] for y in results[:count]], *results[count:]]


def _is_float(value: Value) -> bool:
    return ops.is_differentiable(value.dtype)
