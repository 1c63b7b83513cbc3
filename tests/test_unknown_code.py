"""Code that a trace cannot see into runs once, sees every earlier write, and gets real objects."""

import collections
import contextlib
import dataclasses
import functools
import gc
import io
import itertools
import os
import queue
import sys
import tempfile
import threading
import types

import numpy as np
import pytest
from child_process import run_script
from scenarios import (
    calls_agree,
    outcome,
    refused,
    twin,
    twin_with_fallback,
)

import fusejit
from fusejit.capture.environment import Environment


def test_an_iterator_loses_no_item_when_the_trace_fails():
    def scenario(jit):
        batches = iter([1.0, 2.0, 3.0, 4.0, 5.0])
        f = jit(lambda x: refused(x * next(batches)))
        return [f(np.arange(3.0)) for _ in range(3)]

    twin_with_fallback(scenario)


def test_a_file_is_written_once_when_the_trace_fails():
    def scenario(jit):
        file = io.StringIO()

        @jit
        def f(x):
            file.write("row\n")
            return refused(x)

        f(np.arange(3.0))
        return file.getvalue()

    twin_with_fallback(scenario)


def test_an_error_after_an_effect_is_raised_as_it_is():
    def scenario(jit):
        jobs = queue.Queue()
        for position in (0, 99, 1, 2, 0):
            jobs.put(position)
        f = jit(lambda x: x[jobs.get_nowait()] * 2)
        return [outcome(f, np.arange(3.0)) for _ in range(3)], jobs.qsize()

    twin(scenario)


def test_a_write_under_a_lock_is_made_under_it():
    def scenario(jit):
        class Totals:
            def __init__(self):
                self.lock, self.total, self.count = threading.Lock(), np.zeros(200_000), 0

            @jit
            def add(self, x):
                with self.lock:
                    self.total = self.total + x
                    self.count += 1

        totals, x = Totals(), np.ones(200_000)
        threads = [threading.Thread(target=lambda: [totals.add(x) for _ in range(50)]) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return totals.count, float(totals.total[0])

    twin(scenario)


def test_an_interpolator_sees_an_earlier_write():
    from scipy.interpolate import RegularGridInterpolator

    def scenario(jit):
        field = np.zeros(3)
        interpolator = RegularGridInterpolator((np.arange(3.0),), field)

        @jit
        def f(x):
            field[:] = x
            return interpolator([[0.5]])

        return [f(np.arange(3.0) * k) for k in (1, 2, 3, 4)]

    twin(scenario)


def test_a_sparse_matrix_sees_a_write_to_its_data():
    from scipy import sparse

    def scenario(jit):
        matrix = sparse.csr_array(np.eye(3))
        data = matrix.data

        @jit
        def f(x):
            data[:] = x
            return matrix.toarray()

        return [f(np.arange(3.0) * k) for k in (1, 2, 3, 4)]

    twin(scenario)


def test_a_generators_write_to_a_shared_buffer_is_seen():
    def scenario(jit):
        buffer = np.zeros(3)

        def reader():
            for k in itertools.count(1):
                buffer[:] = k
                yield

        frames = reader()

        @jit
        def f(x):
            before = buffer * x
            next(frames)
            return buffer * x - before

        return [f(np.ones(3)) for _ in range(4)]

    twin(scenario)


def test_a_cached_helper_sees_an_earlier_write():
    def scenario(jit):
        rates = {}

        @functools.cache
        def doubled(name):
            return 2 * rates.get(name, 0.0)

        @jit
        def f(x, name):
            rates[name] = 5.0
            return x * doubled(name)

        return [f(np.ones(2), "a") for _ in range(4)]

    twin(scenario)


def test_a_named_tuple_in_a_queue_keeps_its_class():
    Point = collections.namedtuple("Point", "total size")

    def scenario(jit):
        results = queue.Queue()
        jit(lambda x: results.put(Point(x.sum(), x.size)))(np.ones(3))
        return isinstance(results.get(), Point)

    twin(scenario)


def test_tofile_writes_in_every_call():
    def scenario(jit):
        with tempfile.TemporaryDirectory() as folder:
            path, found = os.path.join(folder, "grid.bin"), []
            f = jit(lambda x: np.arange(3.0).tofile(path) or x * 2)
            for _ in range(4):
                f(np.ones(2))
                found.append(os.path.exists(path))
                if found[-1]:
                    os.remove(path)
            return found

    twin(scenario)


def test_a_cache_keyed_by_a_dataclass_made_inside_is_asked():
    @dataclasses.dataclass(frozen=True)
    class Key:
        size: int

    def scenario(jit):
        @functools.cache
        def accumulator(key):
            return np.zeros(key.size)

        @jit
        def f(x):
            total = accumulator(Key(3))
            total += x
            return total.copy()

        return [f(np.ones(3)) for _ in range(4)]

    twin(scenario)


def test_a_context_manager_acts_as_a_decorator():
    def scenario(jit):
        mode = {"training": True}

        @contextlib.contextmanager
        def evaluating():
            mode["training"] = False
            yield
            mode["training"] = True

        @evaluating()
        def predict(x):
            return x * (0.5 if mode["training"] else 1.0)

        f = jit(lambda x: predict(x) + 1)
        return [f(np.ones(2)) for _ in range(4)]

    twin(scenario)


def test_an_object_made_inside_is_finalised_once():
    def scenario(jit):
        released = []

        class Lease:
            def __del__(self):
                released.append(1)

        f = jit(lambda x: (Lease(), x * 2)[1])
        for _ in range(4):
            f(np.ones(2))
        gc.collect()
        return len(released)

    twin(scenario)


def test_a_function_recurses_as_deep_as_without_jit():
    def scenario(jit):
        @jit
        def add_up(x, n):
            return x if n == 0 else add_up(x + 1, n - 1)

        return outcome(add_up, np.zeros(2), sys.getrecursionlimit() * 4 // 10)

    twin(scenario)


def test_a_deeply_nested_result_is_returned():
    def f(x):
        chain = None
        for k in range(210):
            chain = (x[0] + k, chain)
        return chain

    twin(lambda jit: (lambda g: [outcome(lambda: g(np.ones(1))[0]) for _ in range(4)])(jit(f)))


def test_a_runaway_recursion_still_ends():
    @fusejit.jit
    def forever(x):
        return forever(x)

    limit = sys.getrecursionlimit()
    with pytest.raises(RecursionError):
        forever(np.ones(1))
    assert sys.getrecursionlimit() == limit


def test_what_unknown_code_keeps_stays_the_same_object():
    def scenario(jit):
        box = queue.SimpleQueue()

        @jit
        def f(x):
            y, rows = x * 2, [x.sum()]
            box.put((y[1:], rows))
            y += 1
            rows.append(y)
            return y

        y = f(np.arange(3.0))
        view, rows = box.get()
        return view, np.shares_memory(view, y), rows[0], rows[1] is y

    twin(scenario)


SHARED_STATE = {
    "global": ("n = 0", "n", "global n; n += 1"),
    "cell": ("get, add = counter()", "get()", "add()"),
    "attribute": ("class C: pass\no = C(); o.n = 0", "o.n", "o.n += 1"),
    "class attribute": ("class C: n = 0", "C.n", "C.n += 1"),
    "item": ("d = {'n': 0}", "d['n']", "d['n'] += 1"),
    "whole list": ("items = []", "sum(items)", "items.append(1)"),
}


@pytest.mark.parametrize("kind", SHARED_STATE)
def test_what_another_thread_writes_just_before_a_wait_is_seen_after_it(kind, monkeypatch):
    def counter():
        n = 0

        def add():
            nonlocal n
            n += 1

        return lambda: n, add

    setup, read, write = SHARED_STATE[kind]
    world = {"__name__": "world", "counter": counter, "wait": threading.Semaphore(2).acquire}
    exec(f"{setup}\ndef work(): {write}", world)
    exec(f"def f(x): return [(x * {read}, wait())[0] for _ in range(2)] + [x * {read}]", world)
    commit = Environment.commit
    # The other thread gets its turn at the worst moment: after the read, as the wait begins.
    monkeypatch.setattr(Environment, "commit", lambda *args: (commit(*args), world["work"]()))

    assert np.ravel(fusejit.jit(world["f"], strict=True)(np.ones(1))).tolist() == [0, 1, 2]


def test_a_closure_handed_to_a_thread_pool_shares_its_variables():
    from concurrent.futures import ThreadPoolExecutor

    def f(x):
        y, calls = x * 2, 0

        def work(k):
            nonlocal calls
            calls += 1
            y[k] += calls
            return y.sum()

        with ThreadPoolExecutor(1) as pool:
            sums = list(pool.map(work, range(3)))
        return y * calls, sums

    calls_agree(f, np.arange(3.0))


def test_every_kind_of_state_is_read_afresh():
    def scenario(jit):
        module = types.ModuleType("state")
        module.k, module.rows, count = 1.0, [1.0], 1.0

        class Model:
            scale = 1.0

        model = Model()
        model.w = np.ones(2)

        def changes():
            nonlocal count
            while True:
                module.k, Model.scale, count, model.w = module.k * 2, Model.scale + 1, count + 3, model.w * 5
                module.rows.append(module.k)
                yield

        steps = changes()

        @jit
        def f(x):
            read = lambda: x * module.k + sum(module.rows) + module.rows[-1] * count + model.w * model.scale
            before = read()
            module.k += 1
            next(steps)
            return before, read()

        return [f(np.ones(2)) for _ in range(3)]

    twin(scenario)


def test_a_gradient_goes_through_a_progress_bar_and_a_buffer_that_is_refilled():
    from tqdm import tqdm

    buffer, history = np.zeros(2), []

    def batches():
        for k in itertools.cycle((1.0, 2.0, 4.0)):
            buffer[:] = k
            yield

    source = batches()

    def loss(w):
        total = 0.0
        for weight, _ in tqdm(zip(w, range(3), strict=True), file=io.StringIO()):
            total = total + weight * weight
        return total

    def fit(w):
        total = 0.0
        for _ in range(3):
            next(source)
            total = total + (w * w * buffer).sum()
        history.append(total)
        return total

    assert fusejit.grad(loss)(np.arange(3.0)).tolist() == [0, 2, 4]
    assert fusejit.grad(fit)(np.array([1.0, 3.0])).tolist() == [14, 42]
    assert history == [70]


def after_an_effect(body):
    def scenario(jit):
        counter, log = itertools.count(), []

        @jit
        def f(x):
            x += next(counter)
            result = body(x, log)
            log.append(next(counter))
            return result

        x = np.arange(3.0)
        found = [f(x) for _ in range(2)]
        return [list(each) if isinstance(each, types.GeneratorType) else each for each in found], x, log

    return scenario


MASKED = np.ma.array([1.0, 2.0, 3.0], mask=[False, True, False])


@pytest.mark.parametrize(
    "body",
    [
        lambda x, log: (x * MASKED).filled(0),
        lambda x, log: (v * 2 for v in x * 3),
        lambda x, log: np.trim_zeros(x),
        lambda x, log: x[x > 0].sum() + refused(x)[x > 1].sum(),
        lambda x, log: fusejit.scan(lambda s, v: (log.append(v) or s + v, None), x[0], x)[0],
        lambda x, log: fusejit.scan(lambda s, v: (s + v if v > 1 else s, None), x[0], x)[0],
        lambda x, log: fusejit.grad(lambda y: (y * y * x).sum())(refused(x)),
    ],
)
def test_what_cannot_be_compiled_after_an_effect_runs_on_real_arrays(body):
    twin_with_fallback(after_an_effect(body))


def test_an_exception_after_an_effect_holds_real_values_and_the_writes_are_made():
    def scenario(jit):
        counter, state = itertools.count(), {}

        @jit
        def f(x):
            state["step"] = next(counter)
            x *= 2
            state["total"] = x.sum()
            raise LookupError(x + 1)

        x = np.ones(2)
        with pytest.raises(LookupError) as caught:
            f(x)
        return caught.value.args, x, list(state.items())

    twin(scenario)


def test_a_returned_closure_is_real():
    twin(lambda jit: [jit(lambda x: (lambda y: lambda k: y * k)(x * 2))(np.ones(2))(3) for _ in range(3)])


def test_a_function_that_deletes_a_global_runs_as_unknown_code():
    def scenario(jit):
        world = {}
        exec("def drop(x):\n    global kept\n    kept = x\n    del kept\n    return x + 1", world)
        return jit(lambda x: world["drop"](x * 2) * 3)(np.ones(2)), "kept" in world

    twin(scenario)


@pytest.mark.parametrize("call", ["f(x)", "fusejit.grad(lambda x: f(x).sum())(x)"])
@pytest.mark.posix
def test_the_exception_of_a_signal_handler_is_not_swallowed(call, tmp_path):
    script = f"""
        import signal

        def late(*args):
            raise TimeoutError

        @fusejit.jit
        def f(x):
            for _ in range(100_000):
                x = x * 1.0001
            return x

        x = np.ones(30_000)
        fusejit.jit(np.sin)(x)
        signal.signal(signal.SIGALRM, late)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            {call}
        except TimeoutError:
            print("timed-out", fusejit.stats().fallbacks)
    """
    assert run_script(script, tmp_path) == ["timed-out", "0"]
