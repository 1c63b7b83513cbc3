"""AVX-512 instructions that shorten the vector math, applied to lanes of any width."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusejit.backends.cpu.text import FunctionText
from fusejit.ir import DType
from fusejit.lanes.language import Emitter, Lane

_CURRENT_ROUNDING = "i32 4"
# Helper -> its instruction and immediate operands. 15 asks for [0.75, 1.5), and for NaN below zero.
_INSTRUCTIONS = {
    "scale": ("scalef", []),
    "binary_exponent": ("getexp", []),
    "mantissa_near_one": ("getmant", ["i32 15"]),
}


class Registers:
    """Cuts lanes into 512-bit registers and joins the results.

    Narrow lanes are padded rather than given the portable code, so that an element's result does not
    depend on the width of the loop that it falls in.
    """

    def __init__(self, emitter: Emitter, code: FunctionText, width: int, dtype: DType) -> None:
        self.emitter, self.code, self.width, self.dtype = emitter, code, width, dtype
        self.count = 64 // dtype.itemsize
        self.element, self.kind = ("float", "ps") if self.count == 16 else ("double", "pd")
        self.type = f"<{self.count} x {self.element}>"

    def helper(self, name: str, *operands: Lane) -> Lane:
        instruction, immediates = _INSTRUCTIONS[name]
        unmasked = [f"{self.type} zeroinitializer", f"i{self.count} -1", _CURRENT_ROUNDING]
        callee = f"mask.{instruction}.{self.kind}"
        return self._map(lambda *pieces: self._call(callee, *pieces, *immediates, *unmasked), operands)

    def lookup(self, table: Sequence[str], index: Lane) -> Lane:
        """`table` fills one register or two."""
        halves = [table[start : start + self.count] for start in range(0, len(table), self.count)]
        first, *second = (f"{self.type} <{', '.join(f'{self.element} {v}' for v in h)}>" for h in halves)
        callee = f"vpermi2var.{self.kind}" if second else f"permvar.{self.kind[1]}f"
        return self._map(lambda piece: self._call(callee, first, piece, *second), [index])

    def _call(self, name: str, *arguments: str) -> str:
        callee = f"{self.type} @llvm.x86.avx512.{name}.512"
        types = [text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in arguments]
        self.code.declare(f"declare {callee}({', '.join(types)})")
        return self.code.emit(f"call {callee}({', '.join(arguments)})")

    def _map(self, function: Callable[..., str], operands: Sequence[Lane]) -> Lane:
        width = self.width
        starts = range(0, width, self.count)
        pieces = [function(*(self._piece(operand, start) for operand in operands)) for start in starts]
        if width == 1:
            joined = self.code.emit(f"extractelement {self.type} {pieces[0]}, i32 0")
        elif width < self.count:
            joined = self._shuffle(self.type, pieces[0], "poison", range(width))
        else:
            size = self.count
            while len(pieces) > 1:
                pairs = zip(pieces[::2], pieces[1::2], strict=True)
                pieces = [
                    self._shuffle(f"<{size} x {self.element}>", *pair, range(2 * size)) for pair in pairs
                ]
                size *= 2
            joined = pieces[0]
        return Lane(self.emitter, self.dtype, joined)

    def _piece(self, lane: Lane, start: int) -> str:
        width = self.width
        element = self.element if lane.dtype.kind == "f" else f"i{8 * lane.dtype.itemsize}"
        register = f"<{self.count} x {element}>"
        if width == 1:
            text = self.code.emit(f"insertelement {register} zeroinitializer, {element} {lane.text}, i32 0")
        elif width == self.count:
            text = lane.text
        else:
            places = [min(start + i, width) for i in range(self.count)]
            text = self._shuffle(f"<{width} x {element}>", lane.text, "zeroinitializer", places)
        return f"{register} {text}"

    def _shuffle(self, type: str, first: str, second: str, places: Sequence[int]) -> str:
        mask = f"<{len(places)} x i32> <{', '.join(f'i32 {place}' for place in places)}>"
        return self.code.emit(f"shufflevector {type} {first}, {type} {second}, {mask}")
