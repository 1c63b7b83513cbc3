"""Calls of every registered function.

A case is `lambda f, <inputs>: results`, run with each function that its key names as `f`. Its other parameters
name arrays of `inputs()`. A name with a leading dot is an array method; one without `scipy.` is NumPy's.
"""

# ruff: noqa: E501

import numpy as np

nan, inf = np.nan, np.inf


def inputs():
    rng = np.random.default_rng(3)
    normal = rng.standard_normal
    square, holes = normal((4, 4)), normal((4, 5))
    holes[0, 1] = holes[2, 1] = holes[2, 4] = nan
    return {
        "v": normal(7),
        "w": normal(7),
        "long": normal(40),
        "knots": np.cumsum(rng.uniform(0.3, 1, 7)) - 2,
        "m": normal((4, 5)),
        "n": normal((5, 3)),
        "wide": normal((12, 11)),
        "fortran": np.asfortranarray(normal((4, 5))),
        "t": normal((3, 4, 5)),
        "turned": normal((4, 5, 3)).transpose(2, 0, 1),
        "square": square + 3 * np.eye(4),
        "squares": normal((2, 4, 4)) + 3 * np.eye(4),
        "spd": square @ square.T + 2 * np.eye(4),
        "holes": holes,
        "single": normal((4, 5)).astype(np.float32),
        "half": normal((4, 5)).astype(np.float16),
        "small": rng.integers(-9, 10, (4, 5)).astype(np.int8),
        "i": np.array([2, 0, -1, 2, 1]),
        "counts": np.array([3, 0, 1, 3, 3, 5, 1], np.uint8),
        "mask": rng.random((4, 5)) < 0.6,
        "empty": np.zeros((0, 3), np.float32),
    }


def written(target, write):
    """A copy after `write` has changed it."""
    target = target.copy()
    write(target)
    return target


# fmt: off
REDUCTIONS = {
    "sum prod nansum nanprod .sum .prod": lambda f, t, turned, small, mask, m, half, empty: [
        f(t), f(turned, 1), f(t, (0, -1), keepdims=True), f(small, 0), f(mask), f(small, dtype=np.int16),
        f(m, 1, where=mask, initial=2), f(half, 0), f(empty, 0), f(m + 1j * m[::-1], 1), f(m, 0, out=m[0] * 0)],
    "max amax min amin nanmax nanmin .max .min": lambda f, t, turned, small, mask, m: [
        f(t), f(turned, 0), f(t, (1, 2), keepdims=True), f(small, 1), f(mask, 0), f(m, 1, initial=0.1, where=mask),
        f(m + 1j, 0), f(m[0, 0])],
    "nansum nanprod nanmean nanmax nanmin nanvar nanstd nanmedian nanargmax nanargmin nancumsum nancumprod":
        lambda f, holes, small: [f(holes), f(holes, 0), f(holes, axis=1), f(small, 1)],
    "any all .any .all count_nonzero": lambda f, mask, small, empty: [f(mask), f(small, 1), f(mask, 0, keepdims=True), f(empty)],
    "argmax argmin .argmax .argmin": lambda f, turned, small, holes, mask: [
        f(turned), f(turned, 1), f(small, -1, keepdims=True), f(holes, 1), f(holes), f(mask, 0)],
    "cumsum cumprod .cumsum .cumprod": lambda f, m, fortran, small, mask: [
        f(m), f(fortran, 0), f(small, 1), f(mask, 1), f(m, 1, complex), f(m + 0.5j, 0)],
    "cumulative_sum cumulative_prod": lambda f, v, small: [f(v), f(small, axis=1, include_initial=True)],
    "mean nanmean .mean": lambda f, turned, small, half, m, mask, single: [
        f(turned), f(turned, (0, 2)), f(small, 0), f(half, 1), f(m, 0, where=mask | (m > 0)), f(m * 1j, 1), f(single, dtype=float)],
    "var std nanvar nanstd .var .std": lambda f, turned, small, single, m, mask: [
        f(turned), f(turned, 1, ddof=1, keepdims=True), f(small, 0), f(single, 1), f(m, where=mask), f(m + 1j * m[::-1], 0)],
    "ptp median": lambda f, t, small, holes: [f(t), f(t, 1), f(t, (0, 2), keepdims=True), f(small, 1), np.isnan(f(holes, 0))],
    "average": lambda f, m, v, small: [
        f(m), f(m, 1, v[:5] ** 2), f(m, weights=m * m, returned=True), f(small, 0, [1, 2, 3, 4], True, keepdims=True)],
    "quantile percentile": lambda f, t, single, small: [f(t, 0.3), f(t, [0, 0.45, 1], 1), f(single, 0.5, 0, keepdims=True), f(small, 0.4)],
    "cov corrcoef": lambda f, m, v, w: [f(m), f(m, rowvar=False), f(v, w), f(v)],
    "cov": lambda f, m, v: [f(m, bias=True), f(m, ddof=2, aweights=v[:5] ** 2)],
    "linalg.norm": lambda f, v, t, m, small: [
        f(t), f(small), f(m + 2j), f(t, axis=1, keepdims=True), *[f(v, k) for k in (0, 1, 2, 3, -1.5, inf, -inf)],
        *[f(t, k, (2, 0)) for k in ("fro", "nuc", 1, -1, 2, -2, inf, -inf)]],
    "linalg.vector_norm linalg.matrix_norm": lambda f, t: [f(t), f(t, ord=1, keepdims=True)],
    "scipy.special.logsumexp scipy.special.softmax scipy.special.log_softmax": lambda f, t, single: [f(t), f(t, axis=1), f(single * 100, axis=-1)],
    "scipy.special.logsumexp": lambda f, m, v, mask: [
        f(m, 1, v[:5] ** 2, True), f(m, 0, m[::-1], return_sign=True), f(np.where(mask, m, -inf)), f(m, b=mask), f(m[0, 0])],
}

ELEMENTWISE = {
    "where": lambda f, m, fortran, mask, single, small: [
        f(mask, m, 0), f(fortran > 0, fortran, 1.5), f(m[0], single, 2.5), f(mask, small, 100), f(mask, 1, 0.5), f(mask), f(m[0, 0] > 0, 1, m[0, 1])],
    "clip .clip": lambda f, m, fortran, small, single: [f(m, -0.5, 0.5), f(fortran, None, m[0]), f(small, -2, 3.5), f(single, 0, None), f(m, 1, -1), f(small, 0, 3, dtype=float)],
    "round around .round": lambda f, m, small, single: [f(m * 9), f(m, 2), f(single * 100, -1), f(small), f(small, -1), f(m * 3j, 1)],
    "fix isposinf isneginf isreal iscomplex sinc angle real imag scipy.special.softplus": lambda f, m, single: [f(m * 3), f(single), f(m[0, 0])],
    "angle real imag .conj .conjugate isreal iscomplex": lambda f, m, fortran: [f(m + 1j * fortran)],
    "sinc": lambda f, v: [f(v - v[0]), f(v * 0.02)],
    "isclose allclose array_equal": lambda f, m, holes, small: [f(m, m + 1e-9), f(holes, holes, equal_nan=True), f(holes, holes), f(small, 3)],
    "nan_to_num": lambda f, holes, mask, small: [f(holes), f(np.where(mask, holes, -inf), nan=2, neginf=-7), f(small)],
    "select": lambda f, m, single: [f([m > 0.5, m > 0], [m, m * m], -1), f([m[0] > 0], [single])],
    "piecewise": lambda f, v: [f(v, [v < -0.3, v > 0.3], [lambda x: np.log(-x), np.sqrt, 2])],
    "isin": lambda f, small, i: [f(small, i), f(small, np.arange(0, 60, 3), invert=True)],
    "scipy.special.multigammaln": lambda f, v: [f(v * v + 2, 3), f(v[0] ** 2 + 1, 1)],
    "scipy.special.polygamma": lambda f, v: [f(0, v * v + 0.5), f(1, v * v + 0.5), f(2, v[0] ** 2 + 1)],
}

SHAPES = {
    "squeeze .squeeze": lambda f, m: [f(m[None, :, None]), f(m[None, :, None], 0), f(m[:1, :1])],
    "expand_dims": lambda f, fortran, v: [f(fortran, 1), f(v, (0, -1)), f(v[0], 0)],
    "swapaxes .swapaxes moveaxis rollaxis": lambda f, t: [f(t, 0, 2), f(t, -1, 1)],
    "flip flipud fliplr rot90 matrix_transpose linalg.matrix_transpose transpose .transpose ravel .ravel .flatten copy .copy "
    "diagonal .diagonal linalg.diagonal trace .trace linalg.trace tril triu": lambda f, t, fortran, small: [f(t), f(fortran), f(small)],
    "flip rot90 tril triu diag trace": lambda f, m: [f(m, 1), f(m, -1)],
    "diag diagflat": lambda f, v: [f(v), f(v, 2), f(v, -1)],
    "atleast_1d atleast_2d atleast_3d": lambda f, v, m: [f(v[0]), f(v), f(m, v)],
    "split array_split hsplit vsplit": lambda f, wide: [f(wide[:, :9], 3), f(wide, [2, 7, 20])],
    "array_split": lambda f, m: f(m, 3, axis=-1),
    "dsplit": lambda f, t: f(t, [1]),
    "unstack": lambda f, t: f(t, axis=1),
    "reshape .reshape broadcast_to resize": lambda f, v: [f(v, (1, 7))],
    "resize": lambda f, m: [f(m, (3, 9)), f(m, 4)],
    "broadcast_arrays meshgrid": lambda f, v, i: f(v[:, None], i),
    "meshgrid": lambda f, v, w, i: [f(v, w[:3], i, indexing="ij"), f(v, i, sparse=True), f(v, i, copy=False)],
    "lib.stride_tricks.as_strided": lambda f, v: f(v, (3, 3), (16, 8)) * 2,
    "lib.stride_tricks.sliding_window_view": lambda f, v, m: [f(v, 3), f(m, (2, 3)), f(m, 2, axis=0).sum(-1)],
    "concatenate stack hstack vstack dstack column_stack": lambda f, v, w, m, fortran, small: [
        f([v, w, v]), f((m, small)), f([fortran, fortran * 2]), f([v, [1, 2, 3, 4, 5, 6, 7]])],
    "concatenate stack": lambda f, m, fortran: [f([m, fortran], -1), f(m, 0)],
    "concatenate": lambda f, m, v, empty: [f([m, v], None), f([empty, m[:, :3]]), f([v, v], dtype=complex)],
    "block": lambda f, m, square, v: [f([[square, m], [m.T, np.eye(5)]]), f([v, 1, v[0]])],
    "append": lambda f, m, v: [f(m, v), f(v, 1), f(m, m[:1], 0)],
    "delete": lambda f, v, fortran: [f(v, 2), f(v, [0, 3, 5]), f(fortran, slice(1, 3), 1)],
    "insert": lambda f, v, m: [f(v, 0, 1.5), f(v, [1, 4], v[:2]), f(m, 2, v[:4], 1), f(v, 3, v[:3])],
    "roll": lambda f, v, fortran, empty: [f(v, 2), f(v, -9), f(fortran, 3), f(fortran, (1, -2), (0, 1)), f(empty, 1, 0)],
    "tile": lambda f, v, fortran: [f(v, 3), f(v, (2, 1, 2)), f(fortran, 2), f(fortran, 1), f(v, 0)],
    "repeat .repeat": lambda f, m, fortran: [f(m, 2), f(fortran, 3, 0), f(m, [1, 0, 2, 3], 0)],
    "pad": lambda f, v, m, fortran, small: [
        f(m, 1), f(fortran, ((1, 2), (0, 3)), constant_values=((1, 2), (3, 4))), f(v, 2, constant_values=v[0]),
        *[f(x, width, mode) for mode in ("edge", "reflect", "symmetric", "wrap") for x, width in ((m, (1, 2)), (v, 9))],
        *[f(m, (2, 1), mode, reflect_type="odd") for mode in ("reflect", "symmetric")],
        *[f(x, (1, 2), mode) for mode in ("maximum", "minimum", "mean", "median") for x in (m, small)]],
    "apply_along_axis": lambda f, m: [f(np.sum, 0, m), f(lambda row: np.outer(row, row[:2]), 1, m)],
    "zeros_like ones_like": lambda f, fortran, small, turned: [f(fortran), f(small, float), f(turned), f(turned, order="C"), f(small, shape=(2, 3))],
    "empty_like": lambda f, fortran: [written(f(fortran), lambda a: a.fill(2)), f(fortran, int) * 0],
    "full_like": lambda f, fortran, small, v: [f(fortran, v[0]), f(small, 2.7), f(fortran, v[:5])],
    "diag_indices_from tril_indices_from triu_indices_from": lambda f, square: square[f(square)],
    "fill_diagonal": lambda f, m, n, v, squares: [
        written(m, lambda a: f(a, 0)), written(m, lambda a: f(a, v[:3])), written(n, lambda a: f(a, v[0], wrap=True)),
        written(squares[:, :2, :2], lambda a: f(a, 5))],
    "vander": lambda f, v, i: [f(v, 3), f(i, increasing=True)],
    "shape ndim size iscomplexobj isrealobj": lambda f, m: np.asarray(f(m)),
    "result_type": lambda f, single, small: single.astype(f(small, np.float64)),
    "astype .astype": lambda f, fortran: [f(fortran, complex), f(fortran * 9, np.int16)],
    "copyto": lambda f, m, v, mask: written(m, lambda a: f(a, v[:5], where=mask)),
    "array asarray asanyarray ascontiguousarray asfortranarray asarray_chkfinite": lambda f, fortran, m, v: [f(fortran), f(m), f([v[0], 2, v[1]])],
    "fromiter": lambda f, v: f((x * x for x in v), float),
    "isscalar iterable": lambda f, v: np.array([f(v), f(v[0])]),
    "full": lambda f, v: f((2, 3), v[0]),
    "linspace logspace": lambda f, v: f(v[0], v[1], 5),
    ".fill": lambda f, m, v: written(m, lambda a: f(a, v[0])),
    ".item .tolist": lambda f, counts: np.asarray(f(counts[:1])),
    ".view": lambda f, small: f(small, np.uint8),
}

INDEXING = {
    "take .take": lambda f, m, i, counts: [f(m, i), f(m, i, 1), f(m, [[0, 1], [3, 3]], 0), f(m, 2), f(m, i * 9, 0, mode="wrap"), f(m, counts, 0, mode="clip")],
    "take_along_axis": lambda f, m, i: [f(m, np.argsort(m, 1), 1), f(m, i[None], 0), f(m, i, None)],
    "put_along_axis": lambda f, m, i: [written(m, lambda a: f(a, i[None], m[:1] ** 2, 0)), written(m, lambda a: f(a, i, 0, None))],
    "put .put": lambda f, fortran, i, v: written(fortran, lambda a: f(a, i, v[:2])),
    "putmask place": lambda f, m, mask, v: written(m, lambda a: f(a, mask, v)),
    "choose .choose": lambda f, counts, v, w: [f(counts % 3, [v, w, 2]), f(counts, [v, w], mode="clip")],
    "compress": lambda f, m, mask: f(mask[0], m, 1),
    ".compress": lambda f, m, mask: f(m, mask[0], 1),
    "nonzero .nonzero flatnonzero argwhere": lambda f, mask, counts: [f(mask), f(counts), f(mask & False)],
    "unravel_index": lambda f, m, counts: [f(m.argmax(), m.shape), f(counts, (2, 3), "F")],
    "sort argsort .argsort": lambda f, v, fortran, small, holes: [f(v), f(fortran, 0), f(fortran, None), f(small, kind="stable"), np.nan_to_num(f(holes[0]))],
    ".sort": lambda f, m: written(m, lambda a: f(a[1:], 0)),
    "searchsorted .searchsorted": lambda f, knots, m: [f(knots, m), f(knots, knots, "right"), f(knots, 0.2), f(m[0], m, sorter=np.argsort(m[0]))],
    "partition argpartition .argpartition": lambda f, long, fortran: [f(long, 5), f(fortran, [0, 2], 0), f(fortran, -3, None)],
    "lexsort": lambda f, small, counts, v: [f((v, counts)), f(small // 4), f((small, small > 0), 0)],
    "ravel_multi_index": lambda f, i, counts: [f((counts, counts // 2), (6, 3)), f((i, counts[:5]), (3, 4), ("wrap", "clip"), "F")],
    "ix_": lambda f, m, i, mask: m[f(i, mask[0])],
    "extract": lambda f, m, mask: f(mask, m),
    "digitize": lambda f, m, knots: [f(m, knots), f(knots, knots[::-1], True)],
    "bincount": lambda f, counts, v: [f(counts), f(counts, v, minlength=9)],
    "histogram": lambda f, long, knots: [f(long, 5, (-1, 1)), f(long, 4), f(long, knots, weights=long**2, density=True)],
}

PRODUCTS = {
    "matmul linalg.matmul dot .dot": lambda f, m, n, v, w, t, wide, long, small, mask, half: [
        f(m, n), f(v, w), f(m, v[:5]), f(v[:4], m), f(t, n), f(m.T, t), f(wide, wide.T), f(wide.T, wide), f(wide, long[:11]),
        f(small, small.T), f(mask, mask.T), f(half, half.T), f(wide * (1 + 2j), wide.T - 1j)],
    "dot inner outer kron": lambda f, m, v: [f(m, 2), f(v, v[::-1]), f(m[0, 0], v)],
    "inner kron vdot vecdot linalg.vecdot": lambda f, m, fortran: [f(m, fortran), f(m * 1j + 1, fortran + 2j)],
    "linalg.outer": lambda f, v, i: f(v, i),
    "linalg.matrix_rank": lambda f, squares, v: [f(squares), f(np.outer(v, v)), f(squares[0], 3)],
    "scipy.linalg.det scipy.linalg.expm linalg.cond": lambda f, square: [f(square / 4), f(square / 4 + 0.1j)],
    "scipy.linalg.block_diag": lambda f, m, v, small: f(m, v, 2, small),
    "scipy.linalg.toeplitz": lambda f, v, w: [f(v + 1j * w), f(v[:3], w)],
    "matvec": lambda f, t, v: f(t, v[:5]),
    "vecmat": lambda f, t, v: f(v[:4] * 1j, t),
    "tensordot linalg.tensordot": lambda f, t, m, n: [f(t, m), f(t, n, axes=1), f(t, n, axes=([0, 2], [1, 0])), f(m, n, axes=0)],
    "cross linalg.cross": lambda f, n, v: [f(n, n[::-1]), f(v[:3], n), f(n.T, n.T[::-1], axis=0)],
    "linalg.multi_dot": lambda f, m, n, v: [f([m, n, n.T]), f([v[:4], m, n, v[:3]])],
    "einsum": lambda f, m, n, t, square, v, wide, small: [
        f("ij,jk->ik", m, n), f("ij,jk", m, n), f("ji", m), f("ii", square), f("ii->i", square), f("...j,jk", t, n),
        f("bij,bij->b", t, t), f("bi,ij,bj->b", t[:, :, 0], m, t[:, 0]), f("i,j->ij", v, v), f("ij,ij->", m, m[:1]),
        f("ab,cb,cd->da", wide, wide, wide, optimize=True).copy(), f(m, [0, 1], n, [1, 2], [2, 0]), f("ij->", small), f(",i->i", v[0], v)],
    "linalg.solve": lambda f, square, squares, m, v: [f(square, v[:4]), f(squares, m), f(square + 1j, m), f(squares, v[:4])],
    "linalg.inv linalg.det linalg.slogdet linalg.pinv linalg.qr linalg.svdvals": lambda f, square, squares: [f(square), f(squares)],
    "linalg.inv linalg.det linalg.slogdet": lambda f, square, m, single: [f(square + 1j * m[:, :4]), f(single[:, :4] + 3 * np.eye(4, dtype=np.float32))],
    "linalg.cholesky linalg.eigvalsh": lambda f, spd, square: [f(spd), f(np.stack([spd, spd + 1])), f(spd + 0.1j * (square - square.T))],
    "linalg.cholesky": lambda f, spd: f(spd, upper=True),
    "linalg.eigvals": lambda f, square, squares, spd: [f(square), f(squares), f(spd), f(square + 1j * spd)],
    "linalg.eig": lambda f, square, spd: [x for a in (square, spd, square + 1j * spd) for x in (f(a).eigenvalues, abs(f(a).eigenvectors) ** 2)],
    "linalg.eigh": lambda f, spd: [f(spd).eigenvalues, f(spd, "U").eigenvectors ** 2],
    "linalg.svd": lambda f, m, n: [f(m, compute_uv=False), f(m).S, *[x**2 for a in (m, n) for x in f(a, full_matrices=False)]],
    "linalg.pinv": lambda f, m, fortran: [f(m + 1j * fortran), f(m.T - 1j * fortran.T)],
    "linalg.lstsq": lambda f, n, v, m: [f(n, v[:5]), f(m, m[:, :2] ** 2)],
    "linalg.matrix_power": lambda f, square: [f(square / 3, k) for k in (0, 1, 5, -2)],
    "scipy.linalg.cholesky scipy.linalg.inv": lambda f, square: f(square @ square.T) + np.zeros((4, 4)),
    "scipy.linalg.cho_factor": lambda f, spd: [np.triu(f(spd)[0]), np.tril(f(spd, lower=True)[0])],
    "scipy.linalg.cho_solve": lambda f, spd, m: [f((np.linalg.cholesky(spd), True), m), f((np.linalg.cholesky(spd).T, False), m[:, 0])],
    "scipy.linalg.solve_triangular": lambda f, square, m: [f(square, m), f(square, m[:, 0], lower=True, trans="T"), f(square, m, unit_diagonal=True)],
    "scipy.linalg.solve": lambda f, square, spd, m: [f(square, m[:, 0]), f(spd, m[:, 0], assume_a="pos")],
    "scipy.spatial.distance.cdist": lambda f, m, fortran: [f(m, fortran, k) for k in ("euclidean", "sqeuclidean", "cityblock", "chebyshev")],
    "scipy.spatial.distance.pdist": lambda f, m: f(m),
    "scipy.spatial.distance.squareform": lambda f, m: (f(m.ravel()[:6]), f(f(m.ravel()[:3]))),
}

SIGNALS = {
    "diff": lambda f, m, v, mask: [f(m), f(m, 2, 0), f(v, prepend=0), f(m, append=m[:, :1]), f(mask)],
    "gradient": lambda f, m, v, knots, small, single: [
        f(m), f(m, 0.5, axis=1), f(v, knots), f(v, knots, edge_order=2), f(m, 2, v[0], edge_order=2), f(small, axis=0), f(single, 0.1)],
    "trapezoid scipy.integrate.trapezoid scipy.integrate.cumulative_trapezoid": lambda f, m, v, knots: [f(v), f(v, knots), f(m, dx=0.1, axis=0), f(m, knots[:5]), f(m, m * m)],
    "interp": lambda f, m, knots, v: [f(m * 2, knots, v), f(m * 3, knots, v, -5, 5), f(0.3, knots, v * 1j), f(m, knots, v, period=2.1), f(m, knots[:1], v[:1])],
    "polyval": lambda f, v, m, single: [f(v[:4], m), f([1, 2, 3], single), f(v, 0.5)],
    "polyder": lambda f, v, i: [f(v), f(i, 2)],
    "polynomial.polynomial.polyval polynomial.chebyshev.chebval polynomial.legendre.legval": lambda f, v, m: [f(v, [2]), f(m, v[:4]), f(v, m), f(0.5, v)],
    "convolve correlate": lambda f, v, long: [f(a, b, mode) for mode in ("full", "same", "valid") for a, b in ((long, v[:4]), (v[:4] * 1j, v), (long, long[:20]))],
    "ediff1d": lambda f, m, v: [f(m), f(v, v[:2], 0)],
    "polyfit": lambda f, knots, v, w: [f(knots, v, 2), f(knots, np.stack([v, w], 1), 1, w=w)],
    "scipy.ndimage.convolve scipy.ndimage.correlate": lambda f, wide, m, n, single: [
        f(m, [[0, 1, 0], [2, -4, 1]]), f(wide, n[:2], mode="constant", cval=2), f(single, np.eye(6), mode="wrap")],
    "scipy.ndimage.convolve1d scipy.ndimage.correlate1d": lambda f, fortran, v: [f(fortran, v[:4], 0, mode="mirror"), f(v, [1, 2, 5], mode="nearest")],
    "scipy.ndimage.laplace scipy.ndimage.sobel scipy.ndimage.uniform_filter": lambda f, m, single: [f(m), f(single, mode="constant")],
    "scipy.ndimage.gaussian_filter scipy.ndimage.uniform_filter": lambda f, m: [f(m, (2, 0)), f(m, 1, mode="wrap")],
    "scipy.ndimage.gaussian_filter": lambda f, m: [f(m, 1.5, (1, 2)), f(m, (0, 1), 3), f(m, 1, output=m * 0)],
    "scipy.ndimage.gaussian_filter1d scipy.ndimage.uniform_filter1d": lambda f, m, single: [f(m, 2), f(single, 3, 0, mode="nearest")],
    "scipy.signal.convolve2d scipy.signal.correlate2d": lambda f, m, n, small: [
        f(m, n[:2]), f(m, n[:4, :2], "same", "symm"), f(small, [[1, 2], [3, 4]], "same", "wrap"), f(m, n[:3], "valid"), f(m, [[1, 2]], fillvalue=3)],
    "unwrap": lambda f, m: [f(m * 4), f(m, axis=0, period=1.5)],
    " ".join(f"{module}fft.{kind}" for module in ("", "scipy.") for kind in ("fft", "ifft", "rfft", "irfft")): lambda f, m, single, small: [
        f(m), f(m, 6, 0), f(m, 3, norm="ortho"), f(single, norm="forward"), f(small)],
    " ".join(f"{module}fft.{kind}{n}" for module in ("", "scipy.") for kind in ("fft", "ifft", "rfft", "irfft") for n in "2n"): lambda f, t: [
        f(t), f(t, (4, 3), (2, 0), "ortho")],
    "fft.fft fft.ifft2 fft.irfft fft.irfft2 fft.hfft": lambda f, m, fortran: [f(m + 1j * fortran), f(fortran * 1j)],
    "fft.ihfft fft.fftshift fft.ifftshift scipy.fft.fftshift scipy.fft.ifftshift": lambda f, m, v: [f(m), f(v)],
}
# fmt: on

CASES = [
    case for group in (REDUCTIONS, ELEMENTWISE, SHAPES, INDEXING, PRODUCTS, SIGNALS) for case in group.items()
]
