"""The rewriting of expressions that branch or loop, and of the uses of lists that loops append to."""

from __future__ import annotations

import ast
import copy
from collections.abc import Sequence
from types import CodeType
from typing import Any

from fusejit.capture.loops.jumps import PREFIX, RUNTIME, at, load, own_nodes, runtime
from fusejit.capture.loops.liveness import Names

ITERABLES = ("range", "enumerate", "zip", "reversed", "ndindex", "product", "tqdm", "trange")
CONSUMERS = ("array", "asarray", "stack", "vstack", "concatenate", "sum", "mean", "std", "var", "len")
LEFT, MIDDLE = f"{PREFIX}left", f"{PREFIX}middle"


def _callee(node: ast.AST) -> str | None:
    if not isinstance(node, ast.Call) or any(isinstance(each, ast.Starred) for each in node.args[:1]):
        return None
    return node.func.id if isinstance(node.func, ast.Name) else getattr(node.func, "attr", None)


def _is_runtime(node: ast.AST | None, name: str) -> bool:
    function = node.func if isinstance(node, ast.Call) else None
    return (
        isinstance(function, ast.Attribute)
        and function.attr == name
        and getattr(function.value, "value", None) == RUNTIME
    )


def _is_append(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "append" and isinstance(node.value, ast.Name)


def _is_short(node: ast.AST) -> bool:
    return sum(1 for _ in ast.walk(node)) < 200


def _unsliced(node: ast.expr) -> ast.expr:
    return node.value if isinstance(node, ast.Subscript) else node


def lists_that_grow(definition: ast.FunctionDef, code: CodeType) -> Names:
    """The variables that a loop appends to, that no other function sees, and that hold only literals."""
    nodes = list(own_nodes(definition.body))
    loops = [node for node in nodes if isinstance(node, ast.For | ast.While)]
    names = {node.value.id for node in own_nodes(loops) if _is_append(node)}  # type: ignore[attr-defined]
    literals = {
        target for node in nodes if isinstance(node, ast.Assign) for target, _ in _literal_lists(node)
    }
    names -= {
        x.id
        for x in nodes
        if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load) and x not in literals
    }
    closures = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    names -= {x.id for node in closures for x in ast.walk(node) if isinstance(x, ast.Name)}
    names -= {x.arg for x in ast.walk(definition) if isinstance(x, ast.arg)}
    return frozenset(names & {*code.co_varnames, *code.co_cellvars})


def _literal_lists(node: ast.Assign) -> list[tuple[ast.expr, ast.expr]]:
    (target, *others), value = node.targets, node.value
    pairs = [(target, value)]
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        is_aligned = not any(isinstance(part, ast.Starred) for part in (*target.elts, *value.elts))
        pairs = list(zip(target.elts, value.elts, strict=True)) * is_aligned
    return [(a, b) for a, b in pairs if isinstance(a, ast.Name) and isinstance(b, ast.List) and not others]


def _function(parameters: Sequence[str], body: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [ast.arg(name) for name in parameters], None, [], [], None, []), body)


def _can_move(*nodes: ast.AST) -> bool:
    """Whether these mean the same inside a lambda."""
    parts = [part for node in nodes for part in ast.walk(node)]
    return not any(
        isinstance(x, ast.NamedExpr) or (isinstance(x, ast.Name) and x.id == "super") for x in parts
    )


class Expressions(ast.NodeTransformer):
    def __init__(self, growing: Names, unsure: Names) -> None:
        """The `unsure` variables may be read before they are bound."""
        self.growing, self.unsure = growing, unsure
        self.started: set[ast.expr] = set()
        self.in_messages: set[ast.AST] = set()  # the f-strings of a call are found in code that has no jump

    def visit(self, node: ast.AST) -> Any:
        return at(super().visit(node), node)

    def is_growing(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in self.growing

    def kept(self, node: ast.expr) -> ast.expr:
        """For a place that can take a growing list as it is."""
        if self.is_growing(node):
            return node
        if isinstance(node, ast.Subscript) and self.is_growing(node.value):
            node.slice = self.visit(node.slice)
            return node
        found: ast.expr = (isinstance(node, ast.ListComp) and self.collected(node)) or self.visit(node)
        return found

    def test(self, node: ast.expr) -> ast.expr:
        """For a place where only its truth counts."""
        if isinstance(node, ast.BoolOp) and _can_move(node):
            return self.chained(node, [runtime("truth", self.test(each)) for each in node.values])
        return self.kept(node)

    def chained(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        result = values.pop()
        for value in reversed(values):
            result = runtime(
                "both" if isinstance(node.op, ast.And) else "either", value, _function([], result)
            )
        return at(result, node)

    def iterable(self, node: ast.expr) -> ast.expr:
        if _callee(node) not in ITERABLES or not isinstance(node, ast.Call):
            return self.kept(node)
        keywords = [self.visit(each) for each in node.keywords]
        parts = [self.iterable(each) for each in node.args]
        return at(runtime("iterable", self.visit(node.func), *parts, keywords=keywords), node)

    def collected(self, node: ast.ListComp | ast.GeneratorExp) -> ast.expr | None:
        loop, *others = node.generators
        names = [
            each.id if isinstance(each, ast.Name) else ""
            for each in getattr(loop.target, "elts", [loop.target])
        ]
        # A closure would see the last item, where ours would see its own.
        closes = any(isinstance(part, ast.Lambda) for part in ast.walk(node))
        if (
            others
            or loop.is_async
            or closes
            or not all(names)
            or len({*names}) < len(names)
            or not _can_move(node)
        ):
            return None
        tests = ast.BoolOp(ast.And(), loop.ifs) if len(loop.ifs) > 1 else loop.ifs[0] if loop.ifs else None
        keep = ast.Constant(None) if tests is None else _function(names, self.test(at(tests, node)))
        count = ast.Constant(None if isinstance(loop.target, ast.Name) else len(names))
        items, element = self.iterable(loop.iter), _function(names, self.visit(node.elt))
        return at(runtime("collected", items, element, keep, count), node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        return (
            self.generic_visit(node) if (found := self.collected(node)) is None else runtime("as_list", found)
        )

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.started.update(value for target, value in _literal_lists(node) if self.is_growing(target))
        return self.generic_visit(node)

    def visit_List(self, node: ast.List) -> ast.AST:
        self.generic_visit(node)
        return runtime("growing", node) if node in self.started else node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if not isinstance(node.ctx, ast.Load):
            return node
        if self.is_growing(node):
            return runtime("as_list", node)
        return runtime("bound", node) if node.id in self.unsure else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if not self.is_growing(node.value) or isinstance(node.ctx, ast.Del):
            self.generic_visit(node)
            is_read = isinstance(node.ctx, ast.Load) and isinstance(node.value, ast.Name | ast.Attribute)
            is_read &= node not in self.in_messages
            if (
                not is_read
                or isinstance(node.slice, ast.Constant | ast.Slice | ast.Tuple)
                or not _is_short(node)
            ):
                return node
            # Outside a nest it stays as it is, so that only the item of an outside container is guarded.
            twin = copy.deepcopy(node)
            return ast.IfExp(runtime("is_rolling"), runtime("item_of", twin.value, twin.slice), node)
        return runtime("as_list", self.kept(node)) if isinstance(node.ctx, ast.Load) else self.kept(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        callee, first = _callee(node), node.args[0] if node.args else None
        if any(isinstance(part, ast.JoinedStr) for part in ast.walk(node)):
            self.in_messages.update(ast.walk(node))
        if (
            callee in ("append", "pop", "reverse")
            and isinstance(node.func, ast.Attribute)
            and self.is_growing(node.func.value)
        ):
            node.args = [self.visit(each) for each in node.args]
            return node
        if _is_runtime(node, "truth"):
            node.args = [self.test(node.args[0])]
            return node
        items = None
        if callee in CONSUMERS and first is not None and self.is_growing(_unsliced(first)):
            items = self.kept(first)
        elif (callee in CONSUMERS and isinstance(first, ast.ListComp)) or (
            callee == "sum" and isinstance(node.func, ast.Name) and isinstance(first, ast.GeneratorExp)
        ):
            items = self.collected(first)
        if items is None:
            return self.generic_visit(node)
        rest, keywords = (
            [self.visit(each) for each in node.args[1:]],
            [self.visit(each) for each in node.keywords],
        )
        return runtime("consumed", self.visit(node.func), items, *rest, keywords=keywords)

    def visit_Return(self, node: ast.Return) -> ast.AST:
        self.generic_visit(node)
        for part in getattr(node.value, "elts", [node.value]):
            if _is_runtime(part, "as_list"):
                part.func.attr, part.args = "handed_back", [at(ast.Constant(None), node), *part.args]
            elif _is_runtime(part, "consumed") and len(part.args) + len(part.keywords) == 2:
                part.func.attr = "handed_back"
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not _can_move(node):
            return self.generic_visit(node)
        return runtime(
            "choose", self.test(node.test), *[_function([], self.visit(x)) for x in (node.body, node.orelse)]
        )

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        return (
            self.chained(node, [*map(self.visit, node.values)])
            if _can_move(node)
            else self.generic_visit(node)
        )

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return (
            runtime("negated", self.test(node.operand))
            if isinstance(node.op, ast.Not)
            else self.generic_visit(node)
        )

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        (op, *ops), (right, *rest) = node.ops, node.comparators
        if ops and _can_move(node):
            first, others = (
                ast.Compare(load(LEFT), [op], [load(MIDDLE)]),
                ast.Compare(load(MIDDLE), ops, rest),
            )
            both = self.visit(at(ast.BoolOp(ast.And(), [first, others]), node))
            return ast.Call(_function([LEFT, MIDDLE], both), [self.visit(node.left), self.visit(right)], [])
        self.generic_visit(node)
        if ops or not isinstance(op, ast.Is | ast.IsNot):
            return node
        return runtime("identical", node.left, node.comparators[0], ast.Constant(isinstance(op, ast.Is)))

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        node.guard = node.guard and self.visit(node.guard)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.target, node.value = self.visit(node.target), node.value and self.visit(node.value)
        return node
