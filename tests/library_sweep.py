"""Numeric functions of other libraries, as a user would call them. Each is a function of `x`."""

import importlib

import numpy as np

_rng = np.random.default_rng(100)
DATA = {
    "y": _rng.uniform(0.1, 0.9, 24),
    "t": np.linspace(0.0, 2.0, 24),
    "labels": np.arange(24) % 2,
    "design": np.column_stack([np.ones(24), _rng.normal(size=(24, 2))]),
    "table": _rng.uniform(0.1, 0.9, (8, 3)),
    "picture": _rng.uniform(0.1, 0.9, (12, 12)),
    "np": np,
}
SHAPES = {"x": (24,), "rows": (8, 3), "square": (4, 4), "grey": (12, 12), "rgb": (6, 6, 3)}

# Under each module, calls whose one traced argument is named in SHAPES.
CALLS = """
scipy.optimize: rosen(x); rosen_der(x); rosen_hess(x); rosen_hess_prod(x, y)
scipy.stats: zscore(x); skew(x); kurtosis(x); entropy(x, y); gmean(x); hmean(x); sem(x); variation(x)
scipy.stats: moment(x, 3); iqr(x); trim_mean(x, 0.1); median_abs_deviation(x); circmean(x); pearsonr(x, y)[0]
scipy.stats: ttest_ind(x, y).statistic; rankdata(x); boxcox(x, 0.5); yeojohnson(x, 0.5); gstd(x)
scipy.stats: wasserstein_distance(x, y); differential_entropy(x); linregress(t, x).slope
scipy.stats: expon.cdf(x, scale=2); gamma.sf(x, 2.5); weibull_min.ppf(x, 1.5); norm.ppf(x)
scipy.stats: pareto.logpdf(x + 1, 3)
scipy.stats: rayleigh.pdf(x); skewnorm.logpdf(x, 2); truncnorm.logpdf(x, 0, 2)
scipy.stats: dirichlet.logpdf(x / x.sum(), y)
scipy.integrate: simpson(x, x=t); cumulative_simpson(x, x=t); romb(x[:17])
scipy.signal: hilbert(x); detrend(x); savgol_filter(x, 5, 2); periodogram(x)[1]; welch(x, nperseg=8)[1]
scipy.signal: resample(x, 12); sawtooth(x); chirp(x, 1, 2, 3); gausspulse(x, fc=1)
scipy.spatial.distance: cosine(x, y); euclidean(x, y); minkowski(x, y, 3); correlation(x, y); braycurtis(x, y)
scipy.spatial.distance: canberra(x, y); jensenshannon(x, y); mahalanobis(x[:3], y[:3], np.eye(3))
scipy.linalg: norm(square); pinv(square); circulant(x); hankel(x); khatri_rao(rows, table); polar(square)[0]
scipy.special: sinc(x); comb(10 * x + 3, 2); kl_div(x, y)
scipy.ndimage: center_of_mass(grey); median_filter(grey, 3)
scipy.interpolate: barycentric_interpolate(t[:5], x[:5], 0.1)
scipy.cluster.vq: whiten(rows)
sklearn.metrics: mean_squared_error(y, x); mean_absolute_error(y, x); r2_score(y, x); log_loss(labels, x)
sklearn.metrics: explained_variance_score(y, x); mean_pinball_loss(y, x); mean_poisson_deviance(y, x)
sklearn.metrics: brier_score_loss(labels, x); hinge_loss(labels, x); roc_auc_score(labels, x)
sklearn.metrics: median_absolute_error(y, x); mean_squared_log_error(y, x); max_error(y, x)
sklearn.metrics.pairwise: rbf_kernel(rows, table); cosine_similarity(rows, table)
sklearn.metrics.pairwise: polynomial_kernel(rows, table)
sklearn.metrics.pairwise: euclidean_distances(rows, table); manhattan_distances(rows, table)
sklearn.metrics.pairwise: sigmoid_kernel(rows)
sklearn.preprocessing: scale(rows); normalize(rows); minmax_scale(rows); robust_scale(rows)
sklearn.covariance: empirical_covariance(rows); shrunk_covariance(square); ledoit_wolf_shrinkage(rows)
sklearn.utils.extmath: softmax(rows); row_norms(rows)
skimage.color: rgb2gray(rgb); rgb2xyz(rgb); rgb2lab(rgb); rgb2hsv(rgb); rgb2ycbcr(rgb)
skimage.color: deltaE_cie76(rgb, rgb[::-1])
skimage.filters: gaussian(grey, 1.0); sobel(grey); laplace(grey); unsharp_mask(grey); threshold_otsu(grey)
skimage.exposure: adjust_gamma(grey, 0.5); adjust_sigmoid(grey); rescale_intensity(grey)
skimage.metrics: mean_squared_error(picture, grey); peak_signal_noise_ratio(picture, grey, data_range=1)
skimage.metrics: structural_similarity(picture, grey, data_range=1); normalized_root_mse(picture, grey)
skimage.transform: integral_image(grey); downscale_local_mean(grey, (2, 2)); resize(grey, (6, 6))
skimage.measure: moments(grey)
skimage.util: invert(grey)
statsmodels.tools.eval_measures: rmse(x, y); meanabs(x, y); bias(x, y); vare(x, y)
statsmodels.tsa.stattools: acf(x, nlags=4); acovf(x); ccf(x, y); pacf(x, nlags=3)
statsmodels.stats.stattools: durbin_watson(x); jarque_bera(x)[0]; robust_skewness(x)[0]
statsmodels.tsa.tsatools: detrend(x); lagmat(x, 2)
statsmodels.robust.scale: mad(x)
statsmodels.stats.moment_helpers: cov2corr(square @ square.T)
statsmodels.regression.linear_model: yule_walker(x, 2)[0]
statsmodels.tsa.filters.hp_filter: hpfilter(x)[1]
"""
# Their source reaches compiled code, so a gradient may be refused.
MAY_LACK_GRADIENT = (
    *("detrend", "savgol_filter", "euclidean", "pinv", "polar", "comb", "median_filter"),
    *("barycentric_interpolate", "robust_scale", "resize"),
)
CASES = [
    (module, call)
    for module, calls in (line.split(": ") for line in CALLS.strip().splitlines())
    for call in calls.split("; ")
]


def build(module, call):
    """The function, and a maker of its argument."""
    name = call.partition("(")[0].partition(".")[0]
    used = compile(call, "<sweep>", "eval").co_names
    (parameter,) = [each for each in SHAPES if each in used]
    scope = {**DATA, name: getattr(importlib.import_module(module), name)}
    argument = lambda seed: np.random.default_rng(seed).uniform(0.1, 0.9, SHAPES[parameter])
    return eval(f"lambda {parameter}: {call}", scope), argument
