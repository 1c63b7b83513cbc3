"""What cannot be compiled, and faults around a call: threads, interrupts, pickling, caches."""

import gc
import logging
import pickle
import re
import subprocess
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from like_numpy import assert_same, check, grid

import fusejit
from fusejit.transforms.dispatch import MAX_SIGNATURES
from fusejit.transforms.inspection import inspect_call


def reads_its_buffer(x):
    x += 1
    return np.array(x.data)


REFUSED_LINE = f"{__file__}:{reads_its_buffer.__code__.co_firstlineno + 2}"


def test_one_warning_names_the_line_and_later_calls_skip_tracing():
    compiled, before = fusejit.jit(reads_its_buffer), fusejit.stats()
    with pytest.warns(fusejit.FallbackWarning) as caught:
        for size in (3, 3, 3, 4):
            x = grid(size)
            assert_same((compiled(x), x), (grid(size) + 1, grid(size) + 1))
    (warning,) = caught
    assert str(warning.message).startswith(f"{REFUSED_LINE}: the attribute .data")
    assert "    return np.array(x.data)\n" in str(warning.message)
    assert warning.filename == __file__
    assert (fusejit.stats().traces - before.traces, fusejit.stats().fallbacks - before.fallbacks) == (2, 4)


def test_strict_and_gradients_raise_and_change_nothing():
    x = grid(3)
    for function in (
        fusejit.jit(reads_its_buffer, strict=True),
        fusejit.grad(lambda x: reads_its_buffer(x).sum()),
    ):
        with pytest.raises(fusejit.TraceError, match=re.escape(REFUSED_LINE)):
            function(x)
    assert_same(x, grid(3))


def test_a_refusal_that_the_function_swallows_still_fails_the_trace():
    def f(x):
        try:
            return np.frombuffer(x.data)
        except Exception:
            return x * 0

    with pytest.warns(fusejit.FallbackWarning, match="attribute .data"):
        assert_same(fusejit.jit(f)(grid(3)), grid(3))


def test_a_failed_check_that_the_function_catches_falls_back_for_that_call_only():
    def lookup(x, k):
        try:
            return x[k[0]]
        except IndexError:
            return -1

    compiled = fusejit.jit(lookup)
    with pytest.warns(fusejit.FallbackWarning, match="IndexError"):
        assert compiled(grid(3), np.array([7])) == -1
    fallbacks = fusejit.stats().fallbacks
    assert compiled(grid(3), np.array([0])) == -2
    assert fusejit.stats().fallbacks == fallbacks


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: np.ma.array([1.0, 2.0], mask=[True, False]), "MaskedArray"),
        (lambda: np.matrix([[1.0, 2.0]]), "matrix"),
        (lambda: np.array([1, 2], object), "dtype object"),
        (lambda: np.array(["a", "b"]), "dtype <U1"),
        (lambda: np.array([1, 2], "m8[s]"), "timedelta64"),
    ],
)
def test_arrays_with_other_rules_fall_back_with_the_cause(make, cause):
    with pytest.warns(fusejit.FallbackWarning, match=f"test_fallback.py:.*argument 0 .*{cause}"):
        result = fusejit.jit(lambda x: x + x)(make())
    assert (type(result), result.tolist()) == (type(make()), (make() + make()).tolist())


def test_containers_that_are_cyclic_or_huge_fall_back():
    cycle = [grid(2)]
    cycle.append(cycle)
    for argument, cause in [(cycle, "contains itself"), ([grid(2), *range(10_000)], "over 10,000")]:
        with pytest.warns(fusejit.FallbackWarning, match=cause):
            assert_same(fusejit.jit(lambda items: items[0] + 1)(argument), grid(2) + 1)


def test_arrays_on_different_devices_get_a_clear_error(monkeypatch):
    class DeviceArray:
        dtype, shape, strides = np.dtype(float), (3,), (8,)

        def __init__(self, device):
            self.device = types.SimpleNamespace(id=device)

    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(ndarray=DeviceArray))
    add = lambda a, b: a + b
    with pytest.raises(TypeError, match="argument 1 is a NumPy array, but another is on GPU 0"):
        fusejit.jit(add)(DeviceArray(0), grid(3))
    with pytest.raises(TypeError, match="argument 1 is on GPU 1, but another is on GPU 0"):
        fusejit.jit(add)(DeviceArray(0), DeviceArray(1))
    with pytest.raises(TypeError, match="backend='cpu' takes NumPy arrays"):
        fusejit.jit(add, backend="cpu")(DeviceArray(0), 1.0)


def test_an_escaped_tracer_says_so():
    def leak(x, s):
        raise LookupError(x * 2, s)

    with pytest.raises(LookupError) as caught:
        fusejit.grad(leak)(grid(3), 0.5)
    array, number = caught.value.args
    uses = [
        lambda: array + 1,
        lambda: np.asarray(array),
        lambda: array[0],
        lambda: np.sum(array),
        lambda: -number,
    ]
    for use in [*uses, lambda: fusejit.jit(np.negative)(array)]:
        with pytest.raises(fusejit.TraceError, match="escaped"):
            use()


def test_an_interrupt_while_tracing_leaves_everything_usable():
    def f(x):
        x += 1
        if x[0] > 0:
            raise KeyboardInterrupt
        return np.zeros(3) + x

    compiled, x = fusejit.jit(f, strict=True), np.ones(3)
    with pytest.raises(KeyboardInterrupt):
        compiled(x)
    assert type(np.zeros(3)) is np.ndarray
    for _ in range(3):
        assert_same(compiled(grid(3)), grid(3) + 1)


def test_eight_threads_race_the_first_calls():
    compiled = fusejit.jit(lambda x, k: x * k + 0.125 if x[0] > 3 else x - k, strict=True)
    start = threading.Barrier(8)

    def work(k):
        start.wait()
        for round in range(20):
            x = np.full(5, float((k + round) % 8))
            assert_same(compiled(x, k), compiled.__wrapped__(x, k))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)


@fusejit.jit(strict=True)
def decorated(x):
    return (x * x).sum()


def cubes(x):
    return (x * x * x).sum()


def test_compiled_functions_pickle():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    for function in (fusejit.jit(cubes), fusejit.grad(cubes), fusejit.value_and_grad(decorated, (0,))):
        want = function(grid(3))
        assert_same(pickle.loads(pickle.dumps(function))(grid(3)), want)


def python(program, stdin=b""):
    return subprocess.run(
        [sys.executable, "-c", program], input=stdin, stdout=subprocess.PIPE, check=True
    ).stdout


def test_a_notebooks_function_reaches_another_process_through_cloudpickle():
    pytest.importorskip("cloudpickle")
    pickled = python(
        "import sys, cloudpickle, fusejit\n"
        "@fusejit.jit(backend='numpy')\n"
        "def power(x, n): return x if n == 1 else x * power(x, n - 1)\n"
        "power(2.0, 3)\n"
        "sys.stdout.buffer.write(cloudpickle.dumps((power, fusejit.grad(power))))"
    )
    power, slope = pickle.loads(pickled)
    assert (power(2.0, 3), slope(2.0, 3)) == (8, 12)


def test_importing_loads_no_compiler():
    loaded = python("import sys, fusejit; print(*sys.modules)").decode().split()
    assert not {"llvmlite", "numba", "scipy", "torch", "cupy"} & set(loaded)


def test_disabling_runs_the_plain_function(monkeypatch):
    monkeypatch.setenv("FUSEJIT_DISABLE", "1")
    before = fusejit.stats()
    assert_same(fusejit.jit(reads_its_buffer, strict=True)(grid(3)), grid(3) + 1)
    assert fusejit.stats() == before
    assert_same(fusejit.grad(cubes)(grid(7)), 3 * grid(7) ** 2)
    assert fusejit.stats().compiles == before.compiles


def test_old_signatures_are_forgotten_and_no_argument_is_kept():
    compiled = check(lambda x: x + 1, lambda: (grid(1),))
    for size in range(2, MAX_SIGNATURES + 10):
        x = grid(size)
        compiled(x)
    traces, last = fusejit.stats().traces, weakref.ref(x)
    del x
    gc.collect()
    compiled(grid(1))
    assert (fusejit.stats().traces, last()) == (traces + 1, None)


def test_the_logger_says_why_each_trace_happened(caplog):
    compiled = fusejit.jit(clip_if_large, backend="numpy")
    with caplog.at_level(logging.INFO, "fusejit"):
        for x in (grid(3), grid(3), grid(3), grid(3) + 9, grid(4)):
            compiled(x)
    causes = [record.getMessage().removeprefix("trace: clip_if_large: ") for record in caplog.records]
    new = "new types or shapes of arguments"
    assert causes == [new, "checking that the second call agrees", "a new path", new]


def clip_if_large(x):
    if x[0] > 0:
        x[0] = 0
    return x * 2


def test_inspecting_a_call_changes_nothing():
    x = grid(3) + 9
    found = inspect_call(clip_if_large, (x,), {})
    assert (len(found.segments), found.fallback) == (2, None)
    assert_same(x, grid(3) + 9)
    assert inspect_call(reads_its_buffer, (x,), {}).fallback.startswith(REFUSED_LINE)


def test_names_and_keys_never_become_code():
    key = "'); raise SystemExit  # \n"
    compiled = fusejit.jit(lambda tree, **named: {key: tree[key] + named[key]}, strict=True)
    for _ in range(5):
        assert_same(compiled({key: grid(2)}, **{key: 1.0}), {key: grid(2) + 1})
