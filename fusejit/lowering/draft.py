"""The first half of lowering: an inner graph as scalar steps, with indices that still hold real numbers."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusejit import ops
from fusejit.fusion.accesses import Copy, indexed_position, needs_sweep, operand_accesses
from fusejit.ir import DType, Graph, Node, Value
from fusejit.ir.affine import Affine, Axis, Index, Lookup, Quotient, constant, dot, row_major_strides
from fusejit.lowering.kernel import Code
from fusejit.ops.pointwise import BOOL
from fusejit.ops.sources import INDEX
from fusejit.ops.views import updates_behind
from fusejit.regions.fused import Domain, WriteKind

# Their second operand is compiled in when it is a constant integer: a known divisor or shift is far cheaper.
SPECIALISED = ("floor_divide", "remainder", "fmod", "left_shift", "right_shift", "power")


@dataclass(eq=False)
class Scalar:
    """An `Instruction` in the making. A load's `detail` is an `Element`; an index's is in `form`."""

    code: Code
    dtype: DType
    args: tuple[Scalar, ...] = ()
    detail: Any = None
    form: Affine | None = None
    cost: int = 1


class Element(NamedTuple):
    """A position in an input, or in an output: those are numbered after the inputs."""

    array: int
    position: Index
    part: int | None


class Result(NamedTuple):
    element: Element
    step: Scalar
    mode: str = "set"
    mask: Scalar | None = None


Request: TypeAlias = tuple[Value, Index, int | None]
Pulling: TypeAlias = Generator[Request, Scalar, Scalar]


@dataclass
class Loops:
    """The axes to draft over. `binding` rewrites those of the domain that were split or unrolled."""

    parallel: list[Axis]
    swept: list[Axis]
    binding: dict[Axis, Affine] = field(default_factory=dict)
    unrolled_parallel: list[Axis] = field(default_factory=list)
    unrolled_swept: list[Axis] = field(default_factory=list)

    def copies(self, index: Index, unrolled: Sequence[Axis]) -> Iterator[Index]:
        index = tuple(
            part.substitute(lambda axis: self.binding.get(axis) or Affine.of(axis)) for part in index
        )
        for corner in itertools.product(*[range(axis.extent) for axis in unrolled]):
            at = dict(zip(unrolled, map(constant, corner), strict=True))
            yield tuple(part.substitute(lambda axis: at.get(axis) or Affine.of(axis)) for part in index)  # noqa: B023


def real_dtype(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def parts_of(value: Value) -> Sequence[int | None]:
    return (0, 1) if value.dtype.kind == "c" else (None,)


class Draft:
    def __init__(self, inputs: Sequence[Value], loops: Loops) -> None:
        self.inputs = {value: number for number, value in enumerate(inputs)}
        self.loops = loops
        self.steps: dict[Hashable, Scalar] = {}
        self.pulled: dict[Request, Scalar] = {}
        self.results: list[Result] = []
        self.sweep_index: Index = ()
        self.recurrence: list[tuple[Scalar, Scalar]] = []
        self.running: Scalar | None = None
        # Outside its box a piece is still computed, at positions that may lie anywhere.
        self.speculative = False
        # For each scatter, the position that it writes to.
        self.scatters: list[Index] = []
        self.is_ordered = False  # its elements must be visited in row-major order
        self.wants_lanes = True

    def step(
        self,
        code: Code,
        dtype: DType,
        *args: Scalar,
        detail: Any = None,
        form: Affine | None = None,
        cost: int = 1,
    ) -> Scalar:
        return self.steps.setdefault(
            (code, dtype, args, detail, form), Scalar(code, dtype, args, detail, form, cost)
        )

    def literal(self, value: Any, dtype: DType) -> Scalar:
        return self.step(Code.LITERAL, dtype, detail=np.asarray(value, dtype).tobytes(), cost=0)

    def call(self, name: str, dtype: DType, *args: Scalar, cost: int = 1) -> Scalar:
        return self.step(Code.CALL, dtype, *args, detail=name, cost=cost)

    def within(self, form: Affine, extent: int) -> list[Scalar] | None:
        """Conditions for `0 <= form < extent`; None if it never holds."""
        low, high = form.bounds()
        if high < 0 or low >= extent:
            return None
        trusted = not (self.speculative and any(lookups(form)))
        if trusted and low >= 0 and high < extent:
            return []
        return [self.step(Code.WITHIN, BOOL, detail=extent, form=form)]

    def pull(self, value: Value, index: Index, part: int | None = None) -> Scalar:
        """The step that gives one element. `compute` yields what it needs, so nothing recurses."""
        request: Request = (value, index, part)
        stack: list[tuple[Request, Pulling]] = []
        while True:
            answer = self.pulled.get(request)
            if answer is None:
                stack.append((request, self.compute(*request)))
            while stack:
                try:
                    request = stack[-1][1].send(answer)  # type: ignore[arg-type]
                    break
                except StopIteration as done:
                    answer = self.pulled[stack.pop()[0]] = done.value
            else:
                assert answer is not None
                return answer

    def resolve(self, index: Index) -> Generator[Request, Scalar, None]:
        for form in index:
            for lookup in lookups(form):
                yield lookup.array, lookup.index, None

    def compute(self, value: Value, index: Index, part: int | None) -> Pulling:
        dtype, node = real_dtype(value.dtype), value.node
        yield from self.resolve(index)
        if value in self.inputs:
            return self.load(value, index, part)
        assert node is not None
        op = node.op
        if isinstance(op, ops.Const):
            return self.number(op.value if part is None else (op.value.real, op.value.imag)[part], dtype)
        if isinstance(op, ops.Iota):
            return self.step(Code.INDEX, INDEX, form=index[0])
        if isinstance(op, ops.Complex):
            return (yield node.inputs[part or 0], index, None)
        if isinstance(op, ops.Part):
            return (yield node.inputs[0], index, op.which)
        if isinstance(op, ops.Update):
            return (yield from self.choose(node, index, part))
        if isinstance(op, ops.Reduce):
            return (yield from self.fold(node, index))
        if isinstance(op, ops.View | ops.Gather | Copy):
            return (yield *operand_accesses(node, index)[0], part)
        args = []
        for operand in node.inputs:
            args.append((yield operand, index, None))
        return self.pointwise(node, args)

    def number(self, value: Any, dtype: DType) -> Scalar:
        if dtype == BOOL or value == 0 or not np.isfinite(value):
            return self.literal(value, dtype)
        return self.step(Code.CONSTANT, dtype, detail=np.asarray(value, dtype).tobytes(), cost=0)

    def load(self, value: Value, index: Index, part: int | None) -> Scalar:
        dtype, guards = real_dtype(value.dtype), []
        for form, extent in zip(index, value.shape, strict=True) if self.speculative else ():
            if (conditions := self.within(form, extent)) is None:
                return self.literal(0, dtype)
            guards += conditions
        return self.step(Code.LOAD, dtype, *guards, detail=Element(self.inputs[value], index, part))

    def pointwise(self, node: Node, args: list[Scalar]) -> Scalar:
        op, dtype = node.op, node.output.dtype
        assert isinstance(op, ops.Pointwise)
        if isinstance(op, ops.Cast | ops.Bitcast):
            return self.step(Code.CAST if isinstance(op, ops.Cast) else Code.BITCAST, dtype, *args)
        if isinstance(op, ops.ConstantPower):
            return self.step(Code.POWER, dtype, *args, detail=op.exponent, cost=op.cost)
        if op.name in SPECIALISED and dtype.kind in "iu" and args[1].code is Code.CONSTANT:
            args[1] = self.step(Code.LITERAL, args[1].dtype, detail=args[1].detail, cost=0)
        return self.call(op.name, dtype, *args, cost=op.cost)

    def choose(self, node: Node, index: Index, part: int | None) -> Pulling:
        assert isinstance(node.op, ops.Update)
        (base, piece), inside = node.inputs, node.op.piece_index(index)
        conditions: list[Scalar] = []
        for outer, inner, span in zip(index, inside, node.op.box, strict=True):
            tests = [self.within(inner, len(span))]
            if len(span) == 1 or abs(span.step) > 1:
                tests.append(
                    self.within((outer - span.start - inner * span.step) * (1 if span.step > 0 else -1), 1)
                )
            for test in tests:
                if test is None:
                    return (yield base, index, part)
                conditions += test
        chosen = yield piece, inside, part
        if not conditions:
            return chosen
        otherwise = yield base, index, part
        holds = conditions[0]
        for condition in conditions[1:]:
            holds = self.call("logical_and", BOOL, holds, condition)
        return self.call("where", chosen.dtype, holds, chosen, otherwise)

    def fold(self, node: Node, index: Index) -> Pulling:
        assert isinstance(node.op, ops.Reduce)
        sweeps = needs_sweep(node)
        alongs = list(self.loops.copies(self.sweep_index, self.loops.unrolled_swept)) if sweeps else [()]
        total = None
        for along in alongs:
            for operand, position in operand_accesses(node, index, along):
                term = yield operand, position, None
                total = term if total is None else self.call(node.op.kind, term.dtype, total, term)
        assert total is not None
        return (
            self.step(Code.REDUCE, total.dtype, total, detail=node.op.kind)
            if sweeps and self.loops.swept
            else total
        )


def lookups(form: Affine) -> Iterator[Lookup]:
    for atom in form.terms:
        if isinstance(atom, Lookup):
            yield atom
        elif isinstance(atom, Quotient):
            yield from lookups(atom.dividend)


def written_links(value: Value) -> list[Value]:
    """The updates, or the scatter, that a root writes into its base."""
    if isinstance(value.op, ops.Scatter):
        return [value]
    return [value, *[base for base, _, _ in updates_behind(value)]][:-1]


def draft_fused(graph: Graph, domain: Domain, loops: Loops) -> Draft:
    draft = Draft(graph.inputs, loops)
    draft.sweep_index = tuple(map(Affine.of, domain.swept))
    roots = list(zip(graph.outputs, domain.roots, strict=True))
    in_place = {
        link for value, root in roots if root.write is WriteKind.UPDATE for link in written_links(value)
    }
    draft.speculative = any(isinstance(n.op, ops.Update) and n.output not in in_place for n in graph.nodes)
    for number, (value, root) in enumerate(roots, len(graph.inputs)):
        unrolled = loops.unrolled_parallel + loops.unrolled_swept
        for index in dict.fromkeys(loops.copies(root.position, unrolled)):
            draft.results += WRITERS[root.write](draft, number, value, index)
    return draft


def store(draft: Draft, number: int, value: Value, index: Index) -> list[Result]:
    return [Result(Element(number, index, part), draft.pull(value, index, part)) for part in parts_of(value)]


def update(draft: Draft, number: int, value: Value, index: Index) -> list[Result]:
    return [
        Result(
            Element(number, ops.Slice(box).source_index(index, value.shape), part),
            draft.pull(piece, index, part),
        )
        for _, box, piece in reversed(list(updates_behind(value)))
        for part in parts_of(value)
    ]


def scatter(draft: Draft, number: int, value: Value, index: Index) -> list[Result]:
    assert isinstance(value.op, ops.Scatter)
    _, values, active, *indices = value.operands
    position = indexed_position(value, indices, index)
    draft.scatters.append(position)
    for lookup in (lookup for form in position for lookup in lookups(form)):
        draft.pull(lookup.array, lookup.index)
    mask = None if ops.constant_of(active) else draft.pull(active, index)
    draft.is_ordered = value.op.mode == "last"
    mode = "set" if draft.is_ordered else value.op.mode
    return [Result(Element(number, position, None), draft.pull(values, index), mode, mask)]


def across(draft: Draft, number: int, value: Value, index: Index) -> list[Result]:
    extents = tuple(axis.extent for axis in draft.loops.swept)
    column = dot(tuple(map(Affine.of, draft.loops.swept)), row_major_strides(extents))
    return [Result(Element(number, (column,), None), draft.pull(value.operands[0], index), "across")]


WRITERS: Mapping[WriteKind, Any] = {
    WriteKind.STORE: store,
    WriteKind.UPDATE: update,
    WriteKind.SCATTER: scatter,
    WriteKind.ACROSS: across,
}
