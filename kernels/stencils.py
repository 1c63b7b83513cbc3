"""Time loops over grids, written with slices and in-place updates. Each has JAX's form of one step beside it.

A function takes its arrays and a number of steps, and returns the first array.
"""

import numpy as np

INNER = np.s_[1:-1, 1:-1]


def heat_1d(u, steps):
    for _ in range(steps):
        u[1:-1] += 0.2 * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u


def heat_1d_step(jnp, u):
    return (u.at[1:-1].add(0.2 * (u[2:] - 2 * u[1:-1] + u[:-2])),)


def jacobi_2d(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return u


def jacobi_2d_step(jnp, u):
    return (u.at[INNER].set(0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])),)


def advection_2d(u, steps):
    for _ in range(steps):
        old = u.copy()
        u[1:, 1:] = old[1:, 1:] - 0.3 * (old[1:, 1:] - old[1:, :-1]) - 0.2 * (old[1:, 1:] - old[:-1, 1:])
        u[0, :] = 1
        u[:, 0] = u[:, 1]
    return u


def advection_2d_step(jnp, u):
    u = u.at[1:, 1:].set(u[1:, 1:] - 0.3 * (u[1:, 1:] - u[1:, :-1]) - 0.2 * (u[1:, 1:] - u[:-1, 1:]))
    u = u.at[0, :].set(1)
    return (u.at[:, 0].set(u[:, 1]),)


def wave_2d(u, before, steps):
    for _ in range(steps):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        before[1:-1, 1:-1] = 2 * u[1:-1, 1:-1] - before[1:-1, 1:-1] + 0.1 * (around - 4 * u[1:-1, 1:-1])
        u, before = before, u
    return u


def wave_2d_step(jnp, u, before):
    around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
    return before.at[INNER].set(2 * u[INNER] - before[INNER] + 0.1 * (around - 4 * u[INNER])), u


def fields_2d(hz, ex, ey, steps):
    for _ in range(steps):
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])
    return hz


def fields_2d_step(jnp, hz, ex, ey):
    ey = ey.at[1:, :].add(-0.5 * (hz[1:, :] - hz[:-1, :]))
    ex = ex.at[:, 1:].add(-0.5 * (hz[:, 1:] - hz[:, :-1]))
    return hz.at[:-1, :-1].add(-0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])), ex, ey


def _neighbours(u):
    across = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
    return across + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2]


def heat_3d(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1, 1:-1] += 0.1 * (_neighbours(u) - 6 * u[1:-1, 1:-1, 1:-1])
    return u


def heat_3d_step(jnp, u):
    return (u.at[1:-1, 1:-1, 1:-1].add(0.1 * (_neighbours(u) - 6 * u[1:-1, 1:-1, 1:-1])),)


HELPERS = [_neighbours]
# name -> (function, JAX's step, arrays, dimensions)
STENCILS = {
    "heat_1d": (heat_1d, heat_1d_step, 1, 1),
    "jacobi_2d": (jacobi_2d, jacobi_2d_step, 1, 2),
    "advection_2d": (advection_2d, advection_2d_step, 1, 2),
    "wave_2d": (wave_2d, wave_2d_step, 2, 2),
    "fields_2d": (fields_2d, fields_2d_step, 3, 2),
    "heat_3d": (heat_3d, heat_3d_step, 1, 3),
}


def arguments(name, elements, updates):
    """Grids of about so many elements, and the steps that update so many in all."""
    _, _, arrays, dimensions = STENCILS[name]
    shape, rng = (round(elements ** (1 / dimensions)),) * dimensions, np.random.default_rng(0)
    return [*[rng.random(shape) for _ in range(arrays)], max(updates // elements, 50)]
