import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusejit import ops
from fusejit.ir import Graph, Node, Source, Value, format_graph, sourced, verify
from fusejit.ir.affine import Affine, Axis, Quotient, constant
from fusejit.ir.verifier import MalformedGraph
from fusejit.ops import boxes
from fusejit.passes.simplify import simplify

F32 = np.dtype(np.float32)


def names(graph):
    return [node.op.name for node in graph.nodes]


def test_promotion_and_broadcasting_are_explicit_in_the_printed_graph():
    x, n = Value((2, 3), F32), Value((3,), np.dtype(np.int8))
    with sourced(Source("/somewhere/model.py", 7)):
        graph = Graph([x, n], [x * n])

    assert format_graph(graph).splitlines() == [
        "def graph(v0: float32[2, 3], v1: int8[3]):",
        "    v2: float32[3] = cast(v1, dtype=float32)  # model.py:7",
        "    v3: float32[1, 3] = reshape(v2, shape=(1, 3))  # model.py:7",
        "    v4: float32[2, 3] = broadcast(v3, shape=(2, 3))  # model.py:7",
        "    v5: float32[2, 3] = multiply(v0, v4)  # model.py:7",
        "    return v5",
    ]


def test_the_verifier_finds_a_stray_placeholder_and_a_wrong_type():
    x, stray = Value((3,), F32), Value((3,), F32)
    verify(Graph([x, stray], [x + stray]))

    with pytest.raises(MalformedGraph, match="not an input"):
        verify(Graph([x], [x + stray]))
    with pytest.raises(MalformedGraph, match="its node says"):
        verify(Graph([x], Node(ops.ELEMENTWISE["exp"], [x], [((4,), F32)], None).outputs))


def test_simplifying_shares_equal_work_and_keeps_inexact_identities():
    x = Value((3,), F32)

    assert names(simplify(Graph([x], [np.exp(x) + np.exp(x)]))) == ["exp", "add"]
    assert names(simplify(Graph([x], [x * 1]))) == []
    assert names(simplify(Graph([x], [x * 0, x + 0]))) == ["const", "multiply", "add"]


def test_graphs_are_equal_by_structure_down_to_the_sign_of_zero():
    def adding(number):
        x = Value((3,), F32)
        return Graph([x], [x + number])

    assert adding(0.0) == adding(0.0) != adding(-0.0)


def evaluated(form, at):
    return form.constant + sum(
        factor * (evaluated(atom.dividend, at) // atom.divisor if isinstance(atom, Quotient) else at[atom])
        for atom, factor in form.terms.items()
    )


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(st.lists(st.integers(-7, 7), min_size=4, max_size=4), st.integers(1, 9), st.integers(1, 9))
def test_index_arithmetic_agrees_with_python_and_stays_within_its_bounds(factors, first, second):
    i, j = Axis(5), Axis(4)

    def mixed(i, j, one):
        flat = i * factors[0] + j * factors[1] + one * factors[2]
        remainder = flat - flat // first * first
        return (remainder * factors[3] + flat // first) // second + remainder

    form = mixed(Affine.of(i), Affine.of(j), constant(1))

    low, high = form.bounds()
    for a, b in itertools.product(range(5), range(4)):
        assert low <= evaluated(form, {i: a, j: b}) == mixed(a, b, 1) <= high


SPANS = st.slices(9).map(range(9).__getitem__).filter(len)


@settings(derandomize=True, database=None, max_examples=500, deadline=None)
@given(SPANS, SPANS)
def test_boxes_agree_with_the_sets_of_their_elements(outer, inner):
    relative = boxes.relative((outer,), (inner,))

    assert (relative is not None) == (set(inner) <= set(outer))
    assert relative is None or list(boxes.compose((outer,), relative)[0]) == list(inner)
    assert not boxes.disjoint((outer,), (inner,)) or set(outer).isdisjoint(inner)
