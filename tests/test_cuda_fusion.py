"""Running totals, complex functions and derivatives, as generated kernels on a GPU."""

import itertools

import derivative_problems
import numpy as np
import pytest
from like_python import assert_same
from numpy.testing import assert_allclose, assert_array_equal

import fusejit
from fusejit.fusion import complex_parts, running_totals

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


@pytest.mark.parametrize("backend", CUDA)
@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("name", complex_parts.FORMS)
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
        got, wanted = compiled(z), function(z.astype(np.clongdouble)).astype(dtype)

    assert fusejit.explain(compiled, z).library_calls == []
    finite = np.isfinite(wanted)
    error = abs(got[finite] / 4 - wanted[finite] / 4) - 4 * info.smallest_subnormal
    assert (error <= 4 * info.eps * abs(wanted[finite] / 4)).all()
    for ours, theirs in ((got.real, wanted.real), (got.imag, wanted.imag)):
        # Where a part of the argument is not finite, C99 leaves some signs open.
        signed = np.isfinite(z) & ~np.isnan(theirs) & (abs(abs(z) - 1) > 1e-3) & ((theirs == 0) | ~finite)
        assert_allclose(abs(ours[~finite]), abs(theirs[~finite]), rtol=8 * info.eps)
        assert_array_equal(np.signbit(ours[signed]), np.signbit(theirs[signed]))


@pytest.mark.slow
@pytest.mark.parametrize("backend", CUDA)
@pytest.mark.parametrize("name", derivative_problems.problems(np, fusejit))
def test_every_derivative_problem(name, backend):
    function, args = derivative_problems.problems(np, fusejit)[name]
    args = fusejit.tree_map(lambda x: x[tuple(slice(24 if n >= 1000 else None) for n in x.shape)], args)

    got, wanted = (fusejit.jit(function, backend=each, strict=True)(*args) for each in (backend, "numpy"))

    assert_same(got, wanted)
