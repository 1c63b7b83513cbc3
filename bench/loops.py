"""Time programs with Python loops beside plain Python, and beside `numba.njit` on the same source.

Each program has a process of its own and an empty cache. Its results are checked against the plain
function's first, and its gradient against differences.

    python bench/loops.py
    python bench/loops.py --rows 'wave' 'gram*' --scale 10
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import fnmatch
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from suite import report
from suite.contenders import Function
from suite.results import describe_host
from suite.targets import Verdict, each_within, mean_at_least
from suite.units import duration, times

# isort: split
# Importing the suite has put the checkout and its kernels on the path.
import loop_programs
import textbook_programs

import fusejit

SETS = {"loop programs": loop_programs, "textbook programs": textbook_programs}
FEWEST_ROUNDS = 4


class Timings(NamedTuple):
    """In seconds, by contender. Numba is missing where it cannot compile the program."""

    first: dict[str, float]
    best: dict[str, float]

    def ratio(self, slower: str, faster: str) -> float | None:
        return self.best[slower] / self.best[faster] if {slower, faster} <= self.best.keys() else None


def weighted(function: Function) -> Function:
    def loss(*args: object) -> object:
        result = function(*args)
        return np.sum(result * np.cos(np.arange(np.size(result))).reshape(np.shape(result)))

    return loss


def check_values(compiled: Function, function: Function, args: Sequence[object]) -> None:
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    for got, want in zip([compiled(*ours), *ours], [function(*theirs), *theirs], strict=True):
        if isinstance(want, np.random.Generator):
            got, want = got.random(), want.random()
        np.testing.assert_allclose(got, want, rtol=1e-7, atol=1e-9 * np.nanmax(np.abs(want)), strict=True)


def check_gradient(gradient: Function, loss: Function, args: Sequence[object], argnum: int) -> None:
    direction = np.random.default_rng(1).normal(size=np.shape(args[argnum]))[()]

    def along(step: float) -> float:
        return loss(*[x + step * direction if k == argnum else copy.deepcopy(x) for k, x in enumerate(args)])

    slope = np.sum(gradient(*copy.deepcopy(args)) * direction)
    np.testing.assert_allclose(slope, (along(1e-7) - along(-1e-7)) / 2e-7, rtol=1e-3)


def seconds_of(function: Function, args: Sequence[object]) -> float:
    own = copy.deepcopy(args)
    start = time.perf_counter()
    function(*own)
    return time.perf_counter() - start


def measure(set_name: str, name: str, scale: int, budget: float, with_numba: bool) -> Timings:
    function, make, argnum = SETS[set_name].LOOPS[name]
    args, contenders = make(scale), {"fusejit": fusejit.jit(function, strict=True)}
    if argnum is not None:
        contenders["gradient"] = fusejit.grad(weighted(function), argnum)
    first = {key: seconds_of(each, args) for key, each in contenders.items()}
    check_values(contenders["fusejit"], function, make(1))
    if argnum is not None:
        check_gradient(contenders["gradient"], weighted(function), make(1), argnum)
    if with_numba:
        import numba.extending

        for helper in SETS[set_name].HELPERS:
            numba.extending.register_jitable(helper)
        warnings.simplefilter("ignore", numba.NumbaPerformanceWarning)
        # For some calls that it cannot type, Numba fails an assertion.
        with contextlib.suppress(numba.core.errors.NumbaError, AssertionError):
            first["numba"] = seconds_of(compiled := numba.njit(function), args)
            contenders["numba"] = compiled

    # In turns, so that a slow spell of the machine meets them all.
    rounds, end = list[dict[str, float]](), time.perf_counter() + budget
    while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < end:
        rounds.append({key: seconds_of(each, args) for key, each in contenders.items()})
    best = {key: min(each[key] for each in rounds) for key in contenders}
    plain = seconds_of(function, args)
    return Timings(first, best | {"plain": plain if plain > 0.3 else min(plain, seconds_of(function, args))})


def summary(set_name: str, rows: dict[str, Timings]) -> tuple[str, list[Verdict]]:
    def column(slower: str, faster: str) -> dict[str, float | None]:
        return {name: x for name, row in rows.items() if (x := row.ratio(slower, faster)) is not None}

    numba, plain, cost = column("numba", "fusejit"), column("plain", "fusejit"), column("gradient", "fusejit")
    firsts = {name: max(row.first["fusejit"], row.first.get("gradient", 0)) for name, row in rows.items()}

    def cell(figure: float | None, show: Callable[[float], str]) -> str:
        return "" if figure is None else show(figure)

    lines = [
        [
            name,
            duration(row.best["fusejit"]),
            *[cell(figures.get(name), times) for figures in (numba, plain, cost)],
            *[cell(row.first.get(key), duration) for key in ("fusejit", "gradient", "numba")],
        ]
        for name, row in rows.items()
    ]
    header = ["row", "time", "numba", "plain", "gradient's cost", "first call", "gradient's", "numba's"]
    inverse_cost = {name: 5 / figure for name, figure in cost.items() if figure}
    return report.table(header, lines), [
        mean_at_least(f"{set_name} against Numba", numba, 1.5),
        each_within(f"{set_name} against Numba: no row under 0.7x", numba, times, low=0.7),
        each_within(f"{set_name}: no row slower than the plain function", plain, times, low=1),
        mean_at_least(f"{set_name}: 5 calls over a gradient's time", inverse_cost, 1),
        each_within(f"{set_name}: a first call of at most 3 s", firsts, duration, high=3),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", nargs="+", default=["*"], metavar="PATTERN", help="names or patterns")
    parser.add_argument("--scale", type=int, default=100, help="how many times the smallest job")
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent timing each row")
    parser.add_argument("--no-numba", action="store_true", help="leave out Numba, which is slow to compile")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), metavar="FOLDER")
    options = parser.parse_args()
    names = [name for module in SETS.values() for name in module.LOOPS]
    for pattern in options.rows:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no row matches {pattern!r}; the rows are {', '.join(names)}")

    def run(set_name: str, name: str) -> Timings:
        with tempfile.TemporaryDirectory(prefix="fusejit-bench-") as cache:
            os.environ["FUSEJIT_CACHE_DIR"] = cache
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                settings = options.scale, options.seconds, not options.no_numba
                return worker.submit(measure, set_name, name, *settings).result()

    parts, verdicts = ["# Benchmark: Python loops", f"{describe_host()}."], []
    for set_name, module in SETS.items():
        chosen = [name for name in module.LOOPS if any(fnmatch.fnmatch(name, p) for p in options.rows)]
        if chosen:
            table, own = summary(set_name, {name: run(set_name, name) for name in chosen})
            parts, verdicts = [*parts, f"## {set_name.capitalize()}", table], [*verdicts, *own]
    text = "\n\n".join([*parts, report.table(Verdict._fields, verdicts, text_columns=3)]) + "\n"
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results-python-loops.md").write_text(text, encoding="utf-8")
    sys.stdout.write(text)


if __name__ == "__main__":
    main()
