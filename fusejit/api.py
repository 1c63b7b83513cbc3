"""The public transformations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

from fusejit.lru import RecentlyUsed
from fusejit.plans.signature import Identical
from fusejit.tracing.trace import current_trace
from fusejit.transforms.differentiation import Gradient
from fusejit.transforms.dispatch import Compiled, check_backend
from fusejit.transforms.pullbacks import ForwardPass, Pullback

F = TypeVar("F", bound=Callable[..., Any])

# `vjp` takes the function anew in every call, so its plans are kept here.
_forward_passes: RecentlyUsed[ForwardPass] = RecentlyUsed(32)


@overload
def jit(f: F, *, backend: str | None = None, strict: bool = False, fastmath: bool = False) -> F: ...


@overload
def jit(
    f: None = None, *, backend: str | None = None, strict: bool = False, fastmath: bool = False
) -> Callable[[F], F]: ...


def jit(f: Any = None, *, backend: str | None = None, strict: bool = False, fastmath: bool = False) -> Any:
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
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    backend: str | None = None,
) -> Callable[..., Any]:
    """The compiled gradient of a function that returns a real scalar.

    It has the containers, shapes and dtypes of the argument at `argnums`; a sequence of positions gives a
    tuple. With `has_aux`, `f` returns `(loss, aux)` and the result is `(gradient, aux)`.
    """
    return Gradient(f, argnums, has_aux, False, _backend_for(f, backend))


def value_and_grad(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    backend: str | None = None,
) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, but gives `(loss, gradient)`, or with `has_aux` `((loss, aux), gradient)`."""
    return Gradient(f, argnums, has_aux, True, _backend_for(f, backend))


def vjp(
    f: Callable[..., Any], *args: Any, backend: str | None = None
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`f(*args)`, and a function from a cotangent of that result to a gradient for each argument."""
    backend = _backend_for(f, backend)
    if current_trace() is None:
        forward = _forward_passes.get((Identical(f), backend), lambda: ForwardPass(f, backend))
    else:
        forward = ForwardPass(f, backend)
    out, backward, saved = forward(*args)
    return out, Pullback(backward, saved)


def _backend_for(f: Any, backend: str | None) -> str | None:
    """A transformation of a compiled function keeps its back end, unless it is given another."""
    return f.backend if backend is None and isinstance(f, Compiled) else backend


def _is_gradient(f: Any) -> bool:
    return isinstance(f, Compiled) and not f.has_plain_form
