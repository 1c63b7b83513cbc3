import numpy as np
import pytest
from agreement import TOLERANCE, assert_calls_agree, assert_same, on_each_backend
from edge_cases import GRAD_CASES, VALUE_CASES

import fusejit

EMULATED = {"exact_no_fused_multiply_add", "int_divide_by_zero_and_minus_one", "assign_repeated_index"}


@pytest.mark.parametrize(
    ("name", "backend"), on_each_backend(VALUE_CASES.keys() - {"subclass_masked"}, EMULATED)
)
def test_value_is_numpys(name, backend):
    function, make_args = VALUE_CASES[name]
    compiled = fusejit.jit(function, backend=backend, strict=True)
    assert_calls_agree(compiled, function, make_args, exact=name.startswith("exact_"))


def test_masked_array_falls_back_and_keeps_its_mask():
    function, make_args = VALUE_CASES["subclass_masked"]
    with pytest.warns(fusejit.FallbackWarning, match="Masked"):
        got = fusejit.jit(function)(*make_args())
    assert_same(got, function(*make_args()))
    assert got[0].mask.tolist() == [False, True, False]


@pytest.mark.parametrize(("name", "backend"), on_each_backend(GRAD_CASES, EMULATED))
def test_gradient_is_the_known_one(name, backend):
    function, make_args, want = GRAD_CASES[name]
    got = fusejit.grad(function, backend=backend)(*make_args())

    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    zero, tolerance = want == 0, TOLERANCE[want.dtype.itemsize]
    np.testing.assert_allclose(got[~zero], want[~zero], rtol=100 * tolerance)
    np.testing.assert_allclose(got[zero], 0, atol=tolerance * np.abs(want[np.isfinite(want)]).max(initial=0))
