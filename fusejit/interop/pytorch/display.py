"""A traced tensor for `print`, a logger or a warning: its numbers, under the name that PyTorch would show."""

from __future__ import annotations

import functools

import torch

from fusejit.interop.pytorch.arrays import as_tensor
from fusejit.interop.pytorch.probes import Probe
from fusejit.ir import Array

FUSED = "FusedFunctionBackward"


def node_name(maker: Probe | None) -> str:
    """That of the node which PyTorch would have recorded for this call."""
    if maker is None:
        return FUSED

    def followed(item: object) -> object:
        if isinstance(item, torch.Tensor) and (item.is_floating_point() or item.is_complex()):
            return item.detach().requires_grad_()
        return item

    # The caller's own hooks must not see these tensors.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        made = maker._replace(result=maker.function(*map(followed, maker.args), **maker.kwargs))
    return FUSED if made.first.grad_fn is None else type(made.first.grad_fn).__name__


def displayed(array: Array, name: str | None) -> torch.Tensor:
    tensor = as_tensor(array.copy())
    if name is None:
        return tensor
    with torch.enable_grad():
        labelled: torch.Tensor = _label(name).apply(tensor.requires_grad_())  # type: ignore[no-untyped-call]
    type(labelled.grad_fn).__name__ = name
    return labelled


@functools.cache
def _label(name: str) -> type[torch.autograd.Function]:
    """One class for each name. It has no `backward`, so a gradient through a message is an error."""
    return type(name, (torch.autograd.Function,), {"forward": staticmethod(lambda ctx, x: x.clone())})
