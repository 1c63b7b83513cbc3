"""Every float32 of ordinary size, against the float64 function, which is itself tested against mpmath."""

import numpy as np
import pytest
from lane_kernels import compile_lanes
from ulp_measure import BOUND

from fusejit.backends.cpu.target import NAMED_TARGETS, host_target
from fusejit.lanes import apply_function

RUN = 256  # Consecutive floats that one lane goes through.
TARGETS = [target for target in NAMED_TARGETS.values() if target.runs_here] or [host_target()]


def worst_error_in_run(name, first_bits):
    def step(state):
        offset, worst = state
        x = (first_bits + offset).bitcast(np.float32)
        truth = apply_function(name, [x.convert(np.float64)])
        ulp = (truth.bitcast(np.int64) & (0x7FF << 52)).bitcast(np.float64) * 2.0**-23
        error = abs(apply_function(name, [x]).convert(np.float64) - truth) / ulp
        return offset + 1, apply_function("maximum", [worst, error])

    start = (first_bits.like(0), first_bits.emitter.literal(0, np.dtype(np.float64)))
    return first_bits.emitter.repeat(lambda state: state[0] < RUN, step, start)[1]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)
@pytest.mark.parametrize("name", ["exp", "tanh", "erf", "sin", "expit", "log_expit"])
def test_every_ordinary_float32_is_within_the_bound(name, target):
    run = compile_lanes(lambda bits: [worst_error_in_run(name, bits)], "i", target)
    low, high = np.array([2**-5, 16], np.float32).view(np.int32)
    positive = np.arange(low, high, RUN, dtype=np.int32)
    (errors,) = run(np.concatenate([positive, positive | np.int32(-(2**31))]))
    assert 0.4 < errors.max() <= BOUND
