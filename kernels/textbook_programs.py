"""Textbook algorithms with loops, in the form of `loop_programs.py`. Many are written with whole slices."""

import math

import numpy as np
from loop_programs import positive_definite, rng, side


# ---- dense linear algebra
def doolittle(a):
    n = len(a)
    for i in range(n):
        for j in range(i):
            a[i, j] -= a[i, :j] @ a[:j, j]
            a[i, j] /= a[j, j]
        for j in range(i, n):
            a[i, j] -= np.dot(a[i, :i], a[:i, j])
    return a


def forward_substitution(lower, b):
    x = np.zeros_like(b)
    for i in range(len(b)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


def gram_schmidt(a):
    a, q, r = a.copy(), np.zeros_like(a), np.zeros((a.shape[1], a.shape[1]))
    for k in range(a.shape[1]):
        r[k, k] = np.linalg.norm(a[:, k])
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, a.shape[1]):
            r[k, j] = q[:, k] @ a[:, j]
            a[:, j] -= q[:, k] * r[k, j]
    return r


def householder(a):
    r = a.copy()
    for k in range(r.shape[1] - 1):
        v = r[k:, k].copy()
        v[0] += math.copysign(np.linalg.norm(v), v[0])
        v /= np.linalg.norm(v)
        r[k:, k:] -= 2 * np.outer(v, v @ r[k:, k:])
    return np.triu(r)


def levinson(r):
    y = np.empty_like(r)
    y[0] = alpha = -r[0]
    beta = 1.0
    for k in range(1, len(r)):
        beta *= 1 - alpha * alpha
        alpha = -(r[k] + np.dot(np.flip(r[:k]), y[:k])) / beta
        y[:k] += alpha * np.flip(y[:k])
        y[k] = alpha
    return y


def correlations(data):
    data = (data - data.mean(axis=0)) / data.std(axis=0) / np.sqrt(len(data))
    out = np.eye(data.shape[1])
    for i in range(len(out) - 1):
        out[i + 1 :, i] = out[i, i + 1 :] = data[:, i] @ data[:, i + 1 :]
    return out


def rank_update(c, a):
    c = c.copy()
    for i in range(len(a)):
        c[i, : i + 1] *= 1.2
        for k in range(a.shape[1]):
            c[i, : i + 1] += 1.5 * a[i, k] * a[: i + 1, k]
    return c


# ---- dynamic programming
def shortest_paths(cost):
    cost = cost.copy()
    for k in range(len(cost)):
        cost[:] = np.minimum(cost, np.add.outer(cost[:, k], cost[k, :]))
    return cost


def pairs_up(a, b):
    return 1 if a + b == 3 else 0


def fold_strand(bases):
    n = len(bases)
    best = np.zeros((n, n), np.int32)
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            best[i, j] = max(best[i, j - 1], best[i + 1, j])
            if i < j - 1:
                best[i, j] = max(best[i, j], best[i + 1, j - 1] + pairs_up(bases[i], bases[j]))
            for k in range(i + 1, j):
                best[i, j] = max(best[i, j], best[i, k] + best[k + 1, j])
    return best


def knapsack(weights, values, capacity):
    best = np.zeros(capacity + 1)
    for weight, value in zip(weights, values, strict=True):
        for room in range(capacity, weight - 1, -1):
            if best[room - weight] + value > best[room]:
                best[room] = best[room - weight] + value
    return best[capacity]


def viterbi(log_move, log_emit, symbols):
    score = log_emit[:, symbols[0]].copy()
    back = np.zeros((len(symbols), len(score)), np.int64)
    for t in range(1, len(symbols)):
        options = score[:, None] + log_move
        back[t] = options.argmax(axis=0)
        score = options.max(axis=0) + log_emit[:, symbols[t]]
    path = [int(score.argmax())]
    for t in range(len(symbols) - 1, 0, -1):
        path.append(int(back[t, path[-1]]))
    return np.array(path[::-1])


# ---- sparse rows, graphs, sorting and checksums
def sparse_product(values, starts, columns, x):
    y = np.empty(len(starts) - 1)
    for i in range(len(y)):
        used = columns[starts[i] : starts[i + 1]]
        y[i] = values[starts[i] : starts[i + 1]] @ x[used]
    return y


def sparse_transposed(values, starts, columns, x):
    y = np.zeros_like(x)
    for i in range(len(starts) - 1):
        for k in range(starts[i], starts[i + 1]):
            y[columns[k]] += values[k] * x[i]
    return y


def flood(starts, neighbours):
    seen, stack, order = np.zeros(len(starts) - 1, np.bool_), [0], 0
    rank = np.full(len(seen), -1)
    while stack:
        node = stack.pop()
        if not seen[node]:
            seen[node], rank[node], order = True, order, order + 1
            for other in neighbours[starts[node] : starts[node + 1]]:
                stack.append(int(other))
    return rank


def insertion_sort(x):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key
    return x


def cyclic_check(data):
    check = 0xFFFF
    for byte in data:
        bits = 0xFF & int(byte)
        for _ in range(8):
            check = (check >> 1) ^ 0x8408 if (check ^ bits) & 1 else check >> 1
            bits >>= 1
    return ~check & 0xFFFF


def sieve(limit):
    is_prime = np.ones(limit, np.bool_)
    is_prime[:2] = False
    for p in range(2, int(limit**0.5) + 1):
        if is_prime[p]:
            is_prime[p * p :: p] = False
    return is_prime.sum()


# ---- sweeps and flows
def row_sweeps(u, steps):
    for _ in range(steps):
        for i in range(1, len(u) - 1):
            u[i, 1:-1] += u[i - 1, 1:-1] + u[i + 1, 1:-1] + u[i, 2:]
            for j in range(1, u.shape[1] - 1):
                u[i, j] = (u[i, j] + u[i, j - 1]) / 5
    return u


def heat_cube(a, steps):
    a, b = a.copy(), a.copy()
    for _ in range(steps):
        b[1:-1, 1:-1, 1:-1] = 0.4 * a[1:-1, 1:-1, 1:-1] + 0.1 * (
            (a[2:, 1:-1, 1:-1] + a[:-2, 1:-1, 1:-1])
            + (a[1:-1, 2:, 1:-1] + a[1:-1, :-2, 1:-1])
            + (a[1:-1, 1:-1, 2:] + a[1:-1, 1:-1, :-2])
        )
        a, b = b, a
    return a


def settle_pressure(p, source):
    for _ in range(10):
        old = p.copy()
        p[1:-1, 1:-1] = (old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1]) / 4 - source[
            1:-1, 1:-1
        ]
        p[:, -1], p[0, :], p[-1, :] = p[:, -2], p[1, :], 0


def driven_flow(u, force):
    u, p, change, steps = u.copy(), np.zeros_like(u), 1.0, 0
    while change > 0.02:
        old, source = u.copy(), np.zeros_like(u)
        source[1:-1, 1:-1] = 0.05 * (u[1:-1, 2:] - u[1:-1, :-2])
        settle_pressure(p, source)
        u[1:-1] = old[1:-1] + 0.1 * (old[2:] - 2 * old[1:-1] + old[:-2]) + force
        u[1:-1] -= 0.01 * (np.roll(p, -1, axis=1) - np.roll(p, 1, axis=1))[1:-1]
        change, steps = (np.sum(u) - np.sum(old)) / np.sum(u), steps + 1
    return u * steps


def gravity(position, mass):
    gap = position[None, :, :] - position[:, None, :]
    return (gap * (((gap**2).sum(axis=2) + 0.01) ** -1.5 * mass)[:, :, None]).sum(axis=1)


def orbits(position, mass, steps):
    position, velocity = position.copy(), np.zeros_like(position)
    for _ in range(steps):
        velocity += 0.001 * gravity(position, mass)
        position += 0.001 * velocity
    return position


# ---- filters, fits and samplers
def recursive_blur(image, alpha):
    out = np.empty_like(image)
    out[:, 0] = image[:, 0]
    for j in range(1, image.shape[1]):
        out[:, j] = alpha * image[:, j] + (1 - alpha) * out[:, j - 1]
    for i in range(len(image) - 2, -1, -1):
        out[i] = alpha * out[i] + (1 - alpha) * out[i + 1]
    return out


def running_median(x):
    return np.array([np.median(x[i : i + 9]) for i in range(len(x) - 8)])


def recurrent_layer(weights, inputs):
    hidden, outputs = np.zeros((8, len(weights))), []
    for x in inputs:
        hidden = np.tanh(hidden @ weights + x)
        outputs.append(hidden)
    return np.stack(outputs).mean(axis=0)


def cluster(points, centres):
    centres = centres.copy()
    for _ in range(8):
        nearest = ((points[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
        for k in range(len(centres)):
            centres[k] = points[nearest == k].mean(axis=0)
    return centres


def descend(features, labels, steps):
    weights = np.zeros(features.shape[1])
    for _ in range(steps):
        weights -= features.T @ (1 / (1 + np.exp(-features @ weights)) - labels) / len(labels)
    return weights


def log_density(x):
    return -0.5 * np.sum(x**2) - (x[1] - x[0] ** 2) ** 2


def metropolis(x, steps, generator):
    chain, here = np.empty((steps, len(x))), log_density(x)
    for t in range(steps):
        proposal = x + 0.5 * generator.standard_normal(len(x))
        there = log_density(proposal)
        if np.log(generator.random()) < there - here:
            x, here = proposal, there
        chain[t] = x
    return chain


def particle_filter(observations, count, generator):
    particles, means = generator.normal(size=count), np.zeros(len(observations))
    for t, y in enumerate(observations):
        particles = 0.9 * particles + generator.normal(0, 0.5, count)
        weights = np.exp(-0.5 * (y - particles) ** 2)
        weights /= weights.sum()
        means[t] = weights @ particles
        marks = (np.arange(count) + generator.random()) / count
        particles = particles[np.minimum(np.searchsorted(np.cumsum(weights), marks), count - 1)]
    return means


def normal(*shape):
    return rng().normal(size=shape)


def square(base, n, power):
    return normal(side(base, n, power), side(base, n, power))


def sparse_rows(rows):
    starts = np.concatenate([[0], np.cumsum(rng().integers(1, 16, rows))])
    return [normal(starts[-1]), starts, rng().integers(0, rows, starts[-1]), normal(rows)]


def markov(n):
    tables = (np.log(rng().dirichlet(np.ones(k), 12)) for k in (12, 5))
    return [*tables, rng().integers(0, 5, 500 * n)]


def items(n):
    return [rng().integers(1, 30, side(40, n, 2)), rng().random(side(40, n, 2)), side(300, n, 2)]


LOOPS = {
    f.__name__: (f, make, argnum)
    for f, make, argnum in [
        (doolittle, lambda n: [positive_definite(side(60, n, 3))], 0),
        (forward_substitution, lambda n: [positive_definite(side(200, n, 2)), normal(side(200, n, 2))], 0),
        (gram_schmidt, lambda n: [normal(side(60, n, 3), side(50, n, 3))], 0),
        (householder, lambda n: [square(70, n, 3)], 0),
        (levinson, lambda n: [0.5 ** np.arange(1, side(300, n, 2)) + 1e-4], 0),
        (correlations, lambda n: [normal(side(130, n, 3), side(110, n, 3))], 0),
        (rank_update, lambda n: [square(50, n, 3), square(50, n, 3)], 1),
        (shortest_paths, lambda n: [square(80, n, 3) ** 2 + 0.1], 0),
        (fold_strand, lambda n: [rng().integers(0, 4, side(35, n, 3))], None),
        (knapsack, items, 1),
        (viterbi, markov, None),
        (sparse_product, lambda n: sparse_rows(2000 * n), 0),
        (sparse_transposed, lambda n: sparse_rows(1000 * n), 0),
        (flood, lambda n: sparse_rows(1000 * n)[1:3], None),
        (insertion_sort, lambda n: [normal(side(200, n, 2))], 0),
        (cyclic_check, lambda n: [rng().integers(0, 256, 3000 * n, np.uint8)], None),
        (sieve, lambda n: [50_000 * n], None),
        (row_sweeps, lambda n: [square(30, n, 3), side(10, n, 3)], 0),
        (heat_cube, lambda n: [normal(*[side(20, n, 4)] * 3), side(20, n, 4)], 0),
        (driven_flow, lambda n: [0.01 * square(24, n, 2) ** 2, 0.1], 1),
        (orbits, lambda n: [normal(side(25, n, 3), 3), np.ones(side(25, n, 3)), side(30, n, 3)], 0),
        (recursive_blur, lambda n: [square(150, n, 2), 0.3], 0),
        (running_median, lambda n: [normal(200 * n)], 0),
        (recurrent_layer, lambda n: [square(32, n, 3) / 20, normal(side(60, n, 3), 8, side(32, n, 3))], 0),
        (cluster, lambda n: [normal(500 * n, 3), normal(6, 3)], 0),
        (descend, lambda n: [normal(200 * n, 20), rng().integers(0, 2, 200 * n), 50], 0),
        (metropolis, lambda n: [np.zeros(3), 500 * n, rng()], None),
        (particle_filter, lambda n: [normal(side(40, n, 2)), side(200, n, 2), rng()], None),
    ]
}
HELPERS = [pairs_up, settle_pressure, gravity, log_density]  # Numba needs these marked
