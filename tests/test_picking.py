"""Vectors of indices beside slices whose length changes from step to step."""

import numpy as np
import pytest
from like_python import complex_step, like_python, loops_in

import fusejit

CUBE = np.random.default_rng(0).normal(size=(9, 10, 11))
ROWS = np.array([3, -1, 3, 0, 5, 7, 1, -9, 2])
KEYS = {
    "first": lambda i, k: ([k, 2], slice(k, None)),
    "middle": lambda i, k: (slice(k), [1, k, 1], slice(None, None, -2)),
    "last": lambda i, k: (..., slice(k, None), [k, -1]),
    "beside an integer": lambda i, k: (slice(k, None), k, [0, k]),
    "parted from an integer": lambda i, k: (k, slice(k + 1), [0, k, 4]),
    "after a new axis": lambda i, k: (None, slice(k), i[:3]),
    "parted by a new axis": lambda i, k: (slice(k), 1, None, i[:3]),
    "of changing length": lambda i, k: (slice(1, 4), i[:k]),
    "of changing length, beside a slice": lambda i, k: (i[k:], slice(k, None)),
    "in a window": lambda i, k: ([k, 0], slice(k, k + 2)),
}


def program(key):
    def function(x, indices):
        x, total = x.copy(), 0.0
        for step in range(60):
            k = step % 8
            picked = x[key(indices, k)]
            total += (picked[::2] ** 2).sum() + picked.shape[0] + 100 * picked.shape[-1]
            x[key(indices, k)] = np.sin(picked[::-1]) + 0.01 * step
        return total + (x * CUBE).sum()

    return function


@pytest.mark.parametrize("name", KEYS)
def test_reads_writes_and_gradients_are_numpys(name):
    function = program(KEYS[name])
    assert loops_in(like_python(function, (CUBE, ROWS), (-CUBE, ROWS[::-1].copy()), rounds=1), CUBE, ROWS)

    gradient, direction = fusejit.grad(function)(CUBE, ROWS), np.cos(CUBE)
    want = complex_step(function, (CUBE, ROWS), 0, direction)
    np.testing.assert_allclose((gradient * direction).sum(), want, rtol=1e-9)


def test_an_index_out_of_bounds_raises_after_the_earlier_writes():
    def function(x, indices):
        for step in range(60):
            x[indices[: step // 6], step % 5 :] += 1

    like_python(function, (CUBE, ROWS), (CUBE, ROWS + 3))


def test_a_column_is_packed_only_for_a_product_that_reads_it_again_and_again():
    def copies(function):
        (kernel,) = loops_in(function, np.ones((100, 100)))
        return kernel.source.count("store double")

    def product(take):
        def function(a):
            for k in range(99):
                a[k + 1] = take(a, k)
            return a

        return function

    assert copies(product(lambda a, k: a @ a[:, k])) > copies(product(lambda a, k: a @ a[k]))


def test_no_room_is_set_aside_for_a_row_at_every_possible_index():
    def function(table, indices):
        for k in range(5):
            for count in range(k % 2, 30):
                table[indices[:count]] += 1
        return table.sum()

    table, indices = np.zeros((3, 10_000)), np.zeros(5_000_000, np.int8)

    assert fusejit.jit(function, strict=True)(table.copy(), indices) == function(table, indices)
