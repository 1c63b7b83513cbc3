import gc
import itertools
import subprocess
import sys
import textwrap
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusejit import ops
from fusejit.autodiff.reverse import backpropagate
from fusejit.fusion.fuse import fuse
from fusejit.fusion.updates import arrange_updates
from fusejit.ir import Cotangent, Graph, Node, Source, Value, apply, apply_many, format_graph, sourced, verify
from fusejit.ir.affine import Affine, Axis, Quotient, constant
from fusejit.ir.verifier import MalformedGraph
from fusejit.ops import boxes
from fusejit.ops.sorting import Sort
from fusejit.ops.spectra import Eigh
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


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_dropped_graph_frees_its_table_at_once_through_every_pass(no_collector):
    x, table = Value((50,), F32), ops.table(np.arange(50, dtype=F32))
    array = weakref.ref(table.op.array)
    product = np.sin(x * table)
    ordered = apply(Sort(0, "stable"), product / ops.reduce(np.add, product))
    graph = Graph([x], [ordered * ops.take_span(table, 0, range(49, -1, -1))])
    gradients = backpropagate(fuse(simplify(graph)), [Cotangent(ops.full_like(x, 1))], [True])

    del table, product, ordered, graph
    assert array() is not None
    del gradients
    assert array() is None


def test_an_output_that_was_dropped_comes_back_with_its_type_and_keeps_its_identity():
    values, _, _ = apply_many(Eigh(lower=True, vectors=True), Value((3, 3), F32))

    first, vectors, flag = values.node.outputs

    assert (vectors.shape, vectors.dtype, flag.shape, flag.dtype) == ((3, 3), F32, (), bool)
    assert first is values and vectors.node is values.node and vectors is values.node.outputs[1]


def test_a_long_chain_is_freed_on_a_small_stack():
    script = """
        import threading, weakref, numpy as np
        from fusejit.ir import Value

        def build_and_drop():
            x = Value((3,), np.dtype(float))
            start = weakref.ref(x)
            for _ in range(30_000):
                (x,) = negation.on([x])
            del x
            print(start() is None)

        negation = (-Value((3,), np.dtype(float))).node
        threading.stack_size(128 * 1024)
        threading.Thread(target=build_and_drop).start()
    """

    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True) == "True\n"


def test_the_gradient_of_a_small_read_is_added_where_it_was_read():
    x, index = Value((1000,), F32), Value((5,), np.dtype(np.int64))
    outputs = [ops.take_span(x, 0, range(5)), ops.gather(x, [index]), ops.take_span(x, 0, range(3, 8)), x]
    seeds = [value.placeholder() for value in outputs]

    gradient, _ = backpropagate(Graph([x, index], outputs), [*map(Cotangent, seeds)], [True, False])

    on_whole_array = [n.op.name for n in Graph([index, *seeds], [gradient.value]).nodes if n.output.size > 5]
    assert on_whole_array == ["update", "scatter", "update"]


@pytest.mark.parametrize(("in_order", "modes"), [(True, ["last"]), (False, ["set", "maximum", "set"])])
def test_an_assignment_is_one_op_until_a_device_needs_passes_to_find_the_last_write(in_order, modes):
    base, values, index = Value((9,), F32), Value((5,), F32), Value((5,), np.dtype(np.int64))
    graph = simplify(Graph([base, values, index], [ops.assign(base, [index], values)]))

    arranged = arrange_updates(graph, in_order)

    assert names(graph) == ["const", "scatter"]
    assert [node.op.mode for node in arranged.nodes if isinstance(node.op, ops.Scatter)] == modes
