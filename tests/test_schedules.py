import numpy as np
import pytest
from agreement import assert_same
from schedule_cases import CASES, arguments, expected

import fusejit


def assert_close(got, want):
    got, want = (
        [part for part in (*(r if isinstance(r, tuple) else [r]), *args) if part is not None]
        for r, args in (got, want)
    )
    assert_same(got, want)


@pytest.mark.parametrize("name", CASES)
def test_each_schedule_gives_numpys_results(name, backend):
    args = arguments(name)

    results = fusejit.jit(CASES[name][0], backend=backend, strict=True)(*args)

    assert_close((results, args), expected(name))


@pytest.mark.parametrize(
    "name", ["map", "softmax_of_128", "rows_columns_and_total", "softmax_down_columns", "transposed"]
)
def test_arrays_that_start_off_alignment_get_the_same_results(name, backend):
    args = [np.concatenate([x.flat[:1], x.ravel()])[1:].reshape(x.shape) for x in arguments(name)]
    assert all(x.ctypes.data % 16 for x in args)

    results = fusejit.jit(CASES[name][0], backend=backend, strict=True)(*args)

    assert_close((results, args), expected(name))


@pytest.mark.parametrize("shape", [(1_000_003,), (3, 300_001), (300_001, 5)])
def test_float32_sums_are_as_accurate_as_a_pairwise_sum(shape, backend):
    x, axis = np.full(shape, 0.7, np.float32), int(np.argmax(shape))

    total = fusejit.jit(lambda x: x.sum(axis), backend=backend, strict=True)(x)

    np.testing.assert_allclose(total, float(x.flat[0]) * shape[axis], rtol=1e-6)


def test_python_and_numpy_scalars_of_every_kind_reach_the_kernel(backend):
    def f(x, *scalars):
        return [x * scalar for scalar in scalars]

    args = np.arange(3, dtype=np.float32), 1.5, 2j, True, np.float16(0.25), np.int8(-3), np.complex64(1 - 1j)

    assert_same(fusejit.jit(f, backend=backend, strict=True)(*args), f(*args), exact=True)


def test_float32_division_and_square_roots_are_exact_over_the_whole_range(backend, rng):
    """In runs of like magnitude, so that whole threads and vectors take the quick path, or miss it."""
    count = 2**24 if backend == "cuda" else 2**18
    bits = rng.integers(2**32, size=(2, count // 64, 1), dtype=np.uint32) & 0xFF800000
    a, b = (
        (bits | rng.integers(2**23, size=(2, count // 64, 64), dtype=np.uint32))
        .view(np.float32)
        .reshape(2, -1)
    )
    a[: count // 2 : 5], a[1 : count // 2 : 10] = 0.0, -0.0
    b[::3] = (b[::3].view(np.uint32) | 0x7FFFFF).view(np.float32)

    def f(a, b):
        return a / b, a.reshape(-1, 64) / b[::64, None], np.sqrt(abs(b)), np.sqrt(a)

    with np.errstate(all="ignore"):
        assert_same(fusejit.jit(f, backend=backend, strict=True)(a, b), f(a, b), exact=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.int8, bool])
@pytest.mark.parametrize("shape", [(1000,), (3, 1, 70, 900)], ids=str)
def test_running_totals_on_the_cpu_are_kernels_with_numpys_bits(shape, dtype, rng):
    def f(x):
        ufuncs = (np.add, np.multiply, np.maximum, np.minimum)
        return [ufunc.accumulate(x, axis) for ufunc in ufuncs for axis in range(x.ndim)]

    x = (3 * rng.standard_normal(shape)).astype(dtype)
    x.flat[0], x.flat[-50] = -0.0, np.nan if x.dtype.kind == "f" else 1

    for layout in (x, x.T[::-1]):
        assert_same(fusejit.jit(f, strict=True)(layout), f(layout), exact=True)
    assert fusejit.explain(f, x).library_calls == []
