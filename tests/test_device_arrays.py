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


def test_dlpack_on_the_host_is_not_taken_for_a_gpu_array():
    with pytest.raises(fusejit.TraceError, match="WithDlpack, whose own rules cannot be compiled"):
        bump(WithDlpack(np.zeros(3)))


def test_an_array_with_rules_of_its_own_keeps_them():
    class Labelled(WithInterface):
        def __array_ufunc__(self, *args, **kwargs):
            return "its own answer"

    with pytest.warns(fusejit.FallbackWarning, match="own rules"):
        assert fusejit.jit(lambda x: np.exp(x))(Labelled(None)) == "its own answer"
