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
