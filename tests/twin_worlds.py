"""Runs one program twice, like two notebooks: `f` is plain in one and jitted in the other."""

import textwrap

import numpy as np

import fusejit

PRELUDE = """
import collections, contextlib, copy, dataclasses, enum, functools, itertools, math, operator, random, types
from dataclasses import dataclass
import numpy as np
x = np.array([0.5, -1.25, 2.0])
"""


def assert_same(got, want, seen=()):
    """Equal in type and value all the way down. The two worlds have their own classes of the same names."""
    assert type(got).__qualname__ == type(want).__qualname__
    assert type(got).__module__ == type(want).__module__
    if id(want) in seen:
        return
    seen = (*seen, id(want))
    if isinstance(want, np.ndarray | np.generic | float | complex):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind in "fc":
            np.testing.assert_allclose(got, want, rtol=8 * np.finfo(want.dtype).eps)
            assert (np.signbit(got.real) == np.signbit(want.real))[want == 0].all()
        else:
            np.testing.assert_array_equal(got, want)
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()), seen)
    elif isinstance(want, list | tuple):
        assert len(got) == len(want)
        for ours, theirs in zip(got, want, strict=True):
            assert_same(ours, theirs, seen)
    elif hasattr(want, "__dict__") and not callable(want):
        assert_same(vars(got), vars(want), seen)
    else:
        assert repr(got) == repr(want)


class Twins:
    def __init__(self, source, call="f(x)", strict=True):
        self.call = call
        self.plain, self.jitted = ({"__name__": "notebook"} for _ in range(2))
        self.run(PRELUDE + textwrap.dedent(source))
        self.jitted["f"] = fusejit.jit(self.jitted["f"], backend="numpy", strict=strict)

    def run(self, statements):
        for world in (self.plain, self.jitted):
            exec(statements, world)

    def agree(self, expression=None):
        expression = expression or self.call
        assert_same(eval(expression, self.jitted), eval(expression, self.plain))

    def warm(self):
        """The second call with the same inputs traces too, to compare."""
        self.traces(calls=2)

    def traces(self, calls=1):
        """How many traces these calls take, each checked against the plain function."""
        before = fusejit.stats().traces
        for _ in range(calls):
            self.agree()
        return fusejit.stats().traces - before
