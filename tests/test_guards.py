"""Nothing stale: after any change outside the function, a call gives the plain function's answer."""

# The programs under test are strings, one to a line where they are short.
# ruff: noqa: E501

import gc
import threading
import weakref

import numpy as np
import pytest
from twin_worlds import Twins

import fusejit

# name: (program, edits that each change the answer)
EDITS = {
    "global": ("k = 2\ndef f(x): return x * k", ["k = 3", "k = 2.5", "k = np.float32(4)", "k = np.arange(3)"]),
    "equal constants": (
        "k = 1\ndef f(x): return (x > 0) * k, k",
        ["k = 1.0", "k = True", "k = 0.0", "k = -0.0", "k = 0", "k = False", "k = 0j", "k = float('nan')"],
    ),
    "constants in a tuple": ("k = (1, 0.0)\ndef f(x): return x * k[1], k", ["k = (1, -0.0)", "k = (True, -0.0)"]),
    "helper": (
        "def g(x): return x + 1\ndef f(x): return g(x)",
        ["def g(x): return x + 2", "g = np.sin", "g = lambda v: -v", "g = functools.partial(np.multiply, 3)"],
    ),
    "global of a helper's helper": (
        "k = 1\ndef h(x): return [v * k for v in x]\ndef g(x): return sum(v for v in h(x))\nf = lambda x: g(x)",
        ["k = 2", "def h(x): return x"],
    ),
    "swapped code": ("def g(x): return x + 1\nf = lambda x: g(x)", ["g.__code__ = (lambda x: x - 1).__code__"]),
    "defaults": (
        "w = np.ones(3)\ndef g(x, a=1, w=w, *, b=2): return x * a * w + b\nf = lambda x: g(x)",
        ["w[0] = 5", "g.__defaults__ = (4, 2)", "g.__kwdefaults__['b'] = 7"],
    ),
    "function attribute": ("def g(x): return x * getattr(g, 'k', 1)\nf = lambda x: g(x)", ["g.k = 2", "g.k = 3"]),
    "shadowed builtin": ("def f(x): return abs(x)", ["abs = np.negative", "del abs"]),
    "closure": (
        """
        def make():
            k = 1
            def put(value):
                nonlocal k
                k = value
            def power(x, n): return x * k if n == 0 else power(x, n - 1) * x
            return (lambda x: power(x, 2)), put
        f, put = make()
        """,
        ["put(2)", "put(np.ones(3))", "put(0.5)"],
    ),
    "captured array": (
        "w = np.ones(3)\ndef f(x): return x * np.exp(w).sum() + w[0]",
        ["w[0] = 2", "w += 1", "w = np.zeros(5)", "w = w.astype(np.float32) + 1", "w = np.arange(6.0)[::2]"],
    ),
    "branch on a captured array": ("w = np.ones(3)\ndef f(x): return x if w[0] > 0 else -x", ["w[0] = -1"]),
    "captured array in an untraceable function": (
        "import scipy.linalg\nA = np.eye(3)\ndef f(x): return scipy.linalg.expm(2 * A) @ x",
        ["A[0, 1] = 0.5"],
    ),
    "two names for one array": (
        "a = b = np.ones(3)\ndef f(x): return x * a + b",
        ["b = np.zeros(3)", "a = b"],
    ),
    "containers": (
        "c = {'w': [np.ones(3), 2], 'k': (1, [3])}\ndef f(x): return x * c['w'][0] * sum(c['w'][1:]) + c['k'][1][0] + len(c)",
        ["c['w'][0][1] = 4", "c['w'].append(5)", "c['k'][1][0] = 0", "c[1] = None", "c = {'k': (0, [9]), 'w': [2, 2]}"],
    ),
    "long list": ("t = list(range(100))\ndef f(x): return x * t[70]", ["t[70] = 1", "t.insert(0, 5)", "t[70] = 69.5"]),
    "other containers": (
        """
        s, q = {1}, collections.deque([1, 2], maxlen=2)
        d, n = collections.defaultdict(float, a=1.0), collections.Counter('aab')
        def f(x): return x * (2 in s) + q[0] + d['a'] + n['a'] + q.maxlen
        """,
        ["s.add(2)", "q.append(7)", "d['a'] = 3", "n.update('a')"],
    ),
    "dispatch table": (
        "k = 2\ntable = {'a': lambda x: x * k, 'b': np.exp}\ndef f(x): return table['a'](x) + table['b'](x)",
        ["k = 3", "table['b'] = np.cos"],
    ),
    "namespace": ("c = types.SimpleNamespace(k=1)\ndef f(x): return x * c.k", ["c.k = 2", "c = types.SimpleNamespace(k=5)"]),
    "module": (
        "m = types.ModuleType('m')\nexec('k = 1\\ndef g(x): return x * k', vars(m))\ndef f(x): return m.g(x) + m.k",
        ["m.k = 2", "m.g = np.sin"],
    ),
    "instance": (
        """
        class Base:
            bias = 1
            def __call__(self, x): return x * self.k + self.bias
        class Model(Base):
            def __init__(self): self.k, self._t = 2, 1
            @property
            def t(self): return self._t * scale
            def __call__(self, x): return super().__call__(x) * self.t + getattr(self, 'extra', 0)
        scale, model = 1, Model()
        def f(x): return model(x)
        """,
        [
            *("model.k = 3", "Base.bias = 2", "Model.bias = 3", "model.bias = 4", "del model.bias", "scale = 2"),
            *("model._t = 5", "model.extra = x", "Base.__call__ = lambda self, x: x", "model.__dict__ = {'_t': 9}"),
        ],
    ),
    "bound method": (
        "class A:\n    k = 1\n    def g(self, x): return x * self.k\na = A()\nf = a.g",
        ["a.k = 2", "a.k = np.ones(3)"],
    ),
    "slots": (
        """
        class A:
            __slots__ = ('k', '__hidden')
            def g(self, x): return x * self.k + getattr(self, '_A__hidden', 0)
        a = A()
        a.k = 1
        def f(x): return a.g(x)
        """,
        ["a.k = 2", "a._A__hidden = 4"],
    ),
    "frozen dataclass and named tuple": (
        """
        @dataclass(frozen=True)
        class Config:
            w: object
            def scaled(self, x): return x * self.w * k
        Pair = collections.namedtuple('Pair', 'a b')
        k, c, p = 1, Config(np.ones(3)), Pair(1, np.ones(3))
        def f(x): return dataclasses.replace(c, w=c.w + 1).scaled(x) + p.a * p._replace(a=0).b
        """,
        ["k = 2", "c.w[0] = 3", "c = Config(2.0)", "p = Pair(2, x)"],
    ),
    "class made an instance of in the trace": (
        """
        k = 1
        class Vector:
            def __init__(self, v): self.v = v * k
            def __add__(self, other): return type(self)(self.v + other.v)
            @classmethod
            def zero(cls): return cls(np.zeros(3))
            @staticmethod
            def unit(): return k
        def f(x): return (Vector(x) + Vector.zero()).v + Vector.unit()
        """,
        ["k = 2", "Vector.__add__ = lambda a, b: a"],
    ),
    "attribute dict": (
        """
        class Options(dict):
            def __init__(self, **items):
                super().__init__(items)
                self.__dict__ = self
        class Lazy:
            def __getattr__(self, name): return table[name]
        o, lazy, table = Options(k=1), Lazy(), {'j': 1}
        def f(x): return x * o.k + lazy.j
        """,
        ["o['k'] = 2", "o.k = 3", "table['j'] = 2"],
    ),
    "all attributes": (
        "class A: pass\na = A()\na.p, a.q = 1, 2\ndef f(x): return x * a.q, list(vars(a)), vars(copy.copy(a))",
        ["a.r = 3", "a.p = 0"],
    ),
    "decorated helpers": (
        """
        k = 1
        def twice(g):
            @functools.wraps(g)
            def wrapper(*args): return g(g(*args))
            return wrapper
        @twice
        def a(x): return x * k
        @np.errstate(all='ignore')
        def b(x): return np.asarray(x) + j
        @contextlib.contextmanager
        def c(): yield i
        @functools.singledispatch
        def d(x): return 0
        @d.register
        def _(x: np.ndarray): return x * h
        j = i = h = 1
        def f(x):
            with c() as shift: return d(b(a(x))) + shift
        """,
        ["k = 2", "j = 2", "i = 2", "h = 2", "d.register(np.ndarray, np.sin)"],
    ),
    "memoised helper": (
        "k = 1\n@functools.cache\ndef grid(n): return np.arange(n) * k\ndef f(x): return x * grid(len(x))",
        ["grid(3)[0] = 5", "k = 2; grid.cache_clear()"],
    ),
    "jitted and gradient helpers": (
        """
        import fusejit
        k = 1.0
        g = fusejit.jit(lambda x: x * k, backend='numpy')
        slope = fusejit.grad(lambda x: np.sum(x * x * k), backend='numpy')
        def f(x): return g(x) + slope(x)
        """,
        ["k = 2.0", "k = 3.0", "g = np.cos"],
    ),
    "attribute of a jitted helper": (
        "import fusejit\nk = 1\ng = fusejit.jit(lambda x: x * k)\ng.k = 1\nf = lambda x: g.__wrapped__(x) + g.k",
        ["g.k = 2", "k = 3"],
    ),
    "all attributes of a class": (
        "class C:\n    a: int = 1\n    b = 'b'\nf = lambda x: ([v for v in vars(C).values() if type(v) is int and v < 5], list(C.__annotations__))",
        ["C.a = 2", "C.c = 3"],
    ),
    "identity of containers": ("a, b = [1], [1]\ndef f(x): return x if a is b else -x", ["a = b", "a = [1]"]),
    "dtype": (
        "class A: kind = np.float32\na, kind = A(), np.float32\nf = lambda x: (x.astype(kind), kind(x), a.kind(x), kind)",
        ["kind = np.float16", "a.kind = np.float64"],
    ),
    "callback of a library": (
        "from scipy.integrate import quad\nk = 1.5\nf = lambda x: x * quad(lambda t: np.exp(-k * t), 0, 1)[0]",
        ["k = 2.5", "k = 3.5"],
    ),
    "enum": ("Mode = enum.Enum('Mode', 'A B')\nm = Mode.A\ndef f(x): return x if m is Mode.A else x * m.value", ["m = Mode.B"]),
    "class body and eval": (
        "k = 1\ndef f(x):\n    class Local:\n        j = k\n    return eval('x * k') + Local.j + globals()['k']",
        ["k = 2"],
    ),
}  # fmt: skip


@pytest.mark.parametrize(("program", "edits"), EDITS.values(), ids=EDITS)
def test_every_change_is_seen_and_nothing_else_retraces(program, edits):
    twins = Twins(program)
    for edit in ["", *edits]:
        twins.run(edit)
        twins.warm()
        assert twins.traces(calls=2) == 0, edit


@pytest.mark.parametrize(
    ("program", "edit"),
    [
        ("w = np.ones(3)\ndef f(x): return x * w", "w = w * 2"),
        ("p = {'w': [np.ones(3)]}\ndef f(x): return x * p['w'][0]", "p = {'w': [p['w'][0] + 1]}"),
        (
            "class A: pass\na = A()\na.w, a.log = np.ones(3), []\nf = lambda x: x * a.w",
            "a.w = a.w + 1; a.log.append(0)",
        ),
        ("rate = 0.5\ndef f(x): return x * math.sqrt(rate) + rate ** 2", "rate *= 0.9"),
        ("rate = np.float64(0.5)\ndef f(x): return x.astype(np.float32) * rate", "rate = rate * 0.9"),
        ("class A: k = 1.5\na = A()\na.k = 0.5\ndef f(x): return x.astype(np.float32) * a.k", "a.k += 1"),
        ("betas = (0.9, 0.99)\ndef f(x): return x * betas[0]", "betas = (betas[0] / 2, 0.99)"),
    ],
)
def test_values_that_keep_changing_stop_retracing(program, edit):
    twins = Twins(program)
    counts = []
    for _ in range(7):
        counts.append(twins.traces())
        twins.run(edit)

    assert counts[4:] == [0, 0, 0]


def test_changed_attribute_of_self_and_of_an_argument():
    class Model:
        def __init__(self, k):
            self.k = k

        @fusejit.jit(backend="numpy", strict=True)
        def apply(self, x, other):
            return x * self.k + other.k

    a, b, x = Model(1), Model(10), np.ones(2)
    for a.k, b.k in [(1, 10), (2, 10), (2, 20), (0.5, 20), (0.25, x)]:
        np.testing.assert_array_equal(a.apply(x, b), x * a.k + b.k)
        np.testing.assert_array_equal(b.apply(x, a), x * b.k + a.k)


def test_methods_of_a_dataclass_argument_are_guarded():
    twins = Twins(
        """
        @dataclass
        class State:
            v: object
            def step(self): return State(np.array([self.v[0] * k, 1.0]))
        k = 2
        def f(state): return state.step() if isinstance(state, State) else None
        """,
        call="f(State(x)), type(f(State(x))) is State",
    )
    twins.agree()
    twins.run("k = 3")
    twins.agree()


IMPURE = {
    "generator": ("r = np.random.default_rng(0)\ndef f(x): return x + r.normal(size=x.shape)", "r.random()"),
    "generator given traced values": ("r = np.random.default_rng(0)\nf = lambda x: r.normal(x, 2) + r.permutation(x)", "r.random()"),
    "shuffles": (
        """
        r, order = np.random.default_rng(0), [0, 1, 2]
        def f(x):
            y, i = x * 2, np.arange(3)
            r.shuffle(y), r.shuffle(i), r.shuffle(order)
            return y[i], x[order]
        """,
        "order",
    ),
    "bound draw": ("draw = np.random.RandomState(0).rand\ndef f(x): return x * draw(3)", "draw()"),
    "standard library generator": ("r = random.Random(0)\ndef f(x): return r.choice([x, -x, x * x]) * r.random()", "r.random()"),
    "iterator": ("it = itertools.count()\ndef f(x): return x + next(it)", "next(it)"),
    "generator of batches": ("it = (np.full(3, k) for k in range(99))\ndef f(x): return x * next(it)", "next(it)"),
    "file": ("import io\nlines = io.StringIO('1\\n2\\n3\\n4\\n5')\ndef f(x): return x * float(lines.readline())", "lines.tell()"),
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


def test_failed_trace_leaves_no_draw_and_no_write_behind():
    twins = Twins(
        """
        r, calls = np.random.default_rng(0), []
        def f(x):
            calls.append(r.random())
            return np.unique(x + r.random(3))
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


def test_argument_compared_with_a_global_by_identity():
    twins = Twins(
        "default = {'k': 1}\ndef f(x, options): return x if options is default else -x", strict=False
    )
    twins.call = "f(x, {'k': 1})"
    twins.warm()
    assert twins.traces() == 0

    with pytest.warns(fusejit.FallbackWarning, match="also an argument"):
        twins.agree("f(x, default)")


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
        ("return lambda: x", "returns f.<locals>.<lambda>"),
        ("kept.append(v for v in x)", "stores in kept a generator"),
        ("kept.append(str(x))", "text of a traced array"),
        ("return object.__subclasses__()[0]", "subclasses"),
        ("return np.errstate(all='raise')", "floating-point errors"),
        ("box.put(x)", "handed to box.put"),
        ("return x * masked", "MaskedArray"),
    ],
)
def test_what_would_leak_or_differ_is_refused_by_name(body, cause):
    twins = Twins(
        "import queue\nkept, box, masked = [], queue.SimpleQueue(), np.ma.array([1.0, 2, 3], mask=[0, 1, 0])\n"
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
        def f(x): return fusejit.scan(body, x[0], x)[0]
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


def test_other_threads_see_nothing_of_a_trace():
    class Model:
        pass

    seen, inside, checked = [], threading.Event(), threading.Event()

    def watch():
        inside.wait(30)
        seen.append((type(np.zeros(1)), vars(model).copy(), Model.__subclasses__()))
        checked.set()

    def f(x):
        model.y = x * 2
        inside.set()
        checked.wait(30)

    model, watcher = Model(), threading.Thread(target=watch)
    watcher.start()
    fusejit.jit(f, backend="numpy", strict=True)(np.ones(1))
    watcher.join()

    assert seen == [(np.ndarray, {}, [])]
    assert model.y.tolist() == [2.0]


def test_plan_does_not_keep_a_replaced_array_alive():
    twins = Twins("p = {'w': np.ones(3)}\ndef f(x): return x * p['w']")
    twins.warm()
    old = weakref.ref(twins.jitted["p"]["w"])
    twins.run("p = {'w': np.zeros(3)}")
    twins.agree()
    gc.collect()

    assert old() is None


def test_names_and_keys_never_become_code():
    twins = Twins(
        "key = '\"]; raise SystemExit #{0}'\nd = {key: 1}\nglobals()[key] = 2\nf = lambda x: x * d[key] * globals()[key]"
    )

    twins.warm()
    assert twins.traces() == 0
