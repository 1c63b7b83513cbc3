"""Chains of products and kernels, which run a block of rows at a time."""

import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fusejit
from fusejit.backends.cpu import native
from fusejit.fusion import tiles
from fusejit.lru import RecentlyUsed
from fusejit.regions.tiled import Tiled
from fusejit.tree import leaves_of

sys.path.insert(0, str(Path(__file__).parents[1] / "kernels"))
import models

MODELS = models.workloads(np) | models.other_workloads(np)


@pytest.fixture
def small_blocks(monkeypatch):
    """So that small arrays are cut, and their blocks cut again."""
    for name, value in {"BLOCK_BYTES": 600, "LARGEST_BLOCK_BYTES": 1500, "FEWEST_PRODUCT_ROWS": 5}.items():
        monkeypatch.setattr(tiles, name, value)
    monkeypatch.setattr(tiles, "FEWEST_COLUMNS", 5)
    monkeypatch.setattr("fusejit.plans.steps._programs", RecentlyUsed(8))


def tiled_steps(function, *args):
    return [step for step in fusejit.explain(function, *args).steps if isinstance(step.node.op, Tiled)]


def assert_close(got, wanted, tolerance=1e-11):
    for ours, theirs in zip(leaves_of(got), leaves_of(wanted), strict=True):
        assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.nanmax(np.abs(theirs)), strict=True)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def padded(x):
    y = np.zeros((len(x), x.shape[1] + 2))
    y[:, 1:-1] = x
    return y[:, 2:] - y[:, :-2]


# Each maps an array of 48 or 53 rows and 12 columns to another, given a square matrix.
LAYERS = [
    lambda x, w: np.tanh(x @ w),
    lambda x, w: x @ w.T + x @ w[::-1] + 1,
    lambda x, w: np.sin(w @ x.T).T,
    lambda x, w: softmax(x @ x.T / 9) @ x,
    lambda x, w: x - x.mean(0) + x.max(0),
    lambda x, w: x * np.tanh(x @ w[0])[:, None],
    lambda x, w: x @ np.tanh(x.T @ x / 50),
    lambda x, w: np.where(x @ w > 0, x, 0.1 * x[::-1]),
    lambda x, w: (x.reshape(-1, 2, 6) @ w[:6, 3:9]).reshape(x.shape),
    lambda x, w: (
        (x.reshape(-1, 2, 6).transpose(1, 0, 2) @ w.reshape(4, 6, 6)[::2]).transpose(1, 0, 2).reshape(x.shape)
    ),
    lambda x, w: np.concatenate([x[:, 5:] @ w[:7, :6], np.cos(x[:, :6])], 1),
    lambda x, w: padded(x @ w),
    lambda x, w: x + (x @ w)[np.arange(len(x)), np.arange(len(x)) * 5 % 12][:, None],
    lambda x, w: (x @ w)[np.arange(len(x)) * 7 % len(x)] + np.arange(len(x))[:, None] / 50,
    lambda x, w: np.cumsum(x @ w, 0) / 9,
    lambda x, w: x / np.sqrt(np.sum((x @ w) ** 2) / x.size),
    lambda x, w: x + np.ones(x.shape) @ w + np.prod(1 + np.tanh(x @ w) / 9, 0),
    lambda x, w: np.roll(x @ w, 1, 0) + (np.cos(x[:, 0]) @ x) / 9,
]


@pytest.mark.parametrize(
    "seed", [*range(18), *[pytest.param(k, marks=pytest.mark.slow) for k in range(18, 54)]]
)
def test_random_chains_agree_with_numpy(seed, small_blocks):
    rng = np.random.default_rng(seed)
    layers = [LAYERS[k] for k in rng.permutation([0, seed % len(LAYERS), *rng.integers(len(LAYERS), size=2)])]
    x, w = rng.normal(size=(rng.choice([48, 53]), 12)), rng.normal(size=(12, 12)) / 4
    x = [x, np.asfortranarray(x), np.repeat(x, 2, 0)[::-2]][seed % 3]

    def chain(x, w):
        kept = []
        for layer in layers:
            kept.append(x := layer(x, w))
        return x, kept[seed % 3].min(0), (kept[1] > 0).sum(0)

    def loss(x, w):
        return np.sum(np.sin(chain(x, w)[0]))

    assert tiled_steps(fusejit.grad(loss, (0, 1)), x, w)
    assert_close(fusejit.jit(chain, strict=True)(x, w), chain(x, w))
    assert_close(fusejit.grad(loss, (0, 1))(x, w), fusejit.grad(loss, (0, 1), backend="numpy")(x, w))


@pytest.mark.parametrize("order", "CF")
def test_blocks_write_to_arguments_only_when_all_have_read_them(order, small_blocks, rng):
    def step(x, w, out):
        out[...] = np.tanh(x @ w)
        x[...] = softmax(x @ x.T) @ out
        w -= 0.1 * (x.T @ np.sin(x @ w))

    theirs = [np.asarray(rng.normal(size=shape), order=order) for shape in ((53, 12), (12, 12), (53, 12))]
    ours = [x.copy(order="K") for x in theirs]

    assert tiled_steps(step, *ours)
    fusejit.jit(step, strict=True)(*ours), step(*theirs)
    assert_close(ours, theirs)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_and_its_gradient_are_right_and_call_no_library(name):
    function, make, argnums = MODELS[name]
    args = make(0)
    wide, tolerance = [x.astype(float) for x in args], 200 * np.finfo(args[0].dtype).eps

    def loss(*args):
        return np.sum(function(*args) ** 2)

    gradient = fusejit.grad(loss, argnums)
    wanted = function(*wide), *fusejit.grad(loss, argnums, backend="numpy")(*wide)

    assert_close(
        (fusejit.jit(function, strict=True)(*args), *gradient(*args)),
        [y.astype(args[0].dtype) for y in wanted],
        tolerance,
    )
    assert fusejit.explain(gradient, *args).library_calls == []


def distances(a, b):
    return np.sqrt(abs((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T)).min(1).sum()


ALL_PAIRS = {
    "attention": lambda a, b: np.sum((softmax(a @ b.T) @ b) ** 2),
    "distances": distances,
    "low_rank": lambda a, b: np.mean(np.log1p(np.exp(a @ b.T))),
    "norm_of_low_rank": lambda a, b: np.sqrt(np.sum(np.tanh(a @ b.T) ** 2)),
}


@pytest.mark.parametrize("name", ALL_PAIRS)
def test_all_pairs_are_never_stored(name, rng):
    a, b = rng.normal(size=(3000, 16)) / 4, rng.normal(size=(2000, 16)) / 4

    for function in (
        fusejit.jit(ALL_PAIRS[name], strict=True),
        fusejit.value_and_grad(ALL_PAIRS[name], (0, 1)),
    ):
        function(a, b), function(a, b)
        tracemalloc.start()
        function(a, b)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < len(a) * len(b) * 8 / 4


def test_a_regression_reads_its_matrix_once_for_value_and_gradient(rng):
    def loss(w, x, labels):
        scores = x @ w
        return np.sum(np.log(np.exp(scores).sum(1)) - scores[np.arange(len(x)), labels])

    def squares(w, x, y):
        return np.sum((x @ w - y) ** 2)

    x, labels = rng.normal(size=(20_000, 50)), rng.integers(8, size=20_000)

    for function, args in (
        (loss, (rng.normal(size=(50, 8)), x, labels)),
        (squares, (x[0], x, x[:, 0].copy())),
    ):
        assert fusejit.explain(fusejit.value_and_grad(function), *args).bytes_moved < 1.2 * x.nbytes
        assert_close(*[fusejit.value_and_grad(function, backend=each)(*args) for each in ("cpu", "numpy")])


def test_a_small_model_is_one_launch_from_python(monkeypatch):
    function, make, _ = MODELS["small_perceptron"]
    args, compiled, calls = make(0), fusejit.jit(function, strict=True), []
    compiled(*args), compiled(*args)

    sys.setprofile(lambda frame, event, called: calls.append(called) if event == "c_call" else None)
    compiled(*args)
    sys.setprofile(None)

    launches = [each for each in calls if each.__name__ == "launch"]
    assert len(launches) == 1 and native.record_of(launches[0]).scratch_bytes
    assert len(fusejit.explain(compiled, *args).kernels) > 3


def test_a_sum_over_many_blocks_keeps_its_digits():
    x, w = np.full((2_000_000, 8), 0.1, np.float32), np.eye(8, dtype=np.float32)

    assert_allclose(fusejit.jit(lambda x, w: (x @ w).sum(0), strict=True)(x, w), 200_000, rtol=3e-7)
