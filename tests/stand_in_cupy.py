"""A pytest plugin that plays CuPy on the emulator, so that the code for device arrays runs without a GPU.

Like CuPy's, its arrays are not NumPy's and never convert to them silently. Its streams only record graphs,
and it has a second GPU only as a label: as in CuPy, `asarray` copies an array that is not on the current one.
A graph holds addresses and no memory, and a pool hands out freed blocks again.
Its linear algebra fails silently unless `errstate` says otherwise, its partition misplaces NaN, and
its cumprod is not in order.
"""

import collections
import contextlib
import ctypes
import functools
import importlib.machinery
import sys
import threading
import types
import weakref

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.special

from fusejit.backends.cuda import compiler
from fusejit.backends.cuda.emulator import Machine, PtxProgram

machine = Machine()


def to_host(item):
    if isinstance(item, tuple | list):
        return type(item)(map(to_host, item))
    if isinstance(item, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return item.held if isinstance(item, ndarray) else item


def to_device(item):
    if isinstance(item, tuple | list):
        return tuple(map(to_device, item))
    if not isinstance(item, np.ndarray | np.generic):
        return item
    array = object.__new__(ndarray)
    array.held, array.device = np.asarray(item), Device()
    return array


def on_device(function, module="cupy"):
    def call(*args, **options):
        return to_device(
            function(*to_host(args), **{name: to_host(value) for name, value in options.items()})
        )

    call.__name__ = call.__qualname__ = getattr(function, "__name__", "function")
    call.__module__ = module
    return call


current_devices = [0]
exported = {}  # arrays, by the address that their interface gave


class Device:
    compute_capability = "90"

    def __init__(self, number=None):
        self.id = current_devices[-1] if number is None else number

    def __enter__(self):
        current_devices.append(self.id)

    def __exit__(self, *error):
        current_devices.pop()

    def __eq__(self, other):
        return self.id == other.id

    def __hash__(self):
        return self.id

    def synchronize(self):
        pass


class MemoryPointer:
    def __init__(self, held, device_id=0):
        self.held, self.ptr, self.device_id = held, held.ctypes.data, device_id

    def __add__(self, offset):
        return MemoryPointer(self.held[offset:])


free_blocks = collections.defaultdict(list)  # by size


def pooled(shape, dtype):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    block = free_blocks[nbytes].pop() if free_blocks[nbytes] else machine.empty(nbytes, np.uint8)
    block[...] = 0xFF
    machine.mark_initialised(block)
    lease = (ctypes.c_char * nbytes).from_buffer(block)
    weakref.finalize(lease, free_blocks[nbytes].append, block)
    return np.ndarray(shape, dtype, lease)


def kernel_argument(item):
    if isinstance(item, np.ndarray):
        return item.reshape(())[()]
    if not isinstance(item, ndarray | MemoryPointer):
        return item
    # The same memory, which this does not keep from the pool.
    return np.asarray(types.SimpleNamespace(__array_interface__=item.held.__array_interface__))


class ndarray:
    __module__ = "cupy"
    __array_priority__ = 100

    def __init__(self, shape, dtype):
        self.held, self.device = pooled(shape, dtype), Device()

    @property
    def data(self):
        return MemoryPointer(self.held, self.device.id)

    @property
    def __cuda_array_interface__(self):
        exported[self.data.ptr] = self
        return self.held.__array_interface__

    def __dlpack__(self, stream=None):
        return self

    def __dlpack_device__(self):
        return 2, self.device.id

    def get(self):
        return self.held.copy()

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *args, **options):
        return on_device(getattr(ufunc, method))(*args, **options)

    def __array_function__(self, function, kinds, args, options):
        return on_device(function)(*args, **options)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.held, name)
        return on_device(found) if callable(found) else to_device(found)


OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor"
SPECIAL = [*OPERATORS.split(), *(prefix + name for name in OPERATORS.split() for prefix in "ri")]
SPECIAL += [
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "neg",
    "abs",
    "invert",
    "getitem",
    "setitem",
    "len",
    "bool",
    "int",
    "float",
]
for _name in SPECIAL:
    setattr(ndarray, f"__{_name}__", on_device(getattr(np.ndarray, f"__{_name}__")))


class Module:
    def load(self, code):
        self.program = PtxProgram(code.decode())

    def get_function(self, name):
        assert name == compiler.ENTRY
        return self

    def linear_launch(self, size, args, shared_mem, block_max_size):
        grid, block = (-(-size // block_max_size),), (min(size, block_max_size),)
        arguments = list(map(kernel_argument, args))
        streams.entered[-1].run(
            functools.partial(machine.launch, self.program, grid, block, arguments, shared_mem)
        )


class Stream:
    """Work runs at once, unless it is being captured."""

    def __init__(self, non_blocking=False, ptr=1):
        self.ptr, self.captured = ptr, None

    def __enter__(self):
        streams.entered.append(self)
        return self

    def __exit__(self, *error):
        streams.entered.pop()

    def run(self, launch):
        launch() if self.captured is None else self.captured.append(launch)

    def synchronize(self):
        assert self.captured is None

    def is_capturing(self):
        assert self.ptr, "cannot capture on the default stream"
        return self.captured is not None

    def begin_capture(self):
        assert not self.is_capturing()
        self.captured = []

    def end_capture(self):
        launches, self.captured = self.captured, None
        return Graph(launches)


class Graph:
    def __init__(self, launches):
        self.launches = launches

    def launch(self):
        assert streams.entered[-1].captured is None, "a graph cannot be launched during a capture"
        for each in self.launches:
            each()


class Streams(threading.local):
    def __init__(self):
        self.entered = [Stream(ptr=0)]


streams = Streams()


def asarray(source, dtype=None, order="K", copy=None):
    if not isinstance(source, ndarray) and hasattr(source, "__cuda_array_interface__"):
        source = exported[source.__cuda_array_interface__["data"][0]]
    if isinstance(source, ndarray) and source.device != Device():
        copy = True
    return to_device(
        np.array(
            getattr(source, "held", source),
            dtype,
            order=order,
            copy=copy if isinstance(source, ndarray) else True,
        )
    )


def mirror(name, original, **own):
    module = sys.modules[name] = types.ModuleType(name)
    module.__spec__, module.__path__ = importlib.machinery.ModuleSpec(name, None), []
    for attribute in dir(original) if original else ():
        found = getattr(original, attribute, None) if not attribute.startswith("_") else None
        if found is not None and not isinstance(found, types.ModuleType):
            setattr(
                module,
                attribute,
                found if isinstance(found, type) or not callable(found) else on_device(found, name),
            )
    vars(module).update(own)
    return module


generators = {"__name__": "cupy.random._generator", "np": np, "on_device": on_device}
exec(
    """
class Generator:
    def __init__(self, seed):
        self.draws = np.random.default_rng(seed)

    def random(self, *args, **options):
        return on_device(self.draws.random)(*args, **options)

    def standard_normal(self, *args, **options):
        return on_device(self.draws.standard_normal)(*args, **options)

def default_rng(seed=None):
    return Generator(seed)

def seed(seed):
    shared[:] = [Generator(seed)]

def rand(*shape):
    return shared[0].random(shape)

shared = [Generator(None)]
""",
    generators,
)


class SparseMatrix:
    """Like CuPy's, it sorts its indices in place when it is first used."""

    __array_priority__ = 101
    __array_ufunc__ = None
    ndim = 2

    def __init__(self, parts, shape=None):
        self.held = getattr(scipy.sparse, f"{self.format}_matrix")(to_host(parts), shape)

    @staticmethod
    def around(result):
        if not scipy.sparse.issparse(result):
            return to_device(result)
        return getattr(sparse, f"{result.format}_matrix")(result)

    def __getattr__(self, name):
        if name.startswith("__") or name == "held":
            raise AttributeError(name)
        return self.around(getattr(self.held, name))

    def sum_duplicates(self):
        self.held.sum_duplicates()


def _sparse_method(name):
    def call(matrix, *args):
        matrix.sum_duplicates()
        return matrix.around(getattr(matrix.held, name)(*to_host(args)))

    return call


for _name in ("__matmul__", "__rmatmul__", "__mul__", "dot", "diagonal", "transpose", "copy", "setdiag"):
    setattr(SparseMatrix, _name, _sparse_method(_name))


def get_array_module(*arrays):
    return cupy if any(isinstance(array, ndarray) for array in arrays) else np


def array(source, dtype=None, copy=True, order="K"):
    return asarray(source, dtype, order, copy)


linalg_errors = ["ignore"]


@contextlib.contextmanager
def errstate(*, linalg):
    linalg_errors.append(linalg)
    try:
        yield
    finally:
        linalg_errors.pop()


def unchecked(function):
    def call(*arrays):
        try:
            return function(*arrays)
        except np.linalg.LinAlgError:
            if linalg_errors[-1] == "raise":
                raise
            return np.ones_like(arrays[-1])

    call.__name__ = function.__name__
    return on_device(call, "cupy.linalg")


def argpartition(a, kth, axis=-1):
    """CuPy selects from a long row with plain comparisons, so NaN may end anywhere."""
    return np.argpartition(np.where(a != a, -np.inf, a) if a.shape[axis] > 512 else a, kth, axis)


def partition(a, kth, axis=-1):
    if a.shape[axis] <= 512:
        return np.partition(a, kth, axis)
    return np.take_along_axis(a, argpartition(a, kth, axis), axis)


def cumprod(a, axis=None, dtype=None):
    """A parallel scan, which multiplies runs of factors."""
    a = np.array(a, dtype)
    totals, step = a.reshape(-1) if axis is None else a.swapaxes(0, axis), 1
    while step < len(totals):
        totals[step:] = totals[:-step] * totals[step:]
        step *= 2
    return totals if axis is None else a


for _function in (asarray, array, get_array_module):
    _function.__module__ = "cupy"

runtime = types.SimpleNamespace(
    getDevice=lambda: Device().id,
    getDeviceCount=lambda: 2,
    pointerGetAttributes=lambda address: types.SimpleNamespace(device=exported[address].device.id),
    CUDARuntimeError=OSError,
)
cupy = mirror(
    "cupy",
    np,
    ndarray=ndarray,
    asarray=asarray,
    array=array,
    asnumpy=ndarray.get,
    get_array_module=get_array_module,
    from_dlpack=lambda source: source.__dlpack__(stream=1),
    cuda=mirror(
        "cupy.cuda",
        None,
        Device=Device,
        Module=Module,
        Stream=Stream,
        alloc=lambda nbytes: MemoryPointer(pooled(nbytes, np.uint8)),
        function=types.SimpleNamespace(CNumpyArray=np.asarray),
        get_current_stream=lambda: streams.entered[-1],
        runtime=runtime,
        driver=types.SimpleNamespace(CUDADriverError=OSError),
    ),
    cumprod=on_device(cumprod),
    partition=on_device(partition),
    argpartition=on_device(argpartition),
    linalg=mirror(
        "cupy.linalg",
        np.linalg,
        **{n: unchecked(getattr(np.linalg, n)) for n in ("solve", "inv", "cholesky")},
    ),
    fft=mirror("cupy.fft", np.fft),
    random=mirror("cupy.random", None, **{n: generators[n] for n in ("default_rng", "seed", "rand")}),
    testing=types.SimpleNamespace(assert_allclose=on_device(np.testing.assert_allclose)),
)
special = mirror("cupyx.scipy.special", scipy.special, round=cupy.round, sinc=cupy.sinc)
linalg = mirror("cupyx.scipy.linalg", scipy.linalg)
sparse = mirror("cupyx.scipy.sparse", None)
for _format in ("csr", "csc", "coo"):
    _fields = {"format": _format, "__module__": f"cupyx.scipy.sparse._{_format}"}
    setattr(sparse, f"{_format}_matrix", type(f"{_format}_matrix", (SparseMatrix,), _fields))
mirror(
    "cupyx",
    None,
    errstate=errstate,
    scipy=mirror("cupyx.scipy", None, special=special, linalg=linalg, sparse=sparse),
)
compiler.cubin = lambda source, capability, cause: compiler.ptx(source, capability, cause).encode()
