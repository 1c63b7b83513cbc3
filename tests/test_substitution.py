"""Ordinary code that NumPy's dispatch protocols do not see runs unmodified."""

# The programs under test are strings, one to a line where they are short.
# ruff: noqa: E501

import importlib
import math
import sys
import types

import numpy as np
import pytest
from twin_worlds import Twins

import fusejit

EXPRESSIONS = """
np.asarray(x) is x, np.asanyarray(x) is x, np.array(x) is x, np.ascontiguousarray(x) is x
np.asarray(x, dtype=float), np.asarray(x, np.float32), np.array(x, ndmin=2), np.asarray(x[0]), np.array(x, int)
np.array([x[0], 1, x[2]]), np.array([[x[0], 0], [0, x[1]]], np.float32), np.array((x, x * 2)), np.array([x, [1, 2, 3]])
np.ascontiguousarray(np.outer(x, x + 1).T).strides, np.asfortranarray(np.outer(x, x)).strides, np.ascontiguousarray(x[0])
np.full(3, x[0]), np.full((2, 3), x), np.full(2, x[2], dtype=int), np.full((2, 3), x[0], order='F').strides
np.linspace(x[0], x[2], 5), np.linspace(0, x, 4, endpoint=False, axis=1), np.linspace(x[0], 7, 3, retstep=True)
np.linspace(x[0], x[0], 3), np.linspace(x[0], 9, 1), np.linspace(x[1], 9, 4, dtype=int), np.logspace(x[0], 2, 3)
np.float64(x[0]), np.float32(x), np.float32(x[0] * 2), np.int32(x[2]), np.float64([x[0], 1]), np.bool_(x[0])
float(x[0]), float(x[0]) * x.astype(np.float32), complex(x[0]), list(map(float, x)), float('2'), int('11', 2)
np.exp([x[0], x[1]]), np.add.reduce([x, x]), np.sum([x, x], axis=0), np.mean([v * v for v in x])
np.fromiter((v * 2 for v in x), float), np.asarray_chkfinite(x), np.r_[0, x, x[0]], np.c_[x, x]
np.arange(5)[np.argmax(x)], np.eye(3)[np.argsort(x)], np.array([1, 2, 3])[(x > 0).astype(int)]
np.mgrid[0:1:3j] * x, np.r_[0:3] * x, np.fft.fftfreq(3) * x, x[np.s_[1:]], np.indices((3,))[0] * x
scipy.signal.windows.hann(3) * x, scipy.special.comb(4, 2) * x, scipy.special.logsumexp(x), scipy.constants.g * x
[getattr(scipy.stats.norm, m)(x, 1, x[0]) for m in ('pdf', 'logpdf', 'cdf', 'sf', 'logcdf', 'logsf')]
scipy.stats.norm.cdf(x[0]), scipy.stats.norm.pdf(x, scale=x), scipy.stats.norm.ppf(0.9) * x
np.poly1d([1, 2])(np.arange(3)) * x, np.fromfunction(lambda i: i * x, (3,)), np.finfo(x.dtype).eps * x
math.sqrt(x[2]), math.exp(x[0]), math.log(x[2]), math.log(x[2], 3), math.atan2(x[0], 2), math.pow(x[2], x[0])
math.hypot(x[0], x[1], 2), math.erf(x[0]), math.fabs(x[1]), math.copysign(2, x[1]), math.fmod(x[1], 0.3), math.acosh(x[2])
math.isnan(x[0]), math.isfinite(x[0]), math.isclose(x[0], 0.5), math.fsum(x), math.prod(x), math.dist(x, (1, 1, 1))
math.prod(x.shape), math.pi * x, math.factorial(4) * x, math.sin(x[0]) * x.astype(np.float32), math.fsum(v for v in x)
max(x), min(x[0], x[1]), max(v * v for v in x), sum(x), sum(v for v in x), abs(x[1]), max(1, 2), max([], default=0)
isinstance(x, np.ndarray), isinstance(x[0], float), isinstance(x, (list, tuple)), isinstance(x[0], np.floating | int)
isinstance(x[0], collections.abc.Iterable), isinstance(x, np.ma.MaskedArray), isinstance(np.exp, np.ufunc), callable(x)
type(x) is np.ndarray, type(x[0]) is np.float64, type(float(x[0])) is float, type(x).__name__, type(x[0])(2)
x.dtype.type is np.float64, x.dtype == float, np.issubdtype(x.dtype, np.floating), {np.float64: 1}[x.dtype.type]
np.isscalar(x[0]), np.isscalar(x), np.iterable(x), np.iterable(x[0]), hasattr(x[0], '__len__'), hasattr(x, 'values')
functools.reduce(np.add, [x, x, x]), list(itertools.accumulate(x, operator.mul)), copy.deepcopy([x]), [*zip(x, x)]
""".strip().splitlines()


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression_gives_numpys_answer_from_one_trace(expression):
    twins = Twins(
        f"import scipy.constants, scipy.signal, scipy.special, scipy.stats\ndef f(x): return {expression}"
    )
    twins.warm()
    twins.run("x = np.array([1.5, 0.75, 1.25])")

    assert twins.traces() == 0


@pytest.mark.parametrize(
    "expression",
    [
        "int(x[2]), round(x[1]), math.floor(x[1]), math.ceil(x[0]), max(x[1], 0), min(x[0], 1.0), sorted(x)",
        "np.zeros(int(x[2])), np.arange(x[2]), np.ones((x > 0).sum()), np.eye(np.argmax(x))",
    ],
)
def test_values_that_python_needs_are_guarded(expression):
    twins = Twins(f"def f(x): return {expression}")
    twins.agree()
    twins.run("x = np.array([4.5, 0.75, 3.25])")
    twins.agree()


@pytest.mark.parametrize(
    "expression",
    [
        "np.zeros(n) + x[0], np.full(n, t), np.linspace(0, t, n), np.arange(0, t, 0.5), np.eye(n), np.fft.fftfreq(n, t)",
        "math.sqrt(t) * x, math.comb(n, 2), float(n), int(t), max(t, n), np.float32(t), np.array([t, n]), type(n) is int",
    ],
)
def test_python_numbers_as_arguments(expression):
    twins = Twins(f"def f(x, n, t): return {expression}")
    for numbers in ("3, 1.5", "4, 1.5", "3, 7.25", "3, 2"):
        twins.agree(f"f(x, {numbers})")


@pytest.mark.parametrize(
    "maker",
    [
        *(
            "np.zeros((3, 3))",
            "np.ones((3, 3), np.float32)",
            "np.empty((3, 3))",
            "np.full((3, 3), 2.0)",
            "np.eye(3)",
        ),
        *("np.ndarray((3, 3), dtype=float)", "np.array([[0.0] * 3] * 3)", "np.arange(9.0).reshape(3, 3)"),
        *("zeros((3, 3), order='F')", "np.meshgrid(*[np.arange(3.0)] * 2)[0]", "np.identity(3)"),
    ],
)
def test_new_array_takes_traced_values(maker):
    twins = Twins(
        f"""
        from numpy import zeros
        def f(x):
            out = {maker}
            out[:2] = 1
            out[2] = x
            out[0, 1:] += x[:2]
            return out
        """
    )
    twins.warm()
    assert twins.traces() == 0


def test_imports_inside_the_function_and_modules_of_the_users(tmp_path, monkeypatch):
    (tmp_path / "physics").mkdir()
    (tmp_path / "physics" / "__init__.py").write_text("")
    (tmp_path / "physics" / "units.py").write_text("SCALE = 2")
    (tmp_path / "physics" / "forces.py").write_text(
        "from numpy import array\n"
        "def push(x):\n"
        "    from .units import SCALE\n"
        "    import math, numpy.linalg as la\n"
        "    return array([math.cos(x[0]), la.norm(x)]) * SCALE\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    twins = Twins("def f(x):\n    import physics.forces\n    return physics.forces.push(x)")
    try:
        twins.warm()
        assert twins.traces() == 0
        importlib.import_module("physics.units").SCALE = 3
        twins.warm()
        assert twins.traces() == 0
    finally:
        for name in ("physics", "physics.units", "physics.forces"):
            sys.modules.pop(name, None)


def test_type_annotations_are_no_obstacle():
    twins = Twins(
        """
        import typing, numpy.typing as npt
        T, Array = typing.TypeVar('T'), npt.NDArray[np.float64]
        class Fit(typing.TypedDict):
            value: Array
        def f(x):
            def twice(v: Array, w: typing.Optional[T] = None, u: np.ndarray | float = 0) -> list[float]: return v * 2
            return Fit(value=typing.cast(Array, twice(x)))
        """
    )
    twins.warm()

    assert twins.traces() == 0


def test_class_machinery_works_and_is_not_disturbed():
    twins = Twins(
        """
        import abc, typing
        registry = []
        class Kernel(abc.ABC, typing.Generic[typing.TypeVar('T')]):
            def __init_subclass__(cls): registry.append(cls.__name__)
            @abc.abstractmethod
            def apply(self, x): ...
        class Left(Kernel):
            def apply(self, x): return super().apply(x) + 1
        class Right(Kernel):
            def apply(self, x): return np.array([x[0], x[1]])
        class Both(Left, Right):
            __match_args__ = ('k',)
            k = 3
        class Virtual: pass
        Kernel.register(Virtual)
        class Point(typing.NamedTuple):
            a: object
            def double(self): return np.array([self.a, self.a])
        both = Both()
        def f(x):
            match both:
                case Both(k): pass
            kinds = isinstance(both, Kernel), isinstance(Virtual(), Kernel), type(both) is Both, issubclass(Both, Left)
            return both.apply(x) * k, Both().apply(x), kinds, Point(x[0]).double(), Point(x)
        """
    )

    twins.warm()
    assert twins.traces() == 0
    twins.agree("registry, len(Kernel.__subclasses__()), type(f(x)[-1]) is Point")


@pytest.mark.parametrize(
    ("expression", "bad", "error"),
    [
        ("math.sqrt(x[0])", -1, ValueError),
        ("math.log(x[0])", 0, ValueError),
        ("math.exp(x[0])", 1000, OverflowError),
        ("math.sin(x[0])", math.inf, ValueError),
        ("math.pow(x[0], -1)", 0, ValueError),
        ("np.asarray_chkfinite(x)", math.nan, ValueError),
    ],
)
def test_errors_are_pythons_on_a_cached_call_too(expression, bad, error):
    twins = Twins(f"def f(x): return {expression}")
    twins.warm()
    twins.run(f"x[0] = float('{bad}')")

    for world in (twins.plain, twins.jitted):
        with pytest.raises(error):
            eval("f(x)", world)


def test_gradient_flows_through_lists_float_math_and_makers():
    def loss(p):
        turn = np.array([[math.cos(p[0]), -math.sin(p[0])], [math.sin(p[0]), math.cos(p[0])]])
        ramp = np.linspace(0, p[1], 3) + np.full(3, p[2])
        return turn[1, 0] + float(p[1]) ** 2 + ramp.sum() + max(p[1], p[2]) + np.float64(p[2])

    got = fusejit.grad(loss, backend="numpy")(np.array([0.5, 2.0, 1.0]))

    np.testing.assert_allclose(got, [math.cos(0.5), 4 + 1.5 + 1, 3 + 1], rtol=1e-14)


def test_library_function_that_would_drop_a_gradient_is_refused():
    slope = fusejit.grad(lambda t: np.arange(t, 5.0).sum(), backend="numpy")

    with pytest.raises(fusejit.TraceError, match="differentiated"):
        slope(np.float64(1.5))


@pytest.fixture
def cupy_names(monkeypatch):
    """A module with some of CuPy's names, whose functions fail if they are called."""
    cupy = types.ModuleType("cupy")
    exec("class ndarray: pass\ndef exp(x): 1 / 0\ndef get_array_module(*arrays): 1 / 0", vars(cupy))
    monkeypatch.setitem(sys.modules, "cupy", cupy)


def test_get_array_module_follows_the_arrays(cupy_names):
    twins = Twins("import cupy\ndef f(x): return cupy.get_array_module(x).array([x[0], 1])")

    assert eval("f(x)", twins.jitted).tolist() == [0.5, 1]


def test_cupy_function_on_numpy_arrays_is_refused(cupy_names):
    twins = Twins("import cupy\ndef f(x): return cupy.exp(x)")

    with pytest.raises(fusejit.TraceError, match=r"cupy\.exp would give a CuPy array"):
        eval("f(x)", twins.jitted)


@pytest.mark.gpu
def test_cupy_spellings_are_compiled():
    import cupy
    from cupyx.scipy import special

    weights, on_host = cupy.arange(3.0), np.arange(3.0)

    def f(x):
        assert isinstance(x, cupy.ndarray) and not isinstance(x, np.ndarray)
        out = cupy.get_array_module(x).zeros(3) + cupy.asarray(on_host)
        out[1:] = cupy.exp(cupy.asarray(x))[:2]
        return cupy.sum(special.erf(out) * weights) + cupy.linalg.norm(x)

    x = cupy.linspace(0, 1, 3)
    cupy.testing.assert_allclose(fusejit.jit(f, strict=True)(x), f(x), rtol=1e-14)
