"""Draws, reads that cannot be guarded, and writes to outside objects act as in the plain function."""

# The programs under test are strings, one to a line where they are short.
# ruff: noqa: E501

import threading

import numpy as np
import pytest
from twin_worlds import Twins

import fusejit

DRAWS = {
    "generator": ("r = np.random.default_rng(0)\ndef f(x): return x + r.normal(size=x.shape)", "r.random()"),
    "generator given traced values": ("r = np.random.default_rng(0)\nf = lambda x: r.normal(x, 2) + r.permutation(x)", "r.random()"),
    "arrays shuffled in place": (
        """
        r = np.random.default_rng(0)
        def f(x):
            y, i, noise = x * 2, np.arange(3), np.empty(3)
            r.shuffle(y), r.shuffle(i), r.random(out=noise)
            return y[i] + noise
        """,
        "r.random()",
    ),
    "generator as an argument": ("r = np.random.default_rng(0)\ndef g(x, rng): return x[rng.integers(3)] + rng.random()\nf = lambda x: g(x, r)", "r.random()"),
    "SciPy given a generator": ("import scipy.stats\nr = np.random.default_rng(0)\nf = lambda x: scipy.stats.t.rvs(3, x, random_state=r)", "r.random()"),
    "bound draw": ("draw = np.random.RandomState(0).rand\ndef f(x): return x * draw(3)", "draw()"),
    "standard library generator": ("r = random.Random(0)\ndef f(x): return x * r.gauss(0, 1) + r.randint(0, 9)", "r.random()"),
}  # fmt: skip


@pytest.mark.parametrize(("program", "state"), DRAWS.values(), ids=DRAWS)
def test_a_plan_draws_anew_in_every_call(program, state):
    twins = Twins(program)
    twins.warm()
    assert twins.traces(calls=3) == 0
    twins.agree(state)


IMPURE = {
    "shuffled list": ("r, order = np.random.default_rng(0), [0, 1, 2]\ndef f(x):\n    r.shuffle(order)\n    return x[order]", "order"),
    "item of a list of lists": ("r, rows = random.Random(0), [[], []]\ndef f(x): r.choice(rows).append(x.sum())", "rows"),
    "distribution frozen inside": (
        "import scipy.stats\nr = np.random.default_rng(0)\nf = lambda x: x * scipy.stats.norm(1).rvs(random_state=r)",
        "r.random()",
    ),
    "iterator": ("it = itertools.count()\ndef f(x): return x + next(it)", "next(it)"),
    "generator of batches": ("it = (np.full(3, k) for k in range(99))\ndef f(x): return x * next(it)", "next(it)"),
    "file": ("import io\nlines = io.StringIO('1\\n2\\n3\\n4\\n5')\ndef f(x): return x * float(lines.readline())", "lines.tell()"),
    "enum with a method": (
        "it = itertools.count()\nclass E(enum.Enum):\n    A = 1\n    def g(self): return next(it)\nf = lambda x: x * E.A.g()",
        "next(it)",
    ),
    "exception with a method": (
        """
        it = itertools.count()
        class Stop(Exception):
            def __init__(self): self.k = next(it)
        def f(x):
            try: raise Stop
            except Stop as stop: return x * stop.k
        """,
        "next(it)",
    ),
    "buffer": ("b = bytearray(1)\ndef f(x):\n    b[0] += 1\n    return x * b[0]", "b"),
    "structured array": ("t = np.zeros(3, 'f8,i4')\ndef f(x):\n    t['f0'] += 1\n    return x * t['f0']", "t['f0']"),
}  # fmt: skip


@pytest.mark.parametrize(("program", "state"), IMPURE.values(), ids=IMPURE)
def test_what_cannot_be_guarded_is_traced_on_every_call(program, state):
    twins = Twins(program)

    assert twins.traces(calls=4) == 4
    twins.agree(state)


@pytest.mark.parametrize("draw", ["np.random.rand(3)", "random.random()", "scipy.stats.norm.rvs(size=3)"])
def test_process_wide_generators(draw):
    twins = Twins(f"import scipy.stats\ndef f(x): return x * {draw}")

    twins.agree(f"np.random.seed(1), random.seed(1), f(x), f(x), f(x), {draw}")


def test_clock_environment_and_files_are_read_on_every_call(tmp_path, monkeypatch):
    import os
    import time

    path = tmp_path / "scale.npy"
    readers = [
        lambda x: x * np.load(path),
        lambda x: x * float(os.environ["FUSEJIT_TEST_SCALE"]),
        lambda x: x * float(path.with_suffix(".txt").read_text()),
    ]
    compiled = [fusejit.jit(reader, backend="numpy", strict=True) for reader in readers]
    for scale in (1.0, 2.0, 3.0):
        np.save(path, [scale])
        path.with_suffix(".txt").write_text(str(scale))
        monkeypatch.setenv("FUSEJIT_TEST_SCALE", str(scale))
        assert [f(np.ones(1))[0] for f in compiled] == [scale] * 3

    now = fusejit.jit(lambda x: x + time.monotonic_ns(), backend="numpy", strict=True)
    for _ in range(3):
        assert time.monotonic_ns() <= now(np.zeros(1, np.int64))[0]


def test_generator_seeded_inside_is_a_constant_and_an_unseeded_one_is_not():
    twins = Twins("def f(x): return x + np.random.default_rng(3).normal(size=3)")
    fresh = fusejit.jit(lambda x: x + np.random.default_rng().normal(size=3), backend="numpy", strict=True)

    twins.warm()
    assert twins.traces() == 0
    assert len({fresh(np.zeros(3)).tobytes() for _ in range(3)}) == 3


def test_failed_trace_makes_each_draw_and_each_write_once():
    twins = Twins(
        """
        r, calls = np.random.default_rng(0), []
        def f(x):
            calls.append(r.random())
            return np.frombuffer((x + r.random(3)).data)
        """,
        strict=False,
    )
    with pytest.warns(fusejit.FallbackWarning):
        twins.agree()
    twins.agree("f(x), calls, r.random()")


WRITES = {
    "global counter": ("n = 0\ndef f(x):\n    global n\n    n += 1\n    return x * n", "n"),
    "global array": ("def f(x):\n    global last\n    last = x * 2\n    return last + 1", "last"),
    "nonlocal": (
        """
        def make():
            total = np.zeros(3)
            def f(x):
                nonlocal total
                total = total + x
                return total.sum()
            return f, lambda: total
        f, total = make()
        """,
        "total()",
    ),
    "captured array": ("w = np.zeros(3)\ndef f(x):\n    w[1:] += x[:2]\n    return w * 1", "w"),
    "history": ("log = []\ndef f(x):\n    log.append((float(x.sum()), x.max(), [x + 1]))\n    return len(log)", "log"),
    "dict": (
        "d = {'a': 0, 'b': np.ones(3), 'c': 1}\ndef f(x):\n    d['a'] = x * d['b']\n    d['c'] = d.pop('c') + 1\n    d[len(d)] = 0",
        "d",
    ),
    "queue and set": ("q, s = collections.deque(maxlen=2), set()\ndef f(x):\n    q.append(x * len(s))\n    s.add(len(s))", "list(q), s"),
    "list appended to and then read": (
        "log = same = []\ndef f(x):\n    log.append(x.sum())\n    last = same[-1]\n    log.append(last * len(log))",
        "log",
    ),
    "default dict": ("d = collections.defaultdict(list)\ndef f(x): d[len(d) % 2].append(x.sum())", "d, d[9]"),
    "optimiser": (
        """
        class Adam:
            made = 0
            def __init__(self): self.m, self.t, self.scratch = np.zeros(3), 0, None
            def step(self, g):
                self.t += 1
                Adam.made += 2
                self.m = 0.9 * self.m + 0.1 * g
                self.scratch = g
                del self.scratch
                self.note = Note(self.m * 2, self)
                return self.m / (1 - 0.9 ** self.t)
        class Note:
            def __init__(self, value, owner): self.value, self.owner = value, owner
        opt = Adam()
        f = opt.step
        """,
        "opt, Adam.made, opt.note.owner is opt, type(opt.note) is Note",
    ),
    "swap": ("s = types.SimpleNamespace(a=np.ones(3), b=np.zeros(3))\ndef f(x): s.a, s.b = s.b, s.a + x", "s"),
    "saved argument": ("class A: pass\na = A()\ndef f(x):\n    a.x = x\n    return x * 2", "a.x is x"),
    "cached property": (
        "class A:\n    @functools.cached_property\n    def w(self): return np.arange(3.0) * k\nk, a = 2, A()\nf = lambda x: x * a.w",
        "a",
    ),
    "mutable default": ("def g(x, seen=[]):\n    seen.append(1)\n    return x * len(seen)\nf = lambda x: g(x)", "g.__defaults__"),
    "function attribute": ("def g(): g.calls += 1\ng.calls = 0\nf = lambda x: g()", "g.calls"),
    "module attribute": ("m = types.ModuleType('m')\nm.k = 1.0\ndef f(x): m.k *= 2", "m.k"),
}  # fmt: skip


@pytest.mark.parametrize(("program", "state"), WRITES.values(), ids=WRITES)
def test_writes_reach_the_real_objects_on_every_call(program, state):
    twins = Twins(program)
    for _ in range(5):
        twins.run("x = x + 1")
        twins.agree()
        twins.agree(state)


def test_state_kept_in_an_attribute_needs_no_new_trace():
    twins = Twins(
        "class A: pass\na = A()\na.m = np.zeros(3)\ndef f(x):\n    a.m = a.m * 0.5 + x\n    return a.m"
    )

    twins.warm()
    assert twins.traces() == 0
    twins.agree("f(x) is a.m")


@pytest.mark.parametrize(
    "program",
    [
        "log = []\ndef f(x): log.append(x * 2)",
        "class A: pass\na = A()\nlog = a.log = []\ndef f(x): a.log.append(x * 2)",
        "log = []\nf = (lambda kept: lambda x: kept.append(x * 2))(log)",
    ],
)
def test_list_that_is_only_appended_to_grows_with_no_new_trace(program):
    twins = Twins(program)
    twins.warm()

    assert twins.traces(calls=3) == 0
    twins.agree("log, log[-1] is log[-2]")


def test_containers_that_become_one_see_each_others_writes():
    twins = Twins("a, b = [0], [0]\ndef f(x):\n    a[0] = 5\n    return x * b[0]")
    twins.warm()
    twins.run("a = b = [0]")
    twins.agree()


def test_returned_objects_are_real_and_new_in_each_call():
    twins = Twins(
        """
        class Fit:
            def __init__(self, v): self.v, self.notes = v, {'n': [1]}
        settings = {'k': 1}
        def f(x): return Fit(x * 2), settings, np.exp, Fit
        """
    )

    twins.agree(
        "[(r[0], type(r[0]) is r[3] is Fit, r[1] is settings, r[2] is np.exp) for r in (f(x), f(x + 1))]"
    )
    twins.agree("f(x)[0].notes is f(x)[0].notes")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("kept.append(v for v in x)", "stores in kept a generator"),
        ("options.__dict__ = {'k': x}", "replaces the __dict__ of options"),
        ("return np.trim_zeros(x)", "the view that np.trim_zeros gives"),
        ("np.zeros(3, 'f8,f8')['f0'][:] = x", "untraced code also holds"),
        ("view = np.frombuffer(w); w[0] = x[0]", "untraced code also holds"),
        ("return x * masked", "MaskedArray"),
    ],
)
def test_what_would_leak_or_differ_is_refused_by_name(body, cause):
    twins = Twins(
        "import queue\nkept, box, masked = [], queue.SimpleQueue(), np.ma.array([1.0, 2, 3], mask=[0, 1, 0])\n"
        "class Options: pass\noptions, w = Options(), np.ones(3)\n"
        f"def f(x): {body}"
    )

    with pytest.raises(fusejit.TraceError, match=cause):
        eval("f(x)", twins.jitted)
    twins.agree("kept, box.empty()")


@pytest.mark.parametrize(
    ("effect", "cause"), [("r.random()", "draws random"), ("log.append(1)", "writes to log")]
)
def test_effect_in_a_loop_body_is_refused(effect, cause):
    twins = Twins(
        f"""
        import fusejit
        r, log = np.random.default_rng(0), []
        def body(total, v):
            {effect}
            return total + v, None
        def f(x): return fusejit.while_loop(lambda t: t < 9, lambda t: body(t, 1)[0], x[0])
        """
    )

    with pytest.raises(fusejit.TraceError, match=cause):
        eval("f(x)", twins.jitted)


def test_gradient_sees_changes_and_keeps_a_log():
    log, weights = [], {"w": np.ones(2)}

    def loss(x):
        total = np.sum(x * x * weights["w"])
        log.append(total)
        return total

    slope = fusejit.grad(loss, backend="numpy")
    for w in (1.0, 2.0, 3.0):
        weights["w"][:] = w
        np.testing.assert_array_equal(slope(np.ones(2)), [2 * w, 2 * w])
    assert log == [2.0, 4.0, 6.0]
    assert {type(entry) for entry in log} == {np.float64}


def test_other_threads_see_real_objects_and_no_stand_in():
    class Model:
        pass

    seen, inside, checked = [], threading.Event(), threading.Event()

    def watch():
        inside.wait(30)
        seen.append((type(np.zeros(1)), type(model.y), Model.__subclasses__()))
        checked.set()

    def f(x):
        model.y = x * 2
        inside.set()
        checked.wait(30)

    model, watcher = Model(), threading.Thread(target=watch)
    watcher.start()
    fusejit.jit(f, backend="numpy", strict=True)(np.ones(1))
    watcher.join()

    assert seen == [(np.ndarray, np.ndarray, [])]
    assert model.y.tolist() == [2.0]
