"""Jacobians, Hessians and batched derivatives as people use them.

`problems(np, t)` maps a name to (transformed function, arguments). `np` is NumPy or jax.numpy, and `t` holds
grad, jvp, vmap, jacobian and hessian. `SPARSE` maps a name to (transform, function, maker of n variables).
"""

import numpy


def problems(np, t):
    rng = numpy.random.default_rng(0)
    normal = lambda *shape: rng.normal(size=shape)

    def peaks(p, x, y):
        return p[0] + p[1] * x + sum(p[k] * np.exp(-(((x - p[k + 1]) / p[k + 2]) ** 2)) for k in (2, 5)) - y

    def kinetics(y, k):
        fast = k[1] * y[1] * y[2]
        return np.stack([fast - k[0] * y[0], k[0] * y[0] - fast - k[2] * y[1] ** 2, k[2] * y[1] ** 2])

    def classifier(w, x, onehot):
        z = x @ w.reshape(x.shape[1], -1)
        return np.mean(np.log(np.exp(z).sum(axis=1)) - (z * onehot).sum(axis=1))

    def valley(x):
        return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    def network(layers, x):
        for w in layers[:-1]:
            x = np.tanh(x @ w)
        return np.sum(x @ layers[-1])

    def reproject(camera, point):
        angle = np.sqrt(np.sum(camera[:3] ** 2))
        axis = camera[:3] / angle
        p = (
            point * np.cos(angle)
            + np.cross(axis, point) * np.sin(angle)
            + axis * (axis @ point) * (1 - np.cos(angle))
        )
        flat = (p + camera[3:6])[:2] / (p[2] + 20)
        r2 = flat @ flat
        return camera[6] * (1 + camera[7] * r2 + camera[8] * r2 * r2) * flat

    def moments(x):
        return np.stack([np.mean(np.tanh(x) ** k) for k in (1, 2, 3)])

    def diffusion(u):
        return (
            np.roll(u, 1, 0)
            + np.roll(u, -1, 0)
            + np.roll(u, 1, 1)
            + np.roll(u, -1, 1)
            - 4 * u
            + u * (1 - u * u)
        )

    def small_system(a, b):
        return np.linalg.solve(a.T @ a + np.eye(3), b)

    layers = [normal(3, 32) / 2, normal(32, 32) / 6, normal(32, 1)]
    data, onehot = normal(2000, 20), numpy.eye(10)[rng.integers(0, 10, 2000)]
    laplacian = lambda layers, x: np.trace(t.hessian(network, 1)(layers, x))
    return {
        "tall_jacobian": (t.jacobian(peaks), [numpy.arange(1.0, 9), normal(100_000) * 4, normal(100_000)]),
        "tiny_jacobian": (t.jacobian(kinetics), [numpy.array([1, 1e-5, 0.1]), numpy.array([0.04, 1e4, 3e7])]),
        "wide_jacobian": (t.jacobian(moments), [normal(200_000)]),
        "classifier_hessian": (t.hessian(classifier), [normal(200) / 5, data, onehot]),
        "valley_hessian": (t.hessian(valley), [normal(1000)]),
        "hessian_times_vector": (
            lambda x, v: t.jvp(t.grad(valley), (x,), (v,))[1],
            list(normal(2, 1_000_000)),
        ),
        "stencil_tangent": (lambda u, v: t.jvp(diffusion, (u,), (v,)), list(normal(2, 1024, 1024))),
        "gradient_of_each_example": (t.vmap(t.grad(network), (None, 0)), [layers, normal(2048, 3)]),
        "laplacian_at_each_point": (t.vmap(laplacian, (None, 0)), [layers, normal(2048, 3)]),
        "jacobian_of_each_camera": (
            t.vmap(t.jacobian(reproject, (0, 1))),
            [normal(50_000, 9), normal(50_000, 3)],
        ),
        "many_small_systems": (t.vmap(small_system), [normal(50_000, 3, 3), normal(50_000, 3)]),
    }


def reaction(y):
    n = int((len(y) // 2) ** 0.5)
    u, v = y.reshape(2, n, n)
    spread = lambda a: sum(numpy.roll(a, s, k) for s in (1, -1) for k in (0, 1)) - 4 * a
    return numpy.concatenate(
        [(1 + u * u * v - 4.4 * u + spread(u)).ravel(), (3.4 * u - u * u * v + spread(v)).ravel()]
    )


def springs(x):
    ends = numpy.random.default_rng(0).integers(0, len(x) // 2, (2, len(x)))
    points = x.reshape(-1, 2)
    return numpy.sum((numpy.sqrt(((points[ends[0]] - points[ends[1]]) ** 2).sum(axis=1) + 0.1) - 1) ** 2)


def groups_with_a_shared_slope(p):
    group = numpy.arange(3 * len(p)) % (len(p) - 1)
    return numpy.exp(p[0] * numpy.cos(numpy.arange(len(group)))) * p[1:][group] - 1


_uniform = lambda n: numpy.random.default_rng(1).uniform(0.5, 1.5, n)
SPARSE = {
    "reaction": ("jacobian", reaction, lambda n: _uniform(2 * int((n // 2) ** 0.5) ** 2)),
    "springs": ("hessian", springs, _uniform),
    "groups_with_a_shared_slope": ("jacobian", groups_with_a_shared_slope, _uniform),
}
