"""A call keeps nothing alive, and costs what it touches."""

import functools
import gc
import itertools
import os
import queue
import sysconfig
import tempfile
import tracemalloc
import types
import warnings
import weakref

import numpy as np
import pytest
from scenarios import assert_alike, outcome, refused, strict_jit, traces_of, twin

import fusejit
from fusejit.plans.steps import Fetch
from fusejit.transforms.inspection import inspect_call


def test_a_jitted_method_keeps_neither_self_nor_its_arrays():
    def scenario(jit):
        class Model:
            def __init__(self):
                self.weights = np.ones(100_000)

            @jit
            def predict(self, x):
                return (self.weights * x).sum()

        references = []
        for _ in range(20):
            model = Model()
            model.predict(2.0)
            references.append(weakref.ref(model.weights))
        del model
        gc.collect()
        return sum(reference() is not None for reference in references)

    twin(scenario)


def test_a_file_argument_is_closed_and_flushed():
    def scenario(jit):
        @jit
        def save(x, file):
            file.write(f"{x.sum():.1f}\n")

        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore", ResourceWarning)
            path = os.path.join(folder, "out.txt")
            save(np.ones(3), open(path, "w"))  # noqa: SIM115
            gc.collect()
            with open(path) as file:
                return file.read()

    twin(scenario)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


class Holder:
    def __init__(self, w):
        self.w, self.me = w, weakref.proxy(self)

    def scaled(self, x):
        return self.w * x


class Slotted:
    __slots__ = ("w",)

    def __init__(self, w):
        self.w = w


HOLDERS = {
    "array": (lambda w: w, lambda held: held * 2),
    "instance": (Holder, lambda held: held.scaled(2)),
    "instance with slots": (Slotted, lambda held: held.w * 2),
    "namespace": (lambda w: types.SimpleNamespace(w=w), lambda held: held.w * 2),
    "bound method": (lambda w: Holder(w).scaled, lambda held: held(2)),
    "closure": (lambda w: lambda: w, lambda held: held() * 2),
    "partial": (lambda w: functools.partial(np.multiply, w), lambda held: held(2)),
    "dict": (lambda w: {"w": [w]}, lambda held: held["w"].append(1) or held["w"][0] * 2),
    "iterator": (itertools.repeat, lambda held: next(held) * 2),
    "fallback": (lambda w: w, refused),
    "fallback after a draw": (lambda w: w, lambda held: refused(held + RNG.random())),
    "error": (lambda w: w, lambda held: held[np.argmax(held) + 9]),
}
RNG = np.random.default_rng(0)


@pytest.mark.filterwarnings("ignore::fusejit.FallbackWarning")
@pytest.mark.parametrize(("hold", "use"), HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("as_argument", [True, False], ids=["argument", "global"])
def test_what_a_call_used_is_freed_by_reference_counting(hold, use, as_argument, no_collector):
    w = np.ones(3)
    world, reference = {"held": hold(w), "use": use}, weakref.ref(w)
    f = fusejit.jit(use if as_argument else eval("lambda: use(held)", world))
    for _ in range(3):
        outcome(f, *[world["held"]] * as_argument)
    del w, world["held"]
    assert reference() is None


@pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="only the collector frees code there"
)
def test_a_call_that_is_traced_leaves_no_cycle(no_collector):
    counter = itertools.count()
    f = strict_jit(lambda x: np.exp(x[1:] + next(counter) % 1).sum())
    f(np.ones(3))
    gc.collect()
    f(np.ones(3))
    assert gc.collect() == 0


def memory_of(action):
    """The bytes that stay allocated, and the most that were."""
    gc.collect()
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def test_arrays_made_inside_are_not_kept_for_every_size():
    f = strict_jit(lambda x: (x * np.linspace(0, 1, x.size)).sum())
    f(np.ones(499_999))
    kept, _ = memory_of(lambda: [f(np.ones(500_000 + k // 3)) for k in range(45)])
    assert kept < 5 * 4_000_000
    assert traces_of(lambda: f(np.ones(500_014))) == 0


def test_draws_do_not_pile_up(no_collector):
    x, f = np.ones(500_000), strict_jit(lambda x: x + RNG.normal(size=x.shape))
    f(x)
    _, peak = memory_of(lambda: [f(x).size for _ in range(20)])
    assert peak < 4 * x.nbytes


def test_a_loop_over_unknown_code_holds_only_its_own_step(no_collector):
    @strict_jit
    def f(batches, sink):
        total = 0.0
        for batch in batches:
            row = [batch * 2]
            sink.put(row)
            total = total + sink.get()[0].sum()
        return total

    def run(count):
        assert f((np.ones(100_000) for _ in range(count)), queue.SimpleQueue()) == 200_000 * count

    run(2)
    assert memory_of(lambda: run(60))[1] < 10 * 800_000


def inputs_of(f, *args):
    return sum(isinstance(step, Fetch) for step in inspect_call(f, args, {}).steps)


def test_a_history_that_is_read_at_its_end_grows_with_no_new_trace():
    class Filter:
        def __init__(self):
            self.states = [np.zeros(3), np.zeros(3)]

        def step(self, x):
            if self.states:
                self.states.append(self.states[-1] * 0.5 + sum(self.states[-2:]) / len(self.states) + x)

    ours, theirs, step = Filter(), Filter(), strict_jit(Filter.step)
    assert traces_of(lambda: [step(ours, np.ones(3)) for _ in range(100)]) <= 5
    for _ in range(100):
        theirs.step(np.ones(3))
    assert_alike(ours.states, theirs.states)


TABLE = {k: np.ones(3) for k in range(4000)}


def test_one_item_of_a_large_container_costs_that_item():
    rows, holder = list(TABLE.values()), Holder({"train": TABLE})
    assert inputs_of(lambda x: x * TABLE[3], np.ones(3)) == 1
    assert inputs_of(lambda k: rows[k + 1] * TABLE.get(k) if k in TABLE else 0, 5) == 2
    assert inputs_of(lambda k: holder.w["train"][k], 5) == 1
