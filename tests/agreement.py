"""What it means for a compiled function, or its gradient, to agree with the plain one."""

import numpy as np
import pytest

import fusejit

TOLERANCE = {2: 2e-3, 4: 1e-5, 8: 1e-12}  # by the size of one real component


def on_each_backend(names, emulated=()):
    """Pairs of name and back end. The emulator compiles slowly: it gets only `emulated` in the quick run."""
    return [
        pytest.param(name, backend, marks=marks)
        for name in sorted(names)
        for backend, marks in (
            ("cpu", ()),
            ("cuda-emulator", () if name in emulated else pytest.mark.slow),
            ("cuda", pytest.mark.gpu),
        )
    ]


def leaves(tree):
    if isinstance(tree, dict):
        return [leaf for key in sorted(tree) for leaf in leaves(tree[key])]
    if isinstance(tree, tuple | list):
        return [leaf for part in tree for leaf in leaves(part)]
    return [tree]


def assert_same(got, want, exact=False, slack=1):
    got, want = leaves(got), leaves(want)
    assert len(got) == len(want), f"{len(got)} results, NumPy gives {len(want)}"
    for k, (g, w) in enumerate(zip(got, want, strict=True)):
        assert type(g) is type(w), f"result {k} is {type(g).__name__}, NumPy gives {type(w).__name__}"
        g, w = np.asarray(g), np.asarray(w)
        assert (g.dtype, g.shape) == (w.dtype, w.shape), f"result {k}"
        if exact or w.dtype.kind not in "fc":
            np.testing.assert_array_equal(g, w, err_msg=f"result {k}")
            if w.dtype.kind == "f":
                assert (np.signbit(g) == np.signbit(w))[w == 0].all(), f"result {k}: sign of zero"
        else:
            tolerance = TOLERANCE[w.real.dtype.itemsize] * slack
            scale = float(np.abs(w[np.isfinite(w)]).max(initial=0))
            np.testing.assert_allclose(
                g, w, rtol=tolerance, atol=tolerance * scale * 0.1, err_msg=f"result {k}"
            )


def layout(result, args):
    if not isinstance(result, np.ndarray) or not result.size:
        return None
    strides = [abs(stride) for stride, extent in zip(result.strides, result.shape, strict=True) if extent > 1]
    aliases = [np.shares_memory(result, arg) for arg in args]
    return np.argsort(strides, kind="stable").tolist(), aliases, result.flags.writeable or any(aliases)


def assert_same_layout(got, our_args, want, their_args):
    """The same memory order, and the same arguments behind each view."""
    for k, (g, w) in enumerate(zip(leaves(got), leaves(want), strict=True)):
        assert layout(g, our_args) == layout(w, their_args), f"result {k}"


def assert_calls_agree(compiled, plain, make_args, exact=False, slack=1):
    """Results and arguments match on a first call, a cached call, and a cached call with other data."""
    for call in range(3):
        ours, theirs = make_args(), make_args()
        for arg in leaves((ours, theirs)) if call == 2 else ():
            if isinstance(arg, np.ndarray) and arg.flags.writeable:
                arg[...] = np.flip(arg).copy()
        with np.errstate(all="ignore"):
            assert_same((compiled(*ours), ours), (plain(*theirs), theirs), exact, slack)


def assert_gradients_match_differences(loss, args, backend, order=2):
    """Along a random direction in the float64 arrays `args`, at each order up to `order`.

    The first order is judged by differences of the plain function, each later one by those of the one before.
    """
    rng, step = np.random.default_rng(1), 1e-6
    argnums, oracle = tuple(range(len(args))), loss
    for _ in range(order):
        direction = [rng.standard_normal(x.shape) for x in args]
        loss = slope_along(fusejit.grad(loss, argnums, backend=backend), direction)
        ahead, behind = (
            oracle(*[x + h * d for x, d in zip(args, direction, strict=True)]) for h in (step, -step)
        )
        noise = 1e-7 * max(1, abs(ahead))
        np.testing.assert_allclose(
            loss(*args), (ahead - behind) / (2 * step), rtol=1e-5, atol=noise, equal_nan=False
        )
        oracle = loss


def slope_along(gradient, direction):
    return lambda *args: sum(np.sum(g * d) for g, d in zip(gradient(*args), direction, strict=True))


def as_loss(function):
    """A real number that depends nonlinearly, and differently, on every inexact element of the results."""

    def loss(*args):
        total = 0.0
        for result in leaves(function(*args)):
            if result.dtype.kind in "fc":
                weight = np.cos(np.arange(result.size) + 0.3).reshape(result.shape)
                total = total + np.sum(np.sin(0.3 * result.real + 0.2 * result.imag) * weight)
        return total

    return loss
