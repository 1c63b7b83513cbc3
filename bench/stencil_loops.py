"""Time stencils in time loops beside `numba.njit` on the same source, and beside JAX's `fori_loop`.

Each contender has a process of its own, and its result is checked against the plain function's.

    python bench/stencil_loops.py
    python bench/stencil_loops.py --rows 'heat*' --sizes 18
"""

from __future__ import annotations

import argparse
import copy
import fnmatch
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from suite import report
from suite.contenders import Function
from suite.results import describe_host
from suite.targets import Verdict, each_within, mean_at_least
from suite.units import duration, times

# isort: split
# Importing the suite has put the checkout and its kernels on the path.
import stencils

import fusejit

CONTENDERS = ("fusejit", "numba", "jax")
UPDATES = 1 << 25
ROUNDS = 4


def compiled(contender: str, name: str) -> tuple[Function, Function]:
    """The function, and what makes its arguments from NumPy's."""
    function, step, _, _ = stencils.STENCILS[name]
    if contender == "fusejit":
        return fusejit.jit(function, strict=True), copy.copy
    if contender == "numba":
        import numba.extending

        for helper in stencils.HELPERS:
            numba.extending.register_jitable(helper)
        return numba.njit(function), copy.copy
    import jax

    jax.config.update("jax_enable_x64", True)

    @jax.jit
    def looped(*args: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, args[-1], lambda _, grids: step(jax.numpy, *grids), args[:-1])[0]

    return lambda *args: looped(*args).block_until_ready(), lambda x: jax.numpy.array(x).block_until_ready()


def seconds(contender: str, name: str, elements: int) -> float:
    function, upload = compiled(contender, name)
    args = stencils.arguments(name, elements, UPDATES)
    brief = [*args[:-1], 9]
    wanted = stencils.STENCILS[name][0](*copy.deepcopy(brief))
    np.testing.assert_allclose(function(*map(upload, brief)), wanted, rtol=1e-9, atol=1e-12)
    found = []
    for _ in range(ROUNDS + 2):  # two compile
        own = list(map(upload, args))
        start = time.perf_counter()
        function(*own)
        found.append(time.perf_counter() - start)
    return min(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", nargs="+", default=["*"], metavar="PATTERN", help="names or patterns")
    parser.add_argument(
        "--sizes", nargs="+", type=int, default=[12, 18, 22], help="elements, as powers of two"
    )
    parser.add_argument("--out", type=Path, default=Path("build/bench"), metavar="FOLDER")
    options = parser.parse_args()
    names = [name for name in stencils.STENCILS if any(fnmatch.fnmatch(name, p) for p in options.rows)]
    if not names:
        parser.error(f"no row matches; the rows are {', '.join(stencils.STENCILS)}")

    lines, ratios = [], dict[str, float | None]()
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {each: stack.enter_context(ProcessPoolExecutor(1, spawn)) for each in CONTENDERS}
        for name, power in ((name, power) for name in names for power in options.sizes):
            own, *peers = (
                worker.submit(seconds, each, name, 2**power).result() for each, worker in workers.items()
            )
            ratios[f"{name} at 2**{power}"] = min(peers) / own
            lines.append([name, f"2**{power}", duration(own), *[times(peer / own) for peer in peers]])
    what = "stencils against Numba and JAX"
    verdicts = [
        mean_at_least(what, ratios, 1.5),
        each_within(f"{what}: no row under 1x", ratios, times, low=1),
    ]
    tables = (
        report.table(["row", "size", "time", *CONTENDERS[1:]], lines),
        report.table(Verdict._fields, verdicts, text_columns=3),
    )
    text = "\n\n".join(["# Benchmark: stencils", f"{describe_host()}.", *tables]) + "\n"
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results-stencils.md").write_text(text, encoding="utf-8")
    sys.stdout.write(text)


if __name__ == "__main__":
    main()
