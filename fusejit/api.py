"""The public transformations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, overload

from fusejit.transforms.differentiation import Function, Gradient
from fusejit.transforms.dispatch import Compiled, check_backend
from fusejit.transforms.per_function import PerFunction
from fusejit.transforms.pullbacks import ForwardPass, Pullback

F = TypeVar("F", bound=Function)
# The type of a derivative follows from the values of `argnums` and `has_aux`.
Transformed: TypeAlias = Callable[..., Any]

_forward_passes = PerFunction(ForwardPass)


@overload
def jit(f: F, *, backend: str | None = None, strict: bool = False, fastmath: bool = False) -> F: ...


@overload
def jit(
    f: None = None, *, backend: str | None = None, strict: bool = False, fastmath: bool = False
) -> Callable[[F], F]: ...


def jit(
    f: Function | None = None, *, backend: str | None = None, strict: bool = False, fastmath: bool = False
) -> object:
    """Compile a NumPy function into fused kernels. Only its speed changes.

    What cannot be compiled runs as plain NumPy with one `FallbackWarning`, or with `strict` raises
    `TraceError`. `backend` is "cpu", "cuda", "cuda-emulator" or "numpy"; None follows the arrays.
    `fastmath` lets kernels contract and reorder arithmetic, which changes the last bits.
    """
    check_backend(backend)
    if f is None:
        return lambda function: jit(function, backend=backend, strict=strict, fastmath=fastmath)
    if isinstance(f, staticmethod | classmethod):
        return type(f)(jit(f.__func__, backend=backend, strict=strict, fastmath=fastmath))
    return Compiled(f, _backend_for(f, backend), strict or _is_gradient(f), fastmath)


def grad(
    f: Function,
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    backend: str | None = None,
) -> Transformed:
    """The compiled gradient of a function that returns a real scalar.

    It has the containers, shapes and dtypes of the argument at `argnums`; a sequence of positions gives a
    tuple. With `has_aux`, `f` returns `(loss, aux)` and the result is `(gradient, aux)`.
    """
    return Gradient(f, argnums, has_aux, False, _backend_for(f, backend))


def value_and_grad(
    f: Function,
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    backend: str | None = None,
) -> Transformed:
    """As `grad`, but gives `(loss, gradient)`, or with `has_aux` `((loss, aux), gradient)`."""
    return Gradient(f, argnums, has_aux, True, _backend_for(f, backend))


def vjp(f: Function, *args: object, backend: str | None = None) -> tuple[Any, Transformed]:
    """`f(*args)`, and a function from a cotangent of that result to a gradient for each argument."""
    out, backward, saved = _forward_passes.call(f, _backend_for(f, backend), *args)
    return out, Pullback.of(backward, saved, out, args)


def _backend_for(f: object, backend: str | None) -> str | None:
    """A transformation of a compiled function keeps its back end, unless it is given another."""
    return f.backend if backend is None and isinstance(f, Compiled) else backend


def _is_gradient(f: object) -> bool:
    return isinstance(f, Compiled) and not f.has_plain_form
