"""Index arrays and masks: reads, writes, `ufunc.at`, and what a mask must not cost."""

import numpy as np
import pytest
from agreement import as_loss, assert_calls_agree, assert_gradients_match_differences, on_each_backend

import fusejit

ALL = slice(None)


def arguments():
    rng = np.random.default_rng(5)
    return (
        rng.standard_normal((4, 5, 6)),
        np.array([3, -1, 0, 3]),
        np.array([[1], [-4]], np.int8),
        rng.random((4, 5)) < 0.5,
    )


KEYS = {
    "rows": lambda i, j, m: i,
    "list": lambda i, j, m: [2, 0, 2],
    "empty_list": lambda i, j, m: ([], 1),
    "middle": lambda i, j, m: (ALL, j),
    "last": lambda i, j, m: (..., i),
    "adjacent": lambda i, j, m: (ALL, i, j),
    "separated": lambda i, j, m: (i, slice(None, None, -2), j),
    "separated_by_integer": lambda i, j, m: (1, ALL, i),
    "separated_by_new_axis": lambda i, j, m: (ALL, i, None, j),
    "traced_integer": lambda i, j, m: (i[0], i),
    "every_axis": lambda i, j, m: (i, j, i),
    "open_mesh": lambda i, j, m: np.ix_([0, 2], [1, 3, 4]),
    "known_mask": lambda i, j, m: np.eye(4, 5, dtype=bool),
    "true": lambda i, j, m: (ALL, True),
    "mask": lambda i, j, m: m,
    "mask_on_middle": lambda i, j, m: (ALL, m[0]),
    "mask_with_integer": lambda i, j, m: (m, 2),
    "mask_apart_from_integer": lambda i, j, m: (0, None, m[0]),
    "mask_with_array": lambda i, j, m: (m[:, 0] | (i == 0), j),
    "scalar_mask": lambda i, j, m: m.any(),
    "masked_index": lambda i, j, m: (i * np.where(i >= 0, 1, 100))[i >= 0],
}


def read_and_write(name):
    def function(x, i, j, m):
        key = KEYS[name](i, j, m)
        filled, scaled, counted, added, greatest = (x.copy() for _ in range(5))
        filled[key] = 1.5
        scaled[key] *= x[key] + 2
        counted[key] = np.arange(x[key].size).reshape(x[key].shape) * x[0, 0, 0]
        np.add.at(added, key, x[key] ** 2)
        np.maximum.at(greatest, key, counted[key] * 0.01)
        return x[key], np.asfortranarray(x)[key].ravel("K"), filled, scaled, counted, added, greatest

    return function


@pytest.mark.parametrize(("name", "backend"), on_each_backend(KEYS))
def test_reads_and_writes_are_numpys(name, backend):
    function = read_and_write(name)
    assert_calls_agree(fusejit.jit(function, backend=backend, strict=True), function, arguments)


@pytest.mark.parametrize("name", KEYS)
@pytest.mark.slow
def test_gradients_of_reads_and_writes(name):
    x, *rest = arguments()
    function = read_and_write(name)
    assert_gradients_match_differences(
        as_loss(lambda x: function(x, *rest)), [x], "cpu" if name in ("rows", "mask") else "numpy"
    )


def rewritten(x, y):
    z = np.zeros_like(x)
    z[x > 0] = np.log(x[x > 0]) * y[x > 0]
    z[y < 0] += 1
    return z


def binned(x, y):
    totals, inside = np.zeros(3), (x > -1) & (x < 2)
    np.add.at(totals, (x[inside] + 1).astype(int), y[inside])
    return totals


def points_in_range(x, y):
    points = np.stack([x, y], axis=1)
    near = np.linalg.norm(points, axis=1) < 1.5
    points[near] = points[near] / np.linalg.norm(points[near], axis=1)[:, None]
    return points, points[x > 0].mean(axis=0)


WITHOUT_A_COUNT = {
    "sum": lambda x, y: np.sqrt(x[x > 0]).sum(),
    "moments": lambda x, y: (x[y > 0].mean(), np.std(x[y > 0], ddof=1), np.prod(1 + x[y > 0] / 9)),
    "extremes": lambda x, y: (x[y > 0].max(), np.min(y[x < 0] ** 2)),
    "two_selections": lambda x, y: (
        np.sum(np.where(x[y > 0] > 0, x[y > 0] / y[y > 0], 0)) + x[y > 0] @ y[y > 0]
    ),
    "centred": lambda x, y: np.sum((x[y > 0] - x[y > 0].mean()) ** 2),
    "assignment": rewritten,
    "add_at": binned,
    "rows": points_in_range,
}


@pytest.mark.parametrize("name", WITHOUT_A_COUNT)
def test_a_mask_with_another_count_traces_nothing(name, rng):
    function = WITHOUT_A_COUNT[name]
    compiled = fusejit.jit(function, strict=True)
    for _ in range(2):
        compiled(*rng.standard_normal((2, 50)))
    before = fusejit.stats().traces
    for seed in range(4):
        assert_calls_agree(
            compiled, function, lambda seed=seed: list(np.random.default_rng(seed).standard_normal((2, 50)))
        )
    assert fusejit.stats().traces == before
    assert_gradients_match_differences(
        as_loss(lambda x, y: (function(x, y), x * y)), list(rng.standard_normal((2, 50))), "numpy"
    )


def test_a_selection_is_a_copy_and_its_slices_are_views():
    def function(x):
        chosen = x[x[:, 0] > 0]
        column = chosen[:, 1]
        x += 1
        column *= 2
        chosen[0] = 7
        return chosen, column, len(chosen)

    assert_calls_agree(
        fusejit.jit(function, strict=True), function, lambda: [np.arange(12.0).reshape(4, 3) - 4]
    )


def assign(x, key, value):
    x[key] = value


@pytest.mark.parametrize(
    ("function", "good", "bad", "error"),
    [
        (lambda x, i: x[i], [0, -3], [0, 3], IndexError),
        (lambda x, i: np.take(x, i), [0, 2], [-4, 0], IndexError),
        (lambda x, i: (x[i], x)[1] + 1, [0, 2], [0, 9], IndexError),
        (lambda x, i: assign(x, i, 5), [0, 1], [0, 3], IndexError),
        (lambda x, i: np.add.at(x, i, 5), [0, 1], [0, 3], IndexError),
        (lambda x, m: assign(x, m, [7, 8]), [True, False, True], [True, True, True], ValueError),
        (lambda x, m: x[m].max(), [True, False, True], [False, False, False], ValueError),
        (lambda x, i: np.bincount(i, minlength=4), [0, 2], [0, -2], ValueError),
        (lambda x, a: np.linalg.inv(a), [[1.0, 0], [0, 1]], [[1.0, 1], [1, 1]], np.linalg.LinAlgError),
        (lambda x, a: (np.linalg.cholesky(a), x)[1] * 2, [[1.0]], [[-1.0]], np.linalg.LinAlgError),
    ],
)
def test_bad_data_raises_on_a_cached_call_and_writes_nothing(function, good, bad, error):
    compiled, x = fusejit.jit(function, strict=True), np.arange(3.0)
    for _ in range(2):
        compiled(x.copy(), np.array(good))
    with pytest.raises(error):
        compiled(x, np.array(bad))
    assert x.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "key",
    [
        lambda i: (i, i, i),
        lambda i: i * 1.0,
        lambda i: i > 0,
        lambda i: (i, i[[0, 1, 1]]),
        lambda i: [0, 5],
        lambda i: (..., i, ...),
    ],
)
def test_a_bad_key_raises_index_error(key):
    with pytest.raises(IndexError):
        fusejit.grad(lambda x, i: x[key(i)].sum())(np.ones((3, 3)), np.array([0, 1]))


@pytest.mark.parametrize("shape", [(5000,), (90, 70), (300, 3), (3, 4, 50)], ids=str)
@pytest.mark.parametrize("turned", [False, True], ids=["row-major", "column-major"])
def test_the_last_of_many_repeated_writes_wins_in_any_layout(shape, turned, backend, rng):
    def f(index, values):
        slots, rows = np.zeros(13), np.zeros((13, 20))
        slots[index] = values
        rows[index] = values[..., None] + np.arange(20)
        return slots, rows

    index, values = rng.integers(-13, 13, shape), rng.standard_normal(shape)
    if turned:
        index, values = np.asfortranarray(index), np.asfortranarray(values)
    want = f(index, values)

    for got, expected in zip(fusejit.jit(f, backend=backend, strict=True)(index, values), want, strict=True):
        np.testing.assert_array_equal(got, expected)


def test_an_assignment_by_index_is_one_scatter_on_the_cpu(rng):
    def f(x, index, values):
        x[index] = values

    report = fusejit.explain(f, np.zeros(99), rng.integers(99, size=500), rng.random(500))

    assert sum(kernel.ops.count("scatter") for kernel in report.kernels) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("length", [1, 2, 7, 64, 1001])
def test_many_values_are_searched_for_in_a_kernel(length, dtype, backend, rng):
    def f(table, values):
        return np.searchsorted(table, values), np.searchsorted(table, values, "right")

    table, values = (rng.integers(-40, 40, size).astype(dtype) for size in (length, 3000))
    if dtype == np.float32:
        table[1:2], values[:3] = np.nan, (np.nan, np.inf, -np.inf)
    table.sort()

    np.testing.assert_array_equal(
        fusejit.jit(f, backend=backend, strict=True)(table, values), f(table, values)
    )
    assert fusejit.explain(f, table, values).library_calls == []


@pytest.mark.parametrize("seed", range(40))
def test_the_repeated_write_that_stays_is_numpys_for_index_arrays_in_any_layout(seed):
    rng = np.random.default_rng(seed)
    shape = [(7,), (4, 5), (3, 4, 3), (4, 1, 3)][seed % 4]

    def laid_out(array):
        order = rng.permutation(array.ndim)
        key = tuple(slice(None, None, step) for step in rng.choice([1, -1], array.ndim))
        return array.transpose(order).copy().transpose(np.argsort(order))[key]

    def write(i, j, v, wide):
        flat, square, rows, columns = np.zeros(6), np.zeros((6, 6)), np.zeros((6, 2)), np.zeros((1, 6))
        flat[i], square[i, j // 3], rows[j], columns[:, j] = v, v, wide, v
        square[j, i[:1]] = v[..., :1]
        return flat, square, rows, columns

    given = [
        laid_out(x) for x in (*rng.integers(6, size=(2, *shape)), rng.random(shape), rng.random((*shape, 2)))
    ]

    for got, want in zip(
        fusejit.jit(write, strict=True, backend="numpy")(*given), write(*given), strict=True
    ):
        np.testing.assert_array_equal(got, want)
