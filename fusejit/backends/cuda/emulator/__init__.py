"""Runs compiled PTX on the CPU, and faults where a GPU would misbehave silently.

    machine = Machine()
    out = machine.empty(n, np.float32)
    traffic = machine.launch(PtxProgram(ptx), grid, block, [x, out, np.int64(n)])

Threads are the lanes of NumPy arrays, so one NumPy call runs an instruction for thousands of them.
In reading order:

- `parser` turns text into `syntax`, and `program` cuts that into basic blocks of closures.
- `decoding` makes the closures, by the rules in `integers`, `floats` (with `rounding`), `conversions`,
  `selection`, `accesses` and `collectives`.
- `machine` checks a launch and sets it up, and `scheduler` moves `threads` through the blocks.
- `memory` checks every access, with the help of `races`, `allocations` and `traffic`.

Blocks run in batches, one batch after another, so a kernel must not spin while waiting for another thread.
"""

from .grid import Fault
from .machine import Machine
from .program import PtxProgram
from .traffic import Traffic

__all__ = ["Fault", "Machine", "PtxProgram", "Traffic"]
