"""SciPy's solvers, as written: their values, and derivatives against differences of the plain function."""

import math

import numpy as np
import pytest
from differences import assert_close, assert_compiles, assert_composes, assert_gradient, differences
from scipy import optimize
from scipy.integrate import odeint, quad, solve_ivp

import fusejit

P = np.array([1.3, 0.7, 2.1])
TIMES = np.linspace(0, 2, 5)
TIGHT = {"rtol": 1e-10, "atol": 1e-12}
ANOMALIES = np.linspace(0.3, 2.5, 4)


def system(x, p):
    return [x[0] ** 3 + p[0] * x[1] - p[2], np.sinh(x[1]) - p[1] * x[0]]


def predators(t, y, a, b):
    prey, hunters = y
    return [a * prey - prey * hunters, prey * hunters - b * hunters + 0.1 * np.sin(t)]


def checked_root(p):
    solution = optimize.root(system, [1, 1], args=(p,), tol=1e-12)
    if not solution.success:
        raise RuntimeError(solution.message)
    return solution.x + solution.fun


def full_fsolve(p):
    x, info, status, _ = optimize.fsolve(system, np.ones(2), (p,), full_output=True, xtol=1e-12)
    return x if status == 1 and info["nfev"] < 1000 else math.nan * x


def dosed(p):
    def slope(t, y):
        if t < 1:
            return p[1] - p[0] * y
        return -p[0] * y

    return solve_ivp(slope, (0, 2), p[2:], t_eval=TIMES, rtol=1e-12, atol=1e-13).y


def heat(p, method):
    slope = lambda t, u: p[0] * (np.roll(u, 1) - 2 * u + np.roll(u, -1)) - p[1] * u**3
    start = np.sin(p[2] * np.linspace(0, 3, 36))
    if method == "odeint":
        return odeint(slope, start, [0, 0.2, 0.5], tfirst=True, **TIGHT)[:, 3:5]
    return solve_ivp(slope, (0, 0.5), start, method, [0.2, 0.5], **TIGHT).y[3:5]


def thrown(p):
    def lands(t, y):
        return y[0] - 0.1 * p[2]

    lands.terminal, lands.direction = True, -1
    slope = lambda t, y: [y[1], -9.8 - p[1] * y[1]]
    return solve_ivp(slope, (0, 9), [1.0, p[0]], events=[lambda t, y: y[1], lands], **TIGHT)


def events(p):
    solution = thrown(p)
    return np.concatenate([*solution.t_events, solution.y_events[0][0], solution.y[:, -1], [solution.t[-1]]])


ROOTS = {
    "brentq": lambda p: optimize.brentq(lambda x: x**3 + p[0] * x - math.exp(p[1]), 0, 2 * p[2]),
    "bisect with args": lambda p: optimize.bisect(
        lambda x, a, b: np.cos(x) - a * b * x, 0, 2, (p[0], p[1]), 1e-14
    ),
    "newton": lambda p: optimize.newton(lambda x: x * x - p[0], p[2], lambda x: 2 * x, tol=1e-13),
    "newton of an array": lambda p: optimize.newton(
        lambda e: e - p[1] * np.sin(e) - ANOMALIES, ANOMALIES, tol=1e-13
    ),
    "root_scalar": lambda p: optimize.root_scalar(lambda x: x**3 - p[0], bracket=[0, 3]).root,
    "root": lambda p: optimize.root(system, [1, 1], args=(p,), tol=1e-12).x,
    "root by krylov": lambda p: (
        optimize.root(lambda x: np.array(system(x, p)), np.ones(2), method="krylov", tol=1e-13).x
    ),
    "fsolve": lambda p: optimize.fsolve(system, np.ones(2), p, xtol=1e-12),
    "fixed_point": lambda p: optimize.fixed_point(
        lambda x: np.sqrt(p[:2] / (x[::-1] + p[2])), [1.0, 1.0], xtol=1e-13
    ),
}
INTEGRALS = {
    "quad": lambda p: quad(lambda x: math.exp(-p[0] * x * x), -p[1], p[2])[0],
    "quad to infinity": lambda p: quad(lambda x, a: x ** p[1] * np.exp(-a * x), 0, np.inf, args=(p[0],))[0],
    "quad with a weight": lambda p: quad(lambda x: np.exp(-p[0] * x), 0, 3, weight="cos", wvar=4.0)[0],
    "quad in brentq": lambda p: optimize.brentq(
        lambda x: quad(lambda t: np.exp(p[0] * t * t), 0, x)[0] - p[1], 0, 2
    ),
}
ODES = {
    "solve_ivp": lambda p: (
        solve_ivp(predators, (0, 2), [p[2], 1], t_eval=TIMES, args=(p[0], p[1]), **TIGHT).y
    ),
    "its last state": lambda p: solve_ivp(predators, (p[1], p[2]), p[:2], args=(p[0], 1.0), **TIGHT).y[:, -1],
    "its dense output": lambda p: solve_ivp(
        predators, (0, 3), [1, 2], "DOP853", None, True, args=p[:2], **TIGHT
    ).sol(p),
    "odeint": lambda p: odeint(
        lambda y, t: predators(t, y, *p[:2]), [1, p[2]], p[0] * TIMES, rtol=1e-12, atol=1e-12
    ),
}
COMPOSING = ROOTS | INTEGRALS | ODES | {"adjoint": lambda p: heat(p, "DOP853")}
CASES = COMPOSING | {
    "checked root": checked_root,
    "full fsolve": full_fsolve,
    "quad over a kink": lambda p: quad(
        lambda x: (x - p[1]) ** 2 if x > p[1] else 0.0, 0, 2, epsabs=1e-13, epsrel=1e-13
    )[0],
    "a branch on time": dosed,
    "backwards and stiff": lambda p: (
        solve_ivp(lambda t, y: 50 * p[0] * (y - np.cos(t)), (1, 0), p[1:], "LSODA", [0.5, 0], **TIGHT).y
    ),
    "adjoint of odeint": lambda p: heat(p, "odeint"),
    "events": events,
}
QUICK = ("brentq", "root", "quad", "solve_ivp", "odeint")


def cases(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", cases(CASES, QUICK))
def test_a_solver_compiles_and_has_a_gradient(name):
    assert_compiles(CASES[name], P, rtol=1e-8)
    assert_gradient(CASES[name], P, rtol=2e-5)


@pytest.mark.parametrize(
    "name", cases(["brentq", "newton of an array", "fsolve", "quad", "odeint", "adjoint"], ["brentq"])
)
def test_a_solver_composes_with_every_transformation(name):
    assert_composes(COMPOSING[name], P, rtol=2e-5)


def test_a_solver_in_a_scan_body():
    def steps(p):
        implicit_euler = lambda y, _: (optimize.newton(lambda z: z + p[0] * z**3 - y, y, tol=1e-13), None)
        return fusejit.scan(implicit_euler, p[1], length=5)[0]

    assert_gradient(steps, P)


def test_the_result_is_scipys_own_object():
    f = lambda p: solve_ivp(predators, (0, 2), p[1:], args=(p[0], 1.0))

    got, want = fusejit.jit(f, strict=True)(P), f(P)

    assert (type(got), got.nfev, got.message) == (type(want), want.nfev, want.message)
    assert_close(got.y, want.y, 1e-9)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "f",
    [
        lambda a: optimize.fsolve(lambda x: x * x + a, [1.0])[0],
        lambda a: optimize.root(lambda x: x * x + a, [1.0], method="lm").x[0],
        lambda a: optimize.brentq(lambda x: np.exp(x) - a, -9, 9, maxiter=2, disp=False),
        lambda a: optimize.brentq(lambda x: x + np.sign(x - a) * 5, -9, 9),
        lambda a: quad(lambda x: a / x, 0, 1)[0],
        lambda a: solve_ivp(lambda t, y: a * y * y, (0, 5), [1.0]).y[0, -1],
        lambda a: solve_ivp(lambda t, y: a * y * y, (0, 5), [1.0], t_eval=[0, 5]).y[0, -1],
        lambda a: odeint(lambda y, t: a * y * y, 1.0, [0, 5])[1, 0],
    ],
)
def test_a_solver_that_fails_gives_no_gradient(f):
    with pytest.raises(RuntimeError, match="did not converge"):
        fusejit.grad(f)(1.3)


def test_a_failure_can_be_tested_for():
    def loss(a):
        solution = solve_ivp(lambda t, y: a * y * y, (0, 1), [1.0], t_eval=[1], **TIGHT)
        return solution.y[0, 0] if solution.success else 100 * a

    assert_close([fusejit.grad(loss)(a) for a in (0.5, 2.0)], [4, 100], 1e-6)


@pytest.mark.parametrize(
    "f",
    [
        lambda a: quad(lambda x: x if x < a else 0.0, 0, 2, limit=200)[0],
        lambda a: solve_ivp(lambda t, y: np.where(t < a, y, -y), (0, 2), [1.0]).y[0, -1],
        lambda a: solve_ivp(lambda t, y: a * (2 - np.floor(y)), (0, 2), [0.5]).y[0, -1],
    ],
)
def test_a_jump_that_moves_is_refused(f):
    with pytest.raises(fusejit.TraceError, match="jumps at a place"):
        fusejit.grad(f)(1.3)


def test_steps_that_the_solver_chose_have_no_gradient():
    with pytest.raises(fusejit.TraceError, match=r"scipy.integrate.solve_ivp chooses(.|\n)*t_eval"):
        fusejit.grad(lambda y: solve_ivp(lambda t, y: -y, (0, 1), y).y.sum())(P)


def test_scipys_errors_come_at_their_line():
    def f(a):
        try:
            return optimize.brentq(lambda x: x - a, 0, 1)
        except ValueError:
            return -1.0

    compiled = fusejit.jit(f, strict=True)

    assert [compiled(a) for a in (0.5, 0.25, 0.75, 3.0)] == [0.5, 0.25, 0.75, -1.0]


def test_a_function_that_counts_its_calls_is_called_by_scipy():
    def f(a):
        points = []
        return optimize.brentq(lambda x: points.append(x) or x**3 - a, 0, 2), len(points)

    with pytest.warns(fusejit.FallbackWarning, match="changes an object outside it"):
        assert fusejit.jit(f)(1.3) == f(1.3)


def test_a_custom_rule_inside_the_function():
    cube = fusejit.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (cube(x), x), lambda x, g: (3 * x * x * g,))
    f = lambda p: odeint(lambda y, t: -p[0] * cube(y), p[1:], TIMES, **TIGHT).sum()

    assert_close(fusejit.grad(f)(P), differences(f, P), 1e-5)
