import jobs
import numpy as np
import pytest
from agreement import assert_calls_agree, leaves, on_each_backend

import fusejit

# Arguments for each maker at which the emulator, and the longest Python loops, stay quick.
SMALL = {
    "black_scholes": {"n": 300},
    "implied_vol": {"n": 100},
    "zinb_glm": {"n": 200},
    "garch": {"T": 40},
    "transformer": {"B": 2, "T": 4, "C": 8, "V": 11},
    "tv_denoise": {"n": 12},
    "wave_fd": {"n": 20, "nt": 6},
    "haversine": {"n": 30, "m": 20},
    "phase_retrieval": {"n": 8},
    "heat_fit": {"n": 9, "steps": 3},
    "nbody": {"n": 7, "steps": 2},
    "mixture": {"n": 40, "k": 2},
    "em_step": {"n": 40, "k": 2},
    "ode_fit": {"steps": 4},
    "colour": {"n": 6},
    "gaussian_process": {"n": 15},
}
DIFFERENTIABLE = [name for name, (_, _, argnum) in jobs.WORKLOADS.items() if argnum is not None]


def check_value(name, backend, sizes):
    function, make_args, _ = jobs.WORKLOADS[name]
    compiled = fusejit.jit(function, backend=backend, strict=True)
    assert_calls_agree(
        compiled, function, lambda: make_args(**sizes), slack=10 if name == "transformer" else 100
    )


def check_gradient(name, backend, sizes):
    function, make_args, argnum = jobs.WORKLOADS[name]
    point = make_args(**sizes)[argnum]
    gradient = leaves(fusejit.grad(function, argnum, backend=backend)(*make_args(**sizes)))
    rng = np.random.default_rng(0)
    direction = [rng.standard_normal(p.shape) for p in leaves(point)]

    def along(step):
        moved = [p.astype(np.float64) + step * d for p, d in zip(leaves(point), direction, strict=True)]
        args = list(make_args(**sizes))
        args[argnum] = dict(zip(sorted(point), moved, strict=True)) if isinstance(point, dict) else moved[0]
        return function(*args)

    slope = sum(float(np.sum(g * d)) for g, d in zip(gradient, direction, strict=True))
    np.testing.assert_allclose(slope, (along(1e-7) - along(-1e-7)) / 2e-7, rtol=1e-3, equal_nan=False)


@pytest.mark.parametrize(("name", "backend"), on_each_backend(jobs.WORKLOADS, {"haversine"}))
def test_job_gives_numpys_answer(name, backend):
    check_value(name, backend, SMALL[name])


@pytest.mark.parametrize(("name", "backend"), on_each_backend(DIFFERENTIABLE, {"black_scholes"}))
def test_gradient_of_job_matches_differences(name, backend):
    check_gradient(name, backend, SMALL[name])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", jobs.WORKLOADS)
def test_job_at_full_size(name, backend):
    check_value(name, backend, {})
    if name in DIFFERENTIABLE:
        check_gradient(name, backend, {})
