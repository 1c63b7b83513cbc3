"""Vector loads and stores, and moves between lanes, as LLVM text."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusejit.backends.cpu.vector import VectorEmitter, scalar_type
from fusejit.ir import DType
from fusejit.lanes.language import BOOL, Lane
from fusejit.ops.sources import INDEX

# A load that must not happen reads these instead, which needs no mask and no branch.
ZEROS = "@zeros = internal constant [8192 x i8] zeroinitializer, align 64"
LINE = 64  # bytes in a cache line


class Lanes(VectorEmitter):
    def resized(self, width: int) -> Lanes:
        return Lanes(self.code, self.target, width)

    def emit(self, dtype: DType, rhs: str) -> Lane:
        return Lane(self, dtype, self.code.emit(rhs))

    def splat(self, scalar: Lane) -> Lane:
        if self.width == 1:
            return Lane(self, scalar.dtype, scalar.text)
        vector, element = self.type(scalar.dtype), scalar_type(scalar.dtype)
        first = self.code.emit(f"insertelement {vector} poison, {element} {scalar.text}, i64 0")
        everywhere = f"<{self.width} x i32> zeroinitializer"
        return self.emit(scalar.dtype, f"shufflevector {vector} {first}, {vector} poison, {everywhere}")

    def constants(self, values: Sequence[int], dtype: DType) -> Lane:
        if self.width == 1:
            return self.literal(values[0], dtype)
        return Lane(self, dtype, f"<{', '.join(f'{scalar_type(dtype)} {value}' for value in values)}>")

    def counting(self, dtype: DType) -> Lane:
        return self.constants(range(self.width), dtype)

    def shuffle(self, order: Sequence[int], first: Lane, second: Lane | None = None) -> Lane:
        """Lanes of `first`, then of `second`, picked into a vector of this width."""
        source = first.emitter
        assert isinstance(source, Lanes)
        if self.width == 1:
            return self.emit(first.dtype, f"extractelement {source.typed(first)}, i64 {order[0]}")
        picks = self.typed(self.constants(order, np.dtype(np.int32)))
        other = f"{source.type(first.dtype)} poison" if second is None else source.typed(second)
        return self.emit(first.dtype, f"shufflevector {source.typed(first)}, {other}, {picks}")

    def halves(self, lane: Lane) -> tuple[Lane, Lane]:
        half = self.resized(self.width // 2)
        return half.shuffle(range(half.width), lane), half.shuffle(range(half.width, self.width), lane)

    def abreast(self, lane: Lane) -> Lane:
        # With 16 registers LLVM finishes one vector's chain before it starts the next, and the processor
        # cannot look that far ahead. An empty instruction that takes them all makes it interleave them.
        count = self.width * lane.dtype.itemsize // self.target.vector_bytes
        if count not in (2, 4) or not self.target.is_x86 or self.target.has_avx512:
            return lane
        one = self.resized(self.width // count)
        pieces = [one.shuffle(range(k, k + one.width), lane) for k in range(0, self.width, one.width)]
        together = "{" + ", ".join([one.type(lane.dtype)] * count) + "}"
        ties = ",".join(["=x"] * count + [str(k) for k in range(count)])
        operands = ", ".join(map(one.typed, pieces))
        met = self.code.emit(f'call {together} asm "", "{ties}"({operands}) nounwind memory(none)')
        pieces = [one.emit(lane.dtype, f"extractvalue {together} {met}, {k}") for k in range(count)]
        while len(pieces) > 1:
            one = self.resized(2 * one.width)
            pieces = [one.shuffle(range(one.width), *pieces[k : k + 2]) for k in range(0, len(pieces), 2)]
        return Lane(self, lane.dtype, pieces[0].text)

    def transpose(self, vectors: Sequence[Lane]) -> list[Lane]:
        """A square's columns, by interleaving the two halves of its rows again and again."""
        half = self.width // 2
        low = [k // 2 + k % 2 * self.width for k in range(self.width)]
        for _ in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [self.shuffle([k + shift for k in low], *pair) for pair in pairs for shift in (0, half)]
        return list(vectors)

    def advance(self, pointer: str, dtype: DType, offset: Lane | int) -> str:
        """A vector of offsets gives a vector of pointers."""
        index = f"i64 {offset}" if isinstance(offset, int) else offset.emitter.typed(offset)  # type: ignore[attr-defined]
        return self.code.emit(f"getelementptr {scalar_type(dtype)}, ptr {pointer}, {index}")

    def address(self, pointers: str) -> Lane:
        return self.emit(INDEX, f"ptrtoint {self._vector_of('ptr')} {pointers} to {self.type(INDEX)}")

    def either(self, condition: Lane | None, pointer: str) -> str:
        if condition is None:
            return pointer
        self.code.declare(ZEROS)
        return self.code.emit(f"select i1 {condition.text}, ptr {pointer}, ptr @zeros")

    def load(self, pointer: str, dtype: DType, mask: Lane | None = None) -> Lane:
        if mask is None or self.width == 1:
            return self.emit(dtype, f"load {self.type(dtype)}, ptr {self.either(mask, pointer)}, align 1")
        return self.emit(dtype, self._masked("load", dtype, "ptr", pointer, mask))

    def gather(self, pointers: str, dtype: DType, mask: Lane | None) -> Lane:
        return self.emit(dtype, self._masked("gather", dtype, f"<{self.width} x ptr>", pointers, mask))

    def store(self, pointer: str, lane: Lane, mask: Lane | None = None) -> None:
        if mask is not None and self.width > 1:
            self.code.line(self._masked("store", lane.dtype, "ptr", pointer, mask, lane))
            return
        if mask is not None:
            pointer = self.code.emit(
                f"select i1 {mask.text}, ptr {pointer}, ptr {self.code.alloca('i64', 8)}"
            )
        self.code.line(f"store {self.typed(lane)}, ptr {pointer}, align 1")

    def stream(self, pointer: str, lane: Lane) -> None:
        """Store whole cache lines without reading them first, if the vector starts on one."""
        code = self.code
        aligned, other, done = code.label(), code.label(), code.label()
        low_bits = code.emit(f"and i64 {code.emit(f'ptrtoint ptr {pointer} to i64')}, {LINE - 1}")
        code.line(f"br i1 {code.emit(f'icmp eq i64 {low_bits}, 0')}, label %{aligned}, label %{other}")
        for label, manner in ((aligned, f"align {LINE}, !nontemporal !{{i32 1}}"), (other, "align 1")):
            code.begin(label)
            # Volatile, or LLVM would merge the two.
            code.line(f"store {'volatile ' * (label == other)}{self.typed(lane)}, ptr {pointer}, {manner}")
            code.line(f"br label %{done}")
        code.begin(done)

    def prefetch(self, pointer: str, dtype: DType) -> None:
        self.code.declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        for offset in range(0, self.width, LINE // dtype.itemsize):
            line = self.advance(pointer, dtype, offset)
            self.code.line(f"call void @llvm.prefetch.p0(ptr {line}, i32 0, i32 3, i32 1)")

    def scatter(self, pointers: str, lane: Lane, mask: Lane | None) -> None:
        self.code.line(self._masked("scatter", lane.dtype, f"<{self.width} x ptr>", pointers, mask, lane))

    def _masked(
        self,
        name: str,
        dtype: DType,
        pointer_type: str,
        pointer: str,
        mask: Lane | None,
        stored: Lane | None = None,
    ) -> str:
        vector, space = self.type(dtype), "p0" if pointer_type == "ptr" else f"v{self.width}p0"
        # The form with the alignment as an argument is the one that every supported LLVM reads.
        active = self.literal(1, BOOL) if mask is None else mask
        arguments = [(pointer_type, pointer), ("i32", "1"), (self.type(BOOL), active.text)]
        arguments = (
            [*arguments, (vector, "zeroinitializer")]
            if stored is None
            else [(vector, stored.text), *arguments]
        )
        callee = f"{vector if stored is None else 'void'} @llvm.masked.{name}.{self.suffix(dtype)}.{space}"
        self.code.declare(f"declare {callee}({', '.join(kind for kind, _ in arguments)})")
        return f"call {callee}({', '.join(f'{kind} {text}' for kind, text in arguments)})"

    def load_strided(
        self, pointer: str, dtype: DType, stride: int, mask: Lane | None, wanted: Lane | None
    ) -> Lane:
        """A small stride is a wide load and a shuffle. `wanted` is one condition for all the lanes."""
        if stride == 1:
            return self.load(self.either(wanted, pointer), dtype, mask)
        span = self.resized(self.width * abs(stride))
        order = [k * stride - min(0, (self.width - 1) * stride) for k in range(self.width)]
        start = self.either(wanted, self.advance(pointer, dtype, -order[0]))
        return self.shuffle(order, span.load(start, dtype, span.spread_mask(order, mask)))

    def store_strided(self, pointer: str, lanes: dict[int, Lane], stride: int, mask: Lane | None) -> None:
        """Store several vectors, each at its offset within the stride, as one wide vector."""
        dtype = next(iter(lanes.values())).dtype
        if stride == 1:
            self.store(pointer, lanes[0], mask)
            return
        span = self.resized(self.width * abs(stride))
        first = -min(0, (self.width - 1) * stride)
        woven: Lane | None = None
        places: list[int] = []
        for offset, lane in lanes.items():
            order = [first + k * stride + offset for k in range(self.width)]
            widened = span.shuffle([k % self.width for k in range(span.width)], lane)
            picks = [span.width + order.index(k) if k in order else k for k in range(span.width)]
            woven = span.shuffle(picks, widened if woven is None else woven, widened)
            places += order
        assert woven is not None
        span.store(self.advance(pointer, dtype, -first), woven, span.spread_mask(places, mask))

    def spread_mask(self, places: Sequence[int], mask: Lane | None) -> Lane | None:
        """True at `places`, as far as the mask's lanes, taken in turn, hold."""
        if mask is None:
            gaps = len(places) < self.width
            return self.constants([int(k in places) for k in range(self.width)], BOOL) if gaps else None
        width = mask.emitter.width  # type: ignore[attr-defined]
        order = [places.index(k) % width if k in places else width for k in range(self.width)]
        return self.shuffle(order, mask, mask.like(False))
