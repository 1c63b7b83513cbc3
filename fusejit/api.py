"""The public transformations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, overload

from fusejit.transforms import solvers  # noqa: F401  # registers its rules
from fusejit.transforms.differentiation import Function, Gradient
from fusejit.transforms.dispatch import Compiled, check_backend
from fusejit.transforms.jacobians import Jacobian, TangentPass
from fusejit.transforms.mapping import Mapped
from fusejit.transforms.per_function import PerFunction
from fusejit.transforms.pullbacks import ForwardPass, Pullback
from fusejit.transforms.sparse import SparseJacobian

F = TypeVar("F", bound=Function)
# The type of a derivative follows from the values of `argnums` and `has_aux`.
Transformed: TypeAlias = Callable[..., Any]

_forward_passes = PerFunction(ForwardPass)
_tangent_passes = PerFunction(TangentPass)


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


def jvp(
    f: Function, primals: Sequence[object], tangents: Sequence[object], *, backend: str | None = None
) -> tuple[Any, Any]:
    """`f(*primals)`, and how fast it changes as the arguments move along `tangents`."""
    out, tangent = _tangent_passes.call(f, _backend_for(f, backend), primals, tangents)
    return out, tangent


def jacobian(
    f: Function,
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    sparse: bool = False,
    backend: str | None = None,
) -> Transformed:
    """The compiled Jacobian, of shape `out.shape + arg.shape`, in whichever mode the shapes favour.

    With `sparse` it is a `scipy.sparse.csr_array` of shape `(out.size, arg.size)`.
    """
    return (SparseJacobian if sparse else Jacobian)(f, argnums, has_aux, 1, _backend_for(f, backend))


def hessian(
    f: Function,
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    sparse: bool = False,
    backend: str | None = None,
) -> Transformed:
    """The Jacobian of the Jacobian."""
    return (SparseJacobian if sparse else Jacobian)(f, argnums, has_aux, 2, _backend_for(f, backend))


def vmap(
    f: Function, in_axes: object = 0, out_axes: object = 0, *, backend: str | None = None
) -> Transformed:
    """`f` for each example of a batch, its results stacked.

    `in_axes` gives the batch axis of the arguments, and `out_axes` that of the results: an int or None for
    all, or containers of those. Keyword arguments are mapped over their first axis.
    """
    return Mapped(f, in_axes, out_axes, _backend_for(f, backend))


def _backend_for(f: object, backend: str | None) -> str | None:
    """A transformation of a compiled function keeps its back end, unless it is given another."""
    return f.backend if backend is None and isinstance(f, Compiled) else backend


def _is_gradient(f: object) -> bool:
    return isinstance(f, Compiled) and not f.has_plain_form and not isinstance(f, Mapped)
