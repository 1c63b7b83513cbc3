"""Time Jacobians, Hessians and batched derivatives beside JAX, which gets its faster Jacobian mode.

Each result is checked first: a dense one against JAX, a sparse one against differences. A sparse derivative
is timed in calls of the plain function.

    python bench/derivatives.py
    python bench/derivatives.py --rows '*hessian*' springs
"""

from __future__ import annotations

import argparse
import fnmatch
import functools
import multiprocessing
import os
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from suite import report
from suite.contenders import Function, Jax
from suite.measuring import sample
from suite.oracles import leaves
from suite.results import describe_host
from suite.targets import Verdict, each_within, mean_at_least
from suite.units import duration, times

# isort: split
# Importing the suite has put the checkout and its kernels on the path.
from derivative_problems import SPARSE, problems

import fusejit

VARIABLES = 100_000
# Past this ratio of rows to columns, only one of JAX's modes fits in memory.
LOPSIDED = 100


class Timed(NamedTuple):
    seconds: float
    first_call: float
    result: object


def timed(function: Function, args: Sequence[object], budget: float) -> Timed:
    start = time.perf_counter()
    function(*args)
    first_call = time.perf_counter() - start
    function(*args)
    timing = sample(lambda count: timeit.timeit(lambda: function(*args), number=count), budget, 15)
    return Timed(timing.seconds, first_call, function(*args))


def with_fusejit(name: str, budget: float) -> Timed:
    function, args = problems(np, fusejit)[name]
    return timed(fusejit.jit(function, strict=True), args, budget)


def with_jax(name: str, budget: float) -> Timed:
    jax = Jax(on_gpu=False).jax

    def jacobian(mode: Function, f: Function, argnums: object = 0) -> Function:
        def evaluate(*args: np.ndarray) -> object:
            ratio = jax.eval_shape(f, *args).size / args[0].size
            chosen = jax.jacfwd if ratio > LOPSIDED else jax.jacrev if ratio < 1 / LOPSIDED else mode
            return chosen(f, argnums)(*args)

        return evaluate

    def in_mode(mode: Function) -> Timed:
        transforms = {name: getattr(jax, name) for name in ("grad", "jvp", "vmap", "hessian")}
        t = SimpleNamespace(jacobian=functools.partial(jacobian, mode), **transforms)
        function, args = problems(jax.numpy, t)[name]
        compiled = jax.jit(function)
        run = timed(lambda *given: jax.block_until_ready(compiled(*given)), jax.device_put(args), budget)
        return run._replace(result=[np.asarray(leaf) for leaf in leaves(run.result)])

    return min(map(in_mode, (jax.jacfwd, jax.jacrev)), key=lambda run: run.seconds)


def sparse_and_plain(name: str, budget: float) -> tuple[Timed, Timed]:
    transform, function, make = SPARSE[name]
    x = make(VARIABLES)
    ours = timed(getattr(fusejit, transform)(function, sparse=True), [x], budget)
    below = fusejit.grad(function) if transform == "hessian" else function
    v = np.random.default_rng(2).normal(size=len(x))
    estimate = (below(x + 1e-6 * v) - below(x - 1e-6 * v)) / 2e-6
    np.testing.assert_allclose(ours.result @ v, estimate, rtol=1e-4, atol=1e-5, err_msg=name)
    return ours, timed(function, [x], budget)


def dense_rows(names: Sequence[str], run: Callable[..., Timed]) -> tuple[str, list[Verdict]]:
    lines, leads = [], {}
    for name in names:
        ours, theirs = run(with_fusejit, name), run(with_jax, name)
        for got, want in zip(leaves(ours.result), theirs.result, strict=True):
            atol = 1e-9 * np.abs(want).max()
            np.testing.assert_allclose(got, want, rtol=1e-7, atol=atol, strict=True, err_msg=name)
        leads[name] = theirs.seconds / ours.seconds
        figures = ours.seconds, theirs.seconds, ours.first_call, theirs.first_call
        lines.append([name, times(leads[name]), *map(duration, figures)])
    return report.table(["row", "speed-up", "fusejit", "jax", "first call", "jax's"], lines), [
        mean_at_least("against JAX", leads, 2),
        each_within("against JAX: no row under 0.8x", leads, times, low=0.8),
    ]


def sparse_rows(names: Sequence[str], run: Callable[..., tuple[Timed, Timed]]) -> tuple[str, list[Verdict]]:
    lines, calls, firsts = [], {}, {}
    for name in names:
        ours, plain = run(sparse_and_plain, name)
        calls[name], firsts[name] = ours.seconds / plain.seconds, ours.first_call
        figures = ours.seconds, plain.seconds, ours.first_call
        lines.append([name, f"{ours.result.nnz:,}", f"{calls[name]:.1f}", *map(duration, figures)])
    return report.table(["row", "entries", "plain calls", "fusejit", "plain", "first call"], lines), [
        each_within(f"sparse, {VARIABLES:,} variables: at most 15 plain calls", calls, times, high=15),
        each_within("sparse: a first call of at most 5 s", firsts, duration, high=5),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", nargs="+", default=["*"], metavar="PATTERN", help="names or patterns")
    parser.add_argument("--seconds", type=float, default=0.5, help="time spent timing each cell")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), metavar="FOLDER")
    options = parser.parse_args()
    groups = list(problems(np, fusejit)), list(SPARSE)
    for pattern in options.rows:
        if not fnmatch.filter([*groups[0], *groups[1]], pattern):
            parser.error(f"no row matches {pattern!r}; the rows are {', '.join(groups[0] + groups[1])}")
    dense, sparse = (
        [n for n in names if any(fnmatch.fnmatch(n, p) for p in options.rows)] for names in groups
    )

    # A process for each library, so that neither shares the other's threads or memory.
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(prefix="fusejit-bench-") as cache,
        ProcessPoolExecutor(1, context) as ours,
        ProcessPoolExecutor(1, context) as theirs,
    ):
        os.environ["FUSEJIT_CACHE_DIR"] = cache
        run = lambda job, name: (
            (theirs if job is with_jax else ours).submit(job, name, options.seconds).result()
        )
        tables, verdicts = zip(dense_rows(dense, run), sparse_rows(sparse, run), strict=True)
    targets = report.table(
        Verdict._fields, [verdict for group in verdicts for verdict in group], text_columns=3
    )
    text = "\n\n".join(["# Benchmark: derivatives", f"{describe_host()}.", *tables, targets]) + "\n"
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results-derivatives.md").write_text(text, encoding="utf-8")
    sys.stdout.write(text)


if __name__ == "__main__":
    main()
