"""The rewriting of expressions that branch or loop, and of the uses of lists that loops change."""

from __future__ import annotations

import ast
import copy
from collections.abc import Sequence
from typing import Any, TypeGuard

from fusejit.capture.loops.jumps import PREFIX, RUNTIME, at, load, runtime
from fusejit.capture.loops.liveness import Names
from fusejit.capture.loops.private_lists import PrivateLists, copied_name, is_list_call

ITERABLES = ("range", "enumerate", "zip", "reversed", "ndindex", "product", "tqdm", "trange")
CONSUMERS = (
    "array",
    "asarray",
    "stack",
    "vstack",
    "concatenate",
    "sum",
    "mean",
    "std",
    "var",
    "len",
    "min",
    "max",
)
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


def _is_one_index(node: ast.Subscript) -> bool:
    return not isinstance(node.slice, ast.Slice | ast.Tuple)


def _is_short(node: ast.AST) -> bool:
    return sum(1 for _ in ast.walk(node)) < 200


def _unsliced(node: ast.expr) -> ast.expr:
    return node.value if isinstance(node, ast.Subscript) else node


def _function(parameters: Sequence[str], body: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [ast.arg(name) for name in parameters], None, [], [], None, []), body)


def _with_name(copying: ast.expr, name: str) -> ast.expr:
    twin = copy.deepcopy(copying)
    copied_name(twin).id = name  # type: ignore[union-attr]
    return twin


def _can_move(*nodes: ast.AST) -> bool:
    """Whether these mean the same inside a lambda."""
    parts = [part for node in nodes for part in ast.walk(node)]
    return not any(
        isinstance(x, ast.NamedExpr) or (isinstance(x, ast.Name) and x.id == "super") for x in parts
    )


class Expressions(ast.NodeTransformer):
    def __init__(self, lists: PrivateLists, unsure: Names) -> None:
        """The `unsure` variables may be read before they are bound."""
        self.lists, self.unsure = lists, unsure
        self.starts = {each.value: each.target for each in lists.bindings}
        self.in_messages: set[ast.AST] = set()  # the f-strings of a call are found in code that has no jump

    def visit(self, node: ast.AST) -> Any:
        target = self.starts.pop(node, None)  # type: ignore[call-overload]
        return at(super().visit(node) if target is None else self.started(target, node), node)  # type: ignore[arg-type]

    def started(self, target: ast.Name, value: ast.expr) -> ast.expr:
        if target.id in self.lists.tables:
            assert isinstance(value, ast.ListComp)
            return runtime("nested", self.row_by_row(value))
        if isinstance(value, ast.Name):
            return runtime("given_up", value)
        if self.is_growing(name := copied_name(value)):
            return runtime("copied", name, _function([LEFT], _with_name(value, LEFT)))
        if isinstance(value, ast.Call) and is_list_call(value):
            return runtime("listed", value.func, self.kept(value.args[0]))
        return runtime("growing", self.kept(value))

    def row_by_row(self, node: ast.ListComp) -> ast.ListComp:
        """Python builds a table's first contents: a native loop for each row would not pay."""
        node.generators = [self.visit(each) for each in node.generators]
        node.elt = self.row_by_row(node.elt) if isinstance(node.elt, ast.ListComp) else self.visit(node.elt)
        return node

    def is_growing(self, node: ast.AST | None) -> TypeGuard[ast.Name]:
        return isinstance(node, ast.Name) and node.id in self.lists.flat

    def is_table(self, node: ast.AST | None) -> bool:
        return isinstance(node, ast.Name) and node.id in self.lists.tables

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
        parts = self.comprehension(node)
        return None if parts is None else at(runtime("collected", *parts), node)

    def comprehension(self, node: ast.ListComp | ast.GeneratorExp) -> list[ast.expr] | None:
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
        return [self.iterable(loop.iter), _function(names, self.visit(node.elt)), keep, count]

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        return (
            self.generic_visit(node) if (found := self.collected(node)) is None else runtime("as_list", found)
        )

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        (first, *_) = node.targets
        targets = getattr(first, "elts", [first])
        if self.lists.carried.isdisjoint(targets):
            return node
        olds = [_function([], load(x.id)) if x in self.lists.carried else ast.Constant(None) for x in targets]
        news = node.value if first not in targets else ast.Tuple([node.value], ast.Load())
        node.targets = [at(ast.Tuple(targets, ast.Store()), node)]
        node.value = at(runtime("rebound", news, *olds), node)
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if not isinstance(node.ctx, ast.Load):
            return node
        if node.id in self.lists.flat | self.lists.tables:
            return runtime("as_list", node)
        return runtime("bound", node) if node.id in self.unsure else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        row, is_kept = node.value, not isinstance(node.ctx, ast.Del)
        if is_kept and isinstance(row, ast.Subscript) and self.is_table(row.value) and _is_one_index(row):
            node.value = at(runtime("row_of", row.value, self.visit(row.slice)), row)
            node.slice = self.visit(node.slice)
            return node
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
        callee = _callee(node)
        first: Any = node.args[0] if node.args else None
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
        is_lazy = isinstance(node.func, ast.Name) and isinstance(first, ast.GeneratorExp)
        is_alone, items = is_lazy and len(node.args) + len(node.keywords) == 1, None
        if is_alone and callee in ("any", "all") and (parts := self.comprehension(first)):
            return runtime("searched", self.visit(node.func), *parts)
        if callee in CONSUMERS and self.is_table(first):
            items = first
        elif callee in CONSUMERS and self.is_growing(_unsliced(first)):
            items = self.kept(first)
        elif (callee in CONSUMERS and isinstance(first, ast.ListComp)) or (
            (is_lazy and callee == "sum") or (is_alone and callee in ("min", "max"))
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
