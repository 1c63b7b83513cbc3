"""The CPU's own kernels for matrix products."""

import itertools

import numpy as np
import pytest
from child_process import run_script
from numpy.testing import assert_allclose, assert_array_equal

import fusejit
from fusejit.backends.cpu import device
from fusejit.backends.cpu.target import NAMED_TARGETS, compile_object
from fusejit.lru import RecentlyUsed

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: np.swapaxes(np.swapaxes(x, -1, -2).copy(), -1, -2),
    "gaps": lambda x: np.repeat(np.repeat(x, 2, -1), 3, -2)[..., ::3, ::2],
    "reversed": lambda x: x[..., ::-1, ::-1].copy()[..., ::-1, ::-1],
}
# Each ends inside a tile, a vector, a panel or a strip.
SHAPES = [(5, 7, 33), (13, 300, 17), (50, 21, 131), (200, 97, 64), (1, 700, 45), (333, 61, 1), (1, 9, 2100)]
SHAPES += [(120, 130, 100), (120, 130, 71)]  # with narrower tiles in the last panel


def whole_numbers(rng, shape, dtype):
    """Their sums are exact in any order."""
    return rng.integers(-9, 10, shape).astype(dtype)


def product(a, b):
    return a @ b


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("rows", "inner", "columns"), SHAPES)
def test_a_product_is_exact_in_every_layout(rows, inner, columns, dtype, rng):
    a, b = whole_numbers(rng, (rows, inner), dtype), whole_numbers(rng, (inner, columns), dtype)
    compiled = fusejit.jit(product, strict=True)

    assert fusejit.explain(product, a, b).library_calls == []
    for first, second in itertools.product(LAYOUTS.values(), repeat=2):
        assert_array_equal(compiled(first(a), second(b)), a @ b, strict=True)


@pytest.mark.parametrize(
    ("first", "second"), [((3, 9, 8), (3, 8, 20)), ((2, 1, 9, 8), (5, 8, 20)), ((9, 8), (2, 3, 2, 8, 7))]
)
def test_stacks_broadcast(first, second, rng):
    a, b = whole_numbers(rng, first, "f8"), whole_numbers(rng, second, "f8")

    for layout in LAYOUTS.values():
        assert_array_equal(fusejit.jit(product, strict=True)(layout(a), layout(b)), a @ b)


@pytest.mark.parametrize("processor", NAMED_TARGETS)
def test_products_compile_for_other_processors_and_agree_where_they_can_run(processor, monkeypatch, rng):
    target = NAMED_TARGETS[processor]
    monkeypatch.setattr(device, "host_target", lambda: target)
    monkeypatch.setattr(device, "_compiled", RecentlyUsed(64))
    monkeypatch.setattr(device, "generator_digest", lambda: processor)
    monkeypatch.setattr("fusejit.plans.steps._programs", RecentlyUsed(8))

    for (rows, inner, columns), dtype in zip(SHAPES[1:6], itertools.cycle("fd")):
        a, b = whole_numbers(rng, (rows, inner), dtype), whole_numbers(rng, (columns, inner), dtype).T
        for second in (b, b.copy()):
            (kernel,) = fusejit.explain(product, a, second).kernels
            assert compile_object(kernel.source, target)
            if target.runs_here:
                assert_array_equal(fusejit.jit(product, strict=True)(a, second), a @ b)


def test_infinities_and_nan_stay_in_their_rows_and_columns(rng):
    for rows, inner, columns in SHAPES:
        a, b = rng.random((rows, inner)), rng.random((inner, columns))
        a[-1, -1], b[0, -1] = np.inf, np.nan if columns > 1 else 1

        with np.errstate(invalid="ignore"):
            assert_allclose(fusejit.jit(product, strict=True)(a, b), (a[:, :, None] * b).sum(1), rtol=1e-13)


@pytest.mark.parametrize("shape", [(8, 300_000, 8), (1, 300_000, 40), (40, 300_000, 1)])
def test_a_long_sum_is_about_as_accurate_as_numpys(shape, rng):
    a, b = rng.random(shape[:2], np.float32), rng.random(shape[1:], np.float32)
    exact = a.astype(float) @ b

    ours, theirs = (abs(y / exact - 1).max() for y in (fusejit.jit(product, strict=True)(a, b), a @ b))

    assert ours <= max(2 * theirs, 1e-6)


def test_a_gram_matrix_is_symmetric_to_the_bit(rng):
    gram = fusejit.jit(lambda x: x.T @ x, strict=True)(rng.random((20_000, 37)))

    assert_array_equal(gram, gram.T)


def test_a_sum_of_products_adds_each_when_it_is_complete(rng):
    def summed(a, b, c):
        return sum([a @ b, a @ c, a @ -c])

    a, b = np.ones((20, 40)), np.full((40, 20), 2.0**60)
    c = np.repeat([[2.0**20], [1 - 2.0**20]], 20, 0) * np.ones(20)

    assert_array_equal(fusejit.jit(summed, strict=True)(a, b, c), summed(a, b, c))
    assert [k.ops for k in fusejit.explain(summed, a, b, c).kernels].count(["matmul"]) == 3
    assert not any("add" in k.ops for k in fusejit.explain(summed, a, b, c).kernels)


def test_a_product_may_be_written_over_its_own_factor(rng):
    def squared(a, out):
        out[...] = a @ a
        a[...] = a @ out

    for layout in LAYOUTS.values():
        ours, theirs = (
            [layout(whole_numbers(np.random.default_rng(0), (30, 30), "d")) for _ in "ab"] for _ in "12"
        )
        fusejit.jit(squared, strict=True)(*ours), squared(*theirs)
        assert_array_equal(ours, theirs)


@pytest.mark.parametrize("rows", [30, 9000])
def test_missing_rows_that_the_loss_skips_leave_its_gradient_alone(rows, rng):
    def loss(w, v, x, known):
        return np.sum(np.where(known[:, None], x @ w @ v, 0))

    w, v, x, known = rng.random((12, 21)), rng.random((21, 6)), rng.random((rows, 12)), rng.random(rows) < 0.8
    x[~known] = np.nan

    for got, wanted in zip(
        fusejit.grad(loss, (0, 1))(w, v, x, known),
        (np.outer(x[known].sum(0), v.sum(1)), np.outer(x[known].sum(0) @ w, np.ones(6))),
        strict=True,
    ):
        assert_allclose(got, wanted, rtol=1e-12)


def test_large_products_stay_with_blas():
    square, tall = np.zeros((1024, 1024), np.float32), np.zeros((100_000, 64), np.float32)

    assert fusejit.explain(product, square, square).library_calls == ["matmul"]
    assert fusejit.explain(product, tall, tall[:64]).library_calls == []
    assert fusejit.explain(product, tall + 0j, tall[:64]).library_calls == ["matmul"]


def test_products_and_blocks_do_not_depend_on_the_thread_count(tmp_path):
    script = """
        import hashlib

        rng = np.random.default_rng(0)
        x, w, v = rng.normal(size=(3001, 150)), rng.normal(size=(150, 90)), rng.normal(size=3001)
        loss = lambda w, x: np.sum(np.tanh(x @ w) ** 2)
        plain = [fusejit.jit(np.matmul, strict=True)(*pair) for pair in ((x, w), (v, x), (x, x[0]))]
        for y in (*fusejit.value_and_grad(loss)(w, x), *plain):
            print(hashlib.sha256(y.tobytes()).hexdigest())
    """

    one, *others = (run_script(script, tmp_path, FUSEJIT_NUM_THREADS=n) for n in ("1", "3", "200"))

    assert len(one) == 5 and others == [one, one]
