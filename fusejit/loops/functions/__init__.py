"""Every elementwise function, defined once over the lane language for both back ends."""

from fusejit.loops.functions import gamma, probability, trigonometric  # noqa: F401 (they fill the table)
from fusejit.loops.functions.casts import cast, narrow, widen
from fusejit.loops.functions.powers import constant_power
from fusejit.loops.functions.table import FUNCTIONS, apply_function

__all__ = ["FUNCTIONS", "apply_function", "cast", "constant_power", "narrow", "widen"]
