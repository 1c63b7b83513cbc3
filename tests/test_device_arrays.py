"""GPU arrays of other libraries."""

import numpy as np
import pytest

import fusejit


class WithInterface:
    def __init__(self, array, read_only=False):
        self.array, self.read_only = array, read_only

    @property
    def __cuda_array_interface__(self):
        return self.array.__cuda_array_interface__ | {"data": (self.array.data.ptr, self.read_only)}


class WithDlpack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@fusejit.jit(strict=True)
def bump(x):
    x += 1
    return x * 2


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [WithInterface, WithDlpack])
def test_kernels_work_on_the_arrays_own_memory(wrap):
    import cupy

    array = cupy.zeros((4, 6), np.float32)
    for calls in (1, 2, 3):
        result = bump(wrap(array[:, ::2]))
        assert type(result) is cupy.ndarray
        assert result.get().tolist() == [[2 * calls] * 3] * 4
    assert array.get().tolist() == [[3, 0] * 3] * 4


@pytest.mark.gpu
def test_a_read_only_array_is_never_written():
    import cupy

    array = cupy.zeros(3)
    assert bump(WithInterface(array, read_only=True)).get().tolist() == [2, 2, 2]
    assert not array.any()


@pytest.mark.gpu
def test_a_producer_with_both_protocols_finishes_its_work_first():
    import cupy

    class Lazy(WithInterface, WithDlpack):
        def __dlpack__(self, **options):
            self.array.fill(4)
            return super().__dlpack__(**options)

    for read_only in (False, True, False):
        array = cupy.zeros(3)
        assert bump(Lazy(array, read_only)).get().tolist() == [10] * 3
        assert array.get().tolist() == [4 if read_only else 5] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [WithInterface, WithDlpack])
def test_an_array_on_another_gpu_stays_there(wrap):
    import cupy

    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        array = cupy.zeros(3)

    results = [bump(wrap(array)), bump(wrap(array)), bump(WithInterface(array, read_only=True))]

    assert [(result.device.id, result.get()[0]) for result in results] == [(1, 2), (1, 4), (1, 6)]
    assert array.get().tolist() == [2] * 3


def test_dlpack_on_the_host_is_not_taken_for_a_gpu_array():
    with pytest.raises(fusejit.TraceError, match="WithDlpack, whose own rules cannot be compiled"):
        bump(WithDlpack(np.zeros(3)))


def test_an_array_with_rules_of_its_own_keeps_them():
    class Labelled(WithInterface):
        def __array_ufunc__(self, *args, **kwargs):
            return "its own answer"

    with pytest.warns(fusejit.FallbackWarning, match="own rules"):
        assert fusejit.jit(lambda x: np.exp(x))(Labelled(None)) == "its own answer"
