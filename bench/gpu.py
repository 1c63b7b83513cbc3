"""Time the gallery and then the models on a GPU, beside CuPy, cupy.fuse, JAX and torch.compile.

The contenders compile side by side in many processes. Then each result is checked against eager PyTorch in
float64, and they take turns to be timed while the others are idle.

    python bench/gpu.py --out results
    python bench/gpu.py --contenders fusejit --against results/gpu.json
    python bench/gpu.py --rehearse --sizes 2^10      # no GPU: the same steps on host arrays
"""

from __future__ import annotations

import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from suite import command
from suite.contenders import GPU_CONTENDERS
from suite.oracles import TorchOracle
from suite.results import Result, Run, attempt, core_count, describe_host, judge, start, with_timing
from suite.rows import Case, Row, rows_of
from suite.targets import GPU_SIZE, gpu_targets
from suite.workers import Failure, Worker
from tqdm import tqdm

# Too small to keep the device busy, so a queue of these calls shows the host's time.
HOST_CASE = Case(Row("main", "triad"), 2**10)
# The cores are dealt out by how long each contender takes to compile.
SHARES = {"fusejit": 3, "fusejit-fastmath": 3, "cupy": 1, "cupy.fuse": 1, "jax": 2, "torch.compile": 5}
MOST_PROCESSES = 7  # for one contender; each holds a few GB of device memory while it works
COMPILING_SHARE = 0.7  # of the time limit


@dataclass
class Assignment:
    """The cases that one process compiles, and later times."""

    name: str
    worker: Worker
    cases: list[Case]
    request: str = "first_calls"
    replies: dict[Case, Any] = field(default_factory=dict)

    def compile(self, run: Run, progress: tqdm) -> None:
        start(run, self.name, self.worker)
        for case in self.cases:
            self.replies[case] = attempt(self.worker, self.request, case)
            progress.update()

    def retry_crowded(self) -> None:
        """Ask again, alone on the device, where the processes together ran out of its memory."""
        for case, reply in self.replies.items():
            if isinstance(reply, Failure) and re.search("out.?of.?memory", str(reply), re.IGNORECASE):
                self.replies[case] = attempt(self.worker, self.request, case)


def assign(names: list[str], cases: list[Case], on_gpu: bool, caches: Path) -> list[Assignment]:
    assignments, total = [], sum(SHARES[name] for name in names)
    for name in names:
        kind = GPU_CONTENDERS[name]
        own = [case for case in cases if kind.can_express(case.row)]
        count = max(1, min(MOST_PROCESSES, len(own), (core_count() - 1) * SHARES[name] // total))
        own = list(dict.fromkeys([*own, HOST_CASE]))
        assignments += [
            Assignment(name, Worker(kind, on_gpu, caches / name), own[i::count]) for i in range(count)
        ]
    return assignments


def compile_all(run: Run, assignments: list[Assignment], deadline: float) -> None:
    total = sum(len(each.cases) for each in assignments)
    for each in assignments:
        each.worker.deadline = deadline
    with (
        tqdm(total=total, desc="compiling", leave=False, disable=None) as progress,
        ThreadPoolExecutor(len(assignments)) as pool,
    ):
        list(pool.map(lambda each: each.compile(run, progress), assignments))


def time_in_turns(
    run: Run, oracle: Assignment, assignments: list[Assignment], cases: list[Case], budget: float, path: Path
) -> None:
    """One request at a time, so the device runs nothing else. A run that is cut short keeps its rows."""

    def measure(case: Case, *request: Any) -> list[Result]:
        results = []
        for each in assignments:
            if case in each.replies:
                result = judge(each.name, each.worker, case, each.replies[case], oracle.replies[case])
                results.append(with_timing(result, each.worker, *request))
        return results

    run.probes["host time"] = measure(HOST_CASE, "time_host", HOST_CASE)
    for case in tqdm(cases, "timing", leave=False, disable=None):
        run.results += measure(case, "time", case, budget)
        run.save(path)


def measure_device(run: Run, oracle: Worker, size: int, budget: float) -> None:
    device = attempt(oracle, "device_name") if oracle.on_gpu else "REHEARSAL WITHOUT A GPU"
    if isinstance(device, Failure):
        sys.exit(f"The GPU benchmark needs PyTorch and a CUDA device (or --rehearse): {device}")
    run.machine = f"{device}; {run.machine}"
    bandwidth = attempt(oracle, "device_copy_bandwidth", 2 * size, budget)
    if isinstance(bandwidth, Failure):
        print(f"The copy bandwidth could not be measured: {bandwidth}", file=sys.stderr)
    else:
        run.copy_bandwidth = bandwidth


def main() -> int:
    parser = command.make_parser(__doc__, ("main", "other"), list(GPU_CONTENDERS), Path("build/bench"))
    parser.set_defaults(seconds=0.125)
    parser.add_argument(
        "--limit", type=float, default=300, help="seconds, after which it reports what it has"
    )
    parser.add_argument("--rehearse", action="store_true", help="use host arrays, to try the script out")
    options = command.parse(parser)
    began, on_gpu, sizes = time.monotonic(), not options.rehearse, sorted(set(options.sizes or [GPU_SIZE]))
    cases = [Case(row, size) for size in sizes for row in options.selected]
    if options.set == "main" and not options.rows:
        cases += [Case(row, sizes[-1]) for row in rows_of("models")]
    run = Run(options.set, describe_host())
    with ExitStack() as stack:
        folder = tempfile.TemporaryDirectory(prefix="fusejit-bench-", ignore_cleanup_errors=True)
        caches = Path(stack.enter_context(folder))
        oracle = Assignment("oracle", Worker(TorchOracle, on_gpu, caches), [*cases, HOST_CASE], "answers")
        contenders = assign(options.contenders, cases, on_gpu, caches)
        everyone = [oracle, *contenders]
        for each in everyone:
            stack.enter_context(each.worker)
        for each in everyone:
            stack.callback(each.worker.hang_up)  # so that they all end at once
        compile_all(run, everyone, began + COMPILING_SHARE * options.limit)
        compiled = time.monotonic()
        for each in everyone:
            each.worker.deadline = began + options.limit
            each.retry_crowded()
        measure_device(run, oracle.worker, sizes[-1], options.seconds)
        time_in_turns(run, oracle, contenders, cases, options.seconds, command.result_path(options, "gpu"))
    print(f"Compiled in {compiled - began:.0f} s, by {len(everyone)} processes at once, slowing first calls.")
    print(f"Timed in {time.monotonic() - compiled:.0f} s.\n")
    return command.publish(run, options, gpu_targets, "gpu")


if __name__ == "__main__":
    sys.exit(main())
