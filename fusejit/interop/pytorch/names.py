"""Stand-ins for the few names of PyTorch's that a compiled function may use."""

from __future__ import annotations

import functools
from types import TracebackType

import torch

from fusejit.interop.pytorch.context import TensorContext
from fusejit.interop.pytorch.guests import TracedDType
from fusejit.ir import apply, mark
from fusejit.regions.rules import StopGradient
from fusejit.tracing.trace import Trace, refuse


def stand_in(trace: Trace, real: object) -> object | None:
    context = trace.session
    if not isinstance(context, TensorContext) or trace.is_eager:
        return None
    if type(real) is torch.dtype:
        return TracedDType._of(context, real)
    if real is torch.no_grad:
        return functools.partial(NoGrad, context)
    is_harmless = real is torch.is_tensor or real is torch.is_grad_enabled
    return real if is_harmless else None


class NoGrad:
    """`with torch.no_grad():`. The real mode changes too, for any code that runs for real inside."""

    def __init__(self, context: TensorContext) -> None:
        self.context = context

    def __enter__(self) -> None:
        context = self.context
        context.trace.surface.attempt(context.trace, context.check_unchanged, tuple, ())
        self.since, self.was_enabled = mark(), torch.is_grad_enabled()
        context.no_grad_depth += 1
        torch.set_grad_enabled(False)

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        context = self.context
        torch.set_grad_enabled(self.was_enabled)
        context.no_grad_depth -= 1
        # Tensors see to themselves, but the arrays that NumPy's functions made from them cannot.
        for storage in [] if context.trace.is_eager else list(context.trace.memory.live.values()):
            is_new = error is None and storage.held is not None and storage.value.serial > self.since
            if is_new and storage.input is None and context.trace.scopes.is_differentiated(storage.value):
                if storage.born < self.since:
                    raise refuse(
                        "a write under torch.no_grad() to an array that has a gradient is not compiled."
                    )
                storage.replace(apply(StopGradient(), storage.value))
