"""A scenario is run with a decorator that does nothing, and then with `jit`. Both runs must see the same."""

import functools
import warnings

import numpy as np

import fusejit

strict_jit = functools.partial(fusejit.jit, strict=True)


def assert_alike(got, expected, where="result"):
    message = f"{where}: jit gives {got!r}, plain gives {expected!r}"
    assert type(got) is type(expected), message
    if isinstance(expected, list | tuple):
        assert len(got) == len(expected), message
        for k, (a, b) in enumerate(zip(got, expected, strict=True)):
            assert_alike(a, b, f"{where}[{k}]")
    elif isinstance(expected, np.ndarray | np.generic | float):
        got, expected = np.asarray(got), np.asarray(expected)
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), message
        if expected.dtype.kind in "fc":
            assert np.allclose(got, expected, rtol=1e-9, atol=0, equal_nan=True), message
        else:
            assert np.array_equal(got, expected), message
    else:
        assert got == expected, message


def twin(scenario):
    assert_alike(scenario(strict_jit), scenario(lambda f: f))


def twin_with_fallback(scenario):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fusejit.FallbackWarning)
        got = scenario(fusejit.jit)
    assert any(each.category is fusejit.FallbackWarning for each in caught)
    assert_alike(got, scenario(lambda f: f))


def outcome(f, *args):
    """The result, or the name of the error."""
    try:
        return f(*args)
    except Exception as error:
        return type(error).__name__


def calls_agree(f, *args):
    def scenario(jit):
        g = jit(f)
        return [outcome(g, *args) for _ in range(4)]

    twin(scenario)


def follows_changes(build):
    """`build()` gives a function and a way to change what it reads. Three calls follow each change."""

    def scenario(jit):
        f, change = build()
        g = jit(f)
        found = [outcome(g, np.arange(1.0, 4.0)) for _ in range(3)]
        for k in (2, 3, 4):
            change(k)
            found += [outcome(g, np.arange(1.0, 4.0)) for _ in range(3)]
        return found

    twin(scenario)


def traces_of(action):
    before = fusejit.stats().traces
    action()
    return fusejit.stats().traces - before


def refused(x):
    """`x` as it is, by a way that cannot be compiled."""
    return np.array(x.data)
