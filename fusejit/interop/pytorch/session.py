"""A trace on tensors, where it meets code that is not traced and fusejit's own transformations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from fusejit import tree
from fusejit.interop.pytorch.arrays import as_tensor
from fusejit.interop.pytorch.context import Adopted, TensorContext
from fusejit.interop.pytorch.guests import TensorGuest
from fusejit.interop.pytorch.results import Handed, TensorResults
from fusejit.ops.views import inverse
from fusejit.plans.recording import content_of
from fusejit.tracing.guests import as_array
from fusejit.tracing.reals import to_read
from fusejit.tracing.trace import Function, Trace, refuse
from fusejit.tracing.tracer import Kind, Tracer

# Custom rules are traced this deep, since how often PyTorch will differentiate is not known yet.
ORDER = 2


class TensorSession(TensorContext):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        trace.session = self
        if not trace.is_eager:
            trace.scopes.open.insert(0, self.stretch)
            trace.scopes.order += ORDER * (self.mode.records and not trace.is_rehearsal)

    def before_commit(self) -> None:
        for each in [] if self.trace.is_rehearsal else self.written():
            each.note_write()

    def release(self, cause: str | None) -> None:
        trace = self.trace
        tensors = [t for t in self.tensors.values() if isinstance(t, TensorGuest) and not t._is_local()]
        owned = {tensor._tracer.storage for tensor in tensors}
        others = [each for each in trace.memory.live.values() if each not in owned and not each.is_local]
        if cause and any(
            each.held is not None and each.input is None and self.stretch.reaches(each.held)
            for each in others
        ):
            raise refuse(f"{cause}\nPyTorch cannot go on from here, for a NumPy array has a gradient.")
        self.before_commit()
        results = TensorResults(self, [Handed(tensor._tracer, tensor._is_detached) for tensor in tensors])
        arrays = [content_of(array).copy(order="K") for array in to_read(trace, results.arrays)]
        with torch.inference_mode(self.mode.is_inference), torch.set_grad_enabled(self.mode.records):
            outside = [slot.content for slot in results.slots]
            reals = results.assembly(outside, arrays, list(map(self._as_read, self.adopted.values())))
        for tensor, real in zip(tensors, reals, strict=True):
            vars(tensor)["_origin"] = trace.recording.slot(real)
        trace.scopes.open.remove(self.stretch)
        trace.scopes.order = 0

    def _as_read(self, adopted: Adopted) -> torch.Tensor:
        """The backward pass needs the old numbers of a tensor that unknown code has written to."""
        tensor: torch.Tensor = adopted.slot.content
        if not (adopted.wanted and adopted.is_written):
            return tensor
        old = self.trace.recording.computed[adopted.initial][0].content.transpose(inverse(adopted.order))
        return as_tensor(old.copy()) + (tensor - tensor.detach())

    def lift(
        self, evaluate: Function, function: Function, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        given = tree.leaves_of((args, kwargs))
        seen = [leaf for leaf in given if isinstance(leaf, TensorGuest)]

        @functools.wraps(function, updated=())
        def on_tensors(*args: object, **kwargs: object) -> object:
            result = _call_with(functools.partial(_restored, iter(given)), function, args, kwargs)
            seen.extend(leaf for leaf in tree.leaves_of(result) if isinstance(leaf, TensorGuest))
            return _changed(as_array, result)

        result = _call_with(as_array, functools.partial(evaluate, on_tensors), args, kwargs)
        return _changed(functools.partial(_like, seen[0]), result) if seen else result


def _restored(originals: Iterator[object], leaf: object) -> object:
    """A transformation passes its first arguments on in order, as themselves or as new arrays."""
    original = next(originals, None)
    if not isinstance(original, TensorGuest):
        return leaf
    return original if leaf is original._tracer else _like(original, leaf)


def _like(tensor: TensorGuest, leaf: object) -> object:
    return tensor._around(leaf) if isinstance(leaf, Tracer) and leaf.kind is not Kind.PYTHON else leaf


def _call_with(
    change: Callable[[object], object],
    function: Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    return function(
        *[_changed(change, x) for x in args], **{k: _changed(change, x) for k, x in kwargs.items()}
    )


def _changed(change: Callable[[object], object], nest: object) -> object:
    """The same container if no leaf changes, for the function may write to it."""
    leaves, structure = tree.flatten(nest)
    new = list(map(change, leaves))
    return nest if all(a is b for a, b in zip(leaves, new, strict=True)) else structure.unflatten(new)
