"""Every registered function against NumPy or SciPy: values, types, memory order, aliasing and gradients."""

import importlib
import inspect
import pathlib
import re
import runpy

import numpy as np
import pytest
from agreement import (
    as_loss,
    assert_gradients_match_differences,
    assert_same,
    assert_same_layout,
    leaves,
    on_each_backend,
)
from surface_cases import CASES, inputs

import fusejit

ROOT = pathlib.Path(__file__).parent.parent
TABLE = runpy.run_path(str(ROOT / "tools" / "surface_table.py"))
GROUPS = {f"{k:03}-{names.split()[0]}": (names.split(), case) for k, (names, case) in enumerate(CASES)}


def resolve(name):
    """None for a function that this version of NumPy or SciPy lacks."""
    if name.startswith("."):
        return lambda x, *args, **options: getattr(x, name[1:])(*args, **options)
    module, _, function = (name if name.startswith("scipy.") else f"numpy.{name}").rpartition(".")
    return getattr(importlib.import_module(module), function, None)


def program(group):
    """The case, for each of its functions; and a maker of its arguments."""
    names, case = GROUPS[group]
    functions = list(filter(None, map(resolve, names)))
    if not functions:
        pytest.skip("needs a newer NumPy")
    parameters = list(inspect.signature(case).parameters)[1:]
    return lambda *args: [case(f, *args) for f in functions], lambda: list(map(inputs().get, parameters))


@pytest.mark.filterwarnings("ignore:.*writeable", "ignore:.*broadcast_arrays")
@pytest.mark.parametrize(("group", "backend"), on_each_backend(GROUPS))
def test_results_are_numpys(group, backend):
    function, make_args = program(group)
    ours, theirs = make_args(), make_args()

    got, want = fusejit.jit(function, backend=backend, strict=True)(*ours), function(*theirs)

    assert_same((got, ours), (want, theirs), slack=3)
    assert_same_layout(got, ours, want, theirs)


def differentiable(group):
    function, make_args = program(group)
    args = make_args()
    free = [k for k, arg in enumerate(args) if arg.dtype == np.float64]

    def of_the_free(*values):
        given = dict(zip(free, values, strict=True))
        results = leaves(function(*[given.get(k, arg) for k, arg in enumerate(args)]))
        # Differences mean nothing in less than double precision. The arguments keep the loss from being flat.
        return [
            y for y in results if getattr(y, "dtype", None) in (np.float64, np.complex128)
        ], np.nan_to_num(values[0])

    return as_loss(of_the_free), [args[k] for k in free]


WITH_FLOATS = [
    group
    for group, (_, case) in GROUPS.items()
    if any(inputs()[name].dtype == np.float64 for name in list(inspect.signature(case).parameters)[1:])
]


# These reach the library calls, whose rules the op table does not test. The others are compositions.
LIBRARY_CALLS = ("linalg.", "fft.", "matmul", "cumsum", "sort", "partition")


@pytest.mark.filterwarnings("ignore:the result does not depend on argument")
@pytest.mark.parametrize("backend", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("group", WITH_FLOATS)
def test_gradients_match_differences(group, backend):
    is_thorough = backend == "cpu" or any(name in group for name in LIBRARY_CALLS)
    assert_gradients_match_differences(*differentiable(group), backend, order=2 if is_thorough else 1)


def test_every_registered_function_has_a_case():
    covered = {name for names, _ in GROUPS.values() for name in names}
    covered_functions = [resolve(name) for name in covered if not name.startswith(".")]
    missing = [
        name
        for name in TABLE["registered_names"]()
        if name not in covered and (name.startswith(".") or resolve(name) not in covered_functions)
    ]
    routines = (ROOT / "tests" / "test_scipy_routines.py").read_text()
    assert [x for x in missing if not re.search(rf"\b{'.'.join(x.split('.')[-2:])}\b", routines)] == []


def test_the_manual_lists_the_surface():
    page = (ROOT / "docs" / "numpy.md").read_text()
    assert TABLE["updated"](page) == page, "run: python tools/surface_table.py"


def test_a_sum_across_rows_may_keep_two_axes_of_a_fortran_array(backend, rng):
    a, b, weight = rng.random((4, 5)), np.asfortranarray(rng.random((4, 5))), rng.random((16, 25))

    _, of_b = fusejit.grad(lambda a, b, w: np.sum(np.sin(np.kron(a, b)) * w), (0, 1), backend=backend)(
        a, b, weight
    )

    blocks = (np.cos(np.kron(a, b)) * weight).reshape(4, 4, 5, 5)
    np.testing.assert_allclose(of_b, np.einsum("ikjl,ij->kl", blocks, a))
