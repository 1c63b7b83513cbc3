"""The options and the output that the two benchmark commands share."""

from __future__ import annotations

import argparse
import fnmatch
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from suite import report
from suite.results import Run
from suite.rows import rows_of
from suite.targets import Verdict

SMALLEST_SIZE = 2**6


def make_parser(
    description: str, sets: Sequence[str], contenders: Sequence[str], out: Path
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--set", choices=sets, default="main", help="which rows (default: main)")
    add("--rows", nargs="+", metavar="PATTERN", help="names or patterns, such as softmax '*_grad'")
    add("--sizes", nargs="+", type=_size, metavar="SIZE", help="element counts, such as 2^16 100000")
    add(
        "--contenders",
        nargs="+",
        choices=contenders,
        default=list(contenders),
        metavar="NAME",
        help=", ".join(contenders),
    )
    add("--against", type=Path, metavar="JSON", help="take the other contenders from an earlier run")
    add("--seconds", type=_positive, default=0.25, help="time spent timing each cell (default: 0.25)")
    add("--out", type=Path, default=out, metavar="FOLDER", help=f"for the results (default: {out})")
    return parser


def _size(text: str) -> int:
    power = re.fullmatch(r"2(?:\^|\*\*)(\d+)", text)
    size = 2 ** int(power[1]) if power else int(text) if text.isdecimal() else 0
    if size < SMALLEST_SIZE:
        raise argparse.ArgumentTypeError(
            f"a size is at least {SMALLEST_SIZE}, written as 65536 or 2^16, not {text!r}"
        )
    return size


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"expected a positive number, not {text!r}")
    return float(text)


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The options, with `selected` rows and the `earlier` run. Bad ones are refused before any timing."""
    options = parser.parse_args()
    rows, patterns = rows_of(options.set), options.rows or ["*"]
    names = [row.name for row in rows]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no row matches {pattern!r}; the {options.set} rows are {', '.join(names)}")
    options.selected = [row for row in rows if any(fnmatch.fnmatch(row.name, each) for each in patterns)]
    options.contenders = list(dict.fromkeys(options.contenders))
    try:
        options.earlier = options.against and Run.load(options.against)
    except (OSError, ValueError, TypeError, KeyError) as error:
        parser.error(f"{options.against} does not hold the results of a run: {error}")
    if options.earlier and options.earlier.set != options.set:
        parser.error(f"{options.against} holds the {options.earlier.set} rows, not the {options.set} rows")
    options.out.mkdir(parents=True, exist_ok=True)
    return options


def result_path(options: argparse.Namespace, stem: str) -> Path:
    """A run against an earlier one keeps that one's files."""
    parts = [stem, *[options.set] * (options.set != "main"), *["retimed"] * bool(options.earlier)]
    return options.out / f"{'-'.join(parts)}.json"


def publish(
    run: Run, options: argparse.Namespace, targets: Callable[[Run], Iterable[Verdict]], stem: str
) -> int:
    """Print and save the run. The exit status is 1 if fusejit failed or was wrong, whatever its speed."""
    if not run.results:
        sys.exit("none of these contenders can express these rows")
    if options.earlier:
        run.add_stored(options.earlier, options.against)
    base = result_path(options, stem).with_suffix("")
    run.save(base.with_suffix(".json"))
    own_problems = [
        each for each in run.problems if each.contender.startswith("fusejit") and not each.is_stored
    ]
    if own_problems:
        print(f"fusejit's first problem, in {own_problems[0].row}: {own_problems[0].note}", file=sys.stderr)
    summary = report.summary(run, targets(run))
    base.with_suffix(".md").write_text(f"{summary}\n{report.details(run)}", encoding="utf-8")
    print(summary, flush=True)
    if any(result.seconds for result in run.results):
        report.draw_chart(run, base.with_suffix(".png"))
    print(f"Saved as {base}.*: .md has more tables, .json the tracebacks of failures, .png the chart.")
    return 1 if own_problems else 0
