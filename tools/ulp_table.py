"""Measure every approximated function and rewrite the table in docs/accuracy.md.

Run `python tools/ulp_table.py` on an x86 machine with AVX-512, which can run all three columns.
"""

import math
import re
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from ulp_measure import CASES, worst_error  # noqa: E402

from fusejit.backends.cpu.target import AVX2, AVX512, BASELINE  # noqa: E402

PAGE = ROOT / "docs/accuracy.md"
TARGETS = {"AVX-512": AVX512, "AVX2": AVX2, "no FMA": BASELINE}
DTYPES = [np.dtype(np.float32), np.dtype(np.float64)]
POINTS_PER_INTERVAL = 300_000


def row(cells):
    return f"| {' | '.join(cells)} |\n"


def main():
    missing = [name for name, target in TARGETS.items() if not target.runs_here]
    if missing:
        sys.exit(f"This machine cannot run the code for: {', '.join(missing)}")
    header = ["Function", *(f"{dtype}, {name}" for dtype in DTYPES for name in TARGETS)]
    table = row(header) + row(["---", *["---:"] * (len(header) - 1)])
    for name, case in sorted(CASES.items()):
        errors = [
            worst_error(name, dtype, target, POINTS_PER_INTERVAL)[0]
            for dtype in DTYPES
            for target in TARGETS.values()
        ]
        label = f"`{name}`" + (" †" if case.floor else "")
        line = row([label, *(f"{math.ceil(10 * error) / 10:.1f}" for error in errors)])
        print(line, end="", flush=True)
        table += line
    PAGE.write_text(re.sub(r"^\| Function \|.*\n(\|.*\n)*", table, PAGE.read_text(), count=1, flags=re.M))


if __name__ == "__main__":
    main()
