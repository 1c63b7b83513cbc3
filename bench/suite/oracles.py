"""Float64 answers, and the comparison of a contender's results with them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from suite.contenders import Contender, Function, NumPy, Torch, python_scan
from suite.rows import Row

# Of each value's size plus the typical size in its array. They tell a wrong formula from rounding.
TOLERANCES = {"float32": 1e-4, "float64": 1e-9}
WHOLE_UP_TO = 2**16
BLOCK = 256


class NumPyOracle(NumPy):
    def build(self, row: Row, size: int) -> Function:
        if row.workload == "garch" and row.argnums:
            return _by_complex_step(row.function(np, None, python_scan))
        function = super().build(row, size)
        return lambda *args: function(*(arg.astype(np.float64, copy=False) for arg in args))


def _by_complex_step(loss: Function) -> Function:
    """Value and gradient for a few parameters, where a tape would be too long."""

    def value_and_gradient(parameters: np.ndarray, *rest: np.ndarray) -> tuple[Any, np.ndarray]:
        step = 1e-30
        values = np.array([loss(parameters + 1j * step * unit, *rest) for unit in np.eye(parameters.size)])
        return values[0].real, values.imag / step

    return value_and_gradient


class TorchOracle(Torch):
    """Eager PyTorch, which is quick at the sizes that fill a GPU."""

    def build(self, row: Row, size: int) -> Function:
        function = row.function(self.torch, self.torch.erf, None)

        def answer(*args: Any) -> Any:
            wide = [arg.double() for arg in args]
            if row.argnums is None:
                return function(*wide)
            targets = [wide[i].requires_grad_() for i in row.argnums]
            return tuple(each.detach() for each in self.torch.autograd.grad(function(*wide), targets))

        return answer


@dataclass
class Digest:
    """Enough of one result to check it in another process. Every element counts towards it."""

    shape: tuple[int, ...]
    dtype: str
    parts: dict[str, np.ndarray]


def leaves(result: Any) -> Iterator[Any]:
    if isinstance(result, tuple | list):
        for item in result:
            yield from leaves(item)
    else:
        yield result


def digest(contender: Contender, array: Any) -> Digest:
    xp, flat = contender.arrays, array.reshape(-1)
    count = flat.shape[0]
    if count <= WHOLE_UP_TO:
        parts = {"values": flat}
    else:
        blocks = flat[: count - count % BLOCK].reshape(-1, BLOCK)
        parts = {
            "sampled values": flat[:: count // WHOLE_UP_TO | 1],
            "last values": flat[-BLOCK:],
            "block sums": xp.sum(xp.abs(blocks), axis=1),
        }
    on_host = {name: np.array(contender.download(part)) for name, part in parts.items()}
    return Digest(tuple(array.shape), dtype_name(array), on_host)


def dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def disagreement(results: list[Digest], answers: list[Digest], dtype: str, may_widen: bool) -> str | None:
    """Say how the results of a row in `dtype` differ from the oracle's answers, or None if they agree."""
    if len(results) != len(answers):
        return f"{len(results)} results in place of {len(answers)}"
    for index, (result, answer) in enumerate(zip(results, answers, strict=True)):
        if result.shape != answer.shape:
            return f"result {index} has shape {result.shape}, not {answer.shape}"
        if result.dtype != dtype and not (may_widen and result.dtype == "float64"):
            return f"result {index} is {result.dtype}, not {dtype}"
        for name, expected in answer.parts.items():
            scale = np.abs(expected) + np.sqrt(np.mean(expected**2)) + np.finfo(np.float64).tiny
            errors = np.abs(result.parts[name] - expected) / scale
            if not errors.max() <= TOLERANCES[dtype]:
                worst = errors.argmax()
                return f"result {index}, {name}[{worst}]: {result.parts[name][worst]}, not {expected[worst]}"
    return None
