"""The record of a run, and the steps that fill it: check first, then time."""

from __future__ import annotations

import json
import os
import platform
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from suite.measuring import FirstCalls
from suite.oracles import Digest, disagreement
from suite.rows import Case
from suite.workers import Failure, Worker


@dataclass
class Result:
    row: str
    size: int
    contender: str
    status: str = "failed"  # or "wrong", or "right"
    note: str = ""
    seconds: float | None = None
    spread: float | None = None
    first_call: float | None = None
    second_call: float | None = None
    peak_bytes: int | None = None
    least_bytes: int | None = None  # each argument read once, each result written once
    is_stored: bool = False  # taken from an earlier run


@dataclass
class Run:
    set: str
    machine: str
    copy_bandwidth: float | None = None
    versions: dict[str, str] = field(default_factory=dict)
    start_up: dict[str, float] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    # Measurements outside the table of rows, such as first calls from the disk cache.
    probes: dict[str, list[Result]] = field(default_factory=dict)
    import_seconds: float | None = None
    stored_from: str | None = None

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(result.contender for result in self.results))

    @property
    def sizes(self) -> list[int]:
        return sorted({result.size for result in self.results})

    @property
    def rows(self) -> list[str]:
        return list(dict.fromkeys(result.row for result in self.results))

    @property
    def problems(self) -> list[Result]:
        probes = [result for results in self.probes.values() for result in results]
        return [result for result in self.results + probes if result.status != "right"]

    def find(self, row: str, size: int, contender: str) -> Result | None:
        key = (row, size, contender)
        return next((each for each in self.results if (each.row, each.size, each.contender) == key), None)

    def seconds(self, row: str, size: int, contender: str) -> float | None:
        result = self.find(row, size, contender)
        return None if result is None else result.seconds

    def speed_up(self, row: str, size: int, peers: tuple[str, ...]) -> float | None:
        """How many times faster fusejit is than the fastest of the `peers` that were timed."""
        own = self.seconds(row, size, "fusejit")
        theirs = [seconds for peer in peers if (seconds := self.seconds(row, size, peer))]
        return min(theirs) / own if own and theirs else None

    def bandwidth_share(self, result: Result | None) -> float | None:
        if result is None or not (result.seconds and result.least_bytes and self.copy_bandwidth):
            return None
        return result.least_bytes / result.seconds / self.copy_bandwidth

    def add_stored(self, earlier: Run, source: Path) -> None:
        """Fill in the contenders that this run left out."""
        timed, cases = self.contenders, {(result.row, result.size) for result in self.results}
        for result in earlier.results:
            if result.contender not in timed and (result.row, result.size) in cases:
                self.results.append(replace(result, is_stored=True))
                self.stored_from = f"{source} ({earlier.machine})"
        self.versions = earlier.versions | self.versions
        self.start_up = earlier.start_up | self.start_up

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> Run:
        fields = json.loads(path.read_text())
        as_results = lambda items: [Result(**item) for item in items]
        fields["results"] = as_results(fields["results"])
        fields["probes"] = {name: as_results(items) for name, items in fields["probes"].items()}
        return Run(**fields)


def attempt(worker: Worker, method: str, *args: Any) -> Any:
    """The worker's reply, or the `Failure`."""
    try:
        return worker.ask(method, *args)
    except Failure as failure:
        return failure


def start(run: Run, name: str, worker: Worker) -> None:
    """A failure here comes up again, and is reported, with the first row."""
    if not isinstance(seconds := attempt(worker, "start_up"), Failure):
        run.start_up[name] = seconds
    if not isinstance(versions := attempt(worker, "versions"), Failure):
        run.versions.update(versions)


def judge(
    name: str, worker: Worker, case: Case, calls: FirstCalls | Failure, answers: list[Digest] | Failure
) -> Result:
    result = Result(case.row.name, case.size, name)
    if isinstance(calls, Failure):
        return replace(result, note=str(calls))
    if isinstance(answers, Failure):
        return replace(result, note=f"the oracle failed: {answers}")
    if difference := disagreement(calls.digests, answers, calls.dtype, worker.kind.may_widen):
        return replace(result, status="wrong", note=difference)
    return replace(
        result,
        status="right",
        note="gives float64" if any(each.dtype != calls.dtype for each in calls.digests) else "",
        first_call=calls.first_call,
        second_call=calls.second_call,
        peak_bytes=calls.peak_bytes,
        least_bytes=calls.least_bytes,
    )


def with_timing(result: Result, worker: Worker, method: str, *args: Any) -> Result:
    if result.status != "right":
        return result
    timing = attempt(worker, method, *args)
    if isinstance(timing, Failure):
        return replace(result, status="failed", note=str(timing))
    return replace(result, seconds=timing.seconds, spread=timing.spread)


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_host() -> str:
    listing = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else []
    processor = models[0] if models else platform.processor() or platform.machine()
    return f"{processor}, {core_count()} cores, Python {platform.python_version()}"
