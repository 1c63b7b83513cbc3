"""`np.einsum`, as a sequence of contractions of two operands."""

from __future__ import annotations

import math
import string
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fusejit import ops
from fusejit.ir import Value
from fusejit.ops.matmul import fuses, matmul
from fusejit.ops.reductions import accumulator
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
from fusejit.tracing.tracer import Tracer, wrap

LETTERS = string.ascii_uppercase + string.ascii_lowercase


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


def _contract_all(terms: list[Term], output: str) -> Term:
    """In the order of NumPy's greedy search, with no limit on the size of an intermediate."""
    steps: list[Iterable[int]] = [range(len(terms))]
    if len(terms) > 2:
        present = "".join(label for label in output if any(label in term.labels for term in terms))
        subscripts = ",".join(term.labels for term in terms) + "->" + present
        search: Any = ("greedy", 2**62)
        steps = np.einsum_path(subscripts, *[dummy_like(term.value) for term in terms], optimize=search)[0][
            1:
        ]
    for step in steps:
        group = [terms.pop(k) for k in sorted(step, reverse=True)]
        result = group.pop()
        while group:
            other = group.pop()
            result = _contract(result, other, output + "".join(term.labels for term in terms + group))
        terms.append(result)
    return terms[0].summed_to(output)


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
    result = ops.cast(_contract_all(terms, output).arranged(output), sample.dtype)
    return deliver(wrap(result, order=order_of(sample)), out, casting)
