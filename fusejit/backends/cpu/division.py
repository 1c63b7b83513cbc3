"""Dividing a vector by one number, as a row is by its sum, without the slow divider."""

from __future__ import annotations

import numpy as np

from fusejit.backends.cpu.memory import Lanes
from fusejit.lanes.language import Lane


def divided_by_scalar(lanes: Lanes, a: Lane, b: Lane) -> Lane:
    """IEEE's quotient, to the bit.

    A product with the rounded reciprocal and one correction by its exact residual round correctly, as
    Brisebarre, Muller and Raina proved (2004). Where a step might underflow or overflow, the divider does it.
    """
    info, word = np.finfo(a.dtype), np.dtype(f"u{a.dtype.itemsize}")
    reach = info.maxexp * 3 // 16  # of the divisor's exponent
    # NaN for a divisor out of reach. LLVM would move a comparison into the loop.
    poison = 0 * ((b - 2.0**-reach).apply("sqrt") + (2.0**reach - b).apply("sqrt"))
    divisor, reciprocal = lanes.splat(b), lanes.splat(1 / b + poison)
    estimate = a * reciprocal
    # With these signs a zero keeps its own, and an overflow gives NaN.
    quotient = (-estimate.apply("fma", divisor, -a)).apply("fma", reciprocal, estimate)
    least_exponent = info.minexp + reach + info.nmant + 3
    is_tiny = (a.bitcast(word) << 1) - 1 < (least_exponent + info.maxexp - 1) << (info.nmant + 1)
    return lanes.when(is_tiny | quotient.differs(quotient), lambda: a / divisor, quotient)
