"""The lane language spelled as LLVM vector IR."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

import numpy as np

from fusejit.backends.cpu.avx512 import Registers
from fusejit.backends.cpu.target import CpuTarget
from fusejit.backends.cpu.text import FunctionText
from fusejit.ir import DType
from fusejit.lanes.language import BOOL, HELPERS, Emitter, Lane

_UNLIKELY = '!prof !{!"branch_weights", i32 1, i32 2000}'
_FLOAT_INTRINSICS = {"abs": "fabs"} | {
    name: name for name in ("sqrt", "fma", "floor", "ceil", "trunc", "rint")
}
_FLOAT_PREDICATES = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}


def scalar_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return {4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def _scalar_literal(value: float, dtype: DType) -> str:
    if dtype.kind == "b":
        return "true" if value else "false"
    if dtype.kind == "f":
        with np.errstate(over="ignore", under="ignore"):
            return "0x" + struct.pack(">d", float(dtype.type(value))).hex()
    half = 1 << (8 * dtype.itemsize - 1)
    return str((int(value) + half) % (2 * half) - half)


class VectorEmitter(Emitter):
    """Lanes as `<width x T>` values, or as plain scalars at width 1. The width is a power of two."""

    def __init__(self, code: FunctionText, target: CpuTarget, width: int, fastmath: bool = False) -> None:
        self.code = code
        self.target = target
        self.width = width
        self.fastmath = fastmath
        self.has_fma = target.has_fma
        self.has_lookup = target.has_avx512

    def type(self, dtype: DType) -> str:
        return self._vector_of(scalar_type(dtype))

    def typed(self, lane: Lane) -> str:
        return f"{self.type(lane.dtype)} {lane.text}"

    def suffix(self, dtype: DType) -> str:
        """How the name of an overloaded intrinsic spells the type, such as `v16f32`."""
        scalar = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else scalar_type(dtype)
        return scalar if self.width == 1 else f"v{self.width}{scalar}"

    def literal(self, value: float, dtype: DType) -> Lane:
        text = _scalar_literal(value, dtype)
        return Lane(self, dtype, text if self.width == 1 else f"splat ({scalar_type(dtype)} {text})")

    def primitive(self, name: str, dtype: DType, *operands: Lane) -> Lane:
        first = operands[0]
        if name == "convert":
            return self._convert(first, dtype)
        if name == "bitcast":
            return self._cast("bitcast", first, dtype)
        if name == "from_half":
            return self._from_half(first)
        if name == "to_half":
            return self._to_half(first)
        assert all(operand.dtype == operands[-1].dtype for operand in operands[name == "select" :]), name
        if name == "select":
            return self._emit(dtype, f"select {', '.join(map(self.typed, operands))}")
        if first.dtype.kind != "f":
            return self._integer(name, dtype, *operands)
        if name in _FLOAT_INTRINSICS:
            return self._intrinsic(_FLOAT_INTRINSICS[name], *operands)
        if name in _FLOAT_PREDICATES:
            return self._instruction(f"fcmp {_FLOAT_PREDICATES[name]}", dtype, *operands)
        return self._instruction(f"f{name} contract arcp" if self.fastmath else f"f{name}", dtype, *operands)

    def any(self, mask: Lane) -> str:
        """An `i1` that says whether the mask holds in some lane."""
        if self.width == 1:
            return mask.text
        bits = self.code.emit(f"bitcast {self.typed(mask)} to i{self.width}")
        return self.code.emit(f"icmp ne i{self.width} {bits}, 0")

    def when(self, mask: Lane, rare: Callable[[], Lane], usual: Lane) -> Lane:
        code = self.code
        start, needed, done = code.block, code.label(), code.label()
        code.line(f"br i1 {self.any(mask)}, label %{needed}, label %{done}, {_UNLIKELY}")
        code.begin(needed)
        mended = mask.select(rare(), usual)
        end = code.block
        code.line(f"br label %{done}")
        code.begin(done)
        return self._emit(
            usual.dtype, f"phi {self.type(usual.dtype)} [{usual.text}, %{start}], [{mended.text}, %{end}]"
        )

    def repeat(
        self,
        unfinished: Callable[[Sequence[Lane]], Lane],
        step: Callable[[Sequence[Lane]], Sequence[Lane]],
        state: Sequence[Lane],
    ) -> Sequence[Lane]:
        code = self.code
        start, head, body, latch, done = code.block, code.label(), code.label(), code.label(), code.label()
        following = [code.name() for _ in state]
        code.line(f"br label %{head}")
        code.begin(head)
        current = [
            self._emit(lane.dtype, f"phi {self.type(lane.dtype)} [{lane.text}, %{start}], [{name}, %{latch}]")
            for lane, name in zip(state, following, strict=True)
        ]
        active = unfinished(current)
        code.line(f"br i1 {self.any(active)}, label %{body}, label %{done}")
        code.begin(body)
        stepped = step(current)
        code.line(f"br label %{latch}")
        code.begin(latch)
        for name, new, old in zip(following, stepped, current, strict=True):
            code.line(f"{name} = select {self.typed(active)}, {self.typed(new)}, {self.typed(old)}")
        code.line(f"br label %{head}")
        code.begin(done)
        return current

    def libm(self, name: str, *operands: Lane) -> Lane:
        code, dtype = self.code, operands[0].dtype
        scalar = scalar_type(dtype)
        symbol = f"@{name}f" if dtype.itemsize == 4 else f"@{name}"
        code.declare(f"declare {scalar} {symbol}({', '.join([scalar] * len(operands))}) nounwind")
        if self.width == 1:
            return self._emit(dtype, f"call {scalar} {symbol}({', '.join(map(self.typed, operands))})")

        # A loop over memory compiles much faster than one call a lane.
        align = self.target.vector_bytes
        buffers = [code.alloca(self.type(dtype), align) for _ in operands]
        for operand, buffer in zip(operands, buffers, strict=True):
            code.line(f"store {self.typed(operand)}, ptr {buffer}, align {align}")
        start, loop, done, following = code.block, code.label(), code.label(), code.name()
        code.line(f"br label %{loop}")
        code.begin(loop)
        index = code.emit(f"phi i64 [0, %{start}], [{following}, %{loop}]")
        slots = [code.emit(f"getelementptr {scalar}, ptr {buffer}, i64 {index}") for buffer in buffers]
        arguments = ", ".join(f"{scalar} {code.emit(f'load {scalar}, ptr {slot}')}" for slot in slots)
        code.line(f"store {scalar} {code.emit(f'call {scalar} {symbol}({arguments})')}, ptr {slots[0]}")
        code.line(f"{following} = add i64 {index}, 1")
        code.line(
            f"br i1 {code.emit(f'icmp ult i64 {following}, {self.width}')}, label %{loop}, label %{done}"
        )
        code.begin(done)
        return self._emit(dtype, f"load {self.type(dtype)}, ptr {buffers[0]}, align {align}")

    def native(self, name: str, *operands: Lane) -> Lane | None:
        if name == "copysign":
            return self._intrinsic("copysign", *operands)
        if name in HELPERS and self.target.has_avx512:
            return Registers(self, self.code, self.width, operands[0].dtype).helper(name, *operands)
        return None

    def lookup(self, table: Sequence[float], index: Lane) -> Lane:
        dtype = np.dtype(f"f{index.dtype.itemsize}")
        return Registers(self, self.code, self.width, dtype).lookup(
            [_scalar_literal(entry, dtype) for entry in table], index
        )

    def _vector_of(self, scalar: str) -> str:
        return scalar if self.width == 1 else f"<{self.width} x {scalar}>"

    def _emit(self, dtype: DType, rhs: str) -> Lane:
        return Lane(self, dtype, self.code.emit(rhs))

    def _instruction(self, opcode: str, dtype: DType, *operands: Lane) -> Lane:
        texts = ", ".join(operand.text for operand in operands)
        return self._emit(dtype, f"{opcode} {self.type(operands[0].dtype)} {texts}")

    def _cast(self, opcode: str, lane: Lane, dtype: DType) -> Lane:
        if self.type(lane.dtype) == self.type(dtype):
            return Lane(self, dtype, lane.text)
        return self._emit(dtype, f"{opcode} {self.typed(lane)} to {self.type(dtype)}")

    def _intrinsic(self, name: str, *operands: Lane) -> Lane:
        dtype = operands[0].dtype
        callee = f"{self.type(dtype)} @llvm.{name}.{self.suffix(dtype)}"
        self.code.declare(f"declare {callee}({', '.join([self.type(dtype)] * len(operands))})")
        return self._emit(dtype, f"call {callee}({', '.join(map(self.typed, operands))})")

    def _integer(self, name: str, dtype: DType, *operands: Lane) -> Lane:
        first = operands[0]
        signed = first.dtype.kind == "i"
        sign = "s" if signed else "u"
        if name == "neg":
            return 0 - first
        if name == "not":
            return first ^ -1
        if name == "div" and self.width > 1 and dtype.itemsize <= 4:
            # No processor divides integer vectors, and a float twice as wide truncates to the same quotient.
            wide = np.float64 if dtype.itemsize == 4 else np.float32
            quotient = self._instruction("fdiv", np.dtype(wide), *(lane.convert(wide) for lane in operands))
            return quotient.convert(dtype)
        opcodes = {
            "div": f"{sign}div",
            "shr": "ashr" if signed else "lshr",
            "lt": f"icmp {sign}lt",
            "le": f"icmp {sign}le",
            "eq": "icmp eq",
            "ne": "icmp ne",
        }
        return self._instruction(opcodes.get(name, name), dtype, *operands)

    def _convert(self, lane: Lane, dtype: DType) -> Lane:
        source = lane.dtype
        grows = source == BOOL or dtype.itemsize > source.itemsize
        if source.kind == "f" and dtype.kind == "f":
            return self._cast("fpext" if grows else "fptrunc", lane, dtype)
        if source.kind == "f":
            # A float that does not fit gives poison, which would let LLVM delete the checks that follow.
            converted = self._cast("fptosi" if dtype.kind == "i" else "fptoui", lane, dtype)
            return self._instruction("freeze", dtype, converted)
        if dtype.kind == "f":
            return self._cast("sitofp" if source.kind == "i" else "uitofp", lane, dtype)
        return self._cast(("sext" if source.kind == "i" else "zext") if grows else "trunc", lane, dtype)

    def _from_half(self, lane: Lane) -> Lane:
        single = np.dtype(np.float32)
        if self.target.converts_half:
            half = self.code.emit(f"bitcast {self.typed(lane)} to {self._vector_of('half')}")
            return self._emit(single, f"fpext {self._vector_of('half')} {half} to {self.type(single)}")
        bits = lane.convert(np.int32)
        magnitude = (bits & 0x7FFF) << 13
        # The product mends the exponent's bias, for subnormals too.
        finite = (magnitude.bitcast(single) * 2.0**112).bitcast(np.int32)
        magnitude = (magnitude < 0x7C00 << 13).select(finite, magnitude | 0x7F800000)
        return (magnitude | ((bits & 0x8000) << 16)).bitcast(single)

    def _to_half(self, lane: Lane) -> Lane:
        storage = np.dtype(np.uint16)
        if self.target.converts_half:
            half = self.code.emit(f"fptrunc {self.typed(lane)} to {self._vector_of('half')}")
            return self._emit(storage, f"bitcast {self._vector_of('half')} {half} to {self.type(storage)}")
        size = abs(lane)
        bits = size.bitcast(np.int32)
        normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
        # Beside 0.5 a float32 has float16's subnormal spacing, so the sum does the rounding.
        subnormal = (size + 0.5).bitcast(np.int32) - 0x3F000000
        rounded = (size < 2.0**-14).select(subnormal, normal)
        rounded = size.differs(size).select(0x7E00, (size >= 65536).select(0x7C00, rounded))
        return (rounded | ((lane.bitcast(np.int32) >> 16) & 0x8000)).convert(storage)
