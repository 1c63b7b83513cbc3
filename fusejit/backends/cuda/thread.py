"""What one GPU thread computes: positions, instructions, loads and stores."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from fusejit.backends.cuda.compiler import KernelParameter
from fusejit.backends.cuda.emitter import SourceEmitter, type_name
from fusejit.backends.cuda.geometry import STRIP, BufferAccess, Geometry
from fusejit.backends.cuda.strips import SharedLoad
from fusejit.lanes.language import BOOL, Lane
from fusejit.lowering.arithmetic import COMPUTED, compute, from_memory, memory_dtype, to_memory
from fusejit.lowering.kernel import Code, Kernel, Linear, Param, Size, Store
from fusejit.ops.sources import INDEX


@dataclass
class ThreadScope:
    """The values known at one place, and which lanes are at a real row and a real position in it."""

    known: dict[int, Lane] = field(default_factory=dict)
    in_rows: Lane | None = None
    in_row: Lane | None = None
    in_both: Lane | None = None

    def nested(self) -> ThreadScope:
        return ThreadScope(dict(self.known), self.in_rows)


def both(first: Lane | None, second: Lane | None) -> Lane | None:
    return second if first is None else first if second is None else first & second


class Thread:
    def __init__(self, kernel: Kernel, geometry: Geometry, has_nan_extrema: bool) -> None:
        self.kernel, self.geometry = kernel, geometry
        self.out = SourceEmitter(has_nan_extrema)
        self.index_dtype = INDEX if geometry.wide_index else np.dtype(np.int32)
        self.arguments: dict[str, KernelParameter] = {}

    def argument(self, name: str, dtype: np.dtype[np.generic] | None = None) -> Lane:
        """A number of the launch, which from now on is passed to the kernel."""
        parameter = self.arguments.setdefault(
            name, KernelParameter(name, self.index_dtype if dtype is None else dtype)
        )
        return Lane(self.out, parameter.dtype, name)

    def builtin(self, name: str) -> Lane:
        return self.out.bind(self.index_dtype, f"{type_name(self.index_dtype)}(cuda.{name}.x)")

    def size(self, size: Size | None) -> Lane:
        return (
            self.argument(f"size{size.position}")
            if isinstance(size, Param)
            else self.out.literal(size or 0, self.index_dtype)
        )

    def offset(self, x: Lane, by: Lane | int, base: Lane | int) -> Lane:
        return self.out.call("offset", x.dtype, x, x.like(by), x.like(base))

    def divide(self, x: Lane, divisor: str) -> Lane:
        if self.geometry.wide_index:
            return x / self.argument(divisor)
        return self.out.call(
            "divide_by_magic",
            x.dtype,
            x,
            self.argument(f"{divisor}_magic"),
            self.argument(f"{divisor}_shift"),
        )

    def digits(self, flat: Lane, extents: Sequence[str]) -> list[Lane]:
        """A flat position as one for each extent, outermost first."""
        found = []
        for extent in reversed(extents[1:]):
            above = self.divide(flat, extent)
            found.append(flat - above * self.argument(extent))
            flat = above
        return [flat, *reversed(found)]

    def locate(self, scope: ThreadScope, axes: range, flat: Lane, limit: Lane, run: int) -> Lane:
        """Give the axes their values at these flat positions, `run` lanes each. Returns the real lanes."""
        kernel, out = self.kernel, self.out
        real = out.fan(flat < limit, run)
        down = kernel.rank - 2 if self.geometry.columns and kernel.vector in axes else None
        extents = [{kernel.vector: "runs", down: "strips"}.get(axis, f"size{axis}") for axis in axes]
        for axis, digit in zip(axes, self.digits(flat, extents), strict=False):
            if axis == down:
                scope.known[axis] = out.fan(digit * STRIP, STRIP, 1)
                real &= scope.known[axis] < self.size(Param(axis))
                continue
            if axis != kernel.vector:
                scope.known[axis] = out.fan(digit, run)
                continue
            scope.known[axis] = out.fan(self.offset(digit, run, 0), run, 1) if run > 1 else digit
            if self.geometry.ragged:
                real &= scope.known[axis] < self.size(Param(axis))
        return real

    def real_lanes(self, scope: ThreadScope, axes: int) -> Lane | None:
        # Without any axis one thread does the work, and may write what it reads.
        in_rows = scope.in_rows if axes & self.kernel.row_axes or not self.kernel.rank else None
        in_row = scope.in_row if axes & self.kernel.swept_axes else None
        return in_rows if in_row is None else in_row if in_rows is None else scope.in_both

    def compute(
        self, scope: ThreadScope, wanted: Iterable[int], axes: int = -1, stage: int | None = None
    ) -> None:
        """Compute what `wanted` need, as far as it varies only along `axes` and is ready at `stage`."""
        kernel = self.kernel
        numbers = [
            number
            for number in kernel.cone(wanted, scope.known)
            if not kernel.dependence[number] & ~axes and (stage is None or kernel.stage[number] <= stage)
        ]
        # Loads go first, so that they are all in flight before anything waits for one.
        loads = kernel.cone(
            [number for number in numbers if kernel.code[number].code is Code.LOAD], scope.known
        )
        for number in dict.fromkeys(loads + numbers):
            if number not in scope.known:
                scope.known[number] = self.evaluate(scope, number)

    def evaluate(self, scope: ThreadScope, number: int) -> Lane:
        code, dtype, args, detail, linear = self.kernel.code[number]
        operands = [scope.known[arg] for arg in args]
        if code in COMPUTED:
            self.out.widest = self.out.width(*operands) if operands else 1
            return compute(self.out, self.kernel, number, operands)
        if code is Code.CONSTANT:
            return from_memory(self.argument(f"constant{detail}", memory_dtype(dtype)), dtype)
        assert linear is not None
        for column in self.geometry.columns:
            if any(each.number == number for each in column):
                self.load_column(scope, column)
                return scope.known[number]
        if code is Code.LOAD:
            return from_memory(self.load(scope, number, BufferAccess(detail, linear)), dtype)
        position = self.position(scope, linear)
        if code is Code.WITHIN:
            unsigned = np.dtype(f"u{self.index_dtype.itemsize}")
            return position.bitcast(unsigned) < self.size(detail[0]).bitcast(unsigned)
        return (
            position.convert(INDEX) if code is Code.INDEX else self.divide(position, f"size{detail.position}")
        )

    def position(self, scope: ThreadScope, linear: Linear) -> Lane:
        total = self.size(linear.shift) if linear.base is None else self.size(linear.base)
        if linear.base is not None and linear.shift:
            total += linear.shift
        for term, factor in linear.terms:
            total = self.offset(scope.known[term].convert(self.index_dtype), self.size(factor), total)
        return total

    def runs(self, lane: Lane, width: int, last: bool = False) -> Lane:
        """The first, or the last, lane of each run."""
        run = self.geometry.run
        return lane if self.out.width(lane) == 1 else self.out.pick(lane, (run - 1) * last, width // run, run)

    def is_crosswise(self, access: BufferAccess) -> bool:
        return self.geometry.tile_axis is not None and access.address.stride(self.kernel.vector) != 1

    def turned(self, lane: Lane, access: BufferAccess) -> Lane:
        """A tile's lanes in the order in which a transposed operand holds them, or back."""
        if not self.is_crosswise(access) or self.out.width(lane) == 1:
            return lane
        run = self.geometry.run
        return self.out.bind(
            lane.dtype, f"transposed({self.out.tiled(lane, run * run).text}, {run})", run * run
        )

    def loading_lanes(self, scope: ThreadScope, number: int) -> Lane:
        wanted = self.real_lanes(scope, self.kernel.dependence[number])
        for guard in self.kernel.code[number].args:
            wanted = both(wanted, scope.known[guard])
        return self.out.literal(True, BOOL) if wanted is None else wanted

    def load_column(self, scope: ThreadScope, column: Sequence[SharedLoad]) -> None:
        """Load the rows that any of these loads wants, and give each of them its own."""
        kernel, out, height = self.kernel, self.out, STRIP + column[-1].below
        self.compute(scope, [guard for number, _ in column for guard in kernel.code[number].args])
        masks = [out.tiled(self.loading_lanes(scope, number), STRIP) for number, _ in column]
        rows = [
            " | ".join(
                f"{mask.text}[{row - below}]"
                for mask, (_, below) in zip(masks, column, strict=True)
                if 0 <= row - below < STRIP
            )
            for row in range(height)
        ]
        wanted = out.bind(BOOL, f"({', '.join(rows)})", height)
        _, dtype, _, buffer, address = kernel.code[column[0].number]
        assert address is not None
        top, steps = out.pick(self.position(scope, address), 0, 1), out.fan(self.size(0), height, 1)
        at = self.offset(steps, self.size(address.stride(kernel.rank - 2)), top)
        raw = out.bind(memory_dtype(dtype), f"load(buffer{buffer}, {at.text}, {wanted.text}, 1)", height)
        for mask, (number, below) in zip(masks, column, strict=True):
            own = out.pick(raw, below, STRIP)
            scope.known[number] = from_memory(mask.select(own, 0) if kernel.code[number].args else own, dtype)

    def load(self, scope: ThreadScope, number: int, access: BufferAccess) -> Lane:
        kernel, out, run = self.kernel, self.out, self.geometry.run
        buffer, name = kernel.buffers[access.buffer], f"buffer{access.buffer}"
        dtype = memory_dtype(buffer.dtype)
        if buffer.host_scalar:
            return Lane(out, dtype, name)
        guards, axes = kernel.code[number].args, kernel.dependence[number]
        wanted, at = self.loading_lanes(scope, number), self.position(scope, access.address)
        width = out.width(at, wanted)

        def load(at: Lane, wanted: Lane, count: int) -> Lane:
            function = "load_written" if buffer.written else "load"
            return out.bind(
                dtype, f"{function}({name}, {at.text}, {wanted.text}, {count})", out.width(at, wanted) * count
            )

        if not axes & kernel.vector_axes and width >= run:
            return out.fan(load(self.runs(at, width), self.runs(wanted, width), 1), run)
        varying = -1 if self.is_crosswise(access) else kernel.vector_axes
        if access not in self.geometry.aligned or kernel.axes_of(guards) & varying:
            return load(at, wanted, 1)
        whole = self.runs(self.turned(wanted, access), width, last=True)
        lanes = self.turned(load(self.runs(self.turned(at, access), width), whole, run), access)
        if not self.geometry.ragged:
            return lanes
        rest = wanted & ~out.fan(whole, run)
        return rest.select(load(at, rest, 1), lanes)

    def store(
        self,
        scope: ThreadScope,
        store: Store,
        wanted: Lane | None,
        lanes: Lane | None = None,
        shift: Lane | None = None,
    ) -> None:
        kernel, out, run = self.kernel, self.out, self.geometry.run
        access = BufferAccess(store.buffer, store.address)
        values = to_memory(
            scope.known[store.value] if lanes is None else lanes, kernel.code[store.value].dtype
        )
        at = self.position(scope, store.address)
        at = at if shift is None else at + shift
        wanted = both(wanted, None if store.mask is None else scope.known[store.mask])
        wanted = out.literal(True, BOOL) if wanted is None else wanted
        function = f"scatter_{store.mode}" if kernel.scatters else "store"

        def write(at: Lane, values: Lane, wanted: Lane, count: int) -> None:
            out.line(f"{function}(buffer{store.buffer}, {at.text}, {values.text}, {wanted.text}, {count})")

        if access not in self.geometry.aligned:
            write(at, values, wanted, 1)
            return
        width = out.width(at, wanted)
        whole = self.runs(self.turned(wanted, access), width, last=True)
        write(self.runs(self.turned(at, access), width), self.turned(values, access), whole, run)
        if self.geometry.ragged:
            write(at, values, wanted & ~out.fan(whole, run), 1)
