"""Unusual and bad arguments: scalars, empty arrays, narrow dtypes, odd layouts. NumPy is the oracle."""

import inspect

import numpy as np
import pytest
from agreement import assert_same, assert_same_layout
from scipy import linalg, special
from surface_cases import inf, inputs, nan, written

import fusejit

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assigned(target, key, value):
    target = target.copy()
    target[key] = value
    return target


ACCEPTED = [
    lambda m, mask: (assigned(m, mask, m[m == m.max()]), assigned(m, mask[:, 0], m[0][m[0] < np.inf])),
    lambda mask, i: [
        written(mask, lambda a, f=f: f.at(a, i, mask[0])) for f in (np.logical_or, np.logical_and)
    ],
    lambda zero_d, scalar: (
        np.sum(zero_d, 0),
        np.sum(scalar),
        np.max(zero_d),
        np.mean(scalar),
        np.var(zero_d),
        np.argmax(scalar),
        np.cumsum(scalar),
    ),
    lambda number: (
        np.sum(number),
        np.mean(number),
        np.clip(number, 0, 1),
        np.round(number),
        np.where(number > 0, number, 1),
        np.sinc(number),
        np.isclose(number, 0.5),
    ),
    lambda v, w: (np.sum([v[0], v[1], 2]), np.mean([v, w], axis=0), np.max([v[0], 0])),
    lambda v, m, t, two: (
        np.sum(t, axis=two),
        np.roll(v, two),
        np.tile(v, two),
        np.repeat(v, two),
        np.pad(v, two),
        np.diff(v, two),
        np.round(v, two),
        np.var(v, ddof=two),
        np.tril(m, two),
        np.diag(m, two),
    ),
    lambda empty: (
        np.max(empty, 1),
        np.mean(empty, 0),
        np.var(empty),
        np.cumsum(empty, 0),
        np.argmax(empty, 1),
        np.sort(empty, 0),
        np.median(empty, 0),
        np.linalg.norm(empty),
        empty.T @ empty,
    ),
    lambda v, m, holes: (
        np.subtract.reduce(m, 1),
        np.divide.accumulate(m, 0),
        np.logaddexp.reduce(m, None),
        np.hypot.reduce(m),
        np.logaddexp.accumulate(v),
        np.maximum.accumulate(holes, 1),
    ),
    lambda m, small, mask: (
        np.gcd.reduce(small),
        np.lcm.reduce(small, 1),
        np.bitwise_xor.reduce(small),
        np.logical_xor.reduce(mask, 1),
        np.logical_and.accumulate(m > 0),
        np.bitwise_and.accumulate(small),
    ),
    lambda m, mask: (
        np.power.reduce(abs(m)),
        np.equal.reduce(mask),
        np.arctan2.reduce(m, initial=1.0),
        np.subtract.reduce(m, 0, where=mask, initial=2),
    ),
    lambda m, small: (np.divide.reduce(small), np.hypot.reduce(m[:1]), np.gcd.reduce(small[:1])),
    lambda v, w, m, single, small, scalar: (
        np.add.outer(v, m),
        np.subtract.outer(v, w),
        np.multiply.outer(scalar, v),
        np.greater.outer(small, 2),
        np.add.outer(single, 1.5),
    ),
    lambda v, m: (np.add.reduceat(v, [0, 3, 2, 6]), np.maximum.reduceat(m, [0, 2], axis=1)),
    lambda m, small: (
        np.sum(m, out=np.zeros((), np.float32)),
        np.cumsum(small, 1, out=np.zeros((4, 5))),
        np.mean(m, 0, out=np.zeros(5)),
        np.argmax(m, 0, out=np.zeros(5, int)),
    ),
    lambda m, half, small, mask: (
        np.mean(small, dtype=np.int32),
        np.mean(mask, 0),
        np.std(mask),
        np.var(half),
        np.std(half, 0),
        np.nanmean(half),
        np.sum(m, dtype=int),
    ),
    lambda v, m, holes: (
        np.var(v, ddof=9),
        np.nanvar(holes, 0, ddof=3),
        np.std(m, 0, mean=m.mean(0, keepdims=True)),
    ),
    lambda v, m, small, number: (
        np.sum(m, initial=number),
        np.max(m, initial=v[0]),
        np.prod(small, initial=3),
    ),
    lambda single, half, small, counts, mask, two, number: (
        np.where(mask, small, 1.5),
        np.where(mask, half, two),
        np.where(mask, True, small),
        np.where(mask, counts[:5], 255),
        np.where(mask, single, number),
    ),
    lambda m, holes, small, mask, two, number: (
        np.clip(small, -128, 5),
        np.clip(m, number, None),
        np.clip(holes, 0, 1),
        np.clip(m, nan, 1),
        np.clip(mask, 0, 1),
        np.clip(small, two, 5),
    ),
    lambda m: np.clip(m, 0, 1, out=m),
    lambda m, half, scalar: (
        m.clip(min=0),
        m.clip(max=1),
        m.round(decimals=1),
        np.round(half, 1),
        np.round(scalar, 1),
    ),
    lambda mask: np.round(mask),
    lambda m, fortran, t, single, number: (
        np.dot(t, t.transpose(0, 2, 1)),
        np.dot(fortran, 2.0),
        np.dot(single, number),
        np.inner(t, m),
    ),
    lambda square: written(square, lambda a: a.__imatmul__(square)),
    lambda n, fortran, turned: (turned @ n, n.T @ turned.transpose(0, 2, 1), fortran @ fortran.T),
    lambda v, m, t, squares, small, zero_d: (
        np.einsum("...,...", m, v[:5]),
        np.einsum("i...->...", t),
        np.einsum("...ii->...i", squares),
        np.einsum("ijk->kji", t),
        np.einsum("i,i", small[0], small[1]),
        np.einsum("", zero_d),
    ),
    lambda fortran, mask, empty: (
        np.einsum("ij,jk->ik", mask, mask.T),
        np.einsum("ij,jk", empty.T, empty),
        np.einsum("ij,ij->i", fortran, fortran),
        np.einsum("ij,ij->ij", fortran, fortran),
    ),
    lambda v, w, m, single: (
        np.stack([v[0], v[1], 2.0]),
        np.hstack([v[0], v, 1]),
        np.vstack([v, w]).T,
        np.column_stack([v[:4], m]),
        np.append(single, 1.0),
        np.r_[v, 0, w],
        np.c_[v, w],
    ),
    lambda number, zero_d, scalar, one: (
        np.squeeze(scalar),
        np.squeeze(one),
        np.flip(zero_d),
        np.atleast_1d(number),
        np.roll(zero_d, 1),
        np.tile(scalar, 3),
        np.repeat(scalar, 3),
        np.ravel(scalar),
    ),
    lambda m, number, zero_d, scalar: (
        np.zeros_like(scalar),
        np.ones_like(zero_d),
        np.full_like(scalar, 2),
        np.zeros_like(number),
        np.zeros_like(m, shape=3),
        np.zeros_like(m, shape=()),
    ),
    lambda v, m, small, mask, empty: (
        np.pad(small, 1, constant_values=1.7),
        np.pad(mask, 2),
        np.pad(empty, 1),
        np.pad(v, (0, 3), "reflect"),
        np.pad(m, [(1, 1), (0, 0)], "wrap"),
        np.pad(v, 1, constant_values=nan),
    ),
    lambda square, spd, single, small: (
        np.linalg.solve(small[:, :4], single),
        np.linalg.det(small[:, :4]),
        np.linalg.inv(np.asfortranarray(square)),
        np.linalg.cholesky(spd.T),
    ),
    lambda v, fortran, turned, single, half, two, scalar: (
        np.linalg.norm(half),
        np.linalg.norm(single, 1, 0),
        np.linalg.norm(fortran, axis=1, keepdims=True),
        np.linalg.norm(scalar),
        np.linalg.norm(turned, axis=1),
        np.linalg.norm(v, two),
    ),
    lambda m, n, square, spd: (
        np.linalg.eigh(spd),
        np.linalg.svd(m),
        np.linalg.qr(n),
        np.linalg.slogdet(square).logabsdet,
    ),
    lambda m, square, spd: (
        linalg.cholesky(spd),
        linalg.cholesky(spd, lower=True),
        linalg.cho_solve(linalg.cho_factor(spd), m),
        linalg.solve_triangular(square, m),
    ),
    lambda square: linalg.inv(square),
    lambda m, square: linalg.solve(square, m),
    lambda m, spd: linalg.solve(spd, m, assume_a="pos"),
    lambda fortran, turned, single, half, mask: (
        np.fft.fft(half),
        np.fft.irfft(half),
        np.fft.irfft(single),
        np.fft.fft(mask),
        np.fft.fftn(turned),
        np.fft.rfft2(fortran),
    ),
    lambda v, m, holes, half, small, mask: (
        special.logsumexp(holes, 1),
        special.logsumexp(m * 0 - inf, 1),
        special.logsumexp(np.where(mask, inf, m), 0),
        special.logsumexp(small),
        special.logsumexp(half, 0),
        special.logsumexp([v[0], v[1]]),
    ),
    lambda empty: special.logsumexp(empty, 0),
    lambda m, single: (
        special.logsumexp(m * 1j + m, 0),
        special.logsumexp(m, 0, -m * m),
        special.logsumexp(single, b=0.5),
    ),
    lambda m, fortran, small, mask: (
        special.softmax(small, 1),
        special.log_softmax(small),
        special.softmax(fortran, 1),
        special.log_softmax(np.where(mask, m, -inf), 1),
    ),
    lambda v, single, half, small, mask, number: (
        special.gamma(v),
        special.betaln(v * v, 2),
        special.erfinv(single / 9),
        special.ndtri(number),
        special.digamma(small),
        special.expit(half),
        special.erf(mask),
    ),
    lambda v, knots, fortran, holes, small, number: (
        np.interp(holes, knots, v),
        np.interp(knots, knots, v),
        np.interp(number, [0, 1], [2, 3]),
        np.interp(small, [0, 1, 1, 2], [0, 5, 7, inf]),
        np.interp(fortran, knots, v),
    ),
    lambda v, knots, fortran, single, half, number: (
        np.gradient(v, number),
        np.gradient(fortran),
        np.gradient(v[:2]),
        np.gradient(v[:2], knots[:2]),
        np.gradient(half, axis=1),
        np.gradient(single, knots[:5], axis=1),
    ),
    lambda v, single, small, number, scalar: (
        np.trapezoid(small),
        np.trapezoid(v, dx=number),
        np.polyval(v[:3], small),
        np.polyval([1, 2], scalar),
        np.polyval(single[0], number),
    ),
    lambda v, w, small, mask: (
        np.convolve(small[0], small[1]),
        np.convolve(v, [1, 2, 1], "same"),
        np.convolve(mask[0], mask[1]),
        np.convolve(v, w, "valid"),
        np.correlate(v[:2], w, "same"),
        np.correlate(w[:4], v[:6], "same"),
    ),
    lambda v, fortran, turned, holes, single, half, number: (
        np.median(half),
        np.median(single, 0),
        np.percentile(v, [25, 75]),
        np.quantile(holes, number, 1),
        np.percentile(fortran, 50, 0),
        np.median(turned, 0),
    ),
    lambda m, fortran, single, small: (
        np.cov(m[:1], rowvar=False),
        np.cov(single),
        np.corrcoef(small),
        np.cov(m + 1j * fortran),
    ),
    lambda m, mask: (
        m[mask, None],
        m[..., mask[0]],
        m[:, mask[0]].sum(0),
        m[mask].reshape(-1, 1),
        np.sort(m[mask]),
        np.median(m[mask]),
        m[mask][0],
        m[mask].size,
    ),
    lambda v, m, mask: (
        m[mask] * np.arange(mask.sum()),
        np.concatenate([m[mask], v]),
        m[mask][m[mask] > 0],
        sum(m[mask]),
        m[mask].argmax(),
        m[mask].cumsum(),
    ),
    lambda m, half, small, mask: (
        m[mask].astype(np.float32).mean(),
        small[mask].sum(),
        small[mask].mean(),
        small[mask].max(),
        half[mask].mean(),
        mask[mask].all(),
        np.count_nonzero(small[mask]),
    ),
    lambda m, holes, mask: (
        m[mask & False].sum(),
        m[mask & False].mean(),
        m[mask & False],
        np.nanmax(holes[mask]),
        np.nanmean(holes[mask]),
        np.linalg.norm(m[mask]),
    ),
    lambda v, t, mask: (
        t[:, mask].mean(1),
        t[:, mask].max(0),
        t[:, mask].sum((0, 1), keepdims=True),
        t[:, mask].sum(1, keepdims=True),
        t[:, mask] * v[:3, None],
    ),
    lambda m, n, small, mask: (
        m[mask[:, 0]] @ n,
        m[mask[:, 0]].T @ m[mask[:, 0]],
        m[mask[:, 0]][:, 0],
        m[mask[:, 0]] - m[0],
        m[mask[:, 0]] + m[:1],
        2 ** small[small > 0],
    ),
    lambda v, m, fortran, small, mask, number: (
        assigned(m, mask, v[:1]),
        assigned(m, mask[:, 0], v[:5]),
        assigned(m, (slice(None), mask[0]), v[:4, None]),
        assigned(small, mask, 2.7),
        assigned(fortran, mask, number),
        assigned(m, mask, [3]),
    ),
    lambda v, m, small, i: (
        assigned(m, (i, i), v[:5]),
        assigned(m, i[:3], m[None, :3]),
        assigned(small, (0, i), v[:5] * 4),
        assigned(m, ([0, 1], [1, 2]), [v[0], 3]),
    ),
    lambda v, m, mask: (
        assigned(m, np.where(mask), 0),
        m[np.nonzero(m > 0)],
        assigned(m, np.eye(4, 5, dtype=bool), v[:4]),
    ),
    lambda m, i, zero_d, scalar: (
        m[np.array(1)],
        m[i[0, ...]],
        m[i[0, ...], i[1, ...]],
        zero_d[zero_d > 0],
        assigned(zero_d, zero_d > 0, 2),
        scalar[scalar > 0],
        m[True],
        m[False],
    ),
    lambda m, i, counts, two: (
        m[counts.astype(np.uint64) % 4],
        m[[i[0], 1]],
        m[(0, 1),],
        m[range(2)],
        m[two, i],
        m[[True, False, True, False]],
    ),
    lambda m, i, empty: (empty[i[:0]], empty[:, i[:2]], empty[empty > 0], m[i[:0], i[:0]]),
    lambda v, m, fortran, i, mask, two: (
        np.take(m, mask[0]),
        np.take(v, i[0]),
        np.take(v, two),
        np.take(fortran, i, 0),
        np.take(v, []),
    ),
    lambda v, single, small, i, mask: (
        written(small, lambda a: np.add.at(a, i, 100)),
        written(single, lambda a: np.subtract.at(a, (i, i), v[:5])),
        written(v, lambda a: np.add.at(a, 0, 1)),
        written(small, lambda a: np.minimum.at(a, i, i)),
        written(mask, lambda a: np.add.at(a, i, True)),
    ),
    lambda m, half, i: (
        written(m * 1j, lambda a: np.add.at(a, i, 2 + 1j)),
        written(half, lambda a: np.add.at(a, i, 1)),
        written(m, lambda a: np.add.at(a, slice(2), 1)),
    ),
    lambda counts, mask, two: (np.bincount(counts[:0], minlength=two), np.bincount(mask[0])),
    lambda v, m, fortran: (
        np.cross(v[:3], [0, 0, 1]),
        np.outer(fortran, v),
        np.kron(fortran, fortran),
        np.kron(v, m),
    ),
    lambda holes, single, half, small, scalar: (
        np.isclose(small, single),
        np.isclose(holes * inf, inf),
        np.nan_to_num(scalar),
        np.nan_to_num(holes * (1 + 1j)),
        np.angle(small),
        np.sinc(small),
        np.sinc(half),
    ),
    lambda v, small, mask: (
        np.select([mask, ~mask], [1, 2]),
        np.select([mask], [small], 1.5),
        np.select([v[0] > 0], [1.0], 0),
    ),
    lambda knots, m, mask, number, scalar: (
        np.sort(mask),
        np.argsort(scalar),
        np.sort(m * 1j + 1),
        np.searchsorted(knots, number),
        np.searchsorted([0, 1, 2], m),
        np.digitize(number, knots),
    ),
    lambda v, small, mask: (np.tril(v), np.triu(mask, 1), np.diag(small[0]), np.trace(small, dtype=float)),
    lambda v: (np.meshgrid(v, [1, 2]), np.meshgrid(v)),
    lambda m, fortran, small: (
        np.unwrap(small, period=4),
        np.ptp(small),
        np.count_nonzero(m > 0),
        np.array_equal(m, fortran),
        np.histogram(small, [-5, 0, 5]),
    ),
]

REJECTED = [
    lambda m: np.sum(m, 2),
    lambda m: np.sum(m, (0, 0)),
    lambda m: np.sum(m, 1.0),
    lambda empty: np.max(empty),
    lambda empty: np.argmax(empty, 0),
    lambda m, mask: np.max(m, where=mask),
    lambda m: np.subtract.reduce(m, None),
    lambda v, m, mask: np.where(mask, m, v),
    lambda m: m @ m,
    lambda m: m @ 2,
    lambda m: np.dot(m, m),
    lambda m: np.einsum("ij,jk", m, m),
    lambda m, n: np.einsum("ij,jk->iz", m, n),
    lambda m, n: np.concatenate([m, n]),
    lambda v, m: np.concatenate([m, v]),
    lambda scalar: np.concatenate([scalar, scalar]),
    lambda m, n: np.stack([m, n]),
    lambda v: np.split(v, 2),
    lambda m: np.squeeze(m, 0),
    lambda m: np.pad(m, -1),
    lambda m: np.pad(m, 1, "edge", constant_values=2),
    lambda v: np.pad(v, 1.5),
    lambda m: np.linalg.inv(m),
    lambda half: np.linalg.inv(half[:, :4]),
    lambda v, square: np.linalg.solve(square, v),
    lambda v: np.linalg.det(v),
    lambda t: np.linalg.norm(t, 2),
    lambda spd: linalg.cholesky(-spd),
    lambda v, holes: linalg.solve(holes[:, :4], v[:4]),
    lambda m: np.fft.fft(m, 0),
    lambda m: np.fft.rfft(m * 1j),
    lambda m: np.fft.fft(m, norm="x"),
    lambda v, knots, m: np.interp(m, knots, v[:3]),
    lambda v: np.gradient(v[:1]),
    lambda v: np.quantile(v, 2),
    lambda v, m: np.average(m, weights=v),
    lambda v: np.average(v, weights=v * 0),
    lambda m, i: m[i > 0],
    lambda m, mask: m[mask] + m[~mask],
    lambda m, mask: assigned(m, mask, m),
    lambda small, mask: assigned(small, mask, 300),
    lambda small, mask: assigned(small, mask, nan),
    lambda m, i: assigned(m, i[:2], m[:3]),
    lambda m, counts: m[counts],
    lambda i, empty: empty[i],
    lambda m: np.take(m, 20),
    lambda v, m: np.take(m, v),
    lambda m, i: np.take_along_axis(m, i, 0),
    lambda i: np.bincount(i),
    lambda v: np.bincount(v),
    lambda v, w: np.cross(v, w),
    lambda scalar: np.sort(scalar),
    lambda v: np.trace(v),
    lambda t: np.diag(t),
]


def arguments(case):
    scalars = {"two": 2, "number": 0.5, "scalar": np.float32(2.5)}
    named = inputs() | scalars | {"zero_d": np.array(1.5), "one": np.ones((1, 1))}
    return [named[name] for name in inspect.signature(case).parameters]


def line_of(case):
    return f"line{case.__code__.co_firstlineno}"


@pytest.mark.parametrize("backend", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", ACCEPTED, ids=line_of)
def test_unusual_arguments(case, backend):
    ours, theirs = arguments(case), arguments(case)

    got, want = fusejit.jit(case, backend=backend, strict=True)(*ours), case(*theirs)

    assert_same((got, ours), (want, theirs), slack=3)
    assert_same_layout(got, ours, want, theirs)


@pytest.mark.parametrize("case", [lambda x, n: np.where(x > 0, x, n), lambda x, n: np.clip(x, 0, n)])
def test_an_int_too_large_for_the_array_follows_the_installed_numpy(case):
    def outcome(function):
        try:
            return function(np.array([-3, 5], np.int8), 300).tolist()
        except OverflowError:
            return "overflow"

    assert outcome(fusejit.jit(case, strict=True)) == outcome(case)


@pytest.mark.parametrize("case", REJECTED, ids=line_of)
def test_bad_arguments_raise_numpys_error(case):
    with pytest.raises((ValueError, TypeError, IndexError, ArithmeticError)) as numpys:
        case(*arguments(case))
    # `jit` could hide a wrong error by running the plain function. `grad` has none to fall back on.
    with pytest.raises(numpys.type):
        fusejit.grad(lambda x, args: (case(*args), x)[1])(1.0, arguments(case))


@pytest.mark.parametrize("length", [1000, 1001])
def test_order_statistics_of_long_rows(length, rng):
    def f(x):
        return np.median(x, 1), np.percentile(x, [0, 2.5, 70, 100], 1), np.quantile(x[0], 0.3)

    x = rng.standard_normal((3, length))
    x[2, 5] = np.nan

    for got, want in zip(fusejit.jit(f, strict=True)(x), f(x), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-13, strict=True)
    middle = np.argsort(x[0])[(length - 1) // 2 : length // 2 + 1]
    np.testing.assert_array_equal(
        fusejit.grad(np.median)(x[0]), np.isin(np.arange(length), middle) / len(middle)
    )
