"""Each library as its own users would call it. A library is imported only in the process that times it."""

from __future__ import annotations

import os
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from suite.rows import Row

Function = Callable[..., Any]


class Contender:
    """Plain NumPy, and what the others have in common with it."""

    libraries: tuple[str, ...] = ("numpy",)
    # Some peers compute float32 rows in float64. They are timed, and the report says so.
    may_widen = False

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.arrays: Any = np

    @staticmethod
    def can_express(row: Row) -> bool:
        return True

    def build(self, row: Row, size: int) -> Function:
        raise NotImplementedError

    def start_up(self) -> None:
        """Compile a trifle, so that no row pays for loading the compiler."""

    def upload(self, array: np.ndarray) -> Any:
        return array

    def download(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def wait(self, result: Any) -> None:
        """Return once `result` is computed."""

    def free_memory(self) -> None:
        """Hand cached device memory back, for the other processes."""

    def forget_functions(self) -> None:
        """Drop compiled functions that would slow down the calls of later ones."""

    def host_seconds(self, function: Function, args: Sequence[Any], count: int, form: str = "{}") -> float:
        """Wall time of `count` calls, with no wrapper round the call."""
        names = {f"a{i}": arg for i, arg in enumerate(args)}
        call = form.format(f"function({', '.join(names)})")
        return timeit.Timer(call, globals={"function": function, **names}).timeit(count)

    def seconds(self, function: Function, args: Sequence[Any], count: int) -> float:
        """Time until the work of `count` calls is done."""
        return self.host_seconds(function, args, count)


def python_scan(body: Function, carry: Any, xs: Any) -> tuple[Any, Any]:
    ys = []
    for x in xs:
        carry, y = body(carry, x)
        ys.append(y)
    return carry, None if ys[0] is None else np.stack(ys)


class NumPy(Contender):
    libraries = ("numpy", "scipy", "autograd")
    may_widen = True

    @staticmethod
    def can_express(row: Row) -> bool:
        return not (row.is_loop and row.argnums)  # autograd would take minutes for one call

    def build(self, row: Row, size: int) -> Function:
        if row.argnums is None:
            from scipy.special import erf

            return row.function(np, erf, python_scan)
        import autograd
        import autograd.numpy
        from autograd.scipy.special import erf

        differentiate = autograd.value_and_grad if row.is_loop else autograd.grad
        return differentiate(row.function(autograd.numpy, erf, python_scan), row.argnums)


class NumExpr(Contender):
    libraries = ("numexpr",)

    @staticmethod
    def can_express(row: Row) -> bool:
        return row.set == "main" and row.argnums is None and row.workload != "black_scholes"  # it has no erf

    def build(self, row: Row, size: int) -> Function:
        from suite import numexpr_forms

        return getattr(numexpr_forms, row.workload)


class Numba(Contender):
    libraries = ("numba",)
    PARALLEL_FROM = 2**14

    @staticmethod
    def can_express(row: Row) -> bool:
        return row.set == "main" and row.argnums is None

    def build(self, row: Row, size: int) -> Function:
        import numba

        from suite import numba_forms

        options = {"parallel": size >= self.PARALLEL_FROM, "fastmath": True, "error_model": "numpy"}
        return numba.njit(getattr(numba_forms, row.workload), **options)

    def start_up(self) -> None:
        import numba

        numba.njit(lambda x: x + 1, parallel=True)(np.ones(7))


class OnCuPyArrays(Contender):
    """On CuPy arrays and timed by CUDA events, if there is a GPU."""

    def __init__(self, on_gpu: bool) -> None:
        super().__init__(on_gpu)
        if on_gpu:
            import cupy

            self.arrays = cupy
            self.libraries += ("cupy",)

    def upload(self, array: np.ndarray) -> Any:
        return self.arrays.asarray(array)

    def download(self, array: Any) -> np.ndarray:
        return self.arrays.asnumpy(array) if self.on_gpu else np.asarray(array)

    def wait(self, result: Any) -> None:
        if self.on_gpu:
            self.arrays.cuda.Device().synchronize()

    def free_memory(self) -> None:
        if self.on_gpu:
            self.arrays.get_default_memory_pool().free_all_blocks()

    def seconds(self, function: Function, args: Sequence[Any], count: int) -> float:
        if not self.on_gpu:
            return super().seconds(function, args, count)
        cuda = self.arrays.cuda
        return _between_events(cuda.Event(), cuda.Event(), cuda.get_elapsed_time, function, args, count)


def _between_events(
    start: Any, end: Any, milliseconds: Function, function: Function, args: Sequence[Any], count: int
) -> float:
    function(*args)  # keeps the device busy while the first timed call is on its way
    start.record()
    for _ in range(count):
        function(*args)
    end.record()
    end.synchronize()
    return milliseconds(start, end) / 1000


class FuseJit(OnCuPyArrays):
    libraries = ("numpy", "llvmlite")
    fastmath = False

    def __init__(self, on_gpu: bool) -> None:
        super().__init__(on_gpu)
        from scipy.special import erf

        import fusejit

        self.fusejit, self.erf = fusejit, erf

    def build(self, row: Row, size: int) -> Function:
        fusejit = self.fusejit
        plain = row.function(np, self.erf, fusejit.scan if row.is_loop else None)
        function = fusejit.jit(plain, strict=True, fastmath=self.fastmath)
        if row.argnums is None:
            return function
        return (fusejit.value_and_grad if row.is_loop else fusejit.grad)(function, row.argnums)

    def start_up(self) -> None:
        self.wait(self.fusejit.jit(lambda x: x + 1, strict=True)(self.upload(np.ones(7))))


class FuseJitFastMath(FuseJit):
    fastmath = True


class CuPy(OnCuPyArrays):
    """Without a GPU, NumPy stands in for it."""

    def __init__(self, on_gpu: bool) -> None:
        super().__init__(on_gpu)
        if on_gpu:
            from cupyx.scipy.special import erf
        else:
            from scipy.special import erf
        self.erf = erf

    @staticmethod
    def can_express(row: Row) -> bool:
        return row.argnums is None and not row.is_loop

    def build(self, row: Row, size: int) -> Function:
        return row.function(self.arrays, self.erf, None)


class CuPyFuse(CuPy):
    may_widen = True
    # It has no `keepdims` and no `.shape`, and one reduction at most in a plain kernel.
    WORKLOADS = (
        *("triad", "gelu", "black_scholes", "haversine", "adam", "logistic_nll"),
        *("lstm_cell", "total_variation", "odd_swish", "real_powers"),
    )

    @staticmethod
    def can_express(row: Row) -> bool:
        return row.argnums is None and row.workload in CuPyFuse.WORKLOADS

    def build(self, row: Row, size: int) -> Function:
        xp = self.arrays
        fuse = xp.fuse if self.on_gpu else lambda function: function
        sigmoid = lambda v: 1 / (1 + xp.exp(-v))

        # A kernel takes its function's name, so these cannot be lambdas.
        @fuse
        def cell(i, f, g, o, c):
            return sigmoid(o) * xp.tanh(sigmoid(f) * c + sigmoid(i) * xp.tanh(g))

        @fuse
        def slope(here, below, right):
            dx, dy = below - here, right - here
            return xp.sqrt(dx * dx + dy * dy + 1e-4)

        @fuse
        def logistic_terms(z, y):
            return xp.log1p(xp.exp(z)) - y * z

        def lstm_cell(gates, c):
            h = c.shape[1]
            return cell(*(gates[:, k * h : (k + 1) * h] for k in range(4)), c)

        # Slices stay outside the kernel. So do whole sums, which fused would run on one block.
        in_parts = {
            "lstm_cell": lstm_cell,
            "total_variation": lambda u: slope(u[:-1, :-1], u[1:, :-1], u[:-1, 1:]).sum(),
            "logistic_nll": lambda z, y: logistic_terms(z, y).sum(),
        }
        return in_parts.get(row.workload) or fuse(super().build(row, size))


class Jax(Contender):
    libraries = ("jax",)

    def __init__(self, on_gpu: bool) -> None:
        super().__init__(on_gpu)
        os.environ.update(
            JAX_ENABLE_X64="1",
            JAX_PLATFORMS="cuda" if on_gpu else "cpu",
            JAX_DEFAULT_MATMUL_PRECISION="highest",  # a GPU would drop float32's last 13 bits
            JAX_ENABLE_COMPILATION_CACHE="0",
            XLA_PYTHON_CLIENT_PREALLOCATE="false",
        )
        import jax
        import jax.numpy
        import jax.scipy.special

        if not on_gpu:
            # A caller who waits for each result only pays for handing the call to another thread.
            jax.config.update("jax_cpu_enable_async_dispatch", False)
        self.jax, self.arrays = jax, jax.numpy

    def build(self, row: Row, size: int) -> Function:
        jax = self.jax
        function = row.function(jax.numpy, jax.scipy.special.erf, jax.lax.scan)
        if row.argnums is not None:
            function = (jax.value_and_grad if row.is_loop else jax.grad)(function, row.argnums)
        return jax.jit(function)

    def start_up(self) -> None:
        self.wait(self.jax.jit(lambda x: x + 1)(self.upload(np.ones(7))))

    def upload(self, array: np.ndarray) -> Any:
        return self.jax.device_put(array)

    def wait(self, result: Any) -> None:
        self.jax.block_until_ready(result)

    def seconds(self, function: Function, args: Sequence[Any], count: int) -> float:
        result = function(*args)
        self.wait(result)
        # The results of one call are ready together, and the method costs less than `jax.block_until_ready`.
        waiting = "{}[0].block_until_ready()" if isinstance(result, tuple) else "{}.block_until_ready()"
        del result
        if not self.on_gpu:
            return self.host_seconds(function, args, count, waiting)
        # Its stream is private, so events cannot be put on it: time a long queue and wait for the last call.
        start = timeit.default_timer()
        for _ in range(count - 1):
            function(*args)
        self.wait(function(*args))
        return timeit.default_timer() - start


class Torch(Contender):
    """Eager PyTorch."""

    libraries = ("torch",)

    def __init__(self, on_gpu: bool) -> None:
        super().__init__(on_gpu)
        import torch

        self.torch = self.arrays = torch

    @staticmethod
    def can_express(row: Row) -> bool:
        return not row.is_loop

    def build(self, row: Row, size: int) -> Function:
        function = row.function(self.torch, self.torch.erf, None)
        # This compiles to one graph without the unused loss, where `.backward()` would need two.
        return function if row.argnums is None else self.torch.func.grad(function, row.argnums)

    def upload(self, array: np.ndarray) -> Any:
        return self.torch.tensor(array, device="cuda" if self.on_gpu else "cpu")

    def download(self, array: Any) -> np.ndarray:
        return array.detach().cpu().numpy()

    def wait(self, result: Any) -> None:
        if self.on_gpu:
            self.torch.cuda.synchronize()

    def free_memory(self) -> None:
        if self.on_gpu:
            self.torch.cuda.empty_cache()

    def seconds(self, function: Function, args: Sequence[Any], count: int) -> float:
        if not self.on_gpu:
            return super().seconds(function, args, count)
        start, end = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
        return _between_events(start, end, self.torch.cuda.Event.elapsed_time, function, args, count)


class TorchCompile(Torch):
    def __init__(self, on_gpu: bool) -> None:
        if on_gpu:
            os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the suite's processes fill the cores already
        super().__init__(on_gpu)
        import torch._dynamo

        # Every gradient row enters through the same code object, which counts as recompiling it.
        torch._dynamo.config.recompile_limit = 128

    def build(self, row: Row, size: int) -> Function:
        return self.torch.compile(super().build(row, size), fullgraph=True, dynamic=False)

    def start_up(self) -> None:
        self.wait(self.torch.compile(lambda x: x + 1)(self.upload(np.ones(7))))

    def forget_functions(self) -> None:
        self.torch.compiler.reset()


CPU_CONTENDERS: dict[str, type[Contender]] = {
    "fusejit": FuseJit,
    "fusejit-fastmath": FuseJitFastMath,
    "numpy": NumPy,
    "numexpr": NumExpr,
    "numba": Numba,
    "jax": Jax,
    "torch.compile": TorchCompile,
}
GPU_CONTENDERS: dict[str, type[Contender]] = {
    "fusejit": FuseJit,
    "fusejit-fastmath": FuseJitFastMath,
    "cupy": CuPy,
    "cupy.fuse": CuPyFuse,
    "jax": Jax,
    "torch.compile": TorchCompile,
}
