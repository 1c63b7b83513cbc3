"""Functions and shapes that reach each way of laying out a kernel, on the CPU and on a GPU."""

import numpy as np

F32, F64 = np.float32, np.float64


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis=axis, keepdims=True))
    return e / e.sum(axis=axis, keepdims=True)


def standardise(x, axis):
    d = x - x.mean(axis=axis, keepdims=True)
    return d / np.sqrt((d * d).mean(axis=axis, keepdims=True) + 1)


def rows_columns_and_total(x):
    p = softmax(x)
    return p, p.sum(axis=0), (p * x).sum()


def laplacian(u):
    result = np.zeros_like(u)
    result[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
    return result


def swap_channels(rgb):
    return np.stack([rgb[..., 2], rgb[..., 0] * rgb[..., 1], rgb.sum(axis=-1)], axis=-1)


def histogram(x):
    counts = np.zeros(7, x.dtype)
    np.add.at(counts, (abs(x) * 100).astype(np.int64) % 7, 1)
    return counts


def last_write_wins(x):
    slots = np.zeros(11, x.dtype)
    slots[(abs(x) * 100).astype(np.int64) % 11] = x
    return slots


def every_reduction(x, axis):
    whole = (x * 5).astype(np.int8)
    return (
        x.sum(axis),
        x.max(axis),
        x.argmin(axis),
        (x > 2).any(axis),
        whole.min(axis),
        whole.sum(axis),
        x.astype(F64).sum(axis),
    )


def nearest(points, centres, scales):
    distances = np.sqrt(((points[:, None] - centres) ** 2).sum(axis=-1)) * scales
    return distances, np.exp(-distances).sum(axis=1), distances.argmin(axis=1)


def relax(u):
    for _ in range(4):
        u[1:-1, 1:-1] += 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])


def shift_in_place(x):
    x[1:] = x[:-1] * 2
    x[0] += 1


# name -> (function, shapes, dtype)
CASES = {
    "map": (lambda a, b: a * b + 1, [(70_000,)] * 2, F32),
    "map_ragged": (lambda a, b: (a * b + 1, a > b), [(70_003,)] * 2, F32),
    "map_misaligned_view": (lambda a: a[1:] - a[:-1], [(70_002,)], F32),
    "map_reversed": (lambda a: a[::-1] + a, [(70_001,)], F64),
    "map_bytes": (lambda a: a // 3 + a, [(70_009,)], np.int8),
    "map_half": (lambda a: a * a + a, [(70_005,)], np.float16),
    "map_complex": (lambda a: a * a + a.conj(), [(70_001,)], np.complex64),
    "broadcast_row_and_column": (lambda a, r, c: a * r + c, [(260, 256), (256,), (260, 1)], F32),
    "broadcast_short_rows": (lambda a, r: a * r, [(5100, 13), (13,)], F32),
    "transposed": (lambda a: a + a.T, [(260, 260)], F32),
    "transposed_odd": (lambda a, b: a + b.swapaxes(1, 2), [(3, 67, 335), (3, 335, 67)], F64),
    "transposed_twice": (lambda a, b, c: a.T * b - c.T[::-1], [(301, 230), (230, 301), (301, 230)], np.int32),
    "transposed_four": (lambda a, b, c, d, e: a + b.T * c.T - d.T * e.T, [(261, 261)] * 5, F64),
    "streamed": (lambda a, r: (a + r, a > r), [(3100, 1031), (1031,)], F32),
    "reshaped_transpose": (lambda a, b: a.T.reshape(b.shape) + b, [(210, 330), (231, 300)], F32),
    "stencil": (laplacian, [(258, 260)], F32),
    "stencil_in_strips": (laplacian, [(259, 261)], F32),
    "stencil_of_two_arrays_in_a_stack": (
        lambda a, b: (
            a[:, 7:, 1:] * b[:-7, 1:] - a[:, :-7, :-1] + a[:, 4:-3, 1:] * b[1:-6, 1:] + a[:, 3:-4, 1:]
        ),
        [(5, 133, 123), (133, 123)],
        np.int32,
    ),
    "stencil_of_bools": (lambda a: (m := np.sort(a > 0))[2:, 1:] ^ m[:-2, 1:], [(271, 262)], F32),
    "stencil_summed": (lambda a: (abs(a[1:, :-1] - a[:-1, :-1]) * a[:-1, 1:] ** 2).sum(), [(515, 512)], F64),
    "stencil_summed_and_stored": (
        lambda a: (d := a[:, 2:, 1:] - a[:, :-2, 1:]) / abs(d).max(axis=(1, 2), keepdims=True),
        [(3, 259, 301)],
        F64,
    ),
    "roll": (lambda a: np.roll(a, 1, 1) - np.roll(a, -2, 0), [(259, 257)], F64),
    "uneven_concatenation": (
        lambda a: np.concatenate([np.exp(a[:5]), a[:3] * 2, np.tanh(a)]) + 1,
        [(70_000,)],
        F64,
    ),
    "channels": (swap_channels, [(150, 151, 3)], F32),
    "softmax_of_3": (softmax, [(22_000, 3)], F32),
    "softmax_of_13": (softmax, [(5100, 13)], F32),
    "softmax_of_short_rows_in_blocks": (lambda x: softmax(x[:, 1:]), [(90, 22, 37)], F64),
    "short_rows_and_their_own_values": (nearest, [(330, 7), (41, 7), (41,)], F64),
    "rows_columns_and_total_short": (rows_columns_and_total, [(3001, 23)], F32),
    "reductions_of_short_rows": (lambda x: every_reduction(x, 1), [(6001, 11)], F32),
    "stack_of_pieces_summed": (
        lambda a: np.stack([np.exp(a), a * a, np.tanh(a)], -1).std(),
        [(23_001,)],
        F64,
    ),
    "stencil_steps": (relax, [(258, 260)], F64),
    "softmax_of_128": (softmax, [(520, 128)], F32),
    "softmax_of_1000": (softmax, [(67, 1000)], F32),
    "softmax_of_1023": (softmax, [(67, 1023)], F64),
    "softmax_of_32768": (softmax, [(64, 32_768)], F32),
    "softmax_of_long_rows": (softmax, [(3, 70_001)], F32),
    "softmax_of_one_row": (softmax, [(300_001,)], F32),
    "softmax_down_columns": (lambda x: softmax(x, 0), [(2100, 132)], F32),
    "standardise_short_columns": (lambda x: standardise(x, 0), [(6, 12_000)], F32),
    "standardise_middle_axis": (lambda x: standardise(x, 1), [(5, 700, 21)], F64),
    "standardise_two_axes": (lambda x: standardise(x, (0, 2)), [(40, 6, 300)], F32),
    "rows_columns_and_total": (rows_columns_and_total, [(700, 200)], F32),
    "rows_columns_and_total_wide": (rows_columns_and_total, [(40, 4095)], F64),
    "reductions_of_rows": (lambda x: every_reduction(x, 1), [(300, 250)], F32),
    "reductions_of_columns": (lambda x: every_reduction(x, 0), [(3000, 50)], F32),
    "reductions_of_all": (lambda x: every_reduction(x, None), [(200_001,)], F32),
    "sum_of_a_strided_window": (lambda x: x[1:, 2::3].sum(), [(500, 700)], F64),
    "sum_of_tall_pairs": (lambda x: x.sum(axis=0), [(80_000, 2)], F64),
    "gather_rows": (lambda x: x[np.arange(900) * 7 % 300] * 2, [(300, 80)], F32),
    "scatter_add": (histogram, [(70_000,)], F32),
    "scatter_set": (last_write_wins, [(70_000,)], F64),
    "shift_in_place": (shift_in_place, [(300, 256)], F32),
}


def arguments(name):
    _, shapes, dtype = CASES[name]
    rng = np.random.default_rng(0)
    scale = {"i": 40, "c": 1 + 0.5j}.get(np.dtype(dtype).kind, 1)
    return [((rng.standard_normal(shape) + 0.25) * scale).astype(dtype) for shape in shapes]


def expected(name):
    """Results and arguments after the call. NumPy adds columns one by one, so float32 gets a wider oracle."""
    function, _, dtype = CASES[name]
    args = arguments(name)
    results = function(*args)
    if dtype == F32 and name.startswith(("softmax", "standardise", "rows")):
        wide = function(*[x.astype(F64) for x in args])
        results = tuple(r.astype(F32) for r in wide) if isinstance(wide, tuple) else wide.astype(F32)
    return results, args
