"""Random programs with effects. Wherever a trace is refused, the effects are those of the plain function."""

import contextlib
import io
import itertools
import logging
import math
import random
import textwrap
import warnings

import numpy as np
import pytest
from scenarios import assert_alike

import fusejit
from fusejit.tracing import trace

WORLD = """
import itertools, logging, types, warnings
import numpy as np, fusejit

def batches():
    for k in itertools.count():
        print("batch", k, state.total, history[-1:], buffer)
        buffer[k % 3] += k
        yield np.full(3, k % 4)

rng, source, log = np.random.default_rng(1), batches(), logging.getLogger("random_effects")
state, history, buffer, calls = types.SimpleNamespace(total=0.0), [], np.zeros(3), 0
"""
PURE = [
    "y = y * 0.5 + x",
    "y = np.where(y > 1, y, buffer)[::-1]",
    "y = y - np.unique(y).mean()",
    "k = int(y.sum()) % 3",
    "y = y + x[np.argmax(y)] + y[y > 0].sum() / 8",
    "y = fusejit.grad(lambda v: (v * v * x).sum() / 4)(y)",
]
WRITES = [
    "x[k] = y[0]",
    "y += 0.25",
    "buffer[:] = buffer / 2 + y",
    "state.total = state.total + y.sum()",
    "history.append(y.min())",
    "calls += 1",
]
REPLAYED = [
    "print('y', y, calls)",
    "print(f'{y.sum():.3f} at {k}')",
    "log.warning('largest %s', y.max())",
    "warnings.warn(f'first {y[0]}')",
    "y = y + rng.integers(4, size=3)",
    "y = y.copy(); rng.shuffle(y)",
    "y = fusejit.scan(lambda s, v: (print('step', v) or s / 2 + v, None), y, x)[0]",
]
UNKNOWN = ["y = y + next(source)", "file.write(f'{y[1]}\\n')", "np.savetxt(file, y)"]
ERRORS = ["y = y + x[(abs(y) * 4).astype(int) % 4]", "assert y[0] < 3, 'large'", "y = y * (2 // (2 - k))"]


def statements(rng, kinds, count, depth=0):
    lines = []
    for _ in range(count):
        inner = lambda: textwrap.indent(statements(rng, kinds, 2, depth + 1), "    ")
        shape = rng.random() if depth < 2 else 1
        if shape < 0.12:
            lines.append(f"if y.sum() > {rng.randint(0, 5)}:\n{inner()}\nelse:\n{inner()}")
        elif shape < 0.18:
            lines.append(f"for _ in range(2):\n{inner()}")
        elif shape < 0.28:
            lines.append(f"try:\n{inner()}\n{rng.choice(['finally', 'except Exception'])}:\n{inner()}")
        else:
            lines.append(rng.choice(rng.choice(kinds)))
    return "\n".join(lines)


def program(seed):
    rng = random.Random(seed)
    kinds = [PURE, PURE, WRITES, REPLAYED, *[UNKNOWN] * (seed % 2), *[ERRORS] * (seed % 3 > 0)]
    body = f"global calls\ny, k = x * 2, 0\n{statements(rng, kinds, 6)}\nreturn y, k"
    return f"{WORLD}\ndef f(x):\n{textwrap.indent(body, '    ')}"


def events(source, decorate, before_call=lambda number: None):
    """All that five calls print, log, warn, return, raise and leave behind, in order."""
    out, found = io.StringIO(), []
    world, handler = {"file": out, "__name__": "program"}, logging.StreamHandler(out)
    exec(source, world)
    f, log = decorate(world["f"]), world["log"]
    with contextlib.redirect_stdout(out), warnings.catch_warnings(action="always"):
        warnings.simplefilter("ignore", fusejit.FallbackWarning)
        warnings.showwarning = lambda message, *where: print("warning", message, where[2])
        log.handlers, log.propagate = [handler], False
        for number, start in enumerate((0.5, 0.5, 0.75, -1.0, 2.0)):
            x = np.arange(3.0) / 2 + start
            before_call(number)
            try:
                result = f(x)
            except (IndexError, AssertionError, ZeroDivisionError) as error:
                result = type(error)
            state = [world["state"].total, list(world["history"]), world["buffer"].copy(), world["calls"]]
            found.append((out.getvalue(), result, x, state, world["rng"].random()))
    return found


def check(seed, monkeypatch):
    source, counts, limit = program(seed), [], [math.inf]
    expected, jit = events(source, lambda f: f), fusejit.jit(backend="numpy")
    count_operation = trace.Trace.count_operation

    def refusing(self):
        # A derivative has no plain form: a refusal inside one is an error with or without jit.
        has_plain_form = self.may_go_eager and not self.scopes.order
        trace.MAX_OPERATIONS = limit[0] if has_plain_form else math.inf
        counts.append(self.operations)
        count_operation(self)

    monkeypatch.setattr(trace, "MAX_OPERATIONS", math.inf)
    monkeypatch.setattr(trace.Trace, "count_operation", refusing)
    assert_alike(events(source, jit), expected, source)
    # From the first call on, and from the fourth, when a plan may have made the first effects already.
    for allowed, first in itertools.product(range(max(counts) + 1), (0, 3)):

        def set_limit(number, allowed=allowed, first=first):
            limit[0] = allowed if number >= first else math.inf

        assert_alike(events(source, jit, set_limit), expected, f"{source}\nrefused after {allowed}")


@pytest.mark.parametrize("seed", [3, 6])
def test_effects_are_the_plain_functions_wherever_the_trace_is_refused(seed, monkeypatch):
    check(seed, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2, 5, 7, 10, 11])
def test_more_programs(seed, monkeypatch):
    check(seed, monkeypatch)
