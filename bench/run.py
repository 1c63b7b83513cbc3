"""Time the gallery on the CPU, beside NumPy, numexpr, Numba, JAX and torch.compile.

Every result is checked against float64 NumPy and autograd before it is timed.

    python bench/run.py
    python bench/run.py --rows 'softmax*' --sizes 2^22 --contenders fusejit jax
    python bench/run.py --contenders fusejit --against build/bench/results.json
    python bench/run.py --set loops
    python bench/run.py --set models
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from suite import CHECKOUT, avx2, command
from suite.contenders import CPU_CONTENDERS, FuseJit
from suite.measuring import sample
from suite.oracles import Digest, NumPyOracle
from suite.results import Result, Run, attempt, core_count, describe_host, judge, start, with_timing
from suite.rows import GARCH_STEPS, SETS, Case, Row
from suite.targets import LARGE, MID, PAIR_ROWS, SCALING_ROWS, TINY, cpu_targets
from suite.workers import Failure, Worker
from tqdm import tqdm

COPIED_BYTES = 2**27


class Referee:
    """Checks a contender's results, and times those that are right."""

    def __init__(self, oracle: Worker, budget: float) -> None:
        self.oracle, self.budget = oracle, budget
        self.answers: dict[Case, list[Digest] | Failure] = {}

    def check(self, name: str, worker: Worker, case: Case) -> Result:
        if case not in self.answers:
            self.answers[case] = attempt(self.oracle, "answers", case)
        return judge(name, worker, case, attempt(worker, "first_calls", case), self.answers[case])

    def measure(self, name: str, worker: Worker, case: Case) -> Result:
        result = with_timing(self.check(name, worker, case), worker, "time", case, self.budget)
        attempt(worker, "forget")
        return result


def copy_bandwidth() -> float:
    """Bytes read and written a second when all cores copy an array that no cache holds."""
    cores = core_count()
    source = np.random.default_rng(0).random(COPIED_BYTES // 8)
    pieces = np.array_split(np.ones_like(source), cores), np.array_split(source, cores)
    with ThreadPoolExecutor(cores) as pool:

        def seconds(move: Callable[[np.ndarray, np.ndarray], object]) -> float:
            copy = lambda: list(pool.map(move, *pieces))
            return sample(lambda count: timeit.timeit(copy, number=count), 0.2, 15).seconds

        # Which is faster, memcpy or a vector loop, depends on the processor.
        vector_loop = lambda target, source: np.negative(source, out=target)
        return 2 * COPIED_BYTES / min(seconds(np.copyto), seconds(vector_loop))


def import_seconds(caches: Path) -> float:
    """With bytecode, as after an install: the first of these imports writes it."""
    code = "import numpy, time; t = time.perf_counter(); import fusejit; print(time.perf_counter() - t)"
    environment = os.environ | {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(caches / "bytecode"),
    }
    once = lambda: float(subprocess.check_output([sys.executable, "-c", code], cwd=CHECKOUT, env=environment))
    return statistics.median(once() for _ in range(7))


def is_machine_busy() -> bool:
    """Whether other programs use over a quarter of a core while the suite rests. Known on Linux only."""
    counters, pause = Path("/proc/stat"), 0.5
    if not counters.exists():
        return False
    # The first line counts ticks: in user code, in niced user code, in the kernel, then others.
    ticks = lambda: sum(map(int, counters.read_text().split()[1:4]))
    before = ticks()
    time.sleep(pause)
    return (ticks() - before) / os.sysconf("SC_CLK_TCK") > pause / 4


def time_rows(run: Run, referee: Referee, cases: list[Case], names: list[str], caches: Path) -> None:
    """The contenders take turns on each row, so a machine that drifts treats them alike."""
    cells = [(case, name) for case in cases for name in names if CPU_CONTENDERS[name].can_express(case.row)]
    workers: dict[str, Worker] = {}
    with ExitStack() as stack, tqdm(cells, unit="cell", leave=False, disable=None) as progress:
        for case, name in progress:
            progress.set_description(f"{case.row.name} {case.size} {name}")
            if name not in workers:
                workers[name] = stack.enter_context(Worker(CPU_CONTENDERS[name], False, caches / name))
                start(run, name, workers[name])
            run.results.append(referee.measure(name, workers[name], case))


def probe(run: Run, referee: Referee, rows: list[Row], sizes: list[int], caches: Path) -> None:
    """Measure the targets that need a new process or other sizes."""
    run.import_seconds = import_seconds(caches)
    large_rows = rows if LARGE in sizes else []
    with Worker(FuseJit, False, caches / "fusejit") as worker:
        start(run, "fusejit from the disk cache", worker)
        run.probes["disk cache"] = [referee.check("fusejit", worker, Case(row, sizes[0])) for row in rows]
    pair_rows = [row for row in large_rows if row.name in PAIR_ROWS]
    with Worker(FuseJit, False, caches / "fusejit") as worker:
        # This process has freed no large buffer yet, in which a temporary could hide.
        for row in pair_rows:
            attempt(worker, "first_calls", Case(row, TINY))
        run.probes["memory"] = [referee.check("fusejit", worker, Case(row, LARGE)) for row in pair_rows]
        scaled = [row for row in large_rows if row.name in SCALING_ROWS]
        for name, factor in tqdm([("once", 1), ("tenfold", 10)], "scaling", leave=False, disable=None):
            cases = [Case(row, factor * SCALING_ROWS[row.name] * LARGE) for row in scaled]
            run.probes[name] = [referee.measure("fusejit", worker, case) for case in cases]


def main() -> int:
    parser = command.make_parser(__doc__, SETS, list(CPU_CONTENDERS), Path("build/bench"))
    parser.add_argument(
        "--probes",
        action=argparse.BooleanOptionalAction,
        help="measure import time, disk cache, memory and scaling (default: unless --rows or --against)",
    )
    parser.add_argument("--avx2", action="store_true", help="let no contender use AVX-512")
    options = command.parse(parser)
    if options.avx2:
        avx2.hold_workers()
    # The size of a loop row is GARCH's number of steps; the ODE fit takes a 200th as many.
    # A model has a size of its own.
    is_model = options.selected[0].is_model
    usual = [GARCH_STEPS] if options.set == "loops" else [LARGE] if is_model else [TINY, MID, LARGE]
    sizes = sorted(set(options.sizes or usual))
    wants_probes = (
        not (options.rows or options.against or is_model) if options.probes is None else options.probes
    )
    was_busy = is_machine_busy()
    run = Run(options.set, describe_host() + ", held to AVX2" * options.avx2, copy_bandwidth())
    with tempfile.TemporaryDirectory(prefix="fusejit-bench-", ignore_cleanup_errors=True) as folder:
        caches = Path(folder)
        with Worker(NumPyOracle, False, caches) as oracle:
            referee = Referee(oracle, options.seconds)
            cases = [Case(row, size) for size in sizes for row in options.selected]
            time_rows(run, referee, cases, options.contenders, caches)
            if wants_probes and "fusejit" in options.contenders:
                probe(run, referee, options.selected, sizes, caches)
    # A figure that is too low would flatter every row.
    run.copy_bandwidth = max(run.copy_bandwidth, copy_bandwidth())
    if was_busy or is_machine_busy():
        # OpenMP, which torch.compile and Numba use, can stall for milliseconds on a core that is taken.
        run.machine = f"BUSY WITH OTHER WORK, SO THE TIMES ARE UNRELIABLE: {run.machine}"
    return command.publish(run, options, cpu_targets, "results")


if __name__ == "__main__":
    sys.exit(main())
