"""Compare a jitted function with the plain one in all that a caller can observe."""

import itertools

import numpy as np

import fusejit
from fusejit.tree import flatten


def assert_same_leaf(got, want):
    assert type(got) is type(want)
    if not isinstance(want, np.ndarray | np.generic | float | complex):
        assert got == want
        return
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_array_equal(got, want)
    if want.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(got)[want == 0], np.signbit(want)[want == 0])


def memory_order(array):
    long = [axis for axis, extent in enumerate(array.shape) if extent > 1 and array.size]
    return sorted(long, key=lambda axis: -abs(array.strides[axis]))


def assert_same(got, want):
    """Values bit for bit, types, memory order, writeability, and which arrays are or overlap which."""
    (got, got_structure), (want, want_structure) = flatten(got), flatten(want)
    assert got_structure == want_structure
    for ours, theirs in zip(got, want, strict=True):
        assert_same_leaf(ours, theirs)
    arrays = [(ours, theirs) for ours, theirs in zip(got, want, strict=True) if type(theirs) is np.ndarray]
    for ours, theirs in arrays:
        assert memory_order(ours) == memory_order(theirs)
        assert ours.flags.writeable == theirs.flags.writeable
    for (a, c), (b, d) in itertools.combinations(arrays, 2):
        assert (a is b, np.shares_memory(a, b)) == (c is d, np.shares_memory(c, d))


def check_calls(function, makers, backend="numpy"):
    """One jitted function, called on the arguments of each maker in turn."""
    compiled = fusejit.jit(function, backend=backend, strict=True)
    for make in makers:
        ours, theirs = make(), make()
        with np.errstate(all="ignore"):
            assert_same((compiled(*ours), ours), (function(*theirs), theirs))
    return compiled


def check(function, make, backend="numpy"):
    """The first two calls trace. The third must run the plan, and traces nothing."""
    compiled = check_calls(function, [make, make], backend)
    traces = fusejit.stats().traces
    ours, theirs = make(), make()
    with np.errstate(all="ignore"):
        assert_same((compiled(*ours), ours), (function(*theirs), theirs))
    assert fusejit.stats().traces == traces
    return compiled


def grid(*shape, dtype=np.float64):
    return (np.arange(int(np.prod(shape))) * 0.75 - 2).astype(dtype).reshape(shape)
