"""Dask arrays, and sending functions to other processes. The oracle is the plain function on Dask arrays."""

import pickle
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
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


@pytest.mark.parametrize("function", [lambda x: x - x.mean(axis=0), lambda x: x[::-1] + x, lambda x: x @ x.T])
def test_other_functions_give_dasks_own_answer(function):
    with pytest.warns(fusejit.FallbackWarning, match="dask's own rules"):
        assert_same(fusejit.jit(function)(chunked()), function(chunked()))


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
        counts = client.run(lambda: fusejit.stats()).values()

    assert len(counts) == 2
    assert all(each.traces and not each.fallbacks for each in counts)
