"""Store a run of `make gpu-check`, and make the manual's table and the notebook's chart from it.

python bench/publish_gpu.py build/bench/gpu.json
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from pathlib import Path

from suite import CHECKOUT, report
from suite.results import Run
from suite.targets import COMPILERS, Verdict, gpu_targets
from suite.units import duration, percent, size_name, times


def section(run: Run) -> str:
    size, names = max(run.sizes), ["fusejit", *COMPILERS]
    lines = [
        [
            f"`{row}`",
            *[duration(run.seconds(row, size, name)) for name in names],
            times(run.speed_up(row, size, COMPILERS)),
            percent(run.bandwidth_share(run.find(row, size, "fusejit"))),
        ]
        for row in run.rows
    ]
    versions = ", ".join(f"{name} {version}" for name, version in sorted(run.versions.items()))
    method = (
        f"{run.machine}; {versions}.\nThe gallery's rows have `{size_name(size)}` elements. "
        "Times are from CUDA events; JAX's are the wall time of a long queue of calls."
    )
    tables = (
        report.table(["Row", *names, "Speed-up", "Of a copy's bandwidth"], lines),
        report.table(Verdict._fields, gpu_targets(run), text_columns=3),
    )
    return "\n\n".join(["## GPU", method, *tables]) + "\n"


def with_section(page: str, run: Run) -> str:
    return re.sub(r"^## GPU\n.*?(?=\n^## |\Z)", lambda _: section(run), page, flags=re.DOTALL | re.MULTILINE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("json", type=Path)
    run = Run.load(parser.parse_args().json)
    if "REHEARSAL" in run.machine or not any(result.seconds for result in run.results):
        parser.error("this run has no times from a GPU")
    run.save(CHECKOUT / "bench/results/gpu.json")
    page = CHECKOUT / "docs/performance.md"
    page.write_text(with_section(page.read_text("utf-8"), run), "utf-8")
    notebook = CHECKOUT / "notebooks/4_benchmarks.ipynb"
    subprocess.run([sys.executable, CHECKOUT / "tools/run_notebooks.py", notebook], check=True)


if __name__ == "__main__":
    main()
