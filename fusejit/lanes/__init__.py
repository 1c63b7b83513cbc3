"""Every elementwise function, defined once over the lane language for both back ends."""

from fusejit.lanes import gamma, probability, trigonometric  # noqa: F401  (they fill the table)
from fusejit.lanes.casts import cast, narrow, widen
from fusejit.lanes.powers import constant_power
from fusejit.lanes.table import FUNCTIONS, apply_function

__all__ = ["FUNCTIONS", "apply_function", "cast", "constant_power", "narrow", "widen"]
