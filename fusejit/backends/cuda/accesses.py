"""Intrinsics that touch memory. Global accesses are predicated PTX, so none of them needs a branch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from fusejit.backends.cuda.intrinsics import I16, I32, I64, IntrinsicCall, define, scalar_of, width_of
from fusejit.backends.cuda.numba_cuda import types

CONSTRAINTS = {16: "h", 32: "r", 64: "l"}


class WideAccess:
    """`count` adjacent elements, as the registers of one access."""

    def __init__(self, call: IntrinsicCall, count: int) -> None:
        self.call, self.count = call, count
        self.element = call.type(call.operands[0].dtype)
        self.bits = call.operands[0].dtype.bitwidth
        total = self.bits * count
        self.word = I64 if self.bits == 64 else I32 if total >= 32 else I16
        self.words = max(total // self.word.width, 1)
        self.suffix = (f".v{self.words}" if self.words > 1 else "") + (
            ".u8" if total == 8 else f".b{self.word.width}"
        )
        self.constraint = CONSTRAINTS[self.word.width]
        self.per_word = count // self.words

    def address(self, pointer: Any, index: Any) -> Any:
        builder = self.call.builder
        return builder.ptrtoint(builder.gep(pointer, [builder.sext(index, I64)], inbounds=True), I64)

    def registers(self, first: int) -> str:
        names = ", ".join(f"${first + k}" for k in range(self.words))
        return f"{{{names}}}" if self.words > 1 else names

    def unpack(self, words: Sequence[Any]) -> list[Any]:
        builder, narrow = self.call.builder, ir.IntType(self.bits)
        shifted = [
            builder.lshr(word, self.word(k * self.bits)) for word in words for k in range(self.per_word)
        ]
        return [builder.bitcast(builder.trunc(part, narrow), self.element) for part in shifted]

    def pack(self, lanes: Sequence[Any]) -> list[Any]:
        builder, words = self.call.builder, [self.word(0)] * self.words
        for k, lane in enumerate(lanes):
            part = builder.zext(builder.bitcast(lane, ir.IntType(self.bits)), self.word)
            shifted = builder.shl(part, self.word(k % self.per_word * self.bits))
            words[k // self.per_word] = builder.or_(words[k // self.per_word], shifted)
        return words


def predicated(flag: int, instruction: str) -> str:
    return f"{{ .reg .pred p; setp.ne.u32 p, ${flag}, 0; @p {instruction}; }}"


def loader(opcode: str, effect: bool) -> Callable[..., list[Any]]:
    def load(
        call: IntrinsicCall, pointer: Sequence[Any], at: Sequence[Any], wanted: Sequence[Any], count: int
    ) -> list[Any]:
        run, builder, lanes = WideAccess(call, count), call.builder, []
        clear = "".join(f"mov.b{run.word.width} ${k}, 0; " for k in range(run.words))
        text = clear + predicated(run.words + 1, f"{opcode}{run.suffix} {run.registers(0)}, [${run.words}]")
        constraints = ",".join([f"=&{run.constraint}"] * run.words + ["l", "r"])
        result = ir.LiteralStructType([run.word] * run.words) if run.words > 1 else run.word
        for k in range(max(len(at), len(wanted))):
            flag = builder.zext(wanted[k % len(wanted)], I32)
            got = call.asm(
                result, text, constraints, run.address(pointer[0], at[k % len(at)]), flag, effect=effect
            )
            lanes += run.unpack(
                [builder.extract_value(got, w) for w in range(run.words)] if run.words > 1 else [got]
            )
        return lanes

    return load


def storer(opcode: Callable[[WideAccess], str]) -> Callable[..., list[Any]]:
    def store(
        call: IntrinsicCall,
        pointer: Sequence[Any],
        at: Sequence[Any],
        lanes: Sequence[Any],
        wanted: Sequence[Any],
        count: int,
    ) -> list[Any]:
        run = WideAccess(call, count)
        text = predicated(1, f"{opcode(run)} [$0], {run.registers(2)}")
        constraints = ",".join(["l", "r", *[run.constraint] * run.words])
        for k in range(max(len(at), len(wanted), len(lanes) // count)):
            words = run.pack([lanes[(k * count + e) % len(lanes)] for e in range(count)])
            address, flag = (
                run.address(pointer[0], at[k % len(at)]),
                call.builder.zext(wanted[k % len(wanted)], I32),
            )
            call.asm(ir.VoidType(), text, constraints, address, flag, *words, effect=True)
        return []

    return store


def prefetch(
    call: IntrinsicCall, pointer: Sequence[Any], at: Sequence[Any], wanted: Sequence[Any]
) -> list[Any]:
    run, text = WideAccess(call, 1), predicated(1, "prefetch.global.L2 [$0]")
    for k, index in enumerate(at):
        flag = call.builder.zext(wanted[k % len(wanted)], I32)
        call.asm(ir.VoidType(), text, "l,r", run.address(pointer[0], index), flag, effect=True)
    return []


def atomic_add(run: WideAccess) -> str:
    return f"red.global.add.{'u' if isinstance(run.element, ir.IntType) else 'f'}{run.bits}"


def shared_slots(call: IntrinsicCall, array: Sequence[Any], at: Sequence[Any]) -> list[Any]:
    data = call.context.make_array(call.operands[0])(call.context, call.builder, array[0]).data
    return [call.builder.gep(data, [index], inbounds=True) for index in at]


def store_shared(
    call: IntrinsicCall, array: Sequence[Any], at: Sequence[Any], lanes: Sequence[Any]
) -> list[Any]:
    for k, slot in enumerate(shared_slots(call, array, at)):
        call.builder.store(lanes[k % len(lanes)], slot)
    return []


def loaded(pointer: Any, at: Any, wanted: Any, count: int) -> tuple[Any, int]:
    return pointer.dtype, max(width_of(at), width_of(wanted)) * count


def stored(pointer: Any, at: Any, lanes: Any, *_: Any) -> tuple[Any, int]:
    if scalar_of(lanes) != pointer.dtype:
        raise TypeError(f"storing {lanes} through {pointer}")
    return types.none, 0


# `load` goes through the read-only cache; `load_written` is for a buffer that the kernel also writes.
define("load", "pointer at wanted COUNT", loaded, loader("ld.global.nc", False))
define("load_written", "pointer at wanted COUNT", loaded, loader("ld.global", True))
for _name, _opcode in {
    "store": lambda run: f"st.global{run.suffix}",
    "scatter_set": lambda run: f"st.volatile.global{run.suffix}",
    "scatter_add": atomic_add,
    "scatter_maximum": lambda run: "red.global.max.s64",
}.items():
    define(_name, "pointer at lanes wanted COUNT", stored, storer(_opcode))
define("prefetch", "pointer at wanted", lambda *_: (types.none, 0), prefetch)
define("store_shared", "array at lanes", stored, store_shared)
define(
    "load_shared",
    "array at",
    lambda array, at: (array.dtype, width_of(at)),
    lambda call, array, at: [call.builder.load(slot) for slot in shared_slots(call, array, at)],
)
