"""Wraps a few lines of PTX into a kernel, for the tests of the emulator."""

import numpy as np

from fusejit.backends.cuda.emulator import Machine, PtxProgram


def kernel(body, pointers="x y", scalars="", declarations="", directives=""):
    """Wrap PTX. `%t` is the thread, `%i` its index in the grid, and `%x_i` points at word `%i` of `x`."""
    parameters = [f".param .u64 {name}" for name in pointers.split()] + ([scalars] if scalars else [])
    loads = "".join(
        f".reg .b64 %{name}, %{name}_i; ld.param.u64 %{name}, [{name}];"
        f"mad.wide.u32 %{name}_i, %i, 4, %{name};"
        for name in pointers.split()
    )
    return PtxProgram(f"""
        .version 8.0
        .target sm_90
        .address_size 64
        {declarations}
        .visible .entry test({", ".join(parameters)}) {directives} {{
            .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<9>, %t, %i; .reg .b64 %d<5>;
            mov.u32 %t, %tid.x; mad.lo.u32 %i, %ctaid.x, %ntid.x, %t;
            {loads}
            {body}
            ret;
        }}""")


def run(body, blocks=2, threads=64, shared_bytes=0, **options):
    """Run on x = 0, 1, 2... with a word for each thread, and return y."""
    x, y = np.arange(blocks * threads, dtype=np.uint32), np.zeros(blocks * threads, np.uint32)
    Machine().launch(kernel(body, **options), blocks, threads, [x, y], shared_bytes)
    return y
