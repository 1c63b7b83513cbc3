"""Small programs, one for each form that a native loop can take."""

import collections
import dataclasses
import itertools
import math

import numpy as np
import pytest

import fusejit

X = np.random.default_rng(0).normal(size=400)
GRID = np.random.default_rng(1).normal(size=(30, 40))
Pair = collections.namedtuple("Pair", "low high")
ROLLED = []


def rolled(*argument_lists):
    def register(function):
        lists = [list(each) for each in argument_lists] or [[X], [-X]]
        ROLLED.append(pytest.param(function, lists, id=function.__name__))
        return function

    return register


@rolled()
def zipped_and_reversed(x):
    total = 0
    for i, (a, b) in enumerate(zip(x, reversed(x), strict=True), 3):
        total += i * a * b
    return total, i


@rolled([GRID])
def over_all_indices(g):
    for i, j in np.ndindex(g.shape):
        g[i, j] += g[i - 1, j - 2] * 0.5
    for i, j in itertools.product(range(30), range(1, 40, 2)):
        g[i, j] *= 2


@rolled([X], [np.abs(X)])
def search_with_else(x):
    for i in range(len(x)):
        if x[i] > 0:
            continue
        if x[i] < -2:
            break
    else:
        return None
    return i


@rolled([GRID], [GRID * 0])
def early_return_from_two_loops(g):
    for i, row in enumerate(g):
        for j, value in enumerate(row):
            if value > 2.5 and j > 3:
                return Pair(i, j)
    return "none"


@rolled()
def comprehensions(x):
    kept = [v * i for i, v in enumerate(x) if v > 0 or i % 7 == 0]
    return kept, sum(v * v for v in x)


@rolled()
def math_and_builtins(x):
    total, count = 0.0, 0
    for v in x:
        total += math.sqrt(abs(v)) + math.hypot(v, 1) + max(v, 0, -v / 2) + float(v) ** 2
        count += int(v * 10) + round(v) + math.floor(v) + divmod(count, 3)[1]
    return total, count


@rolled([X], [X.astype(np.float32)], [np.abs(X) + 9])
def a_type_that_depends_on_the_data(x):
    least = 0
    for v in x:
        if v < least:
            least = v
    return least


@rolled()
def none_until_found(x):
    previous, steps = None, 0.0
    for v in x:
        if previous is not None:
            steps += abs(v - previous)
        previous = v
    return steps


@rolled([27], [97])
def collatz(n):
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
        if steps > 1000:
            break
    return steps


@rolled([np.arange(400, dtype=np.uint8)])
def numpy_integers_wrap(x):
    total = np.uint8(0)
    for v in x:
        total = total * np.uint8(3) + v
    return total


@rolled([X, X[::-1].copy(), 100], [X, X[::-1].copy(), 101])
def swapped_arguments(a, b, steps):
    first = a
    for _ in range(steps):
        b[1:] = 0.5 * (a[1:] + a[:-1])
        a, b = b, a
    return a is first, a


@rolled()
def overlapping_slices(x):
    for i in range(1, 200):
        x[i : 2 * i] += 0.01 * x[i - 1 : 2 * i - 1]
        x[-i:] = x[-i:][::-1]


@rolled()
def windows_that_run_off_the_end(x):
    return np.array([x[i : i + 5].sum() for i in range(len(x))])


@rolled()
def a_stack(x):
    stack = []
    for v in x:
        while stack and stack[-1] < v:
            stack.pop()
        stack.append(v)
    return stack


MOVES = [(0, 1), (1, 0), (0, -1), (-1, 0)]
SQUARES = [k * k / 7 for k in range(400)]


@rolled([X, 0.25], [-X, 1])
def tables_in_lists(x, last):
    row, column, total, weights = 0, 0, 0, [1, 0.5, last]
    for i in range(len(x)):
        down, across = MOVES[int(x[i] * 10) % 4]
        row, column = row + down, column + across
        total += weights[i % 3 - 3] * SQUARES[i]
    return row, column, total


@rolled()
def parts_of_a_list(x):
    seen = [0]
    for v in x:
        seen.append(seen[-1] * 0.5 + v)
    tail, mean = seen[-3:], np.mean(seen[100:])
    seen.reverse()
    return np.array(seen[::2]), tail, mean, seen


@rolled()
def searches_and_medians(x):
    table = np.sort(x)
    places = [np.searchsorted(table, 2 * v, "right") for v in x]
    return places, [np.median(x[i : i + 6]) for i in range(300)]


@rolled([GRID], [GRID.astype(np.float32).round()])
def vectors_times_shrinking_matrices(g):
    out = np.zeros((30, 40), g.dtype)
    for i in range(30):
        out[i, i:] = g[i:, i] @ g[i:, i:]
        out[i, :20] += g[:i, :20].sum(axis=0)
    return out


@rolled()
def a_history_of_arrays(x):
    state, history = np.zeros(3), []
    for v in x:
        state = 0.5 * state + v
        history.append(state)
    return np.stack(history), history[-2]


@rolled([GRID[:3, :3] + 3 * np.eye(3), X])
def small_matrices(a, x):
    total = 0.0
    for v in x:
        b = a @ a.T + v * v * np.eye(3)
        total += np.linalg.det(b) + np.linalg.inv(b)[0, 1] + np.linalg.cholesky(b)[2, 1]
        total += np.linalg.solve(b, a[0]).sum()
    return total


@rolled([GRID])
def a_library_call_in_each_step(g):
    for _ in range(50):
        g = np.fft.irfft(np.fft.rfft(g) * 0.99) + np.sort(g, axis=0) * 0.01
    return g


@rolled([GRID], [GRID.astype(np.float32).round() % 2])
def large_products(g):
    for _ in range(100):
        g = (g @ (g.T @ g).round() + (g @ g.T).round() @ g).round() % 3
    return g


@dataclasses.dataclass
class Smoother:
    level: float = 0.0
    seen: int = 0

    def update(self, v):
        if v > 2:
            return self.level
        self.level += 0.1 * (v - self.level)
        self.seen += 1
        return self.level


@rolled([Smoother(), X])
def a_method_that_changes_its_object(smoother, x):
    return np.array([smoother.update(v) for v in x])


@rolled()
def a_closure_and_a_dict(x):
    count, sums = 0, {"up": 0.0, "down": 0.0}

    def note(v):
        nonlocal count
        count += 1
        if v > 0:
            sums["up"] += v
        else:
            sums["down"] -= v

    for v in x:
        note(v)
    return count, sums


@rolled([X, np.random.default_rng(3)], [X, np.random.RandomState(3)])
def draws(x, generator):
    for i in range(len(x)):
        if generator.random() < 0.5:
            x[i] += generator.normal(1, 2) + generator.uniform(-1, 1, 3).sum() + generator.exponential()
    return generator.normal()


@rolled([np.random.default_rng(3)], [np.random.Generator(np.random.MT19937(1))])
def more_draws(generator):
    total = 0
    for i in range(1, 300):
        total += generator.integers(i) + generator.poisson(3.0) + generator.gamma(2.0) + generator.choice(5)
    return total


@rolled([X, np.random.default_rng(3), False], [X, np.random.default_rng(3), True])
def draws_in_a_scan(x, generator, reverse):
    def step(state, v):
        level = 0.9 * state["level"] + generator.normal(v, size=3)
        return {"level": level, "total": state["total"] + v}, (level, v * generator.random())

    return fusejit.scan(step, {"level": np.zeros(3), "total": 0.0}, x, reverse=reverse)
