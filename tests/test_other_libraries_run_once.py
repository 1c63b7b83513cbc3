"""On tensors, pandas, xarray and Dask objects too, each effect is made once a call, on the real object."""

import logging
import queue
import signal
import threading
import warnings

import numpy as np
import pytest

import fusejit

pytestmark = pytest.mark.filterwarnings("ignore::fusejit.FallbackWarning")
log = logging.getLogger(__name__)


def tensor(values, requires_grad=False):
    return pytest.importorskip("torch").tensor(values, requires_grad=requires_grad)


MAKERS = {
    "tensor": tensor,
    "differentiated": lambda values: tensor(values, requires_grad=True),
    "series": lambda values: pytest.importorskip("pandas").Series(values, index=list("abc"), name="v"),
    "frame": lambda values: pytest.importorskip("pandas").DataFrame({"a": values, "b": values}),
    "xarray": lambda values: pytest.importorskip("xarray").DataArray(values, {"t": [4, 5, 6]}),
    "dask": lambda values: pytest.importorskip("dask.array").from_array(np.array(values), 2),
}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def numbers(x):
    return np.asarray(x.detach() if hasattr(x, "detach") else x).tolist()


def outcomes(f, make, capsys):
    """Of four calls: the result, its gradient, and what was printed."""
    found = []
    for k in range(4):
        x = make([1.0, 2.0 + k, 4.0])
        result = f(x)
        if getattr(x, "requires_grad", False):
            result.sum().backward()
            found.append(numbers(x.grad))
        found += [type(result), numbers(result), capsys.readouterr().out]
    return found


def test_messages_show_the_real_object_in_every_call(make, capsys, caplog):
    def f(x):
        y = x * 2 + 1
        print(x, y)
        print(f"y is {y}.")
        log.warning("got %s", y)
        warnings.warn(f"got {y}", stacklevel=1)
        return y * y

    def run(function):
        caplog.clear()
        with warnings.catch_warnings(record=True, action="always") as warned:
            return outcomes(function, make, capsys), caplog.messages, [str(each.message) for each in warned]

    compiled = fusejit.jit(f, strict=True)
    with warnings.catch_warnings(action="ignore"):
        for k in range(2):
            numbers(compiled(make([-1.0, -2.0, k])))
    before, _ = fusejit.stats(), capsys.readouterr()

    assert run(compiled) == run(f)
    assert fusejit.stats().traces == before.traces


def test_text_made_outside_a_message_is_real(make):
    def f(x):
        return str(x + 1), f"{x!r}"

    compiled = fusejit.jit(f, strict=True)
    for k in range(4):
        assert compiled(x := make([1.0, k, 3.0])) == f(x)


def test_a_refusal_after_a_print_does_not_print_again(make, capsys):
    def f(x):
        print("start", x)
        y = (x * 2).cumsum(0) if not hasattr(x, "dims") else (x * 2).cumsum()
        y = y.median(0)[0] * y if hasattr(y, "lerp") else y
        print("end", y)
        return y

    assert outcomes(fusejit.jit(f), make, capsys) == outcomes(f, make, capsys)


@pytest.mark.parametrize(
    "use",
    [
        lambda y, seen: seen.put(y) or y,
        lambda y, seen: (
            y.median(0)[0] * y
            if hasattr(y, "lerp")
            else y.cumsum(**({} if hasattr(y, "dims") else {"axis": 0}))
        ),
        lambda y, seen: y.round().T.T.copy() if not hasattr(y, "lerp") else y.lerp(y * 3, 0.5).to(y.dtype),
        lambda y, seen: y,
    ],
    ids=["handed_over", "method", "operand", "compiled"],
)
def test_after_unknown_code_the_call_goes_on_with_real_objects(make, use, capsys):
    def run(jit):
        tickets, seen = iter(range(100)), queue.SimpleQueue()

        @jit
        def f(x):
            first = x * x
            y = first + next(tickets)
            return use(y, seen) * first + x + next(tickets)

        found = outcomes(f, make, capsys)
        return found, [(type(y), numbers(y)) for y in (seen.get() for _ in range(seen.qsize()))]

    assert run(fusejit.jit) == run(lambda f: f)


def test_an_error_after_an_effect_does_not_repeat_it(make):
    tickets = iter(range(100))

    @fusejit.jit
    def f(x):
        y = x + next(tickets)
        return y.no_such_thing

    with pytest.raises(AttributeError):
        f(make([1.0, 2.0, 3.0]))

    assert next(tickets) == 1


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError, TypeError])
@pytest.mark.parametrize("where", ["as_array", "probe"])
def test_the_exception_of_a_signal_handler_reaches_the_caller(monkeypatch, error, where):
    x = tensor([1.0, 2.0])
    owner, name = (type(x), "numpy") if where == "as_array" else (type(x), "sum")
    real, signals = getattr(owner, name), [signal.SIGUSR1]

    def interrupted(*args, **kwargs):
        while signals:
            signal.raise_signal(signals.pop())
        return real(*args, **kwargs)

    def handler(number, frame):
        raise error("time is up")

    monkeypatch.setattr(owner, name, interrupted, raising=False)
    usual = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(error, match="time is up"):
            fusejit.jit(lambda x: x.sum())(x)
    finally:
        signal.signal(signal.SIGUSR1, usual)


def test_numpy_code_keeps_its_gradient_across_unknown_code(capsys):
    torch = pytest.importorskip("torch")
    weight, lock = tensor([1.0, 2.0], requires_grad=True), threading.Lock()

    @fusejit.jit(strict=True)
    def f(x):
        print("before the first tensor")
        y = np.where(x > 0, np.exp(weight * x), 0)
        with lock:
            return np.sin(y) * torch.full(weight.shape, 3, dtype=weight.dtype) + weight

    for _ in range(3):
        found, expected = f(np.ones(2, np.float32)), weight.exp().sin() * 3 + weight

        torch.testing.assert_close(*[(y, *torch.autograd.grad(y.sum(), weight)) for y in (found, expected)])
        assert capsys.readouterr().out == "before the first tensor\n"


def test_a_training_step_is_the_plain_one():
    torch = pytest.importorskip("torch")

    def run(jit):
        weight, count = tensor([1.0, 2.0], requires_grad=True), torch.zeros(())
        optimiser = torch.optim.SGD([weight], lr=0.1)

        @jit
        def step(x):
            count.add_(1)
            optimiser.zero_grad()
            hidden = x * weight
            first = hidden[0]
            loss = (hidden * hidden).sum() + first
            loss.backward()
            optimiser.step()
            hidden.detach().zero_()
            return loss.item(), first.item(), (weight * count).tolist()

        return [step(tensor([3.0, k])) for k in range(3)]

    assert run(fusejit.jit) == run(lambda f: f)


def test_a_tensor_that_unknown_code_changes_is_read_again():
    torch = pytest.importorskip("torch")

    def run(jit):
        weight = tensor([1.0, 2.0], requires_grad=True)
        optimiser = torch.optim.SGD([weight], lr=1)

        @jit
        def f(x):
            before = x * weight
            optimiser.step()
            return before + weight * weight

        weight.grad = torch.ones(2)
        y = f(tensor([3.0, 5.0]))
        return y.tolist(), torch.autograd.grad(y.sum(), weight)[0].tolist()

    assert run(fusejit.jit) == run(lambda f: f)


def test_compiled_functions_and_rules_hold_in_a_call_that_has_fallen_back(capsys):
    flipped = fusejit.custom_vjp(lambda x: x * 1)
    flipped.defvjp(lambda x: (x * 1, None), lambda _, g: (-g,))
    exp, slope = fusejit.jit(np.exp), fusejit.grad(lambda x: (x * x).sum())

    @fusejit.jit
    def f(x):
        print("once")
        return flipped(exp(x.median())) + slope(x).sum()

    for _ in range(3):
        f(x := tensor([0.0], requires_grad=True)).backward()

        assert (x.grad.tolist(), capsys.readouterr().out) == ([1], "once\n")


@pytest.mark.parametrize(
    "source",
    [
        "x.sum()",
        "x.max(0)",
        "x[0], x[1:], x.view(1, 3)",
        "x[[0, 2]]",
        "x.detach(), x > 0",
        "x.dtype, x.shape, x.size(0)",
    ],
)
def test_a_tensor_prints_with_the_node_that_pytorch_names(source, capsys):
    f, x = eval(f"lambda x: print({source})"), tensor([1.0, 2.0, 3.0], requires_grad=True)
    f(x)
    expected, compiled = capsys.readouterr().out, fusejit.jit(f, strict=True)

    for _ in range(3):
        compiled(x)

    assert capsys.readouterr().out == expected * 3
