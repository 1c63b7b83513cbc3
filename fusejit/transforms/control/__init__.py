"""Loops, branches and custom gradient rules, as the user calls them."""

from fusejit.transforms.control.custom import custom_vjp
from fusejit.transforms.control.flow import cond, scan, while_loop
from fusejit.transforms.control.markers import barrier, checkpoint, stop_gradient

__all__ = ["barrier", "checkpoint", "cond", "custom_vjp", "scan", "stop_gradient", "while_loop"]
