"""The PTX interpreter's instructions against exact oracles, alone and as the compiler uses them."""

import math
from fractions import Fraction

import ml_dtypes
import mpmath
import numpy as np
import pytest
from handwritten_ptx import kernel, run
from numpy.testing import assert_array_equal, assert_array_max_ulp

from fusejit.backends.cuda.emulator import Machine, PtxProgram

u32, f32, f64 = np.uint32, np.float32, np.float64


def apply(instruction, result, *operands):
    """Run `instruction result, operands...` on each element."""
    arrays = [np.zeros(operands[0].size, result), *map(np.ascontiguousarray, operands)]
    names = [f"a{k}" for k in range(len(arrays))]
    moves = [
        f".reg .b{max(16, 8 * array.itemsize)} %v{name}; mad.wide.u32 %{name}, %i, {array.itemsize}, %{name};"
        f"ld.global.b{8 * array.itemsize} %v{name}, [%{name}];"
        for name, array in zip(names, arrays, strict=True)
    ]
    body = (
        f"{instruction} {', '.join('%v' + name for name in names)}; st.b{8 * arrays[0].itemsize} [%a0], %va0;"
    )
    Machine().launch(kernel("".join(moves) + body, " ".join(names)), arrays[0].size, 1, arrays)
    return arrays[0]


def integer_samples(dtype, seed):
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, 200, dtype) >> rng.integers(0, limits.bits, 200, dtype)
    return rng.permutation(np.append(values, np.array([limits.min, limits.max, 0, 1] * 14, dtype)))


def wrapped(values, dtype):
    return np.array([value % 256 ** np.dtype(dtype).itemsize for value in values], np.uint64).astype(dtype)


@pytest.mark.parametrize("kind", ["s16", "u16", "s32", "u32", "s64", "u64"])
def test_integer_instructions_match_python(kind):
    bits = int(kind[1:])
    dtype = np.dtype(f"{kind[0].replace('s', 'i')}{bits // 8}")
    a, b, c = (integer_samples(dtype, seed) for seed in range(3))
    b[b == 0] = 3
    count, length = np.arange(256, dtype=u32) % 70, np.arange(256, dtype=u32) % 13
    word, field = 2**bits - 1, lambda start, n: (2**n - 1) << start

    def extract(a, start, n):
        value = a >> start & 2**n - 1
        return value - 2**n if kind[0] == "s" and n and value >> n - 1 else value

    cases = [
        ("add", lambda a, b: a + b, a, b),
        ("sub", lambda a, b: a - b, a, b),
        ("mul.hi", lambda a, b: a * b >> bits, a, b),
        ("mad.lo", lambda a, b, c: a * b + c, a, b, c),
        ("div", lambda a, b: int(Fraction(a, b)), a, b),
        ("rem", lambda a, b: a - b * int(Fraction(a, b)), a, b),
        ("min", min, a, b),
        ("max", max, a, b),
        ("abs", abs, a),
        ("shl", lambda a, n: a << n, a, count),
        ("shr", lambda a, n: a >> n, a, count),
        ("bfe", extract, a, count, length),
    ]
    if kind in ("u32", "u64"):
        cases += [
            ("brev", lambda a: int(f"{a:0{bits}b}"[::-1], 2), a),
            ("popc", int.bit_count, a),
            ("clz", lambda a: bits - a.bit_length(), a),
            ("bfind", lambda a: (a.bit_length() - 1) % 2**32, a),
            (
                "bfi",
                lambda a, b, at, n: (b & ~field(at, n) | a << at & field(at, n)) & word,
                a,
                b,
                count,
                length,
            ),
        ]
    for name, oracle, *operands in cases:
        expected = wrapped(map(oracle, *(operand.tolist() for operand in operands)), dtype)
        assert_array_equal(apply(f"{name}.{kind}", dtype, *operands), expected, name)


@pytest.mark.parametrize(
    ("instructions", "expected"),
    [
        ("prmt.b32 %r0, 0x33221100, 0x77F65544, 0x1E74", 0x11FF7744),
        ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x1A", 0x1A),
        ("shf.l.wrap.b32 %r0, 0xAB000000, 0xCD, 40", 0xCDAB),
        ("shf.r.clamp.b32 %r0, 0xAB000000, 0xCD, 40", 0xCD),
        ("add.cc.u32 %r1, -1, 1; addc.cc.u32 %r1, -1, 0; addc.u32 %r0, 5, 0", 6),
        ("sub.cc.u32 %r1, 0, 1; subc.cc.u32 %r1, 0, 0; subc.u32 %r0, 5, 0", 4),
        ("mul.wide.s16 %r0, -300, 300", 2**32 - 90000),
        ("mov.u16 %h0, 0x180; cvt.s32.s8 %r0, %h0", 2**32 - 128),
        ("cvt.sat.u8.s32 %r0, 300", 255),
        ("cvt.rzi.s32.f32 %r0, 0f7F800000", 2**31 - 1),
        ("cvt.rni.u32.f32 %r0, 0fC0400000", 0),
        ("cvt.rzi.s32.f32 %r0, 0f7FC00000", 0),
        ("cvt.rni.s32.f64 %r0, 2.5", 2),
        ("cvt.rn.f16x2.f32 %r0, 1.0, -2.0", 0x3C00C000),
        ("cvt.rn.bf16x2.f32 %r0, 1.0, -2.0", 0x3F80C000),
        ("fma.rn.f16x2 %r0, 0x3C004000, 0x40004000, 0x3C003C00", 0x42004500),
        ("set.ltu.u32.f32 %r0, 0f7FC00000, 1.0", 2**32 - 1),
        ("set.lt.f32.s32 %r0, -1, 1", 0x3F800000),
        ("max.f32 %r0, 0f7FC00000, 1.0", 0x3F800000),
        ("max.NaN.f32 %r1, 1.0, 0f7FC00000; testp.notanumber.f32 %p0, %r1; selp.u32 %r0, 1, 0, %p0", 1),
        ("min.f32 %r0, 0f00000000, 0f80000000", 0x80000000),
        ("max.f32 %r0, 0f00000000, 0f80000000", 0),
        ("mul.ftz.f32 %r0, 0f80800000, 0.5", 0x80000000),
        ("add.sat.f32 %r0, 1.0, 0.5", 0x3F800000),
        ("sub.rm.f32 %r0, 1.0, 1.0", 0x80000000),
        # Rounded first to float64, this sum would land on a tie and then go down.
        ("fma.rn.f32 %r0, 0f3F800800, 0f3F800800, 0f00000001", 0x3F801001),
    ],
)
def test_corner_cases(instructions, expected):
    assert run(instructions + "; st.global.u32 [%y_i], %r0;", 1, 1)[0] == expected


FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": f32, "f64": f64}
ROUNDINGS = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def rounded(exact, kind, mode):
    info = ml_dtypes.finfo(FLOATS[kind])
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    ulp = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    result = ROUNDINGS[mode](exact / ulp) * ulp
    if abs(result) <= float(info.max):
        return float(result)
    stays_finite = mode in ("rz", "rm" if exact > 0 else "rp")
    return (float(info.max) if stays_finite else math.inf) * (1 if exact > 0 else -1)


def float_samples(kind, seed):
    """Half span the whole range. Half are near 1 with few bits, which makes ties and cancellation common."""
    rng, info = np.random.default_rng(seed), ml_dtypes.finfo(FLOATS[kind])
    wide = np.ldexp(rng.uniform(1, 1.9, 256), rng.integers(info.minexp - info.nmant, info.maxexp, 256))
    sparse = 1 + np.ldexp(1.0, -rng.integers(1, info.nmant + 1, (2, 256))).sum(0)
    return (np.append(wide, sparse) * rng.choice([-1, 1], 512)).astype(FLOATS[kind])


@pytest.mark.parametrize("mode", ROUNDINGS)
@pytest.mark.parametrize("kind", FLOATS)
def test_float_arithmetic_and_conversions_round_correctly(kind, mode):
    a, b, c = (float_samples(kind, seed) for seed in range(3))
    with np.errstate(all="ignore"):
        cancelling = np.where(np.isfinite(a * b), -(a * b), c)
    cases = [
        (f"add.{mode}.{kind}", lambda a, b: a + b, a, b),
        (f"mul.{mode}.{kind}", lambda a, b: a * b, a, b),
        (f"div.{mode}.{kind}", lambda a, b: a / b, a, b),
        (f"fma.{mode}.{kind}", lambda a, b, c: a * b + c, a, b, c),
        (f"fma.{mode}.{kind}", lambda a, b, c: a * b + c, a, b, cancelling),
        (f"fma.{mode}.{kind}", lambda a, b, c: a * b + c, a, b, c[::-1]),
        (f"cvt.{mode}.{kind}.f64", Fraction, float_samples("f64", 3)),
        (f"cvt.{mode}.{kind}.f32", Fraction, float_samples("f32", 3)),
        (f"cvt.{mode}.{kind}.s32", Fraction, integer_samples(np.int32, 3)),
        (f"cvt.{mode}.{kind}.s64", Fraction, integer_samples(np.int64, 3)),
        (f"cvt.{mode}.{kind}.u64", Fraction, integer_samples(np.uint64, 3)),
    ]
    for instruction, oracle, *operands in cases:
        exact = map(oracle, *(map(Fraction, operand.tolist()) for operand in operands))
        expected = [rounded(value, kind, mode) for value in exact]
        assert_array_equal(apply(instruction, FLOATS[kind], *operands).astype(f64), expected, instruction)


@pytest.mark.parametrize("kind", ["f32", "f64"])
def test_fma_keeps_zeros_infinities_and_nan(kind):
    special = np.array([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan], FLOATS[kind])
    a, b, c = (axis.ravel() for axis in np.meshgrid(special, special, special))
    with np.errstate(invalid="ignore"):
        expected = a * b + c  # These products are exact.

    result = apply(f"fma.rn.{kind}", FLOATS[kind], a, b, c)
    assert_array_equal(result, expected)
    assert_array_equal(np.signbit(result[expected == 0]), np.signbit(expected[expected == 0]))


# The rest runs what the real compiler makes.


@pytest.fixture(scope="module")
def compile_kernel():
    from fusejit.backends.cuda.numba_cuda import cuda, types

    def compile_kernel(source, dtype, cc):
        real = getattr(types, dtype.__name__)
        namespace = {"cuda": cuda, "libdevice": cuda.libdevice, "types": types, "real": real}
        exec(source, namespace)
        pointer = types.CPointer(real)
        return PtxProgram(cuda.compile_ptx(namespace["kernel"], (pointer, pointer, types.int64), cc=cc)[0])

    return compile_kernel


def with_mpmath(function):
    """SciPy's own float64 error is larger than libdevice's for these."""
    return np.vectorize(lambda x: float(function(x)), otypes=[f64])


def log_gamma(x):
    return mpmath.loggamma(x) if 0 < x < math.inf else math.lgamma(x or math.inf)


UNARY = "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh cbrt"


@pytest.mark.parametrize("cc", [(7, 5), (9, 0), (12, 0)], ids=str)
@pytest.mark.parametrize("dtype", [f32, f64])
def test_libdevice_is_as_accurate_as_on_a_gpu(compile_kernel, dtype, cc):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    scales = np.append(2.0 ** rng.integers(-4, 7, 302), 2.0 ** rng.integers(info.minexp, info.maxexp, 200))
    a = np.append(rng.uniform(-1, 1, 502) * scales, special).astype(dtype)
    b = rng.permutation(a)
    x, y = a.astype(f64), b.astype(f64)
    with np.errstate(all="ignore"):
        oracles = {(name, "a"): getattr(np, name)(x) for name in UNARY.split()}
        oracles |= {(name, "a, b"): getattr(np, name)(x, y) for name in ("pow", "atan2", "hypot", "fmod")}
        oracles["nextafter", "a, b"] = np.nextafter(a, b)
        oracles["ldexp", "a, types.int32(cuda.threadIdx.x - 64)"] = np.ldexp(x, np.arange(512) % 128 - 64)
        oracles["erf", "a"] = with_mpmath(mpmath.erf)(x.clip(-30, 30))
        oracles["erfc", "a"] = with_mpmath(mpmath.erfc)(x.clip(-30, 30))
        oracles["lgamma", "abs(a)"] = with_mpmath(log_gamma)(abs(x))
        expected = np.array(list(oracles.values())).astype(dtype)
    lines = ["def kernel(x, y, n):", "i = cuda.blockIdx.x * 128 + cuda.threadIdx.x", "a, b = x[i], x[n + i]"]
    for row, (name, arguments) in enumerate(oracles):
        lines.append(f"y[{row} * n + i] = libdevice.{name}{'f' * (dtype is f32)}({arguments})")
    machine = Machine()
    result = machine.empty(expected.shape, dtype)

    program = compile_kernel("\n    ".join(lines), dtype, cc)
    machine.launch(program, 4, 128, [np.stack([a, b]), result, np.int64(512)])
    for (name, _), got, want in zip(oracles, result, expected, strict=True):
        assert_array_equal(np.isnan(got), np.isnan(want), name)
        # Infinity counts as the float after the largest: libdevice's hypot(max, 1) is that one ulp off.
        ulps = assert_array_max_ulp(got[~np.isnan(got)], want[~np.isnan(want)], maxulp=math.inf).max()
        assert ulps <= (0 if name in ("fmod", "nextafter", "ldexp") else 4), name


SUM = """
def kernel(x, y, n):
    partial = cuda.shared.array(0, real)
    t = cuda.threadIdx.x
    total = real(0)
    for i in range(cuda.blockIdx.x * 256 + t, n, cuda.gridDim.x * 256):
        total += x[i]
    for distance in (16, 8, 4, 2, 1):
        total += cuda.shfl_xor_sync(0xFFFFFFFF, total, distance)
    if t % 32 == 0:
        partial[t // 32] = total
    cuda.syncthreads()
    if t == 0:
        for warp in range(1, len(partial)):
            total += partial[warp]
        y[cuda.blockIdx.x] = total
"""


@pytest.mark.parametrize("cc", [(7, 5), (9, 0), (12, 0)], ids=str)
def test_a_compiled_reduction_over_several_batches(compile_kernel, cc):
    machine, blocks = Machine(), 300
    x, y = np.random.default_rng(0).integers(0, 100, 200_003).astype(f64), machine.empty(blocks, f64)

    traffic = machine.launch(compile_kernel(SUM, f64, cc), blocks, 256, [x, y, np.int64(x.size)], 8 * 8)
    assert_array_equal(y, np.bincount(np.arange(x.size) // 256 % blocks, x))
    assert traffic.bytes_moved == traffic.distinct_bytes_moved == x.nbytes + y.nbytes
