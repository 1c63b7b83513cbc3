"""The project's speed targets, each beside the figure that a run measured for it."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from suite.contenders import CuPyFuse
from suite.results import Result, Run
from suite.rows import GARCH_STEPS, rows_of
from suite.units import duration, megabytes, percent, size_name, times

COMPILERS = ("jax", "torch.compile")
TINY, MID, LARGE, GPU_SIZE = 2**8, 2**16, 2**22, 2**26
PAIR_ROWS = ("pair_energy", "pair_energy_grad")
# Multiples of the largest size at which the row's arrays take 128 MB, and so are out of cache.
SCALING_ROWS = {"triad": 1, "logistic_nll": 2, "softmax": 4}
STREAMING_ROWS = ("gelu", "adam", "lstm_cell", "softmax", "layernorm")

# A figure for each row that the target covers; None where the run has none.
Figures = dict[str, float | None]


class Verdict(NamedTuple):
    target: str
    measured: str
    outcome: str


def _verdict(target: str, figures: Figures, text: str, is_met: bool) -> Verdict:
    outcome = "met" if is_met else "missed"
    known = sum(figure is not None for figure in figures.values())
    return Verdict(
        target, text, outcome if known == len(figures) else f"{outcome} on {known} of {len(figures)} rows"
    )


def _known(figures: Figures) -> dict[str, float]:
    return {row: figure for row, figure in figures.items() if figure is not None}


def mean_at_least(what: str, figures: Figures, bound: float) -> Verdict:
    target = f"{what}: geometric mean at least {bound:g}x"
    if not (known := _known(figures)):
        return Verdict(target, "", "not measured")
    mean = statistics.geometric_mean(known.values())
    return _verdict(target, figures, times(mean), mean >= bound)


def each_within(
    target: str,
    figures: Figures,
    show: Callable[[float], str],
    low: float | None = None,
    high: float = float("inf"),
) -> Verdict:
    if not (known := _known(figures)):
        return Verdict(target, "", "not measured")
    worst = (max if low is None else min)(known, key=known.__getitem__)
    misses = sum(not (low or 0) <= figure <= high for figure in known.values())
    text = show(known[worst])
    if len(figures) > 1:
        text = f"worst {text} ({worst}), median {show(statistics.median(known.values()))}"
        text += f", {misses} missing it" if misses else ""
    return _verdict(target, figures, text, not misses)


def _speed_ups(run: Run, rows: Sequence[str], size: int, peers: tuple[str, ...]) -> Figures:
    """A row counts only if every peer has a time, or the fastest might be the one left out."""
    has_peers = lambda row: all(run.seconds(row, size, peer) for peer in peers)
    return {row: run.speed_up(row, size, peers) if has_peers(row) else None for row in rows}


def _shares(run: Run, rows: Sequence[str], size: int) -> Figures:
    return {row: run.bandwidth_share(run.find(row, size, "fusejit")) for row in rows}


def _probed(run: Run, probe: str, rows: Sequence[str], read: Callable[[Result], float | None]) -> Figures:
    return dict.fromkeys(rows) | {result.row: read(result) for result in run.probes.get(probe, [])}


def cpu_targets(run: Run) -> Iterator[Verdict]:
    rows = [row.name for row in rows_of(run.set)]
    if run.set == "loops":
        figures = _speed_ups(run, rows, GARCH_STEPS, ("jax",))
        yield each_within("loops at least as fast as jax.lax.scan", figures, times, low=1)
        return
    if run.set.endswith("models"):
        what, figures = "models against JAX and torch.compile", _speed_ups(run, rows, run.sizes[0], COMPILERS)
        yield mean_at_least(what, figures, 1.8)
        yield each_within(f"{what}: no row under 0.9x", figures, times, low=0.9)
        return
    for size in (MID, LARGE):
        what, figures = (
            f"{size_name(size)} against JAX and torch.compile",
            _speed_ups(run, rows, size, COMPILERS),
        )
        yield mean_at_least(what, figures, 3)
        yield each_within(f"{what}: no row under 0.95x", figures, times, low=0.95)
    figures = _speed_ups(run, rows, TINY, ("numpy", *COMPILERS))
    yield mean_at_least(f"{size_name(TINY)} against NumPy, JAX and torch.compile", figures, 3)
    yield each_within(
        "first call, empty cache: no slower than JAX", _first_call_ratios(run, rows), times, low=1
    )
    figures = _probed(run, "disk cache", rows, lambda result: result.first_call)
    yield each_within("first call from the disk cache: under 20 ms", figures, duration, high=0.02)
    if run.set == "main":
        yield from _main_targets(run)


def _first_call_ratios(run: Run, rows: Sequence[str]) -> Figures:
    """At the first size only, since later sizes reuse its kernels."""
    figures: Figures = dict.fromkeys(rows)
    for row in rows:
        own, theirs = (run.find(row, run.sizes[0], name) for name in ("fusejit", "jax"))
        if own and theirs and own.first_call and theirs.first_call:
            figures[row] = theirs.first_call / own.first_call
    return figures


def _main_targets(run: Run) -> Iterator[Verdict]:
    rows = [name + suffix for name in ("gelu", "softmax", "layernorm") for suffix in ("", "_grad")]
    what = f"{size_name(LARGE)} GELU, softmax and layer norm against JAX"
    yield mean_at_least(what, _speed_ups(run, rows, LARGE, ("jax",)), 1)
    target = "warm one-kernel call (triad): about 3 us, taken as under 3.5"
    yield each_within(target, {"triad": run.seconds("triad", TINY, "fusejit")}, duration, high=3.5e-6)
    target = "triad and Adam: at least 85% of copy bandwidth"
    yield each_within(target, _shares(run, ("triad", "adam"), LARGE), percent, low=0.85)
    yield each_within("import on top of NumPy: under 0.15 s", {"": run.import_seconds}, duration, high=0.15)
    square_bytes = 8 * LARGE
    target = f"pair energy's memory: under a quarter of one N x N array of {megabytes(square_bytes)}"
    figures = _probed(run, "memory", PAIR_ROWS, lambda result: result.peak_bytes)
    yield each_within(target, figures, megabytes, high=square_bytes / 4)
    before, after = (
        _probed(run, name, list(SCALING_ROWS), lambda r: r.seconds) for name in ("once", "tenfold")
    )
    figures = {row: after[row] / before[row] if after[row] and before[row] else None for row in before}
    yield each_within("ten times the elements: at most 12 times the time", figures, times, high=12)


def gpu_targets(run: Run) -> Iterator[Verdict]:
    rows, size = rows_of(run.set), max(GPU_SIZE, *run.sizes)
    if run.set == "main":
        target = "float32 elementwise rows, softmax and layer norm: at least 90% of copy bandwidth"
        yield each_within(target, _shares(run, STREAMING_ROWS, size), percent, low=0.9)
        gradients = [row.name for row in rows if row.argnums and row.workload in STREAMING_ROWS]
        yield each_within("the same for their gradients", _shares(run, gradients, size), percent, low=0.9)
    figures = _speed_ups(run, [row.name for row in rows if CuPyFuse.can_express(row)], size, ("cupy.fuse",))
    yield each_within("no row slower than cupy.fuse", figures, times, low=1)
    figures = _speed_ups(run, [row.name for row in rows], size, COMPILERS)
    yield mean_at_least("against JAX and torch.compile", figures, 1.3)
    yield each_within("against JAX and torch.compile: no row under 0.9x", figures, times, low=0.9)
    host = next(
        (each.seconds for each in run.probes.get("host time", []) if each.contender == "fusejit"), None
    )
    yield each_within(
        "host time of a warm one-kernel call (triad): under 10 us", {"": host}, duration, high=10e-6
    )
