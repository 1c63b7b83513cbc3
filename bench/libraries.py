"""Time steps with draws beside NumPy, an ODE fit beside finite differences, and histograms beside Numba.

python bench/libraries.py
"""

from __future__ import annotations

import argparse
import functools
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import numba
import numpy as np
from scipy.optimize import approx_fprime
from suite import report
from suite.measuring import sample
from suite.oracles import leaves
from suite.results import describe_host
from suite.targets import Verdict, each_within
from suite.units import duration, times

# isort: split
# Importing the suite has put the checkout and its kernels on the path.
from library_problems import HISTOGRAMS, STEPS, chain_misfit, histogram_loop

import fusejit

PARAMETER_COUNTS = (5, 10, 20)
Pair = tuple[Callable[[], object], Callable[[], object]]


def checked_step(name: str) -> Pair:
    function, arrays = STEPS[name]
    ours, theirs = (
        functools.partial(each, *arrays, np.random.default_rng(1))
        for each in (fusejit.jit(function, strict=True), function)
    )
    for _ in range(10):
        for got, want in zip(leaves(ours()), leaves(theirs()), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-12, err_msg=name)
    return ours, theirs


def checked_fit(count: int) -> Pair:
    rates = np.linspace(0.5, 1.5, count)
    ours = functools.partial(fusejit.grad(chain_misfit), rates)
    theirs = functools.partial(approx_fprime, rates, chain_misfit, 1e-6)
    for _ in range(3):
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-2, atol=1e-3)
    return ours, theirs


def checked_histogram(name: str, power: int) -> Pair:
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal(2**power).clip(-2.9, 2.9), rng.random(2**power)
    ours = functools.partial(fusejit.jit(HISTOGRAMS[name], strict=True), x, weights)
    theirs = functools.partial(numba.njit(histogram_loop), x, weights)
    for _ in range(3):
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-9, err_msg=name)
    return ours, theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent timing each cell")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), metavar="FOLDER")
    options = parser.parse_args()

    def seconds(function: Callable[[], object]) -> float:
        return sample(lambda count: timeit.timeit(function, number=count), options.seconds, 15).seconds

    groups = {
        "plain NumPy": {name: checked_step(name) for name in STEPS},
        "finite differences": {
            f"ODE fit, {count} parameters": checked_fit(count) for count in PARAMETER_COUNTS
        },
        "a loop in Numba": {
            f"{name}, 2**{power}": checked_histogram(name, power) for name in HISTOGRAMS for power in (16, 22)
        },
    }
    lines, verdicts = [], []
    for peer, rows in groups.items():
        timed = {name: (seconds(ours), seconds(theirs)) for name, (ours, theirs) in rows.items()}
        lines += [[name, peer, times(b / a), duration(a), duration(b)] for name, (a, b) in timed.items()]
        leads = {name: b / a for name, (a, b) in timed.items()}
        verdicts.append(each_within(f"faster than {peer}", leads, times, low=1))
    table = report.table(["row", "peer", "speed-up", "fusejit", "peer's time"], lines, text_columns=2)
    targets = report.table(Verdict._fields, verdicts, text_columns=3)
    text = (
        "\n\n".join(["# Benchmark: draws, solvers and histograms", f"{describe_host()}.", table, targets])
        + "\n"
    )
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results-libraries.md").write_text(text, encoding="utf-8")
    sys.stdout.write(text)


if __name__ == "__main__":
    main()
