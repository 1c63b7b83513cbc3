"""Every elementwise function, defined once over the lane language for both back ends."""

from fusejit.loops.functions.casts import cast, narrow, widen
from fusejit.loops.functions.library import constant_power
from fusejit.loops.functions.table import FUNCTIONS, apply_function

__all__ = ["FUNCTIONS", "apply_function", "cast", "constant_power", "narrow", "widen"]
