"""Turns PTX text into one flat list of instructions, with names resolved and calls inlined."""

import math
import re
from dataclasses import dataclass

import numpy as np

from .memory import variable_address
from .syntax import (
    TYPES,
    UNSIGNED,
    Address,
    DType,
    Label,
    Negated,
    Operand,
    PtxInstruction,
    PtxKernel,
    PtxParameter,
    PtxVariable,
    Register,
)
from .threads import SPECIAL_REGISTERS

_IGNORED = re.compile(r"//[^\n]*|/\*.*?\*/|\.(?:loc|file)\s[^\n]*|\.section\s[^{]*\{[^}]*\}", re.S)
_FUNCTION = re.compile(
    r"\.(?P<kind>entry|func)\s+(?:\((?P<results>[^)]*)\)\s*)?(?P<name>[\w$]+)\s*"
    r"(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^;{]*)\{"
)
_MODULE_VARIABLE = re.compile(r"\.(?:global|const|shared)\s[^;()]*?([\w$]+)\s*(?:\[\d*\]\s*)*(?:=[^;]*)?;")
_DECLARATION = re.compile(r"((?:\.\w+\s+(?:\d+\s+)?)+)([\w$%]+)\s*((?:\[\d*\]\s*)*)(?:=(.*))?", re.S)
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@\s*(!?[\w$%]+)\s*)?([\w.:]+)\s*(.*)")
_OPERAND = re.compile(r"\s*(\{[^}]*\}|[^,]+)")
_CALL = re.compile(r"(?:\(([^)]*)\)\s*,\s*)?([\w$%]+)\s*(?:,\s*\(([^)]*)\))?")

# These wait for other threads. The scheduler handles that only at the start of a basic block.
COLLECTIVES = frozenset({"bar", "barrier", "shfl", "vote", "redux"})


def parse(ptx: str) -> PtxKernel:
    return _Parser(_IGNORED.sub("", ptx)).parse_entry()


@dataclass
class _Function:
    header: re.Match[str]
    body: str


class _Declarations:
    """The names of one pair of braces. Inline assembly reuses names, so scopes matter."""

    def __init__(self, parent: "_Declarations | None") -> None:
        self.parent = parent
        self.names: dict[str, Operand] = {}
        self.families: dict[str, DType] = {}  # `.reg .b32 %r<9>` declares the family "%r"

    def find(self, name: str) -> Operand:
        if name not in self.names:
            storage = self.families.get(name.rstrip("0123456789"))
            if storage is None:
                return self.parent.find(name) if self.parent else None
            self.names[name] = Register(name, storage)
        return self.names[name]


class _Parser:
    def __init__(self, source: str) -> None:
        target = re.search(r"\.target\s+sm_(\d+)", source)
        if target is None:
            raise ValueError("not PTX: there is no .target directive")
        self.kernel = PtxKernel(int(target[1]))
        self.module = _Declarations(None)
        self.module.names.update(SPECIAL_REGISTERS, WARP_SZ=32)
        self.functions: dict[str, _Function] = {}
        self.call_stack: list[str] = []
        self.variables: dict[str, PtxVariable] = {}
        # Labels may be used before they are defined, so branches get their targets last.
        self.branches: list[tuple[PtxInstruction, _Declarations, str]] = []
        self.branch_tables: dict[Operand, list[str]] = {}

        outside, position = [], 0
        while header := _FUNCTION.search(source, position):
            outside.append(source[position : header.start()])
            position = _closing_brace(source, header.end())
            self.functions[header["name"]] = _Function(header, source[header.end() : position])
        outside.append(source[position:])
        self.module_variables = {
            found[1]: found[0][:-1] for found in _MODULE_VARIABLE.finditer(";".join(outside))
        }

    def parse_entry(self) -> PtxKernel:
        entries = [function for function in self.functions.values() if function.header["kind"] == "entry"]
        if len(entries) != 1:
            raise ValueError(f"expected PTX with one .entry, found {len(entries)}")
        header, kernel = entries[0].header, self.kernel
        kernel.parameters = [_parameter(text) for text in _split(header["parameters"])]
        for directive, numbers in re.findall(r"\.(maxntid|reqntid)\s+([\d,\s]+)", header["directives"]):
            extents = (*map(int, _split(numbers)), 1, 1)[:3]
            if directive == "maxntid":
                kernel.max_threads = math.prod(extents)
            else:
                kernel.required_block = extents
        self._inline(entries[0], list(kernel.parameters))
        for branch, scope, name in self.branches:
            branch.operands = [self._operand(name, scope)]
        kernel.variables = list(self.variables.values())
        return kernel

    def _inline(self, function: _Function, arguments: list[Operand]) -> None:
        header = function.header
        if header["name"] in self.call_stack:
            raise NotImplementedError(f"recursive call to {header['name']}")
        self.call_stack.append(header["name"])
        scope, end = _Declarations(self.module), Label()
        formals = _split(header["results"]) + _split(header["parameters"])
        scope.names.update(zip((_parameter(text).name for text in formals), arguments, strict=True))

        label = None
        for brace, name, statement in _STATEMENT.findall(function.body):
            if brace:
                scope = _Declarations(scope) if brace == "{" else scope.parent or scope
            elif name:
                label = scope.names[name] = Label(len(self.kernel.instructions))
            elif statement.startswith(".branchtargets"):
                self.branch_tables[label] = _split(statement.removeprefix(".branchtargets"))
            elif statement.startswith("."):
                self._declare(statement.strip(), scope)
            elif statement:
                self._instruction(" ".join(statement.split()), scope, end)
        end.position = len(self.kernel.instructions)
        self.call_stack.pop()

    def _declare(self, text: str, scope: _Declarations) -> None:
        if found := re.fullmatch(r"\.reg\s*\.(\w+)\s+([^.]*)", text):
            dtype = _type(found[1])
            storage = dtype if dtype.kind == "b" else UNSIGNED[dtype.itemsize]
            for name in _split(found[2]):
                if "<" in name:
                    scope.families[name.partition("<")[0]] = storage
                else:
                    scope.names[name] = Register(name, storage)
        elif text.startswith(".param"):
            parameter = _parameter(text)
            scope.names[parameter.name] = parameter
        elif text.startswith((".local", ".shared")):
            variable = self._variable(text)
            scope.names[variable.name] = variable
        elif not text.startswith(".pragma"):
            raise NotImplementedError(f"PTX directive `{text}`")

    def _variable(self, text: str) -> PtxVariable:
        """Give the variable its address, once however often its function is inlined."""
        variable = _declaration(text)
        if variable.name not in self.variables:
            variable.address = variable_address(variable, len(self.variables))
            self.variables[variable.name] = variable
        return self.variables[variable.name]

    def _instruction(self, text: str, scope: _Declarations, function_end: Label) -> None:
        found = _INSTRUCTION.fullmatch(text)
        if found is None:
            raise NotImplementedError(f"PTX statement `{text}`")
        opcode, *modifiers = found[2].split(".")
        guard = self._operand(found[1], scope) if found[1] else None
        assert guard is None or isinstance(guard, Register | Negated)
        code, skip = self.kernel.instructions, Label()
        if guard and (opcode in COLLECTIVES or opcode in ("call", "brx")):
            opposite = guard.predicate if isinstance(guard, Negated) else Negated(guard)
            code.append(PtxInstruction("bra", [], [skip], opposite, text))
            guard = None

        if opcode == "call":
            self._call(found[3], scope)
        elif opcode == "bra":
            self._branch(found[3], guard, scope, text)
        elif opcode == "brx":
            index, table = (self._operand(part, scope) for part in _split(found[3]))
            chosen = Register("chosen", TYPES["pred"])
            for case, target in enumerate(self.branch_tables[table]):
                code.append(PtxInstruction("setp", ["eq", "u32"], [chosen, index, case], None, text))
                self._branch(target, chosen, scope, text)
            code.append(PtxInstruction("trap", [], [], None, text))
        elif opcode in ("ret", "exit"):
            code.append(
                PtxInstruction("bra", [], [function_end if opcode == "ret" else Label()], guard, text)
            )
        else:
            operands = [self._operand(part.strip(), scope) for part in _OPERAND.findall(found[3])]
            code.append(PtxInstruction(opcode, modifiers, operands, guard, text))
        skip.position = len(code)

    def _branch(self, target: str, guard: Register | Negated | None, scope: _Declarations, text: str) -> None:
        branch = PtxInstruction("bra", [], [], guard, text)
        self.kernel.instructions.append(branch)
        self.branches.append((branch, scope, target))

    def _call(self, text: str, scope: _Declarations) -> None:
        found = _CALL.fullmatch(text)
        if found is None or found[2] not in self.functions:
            raise NotImplementedError(f"call to a function that the PTX does not define: `{text}`")
        names = _split(found[1]) + _split(found[3])
        self._inline(self.functions[found[2]], [self._operand(name, scope) for name in names])

    def _operand(self, text: str, scope: _Declarations) -> Operand:
        if text[0] in "-0123456789":
            return _literal(text)
        if text[0] == "[":
            base, _, offset = text[1:-1].replace(" ", "").partition("+")
            return Address(self._operand(base, scope), int(offset or "0", 0))
        if text[0] == "{" or "|" in text:
            return tuple(self._operand(part, scope) for part in _split(text.strip("{}").replace("|", ",")))
        if text[0] == "!":
            predicate = self._operand(text[1:], scope)
            assert isinstance(predicate, Register)
            return Negated(predicate)
        if text == "_":
            return None
        if (known := scope.find(text)) is not None:
            return known
        if text in self.module_variables:
            self.module.names[text] = self._variable(self.module_variables[text])
            return self.module.names[text]
        raise NotImplementedError(f"PTX operand `{text}` is neither declared nor a known special register")


def _split(text: str | None) -> list[str]:
    return [part.strip() for part in (text or "").split(",") if part.strip()]


def _closing_brace(source: str, start: int) -> int:
    depth = 1
    for brace in re.compile(r"[{}]").finditer(source, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise ValueError("not PTX: a function's braces do not close")


def _type(name: str) -> DType:
    if name not in TYPES:
        raise NotImplementedError(f"PTX type .{name}")
    return TYPES[name]


def _literal(text: str) -> int | np.float32 | np.float64:
    prefix = text[:2].lower()
    if prefix == "0f":
        return np.uint32(int(text[2:], 16)).view(np.float32)
    if prefix == "0d":
        return np.uint64(int(text[2:], 16)).view(np.float64)
    return np.float64(text) if "." in text else int(text.rstrip("U"), 0)


def _declaration(text: str) -> PtxVariable:
    """Read a declaration such as `.global .align 8 .b8 table[4] = {1, 2}`."""
    found = _DECLARATION.fullmatch(text)
    words = found[1].replace(".", " ").split() if found else []
    types = [TYPES[word] for word in words if word in TYPES]
    if found is None or not types:
        raise NotImplementedError(f"PTX declaration `{text}`")
    element = types[0].itemsize
    extents = re.findall(r"\[(\d*)\]", found[3])
    size = None if "" in extents else element * math.prod(map(int, extents))
    # After `.ptr`, an alignment describes what the pointer points to.
    aligned = "align" in words and "ptr" not in words
    alignment = int(words[words.index("align") + 1]) if aligned else element
    values = map(_literal, _split(re.sub(r"[{}]", "", found[4] or "")))
    contents = b"".join(
        (value % 256**element).to_bytes(element, "little") if isinstance(value, int) else value.tobytes()
        for value in values
    )
    return PtxVariable(found[2], words[0], size, alignment, contents)


def _parameter(text: str) -> PtxParameter:
    declared = _declaration(text)
    return PtxParameter(declared.name, declared.size or 0, declared.alignment)
