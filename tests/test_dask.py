"""Dask arrays, and sending functions to other processes. The oracle is the plain function on Dask arrays."""

import pickle
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.optimize
import scipy.special
import xarray as xr
from numpy.testing import assert_allclose

import fusejit

DATA = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)


def chunked(values=DATA, chunks=(4, 3)):
    return da.from_array(values, chunks=chunks)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.8 * (x + 0.044715 * x**3)))


def accumulated(x):
    y = z = x * 2
    y += 1  # Dask makes a new array
    return y * z


def assert_same(found, expected):
    assert (type(found), found.chunks, found.dtype) == (da.Array, expected.chunks, expected.dtype)
    assert_allclose(*dask.compute(found, expected, scheduler="sync"), rtol=1e-5, atol=1e-6, strict=True)


def new_tasks(result, *inputs):
    return set(result.dask).difference(*[x.dask for x in inputs if isinstance(x, da.Array)])


ELEMENTWISE = {
    "gelu": (gelu, chunked()),
    "where, clip and astype": (lambda x: np.where(x > 0, np.clip(x, 0, 1), -x).astype(float), chunked()),
    "scipy": (lambda x: scipy.special.expit(x) * 2, chunked()),
    "a number": (lambda x, k: k * x + np.exp(k), chunked(), 0.5),
    "the whole array's size": (lambda x: x / x.size + x.shape[0], chunked()),
    "broadcasting": (lambda x, y: x * y + y, chunked(), chunked(DATA[:, :1], (4, 1))),
    "unary plus": (lambda x: +(x > 0), chunked()),
    "in place": (accumulated, chunked()),
}


@pytest.mark.parametrize("case", ELEMENTWISE)
def test_an_elementwise_function_is_one_task_a_chunk(case):
    function, *args = ELEMENTWISE[case]
    compiled = fusejit.jit(function, strict=True)
    for _ in range(3):
        result = compiled(*args)
        assert len(new_tasks(result, *args)) == result.npartitions
    before = fusejit.stats().fallbacks
    assert_same(result, function(*args))
    assert fusejit.stats().fallbacks == before


def test_chunks_that_differ_and_numpy_operands_are_lined_up():
    def function(x, y, w):
        return x * y + (w - w.mean()), -y

    args = chunked(), chunked(chunks=(3, 6)), np.arange(6.0)
    for pair in zip(fusejit.jit(function, strict=True)(*args), function(*args), strict=True):
        assert_same(*pair)


def test_nothing_is_computed_until_it_is_asked_for():
    def unreadable(chunk):
        raise OSError("the disk was read")

    result = fusejit.jit(gelu, strict=True)(chunked().map_blocks(unreadable, meta=DATA[:0, :0]))
    with pytest.raises(OSError, match="the disk was read"):
        result.compute(scheduler="sync")


def test_what_the_function_reads_is_settled_at_the_call():
    scale, rng = np.full(6, 2, np.float32), np.random.default_rng(1)
    result = fusejit.jit(lambda x: x * scale + rng.random(), strict=True)(chunked())
    scale[:] = 100

    assert_allclose(result.compute(), DATA * 2 + np.random.default_rng(1).random(), atol=1e-6)


@pytest.mark.parametrize("function", [lambda x: x - x.max(axis=0), lambda x: x[::-1] + x, lambda x: x @ x.T])
def test_other_functions_give_dasks_own_answer(function):
    with pytest.warns(fusejit.FallbackWarning, match="dask's own rules"):
        assert_same(fusejit.jit(function)(chunked()), function(chunked()))


ROWS = chunked(DATA.astype(float), (2, 6))
WEIGHTS, TARGETS = np.linspace(-1, 1, 6), np.arange(8.0)
REDUCING = {
    "a sum": lambda x: np.sin(x).sum(),
    "a mean of columns": lambda x: np.mean(x * x, axis=0, keepdims=True),
    "a mean of rows": lambda x: (x > 0).mean(axis=-1),
    "centred": lambda x: x - x.mean(axis=0),
    "rows as shares": lambda x: (np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)).sum(axis=0),
    "a residual": lambda x: ((x @ WEIGHTS - TARGETS) ** 2).mean() + 1,
    "columns": lambda x: (x[:, 0, None] * x[:, 1:].dot(np.ones((5, 2)))).sum(0),
    "all pairs": lambda x: (x[:, 0, None] * x[None, :, 1]).sum(),
}


@pytest.mark.parametrize("chunks", [(2, 6), (3, 4)])
@pytest.mark.parametrize("case", REDUCING)
def test_sums_and_means(case, chunks):
    compiled, x = fusejit.jit(REDUCING[case], strict=True), chunked(chunks=chunks)
    for _ in range(3):
        result = compiled(x)
    assert_same(result, REDUCING[case](x))


def test_a_sum_is_one_task_a_chunk_under_dasks_own_reduction():
    result = fusejit.jit(lambda x: gelu(x @ WEIGHTS).sum(), strict=True)(ROWS)

    assert len(new_tasks(result, ROWS)) <= 1 + ROWS.npartitions + len(new_tasks(ROWS.sum(), ROWS))


def misfit(w, scale, row_weights, x):
    prediction = np.tanh(x @ w) * scale
    centred = prediction - prediction.mean()
    return (row_weights * (centred - TARGETS) ** 2).mean() + np.sum(w**2) + (x * w).sum(0).sum()


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
def test_a_gradient_in_plain_parameters(scheduler):
    both, parameters = fusejit.value_and_grad(misfit, (0, 1, 2)), (WEIGHTS, 2.0, TARGETS / 8)
    value, gradients = both(*parameters, ROWS.compute())

    with dask.config.set(scheduler=scheduler):
        for _ in range(3):
            found = both(*parameters, ROWS)
            assert_allclose(np.hstack([found[0], *found[1]]), np.hstack([value, *gradients]), rtol=1e-12)


def test_compute_inside_the_function_and_an_outside_array():
    def loss(w):
        return np.log(((ROWS @ w) ** 2).sum().compute())

    whole = ROWS.compute()

    assert_allclose(fusejit.jit(loss, strict=True)(WEIGHTS), loss(WEIGHTS))
    assert_allclose(fusejit.grad(loss)(WEIGHTS), 2 * whole.T @ (whole @ WEIGHTS) / np.exp(loss(WEIGHTS)))


def test_a_second_derivative_is_refused():
    with pytest.raises(fusejit.TraceError, match="no second derivative"):
        fusejit.hessian(lambda w, x: ((x @ w) ** 2).sum())(WEIGHTS, ROWS)


def test_shapes_that_do_not_broadcast_raise_at_the_call():
    with pytest.raises(ValueError, match="broadcast"):
        fusejit.jit(lambda x, y: x + y)(chunked(), chunked(DATA.T))


def test_masked_chunks_keep_their_masks():
    with pytest.warns(fusejit.FallbackWarning):
        result = fusejit.jit(gelu)(da.ma.masked_less(chunked(), 0))
    assert np.array_equal(result.compute().mask, DATA < 0)


def test_functions_of_a_notebook_survive_cloudpickle():
    notebook = """
import sys, cloudpickle, numpy as np, fusejit
scale = 3.0
@fusejit.jit(strict=True)
def helper(x):
    return np.sin(x) * scale
def loss(x):
    return helper(x).sum()
helper(np.ones(2))
sys.stdout.buffer.write(cloudpickle.dumps([helper, fusejit.grad(loss), fusejit.value_and_grad(loss)]))
"""
    sent = subprocess.run([sys.executable, "-c", notebook], capture_output=True, check=True).stdout
    helper, gradient, both = pickle.loads(sent)

    x = np.arange(3.0)
    assert helper.strict
    assert_allclose(helper(x), 3 * np.sin(x))
    assert_allclose([gradient(x), both(x)[1]], [3 * np.cos(x)] * 2)


@pytest.mark.slow
def test_on_a_cluster_of_two_processes():
    from distributed import Client, LocalCluster

    def softmax(x):
        e = np.exp(x - x.max(axis=-1, keepdims=True))
        return e / e.sum(axis=-1, keepdims=True)

    rows = chunked(np.tile(DATA, (8, 1)), (4, 6))
    whole, compiled = rows.compute(), fusejit.jit(softmax, strict=True)
    gradient = fusejit.grad(lambda x: (np.sin(x) ** 2).sum())
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        assert_allclose(
            fusejit.jit(lambda x: np.exp(x) * 2, strict=True)(rows).compute(), np.exp(whole) * 2, 1e-6
        )
        assert_allclose(rows.map_blocks(compiled).compute(), softmax(whole), 1e-5)
        assert_allclose(rows.map_blocks(gradient).compute(), np.sin(2 * whole), atol=1e-6)
        cores = {"input_core_dims": [["x"]], "output_core_dims": [["x"]], "dask": "parallelized"}
        labelled = xr.apply_ufunc(compiled, xr.DataArray(rows, dims=("t", "x")), **cores)
        assert_allclose(labelled.compute(), softmax(whole), 1e-5)
        loss = fusejit.value_and_grad(lambda w, x, y: ((x @ w - y) ** 2).mean())
        fit = scipy.optimize.minimize(loss, np.zeros(6), (rows, rows @ WEIGHTS), jac=True, tol=1e-9)
        assert_allclose(fit.x, WEIGHTS, atol=1e-5)
        counts = client.run(lambda: fusejit.stats()).values()

    assert len(counts) == 2
    assert all(each.traces and not each.fallbacks for each in counts)
