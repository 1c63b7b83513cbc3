"""Which of a function's variables may be read again. Only those need to survive a branch or a step."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from fusejit.capture.loops.jumps import SCOPES, own_nodes, statement_lists

Names: TypeAlias = frozenset[str]
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)


def mentioned(nodes: Iterable[ast.AST]) -> Names:
    found = [part for node in nodes for part in ast.walk(node)]
    names = [part.id for part in found if isinstance(part, ast.Name)]
    for part in found:
        if isinstance(part, ast.alias):
            names.append(part.asname or part.name.partition(".")[0])
        elif isinstance(part, ast.Nonlocal):
            names += part.names
        else:
            names += [
                name for field in ("name", "rest") if isinstance(name := getattr(part, field, None), str)
            ]
    return frozenset(names)


def stored(nodes: Iterable[ast.AST]) -> Names:
    return frozenset(
        x.id for x in own_nodes(nodes) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)
    )


def _read(node: ast.AST | None) -> Names:
    found = ast.walk(node) if node else ()
    return frozenset(x.id for x in found if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Store))


def _targets(target: ast.expr) -> Names:
    if isinstance(target, ast.Tuple | ast.List):
        return frozenset().union(*map(_targets, target.elts))
    return frozenset([target.id] if isinstance(target, ast.Name) else [])


class Exits(NamedTuple):
    """What is live where `break` and `continue` lead."""

    broken: Names = frozenset()
    continued: Names = frozenset()


class Liveness:
    """`after` has the live names after each `if` and `=`, and for a loop those between its steps too."""

    def __init__(self, definition: ast.FunctionDef, free: Sequence[str]) -> None:
        closures = [x for x in own_nodes(definition.body) if isinstance(x, (*SCOPES, ast.GeneratorExp))]
        self.always = frozenset(free).union(*[mentioned([x]) - _own_names(x) for x in closures])
        self.after: dict[ast.stmt, Names] = {}
        self.entering: dict[ast.stmt, Names] = {}  # as either side of each `if` begins
        self.beyond: dict[ast.stmt, Names] = {}  # after each loop alone
        self.at_entry = self.block(definition.body, frozenset(), Exits())

    def block(self, statements: Sequence[ast.stmt], live: Names, exits: Exits) -> Names:
        for statement in reversed(statements):
            live = self.before(statement, live, exits)
        return live

    def before(self, node: ast.stmt, live: Names, exits: Exits) -> Names:
        match node:
            case ast.Break():
                return exits.broken
            case ast.Continue():
                return exits.continued
            case ast.Return():
                return _read(node)
            case ast.Assign():
                self.after[node] = live | self.always
                return live.difference(*map(_targets, node.targets)) | _read(node)
            case ast.If():
                self.after[node] = live | self.always
                self.entering[node] = self.block(node.body, live, exits) | self.block(
                    node.orelse, live, exits
                )
                return _read(node.test) | self.entering[node]
            case ast.For() | ast.While():
                return self.loop(node, live, exits)
        blocks = [] if isinstance(node, SCOPES) else list(statement_lists(node))
        # An exception may lead from anywhere inside to anywhere else.
        live |= mentioned([node]) if len(blocks) > 1 else frozenset()
        inner = [self.block(block, live, exits) for block in blocks]
        return live.union(*inner, mentioned(getattr(node, "items", [node])))

    def loop(self, node: ast.For | ast.While, live: Names, exits: Exits) -> Names:
        is_for = isinstance(node, ast.For)
        head = live | self.block(node.orelse, live, exits)
        head |= _read(node.target if isinstance(node, ast.For) else node.test)
        while True:
            body = self.block(node.body, head, Exits(live, head))
            wider = head | (body - _targets(node.target) if isinstance(node, ast.For) else body)
            if wider == head:
                self.after[node], self.beyond[node] = head | self.always, live | self.always
                return head | _read(getattr(node, "iter", None)) if is_for else head
            head = wider


def _own_names(scope: ast.AST) -> Names:
    if isinstance(scope, ast.GeneratorExp):
        return frozenset().union(*[_targets(each.target) for each in scope.generators]) - _read(
            scope.generators[0].iter
        )
    if not isinstance(scope, ast.FunctionDef | ast.Lambda):
        return frozenset()
    return frozenset(x.arg for x in ast.walk(scope.args) if isinstance(x, ast.arg))
