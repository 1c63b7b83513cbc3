"""From a Python function to plans: tracing, guards and dispatch.

A tracer's methods reach the modules that are written in terms of tracers through this package.
"""

from fusejit.frontend import (
    arithmetic,
    attributes,
    conversion,
    inputs,
    registry,
    shaping,
    subscripts,
)

__all__ = [
    "arithmetic",
    "attributes",
    "conversion",
    "inputs",
    "registry",
    "shaping",
    "subscripts",
]
