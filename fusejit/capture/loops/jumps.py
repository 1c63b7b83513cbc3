"""The first rewriting: `return` in a loop, `else` after one, and `while`'s test become flags."""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias, TypeVar

N = TypeVar("N", bound=ast.AST)
AnyLoop: TypeAlias = ast.For | ast.While
RUNTIME = "<fusejit's loops>"  # a constant, which is replaced by a module once the code is compiled
PREFIX = "_fusejit_"
RESULT, RETURNED = f"{PREFIX}result", f"{PREFIX}returned"
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
# A rewritten jump is an exception, which these would see.
WATCHERS = (ast.Try, ast.TryStar, ast.With)
JUMPS = (ast.Break, ast.Continue, ast.Return)


def at(node: N, like: ast.AST) -> N:
    """New code belongs to the first line of what it replaces."""
    line = getattr(like, "lineno", 1)
    for part in ast.walk(node):
        if "lineno" in part._attributes and not hasattr(part, "lineno"):
            vars(part).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    return node


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def runtime(name: str, *arguments: ast.expr, keywords: Sequence[ast.keyword] = ()) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Constant(RUNTIME), name, ast.Load()), list(arguments), list(keywords))


def assign(name: str, value: ast.expr | bool, like: ast.AST) -> ast.stmt:
    return at(
        ast.Assign([ast.Name(name, ast.Store())], ast.Constant(value) if isinstance(value, bool) else value),
        like,
    )


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """All but the insides of nested functions and classes."""
    for node in nodes:
        yield node
        if not isinstance(node, SCOPES):
            yield from own_nodes(ast.iter_child_nodes(node))


def leaving_jumps(nodes: Iterable[ast.AST], *, in_loop: bool = False) -> Iterator[ast.stmt]:
    for node in nodes:
        if isinstance(node, JUMPS) and (not in_loop or isinstance(node, ast.Return)):
            yield node
        elif isinstance(node, ast.For | ast.While):
            yield from leaving_jumps(node.body, in_loop=True)
            yield from leaving_jumps(node.orelse, in_loop=in_loop)
        elif not isinstance(node, (*SCOPES, ast.expr)):
            yield from leaving_jumps(ast.iter_child_nodes(node), in_loop=in_loop)


def is_watched(nodes: Sequence[ast.stmt], kinds: tuple[type, ...]) -> bool:
    """Whether a jump of these kinds out of `nodes` passes through `try` or `with`."""
    leaving = set(leaving_jumps(nodes))
    watchers = [node for node in own_nodes(nodes) if isinstance(node, WATCHERS)]
    return any(isinstance(jump, kinds) and jump in leaving for jump in leaving_jumps(watchers))


def statement_lists(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for name, part in ast.iter_fields(node):
        if name in ("body", "orelse", "finalbody") and isinstance(part, list):
            yield part
        elif name in ("handlers", "cases"):
            yield from (each.body for each in part)


class Flattening:
    """`loops` are those that can be rewritten further, each with the name of its test if it is a `while`."""

    def __init__(self, definition: ast.FunctionDef) -> None:
        self.loops: dict[AnyLoop, str | None] = {}
        self.numbers = itertools.count()
        definition.body = self.block(definition.body, None)

    def block(self, statements: list[ast.stmt], loop: Enclosing | None) -> list[ast.stmt]:
        return [new for statement in statements for new in self.statement(statement, loop)]

    def statement(self, node: ast.stmt, loop: Enclosing | None) -> list[ast.stmt]:
        if isinstance(node, ast.For | ast.While) and not is_watched(node.body, JUMPS):
            return self.loop(node, loop)
        if isinstance(node, ast.For | ast.While):
            node.body, node.orelse = self.block(node.body, None), self.block(node.orelse, loop)
        elif isinstance(node, ast.Return) and loop is not None:
            value = node.value or ast.Constant(None)
            return [assign(RESULT, value, node), assign(RETURNED, True, node), at(ast.Break(), node)]
        elif isinstance(node, ast.Break) and loop is not None and loop.broke:
            return [assign(loop.broke, True, node), node]
        elif isinstance(node, ast.Continue) and loop is not None:
            return [*loop.retest(), node]
        elif not isinstance(node, SCOPES):
            for statements in statement_lists(node):
                statements[:] = self.block(statements, loop)
        return [node]

    def loop(self, node: AnyLoop, outer: Enclosing | None) -> list[ast.stmt]:
        number = next(self.numbers)
        own = Enclosing(node, f"{PREFIX}broke{number}" if node.orelse else None, f"{PREFIX}test{number}")
        returns = any(isinstance(jump, ast.Return) for jump in leaving_jumps(node.body))
        self.loops[node] = own.test if isinstance(node, ast.While) else None
        before, after = own.retest(), list[ast.stmt]()
        node.body = [*self.block(node.body, own), *own.retest()]
        if isinstance(node, ast.While):
            node.test = at(load(own.test), node)
        if returns and outer is None:
            before += [assign(RESULT, runtime("unset"), node), assign(RETURNED, False, node)]
        if returns:
            after.append(
                at(ast.If(load(RETURNED), [ast.Break() if outer else ast.Return(load(RESULT))], []), node)
            )
        if own.broke:
            before.append(assign(own.broke, False, node))
            after.append(at(ast.If(load(own.broke), [ast.Pass()], self.block(node.orelse, outer)), node))
            node.orelse = []
        return [*before, node, *after]


class Enclosing:
    def __init__(self, node: AnyLoop, broke: str | None, test: str) -> None:
        self.node, self.broke, self.test = node, broke, test
        self.condition = node.test if isinstance(node, ast.While) else None

    def retest(self) -> list[ast.stmt]:
        if self.condition is None:
            return []
        return [assign(self.test, runtime("truth", copy.deepcopy(self.condition)), self.condition)]
