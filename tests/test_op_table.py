"""Every row of the elementwise table and every composite ufunc, in every dtype, against NumPy and SciPy."""

import sys

import ml_dtypes
import numpy as np
import pytest
from agreement import as_loss, assert_gradients_match_differences, leaves, on_each_backend
from scipy import special

import fusejit
from fusejit.ops import ELEMENTWISE, complex_forms, composites, ufunc_calls

INTEGERS = [f"{kind}int{bits}" for kind in ("", "u") for bits in (8, 16, 32, 64)]
REAL = ["bool", *INTEGERS, "float16", "float32", "float64"]

# These rows are no ufunc's; `np.where`, `np.frexp` and the gradient of `psi` reach them.
INTERNAL = {"where", "frexp_exponent", "frexp_mantissa", "polygamma"}
UFUNCS = {
    name: getattr(np, name) if isinstance(getattr(np, name, None), np.ufunc) else getattr(special, name)
    for name in sorted({*ELEMENTWISE, *composites.FORMS} - INTERNAL)
}

ROUNDED = {
    *("power", "float_power", "cbrt", "hypot", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("logaddexp", "logaddexp2", "sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2"),
    *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh", "erf"),
}
SCIPYS = {name for name, ufunc in UFUNCS.items() if getattr(np, name, None) is not ufunc} - ROUNDED
# NumPy's own choice between 0.0 and -0.0 depends on its version and on the instruction set.
EITHER_ZERO = {"maximum", "minimum", "fmax", "fmin", "nextafter"}


def samples(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        wanted = [0, 1, 2, 3, 7, 12, 63, 64, 100, -1, -2, -7, info.min, info.min + 1, info.max - 1, info.max]
        return np.array([n for n in wanted if info.min <= n <= info.max], dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [
        0,
        info.smallest_subnormal,
        info.tiny,
        1e-3,
        0.3,
        0.5,
        1,
        1.5,
        2,
        2.5,
        7,
        30.25,
        1e3,
        info.max,
        np.inf,
    ]
    return np.array([*sizes, *[-float(size) for size in sizes], np.nan], np.float64).astype(dtype)


def all_pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def operands_for(name, a, b):
    if name == "ldexp":
        return a, np.resize(np.array([0, 1, -3, 20, 140, -140, 1100, -1100], np.int32), a.shape)
    if name == "power" and a.dtype.kind == "i":
        return a, np.maximum(b, 0)
    if name == "reciprocal" and a.dtype.kind in "biu":
        return (np.where(a == 0, a.dtype.type(1), a),)  # NumPy casts 1 / 0 to an integer, which is undefined
    return (a, b)[: UFUNCS[name].nin]


def accepted(names, a, b):
    for name in names:
        try:
            loop = UFUNCS[name].resolve_dtypes(
                (*[x.dtype for x in operands_for(name, a, b)], *[None] * UFUNCS[name].nout)
            )
        except TypeError:
            continue
        if np.longdouble not in loop:
            yield name


def run_both(names, a, b, backend):
    """All the ufuncs in one compiled function: (name, operands, our result, NumPy's)."""
    names = list(accepted(names, a, b))

    def every_ufunc(a, b):
        return [UFUNCS[name](*operands_for(name, a, b)) for name in names]

    results = zip(
        names, fusejit.jit(every_ufunc, backend=backend, strict=True)(a, b), every_ufunc(a, b), strict=True
    )
    for name, ours, numpys in results:
        for got, want in zip(leaves(ours), leaves(numpys), strict=True):
            assert got.dtype == want.dtype, name
            yield name, operands_for(name, a, b), got, want


def identical(got, want):
    if want.dtype.kind in "biu":
        return got == want
    return (got == want) & (np.signbit(got) == np.signbit(want)) | np.isnan(got) & np.isnan(want)


def within(ulps, got, true, floor=0.0):
    """`true` may be more precise than `got`. Errors count against `floor` where `true` is smaller."""
    info, rounded = ml_dtypes.finfo(got.dtype), true.astype(got.dtype)
    scale = np.maximum(np.abs(true), max(float(info.tiny), floor))
    ulp = np.ldexp(float(info.eps), np.frexp(scale)[1] - 1)
    close = np.isfinite(rounded) & (np.abs(got.astype(true.dtype) - true) <= ulps * ulp)
    return close | (got == rounded) | np.isnan(got) & np.isnan(rounded)


def agrees(name, operands, got, want):
    if name == "frexp" and want.dtype.kind == "i" and sys.platform == "win32":
        return (got == want) | ~np.isfinite(
            operands[0]
        )  # C leaves these exponents open, and Windows gives -1
    if want.dtype.kind in "biu" or name not in ROUNDED | SCIPYS:
        return identical(got, want) | (got == want if name in EITHER_ZERO else False)
    precise = np.float64 if name in SCIPYS or name == "erf" else np.longdouble
    true = UFUNCS[name](*[x.astype(want.dtype).astype(precise) for x in operands])
    if name == "gammaln":
        true = np.where(
            abs(operands[0]) < 1e-300, -np.log(abs(operands[0].astype(float))), true
        )  # SciPy overflows
    if name in SCIPYS:
        # SciPy has an error of its own. test_vector_math.py holds these to mpmath.
        return within(4, got, true, floor=1) | within(16, got, want.astype(precise), floor=1)
    # A sum of two terms can cancel, in NumPy too.
    return within(4, got, true, floor=1 if name.startswith("logaddexp") else 0)


def assert_all_agree(outcomes):
    wrong = [
        f"{name}{tuple(x[k] for x in operands)} = {got[k]!r}, not {want[k]!r}"
        for name, operands, got, want, ok in outcomes
        for k in np.flatnonzero(~ok)[:3]
    ]
    assert not wrong, "\n".join(wrong)


@pytest.fixture(autouse=True)
def no_floating_point_warnings():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize(("dtype", "backend"), on_each_backend(REAL))
def test_real_ufuncs(dtype, backend):
    results = run_both(UFUNCS, *all_pairs(samples(dtype)), backend)
    assert_all_agree((*result, agrees(*result)) for result in results)


@pytest.mark.parametrize(("dtype", "backend"), on_each_backend(["bfloat16", "float32"], {"float32"}))
def test_the_commonest_ufuncs(dtype, backend):
    names = [
        "add",
        "subtract",
        "multiply",
        "divide",
        "sqrt",
        "negative",
        "absolute",
        "less",
        "exp",
        "log",
        "tanh",
    ]
    results = run_both(names, *all_pairs(samples(dtype)), backend)
    assert_all_agree((*result, agrees(*result)) for result in results)


def complex_agrees(name, operands, got, want):
    if want.dtype.kind == "b":
        return got == want
    if want.dtype.kind == "f":
        return within(4, got, want.astype(np.float64))
    info = np.finfo(want.dtype)
    close = np.abs(got - want) <= 4 * info.eps * np.maximum(np.abs(want), info.tiny)
    # Which part of an infinite or undefined product is NaN depends on NumPy's instruction set.
    if name in ("multiply", "square"):
        return close | ~np.isfinite(got) & ~np.isfinite(want)
    return close & np.isfinite(want) | within(4, got.real, want.real) & within(4, got.imag, want.imag)


@pytest.mark.parametrize(("dtype", "backend"), on_each_backend(["complex64", "complex128"]))
@pytest.mark.skipif(sys.platform == "win32", reason="NumPy's own infinities there are not C99's")
def test_complex_ufuncs(dtype, backend):
    info = np.finfo(dtype)
    sizes = [
        0,
        -0.0,
        0.3,
        -1,
        2.5,
        np.log(info.max) + 0.2,
        info.tiny * 8,
        -info.max / 4,
        np.inf,
        -np.inf,
        np.nan,
    ]
    values = np.empty(len(sizes) ** 2, dtype)
    values.real, values.imag = all_pairs(np.array(sizes))
    results = run_both(complex_forms.FORMS, *all_pairs(values), backend)
    assert_all_agree((*result, complex_agrees(*result)) for result in results)


@pytest.mark.parametrize(("dtype", "backend"), on_each_backend(REAL))
def test_casts(dtype, backend):
    x = samples(dtype)
    # A float that does not fit an integer type has no defined cast.
    fitting = x[(x >= 0) & (x < 100)] if x.dtype.kind == "f" else x

    def casts(x, fitting):
        return [(fitting if target in INTEGERS else x).astype(target) for target in REAL]

    ours = fusejit.jit(casts, backend=backend, strict=True)(x, fitting)
    for got, want in zip(ours, casts(x, fitting), strict=True):
        assert got.dtype == want.dtype
        assert identical(got, want).all(), want.dtype


def test_integers_that_no_dtype_holds_together_compare_by_value(backend):
    signed, unsigned = np.repeat(samples("int64"), 10), np.resize(samples("uint64"), 160)

    def compare(s, u):
        return s < u, u <= s, s == u, u.astype(np.uint8) > -1, s.astype(np.int8) != 300, s < 2**70

    np.testing.assert_array_equal(
        fusejit.jit(compare, backend=backend, strict=True)(signed, unsigned), compare(signed, unsigned)
    )


def test_every_numeric_ufunc_of_numpy_is_covered():
    numpys = {u.__name__ for u in vars(np).values() if isinstance(u, np.ufunc) and not u.signature} - {
        "isnat"
    }
    assert numpys <= UFUNCS.keys()
    assert {
        name for name in numpys if any("D" in t for t in UFUNCS[name].types)
    } <= complex_forms.FORMS.keys()


def inside_domain(name):
    """Away from every kink and jump."""
    a, b = np.array([0.23, 0.61, 0.87]), np.array([0.52, 0.17, 0.39])
    return a + (name == "arccosh"), b


HAVE_RULES = [n for n in UFUNCS if n in composites.FORMS or ELEMENTWISE[n].rules]


@pytest.mark.parametrize("backend", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", HAVE_RULES)
def test_real_gradient_rule_to_second_order(name, backend):
    def function(a, b):
        if ufunc_calls.SPECIAL_SLOPES.get(name, [True])[0] is None:
            a = np.array([0.7, 2.0, 3.5])
        return UFUNCS[name](
            *((a, np.array([1, -2, 3])) if name == "ldexp" else (a, b)[: UFUNCS[name].nin])
        ), a * b

    assert_gradients_match_differences(as_loss(function), inside_domain(name), backend)


@pytest.mark.parametrize("name", complex_forms.FORMS)
def test_complex_gradient_rule_to_second_order(name):
    def function(a, b):
        return UFUNCS[name](*(a - 1j * b, b * b + 0.7j * a - 0.1)[: UFUNCS[name].nin]), a * b

    assert_gradients_match_differences(as_loss(function), inside_domain(name), "numpy")
