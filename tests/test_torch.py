"""Compiled functions in PyTorch's autograd, against the same functions written in PyTorch."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import fusejit

torch = pytest.importorskip("torch")
assert_close = torch.testing.assert_close


def tensor(*shape, seed=0, dtype=torch.float64, requires_grad=True, device="cpu"):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return values.to(device, dtype).requires_grad_(requires_grad)


def layer_norm(x, gain, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-5) * gain + bias


def torch_layer_norm(x, gain, bias):
    return torch.nn.functional.layer_norm(x, gain.shape, gain, bias)


def strict(function, **options):
    return fusejit.jit(function, strict=True, **options)


def assert_same_gradients(found, expected, inputs):
    assert_close(found, expected)
    weights = tensor(*found.shape, seed=9, dtype=found.dtype, requires_grad=False, device=found.device)
    assert_close(torch.autograd.grad(found, inputs, weights), torch.autograd.grad(expected, inputs, weights))


def saved_by(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return call(), saved


def test_one_node_with_pytorchs_gradients(backend):
    inputs = tensor(4, 6), tensor(6, seed=1), tensor(6, seed=2)
    compiled = strict(layer_norm, backend=backend)

    for _ in range(3):
        y = compiled(*inputs)

        assert [node.variable for node, _ in y.grad_fn.next_functions] == list(inputs)
        assert_same_gradients(y, torch_layer_norm(*inputs), inputs)


def test_gradcheck_and_gradgradcheck():
    compiled = strict(lambda x, w, b: (layer_norm(np.tanh(x @ w + b), b, b), np.exp(x).sum()))
    inputs = tensor(2, 3), tensor(3, 4, seed=1), tensor(4, seed=2)

    assert torch.autograd.gradcheck(compiled, inputs)
    assert torch.autograd.gradgradcheck(compiled, inputs)


def test_third_derivative():
    x = tensor(5)
    y = strict(lambda x: np.exp(np.sin(x).sum()))(x)
    expected = torch.exp(torch.sin(x).sum())

    for _ in range(3):
        y, expected = (torch.autograd.grad((z**2).sum(), x, create_graph=True)[0] for z in (y, expected))

    assert_close(y, expected)


def test_loops_and_custom_rules_to_second_order():
    @fusejit.custom_vjp
    def exp(x):
        return fusejit.stop_gradient(np.exp(x))

    exp.defvjp(lambda x: (exp(x), exp(x)), lambda y, g: (g * y,))

    def recurrence(w, xs):
        h, ys = fusejit.scan(lambda h, x: (exp(-h * h) * w + x, h), xs[0], xs)
        return fusejit.while_loop(lambda v: np.abs(v).max() > 0.2, lambda v: np.sin(v) / 2, h) * ys

    inputs = tensor(2), tensor(4, 2, seed=1)
    assert torch.autograd.gradcheck(strict(recurrence), inputs)
    assert torch.autograd.gradgradcheck(strict(recurrence), inputs)


def test_rules_hold_on_tensors_without_jit():
    flipped = fusejit.custom_vjp(lambda x: x * 1)
    flipped.defvjp(lambda x: (x * 1, None), lambda _, g: (-g,))
    x = tensor(3)

    (flipped(x) + fusejit.stop_gradient(x)).sum().backward()

    assert x.grad.tolist() == [-1, -1, -1]


def test_inputs_and_saved_tensors_are_not_copied():
    x = tensor(5)

    y, saved = saved_by(lambda: strict(lambda x: np.exp(np.sin(x)))(x))

    assert {t.data_ptr() for t in saved} == {x.data_ptr(), y.data_ptr()}


def test_linear_functions_save_nothing():
    _, saved = saved_by(lambda: strict(lambda x, y: (x + y).reshape(-1)[1:].sum())(tensor(2, 3), tensor(3)))

    assert saved == []


def test_no_grad_saves_nothing_and_does_not_outlast_its_block():
    x, compiled = tensor(5), strict(np.sin)

    for _ in range(3):
        with torch.no_grad():
            y, saved = saved_by(lambda: compiled(x))

        assert (y.grad_fn, saved) == (None, [])
        assert_same_gradients(compiled(x), torch.sin(x), x)


@pytest.mark.parametrize("overwritten", ["input", "output"])
def test_a_write_before_the_backward_pass_is_noticed(overwritten):
    x = tensor(5) * 1
    y = strict(lambda x: np.exp(np.sin(x)))(x)
    (x if overwritten == "input" else y).mul_(2)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_numpy_arrays_and_numbers_are_saved_as_copies():
    x, scale = tensor(3), np.array([1.0, 2.0, 3.0])
    y = strict(lambda x, rate: x * scale * rate)(x, 0.5)
    scale[:] = 0

    y.sum().backward()

    assert x.grad.tolist() == [0.5, 1.0, 1.5]


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 2, dtype=torch.float64)
        self.gain = torch.nn.Parameter(tensor(2))
        self.register_buffer("shift", tensor(2, seed=3, requires_grad=False))

    @strict
    def forward(self, x):
        return np.tanh(x @ self.linear.weight.T + self.linear.bias) * self.gain + self.shift

    def expected(self, x):
        return torch.tanh(self.linear(x)) * self.gain + self.shift


def test_training_captured_parameters_compiles_and_traces_nothing():
    layer, x = Layer(), tensor(5, 3, requires_grad=False)
    optimiser = torch.optim.SGD(layer.parameters(), lr=0.1)

    def step():
        assert_same_gradients(layer(x), layer.expected(x), list(layer.parameters()))
        optimiser.zero_grad()
        layer(x).square().sum().backward()
        optimiser.step()

    step()
    before = fusejit.stats()
    for _ in range(3):
        step()

    assert fusejit.stats() == before


def test_a_parameter_that_is_frozen_or_replaced():
    layer, x = Layer(), tensor(5, 3, requires_grad=False)
    for _ in range(3):
        layer(x)

    layer.linear.weight.requires_grad_(False)
    layer.gain = torch.nn.Parameter(tensor(2, seed=5))

    assert_same_gradients(layer(x), layer.expected(x), [layer.gain, layer.linear.bias])


def test_parameters_captured_with_no_tensor_among_the_arguments():
    weight, data = torch.nn.Parameter(tensor(3)), np.arange(3.0)
    loss = strict(lambda data: np.sum((weight - data) ** 2))

    for _ in range(3):
        assert_same_gradients(loss(data), ((weight - torch.from_numpy(data)) ** 2).sum(), weight)


def test_a_result_stored_outside_is_a_tensor_with_a_gradient():
    x, seen = tensor(3), []

    strict(lambda x: seen.append(np.sin(x)))(x)

    assert_same_gradients(seen[0], torch.sin(x), x)


def test_containers_keywords_integers_and_an_argument_returned():
    x, other = tensor(4), tensor(4, seed=1, requires_grad=False)
    compiled = strict(
        lambda pair, *, power: {"y": pair[0] ** power, "best": pair[0].argmax(), "same": pair[1]}
    )

    for _ in range(3):
        result = compiled([x, other], power=2)

        assert_same_gradients(result["y"], x**2, x)
        assert_close(result["best"], x.argmax())
        assert result["same"] is other


def test_which_results_require_a_gradient():
    results = strict(lambda x: (x + 1, np.floor(x), fusejit.stop_gradient(x) + 1, x > 0, np.ones(2)))(
        tensor(3)
    )

    assert [result.requires_grad for result in results] == [True, True, False, False, False]


def test_an_unused_output_leaks_no_nan():
    x = torch.zeros(3, dtype=torch.float64, requires_grad=True)

    strict(lambda x: (2 * x, np.sqrt(x)))(x)[0].sum().backward()

    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[::2, 1:], lambda x: x[:1].expand(3, 5)])
def test_any_strides(view):
    x = tensor(4, 5)

    assert_same_gradients(
        strict(lambda a, b: np.sin(a) * b[::-1])(view(x), view(x)), view(x).sin() * view(x).flip(0), x
    )


def test_complex_gradients_follow_pytorch():
    z = torch.complex(tensor(3), tensor(3, seed=1)).detach().requires_grad_()

    assert_same_gradients(strict(lambda z: z * z * (1 + 2j))(z.conj()), z.conj() ** 2 * (1 + 2j), z)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_floats_are_summed_in_float32(dtype):
    pytest.importorskip("ml_dtypes")
    x, scale = torch.ones(4096, dtype=dtype), torch.ones((), dtype=dtype, requires_grad=True)

    total = strict(lambda x, scale: (x * scale).sum())(x, scale)
    total.backward()

    assert_close((total, scale.grad), (x.sum(), x.sum()))


def test_a_branch_on_a_value_keeps_the_whole_gradient():
    def branching(x):
        y = np.exp(x)
        return y * x if y.sum() > 3 else y / x

    compiled = strict(branching)
    for shift in (1, -3, 1, -3, 1):
        x = (tensor(3) / 10 + shift).detach().requires_grad_()
        assert_same_gradients(compiled(x), x.exp() * x if shift > 0 else x.exp() / x, x)


def test_a_gradient_function_takes_tensors():
    x = tensor(4)

    assert_same_gradients(fusejit.grad(lambda x: np.sin(x).sum())(x), torch.cos(x), x)


def test_an_update_in_place_reaches_the_tensor_and_its_version():
    @strict
    def descend(weight, gradient):
        weight -= 0.5 * gradient

    weight = torch.nn.Parameter(torch.ones(3))
    stale = weight.square().sum()
    with torch.no_grad():
        descend(weight, torch.ones(3))

    assert weight.tolist() == [0.5] * 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    with pytest.raises(fusejit.TraceError, match="writes to a tensor"):
        descend(weight, torch.ones(3))
    assert weight.tolist() == [0.5] * 3


def test_a_buffer_that_is_read_and_then_updated_never_gives_a_wrong_gradient():
    @strict
    def scaled(x, factor):
        y = x * factor
        factor += 1
        return y

    x, factor = tensor(3), torch.ones(3, dtype=torch.float64)
    scaled(x, factor).sum().backward()

    assert (x.grad.tolist(), factor.tolist()) == ([1] * 3, [2] * 3)


def test_code_written_for_pytorch_falls_back():
    x, compiled = tensor(3), fusejit.jit(lambda x: torch.sigmoid(x).sum(dim=0))

    with pytest.warns(fusejit.FallbackWarning):
        first = compiled(x)

    assert_same_gradients(first + compiled(x), 2 * torch.sigmoid(x).sum(), x)


@pytest.mark.parametrize(
    "derivative",
    [torch.func.grad, lambda f: lambda x: torch.func.jvp(f, (x,), (torch.ones_like(x),))[1]],
    ids=["reverse", "forward"],
)
def test_functional_transforms_fall_back_for_that_call_only(derivative):
    x, compiled = tensor(), fusejit.jit(lambda x: x * x)

    with pytest.warns(fusejit.FallbackWarning):
        assert_close(derivative(compiled)(x), 2 * x)

    assert compiled(x).grad_fn.name() == "FusedFunctionBackward"


def test_pytorch_is_not_imported():
    code = (
        "import sys, numpy, fusejit; fusejit.jit(numpy.sin)(numpy.ones(3)); assert 'torch' not in sys.modules"
    )

    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cuda_tensors_run_on_the_current_stream(dtype):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")
    scale = torch.nn.Parameter(torch.full((1024,), 2, dtype=dtype, device="cuda"))
    compiled = strict(lambda x: (x * scale).sum(axis=1))
    torch.cuda.synchronize()

    for fill in (1, 2, 4):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(8, 1024, dtype=dtype, device="cuda")
            # A kernel on any other stream would run during this wait, and read zeros.
            torch.cuda._sleep(200_000_000)
            y = compiled(x.fill_(fill))
            (gradient,) = torch.autograd.grad(y.sum(), scale)

            assert y.is_cuda and y.dtype == dtype
            assert (y == 2048 * fill).all() and (gradient == 8 * fill).all()


def test_a_device_array_in_pytorchs_memory_becomes_a_tensor_with_that_storage(monkeypatch):
    from fusejit.interop.pytorch.arrays import as_tensor
    from fusejit.interop.pytorch.memory import allocate

    cuda = SimpleNamespace(
        UnownedMemory=lambda ptr, size, owner, device: SimpleNamespace(ptr=ptr, owner=owner),
        MemoryPointer=lambda mem, offset: SimpleNamespace(mem=mem, ptr=mem.ptr + offset),
    )
    monkeypatch.setitem(sys.modules, "cupy.cuda", cuda)
    block = allocate(torch.device("cpu"), 48).mem
    block.owner.view(torch.float32).copy_(torch.arange(12))
    array = SimpleNamespace(
        data=cuda.MemoryPointer(block, 4), shape=(2, 3), strides=(4, 16), itemsize=4, dtype=np.dtype("f4")
    )

    result = as_tensor(array)

    assert result.tolist() == [[1, 5, 9], [2, 6, 10]]
    assert result.untyped_storage() is block.owner.untyped_storage() and result._base is None


@pytest.mark.gpu
def test_cuda_results_live_in_pytorchs_allocator_and_its_graphs():
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")
    compiled, x = strict(lambda x: x * 2 + x.sum()), torch.zeros(2**20, device="cuda")
    compiled(x)
    before, graph = torch.cuda.memory_allocated(), torch.cuda.CUDAGraph()

    with torch.cuda.graph(graph):
        y = compiled(x)
    others = [compiled(x) for _ in range(3)]
    x[0] = 3
    graph.replay()

    assert torch.cuda.memory_allocated() >= before + 4 * x.nbytes
    assert y[:2].tolist() == [9, 3] and not any(other.any() for other in others)


def test_empty_tensors_stay_in_the_tape():
    x, weight = tensor(3), tensor(3, seed=1)
    strict(lambda x: x[:0] * 2)(x).sum().backward()
    strict(lambda batch: (batch * weight).sum())(tensor(0, 3, requires_grad=False)).backward()
    assert x.grad.tolist() == weight.grad.tolist() == [0, 0, 0]


def test_explain_shows_the_kernels_of_a_function_that_captures_a_parameter():
    weight = torch.nn.Parameter(tensor(3))
    (kernel,) = fusejit.explain(strict(lambda x: np.tanh(x * weight)), tensor(3)).kernels
    assert list(kernel.ops) == ["multiply", "tanh"]


def test_strict_refuses_the_methods_of_a_captured_tensor():
    weight = tensor(3, requires_grad=False)
    with pytest.raises(fusejit.TraceError, match=r"test_torch\.py:\d+: .*'numpy'"):
        strict(lambda x: x * weight.numpy())(np.ones(3))
