"""Python's number classes, called on a number that differs from step to step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.tracing.conversion import example_of, value_of
from fusejit.tracing.tracer import Kind, wrap


def converted(kind: type, args: Sequence[Any]) -> object:
    """None for the conversions that need no loop to stay traced."""
    kind(*map(example_of, args))
    if kind is int:
        return args[0]._whole(np.trunc)
    if kind is bool:
        return wrap(value_of(args[0], bool), Kind.PYTHON)
    if (
        kind is complex
        and len(args) == 2
        and not any(isinstance(part, complex | np.complexfloating) for part in args)
    ):
        return wrap(ops.make_complex(*[value_of(part, np.float64) for part in args]), Kind.PYTHON)
    return None
