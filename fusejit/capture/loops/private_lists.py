"""Which of a function's lists only its own statements can reach. A loop may keep those in arrays."""

from __future__ import annotations

import ast
from types import CodeType
from typing import NamedTuple

from fusejit.capture.loops.jumps import own_nodes
from fusejit.capture.loops.liveness import Liveness, Names, mentioned


class ListBinding(NamedTuple):
    statement: ast.Assign
    target: ast.Name
    value: ast.expr


def is_list_call(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("list"), [argument], []):
            return not isinstance(argument, ast.Starred)
    return False


def _is_fresh(node: ast.expr) -> bool:
    match node:
        case ast.BinOp(left, ast.Mult(), right):
            return isinstance(left, ast.List) or isinstance(right, ast.List)
        case ast.BinOp(left, ast.Add(), right):
            return _is_fresh(left) and _is_fresh(right)
    return isinstance(node, ast.List | ast.ListComp) or is_list_call(node)


def _is_table(node: ast.expr) -> bool:
    return isinstance(node, ast.ListComp) and _is_fresh(node.elt) and not is_list_call(node.elt)


def copied_name(node: ast.expr) -> ast.Name | None:
    match node:
        case ast.Subscript(ast.Name() as name, ast.Slice(None, None, None)):
            return name
        case ast.Call(ast.Attribute(ast.Name() as name, "copy"), [], []):
            return name
    return None


def _changed_name(node: ast.AST) -> str | None:
    match node:
        case ast.Attribute(ast.Name(name), "append") | ast.Subscript(ast.Name(name), _, ast.Store()):
            return name
    return None


def _name_of_changed_table(node: ast.AST) -> str | None:
    match node:
        case ast.Subscript(ast.Subscript(ast.Name(name)), _, ast.Store()):
            return name
    return None


def _bindings(node: ast.Assign) -> list[ListBinding]:
    (target, *others), value = node.targets, node.value
    pairs = [(target, value)]
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        is_aligned = not any(isinstance(part, ast.Starred) for part in (*target.elts, *value.elts))
        pairs = list(zip(target.elts, value.elts, strict=True)) * is_aligned
    return [ListBinding(node, a, b) for a, b in pairs if isinstance(a, ast.Name) and not others]


class PrivateLists:
    """Each of the `flat` variables holds a new list, or one that another of them has given up.

    Each of the `tables` holds a new list of new lists.
    """

    def __init__(self, definition: ast.FunctionDef, code: CodeType, liveness: Liveness) -> None:
        self.liveness = liveness
        nodes = list(own_nodes(definition.body))
        loops = [node for node in nodes if isinstance(node, ast.For | ast.While)]
        bindings = [each for node in nodes if isinstance(node, ast.Assign) for each in _bindings(node)]
        targets = {each.target for each in bindings}
        closures = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        names = {each.target.id for each in bindings} & {*code.co_varnames, *code.co_cellvars}
        names -= {
            x.id
            for x in nodes
            if isinstance(x, ast.Name) and not (isinstance(x.ctx, ast.Load) or x in targets)
        }
        names -= mentioned(closures) | {x.arg for x in ast.walk(definition) if isinstance(x, ast.arg)}
        inside = list(own_nodes(loops))
        self.tables: Names = frozenset(
            names.intersection(map(_name_of_changed_table, inside))
            - {each.target.id for each in bindings if not _is_table(each.value)}
        )
        self.flat = self._flat(names - self.tables, bindings, set(map(_changed_name, inside)))
        self.bindings = [each for each in bindings if each.target.id in self.flat | self.tables]
        # These variables last from step to step, so a loop puts the new items in the place of the old.
        self.carried = {each.target for each in self.bindings if each.target.id in self.flat} & {*inside}
        for loop in loops:
            kept = liveness.after.get(loop, frozenset()) - mentioned([getattr(loop, "iter", ast.Pass())])
            self.carried -= {x for x in own_nodes([loop]) if isinstance(x, ast.Name) and x.id not in kept}

    def _source(self, binding: ListBinding) -> str | None:
        """The variable whose items it takes over or copies."""
        statement, _, value = binding
        if not isinstance(value, ast.Name):
            return getattr(copied_name(value), "id", None)
        siblings = _bindings(statement)
        is_spent = value.id not in self.liveness.after.get(statement, [value.id])
        is_once = sum(isinstance(x, ast.Name) and x.id == value.id for x in ast.walk(statement.value)) == 1
        return value.id if is_once and (is_spent or value.id in [x.target.id for x in siblings]) else None

    def _flat(self, names: set[str], bindings: list[ListBinding], changed: set[str | None]) -> Names:
        passed = [(x.target.id, self._source(x)) for x in bindings if not _is_fresh(x.value)]
        while strangers := names & {target for target, source in passed if source not in names}:
            names -= strangers
        found = names & changed
        while more := {x for pair in passed if pair[0] in names and found & {*pair} for x in pair} - found:
            found |= more  # type: ignore[arg-type]
        return frozenset(found)
