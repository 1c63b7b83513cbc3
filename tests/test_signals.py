"""Signal handlers run inside native loops and compilations, and what they raise comes out of the call."""

import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from agreement import assert_same
from child_process import run_script
from schedule_cases import CASES, arguments, expected

import fusejit
from fusejit.backends import cache
from fusejit.backends.cpu import device, native, nest, schedule
from fusejit.compiler.program import Options, prepare
from fusejit.ir import Graph, Value
from fusejit.lru import RecentlyUsed

# Each takes a count, and would run for hours with the large one.
LOOPS = """
    def scan(step, state, n):
        return fusejit.scan(lambda s, _: (step(s), None), state, length=n)[0]

    def count_to(n, state):
        return fusejit.while_loop(lambda v: v.min() < n if v.ndim else v < n, lambda v: v + 1, state)

    def pairs(x, n):
        i = np.arange(int(n**0.5))
        return np.sin(i[:, None] * x + i)

    def plain(x, n):
        level = 0.0
        for _ in range(n):
            level = np.sin(level + x[0])
        return level

    def plain_on_threads(x, n):
        out = np.empty(len(x))
        for i in range(len(x)):
            out[i] = plain(x[i:], n)
        return out

    LOOPS = {
        "python": plain,
        "python_on_threads": plain_on_threads,
        "scan": lambda x, n: scan(np.sin, x[:4], n),
        "scan_on_threads": lambda x, n: scan(np.sin, x, n),
        "scan_in_a_nest": lambda x, n: scan(lambda s: np.sin(s / s.sum()), x[:99], n),
        "while": lambda x, n: count_to(n, x[0]),
        "while_in_a_nest": lambda x, n: count_to(n, x[:99]),
        "while_in_a_scan": lambda x, n: scan(lambda s: count_to(n, s * 0), x[0], 20),
        "long_kernel_in_a_nest": lambda x, n: scan(lambda s: pairs(s, n).max(), x[0], 20),
        "all_pairs": lambda x, n: pairs(x[0], n).sum(),
        "rows": lambda x, n: pairs(x[0], n).max(1),
        "columns": lambda x, n: pairs(x[0], n).max(0),
    }
"""


@pytest.mark.posix
def test_what_a_handler_raises_stops_any_loop_and_leaves_the_function_usable(tmp_path):
    script = f"""{LOOPS}
    import signal

    NATIVE = "_play", "NestLaunch.load.<locals>.run"

    def late(number, frame):
        if frame.f_code.co_filename == "<fusejit program>" or frame.f_code.co_qualname.endswith(NATIVE):
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, late)
    x = np.linspace(0.1, 1, 5000)
    for name, loop in LOOPS.items():
        compiled = fusejit.jit(loop, strict=True)
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        try:
            compiled(x, 10**12)
        except KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)
            print(np.allclose(compiled(x, 25), loop(x, 25)) or name)
    """

    assert run_script(script, tmp_path, FUSEJIT_NUM_THREADS="3") == ["True"] * 12


def test_ctrl_c_stops_a_long_scan(tmp_path):
    script = """
        import signal, threading

        f = fusejit.jit(lambda u, n: fusejit.scan(lambda s, _: (np.sin(s), None), u, length=n)[0])
        f(np.ones(4), 1000)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
        threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
        try:
            f(np.ones(4), 10**13)
        except KeyboardInterrupt:
            print("stopped")
    """

    assert run_script(script, tmp_path) == ["stopped"]


@pytest.mark.posix
def test_a_handler_that_returns_runs_in_mid_loop_and_the_loop_finishes(tmp_path):
    script = """
        import signal
        from fusejit.backends.cpu import native

        def softmax(x):
            e = np.exp(x - x.max(-1, keepdims=True))
            return e / e.sum(-1, keepdims=True)

        def orbit(x, n):
            return fusejit.scan(lambda s, _: (np.sin(3 * s), None), x, length=n)[0]

        def nest(x, n):
            return fusejit.scan(lambda s, _: (np.sin(s * s.sum()), None), x, length=n)[0]

        rng = np.random.default_rng(0)
        inner, rows = fusejit.jit(softmax, strict=True), rng.random((40, 3000))
        wanted, seen = inner(rows), []

        def handler(number, frame):
            if frame.f_code.co_filename.endswith(("<fusejit program>", "loop_launch.py")):
                signal.setitimer(signal.ITIMER_REAL, 0)
                seen.append(np.allclose(inner(rows), wanted, 1e-14, 0))
                signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)

        signal.signal(signal.SIGALRM, handler)
        native.runtime().variable("signal_interval").value = 1_000_000
        for f, args in [
            (orbit, (rng.random(4), 3_000_000)),
            (orbit, (rng.random(5000), 20_000)),
            (nest, (rng.random(99), 400_000)),
            (lambda a, b: softmax(np.sin(a * b)).max(1), (rng.random((9000, 1)), rng.random(5000))),
        ]:
            compiled = fusejit.jit(f, strict=True)
            undisturbed, before = compiled(*args), len(seen)
            signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
            disturbed = compiled(*args)
            signal.setitimer(signal.ITIMER_REAL, 0)
            # A loop that never polls would run the handler once, as it returns.
            print(np.array_equal(disturbed, undisturbed), len(seen) - before > 2, all(seen))
    """

    assert run_script(script, tmp_path, FUSEJIT_NUM_THREADS="3") == ["True"] * 12


SAMPLE = ["stencil", "transposed", "rows_columns_and_total", "reductions_of_columns"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.slow) for name in CASES]
)
def test_loops_that_pause_to_poll_give_the_same_bits(name, monkeypatch):
    def run():
        monkeypatch.setattr("fusejit.plans.steps._programs", RecentlyUsed(8))
        args = arguments(name)
        return fusejit.jit(CASES[name][0], strict=True)(*args), args

    usual = run()
    monkeypatch.setattr(schedule, "LONG_TASK_WORK", 0)
    monkeypatch.setattr(nest, "STRETCH_WORK", 1)
    monkeypatch.setattr(device, "generator_digest", lambda: "with the shortest stretches")
    monkeypatch.setattr(device, "_compiled", RecentlyUsed(64, 1 << 30))
    polling = run()

    assert all(variant.polls for _, variant in device._compiled.entries) and device._compiled.entries
    assert_same(polling, expected(name))
    np.testing.assert_equal(polling, usual)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Path, "read_bytes"), (Path, "write_bytes"), (cache, "is_private"), (native, "compile_object")],
)
@pytest.mark.posix
def test_a_timeout_while_compiling_comes_out_of_the_call(owner, name, monkeypatch, tmp_path):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("handlers run only on the main thread")
    real, handled = getattr(owner, name), threading.Event()

    def late(number, frame):
        handled.set()
        raise TimeoutError

    def signalling(*args):
        if not handled.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            handled.wait(1)
        return real(*args)

    fusejit.jit(lambda x: x + 1)(np.ones(3))
    monkeypatch.setenv("FUSEJIT_CACHE_DIR", str(tmp_path))
    cache.folder().mkdir(mode=0o700)
    monkeypatch.setattr(device, "_compiled", RecentlyUsed(8))
    monkeypatch.setattr(owner, name, signalling)
    value, x = Value((9,), np.dtype(float)), np.arange(9.0)
    program = prepare(Graph([value], [value * value - 1]), [(1,)], Options("cpu"))
    previous = signal.signal(signal.SIGUSR1, late)
    try:
        with pytest.raises(TimeoutError):
            program.run(x)
    finally:
        signal.signal(signal.SIGUSR1, previous)

    np.testing.assert_array_equal(program.run(x)[0], x * x - 1)
