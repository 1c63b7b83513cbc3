"""A nest made lean: equal values shared, memory traffic forwarded, and checks dropped or hoisted."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from fusejit import ops
from fusejit.ir import Node, Value, apply, sourced
from fusejit.ir.graph import nodes_behind
from fusejit.nests.ranges import LinearSum, Ranges
from fusejit.nests.routine import Routine, leaves_of, substituted
from fusejit.nests.scalars import Narrowed, integer
from fusejit.nests.statements import (
    Assert,
    Assign,
    Block,
    For,
    If,
    Load,
    Statement,
    Tape,
    Variable,
    has_effects,
    is_innermost,
    walk,
)
from fusejit.ops.sources import INDEX

ORDERINGS = ("less", "less_equal", "greater", "greater_equal")
Contents = dict[Variable | Tape, dict[Value, Value]]  # what memory is known to hold, by index


def tidied(routine: Routine, *, keep_rules: bool) -> Routine:
    """With `keep_rules`, the result is still fit to be differentiated."""
    for _ in range(2):
        routine = routine.with_body(Tidier(keep_rules).block(routine.body, {}, set())).without_dead_code()
    return routine


class Tidier:
    def __init__(self, keep_rules: bool) -> None:
        self.keep_rules = keep_rules
        self.names: dict[Value, Value] = {}
        self.made: dict[Hashable, Sequence[Value]] = {}
        self.ranges = Ranges()

    def value(self, old: Value) -> Value:
        for node in nodes_behind([old], self.names.__contains__):
            outputs = self.simplest(node, [self.names[x] for x in node.inputs])
            self.names.update(zip(node.outputs, outputs, strict=True))
            self.names.update((y, y) for y in outputs if y not in self.names)
        return self.names[old]

    def simplest(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        key = (node.op, *inputs)
        if key not in self.made:
            with sourced(node.source):
                self.made[key] = self.rewritten(node, inputs)
        return self.made[key]

    def constant(self, number: object, like: Value) -> Value:
        made = ops.const(number, like.dtype)  # type: ignore[arg-type]
        return self.made.setdefault((made.op,), (made,))[0]

    def rewritten(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        op = node.op
        if not isinstance(op, ops.Pointwise):
            return (None if self.keep_rules else op.expanded(*inputs)) or node.on(inputs)
        first = inputs[0]
        if (
            isinstance(op, ops.Cast)
            and isinstance(first.op, Narrowed)
            and first.operands[0].dtype == op.dtype
        ):
            return first.operands
        if isinstance(op, ops.Cast) and op.dtype == INDEX and first.op and first.op.name == "trunc":
            return [apply(op, *first.operands)]
        if op.name == "where" and inputs[1] is inputs[2]:
            return inputs[1:2]
        if op.name in ("bitwise_and", "bitwise_or") and first.dtype.kind == "b":
            for one, other in (inputs, inputs[::-1]):
                if ops.constant_of(one) is not None:
                    return [other if bool(ops.constant_of(one)) == (op.name == "bitwise_and") else one]
        result = apply(op, *inputs)
        if result.dtype.kind in "biu" and (bounds := self.ranges.of(result))[0] == bounds[1]:
            return [self.constant(bounds[0], result)]
        if isinstance(result.op, ops.Const):
            return [self.constant(result.op.value, result)]
        return [result]

    def block(self, old: Block, contents: Contents, checked: set[Value]) -> Block:
        new: Block = []
        unread: dict[Variable | Tape, dict[Value, Statement]] = {}
        for statement in old:
            self.names.update((x, x.placeholder()) for x in statement.results)
            self.names.update((self.names[x], self.names[x]) for x in statement.results)
            each = statement.renamed(self.value)
            if isinstance(each, Load) and each.index in contents.get(each.variable, ()):
                self.names[statement.results[0]] = contents[each.variable][each.index]
                continue
            if isinstance(each, Assign):
                if (covered := unread.setdefault(each.variable, {}).get(each.index)) is not None:
                    new.remove(covered)
                unread[each.variable][each.index] = each
            elif isinstance(each, Load):
                _forget(unread.get(each.variable, {}), each.index)
            else:
                for inner in walk([each]):
                    for variable in inner.reads:
                        unread.pop(variable, None)
            new += self.statement(each, contents, checked)
        return new

    def statement(self, each: Statement, contents: Contents, checked: set[Value]) -> Block:
        if isinstance(each, Load | Assign):
            known = contents.setdefault(each.variable, {})
            if isinstance(each, Assign):
                _forget(known, each.index)
            known[each.index] = each.value if isinstance(each, Assign) else each.result
            return [each]
        if isinstance(each, Assert):
            is_needed = each.ok not in checked and not ops.constant_of(each.ok)
            checked.add(each.ok)
            return [each] * is_needed
        if isinstance(each, If) and (truth := ops.constant_of(each.condition)) is not None:
            return self.block(each.then if truth else each.otherwise, contents, checked)
        for k, side in enumerate(each.blocks if isinstance(each, If) else ()):
            if len(side) == 1 and isinstance(check := side[0], Assert) and ops.constant_of(check.ok) == 0:
                ok = each.operands[0] if k else ~each.operands[0]
                return [
                    Assert(self.value(ok), check.code),
                    *self.block(each.blocks[1 - k], contents, checked),
                ]
        before = dict(contents)
        for variable in {x for inner in walk([each]) for x in inner.writes}:
            contents.pop(variable, None)
        if isinstance(each, For):
            if self.ranges.of(each.count)[1] <= 0:
                return []
            self.ranges.count(each.index, each.count)
            before = contents
        blocks = [self.block(x, {k: dict(v) for k, v in before.items()}, set(checked)) for x in each.blocks]
        each = each.around(*blocks)
        return [*self.hoisted_checks(each), each] if isinstance(each, For) else [each]

    def hoisted_checks(self, loop: For) -> Block:
        """A failed nest is run again another way, so its checks may come early, unless it has effects."""
        if loop.stop is not None or has_effects(loop.body):
            return []
        inner = {x for each in walk(loop.body) for x in each.results}
        ahead: Block = []
        for each in list(loop.body):
            if (
                isinstance(each, Assert)
                and inner.isdisjoint(leaves_of([each.ok]))
                and _is_monotone(each.ok, loop.index)
            ):
                loop.body.remove(each)
                for end in (integer(0), loop.count - 1):
                    ok = _unless_empty(substituted(each.ok, {loop.index: end}), loop.count)
                    ahead.append(Assert(self.value(ok), each.code))
        return [each for each in ahead if not ops.constant_of(each.operands[0])]


def _unless_empty(ok: Value, count: Value) -> Value:
    return ok | (count <= 0)


def _is_monotone(ok: Value, index: Value) -> bool:
    """Whether it holds for every index if it does for the first and the last."""
    if index not in leaves_of([ok]):
        return True
    name = ok.op.name if ok.op else ""
    if name == "bitwise_or":
        constant = [x for x in ok.operands if index not in leaves_of([x])]
        return len(constant) == 1 and all(_is_monotone(x, index) for x in ok.operands)
    if name == "bitwise_and":
        return all(_is_monotone(x, index) for x in ok.operands)
    if name not in ORDERINGS or ok.operands[0].dtype != INDEX:
        return False
    sums = [LinearSum.of(x) for x in ok.operands]
    others = [x for each in sums for x in each.terms if x is not index]
    return all(abs(each.terms.get(index, 0)) < 1 << 12 for each in sums) and index not in leaves_of(others)


def _forget(known: dict[Value, Value] | dict[Value, Statement], index: Value) -> None:
    """Drop the entries for what may be the element at `index`."""
    place = LinearSum.of(index)
    for other in list(known):
        gap = LinearSum.of(other).plus(place, -1)
        if gap.terms or not gap.constant:
            del known[other]


def defers_checks(loop: For) -> bool:
    """Whether checks that guard no memory may wait for the loop's end, which lets it use vector lanes."""
    return loop.stop is None and is_innermost(loop) and not has_effects(loop.body)
