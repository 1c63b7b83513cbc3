"""The second rewriting: each loop and branch runs under a driver, in the function's own frame.

    for x in items:             for step in runtime.loop(items, site, lambda: (x, total)):
        total += x                  with step:
                                        x = step.item
                                        total += x

The driver may run the body once for all steps, or both sides of an `if`. The lambda gives it the cells.
"""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import weakref
from collections.abc import Sequence
from types import CodeType

from fusejit.capture.loops.expressions import Expressions
from fusejit.capture.loops.jumps import (
    JUMPS,
    PREFIX,
    RUNTIME,
    SCOPES,
    AnyLoop,
    Flattening,
    at,
    is_watched,
    leaving_jumps,
    load,
    own_nodes,
    runtime,
    statement_lists,
)
from fusejit.capture.loops.liveness import Liveness, Names, mentioned, stored
from fusejit.capture.loops.private_lists import PrivateLists
from fusejit.capture.loops.sources import compiled, definition_of, nested_codes

CALL = f"{PREFIX}call"
# With these a function could see that it has been changed.
INTROSPECTION = frozenset({"locals", "vars", "eval", "exec", "dir", "_getframe", "currentframe", "f_locals"})
ORIGINALS: weakref.WeakKeyDictionary[CodeType, CodeType] = weakref.WeakKeyDictionary()


@functools.lru_cache(maxsize=4096)
def has_loops(code: CodeType) -> bool:
    steps = (step for each in nested_codes(code) for step in dis.get_instructions(each))
    return any(step.opcode in dis.hasjrel and step.argval <= step.offset for step in steps)


@functools.lru_cache(maxsize=1024)
def rewritten(code: CodeType, file: str, module: object) -> CodeType | None:
    """With calls of `module`. None if its source is missing. Equal code may come from another `file`."""
    definition = definition_of(code)
    if definition is None:
        return None
    originals = {(each.co_name, each.co_firstlineno): each for each in nested_codes(code)}
    rewrite_function(definition, code, originals)

    def linked(new: CodeType) -> CodeType:
        constants = [
            linked(x) if isinstance(x, CodeType) else module if x == RUNTIME else x for x in new.co_consts
        ]
        old = originals.get((new.co_name, new.co_firstlineno))
        new = new.replace(co_consts=tuple(constants), co_qualname=(old or new).co_qualname)
        if old is not None and old.co_freevars == new.co_freevars and new.co_name != "<lambda>":
            ORIGINALS[new] = old
        return new

    result = linked(compiled(definition, code))
    return result if result.co_freevars == code.co_freevars else None


def rewrite_function(
    definition: ast.FunctionDef, code: CodeType, codes: dict[tuple[str, int], CodeType]
) -> None:
    nodes = list(own_nodes(definition.body))
    for inner in nodes:
        if isinstance(inner, ast.FunctionDef):
            first = min([inner.lineno, *[each.lineno for each in inner.decorator_list]])
            if (inner.name, first) in codes:
                rewrite_function(inner, codes[inner.name, first], codes)
    is_generator = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes)
    if not is_generator and INTROSPECTION.isdisjoint(code.co_names):
        Statements(definition, code)


class Statements:
    def __init__(self, definition: ast.FunctionDef, code: CodeType) -> None:
        self.loops = Flattening(definition).loops
        self.liveness = Liveness(definition, code.co_freevars)
        flags = {name for name in stored(definition.body) if name.startswith(PREFIX)}
        parameters = frozenset(x.arg for x in ast.walk(definition.args) if isinstance(x, ast.arg))
        declared = {name for x in own_nodes(definition.body) if isinstance(x, ast.Global) for name in x.names}
        own = {*code.co_varnames, *code.co_cellvars} & (
            stored(definition.body) | parameters | _defined(definition)
        )
        self.variables = frozenset({*own, *code.co_freevars, *flags} - declared - {"__class__"})
        unsure = (self.liveness.at_entry & own) - parameters
        self.expressions, self.numbers = (
            Expressions(PrivateLists(definition, code, self.liveness), unsure),
            itertools.count(),
        )
        body = definition.body
        self.has_call = not is_watched(body, (ast.Return,)) and any(
            isinstance(x, ast.If) for x in own_nodes(body)
        )
        self.has_call &= all(
            x in self.loops or not _returns(x) for x in own_nodes(body) if isinstance(x, AnyLoop)
        )
        outer = self.variables & (parameters | self.liveness.always)
        start = ast.get_docstring(definition) is not None
        new = self.block(
            [*body[start:], at(ast.Return(None), body[-1])] if self.has_call else body[start:], None
        )
        if self.has_call:
            driver = runtime("call", _probe(outer), _names(self.liveness.always))
            result = ast.Return(ast.Attribute(load(CALL), "result", ast.Load()))
            new = [self.driven(CALL, driver, new, definition), at(result, definition)]
        definition.body = [*body[:start], *new]

    def driven(self, name: str, driver: ast.expr, body: list[ast.stmt], like: ast.AST) -> ast.stmt:
        guarded = ast.With([ast.withitem(load(name))], body)
        return at(ast.For(ast.Name(name, ast.Store()), driver, [guarded], []), like)

    def block(self, statements: Sequence[ast.stmt], step: str | None) -> list[ast.stmt]:
        return [new for statement in statements for new in self.statement(statement, step)]

    def is_rewritten(self, jump: ast.stmt, step: str | None) -> bool:
        return self.has_call if isinstance(jump, ast.Return) else step is not None

    def statement(self, node: ast.stmt, step: str | None) -> list[ast.stmt]:
        if isinstance(node, SCOPES):
            return [node]
        if isinstance(node, AnyLoop) and node in self.loops:
            return [self.loop(node)]
        if isinstance(node, ast.If) and all(self.is_rewritten(jump, step) for jump in leaving_jumps([node])):
            return [self.branch(node, step)]
        if isinstance(node, ast.Assert):
            test = self.expressions.test(node.test)
            node.test = at(runtime("asserted", test), node)
            return [node]
        if isinstance(node, JUMPS) and self.is_rewritten(node, step):
            return [self.jump(node, step)]
        blocks = list(statement_lists(node))
        bodies = [
            self.block(x, None if isinstance(node, AnyLoop) and x is node.body else step) for x in blocks
        ]
        for block in blocks:
            block.clear()
        node = self.expressions.visit(node)
        for block, body in zip(statement_lists(node), bodies, strict=True):
            block += body
        return [at(ast.Expr(runtime("before_raise")), node), node] if isinstance(node, ast.Raise) else [node]

    def jump(self, node: ast.stmt, step: str | None) -> ast.stmt:
        if isinstance(node, ast.Return):
            owner, method, values = (
                CALL,
                "returning",
                [self.expressions.visit(node).value] if node.value else [],
            )
        else:
            owner, method, values = str(step), "breaking" if isinstance(node, ast.Break) else "continuing", []
        return at(ast.Raise(ast.Call(ast.Attribute(load(owner), method, ast.Load()), values, [])), node)

    def branch(self, node: ast.If, step: str | None) -> ast.stmt:
        name, names = (
            f"{PREFIX}side{next(self.numbers)}",
            mentioned([*node.body, *node.orelse]) & self.variables,
        )
        live, read = (_names(each[node] & names) for each in (self.liveness.after, self.liveness.entering))
        driver = runtime("branch", self.expressions.test(node.test), _probe(names), live, read)
        test = ast.Attribute(load(name), "truth", ast.Load())
        choice = ast.If(test, self.block(node.body, step), self.block(node.orelse, step))
        return self.driven(name, driver, [choice], node)

    def loop(self, node: AnyLoop) -> ast.stmt:
        name, test = f"{PREFIX}step{next(self.numbers)}", self.loops[node]
        inside = [node.target if isinstance(node, ast.For) else node.test, *node.body]
        names = mentioned(inside) & self.variables
        live = self.liveness.after[node] & names
        assigned = live & stored(inside)
        groups = [tuple(sorted(each)) for each in (live, assigned, assigned - self.liveness.beyond[node])]
        site = ast.Constant((node.lineno, *groups, test))  # type: ignore[arg-type]
        body = self.block(node.body, name)
        if isinstance(node, ast.While):
            return self.driven(name, runtime("loop", ast.Constant(None), site, _probe(names)), body, node)
        first = at(
            ast.Assign([self.expressions.visit(node.target)], ast.Attribute(load(name), "item", ast.Load())),
            node,
        )
        return self.driven(
            name,
            runtime("loop", self.expressions.iterable(node.iter), site, _probe(names)),
            [first, *body],
            node,
        )


def _defined(definition: ast.FunctionDef) -> Names:
    """The names that statements other than assignments bind."""
    nodes = [x for x in own_nodes(definition.body) if isinstance(x, ast.alias) or hasattr(x, "name")]
    names = [
        (x.asname or x.name.partition(".")[0]) if isinstance(x, ast.alias) else vars(x)["name"] for x in nodes
    ]
    return frozenset(names)


def _returns(node: ast.AST) -> bool:
    return any(isinstance(jump, ast.Return) for jump in leaving_jumps([node]))


def _probe(names: Names) -> ast.expr:
    nothing = ast.arguments([], [], None, [], [], None, [])
    return ast.Lambda(nothing, ast.Tuple([load(name) for name in sorted(names)], ast.Load()))


def _names(names: Names) -> ast.expr:
    return ast.Constant(tuple(sorted(names)))  # type: ignore[arg-type]
