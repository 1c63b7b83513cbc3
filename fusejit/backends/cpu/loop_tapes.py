"""The tapes of a nest, as LLVM text: stacks of 8-byte words that grow on demand."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from fusejit.backends.cpu.control import branch, greatest
from fusejit.backends.cpu.loop_values import Values
from fusejit.lanes.language import BOOL, Lane
from fusejit.lowering.arithmetic import from_memory, memory_dtype, to_memory
from fusejit.nests.statements import For, Pop, Push, Tape, walk
from fusejit.ops.sources import INDEX

GROW = """
declare ptr @realloc(ptr, i64)
; Gives the tape's new top, or null. A tape is its base and its size in bytes.
define internal ptr @grow(ptr %tape, ptr %top, i64 %bytes) noinline cold nounwind {
  %base = load ptr, ptr %tape
  %size.at = getelementptr i64, ptr %tape, i64 1
  %start = ptrtoint ptr %base to i64
  %end = ptrtoint ptr %top to i64
  %used = sub i64 %end, %start
  %needed = add i64 %used, %bytes
  %spare = lshr i64 %used, 1
  %roomy = add i64 %needed, %spare
  %size = add i64 %roomy, 65536
  %moved = call ptr @realloc(ptr %base, i64 %size)
  %failed = icmp eq ptr %moved, null
  br i1 %failed, label %fail, label %done
fail:
  ret ptr null
done:
  store ptr %moved, ptr %tape
  store i64 %size, ptr %size.at
  %new = getelementptr i8, ptr %moved, i64 %used
  ret ptr %new
}
"""


class Tapes:
    """`records` says where each one's base and size are kept. `tag` gives its type for alias analysis."""

    def __init__(
        self,
        values: Values,
        records: Mapping[Tape, str],
        tag: Callable[[Tape], str],
        fail_if: Callable[[Lane], None],
    ) -> None:
        self.values, self.lanes, self.code = values, values.lanes, values.code
        self.records, self.tag, self.fail_if = records, tag, fail_if
        self.tops = {tape: self.code.alloca("ptr", 8) for tape in records}
        self.ends = {tape: self.code.alloca("ptr", 8) for tape in records}
        self.reserved: set[Push] = set()
        for tape, record in records.items():
            self.reset(tape, self.pointer(record))

    def pointer(self, slot: str) -> str:
        return self.code.emit(f"load ptr, ptr {slot}")

    def reset(self, tape: Tape, top: str) -> None:
        record = self.records[tape]
        size = self.code.emit(f"load i64, ptr {self.lanes.advance(record, INDEX, 1)}")
        end = self.code.emit(f"getelementptr i8, ptr {self.pointer(record)}, i64 {size}")
        self.code.line(f"store ptr {top}, ptr {self.tops[tape]}")
        self.code.line(f"store ptr {end}, ptr {self.ends[tape]}")

    def move_top(self, tape: Tape, words: Lane) -> str:
        moved = self.code.emit(
            f"getelementptr inbounds i64, ptr {self.pointer(self.tops[tape])}, i64 {words.text}"
        )
        self.code.line(f"store ptr {moved}, ptr {self.tops[tape]}")
        return moved

    def reserve(self, tape: Tape, words: Lane) -> None:
        code, lanes, top = self.code, self.lanes, self.pointer(self.tops[tape])
        wanted = lanes.advance(top, INDEX, words)
        with branch(lanes, lanes.emit(BOOL, f"icmp ugt ptr {wanted}, {self.pointer(self.ends[tape])}")):
            code.declare(GROW)
            moved = code.emit(f"call ptr @grow(ptr {self.records[tape]}, ptr {top}, i64 {(words * 8).text})")
            self.fail_if(lanes.emit(BOOL, f"icmp eq ptr {moved}, null"))
            self.reset(tape, moved)

    def reserve_for(self, loop: For, count: Lane) -> None:
        """Room for all the steps of an innermost loop, which then checks nothing."""
        pushes = [each for each in walk(loop.body) if isinstance(each, Push)]
        for tape in dict.fromkeys(push.tape for push in pushes):
            words = sum(len(push.values) for push in pushes if push.tape is tape)
            self.reserve(tape, greatest(count, count.like(0)) * words)
        self.reserved.update(pushes)

    def push(self, push: Push) -> None:
        lanes, tape = self.lanes, push.tape
        raws = [to_memory(self.values.of(x), x.dtype) for x in push.values]
        words = lanes.literal(len(raws), INDEX)
        if push not in self.reserved:
            self.reserve(tape, words)
        top = self.pointer(self.tops[tape])
        for k, raw in enumerate(raws):
            self.code.line(f"store {lanes.typed(raw)}, ptr {lanes.advance(top, INDEX, k)}, {self.tag(tape)}")
        self.move_top(tape, words)

    def pop(self, pop: Pop) -> None:
        lanes = self.lanes
        top = self.move_top(pop.tape, lanes.literal(-len(pop.values), INDEX))
        for k, x in enumerate(pop.values):
            dtype, at = memory_dtype(x.dtype), lanes.advance(top, INDEX, k)
            raw = lanes.emit(dtype, f"load {lanes.type(dtype)}, ptr {at}, {self.tag(pop.tape)}")
            self.values.known[x] = from_memory(raw, x.dtype)
