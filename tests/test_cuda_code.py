"""What can be known about the CUDA kernels without a GPU: they link, do not spill, and waste no traffic."""

import functools
import random
import re
import warnings

import gallery
import ml_dtypes
import numpy as np
import pytest
import scipy.special
from random_programs import random_program
from schedule_cases import CASES, arguments, softmax

import fusejit
from fusejit.backends.cuda import availability, compiler, staging
from fusejit.backends.cuda.launches import magic
from fusejit.compiler.program import choose_device
from fusejit.transforms.inspection import inspect_call

CAPABILITIES = [(9, 0), *[pytest.param(cc, marks=pytest.mark.slow) for cc in ((7, 5), (8, 0), (12, 0))]]


class Untouched:
    """Arguments that only lend their shapes: their pages are never used."""

    def normal(self, shape, dtype):
        return np.empty(shape, dtype)

    def between(self, low, high, shape, dtype):
        return np.empty(shape, dtype)


def gallery_rows(draws=None):
    rows = {}
    for name, (function, make, argnums) in gallery.workloads(np, scipy.special.erf, draws).items():
        rows[name] = function, make
        if argnums:
            gradient = fusejit.grad(gallery.weighted_sum(np, function), argnums, backend="cuda-emulator")
            rows[f"{name}_grad"] = gradient, functools.partial(with_weight, name, make)
    return rows


def with_weight(name, make, n):
    args = make(n)
    is_loss = name in ("logistic_nll", "pair_energy", "total_variation")
    return [*args, np.ones(() if is_loss else args[name == "lstm_cell"].shape, args[0].dtype)]


def sources(function, args, capability):
    segments = inspect_call(function, tuple(args), {}, "cuda").segments
    launches = [kernel.source.__self__ for segment in segments for kernel in segment.program.kernels]
    assert launches
    return [launch.source_for(launch.plan, capability) for launch in launches]


def assert_links_without_spills(source, capability):
    ptx = compiler.ptx(source, capability)
    cubin, report = compiler.assemble(ptx, capability)
    assert cubin.startswith(b"\x7fELF")
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
    return ptx


@pytest.mark.parametrize("capability", CAPABILITIES, ids=str)
@pytest.mark.parametrize("row", gallery_rows())
def test_gallery_kernels_link_without_spills_or_stray_doubles(row, capability):
    function, make = gallery_rows(Untouched())[row]
    args = make(2**26)

    for source in sources(function, args, capability):
        ptx = assert_links_without_spills(source, capability)
        assert (".f64" in ptx) == (args[0].dtype == np.float64)


@pytest.mark.parametrize("capability", CAPABILITIES, ids=str)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats_link(dtype, capability):
    for source in sources(softmax, [np.empty((4096, 1024), dtype)], capability):
        assert ".v4.b32" in assert_links_without_spills(source, capability)


def test_a_full_block_that_must_spill_still_fits_the_register_file():
    def f(x):
        powers = [x**k for k in range(1, 9)]
        return sum(each / each.sum(axis=1, keepdims=True) for each in powers)

    (source,) = sources(f, [np.empty((256, 32_768), np.float32)], (9, 0))
    _, report = compiler.assemble(compiler.ptx(source, (9, 0)), (9, 0))

    assert source.threads == 1024 and re.search(r"[1-9]\d* bytes spill", report)
    assert int(re.search(r"(\d+) registers", report)[1]) <= 64


def test_a_row_of_32768_floats_stays_in_registers():
    x = np.empty((256, 32_768), np.float32)

    (source,) = sources(softmax, [x], (9, 0))

    assert assert_links_without_spills(source, (9, 0)).count("ld.global") == 8


def test_the_users_arithmetic_cannot_be_contracted_or_flushed():
    def f(a, b, c):
        return a * b + c - a * c

    args = [np.empty(1000, np.float32)] * 3
    (strict,) = fusejit.explain(f, *map(np.copy, args), backend="cuda").kernels
    (fast,) = fusejit.explain(fusejit.jit(f, fastmath=True), *map(np.copy, args), backend="cuda").kernels

    operations = set(re.findall(r"\b(?:add|sub|mul|fma)\.\S*f32", strict.assembly))
    assert operations == {f"{name}.rn.f32" for name in ("add", "sub", "mul")}
    assert "fma.rn.f32" in fast.assembly


def on_device(machine, array):
    """Aligned as a GPU's allocations are. Where NumPy's start within a sector is a matter of chance."""
    placed = machine.empty(array.shape, array.dtype)
    placed[...] = array
    machine.mark_initialised(placed)
    return placed


def traffic_of(function, args):
    compiled = (
        function
        if hasattr(function, "backend")
        else fusejit.jit(function, backend="cuda-emulator", strict=True)
    )
    machine = choose_device("cuda-emulator", 0).machine
    machine.reset_traffic()
    results = compiled(*[on_device(machine, array) for array in args])
    return machine.traffic, results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("row", [row for row in gallery_rows() if not row.startswith(("pair", "total"))])
@pytest.mark.slow
def test_elementwise_and_row_kernels_move_no_needless_bytes(row):
    function, make = gallery_rows()[row]
    args = make(2**18)
    if row == "layernorm_grad":
        # Below 16,384 rows it spends traffic on extra partial sums, to keep more of the GPU busy.
        args = [np.resize(x, (16_384, 128)[-x.ndim :]) for x in args]

    traffic, results = traffic_of(function, args)

    least = sum(np.asarray(array).nbytes for array in (*args, *results))
    assert traffic.distinct_bytes_moved <= 1.05 * least
    assert traffic.sector_use >= 0.9
    # Counting every request, only a layer norm reads more: each row asks the cache for the weights.
    weights = sum(args[0].nbytes for array in args if array.ndim == 1 and row.startswith("layernorm"))
    assert traffic.bytes_moved <= 1.05 * least + weights


# For each element: PTX instructions and bytes of sectors asked for. And a thread's registers, at full size.
BUDGETS = {
    "pair_energy": (45, 25, 56),
    "pair_energy_grad": (135, 25, 96),
    "total_variation": (43, 12, 32),
    "total_variation_grad": (153, 80, 48),
    "softmax_grad": (68, 8.1, 72),
    "layernorm_grad": (82, 20.1, 120),
    "black_scholes_grad": (420, 32.1, 72),
}


def test_beside_column_sums_each_row_but_a_blocks_first_is_prefetched():
    function, make = gallery_rows()["layernorm_grad"]
    x, w, b, weight = (np.resize(each, (2000, 1024)[-each.ndim :]) for each in make(2**10))

    traffic, _ = traffic_of(function, [x, w, b, weight])

    assert 32 * traffic.sectors_prefetched == x[512:].nbytes + weight[512:].nbytes


def test_a_stencil_loads_each_element_of_a_column_once():
    def box(u):
        return sum(u[i : i + 510, j : j + 510] for i in range(3) for j in range(3))

    traffic, (total,) = traffic_of(box, [np.ones((512, 512), np.float32)])

    # Four rows of results take six of each of three columns, where one row at a time would take twelve.
    assert (total == 9).all() and 32 * traffic.sectors_loaded < 0.65 * 9 * total.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("row", BUDGETS)
def test_the_dearest_rows_stay_within_their_counts(row):
    (function, make), (_, make_large) = gallery_rows()[row], gallery_rows(Untouched())[row]

    traffic, _ = traffic_of(function, make(2**18))
    reports = [
        compiler.assemble(compiler.ptx(x, (9, 0)), (9, 0))[1]
        for x in sources(function, make_large(2**26), (9, 0))
    ]

    registers = max(int(re.search(r"(\d+) registers", report)[1]) for report in reports)
    counts = traffic.instructions / 2**18, 32 * traffic.sectors_loaded / 2**18, registers
    assert all(budget / 2 < count <= budget for count, budget in zip(counts, BUDGETS[row], strict=True)), (
        counts
    )


def test_a_transposed_operand_is_read_in_whole_sectors():
    traffic, _ = traffic_of(lambda a, b: a + b.T, [np.ones((256, 256), np.float32) for _ in "ab"])

    assert traffic.sector_use >= 0.9


def test_a_misaligned_view_gets_a_scalar_kernel_of_its_own():
    f = fusejit.jit(lambda x: x * np.float32(1.25) - x, backend="cuda-emulator", strict=True)
    x = arguments("map")[0]
    f(x[4:])

    np.testing.assert_array_equal(f(x[1:-3]), x[1:-3] * 1.25 - x[1:-3])


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 1000, 1023, 65_537, 2**30 - 1])
def test_division_by_multiplying_is_exact(divisor, rng):
    x = np.concatenate([rng.integers(2**31, size=1000), [0, divisor - 1, divisor, 2**31 - 1]]).astype(object)
    multiplier, shift = magic(divisor)

    assert multiplier < 2**32
    assert list((x + (x * multiplier >> 32)) >> shift) == list(x // divisor)


def test_indices_are_64_bit_only_where_32_bits_would_not_do():
    def f(x):
        return x[:, None] * x

    small, large = (sources(f, [np.empty(n, np.float32)], (9, 0))[0] for n in (2**12, 2**16))

    assert "i64(" not in small.text
    assert "i64(" in large.text
    assert_links_without_spills(large, (9, 0))


@pytest.mark.parametrize("name", ["stencil", "softmax_of_long_rows", "rows_columns_and_total", "transposed"])
@pytest.mark.slow
def test_64_bit_indices_give_the_same_results(name, monkeypatch):
    function, args = CASES[name][0], arguments(name)
    want = fusejit.jit(function, backend="cuda-emulator", strict=True)(*args)
    monkeypatch.setattr("fusejit.backends.cuda.geometry.NARROW_REACH", 1)

    # With one more result the program is not the one that is cached.
    got, _ = fusejit.jit(lambda x: (function(x), x[0, 0]), backend="cuda-emulator", strict=True)(*args)

    np.testing.assert_equal(got, want)


def test_cuda_without_a_gpu_warns_once_and_runs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(availability, "problem", lambda: "there is no GPU here.")
    monkeypatch.setattr(staging, "gpu_is_usable", functools.cache(staging.gpu_is_usable.__wrapped__))
    x = np.arange(5.0)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [
            fusejit.jit(f, backend="cuda", strict=True)(x) for f in (lambda x: x * 1.125, lambda x: x - 1.125)
        ]

    np.testing.assert_array_equal(results, [x * 1.125, x - 1.125])
    assert [(w.category, "there is no GPU here" in str(w.message)) for w in caught] == [
        (fusejit.FallbackWarning, True)
    ]


def many_column_sums(x):
    return [(x * k).sum(0) for k in range(2, 15)]


def widened_column_sums(x):
    return sum((x > k).sum(0) for k in range(3)) > 5


@pytest.mark.parametrize(
    ("function", "dtype"), [(many_column_sums, np.float32), (widened_column_sums, np.int8)]
)
def test_many_column_sums_fit_in_shared_memory(function, dtype):
    for source in sources(function, [np.empty((256, 1 << 18), dtype)], (9, 0)):
        assert compiler.assemble(compiler.ptx(source, (9, 0)), (9, 0))[0].startswith(b"\x7fELF")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_random_programs_assemble_at_large_sizes(seed):
    function, make_args, _ = random_program(random.Random(seed), large=True, most_steps=16, limit=1 << 23)

    def with_sums(*args):
        return [(y, np.sum(y)) for y in function(*args)]

    for source in sources(with_sums, make_args(), (9, 0)):
        assert compiler.assemble(compiler.ptx(source, (9, 0)), (9, 0))[0].startswith(b"\x7fELF")


def test_column_sums_are_right_when_fewer_warps_share_a_column(rng):
    x = rng.integers(0, 9, (24, 32768)).astype(np.float32)

    sums = fusejit.jit(many_column_sums, strict=True, backend="cuda-emulator")(x)

    np.testing.assert_array_equal(sums, many_column_sums(x))


def test_a_missing_assembler_is_named_with_the_remedy(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *args, **options: None)

    with pytest.raises(RuntimeError, match=r"ptxas, is not installed.*cuda13 extra"):
        compiler.assemble("", (9, 0))


def test_a_failure_to_link_says_why():
    ptx = ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry kernel() { nonsense; }"

    with pytest.raises(Exception, match="nonsense"):
        compiler.assemble(ptx, (9, 0))
