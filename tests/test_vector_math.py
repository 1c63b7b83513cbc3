"""The elementwise functions as CPU vector code: exact ones against NumPy, the rest against mpmath."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from lane_kernels import compile_lanes, kernel_text, run_lanes
from ulp_measure import BOUND, CASES, any_floats, library_function, ulp_errors, worst_error

import fusejit
from fusejit.backends.cpu.target import NAMED_TARGETS, assembly, compile_object, host_target, load_object
from fusejit.lanes import FUNCTIONS, apply_function, cast, constant_power, narrow, widen

RUNNABLE = [target for target in NAMED_TARGETS.values() if target.runs_here] or [host_target()]
on_each_target = pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.cpu)


def dtypes(codes):
    return [np.dtype(code) for code in codes]


DTYPES = dtypes("?bBhHiIlLfd")
EXACT = """
    add subtract multiply divide floor_divide remainder fmod negative positive absolute fabs sign signbit
    copysign heaviside reciprocal square sqrt rint floor ceil trunc deg2rad rad2deg degrees radians maximum
    minimum fmax fmin equal not_equal less less_equal greater greater_equal logical_and logical_or
    logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert left_shift right_shift bitwise_count
    gcd lcm isnan isinf isfinite nextafter spacing conjugate
""".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def awkward_values(dtype, count=60):
    rng = np.random.default_rng(0)
    if dtype.kind == "b":
        return np.array([False, True])
    random_bits = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        edges = [0, 0.1, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 1e7, 1e15, np.inf, info.max, info.tiny, info.tiny / 3]
        edges = np.array([*edges, info.smallest_subnormal, np.nan, *rng.uniform(0, 20, count // 3)], dtype)
        return np.concatenate([edges, -edges, random_bits[np.isfinite(random_bits)]])
    info = np.iinfo(dtype)
    small = np.array([0, 1, 2, 3, 6, 7, 8, 15, 16, 31, 32, 63, 64, 100, -1, -2, -7, -64]).astype(dtype)
    return np.concatenate([small, np.array([info.min, info.min + 1, info.max], dtype), random_bits])


def all_pairs(first, second):
    return [grid.ravel() for grid in np.meshgrid(first, second)]


def assert_identical(actual, expected, label, signed_zeros=True):
    np.testing.assert_array_equal(actual, expected, err_msg=label, strict=True)
    if expected.dtype.kind == "f" and signed_zeros:
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]), label)


def check_exact_functions(dtype, target, width=None):
    ufuncs = {name: getattr(np, name) for name in EXACT}
    ufuncs = {n: f for n, f in ufuncs.items() if any(t.startswith(dtype.char * f.nin + "-") for t in f.types)}
    operands = all_pairs(awkward_values(dtype), awkward_values(dtype))

    def every_function(*lanes):
        return [apply_function(name, lanes[: ufunc.nin]) for name, ufunc in ufuncs.items()]

    results = run_lanes(every_function, operands, target, width)
    for (name, ufunc), actual in zip(ufuncs.items(), results, strict=True):
        # An integer's 1 / 0 is a cast of infinity, and NumPy's extremes of two zeros vary by processor.
        defined = operands[0] != 0 if name == "reciprocal" and dtype.kind != "f" else slice(None)
        expected = ufunc(*operands[: ufunc.nin])
        assert_identical(actual[defined], expected[defined], name, "max" not in name and "min" not in name)


@on_each_target
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_exact_functions_match_numpy_bit_for_bit(dtype, target):
    check_exact_functions(dtype, target, width=8)


@pytest.mark.parametrize("width", [1, 32])
@pytest.mark.parametrize("dtype", dtypes("?if"), ids=str)
def test_scalars_and_several_vectors_in_flight_match_numpy(dtype, width):
    check_exact_functions(dtype, host_target(), width)


def test_int64_compares_with_uint64_by_value():
    names = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
    signed, unsigned = all_pairs(awkward_values(np.dtype("i8")), awkward_values(np.dtype("u8")))
    for pair in ([signed, unsigned], [unsigned, signed]):
        results = run_lanes(lambda *lanes: [apply_function(n, lanes) for n in names], pair, host_target())
        for name, actual in zip(names, results, strict=True):
            assert_identical(actual, getattr(np, name)(*pair), name)


@pytest.mark.parametrize("dtype", dtypes("bHiL"), ids=str)
def test_integer_power_wraps_and_ends_on_negative_exponents(dtype):
    base, exponent = all_pairs(awkward_values(dtype), awkward_values(dtype))
    (actual,) = run_lanes(lambda *lanes: [apply_function("power", lanes)], [base, exponent], host_target())
    legal = exponent >= 0
    assert_identical(actual[legal], base[legal] ** exponent[legal], "power")


@on_each_target
@pytest.mark.parametrize("dtype", dtypes("fd"), ids=str)
def test_ldexp_and_frexp_match_numpy(dtype, target):
    exponents = np.concatenate([np.arange(-2200, 2200, 7), np.arange(-160, 160), [-(2**31), 2**31 - 1]])
    x, exponent = all_pairs(awkward_values(dtype), exponents)

    def functions(x, short, long):
        scaled = [apply_function("ldexp", [x, n]) for n in (short, long)]
        return [*scaled, apply_function("frexp_mantissa", [x]), apply_function("frexp_exponent", [x])]

    operands = [x, exponent.astype(np.int32), exponent * np.where(abs(exponent) > 2000, 2**31, 1)]
    expected = [np.ldexp(x, operands[1]), np.ldexp(x, operands[2]), *np.frexp(x)]
    expected[-1][~np.isfinite(x)] = 0  # C leaves these exponents open, and Windows gives -1
    for actual, wanted in zip(run_lanes(functions, operands, target), expected, strict=True):
        assert_identical(actual, wanted, "ldexp, frexp")


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_match_astype(source):
    x = awkward_values(source)
    results = run_lanes(lambda lane: [cast(lane, dtype) for dtype in DTYPES], [x], host_target(), width=8)
    for dtype, actual in zip(DTYPES, results, strict=True):
        fits = np.ones(len(x), bool)
        if source.kind == "f" and dtype.kind in "iu":
            fits = (np.trunc(x) >= np.iinfo(dtype).min) & (x < float(np.iinfo(dtype).max + 1))
        assert_identical(actual[fits], x.astype(dtype)[fits], str(dtype))


@on_each_target
@pytest.mark.parametrize("short", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)], ids=str)
def test_every_16_bit_float_widens_exactly_and_narrows_with_one_rounding(short, target):
    bits = np.arange(2**16, dtype=np.uint16)
    (widened,) = run_lanes(lambda lane: [widen(lane, short.name)], [bits], target)
    assert_identical(widened, bits.view(short).astype(np.float32), "widen")

    # Each midpoint goes to its even neighbour, and anything off it to the nearer one.
    below = bits[: np.array(np.inf, short).view(np.uint16)]
    low = widened[below].astype(np.float64)
    gaps = np.diff(low)
    middle = low + np.append(gaps, gaps[-1]) / 2
    for dtype in map(np.dtype, "fdilL"):
        usable = slice(None) if dtype.kind == "f" else (middle % 1 == 0) & (middle < np.iinfo(dtype).max)
        ties, lower = middle[usable].astype(dtype), below[usable]
        step = np.spacing(ties) if dtype.kind == "f" else 1
        x = np.concatenate([ties - step, ties, ties + step])
        expected = np.concatenate([lower, lower + (lower & 1), lower + 1])
        if dtype.kind != "u":
            x, expected = np.concatenate([x, -x]), np.concatenate([expected, expected | 0x8000])
        if dtype.kind == "f":
            specials = np.array([np.inf, -np.inf, np.nan, np.finfo(dtype).max], dtype)
            x, expected = np.append(x, specials), np.append(expected, specials.astype(short).view(np.uint16))
        (actual,) = run_lanes(lambda lane: [narrow(lane, short.name)], [x], target)
        assert_identical(actual, expected, f"narrow {dtype}")


def test_every_function_is_tested():
    others = {"where", "ldexp", "frexp_mantissa", "frexp_exponent", "float_power"}
    assert set(FUNCTIONS) == {*EXACT, *CASES, *others}
    assert FUNCTIONS["float_power"] is FUNCTIONS["power"]


def test_where_takes_the_truth_of_any_dtype():
    condition = awkward_values(np.dtype("f"))
    a, b = np.arange(len(condition)), -np.arange(len(condition))
    (actual,) = run_lanes(lambda *lanes: [apply_function("where", lanes)], [condition, a, b], host_target())
    assert_identical(actual, np.where(condition, a, b), "where")


@pytest.mark.parametrize("count", [10_000, pytest.param(200_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", dtypes("fd"), ids=str)
@pytest.mark.parametrize("name", CASES)
def test_approximations_stay_within_the_bound(name, dtype, count):
    require_oracle(dtype)
    for target in RUNNABLE:
        error, operands = worst_error(name, dtype, target, count)
        assert error <= BOUND, (target.cpu, operands)


@pytest.mark.parametrize("name", ["power", "log10", "erfc", "sin", "tanh"])
def test_fastmath_leaves_the_inside_of_a_function_alone(name):
    assert worst_error(name, np.dtype("f"), host_target(), 10_000, fastmath=True)[0] <= BOUND


def test_only_fastmath_contracts_arithmetic():
    def multiply_add(a, b):
        return [apply_function("add", [apply_function("multiply", [a, b]), b])]

    for fastmath in (False, True):
        text, _ = kernel_text(multiply_add, "ff", NAMED_TARGETS["avx2"], 8, fastmath)
        assert ("vfmadd" in assembly(text, NAMED_TARGETS["avx2"])) == fastmath


def require_oracle(dtype):
    if np.finfo(np.longdouble).eps >= np.finfo(dtype).eps:
        pytest.skip("the true values need a long double that is wider")


def special_values(dtype):
    info = np.finfo(dtype)
    values = np.array([0, 0.5, 1, 2, 3, np.inf, np.nan, info.max, info.tiny], dtype)
    return np.concatenate([values, -values])


@on_each_target
@pytest.mark.parametrize("dtype", dtypes("fd"), ids=str)
def test_zeros_infinities_and_nan_come_where_the_library_has_them(dtype, target):
    x, y = all_pairs(special_values(dtype), special_values(dtype))
    binary = {name for name, case in CASES.items() if len(case.draw(np.random.default_rng(0), dtype, 8)) == 2}
    names = [name for name in CASES if name != "polygamma"]
    results = run_lanes(
        lambda *lanes: [apply_function(name, lanes[: 1 + (name in binary)]) for name in names], [x, y], target
    )
    for name, actual in zip(names, results, strict=True):
        operands = [x, y][: 1 + (name in binary)]
        expected = library_function(name)(*operands)
        special = (expected == 0) | ~np.isfinite(expected) | (actual == 0) | ~np.isfinite(actual)
        # SciPy loses the sign of zeros here and there.
        assert_identical(
            actual[special], expected[special], name, signed_zeros=hasattr(np, name) or name == "erf"
        )


@on_each_target
@pytest.mark.parametrize("dtype", dtypes("fd"), ids=str)
def test_results_that_people_compare_with_equals_are_exact(dtype, target):
    whole = np.arange(1, 11, dtype=dtype)
    far = np.array([20, 1e3, np.inf], dtype)
    cases = [
        ("exp", [[0]], [1]),
        ("cos", [[0, 1e-9, np.pi]], [1, 1, -1]),
        ("sin", [[np.pi / 2]], [1]),
        ("cosh", [[0]], [1]),
        ("arcsin", [[1]], [np.pi / 2]),
        ("arccos", [[-1, 0]], [np.pi, np.pi / 2]),
        ("arctan", [[1, np.inf]], [np.pi / 4, np.pi / 2]),
        ("exp2", [whole], 2 ** np.arange(1, 11)),
        ("log2", [2 ** np.arange(1, 11)], whole),
        ("log10", [10 ** np.arange(1, 11)], whole),
        ("cbrt", [np.arange(200) ** 3], np.arange(200)),
        (
            "power",
            all_pairs(np.arange(-10, 11), np.arange(8)),
            np.power(*all_pairs(np.arange(-10, 11), np.arange(8))),
        ),
        ("hypot", [3 * whole, 4 * whole], 5 * whole),
        ("tanh", [far], [1, 1, 1]),
        ("erf", [far], [1, 1, 1]),
        ("ndtr", [[0]], [0.5]),
        ("gammaln", [[1, 2]], [0, 0]),
    ]
    for name, operands, expected in cases:
        arrays = [np.asarray(operand, dtype) for operand in operands]
        (actual,) = run_lanes(lambda *lanes, name=name: [apply_function(name, lanes)], arrays, target)
        assert_identical(actual, np.asarray(expected, dtype), name)


@on_each_target
@pytest.mark.parametrize("dtype", dtypes("fd"), ids=str)
def test_bounded_functions_never_pass_one(dtype, target):
    x = np.linspace(-25, 25, 200_001, dtype=dtype)
    names = ["tanh", "erf", "sin", "cos", "expit", "ndtr"]
    results = run_lanes(lambda lane: [apply_function(name, [lane]) for name in names], [x], target)
    assert [name for name, result in zip(names, results, strict=True) if abs(result).max() > 1] == []


def test_polygamma_at_poles_and_far_away():
    n, x = all_pairs(np.array([1.0, 2, 3]), np.array([0, -1, -4, np.inf, np.nan]))
    run = compile_lanes(lambda *lanes: [apply_function("polygamma", lanes)], "dd", host_target())
    assert_identical(run(n, x)[0], library_function("polygamma")(n, x), "polygamma", signed_zeros=False)
    # Neither a huge order nor a huge negative point may be counted through.
    (actual,) = run([1e300, 1], [1.0, 0.5 - 2.0**50])
    np.testing.assert_allclose(actual, [-np.inf, np.pi**2], rtol=1e-14)


@on_each_target
@pytest.mark.parametrize("dtype", dtypes("fd"), ids=str)
def test_constant_powers(dtype, target):
    require_oracle(dtype)
    rng = np.random.default_rng(0)
    x = np.concatenate(
        [special_values(dtype), any_floats(rng, dtype, 8000), rng.uniform(-4, 4, 8000)], dtype=dtype
    )
    shortcuts = {2: x * x, 0.5: np.sqrt(x), -1: 1 / x, 1: x, 0: np.ones_like(x)}
    others = [
        3,
        4,
        5,
        6,
        13,
        64,
        -2,
        -3,
        -4,
        -5,
        -12,
        1.5,
        2.5,
        3.5,
        4.5,
        -0.5,
        -1.5,
        -2.5,
        -3.5,
        0.25,
        np.inf,
    ]
    exponents = [*shortcuts, *others]
    results = run_lanes(lambda lane: [constant_power(lane, exponent) for exponent in exponents], [x], target)
    for exponent, actual in zip(exponents, results, strict=True):
        if exponent in shortcuts:
            assert_identical(actual, shortcuts[exponent], str(exponent))
            continue
        truth = np.power(x.astype(np.longdouble), np.longdouble(exponent))
        assert ulp_errors(actual, truth).max() <= BOUND, exponent
        numbers = ~np.isnan(truth)
        assert_identical(np.signbit(actual[numbers]), np.signbit(truth[numbers]), str(exponent))


def test_constant_powers_of_integers_wrap_and_refuse_negative_exponents():
    x = awkward_values(np.dtype("h"))
    results = run_lanes(lambda lane: [constant_power(lane, n) for n in range(12)], [x], host_target())
    for n, actual in enumerate(results):
        assert_identical(actual, x**n, str(n))
    with pytest.raises(ValueError, match="integers cannot be raised to the power -1"):
        run_lanes(lambda lane: [constant_power(lane, -1)], [x], host_target())


@on_each_target
@pytest.mark.parametrize("dtype", dtypes("fd"), ids=str)
def test_a_result_does_not_depend_on_the_width(dtype, target):
    x = np.random.default_rng(0).uniform(0, 5, 500).astype(dtype)
    functions = lambda lane: [apply_function(name, [lane]) for name in ("exp", "log1p", "erf", "sin")]
    scalar, *vectors = (run_lanes(functions, [x], target, width) for width in (1, 2, 8, 16, 64))
    for results in vectors:
        assert_identical(np.array(results), np.array(scalar), "width")


@pytest.mark.parametrize("target", NAMED_TARGETS.values(), ids=NAMED_TARGETS)
def test_common_functions_are_inlined_for_every_target(target):
    names = ["exp", "tanh", "log", "log1p", "erf", "arcsin", "expm1"]
    functions = lambda *lanes: [
        *(apply_function(name, [lane]) for name in names for lane in lanes),
        widen(narrow(lanes[1], "float16"), "float16"),
    ]
    code = assembly(kernel_text(functions, "fd", target, 16)[0], target)
    assert not re.search(r"\b(callq?|bl)\s", code)
    assert {"x86-64": "xmm", "x86-64-v3": "ymm", "x86-64-v4": "zmm", "generic": ".4s"}[target.cpu] in code


@pytest.mark.parametrize("name", [name for name, target in NAMED_TARGETS.items() if not target.runs_here])
def test_all_approximations_compile_for_targets_that_cannot_run_here(name):
    draw = lambda case: case.draw(np.random.default_rng(0), np.dtype("f"), 8)
    functions = lambda *lanes: [apply_function(n, lanes[: len(draw(case))]) for n, case in CASES.items()]
    text, _ = kernel_text(functions, "ff", NAMED_TARGETS[name], 4)
    assert compile_object(text, NAMED_TARGETS[name]).startswith(b"\x7fELF")


def test_threads_compile_and_load_objects_that_call_python():
    def round_trip(number):
        text = f"""declare ptr @PyLong_FromLong(i64)
            define ptr @make() {{ %made = call ptr @PyLong_FromLong(i64 {number}) ret ptr %made }}"""
        loaded = load_object(compile_object(text, host_target()))
        return ctypes.PYFUNCTYPE(ctypes.py_object)(loaded.address("make"))()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(round_trip, range(20))) == list(range(20))


def test_a_missing_symbol_raises():
    loaded = load_object(compile_object("define void @present() { ret void }", host_target()))
    with pytest.raises(RuntimeError, match="absent"):
        loaded.address("absent")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_row_over_one_number_is_divided_to_the_bit(dtype, rng):
    info, word = np.finfo(dtype), f"u{np.dtype(dtype).itemsize}"
    bits = lambda count: rng.integers(0, np.iinfo(word).max, count, word).view(dtype)
    edges = [0, -0.0, np.inf, -np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    nearly_two = 2 - np.arange(1, 200) * info.eps
    powers = 2.0 ** np.arange(info.minexp, info.maxexp, 7)
    b = np.concatenate([edges, bits(100), nearly_two, 1 + rng.random(200), powers, 0.7 * powers], dtype=dtype)
    a = np.concatenate([np.repeat(edges, 64), bits(2000), nearly_two, 1 + rng.random(8000)], dtype=dtype)

    with np.errstate(all="ignore"):
        got, want = fusejit.jit(lambda a, b: a / b[:, None], strict=True)(a, b), a / b[:, None]

    assert ((got.view(word) == want.view(word)) | (np.isnan(got) & np.isnan(want))).all()
