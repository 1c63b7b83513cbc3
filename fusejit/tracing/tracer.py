"""What the user's function holds in the place of an array."""

from __future__ import annotations

import copy
import enum
import math
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from fusejit import ops
from fusejit.ir import Array, DType, Shape, Value
from fusejit.ops import boxes
from fusejit.ops.views import inverse
from fusejit.plans.recording import Slot
from fusejit.tracing.layout import Order, Strides, copy_order, dense_strides, dummy, is_identity
from fusejit.tracing.lenses import Lens, Picked, Sliced, extended, view_of, written
from fusejit.tracing.locations import describe_problem, is_library_file, user_line
from fusejit.tracing.nesting import Doubt
from fusejit.tracing.operand import Operand
from fusejit.tracing.storage import Storage, snapshot
from fusejit.tracing.trace import PLAIN_NUMBER, Function, active_trace, current, refuse

PYTHON_TYPES: dict[str, type] = {"b": bool, "i": int, "u": int, "f": float, "c": complex}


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
        "_real",
        "_shape",
        "_strides",
        "_trace",
        "frozen",
        "is_swapped",
        "kind",
        "lenses",
        "origin",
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
        self.is_swapped = False  # the real array is not in native byte order
        self.origin: Slot | None = None  # the real object, if outside code has it too
        self._trace = active_trace()
        self._real: Array | None = None

    @staticmethod
    def over(storage: Storage, order: Order, kind: Kind, strides: Strides | None = None) -> Tracer:
        """All of `storage`, which holds the axes in `order`."""
        held = storage.value if storage.concrete is None else storage.concrete
        lenses = () if is_identity(order) else (Sliced(boxes.whole(held.shape), inverse(order)),)
        shape = lenses[0].shape if lenses else held.shape
        strides = dense_strides(shape, held.dtype.itemsize, order) if strides is None else strides
        return Tracer(storage, lenses, shape, strides, held.dtype, kind)

    def through(
        self, lens: Lens, shape: Shape, strides: Strides, dtype: DType | None = None, *, frozen: bool = False
    ) -> Tracer:
        """A view of this array."""
        self._check_current()
        lenses, seen_as = extended(self.lenses, lens), self.dtype if dtype is None else dtype
        view = Tracer(self.storage, lenses, shape, strides, seen_as, Kind.ARRAY, self.frozen or frozen)
        view.is_swapped = self.is_swapped
        return view

    @property
    def is_picked(self) -> bool:
        """Whether its place in memory depends on a traced index."""
        return any(type(lens) is Picked for lens in self.lenses)

    @property
    def concrete(self) -> Array | None:
        """The real array, for as long as no traced value has touched it."""
        storage = self.storage
        self._check_current()
        if storage.concrete is None or self.is_picked:
            return None
        if (nest := self._trace.memory.nest) is not None and not nest.is_current(storage):
            return None
        if self._real is None or storage.input is not None:
            self._real = view_of(storage.concrete, self.lenses).view()
        if self.frozen:
            self._real.flags.writeable = False
        return self._real

    @property
    def value(self) -> Value:
        storage, concrete = self.storage, self.concrete
        if (nest := self._trace.memory.nest) is not None and (current := nest.read(self)) is not None:
            return current
        value = None if storage.loans else storage.reads.get(self.lenses)
        if value is None:
            value = storage.value if concrete is None else snapshot(concrete)
            for lens in self.lenses if concrete is None else ():
                value = lens.read(value)
            storage.reads[self.lenses] = value
        return value

    @property
    def elements(self) -> Value:
        """A value that holds at least the elements of this array, and takes no guard to make."""
        return self.value

    @property
    def writeable(self) -> bool:
        source = self.storage.input
        if self.frozen or self.kind is not Kind.ARRAY:
            return False
        return source is None or self._trace.memory.is_writeable(source)

    def check_writeable(self, what: str = "assignment destination") -> None:
        self._check_current()
        if not self.writeable:
            raise ValueError(f"{what} is read-only")
        self._trace.memory.check_unsealed(self.storage)

    def write(self, value: Value) -> None:
        """Replace every element. `value` is cast and broadcast to fit."""
        self.check_writeable()
        if self.size == 0:
            return
        memory, value = self._trace.memory, ops.broadcast(ops.cast(value, self.dtype), self.shape)
        self._trace.count_operation()
        if memory.nest is None:
            memory.assign(self.storage, written(self.storage.value, self.lenses, value))
        else:
            memory.nest.write(self, value)

    def forced(self, fate: str | None = PLAIN_NUMBER) -> Any:
        """The real array or scalar, under a guard. See `Trace.force`."""
        array = self.concrete
        if array is None:
            array = self._trace.force(self.value, fate)
            array = array.astype(array.dtype.newbyteorder()) if self.is_swapped else array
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
    def shape(self, shape: object) -> None:
        self._special(setattr, "shape", shape)

    def become(self, view: Tracer) -> None:
        self.lenses, self._shape, self._strides, self._real = view.lenses, view.shape, view.strides, None

    @property
    def strides(self) -> Strides:
        return self._strides

    @property
    def dtype(self) -> DType:
        # Kernels, and so the rules, know only the native order.
        if self.is_swapped and not is_library_file(sys._getframe(1).f_code.co_filename):
            return self._dtype.newbyteorder()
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

    def _special(self, plain: Function, *operands: object) -> Any:
        return self._trace.surface.special_method(self._trace, plain, self, *operands)

    def __getattr__(self, name: str) -> Any:
        # NumPy probes for protocols such as __array_interface__, which a tracer must not seem to have.
        if name.startswith("_") or not hasattr(self.python_type, name):
            raise AttributeError(f"'{self.python_type.__name__}' object has no attribute '{name}'")
        return self._special(getattr, name)

    @property
    def real(self) -> Tracer:
        part: Tracer = self._special(getattr, "real")
        return part

    @real.setter
    def real(self, value: object) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Tracer:
        part: Tracer = self._special(getattr, "imag")
        return part

    @imag.setter
    def imag(self, value: object) -> None:
        self.imag[...] = value

    def __getitem__(self, key: object) -> Tracer:
        item: Tracer = self._special(operator.getitem, key)
        return item

    def __setitem__(self, key: object, value: object) -> None:
        self._special(operator.setitem, key, value)

    def example(self) -> Any:
        """Zeros of this type, on which Python and NumPy raise their own errors."""
        zeros = dummy(self.shape, self.dtype)
        return zeros if self.kind is Kind.ARRAY else zeros[()] if self.kind is Kind.SCALAR else zeros.item()

    def __len__(self) -> int:
        return self.shape[0] if self.shape else len(self.example())

    def __iter__(self) -> Iterator[Tracer]:
        return map(self.__getitem__, range(self.shape[0])) if self.shape else iter(self.example())

    def __contains__(self, item: object) -> bool:
        return bool(np.any(self == item))

    def __bool__(self) -> bool:
        if self.size != 1 or self.concrete is not None:
            return bool(self.example() if self.concrete is None else self.concrete)
        return bool(self._trace.force(ops.cast(self.value, bool)))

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
        whole = ufunc(self) if ops.is_float(self.dtype) else self
        return np.reshape(whole.forced(None) if isinstance(whole, Tracer) else whole, ())[()]

    def _whole(self, ufunc: np.ufunc) -> object:
        """As a Python integer, which inside a loop stays traced."""
        if self._trace.memory.nest is None or self.concrete is not None:
            return int(self._rounded(ufunc))
        value = ops.reshape(self.value, ())
        if ops.is_float(value.dtype) or value.dtype == np.uint64:
            message = describe_problem(user_line(), "a number does not fit in an integer of 64 bits.")
            self._trace.require(abs(ops.cast(value, np.float64)) < 2.0**63, lambda: Doubt(message))
        return wrap(
            ops.cast(ops.call(ufunc, value) if ops.is_float(value.dtype) else value, np.int64), Kind.PYTHON
        )

    def __floor__(self) -> object:
        math.floor(self.example())
        return self._whole(np.floor)

    def __ceil__(self) -> object:
        math.ceil(self.example())
        return self._whole(np.ceil)

    def __trunc__(self) -> object:
        math.trunc(self.example())
        return self._whole(np.trunc)

    def __round__(self, digits: int | None = None) -> object:
        round(self.example())
        if digits is None:
            return self._whole(np.rint)
        return np.round(self, digits) if self.kind is Kind.SCALAR else round(self.forced(), digits)

    def __hash__(self) -> int:
        hash(self.example())
        return hash(self.forced("is used as a key, so what is stored under it has no gradient"))

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        is_called_by_name = "__array__" in sys._getframe(1).f_code.co_names  # so not by NumPy itself
        if is_called_by_name and self.is_mutable and not self._trace.is_eager and self.concrete is None:
            return self._trace.substitute(np.array)(self, dtype, copy=copy)
        return np.array(
            self._trace.surface.attempt(self._trace, self._contents, np.asarray, [self]), dtype, copy=copy
        )

    def __array_namespace__(self, *, api_version: str | None = None) -> object:
        return self._trace.substitute(np.empty(0).__array_namespace__(api_version=api_version))  # type: ignore[arg-type]

    def __array_wrap__(
        self, array: Array, context: object = None, return_scalar: bool | None = None
    ) -> object:
        return array[()] if return_scalar and not array.ndim else array

    def _contents(self) -> Array:
        if self.kind is not Kind.ARRAY:
            return np.array(self.forced())
        if (concrete := self.concrete) is not None:
            return self.storage.lend(concrete)
        raise refuse(
            "a traced array is handed to code that needs its contents, which cannot be compiled.",
            "Make that call outside the function, and pass its result in.",
        )

    def __copy__(self) -> object:
        return self._special(copy.copy) if self.is_mutable else self

    def __deepcopy__(self, memo: object) -> object:
        return self.__copy__()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return copy.copy, (self._trace.surface.attempt(self._trace, _refuse_pickling, copy.copy, [self]),)

    def _shown(self) -> object:
        trace = self._trace
        if not trace.is_eager and self.kind is Kind.ARRAY:
            trace.recording.guard(_print_options)
        return self.forced("is turned into text, which has no gradient")

    def __repr__(self) -> str:
        if self._trace is current.get() or self._trace.is_eager:
            return repr(self._shown())
        return f"<traced {self.dtype}{list(self.shape)}>"

    def __str__(self) -> str:
        return str(self._shown())

    def __format__(self, spec: str) -> str:
        if not self._trace.texts.is_field(sys._getframe(1)):
            return format(self._shown(), spec)
        format(self.example() if spec else "", spec)
        return self._trace.texts.field(self, spec)


def _refuse_pickling() -> object:
    raise refuse("a traced array cannot be pickled.")


def _print_options() -> str:
    return repr(np.get_printoptions())


def wrap(value: Value, kind: Kind | None = None, order: Sequence[int] | None = None) -> Tracer:
    """A new array, laid out in `order`: its axes, slowest first. With no axes it is a NumPy scalar."""
    trace = active_trace()
    trace.count_operation()
    trace.elements += value.size
    if order is not None:
        value = ops.transpose(value, order)
    kind = kind or (Kind.ARRAY if value.shape else Kind.SCALAR)
    return Tracer.over(trace.memory.new(value), tuple(order or ()), kind)


def wrap_concrete(array: Array) -> Tracer:
    """Take over a NumPy array that nothing else refers to."""
    order = copy_order(array.shape, array.strides)
    storage = active_trace().memory.new(None, array.transpose(order))
    tracer = Tracer.over(storage, order, Kind.ARRAY, array.strides)
    tracer.frozen = not array.flags.writeable
    return tracer
