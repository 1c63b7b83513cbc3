"""Comparing a compiled function with the plain one: results, their types, errors, writes and generators."""

import copy
import warnings

import numpy as np

import fusejit


def assert_same(got, want, rtol=1e-9):
    assert type(got) is type(want), f"{got!r} is a {type(got)}, not a {type(want)}"
    if isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()), rtol)
    elif isinstance(want, tuple | list):
        assert len(got) == len(want)
        for pair in zip(got, want, strict=True):
            assert_same(*pair, rtol)
    elif isinstance(want, np.random.Generator | np.random.RandomState):
        assert (got.normal(), got.random()) == (want.normal(), want.random())
    elif isinstance(want, np.ndarray | np.generic | float | complex):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(got, want, rtol * (want.dtype.kind in "fc"), rtol * 1e-2)
    elif hasattr(want, "__dict__"):
        assert_same(vars(got), vars(want), rtol)
    else:
        assert got == want


def outcome(function, arguments):
    arguments = copy.deepcopy(arguments)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        try:
            return function(*arguments), arguments
        except fusejit.TraceError:
            raise
        except (ArithmeticError, LookupError, NameError, TypeError, ValueError, AssertionError) as error:
            return type(error).__name__, arguments


def like_python(function, *argument_lists, rtol=1e-9, rounds=3):
    compiled = fusejit.jit(function, strict=True)
    for arguments in argument_lists * rounds:
        assert_same(outcome(compiled, arguments), outcome(function, arguments), rtol)
    return compiled


def loops_in(function, *arguments):
    """The kernels that are native loops. No loop may have been unrolled against the tracer's will."""
    report = fusejit.explain(function, *arguments)
    assert (report.unrolled, report.fallback) == ([], None)
    return [kernel for kernel in report.kernels if kernel.schedule.startswith("native loop")]


def complex_step(function, arguments, position, direction):
    moved = [
        np.array(x, complex) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else copy.deepcopy(x)
        for x in arguments
    ]
    moved[position] = moved[position] + 1e-30j * direction
    return np.imag(function(*moved)) * 1e30
