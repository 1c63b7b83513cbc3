"""Threads with and without the GIL, small stacks, and forks. It needs only NumPy, llvmlite and pytest."""

import ctypes
import importlib.util
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from child_process import run_script

import fusejit
from fusejit.backends.cpu import native
from fusejit.backends.cpu.target import compile_object, host_target, load_object
from fusejit.lru import RecentlyUsed

HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
EMULATOR = pytest.param(
    "cuda-emulator",
    marks=pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="no numba-cuda"),
)

# Counts the blocks that another thread wrote to while this one held them.
ALLOCATE_REPEATEDLY = """
define i64 @clashes(ptr %malloc, ptr %free, i64 %me, i64 %times) {
entry:
  br label %again
again:
  %k = phi i64 [0, %entry], [%next, %again]
  %found = phi i64 [0, %entry], [%total, %again]
  %first = call ptr %malloc(ptr null, i64 20000)
  store volatile i64 %me, ptr %first
  %second = call ptr %malloc(ptr null, i64 20000)
  store volatile i64 0, ptr %second
  call void %free(ptr null, ptr %second, i64 20000)
  %owner = load volatile i64, ptr %first
  call void %free(ptr null, ptr %first, i64 20000)
  %is.taken = icmp ne i64 %owner, %me
  %one = zext i1 %is.taken to i64
  %total = add i64 %found, %one
  %next = add i64 %k, 1
  %more = icmp ult i64 %next, %times
  br i1 %more, label %again, label %done
done:
  ret i64 %total
}
"""


def test_the_spare_buffers_go_to_one_thread_each_without_the_gil():
    code, handler = load_object(compile_object(ALLOCATE_REPEATEDLY, host_target())), native.runtime().handler
    clashes = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(code.address("clashes"))

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda me: clashes(handler.malloc, handler.free, me, 1_000_000), [1, 2, 3, 4]))

    assert found == [0] * 4


def test_threads_that_call_one_function_each_get_their_own_result():
    scaled = fusejit.jit(lambda x, k: x * k, strict=True)

    def wrong_results(k):
        x = np.ones(4096)
        return sum(not (scaled(x, k) == k).all() for _ in range(2000 if HAS_GIL else 60_000))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(wrong_results, [2.0, 3.0, 4.0, 5.0])) == [0] * 4


def test_threads_trace_compile_and_evict_at_once():
    before, total = fusejit.stats().traces, fusejit.jit(lambda x: (x * x).sum(), strict=True)

    def is_right(lengths):
        return all(total(np.full(n, 2.0)) == 4 * n for n in lengths)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, [range(k, 400, 4) for k in range(5, 9)]))
    assert fusejit.stats().traces - before == 395


def test_a_cache_shared_by_threads_stays_right_and_bounded():
    class Key(int):
        def __hash__(self):  # in Python, so that threads switch in mid-operation
            return int(self) % 5

    cache = RecentlyUsed(8, 100, measure=lambda value: value % 30)

    def is_right(seed):
        keys = np.random.default_rng(seed).integers(0, 40, 5000).tolist()
        return all(cache.get(Key(k), lambda k=k: k) == k for k in keys)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(is_right, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert 0 < len(cache.entries) <= 8
    assert sum(entry.nbytes for entry in cache.entries.values()) <= 100


@pytest.mark.parametrize("backend", ["cpu", EMULATOR])
def test_a_thread_with_a_small_stack_compiles_and_runs_kernels_with_large_scratch(backend, tmp_path):
    script = f"""
        import threading

        def softmax(x):
            e = np.exp(x - x.max(-1, keepdims=True))
            return e / e.sum(-1, keepdims=True)

        def long_chain(x):
            for k in range(130):
                x = x * x[0, 0] + k
            return x

        rng = np.random.default_rng(0)
        cases = [
            (softmax, [rng.random((20, 16000))]),
            (lambda x: [(x * k).sum(0) for k in range(2, 15)], [rng.random((300, 2000))]),
            (lambda a, b, c: a.T + b.T * c.T + a, [rng.random((300, 300)) for _ in "abc"]),
            (long_chain, [rng.random((3, 40)) / 1e3]),
            (lambda x: fusejit.scan(lambda s, r: (s, softmax(r)), 0.0, x)[1], [rng.random((20, 16000))]),
        ]

        def work():
            for f, args in cases if {backend == "cpu"} else [(softmax, [rng.random((2, 50))])]:
                print(np.allclose(fusejit.jit(f, strict=True, backend={backend!r})(*args), f(*args)))

        threading.stack_size(128 << 10)
        thread = threading.Thread(target=work)
        thread.start(), thread.join()
    """

    printed = run_script(script, tmp_path, FUSEJIT_CACHE_DIR=str(tmp_path), FUSEJIT_NUM_THREADS="3")

    assert printed == ["True"] * (5 if backend == "cpu" else 1)


FORKING = """
    import faulthandler, os, threading, time, warnings
    from llvmlite.binding import ffi

    warnings.simplefilter("ignore", DeprecationWarning)

    def compile_something(number):
        terms = [[" * x", " + x", " - x", " / x"][number >> 2 * k & 3] for k in range(8)]
        f, x = eval("lambda x: x" + "".join(terms)), np.full(300_000, 2.0)
        return np.array_equal(fusejit.jit(f, strict=True)(x), f(x))

    def child_works(number):
        if not (child := os.fork()):
            faulthandler.dump_traceback_later(30, exit=True)
            os._exit(not compile_something(number))
        return os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.posix
def test_a_child_forked_while_another_thread_compiles_can_compile(tmp_path):
    script = f"""{FORKING}
    compile_something(0)
    threading.Thread(target=lambda: [compile_something(k) for k in range(1, 50_000)], daemon=True).start()
    print(all(time.sleep(0.003 * k) or child_works(60_000 + k) for k in range(15)), flush=True)
    os._exit(0)
    """

    assert run_script(script, tmp_path, FUSEJIT_CACHE_DIR=str(tmp_path), FUSEJIT_NUM_THREADS="2") == ["True"]


@pytest.mark.posix
def test_a_child_forked_during_any_import_of_the_first_call_can_compile(tmp_path):
    script = f"""{FORKING}
    import queue, sys

    parent, packages, seen, forked = os.getpid(), queue.SimpleQueue(), set(), threading.Semaphore(0)

    class Announcer:
        '''Has the main thread fork while a module is half imported.'''

        def __call__(self, event, arguments):
            if event == "exec" and os.getpid() == parent and arguments[0].co_name == "<module>":
                package = os.path.dirname(arguments[0].co_filename)
                if package and package not in seen:
                    seen.add(package)
                    packages.put(package)
                    forked.acquire(timeout=0.2)

    sys.addaudithook(Announcer())
    threading.Thread(target=lambda: (compile_something(1), packages.put(None))).start()
    for package in iter(packages.get, None):
        print(child_works(2) or package, flush=True)
        forked.release()
    """

    assert set(run_script(script, tmp_path)) == {"True"}


@pytest.mark.skipif(not importlib.util.find_spec("scipy"), reason="no SciPy")
@pytest.mark.posix
def test_a_child_forked_while_a_gradient_imports_scipy_can_take_it(tmp_path):
    script = f"""{FORKING}
    import sys

    gradient, a = fusejit.grad(lambda a: np.trace(np.linalg.cholesky(a))), np.eye(30)
    threading.Thread(target=gradient, args=(a,)).start()
    while "scipy.linalg" not in sys.modules:
        time.sleep(0.001)
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(30, exit=True)
        os._exit(not np.allclose(gradient(a), a / 2))
    print(os.waitpid(child, 0)[1])
    """

    assert run_script(script, tmp_path) == ["0"]


@pytest.mark.posix
def test_a_child_does_not_inherit_a_lock_that_another_thread_holds(tmp_path):
    script = f"""{FORKING}
    from fusejit import counters

    compile_something(0)
    for number, lock in enumerate([counters._lock, ffi.lib._lock], 1):
        held = threading.Event()

        def hold():
            with lock:
                held.set()
                time.sleep(0.3)

        threading.Thread(target=hold).start()
        held.wait()
        print(child_works(number), flush=True)
    """

    assert run_script(script, tmp_path) == ["True", "True"]


def test_no_property_of_the_package_computes_under_the_lock_of_python_3_11():
    locking = re.compile(r"@functools\.cached_property|from functools import .*cached_property")
    sources = Path(fusejit.__file__).parent.rglob("*.py")

    assert [path.name for path in sources if locking.search(path.read_text())] == ["forks.py"]
