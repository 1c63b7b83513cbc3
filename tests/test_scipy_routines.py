"""The compiled parts of SciPy: values as SciPy's, and gradients against differences of the plain function."""

import numpy as np
import pytest
from differences import assert_close, assert_compiles, assert_composes, assert_gradient, differences
from scipy import fft, linalg, ndimage, signal, special
from scipy import interpolate as ip

import fusejit

X = np.array([0.31, 1.27, 0.74, 1.93, 0.52, 1.08, 1.61, 0.89, 1.45])
KNOTS = np.array([0.0, 0.2, 0.45, 0.8, 1.0, 1.3, 1.5, 1.8, 2.1])
Y = np.sin(3 * KNOTS)
TABLE = np.cos(np.outer(KNOTS, KNOTS[:5] + 1))
SOS = signal.butter(4, 0.3, output="sos")


def flat(*results):
    parts = [np.ravel(result) for result in results]
    return np.concatenate([part.real + 0.7 * part.imag for part in parts])


def matrix(x):
    return x.reshape(3, 3) ** 2 + np.array([[0.0, 1, 0], [0, 0, 2], [3, 0, 0]])


def positive(x):
    return matrix(x) @ matrix(x).T + np.eye(3)


def twisted(x):
    return matrix(x) + 1j * x.reshape(3, 3).T


def tall(x):
    return np.vstack([matrix(x), x[::3]])


def unsigned(values, vectors):
    """LAPACK may turn a vector round between two close matrices, which differences cannot follow."""
    return values, vectors * vectors[0]


def resampled(order, mode):
    def function(x):
        points = np.stack([x * 3.1 - 1.7, x[::-1] * 2.3 - 0.9])
        return ndimage.map_coordinates(tall(x), points, order=order, mode=mode, cval=x[0])

    return function


OUTSIDE = {
    "CubicSpline": ip.CubicSpline(KNOTS, Y),
    "periodic": ip.CubicSpline(KNOTS / 2, np.r_[Y[:-1], 0], bc_type="periodic"),
    "along an axis": ip.CubicSpline(KNOTS, TABLE.T, axis=1),
    "Pchip": ip.PchipInterpolator(KNOTS, Y),
    "Akima": ip.Akima1DInterpolator(KNOTS, Y),
    "BSpline": ip.make_interp_spline(KNOTS * 0.7, TABLE, k=5),
    "UnivariateSpline": ip.UnivariateSpline(KNOTS * 0.7, Y, s=0.01, ext=3),
    "interp1d": ip.interp1d(KNOTS, Y),
    "filled": ip.interp1d(KNOTS[2:7], TABLE, bounds_error=False, fill_value=(1.0, 2.0)),
    "extrapolated": ip.interp1d(KNOTS / 2, Y, fill_value="extrapolate"),
    "cubic interp1d": ip.interp1d(KNOTS, TABLE, "cubic", axis=0),
}
GRID = ip.RegularGridInterpolator((KNOTS, 2 * KNOTS[:5]), TABLE, bounds_error=False, fill_value=0.5)
TCK = ip.splrep(KNOTS, Y)
CASES = {
    "lu": lambda x: flat(*[linalg.lu_solve(linalg.lu_factor(matrix(x)), x[:3], t) for t in (0, 1)]),
    "complex lu": lambda x: flat(
        *[linalg.lu_solve(linalg.lu_factor(twisted(x)), matrix(x), t) for t in range(3)]
    ),
    "lu factors": lambda x: flat(*linalg.lu_factor(matrix(x))),
    "solve_banded": lambda x: linalg.solve_banded((1, 1), np.stack([x, 4 + x**2, -x]), np.sin(x)),
    "wide bands": lambda x: flat(
        linalg.solve_banded((2, 1), np.stack([x, 4j + x, -x, x**2]), np.outer(x, x[:2]))
    ),
    "sqrtm": lambda x: flat(linalg.sqrtm(matrix(x) + 5 * np.eye(3)), linalg.sqrtm(twisted(x))),
    "sylvester": lambda x: flat(linalg.solve_sylvester(twisted(x), positive(x)[:2, :2], matrix(x)[:, :2])),
    "lyapunov": lambda x: flat(linalg.solve_continuous_lyapunov(matrix(x), positive(x))),
    "eigh": lambda x: flat(*unsigned(*linalg.eigh(matrix(x))), linalg.eigvalsh(twisted(x), lower=False)),
    "general eigh": lambda x: flat(
        *unsigned(*linalg.eigh(matrix(x), positive(x))),
        *unsigned(*linalg.eigh(matrix(x), subset_by_index=[0, 1])),
    ),
    "eig": lambda x: flat(linalg.eigvals(matrix(x)), *linalg.eig(positive(x))),
    "svd": lambda x: flat(*linalg.svd(tall(x), full_matrices=False), linalg.svdvals(matrix(x))),
    "qr": lambda x: flat(*linalg.qr(tall(x), mode="economic"), *linalg.qr(matrix(x))),
    "least squares": lambda x: flat(linalg.pinv(tall(x)), *linalg.lstsq(tall(x), x[:4])),
    "symmetric solve": lambda x: flat(*[linalg.solve(twisted(x), x[:3], assume_a=a) for a in ("sym", "her")]),
    "lfilter": lambda x: signal.lfilter(x[:3], [2.0, x[0], -0.3 * x[4]], np.sin(x)),
    "lfilter of columns": lambda x: flat(signal.lfilter([1, 1j * x[0]], [1, -0.5j * x[1]], tall(x), axis=0)),
    "lfilter with a state": lambda x: flat(
        *signal.lfilter(x[:2], [2.0, x[0], 0.2, x[2]], x, zi=x[3:6]),
        *signal.lfilter(x[:4], 2.0, x[:2], zi=x[:3]),
    ),
    "sosfilt": lambda x: flat(
        signal.sosfilt(SOS, x), *signal.sosfilt(SOS, tall(x), 0, np.resize(x, (2, 2, 3)))
    ),
    "filtfilt": lambda x: flat(
        signal.filtfilt([0.3, x[0]], [1, -0.4], x), signal.sosfiltfilt(SOS, np.tile(x, 2))
    ),
    "convolve": lambda x: flat(
        *[
            f(a, b, mode)
            for f in (signal.convolve, signal.correlate)
            for a, b in ((x, x[:4]), (x[:2], 1j * x))
            for mode in ("full", "same", "valid")
        ]
    ),
    "convolve in a plane": lambda x: flat(
        *[
            f(tall(x), twisted(x)[:2, :2], mode)
            for f in (signal.convolve, signal.correlate)
            for mode in ("full", "same", "valid")
        ]
    ),
    "fftconvolve": lambda x: flat(
        signal.fftconvolve(x, x[:4], "same"), signal.convolve(x[:3], x, "valid", "fft")
    ),
    **{
        f.__name__: lambda x, f=f: flat(
            *[f(x, kind, norm=norm) for kind in (1, 2, 3, 4) for norm in (None, "ortho", "forward")]
        )
        for f in (fft.dct, fft.idct, fft.dst, fft.idst)
    },
    "dctn": lambda x: flat(
        fft.dctn(tall(x)), fft.idstn(twisted(x), s=(2, 5)), fft.idctn(tall(x), axes=0), fft.dstn(x)
    ),
    **{
        f"map_coordinates {mode} {order}": resampled(order, mode)
        for mode in ("constant", "nearest", "mirror", "reflect", "grid-wrap", "grid-constant")
        for order in ((0, 1, 2, 3) if mode == "constant" else (1, 3))
    },
    "wofz": lambda x: flat(
        special.wofz(x + 1j * x[::-1] - 1j), special.wofz(x), 60 * special.wofz(60 * x + 1j)
    ),
    "voigt_profile": lambda x: flat(
        special.voigt_profile(x, x[0], x[1]), special.voigt_profile(x, x[0] / 70, x[1])
    ),
    "lambertw": lambda x: flat(
        special.lambertw(x), special.lambertw(-x / 10, -1), special.lambertw(1j * x, k=2)
    ),
    "betainc": lambda x: flat(special.betainc(x, x[::-1] * 3, x / 2), special.betainc(90 * x, 100, 0.5)),
    "rgamma": lambda x: flat(special.rgamma(3 * x - 3.5), special.rgamma(x - X - 2)),
    "bessel": lambda x: flat(
        special.ive(1.5, x),
        special.ive(2, -x),
        special.kve(0.5, x),
        special.yn(0, x),
        special.yn(2, x + 1),
        special.kn(0, x),
    ),
    "complex erf": lambda x: flat(
        *[f(x - 0.3j * x[::-1]) for f in (special.erf, special.erfc, special.erfcx)], special.erfi(x / 2)
    ),
    **{f"outside {name}": lambda x, f=f: flat(f(x.reshape(3, 3)), f(x[0])) for name, f in OUTSIDE.items()},
    "spline derivatives": lambda x: flat(
        *[OUTSIDE[name](x, nu) for name in ("CubicSpline", "BSpline") for nu in (1, 2)],
        OUTSIDE["Pchip"].derivative()(x),
    ),
    "splev": lambda x: flat(ip.splev(x, TCK), ip.splev(2 * x, TCK, der=1, ext=1)),
    "grid": lambda x: flat(GRID(x[:8].reshape(4, 2) * 1.3), GRID((x, x[0])), GRID(x[:2])),
    "constant spline": lambda x: ip.CubicSpline(KNOTS, Y)(x) + ip.interp1d([0, 1, 2], [1, 0, 3])(x),
    "fitted CubicSpline": lambda x: flat(
        ip.CubicSpline(KNOTS, x)(x), ip.CubicSpline(KNOTS[:3], tall(x), 1, "natural")(x / 4)
    ),
    "fitted interp1d": lambda x: flat(
        ip.interp1d(x, np.sin(x))(KNOTS[2:7]), ip.interp1d(KNOTS, np.outer(x[:2], x), "cubic")(x)
    ),
    "fitted B-splines": lambda x: flat(
        ip.make_interp_spline(KNOTS, x)(x), ip.InterpolatedUnivariateSpline(KNOTS, x)(x)
    ),
    "coefficients": lambda x: flat(ip.BSpline(TCK[0], x, 3)(x), ip.PPoly(tall(x), KNOTS[:4])(x / 3)),
    "values on a grid": lambda x: ip.RegularGridInterpolator((KNOTS[::4], KNOTS[::4]), matrix(x))(
        x[:8].reshape(4, 2)
    ),
}
QUICK = (
    "lu",
    "solve_banded",
    "lfilter",
    "voigt_profile",
    "map_coordinates constant 1",
    "outside CubicSpline",
)


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_values_and_gradients_with_no_trace_on_each_call(name):
    assert_compiles(CASES[name], X)
    assert_gradient(CASES[name], X)
    assert_close(
        fusejit.grad(lambda x: CASES[name](x).sum(), backend="numpy")(X),
        differences(CASES[name], X).sum(0),
        1e-6,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["lu", "solve_banded", "sylvester", "eigh", "lfilter", "wofz", "outside BSpline"]
)
def test_composes_with_every_transformation(name):
    assert_composes(CASES[name], X)


def test_the_slope_of_wofz_keeps_its_digits_far_out():
    slope = fusejit.grad(lambda x: special.wofz(x + 1j).imag)(1e7)
    assert slope == pytest.approx(-1e-14 / np.sqrt(np.pi), rel=1e-10, abs=0)


def test_an_outside_spline_may_be_edited_or_replaced():
    held = [ip.CubicSpline(KNOTS, Y)]
    plain = lambda x: held[0](x)
    compiled = fusejit.jit(plain, strict=True)
    edits = [
        lambda f: f.c.__imul__(2),
        lambda f: held.insert(0, ip.CubicSpline(KNOTS / 2, Y)),
        lambda f: setattr(f, "extrapolate", False),
    ]
    for edit in [*edits, lambda f: None]:
        for _ in range(3):
            np.testing.assert_allclose(compiled(X), plain(X), rtol=1e-13)
        edit(held[0])


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: OUTSIDE["interp1d"](x), ValueError),
        (lambda x: linalg.solve_banded((0, 0), x[None] - 3, x), np.linalg.LinAlgError),
        (lambda x: linalg.sqrtm(np.diag(2 - x)), fusejit.TraceError),
    ],
)
def test_an_error_comes_in_a_warm_call_too(function, error):
    gradient = fusejit.grad(lambda x: function(x).sum())
    for _ in range(2):
        gradient(X)
    with pytest.raises(error):
        gradient(np.full(9, 3.0))
