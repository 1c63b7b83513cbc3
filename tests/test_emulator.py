"""The PTX interpreter's memory, launches and threads: each check catches a planted bug."""

import ctypes
import gc
import re
import weakref

import numpy as np
import pytest
from handwritten_ptx import kernel, run
from numpy.testing import assert_array_equal

from fusejit.backends.cuda.emulator import Fault, Machine, Traffic

u32, f32, f64 = np.uint32, np.float32, np.float64


IDS = np.arange(128)
COPY = "ld.global.u32 %r0, [%x_i]; st.global.u32 [%y_i], %r0;"
REVERSE = """
    .shared .align 4 .b8 tile[256];
    mad.lo.u32 %r1, %t, 4, tile; st.shared.u32 [%r1], %i;
    bar.sync 0;
    xor.b32 %r2, %t, 63; mad.lo.u32 %r2, %r2, 4, tile; ld.shared.u32 %r0, [%r2];
    barrier.sync 0;
    st.shared.u32 [%r1], 0; st.global.u32 [%y_i], %r0;"""
EXCHANGE = """
    st.global.u32 [%x_i], %t; bar.sync 0;
    xor.b32 %r1, %i, 32; mad.wide.u32 %d0, %r1, 4, %x; ld.global.u32 %r0, [%d0]; st.global.u32 [%y_i], %r0;"""
WARP_EXCHANGE = REVERSE.replace("63", "31").replace("bar.sync 0", "bar.warp.sync -1")
SPILL = """
    .local .align 4 .b8 depot[8];
    mov.u64 %d0, depot; cvta.local.u64 %d1, %d0; st.u32 [%d1+4], %i;
    ld.local.u32 %r0, [%d0+4]; st.global.u32 [%y_i], %r0;"""
VECTOR = """
    setp.ge.u32 %p0, %i, 32; @%p0 ret; mad.wide.u32 %d0, %i, 16, %x; mad.wide.u32 %d1, %i, 16, %y;
    ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%r0, %r1, %r2, %r3}, [%d0];
    st.global.cs.v4.u32 [%d1], {%r3, %r2, %r1, %r0};"""
EARLY_EXIT = "setp.ge.u32 %p0, %t, 32; @%p0 exit;"
BUTTERFLY = "shfl.sync.bfly.b32 %r0, %i, 16, 31, -1; st.global.u32 [%y_i], %r0;"
TWO_ARMS = f"setp.lt.u32 %p0, %t, 32; @%p0 bra JOIN; add.u32 %r1, %t, 1; JOIN: bar.sync 0; {COPY}"
COUNT = "red.global.add.u32 [%y], 1; add.u32 %r0, %r0, 1;"
BROADCAST = """
    mad.wide.u32 %d0, %ctaid.x, 4, %y; ld.global.u32 %r0, [%d0]; bar.sync 0;
    setp.eq.u32 %p0, %i, 127; @%p0 st.global.u32 [%d0], 7;"""
LAST_BLOCK = """
    setp.ne.u32 %p0, %t, 0; @%p0 ret;
    st.global.u32 [%x_i], 5; membar.gl; atom.global.inc.u32 %r0, [%y+4], 1;
    setp.ne.u32 %p0, %r0, 1; @%p0 ret;
    ld.global.u32 %r1, [%x]; ld.global.u32 %r2, [%x+256]; add.u32 %r1, %r1, %r2; st.global.u32 [%y], %r1;"""
BYTES = "st.global.u32 [%y_i], 0; st.global.u8 [%y_i+1], %t;"
FIRST_WARPS = IDS % 64 < 32

# A sound kernel, its result, an edit that plants a bug, and the fault.
PLANTED = {
    "load overrun": (COPY, IDS, "[%x_i]", "[%x_i+4]", "out-of-bounds load.*argument 0"),
    "store underrun": (COPY, IDS, "[%y_i]", "[%y_i+-4]", "out-of-bounds store.*offset -4 of argument 1"),
    "unset pointer": (COPY, IDS, "[%y_i]", "[%d4]", "out-of-bounds"),
    "wrong space": (COPY, IDS, "ld.global", "ld.shared", "a shared address points into argument 0"),
    "shared overrun": (REVERSE, IDS ^ 63, "tile[256]", "tile[252]", "out-of-bounds store.*tile"),
    "local overrun": (SPILL, IDS, "[%d0+4]", "[%d0+8]", "out-of-bounds load.*depot"),
    "misaligned": (VECTOR, IDS ^ 3, "%i, 16, %x", "%i, 8, %x", "misaligned 16-byte load"),
    "unset shared": (REVERSE, IDS ^ 63, "st.shared.u32 [%r1], %i;", "", "uninitialised read of tile"),
    "half-set shared": (REVERSE, IDS ^ 63, "u32 [%r1], %i", "u16 [%r1], %i", "uninitialised read of tile"),
    "unset local": (SPILL, IDS, "[%d0+4]", "[%d0]", "uninitialised read of depot"),
    "shared load after store": (REVERSE, IDS ^ 63, "bar.sync 0;", "", "race in shared.*load after the store"),
    "shared store after load": (
        REVERSE,
        IDS ^ 63,
        "barrier.sync 0;",
        "",
        "race in shared.*store after the load",
    ),
    "warp barrier across warps": (WARP_EXCHANGE, IDS ^ 31, "%t, 31", "%t, 63", "race in shared"),
    "global without barrier": (EXCHANGE, IDS % 64 ^ 32, "bar.sync 0;", "", "race in global"),
    "global across blocks": (EXCHANGE, IDS % 64 ^ 32, "%i, 32", "%i, 64", "race in global"),
    "stores to one word": (COPY, IDS, "[%y_i]", "[%y]", "race in global.*store after the store"),
    "byte of another's word": (BYTES, IDS % 64 << 8, "[%y_i+1]", "[%y+1]", "race in global"),
    "load beside atomics": (
        COUNT,
        (IDS == 0) * 128,
        "add.u32 %r0, %r0, 1",
        "ld.u32 %r0, [%y]",
        "race in global",
    ),
    "readers in two blocks": (BROADCAST, (IDS == 1) * 7, "%ctaid.x, 4", "1, 4", "race in global"),
    "no fence": (LAST_BLOCK, (IDS == 0) * 10, "membar.gl;", "", "race in global"),
    "store after .nc": (VECTOR, IDS ^ 3, "16, %y", "16, %x", "ld.global.nc"),
    ".nc after store": (EXCHANGE, IDS % 64 ^ 32, "ld.global", "ld.global.nc", "ld.global.nc"),
    "two barriers": (TWO_ARMS, IDS, "add.u32 %r1, %t, 1", "bar.sync 0", "divergent barrier"),
    "half a warp": (EARLY_EXIT + "bar.sync 0;" + COPY, IDS * FIRST_WARPS, "32;", "16;", "divergent barrier"),
    "exited lane": (EARLY_EXIT + BUTTERFLY, (IDS ^ 16) * FIRST_WARPS, "32;", "16;", "shuffle from an exited"),
    "member mask": (BUTTERFLY, IDS ^ 16, "-1", "0xFFFF", "member mask"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_bug_faults_and_the_sound_kernel_does_not(name):
    body, expected, sound, planted, message = PLANTED[name]
    assert body.count(sound) == 1

    assert_array_equal(run(body), expected)
    with pytest.raises(Fault, match=message):
        run(body.replace(sound, planted))


def test_a_fault_names_the_thread_and_the_instruction():
    with pytest.raises(
        Fault, match=re.escape("(63, 0, 0) of block (1, 0, 0), at `ld.global.u32 %r0, [%x_i+4]`")
    ):
        run(COPY.replace("[%x_i]", "[%x_i+4]"))


def test_an_overrun_faults_though_another_argument_lies_there():
    both = np.zeros(64, u32)
    with pytest.raises(Fault, match="out-of-bounds load"):
        Machine().launch(kernel(COPY.replace("[%x_i]", "[%x_i+4]")), 1, 32, [both[:32], both[32:]])


def test_overlapping_arguments_share_their_history():
    both, machine, copy = np.zeros(33, u32), Machine(), kernel(COPY)

    machine.launch(copy, 1, 32, [both[:32], both[:32]])
    with pytest.raises(Fault, match="race in global"):
        machine.launch(copy, 1, 32, [both[:32], both[1:]])


def test_races_are_found_between_batches_of_a_large_grid():
    body = "setp.eq.u32 %p0, %i, 0; setp.eq.or.u32 %p0, %i, LAST, %p0; @%p0 st.global.u32 [%y], 1;"

    assert run(body.replace("LAST", "0"), 1024, 128).sum() == 1
    with pytest.raises(Fault, match="race in global"):
        run(body.replace("LAST", "131071"), 1024, 128)


def test_a_store_to_a_read_only_array_faults():
    frozen, y = np.frombuffer(bytes(128), u32), np.ones(32, u32)

    Machine().launch(kernel(COPY), 1, 32, [frozen, y])
    assert not y.any()
    with pytest.raises(Fault, match="store to read-only argument 1"):
        Machine().launch(kernel(COPY), 1, 32, [y, frozen])


def test_pointers_have_the_alignment_of_the_host_address():
    machine = Machine()
    x = machine.empty(132, u32)
    machine.mark_initialised(x)

    machine.launch(kernel(VECTOR), 1, 32, [x[4:], machine.empty(128, u32)])
    with pytest.raises(Fault, match="misaligned"):
        machine.launch(kernel(VECTOR), 1, 32, [x[1:], machine.empty(128, u32)])


@pytest.mark.parametrize(
    "x",
    [np.arange(99, dtype=u32)[::-3], np.broadcast_to(u32(7), 40), np.array(5, u32), np.zeros((0, 3), u32)],
)
def test_any_view_can_be_an_argument(x):
    body = """
        ld.param.v2.s32 {%r1, %r2}, [shape]; setp.ge.u32 %p0, %i, %r1; @%p0 ret;
        mad.wide.s32 %x_i, %i, %r2, %x;"""
    program = kernel(body + COPY, scalars=".param .align 8 .b8 shape[8]")
    shape = np.array([x.size, (*x.strides, 0)[0]], np.int32).view(np.int64)[0]
    y = np.zeros(x.size, u32)

    Machine().launch(program, 1, 50, [x, y, shape])
    assert_array_equal(y, x.ravel())


def test_fresh_memory_must_be_written_before_it_is_read():
    machine, copy = Machine(), kernel(COPY)
    x, y = machine.empty((2, 32), u32), machine.empty((2, 32), u32)
    assert x.ctypes.data % 256 == 0
    x[1] = 3
    machine.mark_initialised(x[1, ::-1])

    machine.launch(copy, 1, 32, [x[1], y[0]])
    machine.require_initialised(y[0])
    with pytest.raises(Fault, match=r"32 of 64 elements, the first at \(0, 1\)"):
        machine.require_initialised(y.T)
    with pytest.raises(Fault, match="uninitialised read of argument 0"):
        machine.launch(copy, 1, 32, [x[0], y[1]])


def test_an_allocation_lasts_as_long_as_its_views_and_is_then_forgotten():
    machine = Machine()
    view = machine.empty(64, u32)[3:]
    address, owner = view.ctypes.data, weakref.ref(view.base)
    # Stands for an unrelated array that the allocator puts in the same place. It is never read.
    successor = np.frombuffer((ctypes.c_uint32 * 8).from_address(address), u32)
    gc.collect()
    with pytest.raises(Fault, match="uninitialised"):
        machine.require_initialised(successor)

    del view
    gc.collect()
    assert owner() is None
    machine.require_initialised(successor)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": []}, "wrong argument count"),
        ({"extra": [np.int64(1)]}, "wrong argument width"),
        ({"extra": [np.zeros(1)]}, "wrong argument width"),
        ({"extra": [1]}, "pass a NumPy scalar"),
        ({"block": 65}, "maxntid"),
        ({"block": (32, 33)}, "1056 threads exceeds the limit"),
        ({"grid": 0}, "empty grid"),
        ({"grid": (1, 65536)}, "exceeds the limit"),
        ({"grid": 2**31}, "exceeds the limit"),
        ({"shared_bytes": 228 * 1024}, "dynamic shared memory"),
    ],
)
def test_a_bad_launch_is_refused(change, message):
    program = kernel(COPY, scalars=".param .u32 n", directives=".maxntid 64, 1, 1")

    n = u32(1)

    def launch(grid=1, block=64, extra=(n,), shared_bytes=227 * 1024):
        Machine().launch(program, grid, block, [np.zeros(64, u32), np.zeros(64, u32), *extra], shared_bytes)

    launch()
    with pytest.raises(Fault, match=message):
        launch(**change)


def test_parameters_are_limited_to_4096_bytes():
    def launch(count):
        program = kernel("", pointers="", scalars=", ".join(f".param .u64 p{k}" for k in range(count)))
        Machine().launch(program, 1, 32, [np.int64(0)] * count)

    launch(512)
    with pytest.raises(Fault, match="4104 bytes of parameters"):
        launch(513)


def test_shared_memory_is_limited_to_what_was_declared_or_asked_for():
    dynamic = REVERSE.replace(".shared .align 4 .b8 tile[256];", "")
    declarations = ".extern .shared .align 16 .b8 tile[];"

    assert_array_equal(run(dynamic, shared_bytes=256, declarations=declarations), IDS ^ 63)
    with pytest.raises(Fault, match="out-of-bounds"):
        run(dynamic, shared_bytes=252, declarations=declarations)
    with pytest.raises(Fault, match="static shared memory"):
        run(REVERSE.replace("[256]", "[49156]"))


@pytest.mark.parametrize(
    ("body", "name"),
    [("wgmma.fence;", "wgmma"), ("add.odd.u32 %r0, 1, 2;", r"\.odd"), ("mov.u32 %r0, %clock;", "clock")],
)
def test_unknown_ptx_is_refused_by_name(body, name):
    with pytest.raises(NotImplementedError, match=name):
        kernel(body)


def test_traffic_tells_coalesced_strided_and_repeated_loads_apart():
    machine = Machine()
    x, y = machine.empty(1024, u32), machine.empty(64, u32)
    machine.mark_initialised(x)

    def traffic(stride):
        return machine.launch(kernel(f"mad.wide.u32 %x_i, %i, {stride}, %x;" + COPY), 1, 64, [x, y])

    assert traffic(4) == Traffic(256, 256, 8, 8, 256, 256, 8, 8)
    assert traffic(64) == Traffic(256, 256, 64, 8, 256, 256, 64, 8)
    assert traffic(0) == Traffic(8, 256, 2, 8, 4, 256, 1, 8)
    assert machine.traffic.bytes_moved == 520 + 768
    machine.reset_traffic()
    assert (traffic(4).sector_use, machine.traffic.distinct_bytes_moved) == (1, 512)


LANE = IDS % 32


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("shfl.sync.down.b32 %r0, %i, 3, 31, -1", np.where(LANE < 29, IDS + 3, IDS)),
        ("shfl.sync.up.b32 %r0, %i, 3, 0, -1", np.where(LANE >= 3, IDS - 3, IDS)),
        ("shfl.sync.idx.b32 %r0, %i, 5, 31, -1", IDS - LANE + 5),
        ("shfl.sync.idx.b32 %r0, %i, 2, 0x181F, -1", IDS - IDS % 8 + 2),
        (
            "shfl.sync.down.b32 %r1|%p1, %i, 1, 0x181F, -1; selp.u32 %r0, %r1, 0, %p1",
            (IDS + 1) * (IDS % 8 < 7),
        ),
        ("vote.sync.ballot.b32 %r0, %p0, -1", np.select([IDS < 32, IDS < 64], [2**32 - 1, 255])),
        ("vote.sync.any.pred %p1, %p0, -1; selp.u32 %r0, 1, 0, %p1", IDS < 64),
        ("vote.sync.all.pred %p1, !%p0, -1; selp.u32 %r0, 1, 0, %p1", IDS >= 64),
        ("redux.sync.add.u32 %r0, %i, -1", IDS.reshape(4, 32).sum(1).repeat(32)),
        ("bar.red.popc.u32 %r0, 0, %p0", (IDS < 64) * 40),
        ("setp.lt.and.u32 %p1|%p2, %i, 9, %p0; selp.u32 %r0, 1, 0, %p2", (IDS >= 9) & (IDS < 40)),
        (
            "mov.u32 %r0, 9; { .reg .pred p; not.pred p, %p0; @p ld.global.u32 %r0, [%x_i]; }",
            np.where(IDS < 40, 9, IDS),
        ),
        ("selp.b64 %d0, %x_i, %y_i, %p0; ld.u32 %r0, [%d0]", IDS * (IDS < 40)),
        (
            "mov.u32 %r0, 0; L: add.u32 %r0, %r0, 3; setp.lt.u32 %p1, %r0, %i; @%p1 bra L",
            np.maximum(3, IDS + -IDS % 3),
        ),
        (
            "and.b32 %r0, %i, 1; T: .branchtargets A, B; brx.idx %r0, T; A: mov.u32 %r0, 3; B:",
            3 - IDS % 2 * 2,
        ),
    ],
)
def test_threads_cooperate_and_diverge(instruction, expected):
    assert_array_equal(run(f"setp.lt.u32 %p0, %i, 40; {instruction}; st.global.u32 [%y_i], %r0;"), expected)


def test_threads_know_their_place_in_three_dimensions():
    body = "mov.u32 %r0, 0;" + "".join(
        f"mad.lo.u32 %r0, %r0, %n{level}.{axis}, %{level}.{axis};"
        for level in ("ctaid", "tid")
        for axis in "zyx"
    )
    y = np.zeros(24 * 30, u32)

    program = kernel(body + "mad.wide.u32 %d0, %r0, 4, %y; st.global.u32 [%d0], %r0;", pointers="y")
    Machine().launch(program, (2, 3, 4), (5, 3, 2), [y])
    assert_array_equal(y, np.arange(y.size))


@pytest.mark.parametrize("bins", [1, 3, 40])
@pytest.mark.parametrize(
    ("name", "dtype", "update"),
    [
        ("add.f32", f32, np.add),
        ("add.f64", f64, np.add),
        ("add.u64", np.uint64, np.add),
        ("max.s32", np.int32, max),
        ("min.u32", u32, min),
        ("exch.b32", u32, lambda old, new: new),
    ],
)
def test_atomics_act_one_after_another(name, dtype, update, bins):
    values = np.random.default_rng(0).uniform(0, 99, 128).astype(dtype)
    bits, size = 8 * values.itemsize, values.itemsize
    body = f"""
        .reg .b{bits} %v; mad.wide.u32 %d0, %i, {size}, %x; ld.global.b{bits} %v, [%d0];
        rem.u32 %r0, %i, {bins}; mad.wide.u32 %d1, %r0, {size}, %y;
        atom.global.{name} %v, [%d1], %v; st.global.b{bits} [%d0], %v;"""
    found, totals = values.copy(), np.full(bins, 50, dtype)
    expected = totals.copy()

    Machine().launch(kernel(body), 2, 64, [found, totals])
    for thread, value in enumerate(values):
        assert found[thread] == expected[thread % bins]
        expected[thread % bins] = update(expected[thread % bins], value)
    assert_array_equal(totals, expected)


def test_a_compare_and_swap_loop_loses_no_update():
    body = """
        ld.volatile.global.u32 %r0, [%y];
        AGAIN: add.u32 %r1, %r0, %i; atom.global.cas.b32 %r2, [%y], %r0, %r1;
        setp.ne.u32 %p0, %r2, %r0; mov.u32 %r0, %r2; @%p0 bra AGAIN;"""
    assert run(body)[0] == IDS.sum()
