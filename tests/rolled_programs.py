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


CODES = np.random.default_rng(2).integers(0, 4, (2, 40))
TEXTS = ["".join("AC\u00e9\U0001f600"[k] for k in row) * 3 for row in CODES]


@rolled([*CODES], [*CODES[::-1]])
def a_table_of_lists(a, b):
    table = [[0] * (len(b) + 1) for _ in range(len(a) + 1)]
    for i in range(len(a)):
        table[i][0] = i
    table[-1][0] = 0.5
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            table[i][j] += max(table[i - 1][j], table[i][j - 1]) + (a[i - 1] == b[j - 1]) / 2
    return table[len(a)][-1], np.array(table), table


@rolled([*CODES], [*TEXTS], [TEXTS[0].encode(), TEXTS[1].encode()])
def rows_that_pass_from_name_to_name(a, b):
    above = list(range(len(b) + 1))
    for i, x in enumerate(a):
        row = [i + 1]
        for j, y in enumerate(b):
            row.append(min(above[j + 1] + 1, row[j] + 1, above[j] + (x != y)))
        above = row
    return above


@rolled()
def lists_that_are_swapped_and_copied(x):
    old, new = [0] * 20, [0.5 for _ in range(20)]
    for v in x:
        kept = new[:]
        for j in range(20):
            new[j] = old[j - 1] * 0.5 + v if v > 0 else j
        new[3] = kept[int(abs(v))]
        old, new = new, old
    return old, max(new), min(new), sum(new), len(old)


@rolled([CODES[0]])
def a_list_that_is_written_while_it_is_read(codes):
    items = [k % 3 for k in range(200)]
    for i, v in enumerate(items):
        items[(i + 1) % 200] += v + int(codes[i % 40])
    return items


@rolled([X, 100], [X, 300])
def a_second_loop_pops_what_the_first_has_appended(x, n):
    stack = []
    for v in x:
        stack.append(v)
    for _ in range(n):
        stack.pop()
    return np.sum(stack)


@rolled([*TEXTS])
def letters(s, t):
    total = 0
    for i in range(len(s)):
        if s[i] == "A" or s[i] < t[-i]:
            total += ord(t[i]) + isinstance(s[i], str) + (type(s[i]) is str)
    return total


@rolled()
def generator_expressions(x):
    out = np.zeros(len(x))
    for i in range(1, len(x)):
        out[i] = min(x[k] * k for k in range(i)) + max(x[k] for k in range(i) if k % 2 == 0)
        # The first would run off the end if it did not stop.
        out[i] += any(x[k] > 0 for k in range(i % 300, 900)) + 2 * all(x[k] > -2 for k in range(i))
    return out


@rolled([GRID])
def a_sum_of_the_arrays_in_a_list(g):
    basis = []
    for v in g:
        w = v - sum((v @ b) * b for b in basis)
        basis.append(w / np.linalg.norm(w))
    return np.array(basis)


@rolled()
def steps_that_vary(x):
    for i in range(1, 60):
        x[i * i :: i] *= 0.9
        x[i] += x[-90 : i * 9 : i + 1].sum() + x[::i][1:][::2].sum()
    return x


@rolled()
def new_arrays_whose_length_varies(x):
    for i in range(1, 100):
        work = np.zeros(i)
        work[i // 2] = x[i]
        x[:i] += work + np.arange(1, i + 1) * np.full(i, 0.001) + np.ones((i, 2), int).sum(1) / 100
    return x


@rolled([X], [X.round()], [np.where(X > 2, np.nan, X)], [(9 * X).astype(int)], [X.astype(np.float32)])
def moving_medians(x):
    return np.array([np.median(x[max(i - 3, 0) : i + 4]) for i in range(len(x))])


@rolled([GRID])
def deviations_of_rows_whose_number_varies(g):
    total = 0.0
    for i in range(1, len(g)):
        total += g[:i].std(axis=1).sum()
    return total


@rolled([GRID])
def one_mask_on_both_sides(g):
    red = np.indices(g.shape).sum(0) % 2 == 0
    for _ in range(80):
        for mask in (red, ~red):
            g[mask] = (0.5 * np.roll(g, 1, 0) + 0.4 * np.roll(g, 1, 1))[mask]
        g[g < 0] = g[g < 0] * 0.9
    return g


@rolled([X, np.random.default_rng(3)], [X, np.random.RandomState(3)])
def orders_and_vectors_that_are_drawn(x, generator):
    total, rows = np.zeros(2), x.reshape(-1, 4)[:9].copy()
    for _ in range(40):
        for i in generator.permutation(20):
            total += x[i] * generator.multivariate_normal(total / 9, [[2, 0.5], [0.5, 1]]) / 9
        generator.shuffle(rows)
        total += generator.permutation(x)[:2] + generator.choice(x[:4], 2, p=[0.1, 0, 0.5, 0.4])
    return total, rows


@rolled([np.random.default_rng(3)])
def counts_that_are_drawn(generator):
    total = 0
    for i in range(300):
        total += generator.binomial(i * 3, (i % 11) / 10) + generator.laplace(1, 2)
    return total


@rolled([GRID, GRID > 0.5], [GRID, GRID < 0])
def a_mask_and_shifts_that_no_step_changes(g, wall):
    shifts = np.array([0, 1, -2])
    for _ in range(60):
        kept = g[wall][::-1]
        for k in (1, 2):
            g = 0.5 * (g + np.roll(g, shifts[k], axis=1))
        g[wall] = kept
    return g


@rolled([GRID])
def an_empty_slice_beside_one_whose_length_varies(g):
    for j in range(len(g)):
        g[j + 1 :, 40:] -= np.outer(g[j + 1 :, j], g[j, 40:])
        g[j] += g[j:, 40:].sum() + 1
    return g


@rolled([GRID[:, :30]], [-GRID[:, 10:]])
def complete_pivoting(a):
    order = np.arange(len(a))
    for k in range(len(a) - 1):
        i, j = divmod(int(np.argmax(np.abs(a[k:, k:]))), len(a) - k)
        a[[k, k + i], k:] = a[[k + i, k], k:]
        a[k:, [k, k + j]] = a[k:, [k + j, k]]
        order[k] += a[k:, k:].argmin(axis=0).sum() + a[:, k:].argmax(axis=1)[k]
        a[k + 1 :, k:] -= np.outer(a[k + 1 :, k] / a[k, k], a[k, k:])
        a[k + 1 :, k] = 0
    return a, order


@rolled([GRID], [-GRID])
def neighbours_by_nonzero(g):
    best, seen = np.zeros(40), 0
    for row in g:
        for k in np.nonzero(row > best)[0]:
            best[k] += 0.1 * row[k]
        (low,), high = np.where(row < -1), np.flatnonzero(row[seen % 7 :] > 2)
        best[low] -= 0.25
        seen += len(high) + high.sum() + (row > 9).nonzero()[0].size
    return best, seen


@rolled([X, np.arange(400) * 7 % 23 - 11], [-X, np.arange(400) % 3])
def writes_at_indices_of_changing_number(x, columns):
    y, start = np.zeros(23), 0
    for i in range(100):
        stop = start + i % 6
        y[columns[start:stop]] += x[start:stop] * y[i % 23] * 0.1 + 1
        columns[columns[start:stop]] = i % 5
        start = stop
    return y


@rolled([X, np.arange(400) * 7 % 23], [-X, np.arange(400) % 3])
def masks_and_additions_on_sparse_rows(x, columns):
    y, counts = np.ones(23), np.zeros((23, 2), int)
    for i in range(100):
        at, row = columns[3 * i : 3 * i + i % 7], x[3 * i : 3 * i + i % 7]
        others = at != i % 23
        y[i % 23] = 0.3 * row[others] @ y[at[others]] + row[~others].sum()
        row[row > 1] = 0.5
        np.add.at(y, at, 0.1 * row)
        np.add.at(counts, at, 1)
    return y, counts


@rolled()
def running_sums_and_differences_of_a_growing_slice(x):
    total = 0.0
    for i in range(100):
        total += np.cumsum(x[:i]).sum() + (x[:i] > 0).cumsum().sum() + abs(np.diff(x[:i])).sum()
    return total


@rolled()
def until_all_are_close(x):
    for step in range(500):
        x, old = np.cos(x), x
        if np.allclose(x, old) or np.array_equal(x, -old):
            return x, step


@rolled(
    [np.array([0, 1, 8, 9, 2**52 + 1, 2**62, 2**63 - 2**20, 3037000499**2 - 1, 3037000499**2] * 40)],
    [np.arange(9, -351, -1)],
)
def whole_roots_and_common_divisors(numbers):
    roots, total = np.zeros(len(numbers), int), 0
    for i, number in enumerate(numbers):
        total += math.gcd(number, -720, i * 6) + math.gcd(-i)
        roots[i] = math.isqrt(number)
    return roots, total


@rolled([np.cos(np.arange(520.0 * 520)).reshape(520, 520) / 300, np.ones((520, 9))])
def products_with_a_large_matrix_and_its_transpose(a, block):
    v = block[:, 0]
    for _ in range(200):
        v, block = np.tanh(a.T @ (a @ v + 1) + v @ a), np.tanh(a.T @ block + v[:, None])
    return v, block
