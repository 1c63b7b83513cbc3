"""Threads, buffers and processors."""

import functools
import os
import re
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from agreement import assert_same
from child_process import run_script
from like_python import loops_in
from schedule_cases import CASES, arguments, expected, softmax

import fusejit
from fusejit import config
from fusejit.backends.cpu import device, native
from fusejit.backends.cpu.device import generate
from fusejit.backends.cpu.loop_text import NestText
from fusejit.backends.cpu.target import AVX2, NAMED_TARGETS, CpuTarget, compile_object, load_object
from fusejit.cgroups import cpu_quota
from fusejit.lru import RecentlyUsed
from fusejit.transforms.inspection import inspect_call


def test_results_do_not_depend_on_the_thread_count(tmp_path):
    script = """
        import ctypes, hashlib
        x = np.random.default_rng(0).standard_normal((900, 1001)).astype(np.float32)
        from fusejit.backends.cpu import native
        sums = fusejit.jit(lambda x: [np.exp(x).sum(axis) for axis in (None, 0, 1)], strict=True)(x)
        print(hashlib.sha256(b"".join(s.tobytes() for s in sums)).hexdigest())
        print(ctypes.c_int64.from_address(native.runtime().code.address("pool") + 8).value)  # its workers
    """

    digests, started = zip(*[run_script(script, tmp_path, FUSEJIT_NUM_THREADS=n) for n in "125"], strict=True)

    assert len(set(digests)) == 1
    assert started == ("0", "1", "4")


def test_the_thread_count_follows_the_affinity_and_rejects_nonsense(monkeypatch):
    monkeypatch.delenv("FUSEJIT_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 3, 9}, raising=False)
    for quota, threads in ((None, 3), (2, 2), (8, 3)):
        monkeypatch.setattr(config, "cpu_quota", lambda quota=quota: quota)
        assert config.thread_count() == threads

    monkeypatch.setenv("FUSEJIT_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="FUSEJIT_NUM_THREADS"):
        config.thread_count()


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        ("0::/pod/app", {"other/cpu.max": "100000 100000"}, None),
        ("2:cpu,cpuacct:/docker/1f", {"cpu/cpu.cfs_quota_us": "5000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("", {}, None),
    ],
)
def test_a_containers_cpu_quota_is_read_from_its_control_groups(groups, files, cores, tmp_path):
    for name, text in (
        {f"sys/fs/cgroup/{n}": t for n, t in files.items()} | {"proc/self/cgroup": groups}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text and text + "\n")

    assert cpu_quota(tmp_path) == cores


@pytest.mark.posix
def test_workers_stop_for_a_fork_and_start_again(tmp_path):
    script = """
        import os, time
        total, x = fusejit.jit(lambda x: np.sqrt(x * x).sum(), strict=True), np.ones(2**20)
        others = len(os.listdir("/proc/self/task"))  # an emulator has threads of its own
        for pause in (0, 0.01) * 10:  # so that they are caught awake, and asleep
            assert total(x) == 2**20
            workers = len(os.listdir("/proc/self/task")) - others
            time.sleep(pause)
            if not os.fork():
                os._exit(int(total(x) != 2**20))
            print((os.wait()[1], workers, len(os.listdir("/proc/self/task"))) == (0, 3, others))
    """

    assert run_script(script, tmp_path, FUSEJIT_NUM_THREADS="4", OPENBLAS_NUM_THREADS="1") == ["True"] * 20


def test_eight_threads_share_the_pool_from_the_first_call_on(rng):
    compiled = fusejit.jit(lambda x: softmax(x * 1.0625), strict=True)
    inputs = [rng.standard_normal((200, 500)) for _ in range(8)]

    def worst_error(x):
        want = softmax(x * 1.0625)
        return max(np.abs(compiled(x) / want - 1).max() for _ in range(100))

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(worst_error, inputs)) < 1e-13


@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.posix), "spawn"])
def test_a_child_process_runs_threaded_kernels_after_its_parent_has(method, tmp_path):
    script = f"""
        import multiprocessing

        @fusejit.jit(strict=True)
        def total(x):
            return np.sqrt(x * x).sum()

        if __name__ == "__main__":
            total(np.ones(2**20))
            with multiprocessing.get_context({method!r}).Pool(2) as pool:
                print(*pool.map(total, [np.full(2**20, -k, float) for k in (1, 2, 3)]), total(np.ones(2**20)))
    """

    printed = run_script(script, tmp_path, FUSEJIT_NUM_THREADS="3")

    assert [float(total) / 2**20 for total in printed] == [1, 2, 3, 1]


def test_ctrl_c_while_compiling_leaves_the_function_usable(monkeypatch, tmp_path):
    def interrupted(text, target):
        raise KeyboardInterrupt

    monkeypatch.setenv("FUSEJIT_CACHE_DIR", str(tmp_path))
    compiled, x = fusejit.jit(lambda x: np.cbrt(x) - np.trunc(x) * x), np.arange(9.0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native, "compile_object", interrupted)
        compiled(x)

    np.testing.assert_allclose(compiled(x), np.cbrt(x) - x * x)


def test_memory_is_reused_only_once_no_view_of_it_is_left():
    double, x = fusejit.jit(lambda x: x * 2, strict=True), np.ones(50_001)
    result = double(x)
    address, view = result.ctypes.data, result[10:20]
    assert (result.flags.owndata, result.base, address % 64) == (True, None, 0)

    del result
    others = [double(x * k) for k in range(3)]
    assert address not in [other.ctypes.data for other in others]
    assert (view == 2).all()

    del view
    assert double(x).ctypes.data == address


def test_a_pooled_result_can_be_resized():
    result = fusejit.jit(lambda x: x + 1, strict=True)(np.ones(50_000))

    result.resize(80_000, refcheck=False)

    np.testing.assert_array_equal(result, np.repeat([2, 0], [50_000, 30_000]))


def test_the_buffer_pool_is_bounded():
    runtime = native.runtime()

    for k in range(40):
        runtime.allocate((native.SPARE_BYTES // 7 + k,), np.dtype(np.uint8))

    assert native.SPARE_BYTES // 2 < runtime.variable("spare_bytes").value <= native.SPARE_BYTES
    assert np._core.multiarray.get_handler_name() == "default_allocator"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_huge_result_is_reused_and_the_system_may_take_it_meanwhile(tmp_path):
    script = """
        def lent_megabytes():
            return int(open("/proc/self/smaps_rollup").read().split("LazyFree:")[1].split()[0]) >> 10

        import mmap
        with mmap.mmap(-1, 8 << 20, mmap.MAP_PRIVATE) as probe:
            probe.write(bytes(8 << 20))
            probe.madvise(8)  # MADV_FREE, which not every build of Python names
            print(lent_megabytes())

        scaled, x = fusejit.jit(lambda x, k: x * k, strict=True), np.broadcast_to(1.0, 20 << 20)
        for k in (1.0, 2.0, 3.0):
            address = scaled(x, k).ctypes.data
        print(lent_megabytes())
        result = scaled(x, 4.0)
        print(lent_megabytes(), int(result.ctypes.data == address), int((result == 4).all()))
    """

    probed, while_free, while_held, is_reused, is_right = map(int, run_script(script, tmp_path))

    assert is_reused and is_right
    if not probed:
        pytest.skip("this system ignores MADV_FREE, as QEMU does")
    assert while_free - while_held > 140


@pytest.mark.slow
def test_a_sum_over_a_huge_broadcast_needs_little_memory(tmp_path):
    script = """
        a = np.arange(70_000.0)
        print(fusejit.jit(lambda a, b: (a + b).sum(), strict=True)(a[:, None], a[None, :]))
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """

    total, peak_kilobytes = map(float, run_script(script, tmp_path))

    assert total == 70_000**2 * 69_999
    assert peak_kilobytes < 300_000


def test_an_output_too_large_to_allocate_is_a_memory_error():
    outer = fusejit.jit(lambda x: x[:, None] + x)

    with pytest.raises(MemoryError):
        outer(np.broadcast_to(1.0, 2**25))
    assert outer(np.ones(2)).sum() == 8


@pytest.mark.slow
def test_many_calls_and_many_shapes_leave_memory_flat(tmp_path):
    script = """
        f = fusejit.jit(lambda x, k: np.exp(x * k).sum(), strict=True)

        def kilobytes_after(lengths):
            for n in lengths:
                f(np.ones(n), 0.5)
            return open("/proc/self/status").read().split("VmRSS:")[1].split()[0]

        print(*map(kilobytes_after, [range(1, 1000), range(1000, 6000), [9] * 100_000]))
    """

    settled, after_shapes, after_calls = map(int, run_script(script, tmp_path))

    assert after_shapes - settled < 4000
    assert after_calls - after_shapes < 1000


def launches_of(name):
    segments = inspect_call(CASES[name][0], tuple(arguments(name)), {}, "cpu").segments
    return [kernel.source.__self__ for segment in segments for kernel in segment.program.kernels]


SAMPLE = ["map_half", "stencil", "channels", "transposed", "rows_columns_and_total", "reductions_of_columns"]
EVERY_CASE = [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.slow) for name in CASES]


@pytest.mark.parametrize("processor", NAMED_TARGETS)
@pytest.mark.parametrize("name", EVERY_CASE)
def test_kernels_compile_for_other_processors_and_agree_where_they_can_run(name, processor, monkeypatch):
    target = NAMED_TARGETS[processor]
    built = functools.cache(lambda kernel, variant: compile_object(generate(kernel, variant, target), target))
    assert all(
        built(each.launch.kernel, each.schedule.variant).startswith(b"\x7fELF") for each in launches_of(name)
    )
    if target.runs_here:
        monkeypatch.setattr(
            device, "compiled", lambda kernel, variant, cause: load_object(built(kernel, variant))
        )
        monkeypatch.setattr("fusejit.plans.steps._programs", RecentlyUsed(8))
        args = arguments(name)

        assert_same((fusejit.jit(CASES[name][0], strict=True)(*args), args), expected(name))
        assert built.cache_info().hits


# All of them are in the C library or in Python, and none needs a linker's help.
MAC_IMPORTS = re.compile(
    r"_(Py\w+|pthread_(create|join)|clock_gettime|sched_yield|madvise|malloc|realloc|free"
    r"|mem(cpy|move|set|set_pattern16)|(__)?bzero)"
)


def imported_symbols(code):
    """Those that a 64-bit Mach-O object leaves undefined."""
    at = 32
    while (command := struct.unpack_from("<6I", code, at))[0] != 2:  # LC_SYMTAB
        at += command[1]
    symbols = [struct.unpack_from("<IB", code, command[2] + 16 * k) for k in range(command[3])]
    return {code[command[4] + name :].partition(b"\0")[0].decode() for name, kind in symbols if kind == 1}


@pytest.mark.parametrize(
    "target",
    [CpuTarget("arm64-apple-darwin23", "apple-m1", ""), replace(AVX2, triple="x86_64-apple-darwin23")],
    ids=["arm64", "x86_64"],
)
def test_objects_for_macos_import_only_what_it_has(target):
    def decayed(x):
        level = 0.0
        for each in x:
            level = np.tanh(level + each)
        return level

    (loop,) = loops_in(fusejit.grad(decayed), np.ones(500))
    texts = [
        generate(x.launch.kernel, x.schedule.variant, target) for name in SAMPLE for x in launches_of(name)
    ]
    texts += [
        native.runtime_text(target),
        NestText(loop._info.source.__self__.routine, target, False, []).text,
    ]
    objects = [compile_object(text, target) for text in texts]

    names = set().union(*map(imported_symbols, objects))
    assert all(code.startswith(b"\xcf\xfa\xed\xfe") for code in objects)
    assert {"_pthread_create", "_realloc"} <= names
    assert [name for name in names if not MAC_IMPORTS.fullmatch(name)] == []
