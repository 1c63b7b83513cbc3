"""`jit` gives what the plain function gives: types, layouts, identity and errors."""

import collections
import copy
import dataclasses
import gc
import inspect
import itertools
import math
import operator

import numpy as np
import pytest
from like_numpy import assert_same, check, check_calls, grid

import fusejit

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Layer:
    weight: np.ndarray
    scale: float
    name: str = "layer"


def test_a_first_function(backend):
    check(lambda a, b, s: (2 * a + s * b, (a > b)[::-1].T), lambda: (grid(3, 4), grid(4), 0.5), backend)


BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "lshift", "rshift", "and_", "or_", "xor"]
BINARY += ["lt", "le", "gt", "ge", "eq", "ne"]
OPERANDS = [
    *(np.array([3, 0, 1], dtype) for dtype in ("?", "i1", "u2", "i8", "u8", "f2", "f4", "f8")),
    *(True, 2, -1, 300, 2**63, 2**70, 1.5, np.float32(2), np.int8(3), np.array(2.0)),
]


def outcome(function, *args):
    try:
        with np.errstate(all="ignore"):
            return function(*args)
    except (TypeError, ValueError, ArithmeticError) as error:
        return type(error)


@pytest.mark.parametrize("name", BINARY)
def test_operators_promote_and_fail_as_numpy_does(name):
    apply = getattr(operator, name)
    compiled = fusejit.jit(lambda a, b: apply(a, b), backend="numpy", strict=True)
    for a, b in itertools.product(OPERANDS, repeat=2):
        if name == "lshift" and type(a) in (int, bool) and type(b) is int and b > 300:
            continue  # Python would try to build the number
        assert_same(outcome(compiled, a, b), outcome(apply, a, b))


@pytest.mark.parametrize("number", [300, -1, 2**70, -(2**70), 3])
def test_an_integer_constant_of_any_size_compares(number):
    check(lambda u: (u < number, number <= u, u == number), lambda: (np.array([0, 3, 255], np.uint8),))


def test_an_integer_argument_that_stops_fitting_raises_on_a_warm_call():
    add = check(lambda u, n: u + n, lambda: (np.array([1, 2], np.uint8), 7))
    with pytest.raises(OverflowError, match="300 out of bounds for uint8"):
        add(np.array([1, 2], np.uint8), 300)


def test_equal_numbers_of_different_types_are_told_apart():
    numbers = [1, 1.0, True, -0.0, 0.0, 0, False, 1 + 0j, np.float32(1), np.int8(1)] * 3
    makers = [lambda s=s: (np.array([True, False]), np.array([-0.0, 2], np.float32), s) for s in numbers]
    check_calls(lambda m, x, s: (m + s, x + s, s, s * 2), makers)


def test_new_numbers_need_no_new_trace():
    f = check(lambda x, s, n: x * (s * s + n) - n // 2, lambda: (grid(4, dtype=np.float32), 0.1, 3))
    traces = fusejit.stats().traces
    for s, n in [(0.7, 5), (1e30, -9), (math.nan, 2**40)]:
        x = grid(4, dtype=np.float32)
        with np.errstate(all="ignore"):
            assert_same(f(x, s, n), x * (s * s + n) - n // 2)
    assert fusejit.stats().traces == traces


def test_arithmetic_between_python_numbers_follows_python():
    def f(a, n):
        return (
            n**30,
            n**-1,
            a**0.5,
            divmod(a, n),
            round(a),
            round(a, 1),
            int(a),
            -n // 2,
            abs(a),
            (a > 0) is True,
        )

    check_calls(
        f, [lambda a=a, n=n: (a, n) for a, n in [(2.25, 7), (2.25, 7), (-4.75, 3), (6.5, -2), (2.0, 7)]]
    )


def test_division_by_zero_raises_or_is_caught_on_a_warm_call():
    def caught(x, s):
        try:
            return x * (1 / s)
        except ZeroDivisionError:
            return x - 1

    check_calls(caught, [lambda s=s: (grid(3), s) for s in (2.0, 4.0, 0.0, 0.0, 8.0, -0.0, 1.0)])
    uncaught = check(lambda x, s: x * (1 / s), lambda: (grid(3), 2.0))
    with pytest.raises(ZeroDivisionError):
        uncaught(grid(3), 0.0)


@pytest.mark.parametrize("kind", [float, np.float64])
def test_an_exponent_argument_takes_numpys_exact_shortcuts(kind):
    x = np.array([-np.inf, -0.0, 0.1, 1 / 3, 7.7, np.nan])
    power = fusejit.jit(lambda x, p: x**p, strict=True)
    power(x, kind(1.7)), power(x, kind(1.8))
    with np.errstate(all="ignore"):
        for p, want in [(2, x * x), (0.5, np.sqrt(x)), (-1, 1 / x), (1, x), (0, np.ones(6))] * 2:
            assert_same(power(x, kind(p)), want)


def test_squaring_bools_promotes_as_the_operator_does():
    check(lambda m: (m**2, np.power(m, 2), m**3), lambda: (np.array([True, False]),))


LAYOUTS = {
    "fortran": lambda: np.asfortranarray(grid(2, 3, 4)),
    "permuted": lambda: grid(3, 4, 2).transpose(2, 0, 1),
    "reversed": lambda: grid(2, 3, 4)[::-1, :, ::-1],
    "strided": lambda: grid(4, 3, 8)[::2, :, 1::2],
    "broadcast": lambda: np.broadcast_to(grid(3, 1), (2, 3, 4)),
    "unaligned": lambda: np.frombuffer(bytearray(b"\0" + grid(24).tobytes()), offset=1).reshape(2, 3, 4),
    "field": lambda: np.rec.fromarrays([grid(2, 3, 4), grid(2, 3, 4, dtype="f4")]).view(np.ndarray)["f0"],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_have_numpys_order_and_aliasing(layout):
    def f(x, c):
        fresh = x + 1, x * c, c[0] - x, x.copy(), np.copy(x), x.astype(np.float32), np.add(x, 1, order="F")
        flat = x.ravel(), x.ravel("K"), x.ravel("F"), x.flatten(), x.reshape(6, 4), x.reshape(4, 6, order="F")
        views = x, x.T, x[1], x[:, ::-1, None], x.mT, x[..., 0, 0], x[0, 0, 0, ...], x.diagonal(1, 1, 2)
        return fresh, flat, views, x.flags.c_contiguous, x.flags["F_CONTIGUOUS"], x.strides

    check(f, lambda: (LAYOUTS[layout](), grid(2, 3, 4)), "cpu")


def test_results_share_memory_with_one_another_as_in_numpy():
    def f(x):
        y, z = x * 2, np.zeros((2, 3))
        return y, y, y[1:], y.T, x * 2, x + 0, z, z[0], np.broadcast_to(x + 1, (2, 2, 3)), x.real, x.imag

    check(f, lambda: (grid(2, 3),))


def test_a_constant_result_is_a_new_array_in_each_call():
    f = fusejit.jit(lambda x: np.arange(3.0), strict=True)
    for _ in range(4):
        result = f(1.0)
        assert result.tolist() == [0, 1, 2]
        result += 5


def test_scalars_keep_their_kind():
    def f(x, zero_d, scalar):
        arrays = zero_d, zero_d[...], x[0, ...], np.asarray(x[0]), zero_d.copy(), zero_d.astype(np.int8)
        scalars = x[0], zero_d + 1, zero_d[()], scalar, -scalar, scalar.astype(np.int8), scalar.copy()
        return arrays, scalars, x[1].item(), x.tolist(), float(x[0]) * 2, x.astype(int).item(2), None, "text"

    check(f, lambda: (grid(3, dtype=np.float32), np.array(2.5), np.float32(3)))


def test_tracers_pass_for_the_types_that_they_stand_for():
    def f(x, s, n):
        kinds = (np.ndarray, np.floating, float, int)
        return [[isinstance(v, k) for k in kinds] + [np.isscalar(v)] for v in (x, x[0], s, n, s * n, x.sum())]

    check(f, lambda: (grid(3), 0.5, 2))


def test_array_attributes():
    def f(x):
        rows = [row * 2 for row in x]
        return x.shape, x.ndim, x.size, x.nbytes, x.dtype, len(x), np.shape(x), np.size(x, 1), rows, -2.0 in x

    check(f, lambda: (grid(2, 3),))


def test_scalars_as_text_and_beside_none():
    def f(x):
        first = x[0]
        return (
            f"{first:.2f} {first}",
            str(first),
            operator.eq(first, None),
            operator.ne(x, None),
            (float(first) < 0) is True,
        )

    check_calls(f, [lambda k=k: (grid(3) + k,) for k in (0, 0, 0, 5, 0)])


def test_an_integer_past_64_bits_makes_the_array_that_numpy_makes():
    check_calls(lambda n: np.asarray(n), [lambda n=n: (n,) for n in (1, 2, 3, 2**63, 4)])


def test_copies_and_reinterpretations():
    def f(x, z):
        return (
            copy.copy(x),
            copy.deepcopy(x),
            x.view(np.int64),
            x.astype(float, copy=False),
            z.real,
            z.imag,
            z.conj(),
        )

    check(f, lambda: (grid(3), grid(3) * (1 + 2j)))


def test_ufunc_keywords():
    def f(x, i):
        out = np.ones((2, 3), np.float32)
        np.multiply(x, 2, out=out, where=x > -1.5)
        unsafe = np.add(x, 0.5, out=np.empty(3, np.int16), casting="unsafe")
        return out, unsafe, np.add(i, i, dtype=np.int64), np.divmod(x, 2), np.add(x, [1, 2, x[0]])

    check(f, lambda: (grid(3), np.array([100, 90], np.int8)))


def test_containers_and_keywords():
    def f(tree, *, layer, power=2):
        (a, b), point = tree["pair"], tree["point"]
        return {
            "sum": [a + b, point.x * point.y],
            1: Point(a, None),
            "layer": Layer(layer.weight**power, 1.0),
        }

    compiled = fusejit.jit(f, strict=True)
    for scale in (1.0, 2.0, 3.0, 4.0, 5.0):
        tree = {"pair": [grid(2), grid(2) * scale], "point": Point(scale, grid(3)), "nothing": None}
        layer = Layer(grid(2, 2) * scale, scale)
        assert_same(compiled(tree, layer=layer), f(tree, layer=layer))
    reordered = dict(reversed(tree.items()))
    assert_same(compiled(reordered, layer=layer, power=1), f(reordered, layer=layer, power=1))


def test_other_arguments_are_told_apart_on_warm_calls():
    def f(x, how):
        if isinstance(how, slice):
            return x[how]
        return how(x) if callable(how) else x + len(str(how))

    choices = ["a", "abc", None, slice(1, None), slice(2), np.negative, np.square, np.dtype("f4"), (), b"x"]
    check_calls(f, [lambda how=how: (grid(4), how) for how in choices * 3])


def test_one_array_passed_twice_is_one_object():
    def twice():
        x = grid(3)
        return x, x

    apart = lambda: (grid(3), grid(3))
    check_calls(lambda a, b: (a * 2 if a is b else a - b, b), [apart, apart, apart, twice, twice, apart])


def test_empty_arrays():
    check(
        lambda e: (e + 1, e[:, ::-1], e.reshape(0, 6), e.T.copy(), e[None][0:0]),
        lambda: (np.zeros((3, 0)),),
        "cpu",
    )


def test_methods_docstrings_and_nesting():
    class Scaler:
        factor = 3.0

        @fusejit.jit(strict=True)
        def apply(self, x, offset=1.0):
            """Scale."""
            return self.double(x) * self.factor + offset

        @fusejit.jit
        @staticmethod
        def double(x):
            return x * 2

    scaler = Scaler()
    assert (Scaler.apply.__name__, scaler.apply.__doc__) == ("apply", "Scale.")
    assert list(inspect.signature(scaler.apply).parameters) == ["x", "offset"]
    for factor in (3.0, 3.0, 3.0, 5.0):
        scaler.factor = factor
        assert_same(scaler.apply(grid(3)), grid(3) * 2 * factor + 1)


BAD = {
    "shapes": lambda x: x + np.ones(4),
    "index": lambda x: x[2],
    "too many indices": lambda x: x[0, 0, 0],
    "float index": lambda x: x[0.5],
    "reshape": lambda x: x.reshape(4, 2),
    "axes": lambda x: x.transpose(0, 0),
    "cast": lambda x: np.add(x, 1, out=np.zeros((2, 3), int)),
    "no loop": lambda x: ~x,
    "truth": lambda x: bool(x),
    "length": lambda x: len(x[0, 0]),
    "attribute": lambda x: x.colour,
    "assignment": lambda x: operator.setitem(x.copy(), 0, x),
    "output shape": lambda x: operator.iadd(x[0].copy(), x),
    "safe cast": lambda x: x.astype(int, casting="safe"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_calls_raise_numpys_own_error(name):
    with pytest.raises(Exception) as expected:
        BAD[name](grid(2, 3))
    with pytest.raises(expected.type) as under_jit:
        fusejit.jit(BAD[name], strict=True)(grid(2, 3))
    assert str(under_jit.value) == str(expected.value)
    # A gradient has no plain function to run, so here the tracer itself must raise it.
    with pytest.raises(expected.type):
        fusejit.grad(BAD[name])(grid(2, 3))


def test_an_unknown_backend_is_refused_at_once():
    for decorate in (fusejit.jit, fusejit.grad, fusejit.value_and_grad, fusejit.vjp):
        with pytest.raises(ValueError, match=r"'cuda-emulator'.*not 'gpu'"):
            decorate(np.sum, backend="gpu")
    with pytest.raises(ValueError, match="not 'gpu'"):
        fusejit.jit(backend="gpu")


def test_tracing_leaves_the_cycle_collector_as_it_was():
    def fails(x):
        raise ZeroDivisionError

    before = gc.get_threshold()

    fusejit.jit(lambda x: x + 1, strict=True)(np.ones(3))
    with pytest.raises(ZeroDivisionError):
        fusejit.jit(fails)(np.ones(3))

    assert gc.get_threshold() == before
