"""Running totals, complex functions and derivatives, as generated kernels on a GPU."""

import itertools

import derivative_problems
import numpy as np
import pytest
from like_python import assert_same
from numpy.testing import assert_allclose, assert_array_equal

import fusejit
from fusejit.fusion import running_totals
from fusejit.ops.ufunc_calls import COMPLEX_SLOPES

CUDA = ["cuda-emulator", pytest.param("cuda", marks=pytest.mark.gpu)]


def totals(x):
    return np.cumsum(x * 2, 0) + 1, np.maximum.accumulate(x, -1), np.logical_or.accumulate(x > 7, 0)


@pytest.mark.parametrize("backend", CUDA)
@pytest.mark.parametrize(("shape", "dtype"), [((4201,), "f4"), ((70, 9), "i8"), ((3, 130), "i1")])
def test_running_totals_are_kernels(shape, dtype, backend, rng, monkeypatch):
    monkeypatch.setattr(running_totals, "FEW_ELEMENTS", 500)
    x = rng.integers(-9, 9, shape).astype(dtype)
    x.flat[-40] = np.nan if dtype == "f4" else 3
    compiled = fusejit.jit(totals, backend=backend, strict=True)

    for got, wanted in zip(compiled(x), totals(x), strict=True):
        assert_array_equal(got, wanted, strict=True)
    assert fusejit.explain(compiled, x).library_calls == []


@pytest.mark.parametrize("backend", CUDA)
def test_the_gradient_of_a_long_running_sum_runs_backwards(backend, rng):
    x, weights = rng.integers(-9, 9, (2, 4201)).astype(float)

    gradient = fusejit.grad(lambda x: np.cumsum(x) @ weights, backend=backend)(x)

    assert_array_equal(gradient, np.cumsum(weights[::-1])[::-1])


def test_a_running_sum_shares_its_last_pass_with_its_reader():
    x = np.empty(1 << 24, np.float32)

    report = fusejit.explain(lambda x: np.tanh(np.cumsum(x)), x, backend="cuda")

    assert {"sum", "tanh"} <= set(report.kernels[-1].ops) and "tanh" not in report.kernels[-2].ops
    assert report.bytes_moved < 5 * x.nbytes


@pytest.mark.parametrize("backend", CUDA)
def test_a_short_running_sum_of_numpys_floats_has_numpys_bits(backend, rng):
    x = rng.normal(size=(40, 50))

    compiled = fusejit.jit(lambda x: (np.cumsum(x, 0), np.cumprod(x, 1)), backend=backend, strict=True)

    assert_array_equal(compiled(x), (np.cumsum(x, 0), np.cumprod(x, 1)))


def true_values(name, z):
    """Three of NumPy's functions are short formulas, whose roundings and overflows are part of the result."""
    wide = z if name in ("exp2", "expm1", "log1p") else z.astype(np.clongdouble)
    return getattr(np, name)(wide).astype(z.dtype)


@pytest.mark.parametrize("backend", CUDA)
@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("name", [name for name in COMPLEX_SLOPES if name != "power"])
def test_complex_functions_are_kernels_with_numpys_values(name, dtype, backend, rng):
    function, info = getattr(np, name), np.finfo(dtype)
    edge = np.log(info.max) + 0.3
    sizes = [
        0,
        info.smallest_subnormal * 5,
        info.tiny,
        1e-9,
        0.7,
        1,
        1 + 1e-5,
        np.pi / 2,
        3,
        25,
        edge,
        999,
        info.max,
        np.inf,
    ]
    numbers = [*sizes, *[-np.float64(x) for x in sizes], np.nan]
    z = np.array([complex(*pair) for pair in itertools.product(numbers, repeat=2)], dtype)
    z = np.append(
        z, [rng.normal(size=300) + 1j * rng.normal(size=300), np.exp(1j * rng.normal(size=300))]
    ).astype(dtype)
    compiled = fusejit.jit(function, backend=backend, strict=True)

    with np.errstate(all="ignore"):
        got, wanted = compiled(z), true_values(name, z)

    assert fusejit.explain(compiled, z).library_calls == []
    finite = np.isfinite(wanted)
    error = abs(got[finite] / 4 - wanted[finite] / 4) - 4 * info.smallest_subnormal
    assert (error <= 4 * info.eps * abs(wanted[finite] / 4)).all()
    for ours, theirs in ((got.real, wanted.real), (got.imag, wanted.imag)):
        # Where a part of the argument is not finite, C99 leaves some signs open.
        signed = np.isfinite(z) & ~np.isnan(theirs) & (abs(abs(z) - 1) > 1e-3) & ((theirs == 0) | ~finite)
        assert_allclose(abs(ours[~finite]), abs(theirs[~finite]), rtol=8 * info.eps)
        assert_array_equal(np.signbit(ours[signed]), np.signbit(theirs[signed]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_a_complex_power_of_cupys_arrays_is_a_kernel(dtype, rng):
    import cupy

    z = np.array([0, 1, -1, complex(-1, -0.0), 1j, 1e-2, *rng.normal(size=(30, 2)) @ [1, 1j]], dtype)[:, None]
    w = np.array([0, 0.5, -0.5, 2 + 1j, -7, 2, *rng.normal(size=(30, 2)) @ [3, 3j]], dtype)

    def powers(z, w):
        return z**w, z**2.5, z ** (1 - 2j), 2**w

    compiled, given = fusejit.jit(powers, strict=True), (cupy.asarray(z), cupy.asarray(w))
    with np.errstate(all="ignore"):
        wanted, logs = powers(z.astype(np.clongdouble), w.astype(np.clongdouble)), np.log(z + (z == 0))

    assert fusejit.explain(compiled, *given).library_calls == []
    for ours, true, exponent in zip(
        compiled(*given), wanted, [w * logs, 2.5 * logs, (1 - 2j) * logs, w], strict=True
    ):
        assert_array_equal(np.isfinite(ours.get()), np.isfinite(true))
        assert not (abs(ours.get() - true) > 4 * np.finfo(dtype).eps * (1 + abs(exponent)) * abs(true)).any()


@pytest.mark.parametrize("backend", CUDA)
def test_the_gradient_through_complex_functions_is_made_of_kernels(backend, rng):
    def f(x):
        z = x + 0.3j
        return (np.arcsin(z) ** 3 + np.arctan(z) * np.arccosh(z) - np.log1p(z)).imag.sum()

    x, gradient = rng.normal(size=20), fusejit.grad(f, backend=backend)

    assert_allclose(gradient(x), [(f(each + 1e-6) - f(each - 1e-6)) / 2e-6 for each in x], rtol=1e-6)
    assert fusejit.explain(gradient, x).library_calls == []


@pytest.mark.parametrize("backend", CUDA)
@pytest.mark.parametrize(
    ("uses", "kernels"),
    [
        (lambda d: (d.sum(), d.max()), 3),
        (lambda d: (d.sum(), d.sum(axis=1)), 2),
        (lambda d: (d.sum(), d.sum(axis=0)), 2),
        (lambda d: (d.sum(), d.T.sum(axis=1)), 2),
        (lambda d: (d - d.max()).sum(), 1),
    ],
)
def test_totals_over_pairs_keep_no_pairs_in_memory(uses, kernels, backend, rng):
    def f(a, b):
        return uses(abs(a[:, None] - b))

    a, b = (rng.integers(-99, 99, n).astype(float) for n in (515, 601))
    compiled = fusejit.jit(f, backend=backend, strict=True)

    np.testing.assert_equal(compiled(a, b), f(a, b))
    report = fusejit.explain(compiled, a, b)
    assert (len(report.kernels), report.library_calls) == (kernels, [])
    assert report.bytes_moved < a.size * b.size


@pytest.mark.slow
@pytest.mark.parametrize("backend", CUDA)
@pytest.mark.parametrize("name", derivative_problems.problems(np, fusejit))
def test_every_derivative_problem(name, backend):
    function, args = derivative_problems.problems(np, fusejit)[name]
    args = fusejit.tree_map(lambda x: x[tuple(slice(24 if n >= 1000 else None) for n in x.shape)], args)

    got, wanted = (fusejit.jit(function, backend=each, strict=True)(*args) for each in (backend, "numpy"))

    assert_same(got, wanted)
