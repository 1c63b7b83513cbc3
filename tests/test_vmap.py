"""`vmap` as its callers see it, against a Python loop."""

import functools
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from derivative_problems import problems
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm, solve_triangular

import fusejit
from fusejit import grad, jacobian, jit, vmap


def looped(f, *stacks):
    return np.stack([f(*example) for example in zip(*stacks, strict=True)])


def check_without_new_traces(f, batches, backend=None):
    """After two calls, the same plan serves other data."""
    mapped, fallbacks = vmap(f, backend=backend), fusejit.stats().fallbacks
    for k, x in enumerate(batches):
        traces = fusejit.stats().traces
        assert_allclose(mapped(x), looped(f, x), rtol=1e-12)
        assert k < 2 or fusejit.stats().traces == traces
    assert fusejit.stats().fallbacks == fallbacks


def test_axes_in_containers_and_keywords(rng):
    def f(p, y, *, z):
        return {"sum": p["a"] * p["b"][0] + y.sum() + z, "shared": 2 * p["a"], "name": p["name"]}

    a, b, y, z = rng.random(3), rng.random((3, 5)), rng.random((2, 5, 4)), rng.random(5)
    mapped = vmap(f, ({"b": -1, "a": None, "name": None}, 1), {"sum": 1, "shared": None, "name": 0})

    found = mapped({"a": a, "b": [b], "name": "n"}, y, z=z)

    assert_allclose(found["sum"], a[:, None] * b + y.sum((0, 2)) + z)
    assert (found["shared"].tolist(), found["name"]) == ((2 * a).tolist(), "n")


def test_settings_are_shared_and_constants_are_stacked():
    @dataclass
    class Model:
        w: np.ndarray
        power: int = 3

    cubes, ones = vmap(lambda model: (model.w**model.power, 1.0))(Model(np.arange(4.0)))

    assert (cubes.tolist(), ones.tolist()) == ([0, 1, 8, 27], [1] * 4)


@pytest.mark.parametrize("size", [0, 1, 20])
def test_any_batch_size(size, backend, rng):
    x = rng.random((size, 3))
    assert_allclose(vmap(lambda x: np.cross(x, x[::-1]), backend=backend)(x), np.cross(x, x[:, ::-1]))


def test_nested_maps_give_all_pairs(backend, rng):
    x, y = rng.random((5, 3)), rng.random((7, 3))
    inner = vmap(lambda a, b: (a - b) @ (a - b) if a[0] > b[0] else 0.0, (None, 0))

    found = vmap(inner, (0, None), backend=backend)(x, y)

    assert_allclose(found, ((x[:, None] - y) ** 2).sum(-1) * (x[:, :1] > y[:, 0]))


def test_a_write_to_the_example_reaches_the_batch():
    def normalise(row):
        row /= row.sum()

    mapped = vmap(normalise, 1)
    for _ in range(3):
        x = np.array([[1.0, 3], [3, 1], [4, 12]])
        assert mapped(x) is None
        assert_allclose(x, [[1 / 8, 3 / 16], [3 / 8, 1 / 16], [1 / 2, 3 / 4]])


def piecewise(x):
    if x < 0:
        return 0
    if x < 1 or x > 3:
        return np.sqrt(x)
    return max(x, 2.0) ** 2


def test_python_branches_have_one_plan_for_all_data(backend, rng):
    batches = [-rng.random(30), -rng.random(30), rng.random(30), 4 * rng.normal(size=30)]
    check_without_new_traces(piecewise, batches, backend)


def test_the_branch_not_taken_gives_no_nan_in_a_gradient():
    x, want = np.array([-1, 0.25, 2.5]), [0, 1, 5]

    assert_allclose(grad(lambda x: vmap(piecewise)(x).sum())(x), want)
    assert_allclose(np.diag(jacobian(vmap(piecewise))(x)), want)
    assert_allclose(vmap(grad(lambda x: piecewise(x) + 0.0))(x), want)


def newton(a):
    x, steps = a, 0
    while abs(x * x - a) > 1e-9 * a:
        x, steps = (x + a / x) / 2, steps + 1
    return x + steps


def test_a_python_while_runs_each_example_for_its_own_steps(rng):
    check_without_new_traces(newton, [np.append(10 ** rng.uniform(0, 9, 40), 1e12) for _ in range(4)])


def collatz(n):
    steps = 0
    while n != 1:
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
    return steps


@pytest.mark.parametrize(
    "f", [collatz, lambda n: sum(range(n)), lambda n: np.arange(9)[np.arange(9) < n].mean()]
)
def test_examples_that_each_go_their_own_way_run_in_a_loop(f):
    mapped = vmap(f)
    for n in (np.arange(1, 60), np.arange(2, 61)):
        assert_array_equal(mapped(n), looped(f, n), strict=True)


def test_that_loop_is_traced_under_a_gradient():
    powers = vmap(lambda x, n: np.prod([x for _ in range(n)]))
    assert_allclose(grad(lambda x, n: powers(x, n).sum())(np.full(3, 2.0), np.arange(1, 4)), [1, 4, 12])


def test_an_error_is_raised_only_if_an_example_reaches_it():
    def f(x, k):
        if x < 0:
            raise ValueError("negative")
        return np.arange(3.0)[k] if x > 1 else x

    mapped = vmap(f)
    for _ in range(3):
        assert mapped(np.array([0.5, 2]), np.array([7, 2])).tolist() == [0.5, 2]
    with pytest.raises(IndexError):
        mapped(np.array([2.0, 2]), np.array([7, 2]))
    with pytest.raises(ValueError, match="negative"):
        mapped(np.array([-1.0, 2]), np.array([0, 2]))


@pytest.mark.parametrize("n", [2, 6])
def test_a_singular_matrix_matters_only_where_it_is_inverted(n):
    a = np.arange(20.0)[:, None, None] * np.eye(n)

    def f(a):
        return fusejit.cond(a[0, 0] != 0, np.linalg.inv, np.copy, a)

    assert_allclose(vmap(f)(a), looped(f, a))
    with pytest.raises(np.linalg.LinAlgError):
        vmap(np.linalg.inv)(a)


def test_a_loop_in_a_branch_is_not_entered_by_other_examples():
    def f(x):
        return fusejit.cond(x > 0, lambda: fusejit.while_loop(lambda y: y < 9, lambda y: 2 * y, x), lambda: x)

    def g(x):
        return fusejit.while_loop(lambda y: y < 9, lambda y: 2 * y, x) if x > 0 else x

    for function in (f, g):
        assert vmap(function)(np.array([1.0, 0, -1, 3])).tolist() == [16, 0, -1, 12]


SMALL_ROUTINES = [
    lambda a: np.linalg.solve(a, a[0]),
    np.linalg.inv,
    np.linalg.det,
    lambda a: np.linalg.cholesky(a @ a.T + np.eye(len(a))),
    lambda a: solve_triangular(a + 3 * np.eye(len(a)), a, lower=True, check_finite=False),
]


@pytest.mark.parametrize("n", [1, 2, 3])
@pytest.mark.parametrize("f", SMALL_ROUTINES)
def test_small_linear_algebra_needs_no_library(f, n, rng):
    a = rng.normal(size=(32, n, n))
    a[0] = np.eye(n)[::-1]  # needs pivoting

    assert_allclose(vmap(f, backend="numpy")(a), looped(f, a), rtol=1e-9, atol=1e-12)
    assert not fusejit.explain(vmap(f), a).library_calls


def test_the_jacobian_of_a_small_function_is_one_kernel_over_the_batch(backend, rng):
    def f(p):
        return np.linalg.solve(np.array([[2 + p[0] ** 2, p[1]], [p[1], 3.0]]), np.sin(p))

    p, mapped = rng.random((64, 2)), vmap(jacobian(f), backend=backend)

    steps = 1e-30j * np.eye(2)
    assert_allclose(mapped(p), [np.transpose([f(x + step).imag * 1e30 for step in steps]) for x in p])
    assert len(fusejit.explain(mapped, p).kernels) == 1


def test_a_shared_matrix_is_multiplied_and_factorised_once(rng):
    w, x = rng.normal(size=(40, 40)), rng.normal(size=(50, 40))
    mapped = vmap(lambda w, x: np.linalg.solve(w, np.tanh(x @ w)), (None, 0))

    assert_allclose(mapped(w, x), np.linalg.solve(w, np.tanh(x @ w).T).T)
    report = fusejit.explain(mapped, w, x)
    assert [kernel.ops for kernel in report.kernels].count(["matmul"]) == 1
    assert report.library_calls == ["solve"]


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("stack", [(), (2,)])
def test_gradients_of_library_products_keep_a_nan_in_its_example(in_axes, stack, rng):
    def loss(a, b, keep):
        return np.where(keep, a @ b, 0).sum()

    a, b, keep = (
        rng.random((3, *stack, 12, 11)),
        rng.random((3, *stack, 11, 13)),
        rng.random((3, 12, 13)) < 0.5,
    )
    a[..., 0, 0] = b[..., 1, 1] = np.nan
    keep[0, 0] = keep[0, :, 1] = False
    a, b = (
        x if axis == 0 else np.broadcast_to(x[0], x.shape) for x, axis in zip((a, b), in_axes, strict=True)
    )
    given = [x if axis == 0 else x[0] for x, axis in zip((a, b), in_axes, strict=True)]

    of_a, of_b = vmap(grad(loss, (0, 1)), (*in_axes, 0), backend="numpy")(*given, keep)

    assert_allclose(of_a[0], keep[0] @ np.nan_to_num(b[0]).mT, equal_nan=False)
    assert_allclose(of_b[0], np.nan_to_num(a[0]).mT @ keep[0], equal_nan=False)


def test_an_op_without_a_rule_runs_as_a_loop(rng):
    a = rng.normal(size=(3, 2, 2))
    assert_allclose(vmap(expm)(a), looped(expm, a))
    assert_allclose(grad(lambda a: vmap(expm)(a).sum())(a), looped(grad(lambda a: expm(a).sum()), a))


def test_a_custom_rule_survives_on_either_side(backend):
    @fusejit.custom_vjp
    def scaled(x, w):
        return x * w

    scaled.defvjp(lambda x, w: (x * w, w), lambda w, g: (np.clip(g * w, -1, 1), 7 * g))
    x, w = np.ones(3), np.array([0.5, 2, -3])

    assert vmap(grad(scaled), backend=backend)(x, w).tolist() == [0.5, 1, -1]
    of_x, of_w = grad(lambda x, w: vmap(scaled, (0, None))(x, w).sum(), (0, 1), backend=backend)(x, 3.0)
    assert (of_x.tolist(), of_w) == ([1, 1, 1], 21)


def test_a_map_is_traced_inside_jit_and_scan_and_pickles(rng):
    x = rng.normal(size=(4, 6))
    steps = jit(
        lambda x: fusejit.scan(lambda s, row: (s + vmap(piecewise)(row), None), 0 * x[0], x)[0], strict=True
    )

    assert_allclose(steps(x), looped(piecewise, x.ravel()).reshape(x.shape).sum(0))
    assert_allclose(pickle.loads(pickle.dumps(vmap(np.sum, 1)))(x), x.sum(0))


@pytest.mark.parametrize(
    ("options", "args", "error", "message"),
    [
        ({}, (np.ones(2), np.ones(3)), ValueError, r"2 for argument 0 \(x\), 3 for argument 1 \(y\)"),
        (
            {"in_axes": (0, 1)},
            (np.ones(2), np.ones(2)),
            ValueError,
            r"axis 1 .* argument 1 \(y\), of shape \(2,\)",
        ),
        ({}, (np.ones(2), 1.0), ValueError, r"argument 1 \(y\).*None in in_axes"),
        ({"in_axes": (0,)}, (np.ones(2), np.ones(2)), ValueError, "in_axes has 1 entries"),
        ({"in_axes": (0, [0, 0])}, (np.ones(2), np.ones(2)), ValueError, r"in_axes holds \[0, 0\]"),
        ({"in_axes": None}, (np.ones(2), np.ones(2)), ValueError, "at least one array"),
        ({"in_axes": "0"}, (), TypeError, "in_axes must be"),
        ({"out_axes": 1}, (np.ones(2), np.ones(2)), ValueError, "axis 1 .* result in out_axes"),
        ({"out_axes": None}, (np.ones(2), np.ones(2)), ValueError, "differs between the examples"),
    ],
)
def test_bad_input_is_named(options, args, error, message):
    with pytest.raises(error, match=message):
        vmap(lambda x, y: x + y, **options)(*args)


@pytest.mark.parametrize("compiled", [lambda f: f, fusejit.jit])
@pytest.mark.filterwarnings("ignore::fusejit.FallbackWarning")
def test_draws_writes_and_prints_happen_for_each_example(compiled, capsys):
    ours, theirs, total, log = np.random.default_rng(0), np.random.default_rng(0), np.zeros(2), []

    def accumulate(total, x):
        total += x

    noisy = compiled(vmap(lambda x: x + ours.normal()))
    adding, noting = compiled(vmap(accumulate, (None, 0))), compiled(vmap(lambda x: log.append(x + 1)))
    printing = compiled(vmap(print))
    for _ in range(3):
        assert_allclose(noisy(np.ones(3)), 1 + theirs.normal(size=3))
        adding(total, np.ones((3, 2)))
        noting(np.arange(2))
        printing(np.arange(2))

    assert total.tolist() == [9, 9]
    assert log == [1, 2] * 3
    assert capsys.readouterr().out == "0\n1\n" * 3


def test_a_call_with_no_rule_runs_for_each_example_under_a_gradient(rng):
    def f(x):
        return np.sum(x**2) * np.unique(np.round(fusejit.stop_gradient(x))).size

    x = np.array([[1.0, 1.1], [1.0, 2.0]])
    assert_allclose(vmap(f)(x), looped(f, x))
    assert_allclose(fusejit.grad(lambda x: vmap(f)(x).sum())(x), 2 * x * [[1], [2]])


def test_a_message_that_no_example_reaches_costs_nothing(rng, capsys):
    def f(x):
        if x[0] < 0:
            raise ValueError(f"{x[0]} is negative")
        if x[1] < 0:
            print("odd", x[1])
        return np.sqrt(x[0]) * x

    check_without_new_traces(f, rng.random((4, 5, 2)))
    with pytest.raises(ValueError, match=r"-2\.0 is negative"):
        vmap(f)(np.array([[1.0, 1], [-2, 1]]))
    vmap(f)(np.array([[1.0, 1], [2, -1]]))
    assert capsys.readouterr().out == "odd -1.0\n"


def test_a_transformation_made_inside_a_function_is_traced_once():
    def f(x):
        power = functools.partial(np.power, x)
        return vmap(fusejit.grad(np.sin))(x), fusejit.jvp(power, (2.0,), (1.0,))[1]

    compiled, x, traces = fusejit.jit(f, strict=True), np.array([1.0, 2.0]), fusejit.stats().traces
    for _ in range(5):
        assert_allclose(compiled(x), [np.cos(x), x**2 * np.log(x)])
    assert fusejit.stats().traces == traces + 2


def test_a_branch_that_no_example_takes_does_not_decide_the_type():
    mapped = vmap(lambda x: np.sqrt(x) if x >= 0 else np.sqrt(x + 0j) if x > -9 else None)

    assert_array_equal(mapped(np.array([1.0, 4])), np.array([1.0, 2]), strict=True)
    assert_array_equal(mapped(np.array([-1.0, 4])), np.array([1j, 2]), strict=True)
    with pytest.raises(ValueError, match="must all have the structure"):
        mapped(np.array([-10.0, 4]))


@pytest.mark.parametrize(
    "name", ["jacobian_of_each_camera", "many_small_systems", "tall_jacobian", "tiny_jacobian"]
)
def test_the_small_problems_of_the_benchmark_are_one_kernel(name):
    function, args = problems(np, fusejit)[name]
    report = fusejit.explain(function, *args)
    assert (len(report.kernels), len(report.library_calls)) == (1, 0)
