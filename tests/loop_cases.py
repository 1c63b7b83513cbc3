"""Losses with loops in them, each written over the loop primitives so that plain Python can stand in.

The oracle is the complex step through those plain loops: exact to rounding, and no code of fusejit's.
"""

from types import SimpleNamespace

import numpy as np


def python_scan(body, state, xs=None, *, length=None, reverse=False, checkpoint=False):
    length = len(xs[0] if isinstance(xs, tuple) else xs) if length is None else length
    ys = [None] * length
    for t in reversed(range(length)) if reverse else range(length):
        x = None if xs is None else tuple(each[t] for each in xs) if isinstance(xs, tuple) else xs[t]
        state, ys[t] = body(state, x)
    if not ys or ys[0] is None:
        return state, None if ys else np.zeros(0)
    return state, tuple(map(np.array, zip(*ys, strict=True))) if isinstance(ys[0], tuple) else np.array(ys)


def python_while(condition, body, state):
    while condition(state):
        state = body(state)
    return state


PYTHON = SimpleNamespace(
    scan=python_scan,
    while_loop=python_while,
    cond=lambda pred, yes, no, *operands: (yes if pred else no)(*operands),
)


def complex_step(loss, args):
    gradients = [np.zeros(np.shape(arg)) for arg in args]
    for position, gradient in enumerate(gradients):
        for index in np.ndindex(gradient.shape):
            moved = [np.array(arg, complex) for arg in args]
            moved[position][index] += 1e-30j
            gradient[index] = np.imag(loss(*moved)) * 1e30
    return gradients


def arguments():
    """`w` and `h` are `(3,)`, and `xs` is `(7, 3)`."""
    rng = np.random.default_rng(1)
    return rng.uniform(0.4, 0.9, 3), rng.uniform(0.5, 1.5, 3), rng.uniform(-1, 1, (7, 3))


def last_value(fj, w, h, xs):
    return np.sum(fj.scan(lambda h, x: (np.tanh(w * h + x), None), h, xs)[0] ** 2)


def all_values(fj, w, h, xs):
    def step(h, x):
        h = np.sin(w * h) + x
        return h, h

    return np.sum(fj.scan(step, h, xs)[1] ** 2 * xs)


def last_and_all_values_in_reverse(fj, w, h, xs):
    last, ys = fj.scan(lambda h, x: (np.exp(-h * w) + x, h * x), h, xs, reverse=True)
    return np.sum(last**2) + np.sum(ys * np.arange(7)[:, None])


def one_of_the_values(fj, w, h, xs):
    return fj.scan(lambda h, x: (np.sin(h * w + x), h * h), h, xs)[1][4, 1]


def running_sum(fj, w, h, xs):
    def step(state, x):
        h, total = state
        return (h * w + x, total + np.sum(h * h)), None

    return fj.scan(step, (h, 0.0), np.concatenate([xs, xs]))[0][1]


def states_that_swap(fj, w, h, xs):
    (a, _, _), _ = fj.scan(lambda s, x: ((s[1], s[2] * w, np.sin(s[0]) + x), None), (h, w, np.ones(3)), xs)
    return np.sum(a * a)


def one_value_feeds_two_states(fj, w, h, xs):
    def step(state, x):
        both = np.cos(state[0] * w + state[1] * x)
        return (both, both), (both, both)

    (a, b), (c, d) = fj.scan(step, (h, h), xs)
    return np.sum(a * b) + np.sum(c * d * xs)


def unused_and_integer_outputs(fj, w, h, xs):
    def step(state, x):
        h, count, unused = state
        return (h * w + x * count, count + 1, unused * h), (count * 2, np.exp(h))

    (h, count, _), (doubled, _) = fj.scan(step, (h, 0, w), xs)
    return np.sum(h * h) * count / np.sum(doubled)


def scalars_shared_by_a_batch(fj, w, h, xs):
    def step(state, x):
        h, rate = state
        return (np.sin(h * w[0] + x * rate), rate), None

    return np.sum(fj.scan(step, (h, w[1]), np.concatenate([xs[:, 0], xs[:, 1]]))[0][0])


def several_sequences_and_a_length(fj, w, h, xs):
    h, _ = fj.scan(lambda h, x: (np.sin(h * x[0]) + x[1], None), h, (xs, xs[:, 0]))
    return np.sum(fj.scan(lambda h, _: (np.cos(h * w), None), h, length=5)[0])


def zero_steps(fj, w, h, xs):
    h, ys = fj.scan(lambda h, x: (np.log(h * w + x), h), h, xs[:0])
    return np.sum(h * h * w) + np.sum(ys) + np.sum(xs)


def no_state(fj, w, h, xs):
    return np.sum(fj.scan(lambda _, x: (None, np.sin(x * w) * h), None, xs)[1] ** 2)


def nested(fj, w, h, xs):
    def outer(h, x):
        h, ys = fj.scan(lambda h, u: (np.sin(h * w + u * x), h), h, x)
        return h, np.sum(ys)

    h, sums = fj.scan(outer, h, xs)
    return np.sum(h) + np.sum(sums**2)


def matrix_product(fj, w, h, xs):
    matrix = np.sin(np.concatenate([w, h])[:, None] * np.arange(6))
    return np.sum(fj.scan(lambda h, x: (np.tanh(matrix @ h + x[0]), h), np.concatenate([h, w]), xs)[1] ** 2)


def unpacked_state(fj, w, h, xs):
    def step(state, x):
        position, speed = state
        state = state + 0.1 * np.stack([speed, x - w * np.sin(position)])
        return state, state

    return np.sum(fj.scan(step, np.stack([h, w]), xs)[1] ** 2)


def state_in_columns(fj, w, h, xs):
    def step(state, x):
        return np.stack([state[:, 1] * x[:, 0], np.sin(state[:, 0] * w) + x[:, 1]], axis=1), None

    return np.sum(fj.scan(step, np.stack([h, w], 1), np.stack([xs, xs**2], 2))[0] ** 2)


def shift_register(fj, w, h, xs):
    def step(lags, x):
        new = np.sin(np.sum(w * lags)) + x
        return np.concatenate([new[None], lags[:-1]]), new

    return np.sum(fj.scan(step, h, xs[:, 0])[1] ** 2)


def kalman_filter(fj, w, h, xs):
    motion = np.eye(2) + np.array([[0, 1], [0, 0]]) * w[0]

    def step(belief, observed):
        mean, spread = motion @ belief[0], motion @ belief[1] @ motion.T + w[1] * np.eye(2)
        error, variance = observed - mean[0], spread[0, 0] + w[2]
        gain = spread[:, 0] / variance
        return (mean + gain * error, spread - np.outer(gain, spread[0])), np.log(
            variance
        ) + error**2 / variance

    return np.sum(fj.scan(step, (h[:2], h[2] * np.eye(2)), xs[:, 0])[1])


def reversed_state(fj, w, h, xs):
    return np.sum(fj.scan(lambda h, x: (np.sin(h * w)[::-1] + x, h), h, xs)[1] ** 2)


def checkpointed(fj, w, h, xs):
    step = lambda h, x: (np.sin(h * w + x), h * x)
    h, ys = fj.scan(step, h, xs, checkpoint=True)
    h, zs = fj.scan(step, h, ys, checkpoint=True, reverse=True)
    return np.sum(h) + np.sum(zs * xs)


def branch_in_the_body(fj, w, h, xs):
    def step(h, x):
        return fj.cond(np.real(x[0]) > 0, lambda h: h * np.log(x[0]) + w, lambda h: np.cos(h * x), h), None

    return np.sum(fj.scan(step, h, xs)[0])


def while_with_a_scalar_state(fj, w, h, xs):
    grow = lambda s: (s[0] * (1 + w[0] / 4), s[1] + np.sin(s[0]) * xs[0, 0])
    return fj.while_loop(lambda s: np.real(s[0]) < 9, grow, (h[0], 0.0))[1]


def while_with_a_reduced_condition(fj, w, h, xs):
    return np.sum(fj.while_loop(lambda h: np.real(h).max() > 0.1, lambda h: np.sin(h) * w, h) * xs)


def while_that_indexes(fj, w, h, xs):
    return np.sum(
        fj.while_loop(lambda s: s[0] < 5, lambda s: (s[0] + 1, s[1] * w + xs[s[0]]), (0, h))[1] ** 2
    )


def while_without_a_step(fj, w, h, xs):
    return np.sum(fj.while_loop(lambda h: np.real(h[0]) < 0, lambda h: h * np.log(-w), h) ** 2 * xs)


def while_in_a_scan(fj, w, h, xs):
    def step(h, x):
        return fj.while_loop(lambda v: np.real(v) > 0.3, lambda v: np.sin(v) * w[0], h + x * x), h

    return np.sum(fj.scan(step, h[0], xs[:, 0])[1] ** 2)


def scan_in_a_while(fj, w, h, xs):
    sweep = lambda s: (s[0] + 1, fj.scan(lambda h, x: (np.sin(h * w + x), None), s[1], xs)[0])
    return np.sum(fj.while_loop(lambda s: s[0] < 3, sweep, (0, h))[1])


def loops_in_branches(fj, w, h, xs):
    looped = lambda h: fj.scan(lambda h, x: (np.sin(h * w + x), None), h, xs)[0]
    first = fj.cond(np.real(h[0]) > 0, looped, np.exp, h)
    return np.sum(fj.cond(np.real(h[0]) < 0, looped, np.exp, first))


CASES = [
    case
    for case in list(globals().values())
    if getattr(case, "__code__", None) and case.__code__.co_varnames[0] == "fj"
]
