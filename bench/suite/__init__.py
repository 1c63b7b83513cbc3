"""The benchmark suite behind `bench/run.py` and `bench/gpu.py`."""

import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]

# The suite measures this checkout, installed or not. The gallery is never installed.
sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "kernels")]
