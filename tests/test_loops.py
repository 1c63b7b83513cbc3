"""What loops and branches compile to, what they store, and what they refuse."""

import subprocess
import sys

import numpy as np
import pytest
import recurrences
from loop_cases import complex_step, kalman_filter, python_scan
from numpy.testing import assert_allclose, assert_array_equal

import fusejit
from fusejit import cond, scan, while_loop


def strict(function, **options):
    return fusejit.jit(function, strict=True, **options)


@pytest.fixture(params=["plain", "compiled"])
def run(request):
    """Loops behave alike outside and inside a trace."""
    return lambda function, *args: (function if request.param == "plain" else strict(function))(*args)


def python_calls(function, *args):
    """How many Python functions a warm call enters."""
    for _ in range(3):
        function(*args)
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def newton_root(a):
    return while_loop(lambda x: np.abs(x * x - a).max() > 1e-14 * np.max(a), lambda x: (x + a / x) / 2, a + 1)


def test_newtons_square_root_differentiates_to_second_order(backend):
    slope = fusejit.grad(newton_root, backend=backend)
    curvature = fusejit.grad(slope, backend="cpu")

    for a in (2.0, 1e-3, 1e9):
        assert_allclose(slope(a), 0.5 / np.sqrt(a), rtol=1e-12)
    assert_allclose(curvature(7.0), -0.25 * 7.0**-1.5, rtol=1e-10)


def test_newtons_square_root_of_a_batch():
    a = np.linspace(0.5, 40, 100)

    assert_allclose(fusejit.grad(lambda a: newton_root(a).sum())(a), 0.5 / np.sqrt(a), rtol=1e-12)


def power_by_loop(x, n):
    return while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * x), (0, 1.0))[1]


def test_every_trip_count_shares_one_trace_and_its_kernels():
    gradient = fusejit.grad(power_by_loop)
    for n in (20, 21):
        gradient(1.01, np.int64(n))
    before = fusejit.stats()

    for n in (9, 17, 33, 100, 1000, 1025):
        assert_allclose(gradient(1.01, np.int64(n)), n * 1.01 ** (n - 1), rtol=1e-12)
    assert fusejit.stats() == before
    for n in range(9):
        assert_allclose(gradient(1.01, np.int64(n)), n * 1.01 ** (n - 1), rtol=1e-12)


def test_a_while_loop_and_its_gradient_make_no_python_call_per_step():
    both = fusejit.value_and_grad(power_by_loop)

    assert python_calls(both, 1.0001, np.int64(20_000)) < 500


def test_a_step_that_a_while_loop_does_not_take_leaks_no_nan():
    def loss(x):
        return while_loop(lambda v: v > 0, lambda v: np.sqrt(v) - 2, x)

    assert fusejit.value_and_grad(loss)(1.0) == (-1.0, 0.5)


def test_a_state_that_the_last_step_spoils_leaks_no_nan():
    def loss(x):
        return scan(lambda v, _: (np.sqrt(v) - 2, v), x, length=3)[1][:2].sum()

    assert fusejit.grad(loss)(1.0) == 1.5


def test_the_branch_not_taken_leaks_no_nan(backend):
    def loss(x):
        root = np.sqrt(x)
        return cond(x > 0, lambda: np.log(x) + root, lambda: 3 * x)

    gradient = fusejit.grad(loss, backend=backend)

    assert [gradient(x) for x in (4.0, 0.0, -1.0)] == [0.5, 3, 3]


def test_only_the_branch_taken_runs_and_checks(run):
    def pick(x, k):
        endless = lambda: while_loop(lambda v: k > 2, np.sin, x[0])
        return cond(k < 3, lambda: x[k] + endless(), lambda: x.sum())

    assert [run(pick, np.arange(3.0), np.int64(k)) for k in (2, 7)] == [2, 3]


@pytest.mark.parametrize("name", recurrences.RECURRENCES)
def test_the_gallery_against_the_complex_step(name, backend):
    make_loss, make_inputs = recurrences.RECURRENCES[name]
    first, *rest = make_inputs(30) if name == "garch" else make_inputs(12, 5)
    oracle = make_loss(np, python_scan)

    value, gradient = fusejit.value_and_grad(make_loss(np, scan), backend=backend)(first, *rest)

    assert_allclose(value, oracle(first, *rest), rtol=1e-12)
    assert_allclose(gradient, complex_step(lambda x: oracle(x, *rest), [first])[0], rtol=1e-10)


@pytest.mark.parametrize("name", recurrences.RECURRENCES)
def test_the_gallery_makes_no_python_call_per_step(name):
    make_loss, make_inputs = recurrences.RECURRENCES[name]
    inputs = make_inputs(5000) if name == "garch" else make_inputs(5000, 5)

    assert python_calls(fusejit.value_and_grad(make_loss(np, scan)), *inputs) < 500


def running_sum(w, xs):
    def step(state, x):
        h = np.tanh(state[0] * w + x)
        return (h, state[1] + np.sum(h * h)), None

    return scan(step, (np.zeros_like(w), 0.0), xs)[0][1]


def shared_input(us, w):
    return scan(lambda h, u: (np.tanh(h * w + u), None), w, us)[0].sum()


def branching(w, xs):
    return scan(lambda h, x: (cond(x > 0, lambda: h * w, lambda: np.sin(h) + x), None), w, xs)[0].sum()


def with_a_custom_rule(w, xs):
    return scan(lambda h, x: (clip_gradient(np.sin(h * w + x)), None), w, xs)[0].sum()


def columns(w, xs):
    step = lambda s, x: (s + 0.1 * np.stack([s[:, 1], x - w * s[:, 0]], axis=-1), s)
    return np.sum(scan(step, np.stack([w, w], axis=-1), xs)[1] ** 2)


def indexing(w, xs):
    return scan(lambda h, t: (np.sin(h * w) + xs[t], None), w, np.arange(len(xs)))[0].sum()


clip_gradient = fusejit.custom_vjp(lambda x: x)
clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (np.clip(g, -1, 1),))


@pytest.mark.parametrize(
    "loss", [running_sum, shared_input, branching, with_a_custom_rule, columns, indexing]
)
def test_common_bodies_make_no_python_call_per_step(loss, rng):
    w, xs = rng.uniform(size=20), rng.normal(size=3000)

    assert python_calls(fusejit.value_and_grad(loss), *((xs, w) if loss is shared_input else (w, xs))) < 500


def test_a_filter_over_small_matrices_makes_no_python_call_per_step(rng):
    loss = fusejit.value_and_grad(lambda w, xs: kalman_filter(fusejit, w, w, xs))

    assert python_calls(loss, rng.uniform(size=3), rng.normal(size=(3000, 1))) < 500


def test_tied_maxima_in_a_body_share_their_gradient_equally():
    def loss(x):
        return scan(lambda s, _: (np.stack([s[1], s[2], s[0]]), s.max()), x, length=2)[1].sum()

    assert_allclose(fusejit.grad(loss)(np.ones(3)), 2 / 3)


def test_a_running_sum_too_long_to_stack_at_once(rng):
    w, xs = rng.uniform(size=5000), rng.normal(size=1000)
    h, expected = np.zeros_like(w), 0.0
    for x in xs:
        h = np.tanh(h * w + x)
        expected += np.sum(h * h)

    assert_allclose(strict(running_sum)(w, xs), expected, rtol=1e-12)


def test_the_length_of_a_scan_compiles_nothing():
    gradient = fusejit.grad(lambda w, xs: scan(lambda h, x: (np.sin(h * w) + x, None), w, xs)[0])
    gradient(0.5, np.ones(100))
    before = fusejit.stats().compiles

    gradient(0.5, np.ones(100_000))

    assert fusejit.stats().compiles == before


def test_the_forward_loop_runs_once():
    def loss(w, xs):
        return scan(lambda h, x: (np.sin(h * w) + x, None), w, xs)[0]

    kernels = fusejit.explain(fusejit.value_and_grad(loss), 0.5, np.ones(50)).kernels

    assert sum("sin" in kernel.ops for kernel in kernels) == 1


@pytest.mark.parametrize(
    ("step", "stacks"),
    [
        (lambda a, b: (0.5 * a + b, b - a), 0),
        (lambda a, b: (np.sin(a) + b, 0.5 * b), 1),
        (lambda a, b: (np.tanh(a * a), a + b), 1),
        (lambda a, b: (a * b, a - b), 2),
    ],
)
def test_only_the_states_that_the_gradient_reads_are_stored(step, stacks):
    x = np.full(10, 0.3)

    _, pullback = fusejit.vjp(
        lambda a, b: sum(scan(lambda s, _: (step(*s), None), (a, b), length=50)[0]), x, x + 0.1
    )

    assert [array.shape for array in fusejit.explain(pullback, x).saved if len(array.shape) > 1] == [
        (50, 10)
    ] * stacks


MEMORY = """
import numpy as np, fusejit

def loss(x):
    return fusejit.scan(lambda h, _: (h - 1e-4 * h * h, None), x, length=10_000, checkpoint=True)[0].sum()

x = np.linspace(0.5, 1, 10_000)
gradient = fusejit.grad(loss)(x)
h, expected = x, 1.0
for _ in range(10_000):
    h, expected = h - 1e-4 * h * h, expected * (1 - 2e-4 * h)
np.testing.assert_allclose(gradient, expected, rtol=1e-10)
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_checkpointed_scan_differentiates_in_little_memory():
    peak_kilobytes = int(
        subprocess.run([sys.executable, "-c", MEMORY], check=True, capture_output=True).stdout
    )

    assert peak_kilobytes < 300_000


@pytest.mark.parametrize("length", [1, 3, 4, 5, 16, 19])
@pytest.mark.parametrize("reverse", [False, True])
def test_checkpointing_changes_no_value(length, reverse):
    step, xs = (lambda h, x: (h * 0.5 + x, h * x)), np.arange(length * 2.0).reshape(length, 2)

    found = strict(lambda xs: scan(step, xs[0], xs, reverse=reverse, checkpoint=True), backend="numpy")(xs)

    for part, expected in zip(found, python_scan(step, xs[0], xs, reverse=reverse), strict=True):
        assert_array_equal(part, expected, strict=True)


def test_a_python_number_takes_the_dtype_of_the_body(run):
    xs = np.arange(4, dtype=np.float32)

    def sums(xs):
        return scan(lambda s, x: ((s[0] + x * s[2], s[0], s[2] + 1), s[1]), (0, 0.0, 1), xs)

    (total, previous, count), ys = run(sums, xs)

    assert [(type(x), x) for x in (total, previous, count)] == [(np.float32, 20), (np.float32, 8), (int, 5)]
    assert_array_equal(ys, np.array([0, 0, 0, 2], np.float32), strict=True)


def test_zero_steps_give_the_initial_state_and_empty_stacks(run):
    state, ys = run(lambda xs: scan(lambda h, x: (h + x, {"big": x > 0}), np.ones(2), xs), np.zeros((0, 2)))

    assert_array_equal(state, np.ones(2), strict=True)
    assert_array_equal(ys["big"], np.zeros((0, 2), bool), strict=True)


def test_a_body_may_update_its_state_in_place_and_reorder_its_keys(run):
    def step(state, x):
        state["sum"] += x
        x[0] = -1
        return {"last": x, "sum": state["sum"]}, state["sum"]

    start, xs = np.zeros(2), np.ones((3, 2))
    state, ys = run(lambda start, xs: scan(step, {"sum": start, "last": start}, xs), start, xs)

    assert (state["sum"].tolist(), state["last"].tolist(), ys[:, 0].tolist()) == ([3, 3], [-1, 1], [1, 2, 3])
    assert not start.any() and xs.min() == 1


def test_an_index_out_of_range_in_a_body_raises():
    lookups = [
        lambda x, k: scan(lambda total, i: (total + x[i], None), 0.0, np.arange(3) + k)[0],
        lambda x, k: while_loop(lambda s: s[1] < 3, lambda s: (s[0] + 1, s[1] + x[s[0]]), (k, 0.0))[1],
        lambda x, k: while_loop(lambda i: x[i] < 3, lambda i: i + 1, k) * x[2],
        lambda x, k: cond(k >= 0, lambda: 3 * x[k + 2], lambda: x[0]),
    ]
    for lookup, x in zip(lookups, ([1, 1, 1], [1, 1, 1], [0, 3, 3], [0, 0, 1]), strict=True):
        both = fusejit.value_and_grad(lookup, backend="numpy")

        assert both(np.array(x, float), np.int64(0))[0] == 3
        with pytest.raises(IndexError):
            both(np.zeros(3), np.int64(1))


X = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: scan(lambda h, _: (h[:2], None), x, length=2), TypeError, r"float32\[3\].*float32\[2\]"),
        (
            lambda x: while_loop(lambda s: True, lambda s: {"h": s["h"] * np.float64(2)}, {"h": x}),
            TypeError,
            r"state\['h'\] as float32\[3\].*float64\[3\]",
        ),
        (lambda x: scan(lambda h, _: ((h, h), None), x, length=2), TypeError, r"as \*.*\(\*, \*\)"),
        (lambda x: scan(lambda h, _: h, x, length=2), TypeError, "must return a pair"),
        (lambda x: scan(lambda h, _: (h, None), "x", x), TypeError, "init must be an array or a number"),
        (lambda x: scan(lambda h, _: (h, None), x), ValueError, "needs xs or a length"),
        (lambda x: scan(lambda h, _: (h, None), x, x[0]), ValueError, "has no axes"),
        (lambda x: scan(lambda h, _: (h, None), x, length=-1), ValueError, "cannot be negative"),
        (lambda x: scan(lambda h, _: (h, None), x, (x, x[1:])), ValueError, r"3 for xs\[0\], 2 for xs\[1\]"),
        (lambda x: while_loop(lambda h: h > 0, np.sin, x), TypeError, r"must be a scalar, not bool\[3\]"),
        (lambda x: cond(x > 0, np.sin, np.cos, x), TypeError, r"must be a scalar, not bool\[3\]"),
    ],
)
def test_mistakes_are_named(run, call, error, message):
    with pytest.raises(error, match=message) as caught:
        run(call, X)

    assert "test_loops.py" in str(caught.value)


def test_branches_of_different_types_show_both():
    with pytest.raises(TypeError, match=r"float32\[\] if true, but as float32\[3\] if false"):
        fusejit.grad(lambda x: cond(x[0] > 0, np.sum, np.cos, x))(X)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda h, outer: h if h > 0 else -h, "differs between runs of the body of scan"),
        (lambda h, outer: outer.fill(h) or h, "writes to an array that was made outside it"),
    ],
)
def test_what_one_trace_of_a_body_cannot_stand_for_is_refused(body, message):
    with pytest.raises(fusejit.TraceError, match=message):
        strict(lambda x: scan(lambda h, _: (body(h, x), None), x[0], length=3))(np.ones(3))


def recurrent_network(scan, weights, inputs, reverse=False):
    def step(state, x):
        hidden, energy = state
        hidden = np.tanh(hidden @ weights + np.roll(x, 1) * np.linspace(0, 1, 40))
        hidden[:3] = hidden.max()
        return (hidden, energy + hidden @ hidden), (hidden[::2], energy)

    return scan(step, (np.zeros(40), np.float64(0)), inputs, reverse=reverse)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_loop_of_several_kernels_and_its_gradient_make_no_python_call_a_step(reverse, rng):
    def by_hand(step, state, xs, reverse):
        ys = []
        for x in xs[::-1] if reverse else xs:
            state, y = step(state, x)
            ys.insert(0 if reverse else len(ys), y)
        return state, tuple(map(np.stack, zip(*ys, strict=True)))

    def run(weights, inputs, scan=fusejit.scan):
        (hidden, energy), (halves, energies) = recurrent_network(scan, weights, inputs, reverse)
        return np.concatenate([hidden, [energy], halves.ravel(), energies])

    (weights, direction), inputs = rng.standard_normal((2, 40, 40)) / 20, rng.standard_normal((3000, 40))
    compiled, gradient = fusejit.jit(run, strict=True), fusejit.grad(lambda w, x: run(w, x).sum())

    np.testing.assert_allclose(compiled(weights, inputs), run(weights, inputs, by_hand), atol=1e-12)
    up, down = (run(weights + h * direction, inputs, by_hand).sum() for h in (1e-8, -1e-8))
    np.testing.assert_allclose(np.sum(gradient(weights, inputs) * direction), (up - down) / 2e-8, rtol=1e-4)
    assert all(python_calls(f, weights, inputs) < len(inputs) for f in (compiled, gradient))


def test_a_while_loop_on_a_reduction_makes_no_python_call_a_step():
    def relax(u):
        def step(state):
            new = (np.roll(state[0], 1) + 2 * state[0] + np.roll(state[0], -1)) / 4
            return new, state[1] + 1

        return fusejit.while_loop(lambda state: np.ptp(state[0]) > 1e-3, step, (u, 0))

    compiled, u = fusejit.jit(relax, strict=True), np.arange(100.0)

    (got, steps), (want, wanted_steps) = compiled(u), relax(u)

    np.testing.assert_array_equal(got, want)
    assert steps == wanted_steps > 5000
    assert python_calls(compiled, u) < 1000
    assert compiled(np.ones(100))[1] == 0
