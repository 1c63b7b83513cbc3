"""Products stay in range wherever NumPy's, which are taken in order, do."""

import math
from fractions import Fraction

import numpy as np
import pytest
from child_process import run_script
from numpy.testing import assert_allclose, assert_array_equal

import fusejit

LARGE = {"f4": 1e25, "f8": 1e200, "c8": 1e25, "c16": 1e200}


def swinging(rng, shape, dtype, axis=-1):
    """Their running products swing between huge and tiny, so runs and strides of them overflow."""
    dtype, length = np.dtype(dtype), shape[axis]
    large = LARGE[dtype.str[1:]]
    pattern = np.resize([1 / large, large, large, 1 / large], length)
    x = np.exp(rng.normal(0, 0.01, shape)) * rng.choice([-1, 1], shape)
    x = x * np.exp(1j * rng.random(shape)) if dtype.kind == "c" else x
    return np.moveaxis(np.moveaxis(x, axis, -1) * pattern, -1, axis).astype(dtype, order="C")


def assert_close(got, wanted, terms):
    assert got.dtype == wanted.dtype
    assert_allclose(got, wanted, rtol=4 * np.finfo(wanted.dtype).eps * math.sqrt(terms))


def test_a_product_of_alternating_factors_is_one(backend):
    x = np.tile([1e3, 1e-3], 20_000)

    assert_allclose(fusejit.jit(lambda x: x.prod(), strict=True, backend=backend)(x), x.prod(), rtol=1e-11)


SHAPES = [((4,), 0), ((124,), 0), ((992,), 0), ((1004,), 0), ((300_000,), 0), ((100, 4), 1), ((50, 12), 1)]
SHAPES += [((40, 2000), 1), ((2000, 40), 0), ((3, 160, 5), 1)]


@pytest.mark.parametrize("dtype", ["f4", "f8", pytest.param("c8", marks=pytest.mark.slow), "c16"])
@pytest.mark.parametrize(("shape", "axis"), SHAPES)
def test_products_along_an_axis_stay_in_range(shape, axis, dtype, rng):
    x = swinging(rng, shape, dtype, axis)

    got = fusejit.jit(lambda x: x.prod(axis), strict=True)(x)

    assert np.isfinite(got).all()
    assert_close(got, x.prod(axis), shape[axis])


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"), [((6, 100), 1, "f4"), ((6, 800), 1, "f4"), ((1200, 6), 0, "f8")]
)
def test_products_stay_in_range_in_the_emulator(shape, axis, dtype, rng):
    x = swinging(rng, shape, dtype, axis)

    got = fusejit.jit(lambda x: x.prod(axis), strict=True, backend="cuda-emulator")(x)

    assert_close(got, x.prod(axis), shape[axis])


FORMS = {
    "nanprod": lambda x: np.nanprod(np.where(np.arange(x.size) % 12 < 4, np.nan, x)),
    "where": lambda x: x.prod(where=np.arange(x.size) % 12 >= 4),
    "selection": lambda x: x[np.arange(x.size) % 12 >= 4 * (x[0] != 0)].prod(),
    "initial": lambda x: x[1:-1].prod(initial=x[0]),
    "every_axis": lambda x: x.reshape(-1, 3, 2).prod(),
    "strided": lambda x: np.stack([x, x], 1)[:, 0].prod(),
    "cumprod": np.cumprod,
    "in_a_scan": lambda x: fusejit.scan(lambda s, row: (s * row.prod(), None), x[0], x.reshape(3, -1))[0],
}


@pytest.mark.parametrize("dtype", ["f8", pytest.param("c16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_product_stays_in_range(name, dtype, rng):
    x = swinging(rng, (2400,), dtype)

    assert_close(fusejit.jit(FORMS[name], strict=True)(x), FORMS[name](x), x.size)


@pytest.mark.parametrize("length", [40, 3000])
def test_zeros_infinities_and_the_ends_of_the_range_are_numpys(length, backend):
    specials = [[0.0], [-0.0], [np.inf], [-np.inf], [np.nan], [0.0, np.inf], [0.0, -3.0], [-np.inf, -np.inf]]
    specials += [[5e-324], [5e-324, 2.0**1023], [2.0**1023, 2], [2.0**1023, 1.5], [1e-200, -1e-200], [3, -7]]
    x = np.ones((len(specials), length))
    for row, special in zip(x, specials, strict=True):
        row[7 : 7 + len(special)] = special

    got = fusejit.jit(lambda x: x.prod(1), strict=True, backend=backend)(x)

    with np.errstate(all="ignore"):
        wanted = x.prod(1)
    assert_array_equal(got, wanted)
    assert_array_equal(np.signbit(got[~np.isnan(got)]), np.signbit(wanted[~np.isnan(got)]))


def test_a_long_product_that_truly_leaves_the_range_is_zero_or_infinite():
    product = fusejit.jit(lambda x: x.prod(), strict=True)

    assert [product(np.full(3_000_001, x)) for x in (1e-300, -1e300, 0.9)] == [0, -np.inf, 0]


@pytest.mark.parametrize(("length", "kernels"), [(900, 1), (100_001, 2)])
def test_a_product_fuses_with_the_work_before_it(length, kernels):
    assert len(fusejit.explain(lambda x: np.exp(x).prod(), np.zeros(length)).kernels) == kernels


def test_a_product_does_not_depend_on_the_thread_count(tmp_path):
    script = """
        x = np.exp(np.random.default_rng(0).normal(0, 1e-3, 10**6)) * np.tile([1e100, 1e-100], 500_000)
        print(fusejit.jit(lambda x: x.prod(), strict=True)(x).hex())
    """

    (one,), (three,) = (run_script(script, tmp_path, FUSEJIT_NUM_THREADS=n) for n in "13")

    assert one == three and 0.01 < float.fromhex(one) < 100


def exact_others(x):
    factors = [Fraction(float(factor)) for factor in x]
    return np.array([float(math.prod(factors[:k] + factors[k + 1 :])) for k in range(len(x))], x.dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("length", [4, 8, 44])
@pytest.mark.parametrize("zeros", [0, 1, 2])
def test_the_gradient_of_a_product_stays_in_range(zeros, length, dtype, rng):
    x = swinging(rng, (length,), dtype)
    x[1 : 1 + zeros] = 0

    assert_close(fusejit.grad(lambda x: x.prod())(x), exact_others(x), length)


@pytest.mark.parametrize(("dtype", "axis"), [("f4", 1), ("f8", 0), ("c16", 1)])
def test_the_gradient_of_a_long_product_stays_in_range(dtype, axis, rng):
    x = np.tile([1e3, 1e-3], (3, 2500)).astype(dtype) * rng.choice([-1, 1], 5000).astype(dtype)
    x = np.moveaxis(x * 1j ** np.arange(5000) if dtype == "c16" else x, 1, axis).copy()

    _, pullback = fusejit.vjp(lambda x: x.prod(axis), x)

    wanted = np.conj(x.astype(complex).prod(axis, keepdims=True) / x)
    assert_allclose(pullback(np.ones(3, dtype))[0], wanted, rtol=5000 * np.finfo(dtype).eps)


def test_the_gradient_of_a_product_that_underflows_does_not(backend):
    x = np.array([1e-200, 1e-200, 1, 2, 3])

    assert_close(fusejit.grad(lambda x: x.prod(), backend=backend)(x), exact_others(x), 5)


def test_the_second_derivative_of_a_product_stays_in_range():
    x = np.tile([1e40, 1e-40], 20)

    row = fusejit.grad(lambda x: fusejit.grad(lambda x: x.prod())(x)[0])(x)

    assert_allclose(row, [0, *exact_others(x[1:])], rtol=1e-13)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_gradient_of_a_running_product_stays_in_range(dtype, rng):
    x = swinging(rng, (12,), dtype)

    assert_close(fusejit.grad(lambda x: np.cumprod(x)[-1])(x), exact_others(x), 12)
