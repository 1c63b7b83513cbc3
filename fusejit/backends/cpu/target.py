"""Processors to generate code for, and the way from LLVM text to code that can be called."""

from __future__ import annotations

import functools
import importlib
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from fusejit.compile_thread import hold_over_fork, on_compile_thread
from fusejit.forks import cached_property

LIBRARY = "object"
FULL_PIPELINE = "; loops for LLVM to optimise"  # the first line of such a module
MOST_BRANCHES = 100  # in a module whose loops are unrolled, which trebles the time to compile it
LINKER_BYTES = 160 << 10  # about what LLVM keeps beside the code of one object


@dataclass(frozen=True)
class CpuTarget:
    triple: str
    cpu: str
    features: str

    @cached_property
    def enabled(self) -> frozenset[str]:
        return frozenset(feature[1:] for feature in self.features.split(",") if feature.startswith("+"))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def has_avx512(self) -> bool:
        return {"avx512f", "avx512dq", "avx512bw", "avx512vl"} <= self.enabled

    @property
    def has_fma(self) -> bool:
        return self.is_arm or "fma" in self.enabled

    @property
    def converts_half(self) -> bool:
        return self.is_arm or "f16c" in self.enabled

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if "avx2" in self.enabled else 16

    @property
    def runs_here(self) -> bool:
        host = host_target()
        return self.triple == host.triple and self.enabled <= host.enabled


_X86 = "x86_64-unknown-linux-gnu"
_AVX2_FEATURES = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+popcnt"

BASELINE = CpuTarget(_X86, "x86-64", "+sse2")
AVX2 = CpuTarget(_X86, "x86-64-v3", _AVX2_FEATURES)
AVX512 = CpuTarget(_X86, "x86-64-v4", _AVX2_FEATURES + ",+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl")
NEON = CpuTarget("aarch64-unknown-linux-gnu", "generic", "+neon")
NAMED_TARGETS = {"baseline": BASELINE, "avx2": AVX2, "avx512": AVX512, "neon": NEON}


@functools.cache
def _llvm() -> ModuleType:
    llvm = importlib.import_module("llvmlite.binding")
    hold_over_fork(llvm.ffi.lib._lock._lock)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@functools.cache
@on_compile_thread
def host_target() -> CpuTarget:
    llvm = _llvm()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the processor's name implies them.
        features = ""
    # LLVM's linker for Windows takes ELF objects, whose calls still follow the system's convention.
    triple = llvm.get_process_triple() + "-elf" * (sys.platform == "win32")
    return CpuTarget(triple, llvm.get_host_cpu_name(), features)


@functools.cache
@on_compile_thread
def toolchain_version() -> str:
    """What, beside the text and the target, decides the bytes of an object."""
    import llvmlite

    return f"llvmlite {llvmlite.__version__}"


@functools.cache
def _machine(target: CpuTarget) -> Any:
    llvm = _llvm()
    if target.triple != host_target().triple:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    # The small model addresses a constant inside the instruction that uses it, and so spares a register.
    # The linker for Windows may put the two too far apart for that.
    reloc, model = ("static", "large") if target.is_windows else ("pic", "small")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc=reloc, codemodel=model
    )


@on_compile_thread
def _generate(llvm_text: str, target: CpuTarget, output: str) -> Any:
    llvm, machine = _llvm(), _machine(target)
    # A context of its own frees the module's types and constants with it.
    with llvm.create_context() as context, llvm.parse_assembly(llvm_text, context) as module:
        module.triple = target.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        if llvm_text.startswith(FULL_PIPELINE):
            options = llvm.create_pipeline_tuning_options(speed_level=2)
            options.loop_vectorization = True
            options.loop_interleaving = options.loop_unrolling = llvm_text.count(" br i1 ") <= MOST_BRANCHES
            with (
                llvm.create_pass_builder(machine, options) as builder,
                builder.getModulePassManager() as passes,
            ):
                passes.run(module, builder)
            return getattr(machine, output)(module)
        # Kernels arrive vectorised and unrolled, so the full pipeline would only add latency.
        # The code generator hoists loop invariants by itself.
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.add_new_gvn_pass()
            passes.add_dead_code_elimination_pass()
            with llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()) as builder:
                passes.run(module, builder)
        return getattr(machine, output)(module)


def compile_object(llvm_text: str, target: CpuTarget) -> bytes:
    return bytes(_generate(llvm_text, target, "emit_object"))


def assembly(llvm_text: str, target: CpuTarget) -> str:
    return str(_generate(llvm_text, target, "emit_assembly"))


class Loaded:
    """Machine code in executable memory. Once this object is dropped, the next load frees it."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._addresses: dict[str, int] = {}

    def address(self, symbol: str) -> int:
        if symbol not in self._addresses:
            self._addresses[symbol] = _look_up(self, symbol)
        return self._addresses[symbol]


# The linker and its results for each object. They have finalisers, so only the compile thread drops them.
_linked: dict[weakref.ref[Loaded], list[Any]] = {}


@on_compile_thread
def _look_up(loaded: Loaded, symbol: str) -> int:
    kept = _linked[weakref.ref(loaded)]
    # Dropping the result of any lookup would unload the whole library.
    kept.append(kept[0].lookup(LIBRARY, symbol))
    return int(kept[-1][symbol])


@on_compile_thread
def load_object(code: bytes, symbols: Sequence[str] = ()) -> Loaded:
    """Link an object against this process, which supplies the C library and Python's C API.

    The addresses of `symbols` are looked up at once.
    """
    for dropped in [reference for reference in _linked if reference() is None]:
        del _linked[dropped]  # a list drops its last item first
    llvm = _llvm()
    # Unlike MCJIT, JITLink keeps code and constants together, as the small code model needs, and raises
    # on a missing symbol. A linker shared between objects would keep 10 kB of each for good.
    if (target := host_target()).is_windows:  # llvmlite has no JITLink there
        linker = llvm.create_lljit_compiler(_machine(target), suppress_errors=True)
    else:
        linker = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().link(linker, LIBRARY)
    loaded = Loaded(len(code) + LINKER_BYTES)
    _linked[weakref.ref(loaded)] = [linker, library]
    for symbol in symbols:
        loaded.address(symbol)
    return loaded
