"""`vmap`, `jvp` and `jacobian` on the op table, the NumPy surface, the loops and the random programs.

`vmap` is held to a Python loop, `jvp` to a complex step or differences, and sparse to dense.
"""

import functools
import random

import loop_cases
import numpy as np
import pytest
from agreement import leaves
from numpy.testing import assert_allclose
from random_programs import random_program
from test_op_table import HAVE_RULES, UFUNCS, inside_domain
from test_surface import LIBRARY_CALLS, WITH_FLOATS, program

import fusejit
from fusejit.ops import complex_forms, ufunc_calls

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*(writeable|broadcast_arrays)")

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def assert_close(got, want, tolerance=1e-11):
    for ours, theirs in zip(leaves(got), leaves(want), strict=True):
        assert np.shape(ours) == np.shape(theirs)
        loose = max(tolerance, 100 * np.finfo(ours.dtype).eps) if ours.dtype.kind in "fc" else 0
        scale = np.abs(np.nan_to_num(np.asarray(theirs, complex), posinf=0, neginf=0)).max(initial=1)
        assert_allclose(ours, theirs, rtol=loose, atol=loose * scale)


def check_vmap(function, examples, backend, shared=(), tolerance=1e-11):
    """`examples` holds the arguments of each example. Those at `shared` are the first example's in all."""
    columns = list(zip(*examples, strict=True))
    ours = [np.array(column[0]) if k in shared else np.stack(column) for k, column in enumerate(columns)]
    theirs = [x.copy() for x in ours]
    in_axes = [None if k in shared else 0 for k in range(len(ours))]
    fallbacks = fusejit.stats().fallbacks

    got = fusejit.vmap(function, in_axes, backend=backend)(*ours)

    rows = [[x if k in shared else x[i] for k, x in enumerate(theirs)] for i in range(len(examples))]
    want = [np.stack(alike) for alike in zip(*[leaves(function(*row)) for row in rows], strict=True)]
    assert [y.dtype for y in leaves(got)] == [y.dtype for y in want]
    assert_close((got, ours), (want, theirs), tolerance)
    return fusejit.stats().fallbacks == fallbacks


def directions_for(args):
    return [np.random.default_rng(k).standard_normal(np.shape(x)) for k, x in enumerate(args)]


def complex_step(function, args, directions):
    stepped = [np.array(x + 1e-40j * d) for x, d in zip(args, directions, strict=True)]
    return [np.imag(y) * 1e40 for y in leaves(function(*stepped))]


def differences(function, args, directions, step=1e-6):
    sides = [
        leaves(function(*[np.array(x + h * d) for x, d in zip(args, directions, strict=True)]))
        for h in (step, -step)
    ]
    return [(above - below) / (2 * step) for above, below in zip(*sides, strict=True)]


def check_derivatives(function, args, want, backend, tolerance, matrices=True):
    """`want` is the derivative along `directions_for(args)`."""
    directions, fresh = directions_for(args), lambda: [x.copy(order="K") for x in args]

    value, tangent = fusejit.jvp(function, fresh(), directions, backend=backend)

    assert_close(value, function(*fresh()), 1e-9)
    assert_close(tangent, want, tolerance)
    if not matrices:
        return
    positions, flat = tuple(range(len(args))), lambda *args: leaves(function(*args))
    dense = fusejit.jacobian(flat, positions, backend=backend)(*fresh())
    sparse = fusejit.jacobian(flat, positions, sparse=True, backend=backend)(*fresh())
    products = [
        sum(np.tensordot(J, d, d.ndim) for J, d in zip(row, directions, strict=True)) for row in dense
    ]
    assert_close(products, want, tolerance)
    for row, sparse_row, y in zip(dense, sparse, want, strict=True):
        for J, matrix, x in zip(row, sparse_row, args, strict=True):
            assert_close(matrix.toarray(), J.reshape(np.size(y), x.size), 1e-9)


def every_ufunc(names, is_complex):
    def operands(name, a, b):
        if is_complex:
            return a - 1j * b, b * b + 0.7j * a - 0.1
        a = np.array([0.7, 2.0, 3.5]) if ufunc_calls.SPECIAL_SLOPES.get(name, [True])[0] is None else a
        return a + (name == "arccosh"), np.array([1, -2, 3]) if name == "ldexp" else b

    def function(a, b):
        results = leaves([UFUNCS[name](*operands(name, a, b)[: UFUNCS[name].nin]) for name in names])
        return [y for y in results if y.dtype.kind in "fc"]

    return function


# The other functions are compositions of the ops that the random programs reach.
SURFACE = [group if any(name in group for name in LIBRARY_CALLS) else slow(group) for group in WITH_FLOATS]
TABLES = {"real": every_ufunc(HAVE_RULES, False), "complex": every_ufunc(complex_forms.FORMS, True)}


@pytest.mark.parametrize("backend", ["numpy", "cpu", slow("cuda-emulator"), GPU])
@pytest.mark.parametrize("table", TABLES)
def test_the_op_table(table, backend):
    function, args = TABLES[table], inside_domain("")
    want = differences(function, args, directions_for(args))

    check_derivatives(function, args, want, backend, 1e-7, matrices=backend == "numpy")
    assert check_vmap(function, [[x * scale for x in args] for scale in (1, 0.9)], backend, shared=[1])


@pytest.mark.parametrize("backend", ["numpy", slow("cpu")])
@pytest.mark.parametrize("group", SURFACE)
def test_the_surface_under_vmap(group, backend):
    function, make_args = program(group)
    examples = [[x * scale if x.dtype == np.float64 else x for x in make_args()] for scale in (1, 1.01)]
    shared = [k for k, x in enumerate(make_args()) if x.dtype != np.float64]

    def arrays(*args):
        return [y for y in leaves(function(*args)) if hasattr(y, "dtype") and hasattr(y, "shape")]

    check_vmap(arrays, examples, backend, shared, tolerance=1e-9)


@pytest.mark.parametrize(("backend", "matrices"), [("numpy", False), slow("numpy", True), slow("cpu", False)])
@pytest.mark.parametrize("group", SURFACE)
def test_the_surface_in_forward_mode(group, backend, matrices):
    function, make_args = program(group)
    fixed = make_args()
    free = [k for k, x in enumerate(fixed) if x.dtype == np.float64]

    def of_the_free(*values):
        given = dict(enumerate(map(np.copy, fixed))) | dict(zip(free, values, strict=True))
        results = leaves(function(*given.values()))
        precise = [y for y in results if getattr(y, "dtype", None) in (np.float64, np.complex128)]
        return [np.where(np.isfinite(y), y, 0) for y in precise]

    args = [make_args()[k] for k in free]
    want = differences(of_the_free, args, directions_for(args))
    check_derivatives(of_the_free, args, want, backend, 1e-5, matrices=matrices)


@pytest.mark.parametrize("backend", ["numpy", slow("cpu"), slow("cuda-emulator"), GPU])
@pytest.mark.parametrize("case", loop_cases.CASES, ids=lambda case: case.__name__)
def test_loops(case, backend):
    args, (function, oracle) = (
        loop_cases.arguments(),
        (functools.partial(case, fj) for fj in (fusejit, loop_cases.PYTHON)),
    )
    want = complex_step(oracle, args, directions_for(args))

    check_derivatives(function, args, want, backend, 1e-10, matrices=backend == "numpy")
    assert check_vmap(
        function, [[x * scale for x in args] for scale in np.linspace(0.8, 1.1, 16)], backend, shared=[2]
    )


def programs(backend, count, **options):
    for seed in range(count):
        function, make_args, source = random_program(random.Random(f"{backend} {seed}"), **options)
        print(seed, source, [(x.shape, x.strides) for x in make_args()])
        if all(x.ndim for x in make_args()):  # an example without axes is a scalar, which takes no write
            yield seed, function, make_args()


COUNTS = [("cpu", 12), ("cuda-emulator", 2), slow("numpy", 300), slow("cpu", 100), slow("cuda-emulator", 20)]
COUNTS += [pytest.param("cuda", 20, marks=pytest.mark.gpu)]


@pytest.mark.parametrize(("backend", "count"), COUNTS)
def test_random_programs_under_vmap(backend, count):
    for seed, function, args in programs(backend, count):
        size = 17 if args[0].size < 20 else 3
        assert check_vmap(
            function, [[(x + k) % 5 - 2 for x in args] for k in range(size + seed % 2)], backend
        )


@pytest.mark.parametrize(("backend", "count"), COUNTS)
def test_derivatives_of_random_programs(backend, count):
    for _, function, args in programs(backend, count, smooth=True):
        want = complex_step(function, args, directions_for(args))
        is_small = sum(x.size for x in args) * sum(y.size for y in want) < 100_000
        check_derivatives(function, args, want, backend, 1e-9, matrices=is_small)
