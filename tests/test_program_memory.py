"""What compiled programs and their caches keep alive."""

import gc
import weakref

import numpy as np
import pytest

import fusejit
from fusejit import ops
from fusejit.backends.cpu import target
from fusejit.compiler.program import Nested, Options, prepare
from fusejit.ir import Graph, Value
from fusejit.lru import RecentlyUsed

F64 = np.dtype(np.float64)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def scan(step, x):
    return fusejit.scan(lambda s, _: (step(s), s), x, length=20)[1]


PROGRAMS = {
    "kernel": lambda x: np.exp(x) * 2,
    "library_call": lambda x: np.sort(x * 2),
    "recurrence": lambda x: scan(np.sin, x),
    "tape": lambda x: scan(lambda s: s / s.sum(), x),
    "loop_in_python": lambda x: scan(np.sort, x),
    "while": lambda x: fusejit.while_loop(lambda v: v.sum() > 1, lambda v: v / 2, x),
    "cond": lambda x: fusejit.cond(x[0] > 0, np.sort, np.cumsum, x),
    "gradient": fusejit.grad(lambda x: fusejit.while_loop(lambda v: v.sum() > 1, lambda v: v / 2, x).sum()),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_warm_call_keeps_no_array_and_leaves_no_cycle(name, no_collector):
    compiled = fusejit.jit(PROGRAMS[name], strict=True)
    for _ in range(4):
        compiled(np.ones(3000))
    gc.collect()

    x = np.ones(3000)
    references = [weakref.ref(x), weakref.ref(compiled(x))]
    del x

    assert [reference() for reference in references] == [None, None]
    assert gc.collect() == 0


@pytest.mark.parametrize("runs", [0, 1])
def test_a_dropped_program_is_freed_without_the_collector(runs, backend, no_collector):
    x = Value((50,), F64)
    program = prepare(Graph([x], [x * ops.table(np.arange(50.0))]), [(1,)], Options(backend))
    array = np.ones(50)
    references = [weakref.ref(program.run(array)[0]) for _ in range(runs)]
    references += map(weakref.ref, (array, program, program.run))

    del array, program

    assert [reference() for reference in references] == [None] * len(references)


def test_the_gradient_of_a_while_loop_does_not_keep_a_program_for_every_count_of_steps():
    def loss(x, n):
        return fusejit.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, np.sort(s[1]) * 2), (0, x))[
            1
        ].sum()

    gradient = fusejit.grad(loss)
    gradient(np.arange(3.0), np.int64(1))
    gc.collect()
    before = {id(each): len(each.programs) for each in gc.get_objects() if type(each) is Nested}

    for n in range(2, 6):
        np.testing.assert_array_equal(gradient(np.arange(3.0), np.int64(n)), [2.0**n] * 3)

    hosts = [each for each in gc.get_objects() if type(each) is Nested and id(each) in before]
    assert hosts and all(len(each.programs) == before[id(each)] for each in hosts)


def test_a_program_counts_the_bytes_of_its_tables():
    x = Value((10**5,), F64)

    program = prepare(Graph([x], [x * ops.table(np.arange(1e5))]), [(1,)], Options("cpu"))

    assert 800_000 < program.nbytes < 850_000


def test_a_cache_drops_what_was_used_longest_ago_to_fit_its_bytes():
    cache = RecentlyUsed(3, most_bytes=10, measure=len)

    for word in ["aaaa", "bbbb", "aaaa", "cccc", "far too long to keep"]:
        assert cache.get(word, word.upper) == word.upper()
    assert set(cache.entries) == {"aaaa", "cccc"}

    for word in "de":
        cache.get(word, word.upper)
    assert set(cache.entries) == {"cccc", "d", "e"}


def test_dropped_machine_code_is_unloaded_by_the_next_load():
    code = target.compile_object("define void @kernel() { ret void }", target.host_target())
    target.load_object(code)
    before = len(target._linked)

    for _ in range(5):
        target.load_object(code, ["kernel"])

    assert len(target._linked) <= before
