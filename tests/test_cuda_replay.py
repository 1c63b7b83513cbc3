"""A call of many kernels becomes one CUDA graph, and no caller can tell."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_allclose

import fusejit
from fusejit.backends.cuda import replay

pytestmark = pytest.mark.gpu

CALLS = 4 * replay.FEWEST_REPLAYS


@pytest.fixture
def cp():
    import cupy

    return cupy


class CountedGraph:
    def __init__(self, graph):
        self.graph, self.launches = graph, 0

    def launch(self):
        self.launches += 1
        self.graph.launch()


@pytest.fixture
def graphs(monkeypatch):
    """Those that are captured during a test."""
    made, capture = [], replay.captured

    def counted(*args):
        made.append(CountedGraph(capture(*args)))
        return made[-1]

    monkeypatch.setattr(replay, "captured", counted)
    return made


def balanced(x, k):
    for _ in range(2):
        x = x / x.sum(axis=0) + k
        x = x / x.sum(axis=1, keepdims=True)
    return x


def test_a_steady_loop_launches_graphs_that_read_the_new_values(cp, graphs, rng):
    compiled, x = fusejit.jit(balanced, strict=True), cp.empty((7, 9))
    assert len(fusejit.explain(compiled, x, 0.5).kernels) >= 3

    for values in rng.random((2 * CALLS, 7, 9)):
        x[...] = cp.asarray(values)
        y = compiled(x, 0.5)
        assert_allclose(y.get(), balanced(values, 0.5), rtol=1e-13)

    assert 1 <= len(graphs) <= 4 and sum(graph.launches for graph in graphs) >= CALLS


def test_a_graph_serves_no_other_number_or_array(cp, graphs, rng):
    compiled, values = fusejit.jit(balanced, strict=True), rng.random((2, 6, 9))
    arrays = [cp.asarray(x) for x in values]
    for _ in range(CALLS):
        compiled(arrays[0], 0.5)

    assert graphs
    for which, k in [(0, 0.25), (1, 0.5), (0, 0.5)]:
        assert_allclose(compiled(arrays[which], k).get(), balanced(values[which], k), rtol=1e-13)


def test_results_that_are_kept_are_never_written_again(cp, graphs, rng):
    compiled, x = fusejit.jit(balanced, strict=True), cp.ones((5, 9))
    for _ in range(CALLS):
        compiled(x, 0.5)

    kept = []
    for values in rng.random((5, 5, 9)):
        x[...] = cp.asarray(values)
        kept.append((compiled(x, 0.5), balanced(values, 0.5)))

    assert graphs
    for got, wanted in kept:
        assert_allclose(got.get(), wanted, rtol=1e-13)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_write_to_an_argument_happens_once_a_call(shift, cp, graphs, rng):
    def step(x):
        x += balanced(x, 0.5)

    values = rng.random(37)
    compiled, x = fusejit.jit(step, strict=True), cp.asarray(values)[shift : shift + 36].reshape(4, 9)
    wanted = values[shift : shift + 36].reshape(4, 9)
    for _ in range(CALLS):
        compiled(x), step(wanted)

    assert graphs
    assert_allclose(x.get(), wanted, rtol=1e-12)


def test_arguments_that_never_come_again_are_not_captured(cp, graphs):
    compiled, x = fusejit.jit(balanced, strict=True), cp.ones((3, 9))

    for k in range(CALLS):
        compiled(x, 1.0 + k)

    assert graphs == []


def test_the_least_recently_used_graph_is_dropped(cp, graphs, monkeypatch):
    monkeypatch.setattr(replay, "MOST_PLACEMENTS", 4)
    compiled, x = fusejit.jit(balanced, strict=True), cp.ones((2, 9))
    for _ in range(CALLS):
        compiled(x, 0.5)
    alive = weakref.WeakSet(graphs)
    graphs.clear()
    assert alive

    for k in range(4):
        compiled(x, 1.0 + k)
    gc.collect()

    assert not alive


def test_a_callers_own_graph_takes_the_kernels(cp, graphs, rng):
    compiled, x, values = fusejit.jit(balanced, strict=True), cp.ones((8, 9)), rng.random((8, 9))
    cp.cuda.Device().synchronize()

    with cp.cuda.Stream(non_blocking=True) as stream:
        for _ in range(CALLS):
            compiled(x, 0.5)
        stream.begin_capture()
        y = compiled(x, 0.5)
        graph = stream.end_capture()
        x[...] = cp.asarray(values)
        graph.launch()
        stream.synchronize()

    assert graphs
    assert_allclose(y.get(), balanced(values, 0.5), rtol=1e-13)


def test_nothing_is_captured_beside_other_threads(cp, graphs, rng):
    compiled = fusejit.jit(balanced, strict=True)

    def work(values):
        x = cp.asarray(values)
        for _ in range(CALLS):
            assert_allclose(compiled(x, 0.5).get(), balanced(values, 0.5), rtol=1e-13)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, rng.random((2, 9, 9))))
        work(rng.random((9, 9)))
    assert graphs == []

    work(rng.random((9, 9)))
    assert graphs
