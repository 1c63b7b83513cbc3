"""The syntax tree of a function, and code compiled from a changed one.

The source may have been edited since its import, so it counts only if it compiles to the same instructions.
"""

from __future__ import annotations
import __future__

import ast
import dis
import inspect
import itertools
import linecache
import tokenize
import warnings
from collections.abc import Iterator
from types import CodeType

# These depend on what else the module holds, or on how long other instructions are.
INCIDENTAL = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "COPY_FREE_VARS")


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


def _instructions(code: CodeType) -> list[object]:
    steps = [step for step in dis.get_instructions(code) if step.opname not in INCIDENTAL]

    def argument(step: dis.Instruction) -> object:
        if step.opcode in dis.hasjrel:
            return sum(other.offset < step.argval for other in steps)
        if step.opname == "KW_NAMES":
            return code.co_consts[step.arg or 0]
        if isinstance(step.argval, frozenset):
            return step.argval
        return _instructions(step.argval) if isinstance(step.argval, CodeType) else repr(step.argval)

    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames
    return [signature, *[(step.opname.replace("METHOD", "ATTR"), argument(step)) for step in steps]]


def compiled(definition: ast.FunctionDef, like: CodeType) -> CodeType:
    """In surroundings that give it the free variables and the private names of `like`."""
    scopes = like.co_qualname.split(".")
    classes = [name for name, inner in itertools.pairwise(scopes) if "<locals>" not in (name, inner)]
    free = ", ".join(name for name in like.co_freevars if name != "__class__")
    text = f"def _({free}):\n class {classes[-1]}: pass" if classes else f"def _({free}): pass"
    module = ast.parse(text)
    innermost = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef | ast.ClassDef)][-1]
    # Its own name is a global, unless it is free.
    is_global = not classes and definition.name not in like.co_freevars
    innermost.body = [*[ast.Global([definition.name])] * is_global, definition]
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)
        whole = compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, dont_inherit=True)
    found = [code for code in nested_codes(whole) if code.co_name == definition.name]
    return found[definition.name == "_"].replace(co_firstlineno=like.co_firstlineno)


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    first = code.co_firstlineno
    lines = linecache.getlines(code.co_filename)[first - 1 :]
    try:
        text = "".join(inspect.getblock(lines))
        is_indented = text[:1].isspace()
        module = ast.parse("if 1:\n" * is_indented + text)
        ast.increment_lineno(module, first - 1 - is_indented)
        (definition,) = module.body[0].body if is_indented else module.body  # type: ignore[attr-defined]
        if not isinstance(definition, ast.FunctionDef) or definition.name != code.co_name:
            return None
        return definition if _instructions(compiled(definition, code)) == _instructions(code) else None
    except (SyntaxError, ValueError, IndexError, tokenize.TokenError):
        return None
