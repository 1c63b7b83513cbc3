"""Whole jobs in plain NumPy, written as their fields write them.

WORKLOADS: (function, make_args, argument to differentiate or None). make_args is seeded.
"""

import numpy as np
from scipy import linalg, special
from scipy.spatial import distance
from scipy.special import expit, gammaln, ndtr


# ---- finance: Black-Scholes book; the gradient is the per-option vega -----------------
def bs_price(S, K, T, r, sigma, is_call):
    sqrtT = np.sqrt(T)
    d1 = (np.log(S / K) + (r + 0.5 * sigma**2) * T) / (sigma * sqrtT)
    d2 = d1 - sigma * sqrtT
    disc = K * np.exp(-r * T)
    call = S * ndtr(d1) - disc * ndtr(d2)
    put = disc * ndtr(-d2) - S * ndtr(-d1)
    return np.where(is_call, call, put)


def book_value(S, K, T, r, sigma, is_call, qty):
    return np.sum(qty * bs_price(S, K, T, r, sigma, is_call))


def _book_args(n=20_000):
    g = np.random.default_rng(0)
    return (
        g.uniform(80, 120, n),
        g.uniform(80, 120, n),
        g.uniform(0.1, 2, n),
        0.03,
        g.uniform(0.1, 0.5, n),
        g.random(n) < 0.5,
        g.integers(-10, 11, n),
    )


# ---- finance: implied volatility by Newton, stops on convergence ----------------------
def implied_vol(price, S, K, T, r, tol=1e-10, max_iter=50):
    sigma = np.full_like(price, 0.3)
    for _ in range(max_iter):
        d1 = (np.log(S / K) + (r + 0.5 * sigma**2) * T) / (sigma * np.sqrt(T))
        d2 = d1 - sigma * np.sqrt(T)
        diff = S * ndtr(d1) - K * np.exp(-r * T) * ndtr(d2) - price
        if np.max(np.abs(diff)) < tol:
            break
        vega = S * np.sqrt(T) * np.exp(-0.5 * d1**2) / np.sqrt(2 * np.pi)
        sigma -= diff / vega
    return sigma


def _iv_args(n=5_000):
    g = np.random.default_rng(1)
    K, T = g.uniform(90, 110, n), g.uniform(0.5, 2, n)
    return bs_price(100.0, K, T, 0.03, g.uniform(0.15, 0.45, n), True), 100.0, K, T, 0.03


# ---- statistics: zero-inflated negative-binomial GLM, for scipy.optimize --------------
def zinb_nll(params, X, y):
    params = np.asarray(params, dtype=float)
    beta, alpha, pi = params[:-2], np.exp(params[-2]), expit(params[-1])
    mu = np.exp(X @ beta)
    size = 1.0 / alpha
    p = size / (size + mu)
    ll = gammaln(y + size) - gammaln(size) - gammaln(y + 1) + size * np.log(p) + special.xlog1py(y, -p)
    zero = y == 0
    total = np.log(pi + (1 - pi) * np.exp(ll[zero])).sum() + (np.log1p(-pi) + ll[~zero]).sum()
    return -total / len(y)


def _zinb_args(n=5_000, k=6):
    g = np.random.default_rng(2)
    X = np.column_stack([np.ones(n), g.normal(size=(n, k - 1))])
    mu = np.exp(X @ g.normal(0.2, 0.2, k))
    y = g.negative_binomial(2, 2 / (2 + mu)) * (g.random(n) > 0.2)
    return g.normal(0, 0.1, k + 2), X, y


# ---- econometrics: GARCH(1,1) ---------------------------------------------------------
def garch_nll(params, returns):
    mu, omega, alpha, beta = params
    if alpha + beta >= 1:
        return 1e10
    eps = returns - mu
    T = len(eps)
    sigma2 = np.zeros(T)
    sigma2[0] = np.var(eps)
    for t in range(1, T):
        sigma2[t] = omega + alpha * eps[t - 1] ** 2 + beta * sigma2[t - 1]
    return 0.5 * np.sum(np.log(2 * np.pi) + np.log(sigma2) + eps**2 / sigma2)


def _garch_args(T=1_000):
    return np.array([0.01, 0.05, 0.1, 0.85]), np.random.default_rng(4).standard_t(6, T)


# ---- machine learning: one float32 transformer block, parameters in a dict ------------
def layer_norm(x, g, b, eps=1e-5):
    return g * (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) + b


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def softmax(x):
    e = np.exp(x - np.max(x, axis=-1, keepdims=True))
    e /= e.sum(axis=-1, keepdims=True)
    return e


def transformer_loss(p, tokens, targets, n_head=4):
    B, T = tokens.shape
    x = p["wte"][tokens] + p["wpe"][:T]
    C = x.shape[-1]
    q, k, v = (
        a.reshape(B, T, n_head, C // n_head).transpose(0, 2, 1, 3)
        for a in np.split(layer_norm(x, p["g1"], p["b1"]) @ p["qkv"], 3, axis=-1)
    )
    att = q @ k.swapaxes(-1, -2) / (C // n_head) ** 0.5
    att = softmax(np.where(np.tril(np.ones((T, T), dtype=bool)), att, -np.inf))
    x = x + (att @ v).transpose(0, 2, 1, 3).reshape(B, T, C) @ p["proj"]
    x = x + gelu(layer_norm(x, p["g2"], p["b2"]) @ p["fc"]) @ p["out"]
    probs = softmax(x @ p["wte"].T).reshape(B * T, -1)
    return -np.mean(np.log(probs[np.arange(B * T), targets.ravel()]))


def _transformer_args(B=4, T=16, C=32, V=50):
    g = np.random.default_rng(5)
    shapes = {"wte": (V, C), "wpe": (T, C), "qkv": (C, 3 * C), "proj": (C, C), "fc": (C, 4 * C)}
    shapes |= {"out": (4 * C, C), "b1": (C,), "b2": (C,)}
    p = {k: g.normal(0, 0.1, s).astype(np.float32) for k, s in shapes.items()}
    p.update(g1=np.ones(C, np.float32), g2=np.ones(C, np.float32))
    return p, g.integers(V, size=(B, T)), g.integers(V, size=(B, T))


# ---- imaging: smoothed total-variation denoising objective ----------------------------
def tv_objective(x, noisy, lam, eps=1e-3):
    u = x.reshape(noisy.shape)
    gx = np.diff(u, axis=1, append=u[:, -1:])
    gy = np.roll(u, -1, axis=0) - u
    gy[-1, :] = 0
    return 0.5 * np.linalg.norm(u - noisy) ** 2 + lam * np.sqrt(gx**2 + gy**2 + eps**2).sum()


def _tv_args(n=128):
    img = np.zeros((n, n))
    img[n // 4 : -n // 4, n // 4 : -n // 4] = 1
    noisy = img + np.random.default_rng(7).normal(0, 0.1, img.shape)
    return noisy.ravel().copy(), noisy, 0.1  # starts at the data: norm(0), as everyone does


# ---- geophysics: 2-D acoustic wave, updates its arguments, records a seismogram -------
def laplacian(u, dx):
    lap = np.zeros(u.shape)
    lap[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]) / dx**2
    return lap


def wave_fd(u, u_old, c, wavelet, dt, dx):
    nz, nx = u.shape
    seis = np.empty((len(wavelet), nx))
    for it, s in enumerate(wavelet):
        u_new = 2 * u - u_old + (c * dt) ** 2 * laplacian(u, dx)
        u_new[nz // 2, nx // 2] += s * dt**2
        u_new[0, :] = u_new[1, :]
        u_old[:] = u
        u[:] = u_new
        seis[it] = u[nz // 2 - 8]
    return seis


def _wave_args(n=64, nt=60, dt=1e-3):
    a = (np.pi * 40 * (np.arange(nt) * dt - 0.025)) ** 2
    c = 2000 + 200 * np.random.default_rng(8).random((n, n))
    return np.zeros((n, n)), np.zeros((n, n)), c, 1e6 * (1 - 2 * a) * np.exp(-a), dt, 5.0


# ---- GIS: nearest station by great-circle distance ------------------------------------
EARTH_RADIUS_KM = 6371.0088


def nearest_station(lat1, lon1, lat2, lon2):
    lat1, lon1, lat2, lon2 = map(np.radians, (lat1, lon1, lat2, lon2))
    dlat = lat2 - lat1[:, None]
    dlon = lon2 - lon1[:, None]
    a = np.sin(dlat / 2) ** 2 + np.cos(lat1)[:, None] * np.cos(lat2) * np.sin(dlon / 2) ** 2
    dist = 2 * EARTH_RADIUS_KM * np.arcsin(np.sqrt(np.clip(a, 0, 1)))
    return dist.argmin(axis=1), dist.min(axis=1)


def _geo_args(n=500, m=200):
    g = np.random.default_rng(10)
    return g.uniform(-80, 80, n), g.uniform(-180, 180, n), g.uniform(-80, 80, m), g.uniform(-180, 180, m)


# ---- optics: phase retrieval, real loss through complex FFTs --------------------------
def phase_retrieval_loss(phase, aperture, measured, z, wavelength, dx):
    n = phase.shape[0]
    fx = np.fft.fftfreq(n, d=dx)
    FX, FY = np.meshgrid(fx, fx)
    H = np.exp(-1j * np.pi * wavelength * z * (FX**2 + FY**2))
    field = np.fft.ifft2(np.fft.fft2(aperture * np.exp(1j * phase)) * H)
    return np.mean((np.abs(field) ** 2 - measured) ** 2)


def _optics_args(n=64):
    g = np.random.default_rng(13)
    yy, xx = np.mgrid[-1 : 1 : n * 1j, -1 : 1 : n * 1j]
    return g.normal(0, 0.3, (n, n)), 1.0 * (xx**2 + yy**2 < 0.6), g.random((n, n)), 5e-3, 633e-9, 1e-5


# ---- engineering: fit a conductivity field through explicit steps of the heat equation --
def heat_misfit(log_k, u0, observed, dt, steps):
    k = np.exp(log_k)
    u = u0.copy()
    for _ in range(steps):
        p = np.pad(u, 1, mode="edge")
        u += dt * k * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u)
        u[0, :], u[-1, :] = 1.0, 0.0
    ky, kx = np.gradient(log_k)
    return np.nanmean((u - observed) ** 2) + 1e-2 * np.mean(kx**2 + ky**2)


def _heat_args(n=96, steps=20):
    g = np.random.default_rng(14)
    observed = np.where(g.random((n, n)) < 0.3, np.nan, g.random((n, n)))
    return g.normal(0, 0.1, (n, n)), g.random((n, n)), observed, 0.1, steps


# ---- astronomy: leapfrog n-body; the loss is the final spread plus angular momentum -----
def accelerations(pos, mass, G=1.0):
    d = pos[np.newaxis, :, :] - pos[:, np.newaxis, :]
    r = np.linalg.norm(d, axis=-1)
    np.fill_diagonal(r, np.inf)
    return G * np.einsum("ijk,ij,j->ik", d, r**-3, mass)


def nbody_loss(vel, pos, mass, dt, steps):
    pos, vel = pos.copy(), vel.copy()
    for _ in range(steps):
        vel += 0.5 * dt * accelerations(pos, mass)
        pos += dt * vel
        vel += 0.5 * dt * accelerations(pos, mass)
    centre = np.average(pos, axis=0, weights=mass)
    spin = np.sum(mass[:, None] * np.cross(pos - centre, vel), axis=0)
    i, j = np.triu_indices(len(mass), k=1)
    potential = -np.sum(mass[i] * mass[j] / np.linalg.norm(pos[i] - pos[j], axis=1))
    return potential + spin @ spin


def _nbody_args(n=100, steps=5):
    g = np.random.default_rng(15)
    return g.normal(0, 0.1, (n, 3)), g.normal(0, 2, (n, 3)), g.uniform(0.5, 1.5, n) / n, 0.01, steps


# ---- statistics: Gaussian mixture with full covariances; its likelihood and one EM step --
def log_densities(X, means, chols):
    out = np.empty((len(X), len(means)))
    for k, (mu, L) in enumerate(zip(means, chols, strict=True)):
        z = linalg.solve_triangular(L, (X - mu).T, lower=True)
        out[:, k] = -0.5 * (np.sum(z**2, axis=0) + X.shape[1] * np.log(2 * np.pi)) - np.log(np.diag(L)).sum()
    return out


def mixture_nll(p, X):
    covs = p["factors"] @ np.swapaxes(p["factors"], 1, 2) + 0.1 * np.eye(X.shape[1])
    joint = log_densities(X, p["means"], np.linalg.cholesky(covs)) + special.log_softmax(p["logits"])
    return -special.logsumexp(joint, axis=1).mean()


def _mixture_args(n=2_000, k=4, d=3):
    g = np.random.default_rng(16)
    p = {"logits": g.normal(size=k), "means": g.normal(size=(k, d)), "factors": g.normal(size=(k, d, d))}
    return p, g.normal(0, 2, (n, d))


def em_step(p, X):
    chols = np.linalg.cholesky(
        np.einsum("kij,klj->kil", p["factors"], p["factors"]) + 0.1 * np.eye(X.shape[1])
    )
    resp = special.softmax(log_densities(X, p["means"], chols) + p["logits"], axis=1)
    counts = resp.sum(axis=0)
    means = resp.T @ X / counts[:, None]
    covs = np.array([np.cov(X.T, aweights=resp[:, k], ddof=0) for k in range(len(counts))])
    return counts / len(X), means, covs, np.bincount(resp.argmax(axis=1), minlength=len(counts))


# ---- ecology: Lotka-Volterra by Runge-Kutta, compared with counts at irregular times -----
def predator_prey(state, a, b, c, d):
    x, y = state
    return np.array([a * x - b * x * y, d * x * y - c * y])


def ode_misfit(log_rates, state, times, counts, dt, steps):
    rates = np.exp(log_rates)
    path = [state]
    for _ in range(steps):
        k1 = predator_prey(state, *rates)
        k2 = predator_prey(state + dt / 2 * k1, *rates)
        k3 = predator_prey(state + dt / 2 * k2, *rates)
        k4 = predator_prey(state + dt * k3, *rates)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        path.append(state)
    path, grid = np.vstack(path), np.linspace(0, dt * steps, steps + 1)
    model = np.column_stack([np.interp(times, grid, species) for species in path.T])
    return np.sum((np.log(model) - np.log(counts)) ** 2)


def _ode_args(steps=50):
    g = np.random.default_rng(17)
    times = np.sort(g.uniform(0, 0.05 * steps, 20))
    return np.log([1.1, 0.4, 0.5, 0.2]), np.array([3.0, 2.0]), times, g.uniform(1, 5, (20, 2)), 0.05, steps


# ---- imaging: sRGB to CIELAB and to hue; the loss is the mean colour difference -----------
RGB_TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def rgb_to_lab(rgb):
    linear = rgb.copy()
    bright = linear > 0.04045
    linear[bright] = ((linear[bright] + 0.055) / 1.055) ** 2.4
    linear[~bright] /= 12.92
    xyz = linear @ RGB_TO_XYZ.T / RGB_TO_XYZ.sum(axis=1)
    fx, fy, fz = np.moveaxis(np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116), -1, 0)
    return np.stack([116 * fy - 16, 500 * (fx - fy), 200 * (fy - fz)], axis=-1)


def hue(rgb):
    top, spread = rgb.max(-1), np.ptp(rgb, axis=-1)
    h = np.zeros(rgb.shape[:-1])
    for k in range(3):
        here = (rgb[..., k] == top) & (spread > 0)
        h[here] = 2 * k + (rgb[here, (k + 1) % 3] - rgb[here, (k + 2) % 3]) / spread[here]
    return h / 6 % 1


def colour_loss(rgb, target):
    delta_e = np.linalg.norm(rgb_to_lab(rgb) - rgb_to_lab(target), axis=-1)
    return delta_e.mean() + np.mean(1 - np.cos(2 * np.pi * (hue(rgb) - hue(target))))


def _colour_args(n=128):
    g = np.random.default_rng(18)
    return g.random((n, n, 3)), g.random((n, n, 3))


# ---- machine learning: marginal likelihood of a Gaussian process with a Matern kernel -----
def gp_nll(theta, X, y):
    amplitude, noise, scales = np.exp(theta[0]), np.exp(theta[1]), np.exp(theta[2:])
    r = np.sqrt(3) * distance.cdist(X / scales, X / scales)
    K = amplitude * (1 + r) * np.exp(-r)
    K[np.diag_indices_from(K)] += noise
    factor = linalg.cho_factor(K, lower=True)
    alpha = linalg.cho_solve(factor, y)
    return 0.5 * y.dot(alpha) + np.log(factor[0].diagonal()).sum() + len(y) / 2 * np.log(2 * np.pi)


def _gp_args(n=200, d=3):
    g = np.random.default_rng(19)
    X = g.normal(size=(n, d))
    return np.r_[0.0, -2.0, np.zeros(d)], X, np.sin(X.sum(axis=1)) + g.normal(0, 0.1, n)


WORKLOADS = {
    "black_scholes": (book_value, _book_args, 4),
    "implied_vol": (implied_vol, _iv_args, None),
    "zinb_glm": (zinb_nll, _zinb_args, 0),
    "garch": (garch_nll, _garch_args, 0),
    "transformer": (transformer_loss, _transformer_args, 0),
    "tv_denoise": (tv_objective, _tv_args, 0),
    "wave_fd": (wave_fd, _wave_args, None),
    "haversine": (nearest_station, _geo_args, None),
    "phase_retrieval": (phase_retrieval_loss, _optics_args, 0),
    "heat_fit": (heat_misfit, _heat_args, 0),
    "nbody": (nbody_loss, _nbody_args, 0),
    "mixture": (mixture_nll, _mixture_args, 0),
    "em_step": (em_step, _mixture_args, None),
    "ode_fit": (ode_misfit, _ode_args, 0),
    "colour": (colour_loss, _colour_args, 0),
    "gaussian_process": (gp_nll, _gp_args, 0),
}
