"""An LLVM function, written as text: `llvmlite.ir` is too slow."""

from __future__ import annotations

STACK_BYTES = 16 << 10  # for arrays: the caller may be a thread with little more


class FunctionText:
    """The text of one function under construction."""

    def __init__(self) -> None:
        self.block = "entry"
        self._count = 0
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._stack_bytes = self.scratch_bytes = 0
        self.declarations: dict[str, None] = {}

    def name(self) -> str:
        """A fresh value name, for a value that is used before the line that defines it."""
        self._count += 1
        return f"%v{self._count}"

    def emit(self, rhs: str) -> str:
        name = self.name()
        self._lines.append(f"  {name} = {rhs}")
        return name

    def line(self, text: str) -> None:
        self._lines.append(f"  {text}")

    def label(self) -> str:
        """A fresh block name, without the `%`."""
        self._count += 1
        return f"b{self._count}"

    def begin(self, label: str) -> None:
        """Start a block. The one before must have ended in a branch."""
        self._lines.append(f"{label}:")
        self.block = label

    def declare(self, text: str) -> None:
        self.declarations[text] = None

    def alloca(self, type: str, align: int) -> str:
        return self.at_entry(f"alloca {type}, align {align}")

    def at_entry(self, rhs: str) -> str:
        name = self.name()
        self._allocas.append(f"  {name} = {rhs}")
        return name

    def has_room(self, nbytes: int) -> bool:
        """Whether the stack has room for an array, which is then counted as taken."""
        fits = self._stack_bytes + nbytes <= STACK_BYTES
        self._stack_bytes += nbytes * fits
        return fits

    def array(self, nbytes: int) -> str:
        """Memory that starts on a cache line: on the stack while there is room, and then in `%scratch`."""
        nbytes += -nbytes % 64
        if self.has_room(nbytes):
            return self.alloca(f"[{nbytes} x i8]", 64)
        self.scratch_bytes += nbytes
        return self.at_entry(f"getelementptr i8, ptr %scratch, i64 {self.scratch_bytes - nbytes}")

    def function(self, header: str) -> str:
        """The definition alone, under a header such as `define void @kernel(ptr %x)`."""
        return "\n".join([f"{header} nounwind {{", "entry:", *self._allocas, *self._lines, "}", ""])

    def module(self, header: str) -> str:
        return "\n".join([self.function(header), *self.declarations, ""])
