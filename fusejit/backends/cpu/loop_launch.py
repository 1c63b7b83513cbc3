"""Running a loop nest: its buffers, its tapes, its generator and its calls back into Python."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fusejit import config
from fusejit.backends.cpu import native
from fusejit.backends.cpu.chains import load_chain
from fusejit.backends.cpu.generators import packed, sampler_address, unpacked
from fusejit.backends.cpu.loop_text import OUT_OF_MEMORY, Frame, NestText
from fusejit.backends.cpu.target import Loaded, assembly, host_target
from fusejit.backends.device import NestHost, Scheduled
from fusejit.ir import Array, Type, Value
from fusejit.lru import RecentlyUsed
from fusejit.nests.nest import LoopNest
from fusejit.nests.statements import For, GraphCall, walk
from fusejit.nests.tidy import tidied
from fusejit.nests.time_blocks import with_time_blocks
from fusejit.nests.twins import with_twins

CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
SPARE_TAPES = 2  # fresh memory costs more to touch than a gradient costs to compute
LARGEST_SPARE_TAPE = 320 << 20

_compiled: RecentlyUsed[Loaded] = RecentlyUsed(256, 128 << 20, lambda code: code.nbytes)
_spare_tapes: list[tuple[int, int]] = []


def _array_at(address: int, like: Value) -> Array:
    memory = (ctypes.c_char * like.nbytes).from_address(address)
    return np.frombuffer(memoryview(memory), like.dtype).reshape(like.shape)


def _lines(loops: Sequence[For]) -> list[int]:
    return sorted({loop.source.line for loop in loops if loop.source})


class NestLaunch(Scheduled):
    workspace_bytes, row_blocks = 0, 1

    def __init__(self, op: LoopNest, host: NestHost, fastmath: bool, spare: Mapping[int, Type]) -> None:
        self.op = op
        self.routine, self.taken = tidied(op.routine, keep_rules=False).in_place(
            lambda k, output: spare.get(k) == op.types[output]
        )
        routine = with_time_blocks(with_twins(self.routine))
        calls = [each for each in walk(routine.body) if isinstance(each, GraphCall)]
        self.chains = {each: chain for each in calls if (chain := host.chain(each.graph))}
        self.nest = NestText(routine, host_target(), fastmath, list(self.chains))
        self.callbacks = [(each.graph, host.compile(each.graph)) for each in self.nest.callbacks]

    def describe(self) -> str:
        nest = self.nest
        notes = [
            "native loop",
            *[f"the steps of line {line} on all threads" for line in _lines(nest.threaded)],
            "array operations on all threads" if any(not loop.source for loop in nest.threaded) else "",
            "" if nest.threaded else "one thread",
            "several steps at a time on each strip of the grid"
            if any(x.common for x in nest.threaded)
            else "",
            *[f"the steps of line {line} in vector lanes" for line in _lines(nest.masked)],
            "inner loops in vector lanes" if nest.lane_loops else "",
            f"{len(nest.callbacks)} calls back into Python" if nest.callbacks else "",
        ]
        return ", ".join(filter(None, notes))

    def source(self) -> str:
        return self.nest.text

    def assembly(self) -> str:
        return assembly(self.nest.text, host_target())

    def load(self, cause: str) -> Callable[..., Sequence[Array]]:  # type: ignore[override]
        """A function from the op's inputs to its outputs."""
        nest, runtime, text = self.nest, native.runtime(), self.nest.text
        code = _compiled.get(text, lambda: native.machine_code(text, lambda: text, cause, ["kernel"]))
        numbers = np.array([*nest.numbers.values, 0], np.int64)
        records = [native.record_of(load_chain(chain)) for chain in self.chains.values()]
        scratch_bytes = max([nest.scratch_bytes, *[record.scratch_bytes for record in records]])
        launch = runtime.launcher(code, "kernel", numbers, native.POLLED_WORK, scratch_bytes)
        native.record_of(launch).keeps += records
        addresses = [*map(sampler_address, nest.samplers), *[record.ctypes.data for record in records]]
        template = np.array([0] * (len(Frame) + 2 * len(nest.tapes)) + addresses)
        template[Frame.RUN_PHASES] = runtime.code.address("run_phases")
        template[Frame.THREADS] = min(config.thread_count(), native.MOST_THREADS)
        template[Frame.SCRATCH_BYTES] = nest.scratch_bytes
        types = [*self.op.types, ((nest.workspace_bytes,), np.dtype(np.uint8))]
        makers = [(native.allocator(Value(*each).nbytes), *each) for each in types]
        is_plain = not (nest.tapes or nest.callbacks or self.routine.generator)

        def run(*arrays: Array) -> Sequence[Array]:
            inputs = [np.asarray(array, order="C") for array in arrays]
            frame, taken = template.copy(), self.taken
            outputs = [
                inputs[taken[k]] if k in taken else make(shape, dtype)
                for k, (make, shape, dtype) in enumerate(makers)
            ]
            if is_plain:
                launch(*inputs, *outputs, frame)
            else:
                self._run_with_services(launch, [*inputs, *outputs], frame)
            outputs[-1] = np.array(frame[Frame.STATUS])
            for output in outputs[:-1] if frame[Frame.STATUS] else ():
                output[...] = 0  # later steps run before anything looks at the status
            return outputs

        return run

    def _run_with_services(self, launch: Callable[..., None], buffers: list[Array], frame: Array) -> None:
        routine, errors = self.routine, list[BaseException]()
        if self.callbacks:
            callback = CALLBACK(functools.partial(self._call_back, errors, functools.cache(_array_at)))
            frame[Frame.CALLBACK] = ctypes.cast(callback, ctypes.c_void_p).value
        if routine.generator:
            before, after = (buffers[(*routine.inputs, *routine.outputs).index(x)] for x in routine.generator)
            state = unpacked(before)
            bits = getattr(np.random, state["bit_generator"])(0)
            bits.state = state
            frame[Frame.HAS_NORMAL], frame.view(float)[Frame.NORMAL] = (
                state.get("has_gauss", 0),
                state.get("gauss", 0),
            )
            frame[Frame.GENERATOR] = bits.ctypes.bit_generator.value
        tapes = frame[len(Frame) :][: 2 * len(self.nest.tapes)].reshape(-1, 2)
        for tape in tapes:
            with contextlib.suppress(IndexError):
                tape[:] = _spare_tapes.pop()
        try:
            launch(*buffers, frame)
        finally:
            for address, size in tapes[::-1].tolist():
                if size <= LARGEST_SPARE_TAPE and len(_spare_tapes) < SPARE_TAPES:
                    _spare_tapes.append((address, size))
                else:
                    native.runtime().free(address)
        if errors:
            raise errors.pop()
        if frame[Frame.STATUS] == OUT_OF_MEMORY:
            raise MemoryError("the values that a loop's gradient needs do not fit in memory.")
        if routine.generator:
            kept = {
                "has_gauss": int(frame[Frame.HAS_NORMAL]),
                "gauss": float(frame.view(float)[Frame.NORMAL]),
            }
            after[...] = packed(bits.state | (kept if "gauss" in state else {}))

    def _call_back(
        self,
        errors: list[BaseException],
        array_at: Callable[[int, Value], Array],
        which: int,
        addresses: Sequence[int],
    ) -> int:
        try:
            graph, run = self.callbacks[which]
            arrays = [array_at(addresses[k], x) for k, x in enumerate((*graph.inputs, *graph.outputs))]
            for target, result in zip(
                arrays[len(graph.inputs) :], run(*arrays[: len(graph.inputs)]), strict=True
            ):
                target[...] = result
        except BaseException as error:
            errors.append(error)
        return len(errors)
