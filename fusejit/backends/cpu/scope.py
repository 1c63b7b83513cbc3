"""A kernel's instructions and stores, at one place in its loops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from fusejit.backends.cpu.control import count
from fusejit.backends.cpu.division import divided_by_scalar
from fusejit.backends.cpu.memory import LINE, Lanes
from fusejit.ir import DType
from fusejit.lanes import apply_function
from fusejit.lanes.language import BOOL, Lane
from fusejit.lowering.arithmetic import COMPUTED, compute, from_memory, lane_dtype, memory_dtype, to_memory
from fusejit.lowering.kernel import Code, Kernel, Linear, Param, Size, Store
from fusejit.ops.sources import INDEX

TURNS = 8  # of a scatter's additions, unrolled


@dataclass
class KernelFrame:
    """What all of a kernel's code shares."""

    kernel: Kernel
    scalars: Lanes
    pointers: list[str]
    sizes: list[Lane]
    constants: list[Lane]
    streamed: Collection[int] = ()  # buffers
    # Where a sum across rows keeps this task's totals, and whether they hold anything yet.
    across_offset: Lane | None = None
    across_started: Lane | None = None

    def size(self, size: Size | None) -> Lane:
        return (
            self.sizes[size.position] if isinstance(size, Param) else self.scalars.literal(size or 0, INDEX)
        )


@dataclass
class ScalarScope:
    """Scalar code. It holds the values that are already computed on the way here."""

    frame: KernelFrame
    lanes: Lanes
    known: dict[int, Lane] = field(default_factory=dict)

    def nested(self) -> ScalarScope:
        return ScalarScope(self.frame, self.lanes, dict(self.known))

    def value(self, number: int) -> Lane:
        return self.known[number]

    def hoist(self, wanted: Iterable[int], axes: int, stage: int) -> None:
        """Compute all that `wanted` need which varies only along `axes` and is ready at `stage`."""
        kernel = self.frame.kernel
        for number in kernel.cone(wanted, self.known):
            if not kernel.dependence[number] & ~axes and kernel.stage[number] <= stage:
                self.known[number] = self.evaluate(number)

    def evaluate(self, number: int) -> Lane:
        code, dtype, args, detail, linear = self.frame.kernel.code[number]
        if code in COMPUTED:
            return compute(self.lanes, self.frame.kernel, number, [self.value(arg) for arg in args])
        if code is Code.CONSTANT:
            return self.frame.constants[int(detail)]
        assert linear is not None
        if code is Code.LOAD:
            return from_memory(self.load(detail, linear, memory_dtype(dtype), args), dtype)
        if code is Code.WITHIN:
            return self.within(linear, *detail)
        return (
            self.index(linear) if code is Code.INDEX else self.quotient(self.index(linear), self.size(detail))
        )

    def size(self, size: Size | None) -> Lane:
        return self.frame.size(size)

    def index(self, linear: Linear) -> Lane:
        total = self.size(linear.base) + linear.shift
        for term, factor in linear.terms:
            total += self.value(term) * self.size(factor)
        return total

    def quotient(self, dividend: Lane, divisor: Lane) -> Lane:
        return dividend / divisor

    def within(self, linear: Linear, extent: Param, interior: bool | None) -> Lane:
        return self.index(linear).bitcast(np.uint64) < self.size(extent).bitcast(np.uint64)

    def all_of(self, conditions: Iterable[int], mask: Lane | None = None) -> Lane | None:
        for number in conditions:
            mask = self.value(number) if mask is None else mask & self.value(number)
        return mask

    def pointer(self, buffer: int, address: Linear, dtype: DType) -> str:
        return self.lanes.advance(self.frame.pointers[buffer], dtype, self.index(address))

    def load(self, buffer: int, address: Linear, dtype: DType, guards: Sequence[int]) -> Lane:
        return self.lanes.load(self.pointer(buffer, address, dtype), dtype, self.all_of(guards))

    def stored(self, store: Store) -> Lane:
        return to_memory(self.value(store.value), self.frame.kernel.code[store.value].dtype)

    def write(self, stores: Sequence[Store], mask: Lane | None = None) -> None:
        for store in stores:
            lane = self.stored(store)
            active = self.all_of([] if store.mask is None else [store.mask], mask)
            pointer = self.pointer(store.buffer, store.address, lane.dtype)
            if store.mode != "set":
                lane = apply_function(store.mode, [self.lanes.load(pointer, lane.dtype), lane])
            self.lanes.store(pointer, lane, active)


class VectorScope(ScalarScope):
    """One step of the innermost loop. `active` is None in the interior, where every lane is in use."""

    def __init__(
        self, outer: ScalarScope, lanes: Lanes, position: Lane, active: Lane | None, interior: bool
    ) -> None:
        super().__init__(outer.frame, lanes)
        self.active, self.interior, self.position = active, interior, position
        self.kernel = kernel = outer.frame.kernel
        # With the vector axis at its first lane, this gives the address of that lane.
        self.first = outer.nested()
        if kernel.vector is not None:
            self.first.known[kernel.vector] = position
            self.known[kernel.vector] = lanes.splat(position) + lanes.counting(INDEX)

    def varies(self, number: int) -> bool:
        return bool(self.kernel.dependence[number] & self.kernel.vector_axes)

    def value(self, number: int) -> Lane:
        if number not in self.known:
            is_literal = self.kernel.code[number].code is Code.LITERAL
            self.known[number] = (
                self.evaluate(number) if is_literal else self.lanes.splat(self.first.value(number))
            )
        return self.known[number]

    def size(self, size: Size | None) -> Lane:
        return self.lanes.splat(self.frame.size(size))

    def evaluate(self, number: int) -> Lane:
        code, dtype, args, detail, _ = self.kernel.code[number]
        is_division = code is Code.CALL and detail == "divide" and dtype in (np.float32, np.float64)
        # Narrower vectors have a divider that keeps up.
        is_wide = self.lanes.target.has_avx512 and self.lanes.width * dtype.itemsize >= 64
        if (
            is_division
            and is_wide
            and not self.kernel.fastmath
            and args[1] in self.first.known
            and not self.varies(args[1])
        ):
            return divided_by_scalar(self.lanes, self.value(args[0]), self.first.value(args[1]))
        return super().evaluate(number)

    def compute_all(self, wanted: Iterable[int]) -> None:
        for number in self.kernel.cone(wanted, self.known.keys() | self.first.known.keys()):
            self.known[number] = self.evaluate(number)

    def quotient(self, dividend: Lane, divisor: Lane) -> Lane:
        # No processor divides integer vectors. Below 2**53 the float quotient has the same floor.
        return (dividend.convert(np.float64) / divisor.convert(np.float64)).convert(INDEX)

    def within(self, linear: Linear, extent: Param, interior: bool | None) -> Lane:
        if self.interior and interior is not None:
            return self.lanes.literal(interior, BOOL)
        return super().within(linear, extent, interior)

    def known_stride(self, address: Linear) -> int | None:
        stride = address.stride(self.kernel.vector)
        is_plain = not any(self.varies(term) and term != self.kernel.vector for term, _ in address.terms)
        return stride if is_plain and isinstance(stride, int) and stride and self.lanes.width > 1 else None

    def load(self, buffer: int, address: Linear, dtype: DType, guards: Sequence[int]) -> Lane:
        if self.lanes.width == 1:
            return super().load(buffer, address, dtype, guards)
        if self.interior:
            fixed = {guard: self.kernel.code[guard].detail[1] for guard in guards}
            if False in fixed.values():
                return self.lanes.literal(0, dtype)
            guards = [guard for guard in guards if not fixed[guard]]
        stride = self.known_stride(address)
        if stride is None:
            return self.lanes.gather(
                self.pointer(buffer, address, dtype), dtype, self.all_of(guards, self.active)
            )
        mask = self.all_of(filter(self.varies, guards), self.active)
        wanted = self.first.all_of(guard for guard in guards if not self.varies(guard))
        return self.lanes.load_strided(
            self.first.pointer(buffer, address, dtype), dtype, stride, mask, wanted
        )

    def write(self, stores: Sequence[Store], mask: Lane | None = None) -> None:
        if self.lanes.width == 1:
            super().write([store for store in stores if store.mode != "across"])
            stores = [store for store in stores if store.mode == "across"]
        woven: dict[Store, dict[int, Lane]] = defaultdict(dict)
        for store in stores:
            lane, address = self.stored(store), store.address
            stride = self.known_stride(address)
            active = self.all_of([] if store.mask is None else [store.mask], self.active)
            if store.mode == "across":
                self.add_across(store, lane)
            elif store.mode != "set" and stride != 1:
                self.combine_in_turn(store, lane, active)
            elif stride is None:
                self.lanes.scatter(self.pointer(store.buffer, address, lane.dtype), lane, active)
            elif store.mode == "set" and store.mask is None:
                # The channels of a pixel, or the parts of a complex number, leave in one store.
                offset = address.shift % stride if stride > 0 else 0
                woven[Store(store.buffer, address._replace(shift=address.shift - offset), 0)][offset] = lane
            else:
                pointer = self.first.pointer(store.buffer, address, lane.dtype)
                if store.mode != "set":
                    old = self.lanes.load_strided(pointer, lane.dtype, stride, active, None)
                    lane = apply_function(store.mode, [old, lane])
                self.lanes.store_strided(pointer, {0: lane}, stride, active)
        for place, lanes in woven.items():
            dtype, stride = (
                memory_dtype(self.kernel.buffers[place.buffer].dtype),
                self.known_stride(place.address),
            )
            pointer = self.first.pointer(place.buffer, place.address, dtype)
            fills_lines = self.interior and stride == 1 and self.lanes.width * dtype.itemsize >= LINE
            if fills_lines and place.buffer in self.frame.streamed:
                self.lanes.stream(pointer, lanes[0])
            else:
                self.lanes.store_strided(pointer, lanes, stride or 1, self.active)

    def combine_in_turn(self, store: Store, lane: Lane, active: Lane | None) -> None:
        """Two lanes may add to one address, so only the arithmetic before the store is vectorised."""
        scalars, lanes, dtype = self.frame.scalars, self.lanes, lane.dtype
        values, places = ScratchArray(scalars, dtype, lanes.width), ScratchArray(scalars, INDEX, lanes.width)
        where = lanes.address(self.pointer(store.buffer, store.address, dtype))
        if active is not None:  # an idle lane adds to its own spilled value
            spilled = lanes.address(lanes.advance(values.pointer, dtype, lanes.counting(INDEX)))
            where = active.select(where, spilled)
        values.put(lanes, lane)
        places.put(lanes, where)
        run = min(lanes.width, TURNS)
        with count(scalars, scalars.literal(0, INDEX), scalars.literal(lanes.width // run, INDEX)) as turn:
            for k in range(run):
                value, place = (scratch.get(scalars, turn * run + k) for scratch in (values, places))
                pointer = scalars.code.emit(f"inttoptr i64 {place.text} to ptr")
                scalars.store(pointer, apply_function(store.mode, [scalars.load(pointer, dtype), value]))

    def prefetch_rows(self, axis: int, ahead: int) -> None:
        """Memory would idle while a cached row is worked on, and no processor foresees masked accesses."""
        kernel = self.kernel
        loads = [(i.detail, i.linear) for i in kernel.code if i.code is Code.LOAD and i.linear]
        stores = [(s.buffer, s.address) for s in kernel.stores if s.buffer not in self.frame.streamed]
        for buffer, address in dict.fromkeys(loads + stores):
            is_plain = self.known_stride(address) == 1 and all(
                term < kernel.rank for term, _ in address.terms
            )
            if is_plain and (row_stride := address.stride(axis)):
                dtype = memory_dtype(kernel.buffers[buffer].dtype)
                pointer = self.first.pointer(buffer, address, dtype)
                self.lanes.prefetch(
                    self.lanes.advance(pointer, dtype, self.frame.size(row_stride) * ahead), dtype
                )

    def add_across(self, store: Store, lane: Lane) -> None:
        frame, lanes = self.frame, self.lanes
        assert frame.across_offset is not None
        pointer = lanes.advance(
            self.first.pointer(store.buffer, store.address, lane.dtype), lane.dtype, frame.across_offset
        )
        lanes.store(
            pointer,
            lanes.load(lanes.either(frame.across_started, pointer), lane.dtype, self.active) + lane,
            self.active,
        )


class ScratchArray:
    """Memory with one element for each lane position of a task."""

    def __init__(self, scalars: Lanes, dtype: DType, length: int) -> None:
        self.dtype = lane_dtype(dtype)
        self.stored = memory_dtype(self.dtype)
        self.pointer = scalars.code.array(length * self.stored.itemsize)

    def get(self, lanes: Lanes, position: Lane | int = 0) -> Lane:
        return from_memory(
            lanes.load(lanes.advance(self.pointer, self.stored, position), self.stored), self.dtype
        )

    def put(self, lanes: Lanes, lane: Lane, position: Lane | int = 0, mask: Lane | None = None) -> None:
        lanes.store(lanes.advance(self.pointer, self.stored, position), to_memory(lane, self.dtype), mask)
