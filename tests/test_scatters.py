"""Scatters on threads: only writes that cannot meet are shared out, and histograms are counted so."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusejit

RANDOM = np.random.default_rng(0)
ROWS, LENGTH, BINS = 300, 2000, 7
VALUES, PLACES = RANDOM.standard_normal((ROWS, LENGTH)), RANDOM.integers(BINS, size=(ROWS, LENGTH))
ROW, COLUMN = np.ogrid[:ROWS, :LENGTH]


def is_threaded(function, *args):
    kernels = fusejit.explain(function, *args).kernels
    return any("all threads" in kernel.schedule for kernel in kernels if "scatter" in kernel.ops)


def added(index):
    def function(values, places):
        totals = np.zeros((ROWS + BINS, LENGTH + BINS))
        np.add.at(totals, index(places), values)
        return totals

    return function


@pytest.mark.parametrize(
    "index",
    [
        lambda places: (ROW, places),
        lambda places: (places, COLUMN),
        lambda places: (ROW + places, COLUMN),
        lambda places: (ROW // 2, places),
        lambda places: (places, (ROW + COLUMN) % LENGTH),
        lambda places: (slice(ROWS), places[0]),
        lambda places: (places[:, 0], slice(LENGTH)),
    ],
)
def test_additions_that_meet_are_made_in_numpys_order(index):
    function = added(index)

    assert_array_equal(fusejit.jit(function, strict=True)(VALUES, PLACES), function(VALUES, PLACES))


def test_only_rows_with_places_of_their_own_go_to_threads():
    assert is_threaded(added(lambda places: (slice(ROWS), places[0])), VALUES, PLACES)
    assert not is_threaded(added(lambda places: (places[:, 0], slice(LENGTH))), VALUES, PLACES)
    assert is_threaded(lambda x: np.histogram(x, 64, (-3, 3), weights=x)[0], VALUES)


@pytest.mark.parametrize("size", [16_383, 16_384, 50_001])
@pytest.mark.parametrize("bins", [(9,), (9, (-1.3, 0.7)), ([-2, 0.1, 0.2, 5],), (2000,)])
def test_a_long_histogram_counts_each_element_once(size, bins, backend):
    def function(x, places):
        return (
            np.histogram(x, *bins)[0],
            np.histogram(x, *bins, weights=places.astype(np.int8))[0],
            np.histogram(x, *bins, weights=places * 1j + 0.5)[0],
            np.bincount(places),
        )

    args = VALUES.ravel()[:size], PLACES.ravel()[:size]
    for got, want in zip(
        fusejit.jit(function, strict=True, backend=backend)(*args), function(*args), strict=True
    ):
        assert_array_equal(got, want, strict=True)


def test_each_weight_of_a_long_histogram_has_its_bins_gradient():
    x, edges, prices = VALUES.ravel()[:50_001], np.linspace(-1, 1, 6), np.arange(5.0) + 1

    gradient = fusejit.grad(lambda w: np.histogram(x, 5, (-1, 1), weights=w)[0] @ prices)(np.ones(x.size))

    assert_allclose(gradient, np.pad(prices, 1)[np.digitize(x, edges)], rtol=1e-15)


def test_bincount_adds_its_weights_one_by_one():
    places, weights = PLACES.ravel(), VALUES.ravel()

    assert_array_equal(fusejit.jit(np.bincount, strict=True)(places, weights), np.bincount(places, weights))
