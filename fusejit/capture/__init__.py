"""Everything that a traced function reads or writes besides its arguments.

Nothing global is patched. Each of the user's functions runs as a copy whose globals, cells and defaults
hold stand-ins, and making a stand-in adds the guard that says when the trace is out of date.
"""

from fusejit.capture.environment import Environment
from fusejit.surface import arithmetic, attributes, creation, math_functions  # noqa: F401

__all__ = ["Environment"]
