"""Code that runs on tensors without `jit` does the same with it. PyTorch itself is the oracle."""

import contextlib
import gc
import math
import warnings
import weakref

import numpy as np
import pytest

import fusejit

torch = pytest.importorskip("torch")
pytest.importorskip("ml_dtypes")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.int64, torch.int8, torch.uint8, torch.bool, torch.complex64]
NAMES = "x, y, v, z, i, m, a, n, r"


def arguments(dtype, other=None):
    """With ties, zeros, halves and values on the bounds that the expressions use."""

    def tensor(values, dtype):
        numbers = torch.tensor(values, dtype=torch.float64)
        if dtype.is_complex:
            numbers = torch.complex(numbers, numbers.roll(1))
        elif not dtype.is_floating_point:
            numbers = numbers.long()
        return numbers.to(dtype).requires_grad_(dtype.is_floating_point or dtype.is_complex)

    x = tensor([[2.5, -1.0, 0.0, 2.5], [1.0, 1.0, 1.0, 1.0], [-3.5, 0.5, 100.0, -3.5]], dtype)
    y = tensor([[2.5, 2.0, -1.0, -2.0], [3.0, 1.0, -3.0, 7.0], [2.0, 1.5, 1.0, -3.5]], other or dtype)
    v, z = tensor([1.0, -2.0, 3.0, 2.5], other or dtype), tensor(3.0, other or dtype)
    i, m = torch.tensor([2, 0, 2]), torch.tensor([[True, False, True, True]] * 3)
    return x, y, v, z, i, m, np.array([1.0, 2.0, -0.5, 4.0]), 3, 0.3


def function_of(source):
    """An expression, or statements that end in one."""
    *statements, result = source.split("; ")
    scope = {"np": np, "torch": torch, "math": math, "fusejit": fusejit, "__name__": __name__}
    exec("\n    ".join([f"def f({NAMES}):", *statements, f"return {result}"]), scope)
    return scope["f"]


def leaves(nest):
    return [leaf for part in nest for leaf in leaves(part)] if isinstance(nest, tuple | list) else [nest]


def outline(nest, given):
    """All but the numbers: types, dtypes, shapes, and which results are, or are views of, others."""
    tensors = [leaf for leaf in (*given, *leaves(nest)) if isinstance(leaf, torch.Tensor)]

    def describe(part):
        if isinstance(part, tuple | list):
            return type(part), list(map(describe, part))
        if not isinstance(part, torch.Tensor):
            return type(part)
        memory = part.untyped_storage().data_ptr()
        sharers = [
            k
            for k, t in enumerate(tensors)
            if part.numel() and t.numel() and t.untyped_storage().data_ptr() == memory
        ]
        steps = [step for step, n in zip(part.stride(), part.shape, strict=True) if n > 1]
        same = [t is part for t in tensors]
        return part.dtype, part.shape, part.requires_grad, same, sharers, len(sharers) > 1 and steps

    return describe(nest)


def gradients(nest, given):
    outputs = [t for t in leaves(nest) if isinstance(t, torch.Tensor) and t.requires_grad]
    inputs = [t for t in given if isinstance(t, torch.Tensor) and t.requires_grad]
    weights = [(1 + torch.arange(t.numel()) % 5).reshape(t.shape).to(t.dtype) for t in outputs]
    return torch.autograd.grad(outputs, inputs, weights, materialize_grads=True) if outputs else ()


def assert_close(found, expected, is_gradient=False):
    if not isinstance(expected, torch.Tensor):
        assert found == (pytest.approx(expected) if isinstance(expected, float | complex) else expected)
        return
    if is_gradient:
        # PyTorch multiplies the infinities of elements that were not selected by zero.
        found, expected = (t[expected.isfinite()] for t in (found, expected))
    torch.testing.assert_close(found, expected, equal_nan=True)


def plain_call(f, dtype, other):
    """With gradients if it runs so. None if it does not run at all."""
    for has_gradients in (True, False):

        def fresh(has_gradients=has_gradients):
            given = arguments(dtype, other)
            return [t.detach() if isinstance(t, torch.Tensor) and not has_gradients else t for t in given]

        try:
            with warnings.catch_warnings(action="ignore"):
                result = f(*(given := fresh()))
                return fresh, given, result, gradients(result, given)
        except (RuntimeError, TypeError, ValueError, IndexError):
            continue
    return None


def compare(source, dtype, other=None, calls=1, **options):
    """Whether the plain function runs. If so, the compiled one must do the same."""
    f = function_of(source)
    if (plain := plain_call(f, dtype, other)) is None:
        return False
    fresh, given, expected, expected_gradients = plain
    compiled = fusejit.jit(f, **{"strict": True, "backend": "numpy", **options})
    for _ in range(calls):
        found = compiled(*(ours := fresh()))

        assert outline(found, ours) == outline(expected, given)
        for pair in zip([*leaves(found), *ours[:6]], [*leaves(expected), *given[:6]], strict=True):
            assert_close(*pair)
        # In 16 bits, PyTorch rounds each step of a derivative's formula.
        if {dtype, other}.isdisjoint(FLOATS[2:]):
            for pair in zip(gradients(found, ours), expected_gradients, strict=True):
                assert_close(*pair, is_gradient=True)
    return True


def table(text):
    return [source.strip() for line in text.strip().splitlines() for source in line.split(" | ")]


IN_PLACE = "+ - * / // % ** & <<"
BINARY = "+ - * / // % ** < <= == != > >= & ^ << >>"
UNARY = """
abs neg sign sqrt rsqrt square reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin
acos atan arcsinh atanh erf erfc sigmoid relu floor ceil trunc round isnan isinf isfinite logical_not
bitwise_not clone contiguous detach float double half bfloat16 long int short char byte bool cpu flatten ravel
squeeze t sum mean prod max min amax amin argmax argmin all any std var norm sort argsort nonzero trace tril
triu diagonal unbind tolist dim numel size element_size is_floating_point is_complex is_contiguous
"""
OF_TWO = """
add sub mul div true_divide floor_divide remainder fmod pow maximum minimum max min atan2 hypot logaddexp eq
ne lt le gt ge logical_and logical_or logical_xor bitwise_or clamp_min clamp_max type_as
"""

OPERATORS = [f"x {op} y, x {op} 2, 3 {op} y, x {op} z" for op in BINARY.split()]
OPERATORS += [f"x {op} 0.1, r {op} y, x {op} n" for op in BINARY.split()[:13]]
METHODS = [f"x.{name}()" for name in UNARY.split()] + [f"x.{name}(y)" for name in OF_TWO.split()]
NUMBERS = table("""
(abs(x) + 2).acosh() | -x | +x | ~x | abs(x) | x.bitwise_or(y) | x + 300 | x * -1 | x == 256 | x > -1
x + True | x * 1j | x * 1e5 / 1e5
x * np.float64(2), np.float64(2) * x, np.float64(1) < x, np.float32(2) - x, np.int64(2) * x
x * a, x - a, x @ a, a / y | np.multiply(np.float64(2), x) | x == None, x != "one" | x ** 0, x ** 1, x ** 3
x ** 0.5 | x ** -1 | x ** -2.0 | 0 ** abs(y) | 2.0 ** y | x.abs() ** (y * 0) | x.round(decimals=1)
x.clamp(0, 1), x.clip(min=1), x.clamp(max=r), x.clamp(v, 3 + v * 0)
x.masked_fill(m, -2), x.where(m, y), x.where(m, 0.5) | x @ y.T, x @ v, v.dot(v), x.mm(y.mT), v.outer(v)
""")
REDUCING = table("""
x.sum(0), x.sum((0, 1), True), x.sum(axis=1, keepdims=True), x.sum(()), x.sum(dim=None), z.sum(0)
x.sum(dtype=torch.float64) | x.mean(-1), x.mean(1, keepdim=True) | x.mean(dtype=torch.float64) | x.prod(1)
x.std(1), x.std(axis=0, keepdims=True), x.std(False), x.var(0, False), x.var(dim=(0, 1), correction=0)
(x - x.mean()) / x.std() | x.max(1), x.min(dim=0, keepdim=True), x.max(axis=1), z.max(0)
x.max(1)[0], x.max(1).indices, x.min(-1).values | p, q = x.max(0); p * q | x.amax(1), x.amin((0, 1), True)
x.argmax(1), x.argmin(0, True), x.argmax(keepdim=True), z.argmax() | x.all(1), x.any((0, 1), True), x.all(())
x.cumsum(1), x.cumsum(axis=0), z.cumsum(0) | x.cumprod(0)
x.norm(dim=1), (x * 0).norm(), x.norm(1), x.norm(math.inf) | x.softmax(1), x.log_softmax(0)
x.logsumexp(1), x.logsumexp((0, 1), True) | [k * 1 for k in x.nonzero(as_tuple=True)]
x.sort(0), x.sort(descending=True), x.sort(dim=1, stable=True).indices, x.argsort(1, True), z.sort()
x.gather(1, i[:, None]), x.take(i) | x[x != 1].sum(), (x[m] * 2).sum() | x[m].std(), x[m].max() | x[m] + y[m]
""")
VIEWS = table("""
x | x.T, x.mT, x.transpose(0, 1), x.transpose(1, 1), x.permute(1, 0) | x.swapaxes(0, 1), x.movedim(0, 1)
x[:, :3] - x[:, :3].transpose(0, 1) | x.real | x.imag | x.conj() * 1 | x.data, x.detach()[1:], x.detach() * x
x.view(-1), x.view(2, 6), x.reshape((n, -1)), x.T.reshape(-1), x.view_as(y), x.flatten(1)
x.unflatten(1, (2, 2)) | x.unsqueeze(1), x[None].squeeze(0), x.squeeze(0), x.T.contiguous()
(x.T * 2).is_contiguous(), x.T.clone().T.view(-1)
v.expand(3, 4), v.expand_as(x), (v * 2).expand(2, -1), v.broadcast_to((1, 4)) | v.repeat(2), x.repeat(2, 1, 2)
x.split(3, 1), x.split([1, 2]), x.chunk(2, dim=-1), x.unbind(1)
x.narrow(1, -3, 2), x.select(1, -1), x.diagonal(1) | x.flip(0), x.flip((0, 1)), reversed(x), list(x)
w = x * 2; w, w[0], w.T, w.detach(), w | x.float().view(torch.int32)
x[0], x[1, 2], x[-1, ...], x[1:, ::2], x[None, :, None], x[:0], x[:, n] | x[i[0]], z[None], z[...], x[: i[0]]
x[i], x[:, i], x[i, i], x[[0, 2]], x[m], x[:, m[0]], x[np.array([1, 0])], x[..., [1]], x[range(2)]
w = x.reshape(2, 3, 2); w[0, :, [0, 1]], w[[0, 1], :, 1], w[1, None, i], w[[1], ..., 0]
np.transpose(x * 1.0), np.reshape(y * 1.0, -1)
x.to(torch.float64), x.to(y), x.to(y.dtype), x.to(x.device), x.to("cpu", copy=True)
x.new_zeros(2, n), x.new_ones((2,)), x.new_full((3,), 2), x.new_zeros(x.shape, dtype=torch.int32)
""")
WRITES = [f"w = x * 1; w {op}= y; w" for op in IN_PLACE.split()] + table("""
x += 1; x | x[0] = 2.7; x | x[1:, 0] *= 2; x | x[m] = 0; x | x[i[:2]] = y[:2]; x | x.T[0].zero_(); x
z += 1; z | w = x.clone(); w.add_(y).mul_(2).clamp_(0, 5); w | w = x * 1; u = w[0]; u.neg_(); w
w = x.clone(); w[0] = v; w | x.copy_(v), y.fill_(3) | w = x.sum(); u = w; w += 1; u
w = x.clone(); w[0, 0] += z; w[w == 1] = z; w | w = x.clone(); u = w; w += a; w, u
w = x * 1; w.reshape(-1)[0] = 9; w.T.reshape(-1)[1] = 8; w | w = x[:, :3] * 1; w.diagonal().zero_(); w
w = x.new_zeros(4); u = w.detach(); w += v; u * w
""")
QUESTIONS = table("""
x.shape, x.size(), x.size(-1), x.ndim, len(x), x.shape.numel(), x.nbytes, x.itemsize
x.dtype, x.device, x.is_cuda
x.dtype == torch.float32, x.dtype is y.dtype, x.dtype in (torch.int8, torch.uint8), x.dtype == np.float32
str(x.dtype), f"{x.device}", x.dtype.is_floating_point, x.device.type, x.requires_grad, (x * 2).requires_grad
isinstance(x, torch.Tensor), isinstance(x * 2, np.ndarray), type(x) is torch.Tensor, torch.is_tensor(x)
type(x).__name__, isinstance(x, torch.nn.Parameter), isinstance(x.dtype, torch.dtype)
isinstance(x.shape, tuple)
hasattr(x, "astype"), hasattr(x, "numpy"), hasattr(x, "grad"), getattr(x, "label", None), x.float() is x
z.item(), x * z.item(), x[1, :1].item() | x * float(z), int(z), bool(z), complex(z) | x * math.exp(z) | 1 in x
[0, 1, 2, 3][z] | x if z > 1 else y | max(z, z * 2), sum(x) | np.exp(y).std(), np.clip(x, 0, 1).var()
np.where(m, x, y).std() * y
""")
SOURCES = OPERATORS + METHODS + NUMBERS + REDUCING + VIEWS + WRITES + QUESTIONS


# These fall back for one dtype.
REFUSED = dict.fromkeys(["x.asin()", "x.acos()", "x.logaddexp(y)"], torch.complex64)
REFUSED |= {"x.logsumexp(1), x.logsumexp((0, 1), True)": torch.complex64, "x * 1j": torch.float16}


@pytest.mark.parametrize("source", SOURCES)
def test_values_dtypes_views_and_gradients_are_pytorchs(source):
    assert [dtype for dtype in DTYPES if REFUSED.get(source) != dtype and compare(source, dtype)]


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_the_kernels_agree_too(source):
    assert any(
        compare(source, dtype, backend="cpu", calls=3)
        for dtype in (torch.float32, torch.int64, torch.complex64)
    )


@pytest.mark.parametrize("dtype", DTYPES[:-1])
def test_promotion_between_tensors(dtype):
    source = "x + y, x / y, x * z, z + x, x < z, x.sum() * z, x.maximum(y), x.where(m, z)"
    assert all(
        compare(source, dtype, other) for other in (torch.float64, torch.float16, torch.int8, torch.int64)
    )


def test_a_model_is_one_plan_and_one_kernel(backend):
    source = "w = (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + r); w.clamp(min=0).softmax(-1)"
    before = fusejit.stats()

    assert compare(source, torch.float32, backend=backend, calls=4)

    assert fusejit.stats().traces - before.traces == 2
    assert len(fusejit.explain(function_of(source), *arguments(torch.float32)).kernels) == 1


FALLING_BACK = table("""
x.median() | x.topk(2) | x.add(y, alpha=2) | x.div(y, rounding_mode="floor") | x.detach().numpy().tolist()
x.var(correction=2) | x[m.byte()] | x[[[0, 1], [1, 0]]] | x.norm(3) | torch.sin(x) | x.grad_fn | x.stride()
w = x * 1; w.detach().add_(1); w * w | w = x * 1; w.data[0] = 0; w | x.double().view(torch.int32) | x[True]
w = x.detach(); w += a; w | x.to("meta").shape | {x: 2}[x] * x | math.prod([x, y])
""")


@pytest.mark.filterwarnings("ignore:.*(uint8|non-tuple):UserWarning")
@pytest.mark.parametrize("source", FALLING_BACK)
def test_anything_else_is_left_to_pytorch(source):
    with warnings.catch_warnings(action="ignore", category=fusejit.FallbackWarning):
        assert compare(source, torch.float32, strict=False, calls=3)


@pytest.mark.parametrize(("source", "dtype"), REFUSED.items())
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_dtype_without_a_rule_is_left_to_pytorch(source, dtype):
    with pytest.warns(fusejit.FallbackWarning):
        assert compare(source, dtype, strict=False)


@pytest.mark.parametrize(
    "source",
    table("""
x + y.T | x @ y | x.view(5) | x.T.view(-1) | x.sum(2) | x[3] | x[i + 1] | x.item() | float(x)
bool(x) | len(z)
x.gather(1, i[:, None] - 1) | i // (i * 0) | i % (n - 3) | i.add_(0.5) | x[:0].max() | x.nothing | i ** -n
"""),
)
def test_errors_are_pytorchs(source):
    f = function_of(source)
    with pytest.raises(Exception) as expected:
        f(*arguments(torch.float32))

    with pytest.raises(expected.type):
        fusejit.jit(f, strict=True)(*arguments(torch.float32))


def test_an_error_that_the_function_catches_is_not_answered_by_numpy():
    def mean(t):
        try:
            return t.mean()
        except RuntimeError:
            return t.sum()

    assert fusejit.jit(mean, strict=True)(torch.arange(4)).item() == 6


NUMPY_SPELLINGS = table("""
x - x.max(axis=1, keepdims=True) | 2 * x.min(1)[:, None] + x | np.exp(-x.max(1)).sum() | x.std(axis=1, ddof=0)
x.astype(np.float32) | x.copy().std() | x[::-1, ::-2] | x.transpose() | x.transpose((1, 0)) | x.round(1)
x.sum() / x.size | np.sum(x.astype(np.float32)) / x.size | np.arange(x.size) * x.reshape(x.size) | x.cumsum()
x + np.zeros(x.shape, x.dtype) | x * np.finfo(x.dtype).eps | x * x.dtype.type(2) | x.repeat(2, axis=0)
(x > 0).mean() | a * x, a - x, a < x, a @ x.T | np.std(x), np.var(x, axis=0), np.mean(i), np.sort(x) | i @ x
x.dot(y.T) | np.concatenate([x, y]) | np.einsum("ij,j", x, v) | np.array([z, z]) | np.r_[v, z] | np.float64(z)
np.add.reduce(x) | np.log1p(a)[i] * z | w = np.zeros(4); w[i[:2]] = v[:2]; w += v; w | x * [1, 2, 3, 4]
w = x * 1; w -= np.mean(x, axis=0); w | w = x * 1; np.add(w, y, out=w); w | divmod(x, 2)[1] | np.size(x) * x
""")


@pytest.mark.parametrize("source", NUMPY_SPELLINGS)
def test_what_only_numpy_can_run_has_numpys_meaning(source):
    f, given = function_of(source), arguments(torch.float64)
    arrays = [t.detach().numpy() if isinstance(t, torch.Tensor) else t for t in given]

    found = leaves(fusejit.jit(f, strict=True, backend="numpy")(*given))

    for ours, theirs in zip(found, leaves(f(*arrays)), strict=True):
        assert_close(ours, torch.from_numpy(np.array(theirs)))
    total = sum(t.sum() for t in found if t.is_floating_point())
    if total.requires_grad:

        def loss(*floats):
            return sum(np.sum(t) * 1.0 for t in leaves(f(*floats, *arrays[4:])))

        with warnings.catch_warnings(action="ignore"):
            expected = fusejit.grad(loss, (0, 1, 2, 3), backend="numpy")(*arrays[:4])
        found = torch.autograd.grad(total, given[:4], materialize_grads=True)
        torch.testing.assert_close(found, tuple(map(torch.tensor, expected)))


@pytest.mark.parametrize(
    "source",
    table("""
np.argmax(w) | np.argsort(w) | np.array_split(w, 2)[0] | np.clip(w, 0, 1) | np.cumsum(w) | np.delete(w, 0)
np.repeat(w, 2) | np.round(w) | np.squeeze(w) | np.swapaxes(w, 0, 1) | np.take(w, [0, 1]) | np.linalg.inv(w)
np.linalg.svd(w).S | np.linalg.svd(w).U | np.linalg.eigh(w)[0] | np.linalg.eigh(w)[1] | np.linalg.solve(w, w)
np.sort(w) | np.ravel(w) | np.dot(w, w) | np.diff(w) | np.modf(w)[0]
np.asarray(w) | np.add.reduce(w) | np.add.outer(w, w) | np.linalg.norm(w) | np.zeros_like(w)
np.stack([w, w])
"""),
)
def test_a_numpy_function_gives_a_tensor_where_it_does_without_jit(source):
    assert compare(f"w = y[:, :3]; isinstance({source}, torch.Tensor)", torch.float32)


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: default_dtype(torch.float64),
    ],
    ids=["no_grad", "inference", "autocast", "default_dtype"],
)
def test_a_mode_holds_around_the_call_and_inside_it(mode):
    def f(x, i):
        return x @ x.T, x * 2, i / 2

    def inside(x, i):
        with mode():
            first = f(x, i)
        return first, f(x, i)

    x, *_, i, _, _, _, _ = arguments(torch.float32)
    compiled, falling_back = fusejit.jit(f, strict=True), fusejit.jit(inside)
    for _ in range(3):
        with mode():
            first = compiled(x, i)
        with warnings.catch_warnings(action="ignore", category=fusejit.FallbackWarning):
            results = (first, compiled(x, i)), falling_back(x, i)

        for found in results:
            assert outline(found, [x]) == outline(inside(x, i), [x])
            torch.testing.assert_close(found, inside(x, i))


@contextlib.contextmanager
def default_dtype(dtype):
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(usual)


def test_a_no_grad_block_is_compiled():
    @fusejit.jit(strict=True)
    def scaled(t):
        positive = np.where(t > 0, t, 0)
        with torch.no_grad():
            scale, first, total = t.sum(), t[0], np.sum(positive)
        return (t / scale * first * total).sum()

    before = fusejit.stats()
    for _ in range(4):
        t = torch.tensor([2.0, 4.0], requires_grad=True)
        scaled(t).backward()

        assert t.grad.tolist() == pytest.approx([2, 2])
    assert fusejit.stats().traces - before.traces == 2


def test_enable_grad_inside_a_call_without_gradients():
    def f(t):
        with torch.enable_grad():
            return (t * t).sum()

    t = torch.tensor([1.0, 2.0], requires_grad=True)
    with torch.no_grad(), pytest.warns(fusejit.FallbackWarning):
        loss = fusejit.jit(f)(t)

    assert torch.autograd.grad(loss, t)[0].tolist() == [2, 4]


@pytest.mark.parametrize(
    "view", [lambda t: t.T, lambda t: t[1:, 1::2], lambda t: t[0].expand(2, 4), lambda t: t.conj()]
)
@pytest.mark.filterwarnings("ignore::fusejit.FallbackWarning")
def test_views_of_and_writes_to_an_argument_that_is_itself_a_view(view):
    def f(t):
        t[0, 0] += 1
        return t[1], t.T[1:], t.real

    ours, theirs = (arguments(torch.complex64)[0].detach() for _ in range(2))
    found, expected = fusejit.jit(f)(view(ours)), f(view(theirs))

    assert outline(found, [ours]) == outline(expected, [theirs])
    torch.testing.assert_close((found, ours), (expected, theirs))


def test_one_tensor_given_twice_or_also_captured_is_one_object():
    weight, other = torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(2))
    f = fusejit.jit(lambda a, b: (a is b, a is weight, type(a) is torch.nn.Parameter), strict=True)

    for _ in range(3):
        assert [f(other, other), f(weight, other)] == [(True, False, True), (False, True, True)]


def test_transformations_hand_tensors_on():
    def spread(t):
        return t.std() * t.transpose(0, 1)[0, 1]

    ruled = fusejit.custom_vjp(spread)
    ruled.defvjp(lambda t: (spread(t), t), lambda t, g: (g * t.sigmoid(),))
    t = arguments(torch.float64)[0]
    (gradient,) = torch.autograd.grad(spread(t), t)

    def f(t):
        marked = fusejit.barrier(t).std() + fusejit.stop_gradient(t).std()
        return marked, fusejit.checkpoint(spread)(t), ruled(t).abs(), fusejit.grad(spread)(t).std()

    torch.testing.assert_close(fusejit.value_and_grad(spread)(t), (spread(t), gradient))
    expected = 2 * t.std(), spread(t), spread(t).abs(), gradient.std()
    torch.testing.assert_close(fusejit.jit(f, strict=True)(t), expected)
    torch.testing.assert_close(torch.autograd.grad(ruled(t), t)[0], t.sigmoid())


def test_no_plan_keeps_a_tensor_or_a_module_alive():
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(3))

        @fusejit.jit(strict=True)
        def forward(self, x):
            return (x * self.weight).tanh(), x[1:]

    module, x = Scale(), torch.ones(3)
    for _ in range(3):
        module(x)[0].sum().backward()
    watched = [weakref.ref(each) for each in (module, module.weight, x, x.untyped_storage())]

    del module, x
    gc.collect()

    assert [each() for each in watched] == [None] * 4
