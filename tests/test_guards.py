"""Nothing stale: after any change outside the function, a call gives the plain function's answer."""

# The programs under test are strings, one to a line where they are short.
# ruff: noqa: E501

import gc
import sys
import types
import weakref

import numpy as np
import pytest
from twin_worlds import Twins

import fusejit
from fusejit.backends.cpu import native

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
    "names that are not bound yet": (
        """
        def make():
            def f(x):
                with contextlib.suppress(NameError): x = x * k
                with contextlib.suppress(NameError): x = x + j
                return x
            def bind():
                nonlocal k
                k = 2
            if False: k = 1
            return f, bind
        f, bind = make()
        """,
        ["bind()", "j = 1"],
    ),
    "class and bases": (
        "class A: k = 1\nclass B: k = 2\nclass C(A): pass\nc = C()\nf = lambda x: x * c.k",
        ["C.__bases__ = (B,)", "c.__class__ = A"],
    ),
    "changing float in a key and a slice": ("k = 1.5\nf = lambda x: ({k: x}, slice(k), {k})", ["k = 2.5", "k = 3.5"]),
    "classes that bear another module's name": (
        """
        scope = {}
        exec('class A: k = 1', scope)
        A, B = scope['A'], dataclasses.make_dataclass('B', ['v'], namespace={'k': 1})
        def f(x): return B(x).v * A.k + B.k
        """,
        ["A.k = 2", "B.k = 3"],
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


def test_argument_compared_with_a_global_by_identity():
    twins = Twins("default = {'k': 1}\ndef f(x, options): return x if options is default else -x")
    twins.call = "f(x, {'k': 1})"
    twins.warm()
    assert twins.traces() == 0

    for _ in range(3):
        twins.agree("f(x, default), f(x, {'k': 1})")


def test_module_that_becomes_importable(monkeypatch):
    twins = Twins(
        "def f(x):\n    with contextlib.suppress(ImportError):\n        import optional_speedups\n        return -x\n    return x"
    )
    twins.warm()
    monkeypatch.setitem(sys.modules, "optional_speedups", types.ModuleType("optional_speedups"))

    twins.agree()


def test_bound_method_as_an_argument_needs_no_new_trace():
    twins = Twins(
        "class A:\n    k = 1\n    def g(self, x): return x * self.k\na = A()\nf = lambda x, h: h(x)",
        "f(x, a.g)",
    )
    for edit in ("", "a.k = 2", "a = A()"):
        twins.run(edit)
        twins.warm()
        assert twins.traces() == 0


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


def test_the_native_test_of_an_array_tells_every_difference():
    x = np.zeros((3, 4))
    fits = native.runtime().array_test(x.dtype, x.shape, x.strides)
    unaligned = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), 1)
    others = [
        x.view(np.int64),
        x[:2],
        x.T.copy().T,
        x[None],
        x.view(np.matrix),
        unaligned,
        x.tolist(),
        None,
        1.0,
    ]

    assert fits(x) and fits(x + 1)
    assert [fits(other) for other in others] == [False] * len(others)
