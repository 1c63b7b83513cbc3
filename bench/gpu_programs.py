"""Time loops and derivatives on a GPU beside JAX, and add them to the run that `bench/gpu.py` saved.

A row counts only if the two agree. The file is written again after each row.

    python bench/gpu_programs.py --out results
    python bench/gpu_programs.py --rehearse --rows 'tiny*'   # no GPU: the same steps on host arrays
"""

from __future__ import annotations

import argparse
import fnmatch
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from suite.contenders import Contender, Function, FuseJit, Jax
from suite.measuring import sample
from suite.oracles import leaves
from suite.results import Result, Run, describe_host
from suite.targets import GPU_SIZE

# isort: split
# Importing the suite has put the checkout and its kernels on the path.
import derivative_problems
import stencils

import fusejit

ELEMENTS, STEPS = 1 << 22, 200
REHEARSED_ELEMENTS = 1 << 10


def normalised_steps(jax: Any) -> tuple[Function, Function]:
    """A time loop with a sum in each step."""

    def step(xp: Any, x: Any) -> Any:
        y = x + 0.5 * xp.sin(x)
        return y / xp.sqrt(xp.mean(y * y))

    def ours(x: Any) -> Any:
        for _ in range(5 * STEPS):
            x = step(np, x)
        return x

    return ours, lambda x: jax.lax.fori_loop(0, 5 * STEPS, lambda _, old: step(jax.numpy, old), x)


def rows(jax: Any, elements: int) -> Iterator[tuple[str, Function, Function, Sequence[Any]]]:
    """A name, fusejit's function, JAX's, and NumPy's arguments. Loops and derivatives take turns."""
    ours, theirs = derivative_problems.problems(np, fusejit), derivative_problems.problems(jax.numpy, jax)
    yield "normalised_steps", *normalised_steps(jax), [np.random.default_rng(0).random(elements)]
    loops = iter(stencils.STENCILS.items())
    for name, (function, args) in ours.items():
        for loop, (plain, step, _, _) in [pair] if (pair := next(loops, None)) else []:

            def on_copies(*grids: Any, plain: Function = plain) -> Any:
                return plain(*[grid.copy() for grid in grids], STEPS)

            def looped(*grids: Any, step: Function = step) -> Any:
                return jax.lax.fori_loop(0, STEPS, lambda _, old: step(jax.numpy, *old), grids)[0]

            yield loop, on_copies, looped, stencils.arguments(loop, elements, 0)[:-1]
        yield name, function, theirs[name][0], args


def measure(
    row: str, pairs: dict[str, tuple[Contender, Function]], args: Sequence[Any], budget: float
) -> list[Result]:
    given = {name: fusejit.tree_map(each.upload, list(args)) for name, (each, _) in pairs.items()}
    found = [[each.download(y) for y in leaves(f(*given[name]))] for name, (each, f) in pairs.items()]
    for got, wanted in zip(*found, strict=True):
        if not np.allclose(got, wanted, rtol=1e-7, atol=1e-9 * np.abs(wanted).max()):
            return [Result(row, GPU_SIZE, "fusejit", "wrong", "differs from JAX")]
    results = []
    for name, (each, f) in pairs.items():

        def first(*own: Any, f: Function = f) -> Any:
            return next(leaves(f(*own)))

        seconds: Callable[[int], float] = lambda count, e=each, n=name: e.seconds(first, given[n], count)
        timing = sample(seconds, budget, 5)
        results.append(Result(row, GPU_SIZE, name, "right", seconds=timing.seconds, spread=timing.spread))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", nargs="+", default=["*"], metavar="PATTERN", help="names or patterns")
    parser.add_argument("--limit", type=float, default=100, help="seconds, after which no row is begun")
    parser.add_argument("--seconds", type=float, default=0.125, help="time spent timing each cell")
    parser.add_argument("--rehearse", action="store_true", help="use host arrays, to try the script out")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), metavar="FOLDER")
    options = parser.parse_args()
    deadline, path = time.monotonic() + options.limit, options.out / "gpu.json"
    own, peer = FuseJit(not options.rehearse), Jax(not options.rehearse)
    options.out.mkdir(parents=True, exist_ok=True)
    machine = "REHEARSAL WITHOUT A GPU; " * options.rehearse + describe_host()
    run, failures = Run.load(path) if path.exists() else Run("main", machine), 0
    for name, ours, theirs, args in rows(peer.jax, REHEARSED_ELEMENTS if options.rehearse else ELEMENTS):
        if time.monotonic() > deadline or not any(fnmatch.fnmatch(name, p) for p in options.rows):
            continue
        pairs = {"fusejit": (own, fusejit.jit(ours, strict=True)), "jax": (peer, peer.jax.jit(theirs))}
        try:
            results = measure(name, pairs, args, options.seconds)
        except Exception as error:
            results = [Result(name, GPU_SIZE, "fusejit", note=f"{error!r}\n{traceback.format_exc()}")]
        run.results = [each for each in run.results if each.row != name] + results
        run.save(path)
        failures += results[0].status != "right"
        print(name, *[f"{x.contender} {x.seconds or x.status} {x.note}".strip() for x in results], sep="; ")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
