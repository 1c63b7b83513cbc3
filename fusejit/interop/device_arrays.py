"""Other libraries' GPU arrays, seen as CuPy arrays over the same memory."""

from __future__ import annotations

import importlib.util

from fusejit.plans.recording import Slot
from fusejit.plans.signature import is_foreign_array
from fusejit.tracing.inputs import admit as admit_input
from fusejit.tracing.libraries import ArrayLibrary
from fusejit.tracing.trace import Trace, refuse

DLPACK_ON_GPU = (2, 13)  # kDLCUDA and kDLCUDAManaged
# An array with one of these has labels, a gradient or some other meaning beyond its numbers.
OWN_RULES = ("__array_ufunc__", "__array_function__", "__torch_function__")


class DeviceArrays(ArrayLibrary):
    def owns(self, item: object) -> bool:
        return is_foreign_array(item) and not any(getattr(type(item), hook, None) for hook in OWN_RULES)

    def admit(self, trace: Trace, slot: Slot, name: str) -> object | None:
        if not trace.recording.guard(is_on_gpu, slot):
            return None
        if importlib.util.find_spec("cupy") is None:
            raise refuse(f"{name} is on a GPU, and CuPy is not installed.", 'pip install "fusejit[cuda13]"')
        tracer: object = admit_input(trace, trace.recording.call(as_cupy, slot), name)
        return tracer


def is_on_gpu(array: object) -> bool:
    if hasattr(array, "__dlpack_device__"):
        return bool(array.__dlpack_device__()[0] in DLPACK_ON_GPU)
    return hasattr(array, "__cuda_array_interface__")


def as_cupy(array: object) -> object:
    import cupy

    interface = getattr(array, "__cuda_array_interface__", None)
    # DLPack waits for the producer's stream. JAX's interface names none.
    if interface is None or hasattr(array, "__dlpack_device__"):
        shared = cupy.from_dlpack(array)
    else:
        # On any other GPU than the array's, this would be a copy.
        with cupy.cuda.Device(_device_at(interface["data"][0])):
            shared = cupy.asarray(array)
    # CuPy has no read-only arrays, so only a copy keeps the function's writes out of one.
    if interface is not None and interface["data"][1]:
        with shared.device:
            return shared.copy(order="K")
    return shared


def _device_at(address: int) -> int:
    from cupy.cuda import runtime

    return int(runtime.pointerGetAttributes(address).device if address else runtime.getDevice())
