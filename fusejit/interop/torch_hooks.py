"""Noticing PyTorch's tensors, without importing PyTorch."""

from __future__ import annotations

import sys
from typing import Any

from fusejit import tree
from fusejit.capture import CAPTURED_KINDS
from fusejit.plans.recording import Slot
from fusejit.tracing.trace import FOREIGN_CAPTURES, Trace
from fusejit.transforms.dispatch import FOREIGN_CALLS, Compiled, Reroute


def is_tensor(item: Any) -> bool:
    """Other subclasses have rules of their own."""
    if type(item).__module__ not in ("torch", "torch.nn.parameter"):
        return False
    torch = sys.modules["torch"]
    return type(item) in (torch.Tensor, torch.nn.Parameter)


def claim_call(compiled: Compiled, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not any(map(is_tensor, args)) and not any(map(is_tensor, tree.leaves_of((args, kwargs)))):
        return NotImplemented
    from fusejit.interop import torch_calls

    return torch_calls.call_on_tensors(compiled, args, kwargs)


def claim_capture(trace: Trace, slot: Slot) -> Any:
    if not is_tensor(slot.content):
        return NotImplemented
    from fusejit.interop import torch_arrays, torch_calls

    if trace.is_rehearsal:
        return trace.inputs.admit(trace.recording.call(torch_arrays.as_array, slot), torch_calls.CAPTURED)
    if torch_calls.current_call.get() is None:
        trace.failure = Reroute(
            "the function reads a PyTorch tensor from outside.", torch_calls.call_on_tensors
        )
        raise trace.failure
    return torch_calls.capture(trace, slot)


FOREIGN_CALLS.append(claim_call)
FOREIGN_CAPTURES.append(claim_capture)
CAPTURED_KINDS.append(is_tensor)
