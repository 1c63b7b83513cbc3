"""Fit a mixture of two normal distributions to a million points: SciPy's optimiser, fusejit's gradient."""

import time
import timeit

import numpy as np
from scipy.optimize import minimize

import fusejit

POINTS = 1_000_000
TRUTH = {"share": 0.3, "mean 1": -1.0, "width 1": 0.5, "mean 2": 1.5, "width 2": 1.2}


def log_density(x, mean, log_width):
    z = (x - mean) * np.exp(-log_width)
    return -0.5 * z * z - log_width - 0.5 * np.log(2 * np.pi)


def negative_log_likelihood(theta, x):
    """Plain NumPy. `theta` holds the first component's log odds, then each one's mean and log width."""
    first = log_density(x, theta[1], theta[2]) - np.log1p(np.exp(-theta[0]))
    second = log_density(x, theta[3], theta[4]) - np.log1p(np.exp(theta[0]))
    return -np.mean(np.logaddexp(first, second))


def draw_points():
    rng = np.random.default_rng(0)
    first = rng.normal(TRUTH["mean 1"], TRUTH["width 1"], POINTS)
    second = rng.normal(TRUTH["mean 2"], TRUTH["width 2"], POINTS)
    return np.where(rng.random(POINTS) < TRUTH["share"], first, second)


def milliseconds(function, *args):
    return 1000 * np.median(timeit.repeat(lambda: function(*args), number=1, repeat=11))


def main():
    x = draw_points()
    guess = np.array([0.0, -2.0, 0.0, 2.0, 0.0])
    value_and_gradient = fusejit.value_and_grad(negative_log_likelihood)

    start = time.perf_counter()
    fit = minimize(value_and_gradient, guess, args=(x,), jac=True, method="L-BFGS-B")
    seconds = time.perf_counter() - start
    if not fit.success:
        raise SystemExit(f"The fit did not converge: {fit.message}")

    print("The kernels of the value and its gradient\n")
    print(fusejit.explain(value_and_gradient, fit.x, x))

    odds, mean_1, log_width_1, mean_2, log_width_2 = fit.x
    fitted = [1 / (1 + np.exp(-odds)), mean_1, np.exp(log_width_1), mean_2, np.exp(log_width_2)]
    print(
        f"\nFitted to {POINTS:,} points in {fit.nfev} evaluations and {seconds:.2f} s, compiling included\n"
    )
    print(f"{'':10}{'fitted':>8}{'true':>8}")
    for (name, truth), value in zip(TRUTH.items(), fitted, strict=True):
        print(f"{name:10}{value:8.3f}{truth:8.3f}")

    print("\nOne evaluation\n")
    plain = milliseconds(negative_log_likelihood, fit.x, x)
    print(f"{'NumPy, value':30}{plain:8.2f} ms")
    value_only = fusejit.jit(negative_log_likelihood, strict=True)
    for label, function in [("value", value_only), ("value and gradient", value_and_gradient)]:
        fused = milliseconds(function, fit.x, x)
        print(f"{'fusejit, ' + label:30}{fused:8.2f} ms   {plain / fused:.1f}x the speed of NumPy's value")


if __name__ == "__main__":
    main()
