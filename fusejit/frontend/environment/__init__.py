"""Everything that a traced function reads or writes besides its arguments.

Nothing global is patched. Each of the user's functions runs as a copy whose globals, cells and defaults
hold stand-ins, and making a stand-in adds the guard that says when the trace is out of date.
"""

from fusejit.frontend.environment import creation, math_functions  # noqa: F401  (they fill the registry)
from fusejit.frontend.environment.environment import CAPTURED_KINDS, Environment

__all__ = ["CAPTURED_KINDS", "Environment"]
