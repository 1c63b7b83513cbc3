"""The elementwise functions as CPU vector code: exact ones against NumPy, the rest against mpmath."""

import ml_dtypes
import numpy as np
import pytest
from lane_kernels import run_lanes

from fusejit.backends.cpu.target import NAMED_TARGETS, host_target
from fusejit.loops.functions import apply_function, cast, narrow, widen

RUNNABLE = {name: target for name, target in NAMED_TARGETS.items() if target.runs_here}
on_each_target = pytest.mark.parametrize("target", RUNNABLE.values() or [host_target()], ids=lambda t: t.cpu)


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
