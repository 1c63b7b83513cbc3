"""What the user's function holds in the place of an array."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import fusejit
from fusejit import ops
from fusejit.ir import Array, DType, Shape, Value
from fusejit.ops import boxes
from fusejit.ops.views import inverse
from fusejit.tracing.layout import Order, Strides, copy_order, dense_strides, dummy, is_identity
from fusejit.tracing.lenses import Lens, Picked, Window, extended, view_of
from fusejit.tracing.operand import Operand
from fusejit.tracing.storage import Storage, snapshot
from fusejit.tracing.trace import active_trace, current, refuse

PYTHON_TYPES: dict[str, type] = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
TEXT_MARK = "<traced "


class Kind(enum.Enum):
    ARRAY = enum.auto()
    SCALAR = enum.auto()  # a NumPy scalar
    PYTHON = enum.auto()  # a Python number computed in the graph, which promotes weakly


class Tracer(Operand):
    """A mutable handle: some storage, seen through lenses, with the strides that NumPy would give it.

    It is no subclass of `ndarray`, for which NumPy would skip its hooks, but `isinstance` takes it for
    the type that it stands for.
    """

    __slots__ = (
        "__weakref__",
        "_dtype",
        "_read",
        "_real",
        "_shape",
        "_strides",
        "frozen",
        "kind",
        "lenses",
        "storage",
    )

    if TYPE_CHECKING:  # the operators and methods that give an array

        def _operator(self, other: object, /) -> Tracer: ...
        def _unary(self) -> Tracer: ...
        def _method(self, *args: object, **options: object) -> Tracer: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = _operator
        __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __pow__ = __rpow__ = _operator
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _operator
        __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _operator
        __neg__ = __abs__ = __invert__ = _unary
        all = any = astype = conj = copy = cumsum = flatten = max = min = ravel = reshape = _method
        sum = swapaxes = transpose = _method
        T: Tracer
        mT: Tracer

    def __init__(
        self,
        storage: Storage,
        lenses: tuple[Lens, ...],
        shape: Shape,
        strides: Strides,
        dtype: DType,
        kind: Kind = Kind.ARRAY,
        frozen: bool = False,
    ) -> None:
        self.storage = storage
        self.lenses = lenses
        self._shape = shape
        self._strides = strides
        self._dtype = dtype
        self.kind = kind
        self.frozen = frozen  # read-only, whatever its storage allows
        self._read: tuple[int, Value] | None = None
        self._real: Array | None = None

    @staticmethod
    def over(storage: Storage, order: Order, kind: Kind, strides: Strides | None = None) -> Tracer:
        """All of `storage`, which holds the axes in `order`."""
        held = storage.value if storage.concrete is None else storage.concrete
        lenses = () if is_identity(order) else (Window(boxes.whole(held.shape), inverse(order)),)
        shape = lenses[0].shape if lenses else held.shape
        strides = dense_strides(shape, held.dtype.itemsize, order) if strides is None else strides
        return Tracer(storage, lenses, shape, strides, held.dtype, kind)

    def through(
        self, lens: Lens, shape: Shape, strides: Strides, dtype: DType | None = None, *, frozen: bool = False
    ) -> Tracer:
        """A view of this array."""
        self.storage.check_current()
        lenses, dtype = extended(self.lenses, lens), self.dtype if dtype is None else dtype
        return Tracer(self.storage, lenses, shape, strides, dtype, Kind.ARRAY, self.frozen or frozen)

    @property
    def concrete(self) -> Array | None:
        """The real array, for as long as no traced value has touched it."""
        storage = self.storage
        storage.check_current()
        if storage.concrete is None or any(type(lens) is Picked for lens in self.lenses):
            return None
        if self._real is None:
            self._real = view_of(storage.concrete, self.lenses).view()
        if self.frozen:
            self._real.flags.writeable = False
        return self._real

    @property
    def value(self) -> Value:
        storage, concrete = self.storage, self.concrete
        if self._read is None or self._read[0] != storage.version or storage.loans:
            if concrete is None:
                value = storage.value
                for lens in self.lenses:
                    value = lens.read(value)
            else:
                value = snapshot(concrete)
            self._read = storage.version, value
        return self._read[1]

    @property
    def writeable(self) -> bool:
        source = self.storage.input
        if self.frozen or self.kind is not Kind.ARRAY:
            return False
        return source is None or self.storage.trace.inputs.is_writeable(source)

    def check_writeable(self, what: str = "assignment destination") -> None:
        self.storage.check_current()
        if not self.writeable:
            raise ValueError(f"{what} is read-only")
        self.storage.check_unsealed()

    def write(self, value: Value) -> None:
        """Replace every element. `value` is cast and broadcast to fit."""
        self.check_writeable()
        if self.size == 0:
            return
        parents = [self.storage.value]
        for lens in self.lenses[:-1]:
            parents.append(lens.read(parents[-1]))
        value = ops.broadcast(ops.cast(value, self.dtype), self.shape)
        for lens, parent in reversed(list(zip(self.lenses, parents, strict=False))):
            value = lens.write(parent, value)
        self.storage.assign(value)

    def forced(self, *, keep_gradient: bool = True) -> Any:
        """The real array or scalar, under a guard."""
        array = self.concrete
        if array is None:
            array = self.storage.trace.force(self.value, keep_gradient=keep_gradient)
        return array if self.kind is Kind.ARRAY else array[()] if self.kind is Kind.SCALAR else array.item()

    @property
    def python_type(self) -> type:
        if self.kind is Kind.ARRAY:
            return np.ndarray
        return self.dtype.type if self.kind is Kind.SCALAR else PYTHON_TYPES[self.dtype.kind]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.python_type

    @property
    def is_mutable(self) -> bool:
        return self.kind is Kind.ARRAY

    @property
    def shape(self) -> Shape:
        return self._shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        view = fusejit.surface.shaping.reshape(self, shape)
        if view.storage is not self.storage or self.storage.input is not None:
            raise refuse("this assignment to .shape cannot be compiled.", "Use reshape.")
        self.lenses, self._shape, self._strides = view.lenses, view.shape, view.strides
        self._read = self._real = None

    @property
    def strides(self) -> Strides:
        return self._strides

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __getattr__(self, name: str) -> Any:
        return fusejit.surface.attributes.get_attribute(self, name)

    @property
    def real(self) -> Tracer:
        part: Tracer = fusejit.surface.shaping.real(self)
        return part

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Tracer:
        part: Tracer = fusejit.surface.shaping.imag(self)
        return part

    @imag.setter
    def imag(self, value: Any) -> None:
        self.imag[...] = value

    def __getitem__(self, key: object) -> Tracer:
        item: Tracer = fusejit.surface.subscripts.get_item(self, key)
        return item

    def __setitem__(self, key: Any, value: Any) -> None:
        fusejit.surface.subscripts.set_item(self, key, value)

    def example(self) -> Any:
        """Zeros of this type, on which Python and NumPy raise their own errors."""
        zeros = dummy(self.shape, self.dtype)
        return zeros if self.kind is Kind.ARRAY else zeros[()] if self.kind is Kind.SCALAR else zeros.item()

    def __len__(self) -> int:
        return self.shape[0] if self.shape else len(self.example())

    def __iter__(self) -> Iterator[Tracer]:
        return map(self.__getitem__, range(self.shape[0])) if self.shape else iter(self.example())

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    def __bool__(self) -> bool:
        if self.size != 1 or self.concrete is not None:
            return bool(self.example() if self.concrete is None else self.concrete)
        return bool(self.storage.trace.force(ops.cast(self.value, bool)))

    def __index__(self) -> int:
        operator.index(self.example())
        return operator.index(self.forced())

    def __int__(self) -> int:
        int(self.example())
        return int(self._rounded(np.trunc))

    def __float__(self) -> float:
        float(self.example())
        return float(self.forced())

    def __complex__(self) -> complex:
        complex(self.example())
        return complex(self.forced())

    def _rounded(self, ufunc: np.ufunc) -> Any:
        """Guarding the whole number, not the float, lets more calls share a plan. It has no gradient."""
        whole = fusejit.tracing.conversion.asarray(ufunc(self) if ops.is_float(self.dtype) else self)
        return whole.forced(keep_gradient=False).reshape(())[()]

    def __floor__(self) -> int:
        math.floor(self.example())
        return int(self._rounded(np.floor))

    def __ceil__(self) -> int:
        math.ceil(self.example())
        return int(self._rounded(np.ceil))

    def __trunc__(self) -> int:
        math.trunc(self.example())
        return int(self)

    def __round__(self, digits: Any = None) -> Any:
        round(self.example())
        if digits is None:
            return round(self._rounded(np.rint))
        return np.round(self, digits) if self.kind is Kind.SCALAR else round(self.forced(), digits)

    def __hash__(self) -> int:
        hash(self.example())
        return hash(self.forced(keep_gradient=False))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.kind is not Kind.ARRAY:
            return np.array(self.forced(), dtype)
        if (concrete := self.concrete) is not None:
            return np.array(self.storage.lend(concrete), dtype, copy=copy)
        raise refuse(
            "a traced array is handed to code that needs its contents, which cannot be compiled.",
            "Make that call outside the function, and pass its result in.",
        )

    def __copy__(self) -> Any:
        return fusejit.surface.shaping.copy(self, "K") if self.is_mutable else self

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.storage.check_current()
        raise refuse("a traced array cannot be pickled.")

    def __repr__(self) -> str:
        return f"{TEXT_MARK}{self.dtype}{list(self.shape)}>"

    def __str__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        format(self.example() if spec else "", spec)
        trace = self.storage.trace
        is_known = trace is current.get() and (
            self.concrete is not None or (trace.can_force and not self.shape)
        )
        return format(self.forced(keep_gradient=False), spec) if spec or is_known else repr(self)


def wrap(value: Value, kind: Kind | None = None, order: Sequence[int] | None = None) -> Tracer:
    """A new array, laid out in `order`: its axes, slowest first. With no axes it is a NumPy scalar."""
    trace = active_trace()
    trace.count_operation()
    if order is not None:
        value = ops.transpose(value, order)
    kind = kind or (Kind.ARRAY if value.shape else Kind.SCALAR)
    return Tracer.over(Storage(trace, value), tuple(order or ()), kind)


def wrap_concrete(array: Array) -> Tracer:
    """Take over a NumPy array that nothing else refers to."""
    order = copy_order(array.shape, array.strides)
    storage = Storage(active_trace(), None, array.transpose(order))
    tracer = Tracer.over(storage, order, Kind.ARRAY, array.strides)
    tracer.frozen = not array.flags.writeable
    return tracer
