"""`np.einsum`, as a sequence of contractions of two operands."""

from __future__ import annotations

import functools
import math
import operator
import string
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fusejit import ops
from fusejit.ir import Graph, Value, apply_many
from fusejit.ops.matmul import fuses, matmul
from fusejit.ops.reductions import accumulator
from fusejit.regions.cond import Cond
from fusejit.surface import shaping
from fusejit.surface.functions.support import (
    deliver,
    dummy_like,
    order_of,
    reject,
    small_like,
    static,
    traced,
)
from fusejit.surface.option_types import Casting
from fusejit.surface.registry import implements
from fusejit.tracing.trace import active_trace
from fusejit.tracing.tracer import Tracer, wrap

LETTERS = string.ascii_uppercase + string.ascii_lowercase
CHEAP = 4096  # multiplications that are not worth reordering

Path = Sequence[Sequence[int]]


class Term(NamedTuple):
    """A value with a different label for each axis, none of which has length one."""

    value: Value
    labels: str

    def extent(self, labels: str) -> int:
        return math.prod(self.value.shape[self.labels.index(label)] for label in labels)

    def arranged(self, labels: str) -> Value:
        """With one axis for each of `labels`, of length one where it has none."""
        turned = ops.transpose(
            self.value, [self.labels.index(label) for label in labels if label in self.labels]
        )
        return ops.reshape(turned, [self.extent(label) if label in self.labels else 1 for label in labels])

    def summed_to(self, needed: str) -> Term:
        axes = [k for k, label in enumerate(self.labels) if label not in needed]
        return Term(ops.reduce(np.add, self.value, axes), "".join(k for k in self.labels if k in needed))


def _as_subscripts(operands: tuple[Any, ...]) -> tuple[str, list[Tracer]]:
    if isinstance(operands[0], str):
        return operands[0].replace(" ", ""), [traced(x) for x in operands[1:]]

    def spelled(sublist: Sequence[int | EllipsisType]) -> str:
        return "".join("..." if isinstance(k, EllipsisType) else LETTERS[k] for k in static(sublist))

    output = "->" + spelled(operands[-1]) if len(operands) % 2 else ""
    return ",".join(map(spelled, operands[1::2])) + output, [traced(x) for x in operands[:-1:2]]


def _labels(subscripts: str, arrays: list[Tracer]) -> tuple[list[str], str]:
    """Of the operands and of the result, with unused letters in place of each ellipsis."""
    left, arrow, output = subscripts.partition("->")
    inputs = left.split(",")
    if not arrow:
        output = "..." + "".join(label for label in LETTERS if left.count(label) == 1)
    hidden = [x.ndim - len(labels.replace("...", "")) for x, labels in zip(arrays, inputs, strict=True)]
    spare = "".join(label for label in LETTERS if label not in subscripts)[: max(hidden)]
    inputs = [
        labels.replace("...", spare[len(spare) - n :]) for labels, n in zip(inputs, hidden, strict=True)
    ]
    return inputs, output.replace("...", spare)


def _without_repeats(x: Tracer, labels: str) -> tuple[Tracer, str]:
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        first, last = labels.index(repeated), labels.rindex(repeated)
        if x.shape[first] != x.shape[last]:
            reject(np.einsum, labels, x)
        x = shaping.diagonal(x, 0, first, last, writeable=True)
        labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + repeated
    return x, labels


def _contract(a: Term, b: Term, needed: str) -> Term:
    a, b = a.summed_to(needed + b.labels), b.summed_to(needed + a.labels)
    stack = "".join(k for k in a.labels if k in b.labels and k in needed)
    inner = "".join(k for k in a.labels if k in b.labels and k not in needed)
    rows = "".join(k for k in a.labels if k not in b.labels)
    columns = "".join(k for k in b.labels if k not in a.labels)
    count, m, k, n = a.extent(stack), a.extent(rows), a.extent(inner), b.extent(columns)
    larger, smaller = (a, b) if a.value.size >= b.value.size else (b, a)
    if fuses(count, m, k, n, larger.value):
        labels = "".join(dict.fromkeys(larger.labels + smaller.labels))
        return Term(a.arranged(labels) * b.arranged(labels), labels).summed_to(needed)
    left = ops.reshape(a.arranged(stack + rows + inner), (count, m, k))
    right = ops.reshape(b.arranged(stack + inner + columns), (count, k, n))
    shape = [*map(a.extent, stack + rows), *map(b.extent, columns)]
    return Term(ops.reshape(matmul(left, right), shape), stack + rows + columns)


def _labels_of(terms: Sequence[Term]) -> str:
    return "".join(dict.fromkeys("".join(term.labels for term in terms)))


def _search(terms: Sequence[Term], needed: str, optimize: Any) -> Path:
    present = "".join(label for label in _labels_of(terms) if label in needed)
    subscripts = ",".join(term.labels for term in terms) + "->" + present
    return np.einsum_path(subscripts, *[dummy_like(term.value) for term in terms], optimize=optimize)[0][1:]


def _along(path: Path, terms: Sequence[Term], needed: str, join: Callable[[list[Term], str], Term]) -> Term:
    remaining = list(terms)
    for step in path:
        group = [remaining.pop(k) for k in sorted(step, reverse=True)][::-1]
        remaining.append(join(group, needed + _labels_of(remaining)))
    return remaining[0].summed_to(needed)


def _from_the_left(terms: Sequence[Term], needed: str) -> Term:
    result = terms[0]
    for k in range(1, len(terms)):
        result = _contract(result, terms[k], needed + _labels_of(terms[k + 1 :]))
    return result.summed_to(needed)


def _term_by_term(terms: Sequence[Term], needed: str) -> Term:
    """NumPy's own loop, which stores nothing."""
    labels = _labels_of(terms)
    product = functools.reduce(operator.mul, [term.arranged(labels) for term in terms])
    return Term(product, labels).summed_to(needed)


def _cost(path: Path, terms: Sequence[Term], needed: str) -> int:
    """How many multiplications a path takes."""
    extents = {label: term.extent(label) for term in terms for label in term.labels}
    remaining, count = [set(term.labels) for term in terms], 0
    for step in path:
        labels = set[str]().union(*[remaining.pop(k) for k in sorted(step, reverse=True)])
        count += math.prod(extents[label] for label in labels) * (len(step) - 1)
        remaining.append(labels & set(needed).union(*remaining))
    return count


def _joined(terms: Sequence[Term], needed: str) -> Term:
    """NumPy multiplies from the left. A cheaper order is taken where it cannot leave the range of floats."""
    count = len(terms)
    if count < 3:
        return _from_the_left(terms, needed)
    cheapest = _search(terms, needed, ("greedy", 2**62))
    in_order = [(0, 1), *[(0, count - k) for k in range(2, count)]]
    if _cost(in_order, terms, needed) <= max(2 * _cost(cheapest, terms, needed), CHEAP):
        return _from_the_left(terms, needed)
    dtype = terms[0].value.dtype
    if not ops.is_differentiable(dtype) or active_trace().on_device:
        return _along(cheapest, terms, needed, _from_the_left)
    limits = np.finfo(dtype)
    bound = min(1 / float(limits.eps), float(limits.max) ** (1 / (count + 1)))
    extremes = [ops.reduce(np.bitwise_or, abs(term.value) > bound) for term in terms]
    inner = [Term(term.value.placeholder(), term.labels) for term in terms]
    careful, quick = _term_by_term(inner, needed), _along(cheapest, inner, needed, _from_the_left)
    inputs = [term.value for term in inner]
    choice = Cond(Graph(inputs, [careful.arranged(quick.labels)]), Graph(inputs, [quick.value]))
    (result,) = apply_many(choice, functools.reduce(operator.or_, extremes), *[term.value for term in terms])
    return Term(result, quick.labels)


@implements(np.einsum)
def einsum(
    *operands: object,
    out: Tracer | None = None,
    dtype: DTypeLike | None = None,
    casting: Casting = "safe",
    optimize: object = False,
) -> Tracer:
    subscripts, arrays = _as_subscripts(operands)
    options: dict[str, Any] = {"dtype": dtype, "casting": casting}
    sample = np.einsum(subscripts, *map(small_like, arrays), **options)
    inputs, output = _labels(subscripts, arrays)
    plain = [_without_repeats(x, labels) for x, labels in zip(arrays, inputs, strict=True)]
    if len(plain) == 1 and out is None and output and len(output) == len(plain[0][1]):
        return plain[0][0].transpose([plain[0][1].index(label) for label in output])

    extents: dict[str, int] = {}
    terms = []
    for x, labels in plain:
        long = {label: extent for label, extent in zip(labels, x.shape, strict=True) if extent != 1}
        if any(extents.setdefault(label, extent) != extent for label, extent in long.items()):
            reject(np.einsum, subscripts, *arrays)
        value = ops.cast(ops.cast(x.value, sample.dtype), accumulator(sample.dtype))
        terms.append(Term(ops.reshape(value, list(long.values())), "".join(long)))
    is_searched = len(terms) > 2 and static(optimize)
    path = _search(terms, output, static(optimize)) if is_searched else [range(len(terms))]
    result = ops.cast(_along(path, terms, output, _joined).arranged(output), sample.dtype)
    return deliver(wrap(result, order=order_of(sample)), out, casting)
