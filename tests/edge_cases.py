"""Small inputs of the kinds that break fusing compilers and autodiff tools.

VALUE_CASES: (function, make_args). The right answer is plain NumPy's, arguments included.
  exact_* match bit for bit; subclass_* may also pass by a clear refusal or fallback.
GRAD_CASES: (function, make_args, gradient for argument 0).
  conv_* sit where no derivative exists: they fix this project's convention.
"""

import numpy as np
import scipy.special as sp

nan, inf = np.nan, np.inf


def _a(values, dtype=np.float64):
    return np.array(values, dtype=dtype)


def _grid(*shape, dtype=np.float64):
    return (np.arange(int(np.prod(shape))) * 0.75 - 2).astype(dtype).reshape(shape)


def _nan_in_each_lane_position():
    x = _grid(4, 37, dtype=np.float32)  # 37: vector body plus a scalar tail
    x[0, 0] = x[1, 18] = x[1, 30] = x[2, 36] = nan
    return (x,)


def _overlapping_pair():
    base = _grid(12)
    return base[2:], base[:-2]


def _inplace_shifted(x):
    x[2:] = x[:-2] * 3
    return x


def _inplace_out_is_input(x, y):
    np.subtract(y * 4 + x, x * x, out=x)
    return x


def _inplace_two_args(dst, src):
    before = src + 0.5
    dst *= src
    return before, src + 0.5


def _inplace_through_view(x):
    t = x * 2
    row, before = t[1], t.sum()
    row += 10
    return t, before, t.sum()


def _inplace_mask(x):
    y = x.copy()
    y[y < 0] = 9.0
    y[y > 2] *= 0.5
    return y


def _fill_buffer(x):
    buf = np.zeros((2, 3))  # a plain ndarray, not a traced one
    buf[1] = x * x
    return buf


def _deep_chain(x):
    for _ in range(1200):  # 2,400 nodes: beyond the default recursion limit
        x = x * 0.999 + 0.002
    return x


def _stencil_chain(x):
    for _ in range(20):  # 3**20 reads per element if every shift is inlined
        x = 0.5 * x + 0.25 * (np.roll(x, 1) + np.roll(x, -1))
    return x


def _many_inputs(*xs):
    total = xs[0]
    for x in xs[1:]:
        total = total + x
    return total


def _two_reductions(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    p = e / e.sum(axis=1, keepdims=True)
    return p, p - p.mean(axis=0)


def _half_overflow(x):
    y = x * 512
    return y / 512, np.isfinite(y)


VALUE_CASES = {
    # ---- dtype promotion
    "weak_scalar_arithmetic": (lambda x, s: 3 - x / (s * s + 0.5), lambda: (_grid(4, dtype=np.float32), 1.5)),
    "strong_scalar_and_0d": (
        lambda x, a, b, c: (x * a, x * b, x * c),
        lambda: (_grid(3, dtype=np.float32), np.float64(0.3), np.array(0.3), np.float32(0.3)),
    ),
    "equal_constants_differ_in_type": (
        lambda m: (m + True, m + 1, m + 1.0),
        lambda: (_a([True, False], bool),),
    ),
    "small_int_result_dtypes": (
        lambda i, u: (np.square(i), i / i, np.sqrt(u), i + u, u.sum(), np.cumsum(i), i.mean(), u.any()),
        lambda: (_a([90, 70, -20], np.int8), _a([4, 144, 225], np.uint8)),
    ),
    "bool_arithmetic": (
        lambda a, b: (a + b, a * b, ~a, (a + b) * 3, a.sum(axis=0), a.mean(), (a > b).view(np.uint8)),
        lambda: (_a([[1, 1, 0], [1, 0, 0]], bool), _a([1, 0, 1], bool)),
    ),
    "complex64_stays_complex64": (
        lambda z, x: (z * 2.5, x * 1j, np.abs(z)),
        lambda: (_a([3 - 4j, 2e30 + 2e30j], np.complex64), _a([1, -2], np.float32)),
    ),
    "exact_float32_vs_python_float": (
        lambda x: (x == 0.3, x > 0.3, x - 0.3),
        lambda: (_a([0.3, 0.7], np.float32),),
    ),
    # ---- rounding that fusion must not change
    "exact_float16_intermediate": (_half_overflow, lambda: (_a([100, 130, -700], np.float16),)),
    "exact_no_fused_multiply_add": (
        lambda a, b, c: (a * b - c, a * a - b * b),
        lambda: (_a([0.1, 1.7, 1e8 / 3]), _a([0.1, 1.7, 1e8 / 3]), _a([0.1, 1.7, 1e8 / 3]) ** 2),
    ),
    "exact_no_algebraic_rewrites": (
        lambda x: (x - x, x * 0, x / x, (x + 1e17) - 1e17, np.sqrt(x) ** 2),
        lambda: (_a([inf, nan, 0, -3, 2]),),
    ),
    "log_of_quotient_keeps_float64": (lambda x: np.log(x / 6), lambda: (_a([6, 6.000001, 18]),)),
    # ---- NaN, inf, signed zero, subnormals
    "nan_in_reductions": (
        lambda x: (x.max(axis=1), x.min(axis=1), x.argmax(axis=1), x.argmin(axis=1), np.nansum(x, axis=1)),
        _nan_in_each_lane_position,
    ),
    "exact_signed_zero": (
        lambda x: (
            1 / (x + 0.0),
            1 / (x + -0.0),
            1 / -x,
            1 / (0.0 - x),
            1 / np.abs(x),
            np.signbit(x),
            1 / np.ceil(x),
        ),
        lambda: (_a([0.0, -0.0, -0.25]),),
    ),
    "overflow_inside_sigmoid": (
        lambda x: (1 / (1 + np.exp(-x)), np.tanh(x), np.logaddexp(x, x)),
        lambda: (np.resize(_a([-inf, -150, 0, 150, inf], np.float32), 19),),
    ),
    "special_function_edges": (
        lambda x, y: (
            sp.xlogy(x, y),
            sp.xlog1py(x, y),
            sp.entr(y),
            sp.logit(y),
            sp.gammaln(y),
            sp.log_ndtr(-20 * x),
        ),
        lambda: (_a([0, 0, 0, 3, 3]), _a([0, nan, -1, 0, 0.25])),
    ),
    # ---- integers
    "int_divide_by_zero_and_minus_one": (
        lambda a, b: (a // b, a % b, a / b),
        lambda: (_a([13, 0, -13, -(2**63)], np.int64), _a([0, 0, 0, -1], np.int64)),
    ),
    "int_wraps_before_next_op": (
        lambda u, i: ((u + u) // 2, u - 60 > 100, i + 1 > i, np.abs(i), (i * 2) / 2),
        lambda: (_a([210, 30], np.uint8), _a([2**31 - 1, -(2**31)], np.int32)),
    ),
    "exact_int_power": (
        lambda b, e: b**e,
        lambda: (_a([3, 7, 0, 0, -1, 6], np.int64), _a([39, 70, 0, 128, 65, 66], np.int64)),
    ),
    # ---- memory layout and shapes
    "layout_fortran_with_c": (
        lambda f, c: (f * c, (f + 1).reshape(-1), (f + 1).ravel(order="K"), f.sum(axis=(0, 2))),
        lambda: (np.asfortranarray(_grid(2, 3, 4)), _grid(2, 3, 4) ** 2),
    ),
    "layout_zero_stride_readonly": (
        lambda b, w: (b.sum(axis=0), b.astype(np.float32) + 1, (w * b).max(axis=1)),
        lambda: (np.broadcast_to(_grid(3), (4, 3)), np.lib.stride_tricks.sliding_window_view(_grid(6), 3)),
    ),
    "layout_byte_swapped": (
        lambda f, i: (f * 2, f + i, i.sum(), f.max()),
        lambda: (_a([1.5, -8, 20], ">f4"), _a([1, 258, -3], ">i2")),
    ),
    "shape_empty": (
        lambda e: (
            e + 1,
            e.sum(axis=0),
            e.sum(axis=1),
            e.prod(),
            e.max(axis=0),
            (e > 0).all(axis=1),
            e @ e.T,
        ),
        lambda: (np.zeros((3, 0), np.float32),),
    ),
    "shape_shared_broadcast_operand": (
        lambda c, a, b: (c[:, None] + a, (c[:, None] * b).sum(axis=0), (c[:, None] + 0 * b).sum()),
        lambda: (_grid(3), _grid(3, 2), _grid(3, 5)),
    ),
    "index_negative_and_repeated": (
        lambda x, i: x[i] + 10 * x[::-1][i],
        lambda: (_grid(5), _a([[-1, 4], [1, -5]], np.int8)),
    ),
    # ---- aliasing and in-place updates
    "inplace_shifted_slice": (_inplace_shifted, lambda: (_grid(9),)),
    "inplace_out_is_input": (_inplace_out_is_input, lambda: (_grid(4), _grid(4) + 3)),
    "inplace_overlapping_arguments": (_inplace_two_args, _overlapping_pair),
    "inplace_through_view": (_inplace_through_view, lambda: (_grid(2, 3),)),
    "inplace_boolean_mask": (_inplace_mask, lambda: (_grid(8),)),
    "inplace_fill_local_buffer": (_fill_buffer, lambda: (_grid(3),)),
    # ---- reductions (a serial float32 accumulator is off by far more than 1e-5 here)
    "reduce_float32_accuracy": (
        lambda x: ((x * 3).sum(), x.mean()),
        lambda: (np.full(200_003, 0.7, np.float32),),
    ),
    "reduce_narrow_accumulators": (
        lambda h, i: (h.sum(), h.mean(), i.sum(), i.mean()),
        lambda: (np.full(3000, 1.0, np.float16), np.full(5, 2**30, np.int32)),
    ),
    "reduce_feeds_elementwise": (_two_reductions, lambda: (_grid(3, 5) ** 3,)),
    # ---- large graphs
    "graph_deep_chain": (_deep_chain, lambda: (_grid(3),)),
    "graph_stencil_chain": (_stencil_chain, lambda: (_grid(11) ** 2,)),
    "graph_many_inputs": (
        _many_inputs,
        lambda: tuple(_grid(2) + k for k in range(600)),
    ),  # > 4 KiB of pointers
    # ---- subclasses
    "subclass_masked": (
        lambda m: (m * 2, m.mean()),
        lambda: (np.ma.array([4.0, -999.0, 6.0], mask=[False, True, False]),),
    ),
}


def _masked_distance(p):
    d = np.sqrt(np.sum((p[:, None] - p[None, :]) ** 2 * 4, axis=-1))
    return np.sum(np.where(np.eye(3, dtype=bool), 0.0, d))


def _softplus_by_hand(x):
    return np.sum(np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x))))


def _assign_repeated(x, i):
    y = np.zeros_like(x)
    y[i] = x  # NumPy keeps the last write
    return np.sum(y * _a([2, 5, 11]))


GRAD_CASES = {
    # ---- the derivative exists, so any other answer is wrong
    "where_hides_sqrt_and_log": (
        lambda x: np.sum(np.where(x > 0, np.sqrt(x) + np.log(x), 3 * x)),
        lambda: (_a([-2, 4]),),
        _a([3, 0.5]),
    ),
    "where_hides_self_distance": (  # 4 * (sum of the three gaps)
        _masked_distance,
        lambda: (_a([[0], [2], [7]]),),
        _a([[-8], [0], [8]]),
    ),
    "index_drops_bad_element": (
        lambda x: np.sum(np.log(x)[1:]),
        lambda: (_a([0, 2, 8]),),
        _a([0, 0.5, 0.125]),
    ),
    "nansum_skips_missing_data": (
        lambda w, d: np.nansum((w - d) ** 2),
        lambda: (_a([1, 2, 3]), _a([0, nan, 5])),
        _a([2, 0, -4]),
    ),
    "squared_norm_at_origin": (
        lambda x: np.linalg.norm(x) ** 2 + np.sum(x),
        lambda: (np.zeros(3),),
        np.ones(3),
    ),
    "polynomial_at_zero": (  # 5 + 3x + 2x^2
        lambda x, k: np.sum(_a([5, 3, 2]) * x[:, None] ** k),
        lambda: (_a([0, -2]), _a([0, 1, 2])),
        _a([3, -5]),
    ),
    "prod_with_zeros": (
        lambda x: np.sum(np.prod(x, axis=1)),
        lambda: (_a([[5, 0, -3], [0, 7, 0], [1, 2, 4]]),),
        _a([[0, -15, 0], [0, 0, 0], [8, 4, 2]]),
    ),
    "cumprod_with_zero": (  # a + ab + abc
        lambda x: np.sum(np.cumprod(x)),
        lambda: (_a([3, 0, 5]),),
        _a([1, 18, 0]),
    ),
    "gather_repeated_index": (
        lambda x, i: np.sum(x[i] * _a([1, 10, 100, 1000])),
        lambda: (_a([7, 8, 9]), _a([2, 0, -1, 2], np.int64)),
        _a([10, 0, 1101]),
    ),
    "assign_repeated_index": (
        _assign_repeated,
        lambda: (_a([1, 2, 3]), _a([1, 1, 0], np.int64)),
        _a([0, 5, 2]),
    ),
    "float32_argument_float64_data": (  # the gradient has the argument's dtype
        lambda w, d: np.mean(w * d),
        lambda: (_a([1, 2], np.float32), _a([3, 5])),
        _a([1.5, 2.5], np.float32),
    ),
    "softplus_by_hand_at_zero": (  # smooth overall: needs maximum' = 1/2 with abs' = 0
        _softplus_by_hand,
        lambda: (_a([0, np.log(3)]),),
        _a([0.5, 0.75]),
    ),
    "expit_tails": (
        lambda x: np.sum(sp.expit(x)),
        lambda: (_a([45, -45, 0]),),
        _a([np.exp(-45), np.exp(-45), 0.25]),
    ),
    "xlogy_zero_count_zero_probability": (
        lambda p, n: np.sum(sp.xlogy(n, p)),
        lambda: (_a([0, 0.5]), _a([0, 3])),
        _a([0, 6]),
    ),
    # ---- conventions
    "conv_max_ties": (
        lambda x: np.sum(np.max(x, axis=1)),
        lambda: (_a([[6, 2, 6, 6], [1, 3, 0, 2]]),),
        _a([[1 / 3, 0, 1 / 3, 1 / 3], [0, 1, 0, 0]]),
    ),
    "conv_maximum_tie": (lambda x: np.sum(np.maximum(x, 2.0)), lambda: (_a([1, 2, 3]),), _a([0, 0.5, 1])),
    "conv_clip_at_bounds": (
        lambda x: np.sum(np.clip(x, -1.0, 2.0)),
        lambda: (_a([-3, -1, 0, 2]),),
        _a([0, 0.5, 1, 0.5]),
    ),
    "conv_abs_at_zero": (lambda x: np.sum(np.abs(x)), lambda: (_a([-2, 0.0, -0.0, 5]),), _a([-1, 0, 0, 1])),
    "conv_norm_at_origin": (
        lambda x: np.sum(np.linalg.norm(x, axis=1)),
        lambda: (_a([[0, 0], [5, 12]]),),
        _a([[0, 0], [5 / 13, 12 / 13]]),
    ),
    "conv_std_of_constant": (lambda x: np.std(x), lambda: (np.full(4, 2.5),), np.zeros(4)),
    "conv_sqrt_at_zero": (lambda x: np.sum(np.sqrt(x)), lambda: (_a([0, 16]),), _a([inf, 0.125])),
    "conv_sqrt_squared_is_not_zero": (  # one-sided slope is 1; "0 * inf = 0" would silently give 0
        lambda x: np.sum(np.sqrt(x) ** 2),
        lambda: (_a([0, 16]),),
        _a([nan, 1]),
    ),
}
