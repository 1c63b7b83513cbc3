"""Writes: to arguments, through views, and to arrays that share memory."""

import dataclasses
import random
import tracemalloc

import numpy as np
import pytest
from like_numpy import assert_same, check, check_calls, grid

import fusejit


def test_writes_reach_the_arguments(backend):
    def step(u, old, dt):
        new = 2 * u - old
        new[1:-1] += dt * (u[2:] - u[:-2])
        old[:] = u
        u[...] = new
        return u[1:]

    check(step, lambda: (grid(6, 2), grid(6, 2) ** 2, 0.25), backend)


def through_views(x):
    row, column = x[1], x.T[2]
    row += 10
    column[::-1] *= row[:3]
    x.reshape(-1)[5] = -1
    x[2][1:][0] = 7
    return row, x.sum()


def shifted(x):
    x[1:] = x[:-1]
    x[:, ::-1] -= x
    np.subtract(x * 4, x.T[:3, :1], out=x)


def into_concrete_buffers(x):
    buffer = np.zeros((4, 3), order="F")
    early, flat = buffer[1], buffer.ravel("K")
    buffer[0] = 5
    flat[2] = 3
    first, second = np.split(buffer, 2)
    second[...] = x[:2, :3]
    buffer[1, 1] = x[0, 0]
    return buffer, early, first + 1


def through_a_view_that_numpy_took(x):
    buffer = np.zeros(8)
    windows = np.lib.stride_tricks.sliding_window_view(buffer, 3)
    buffer[2:6] = x[0]
    return windows + 1


def casting(x):
    whole = np.zeros((3, 4), np.int16)
    whole[...] = x * 3
    whole[0] = [1.9, x[2, 3], -2, 4]
    whole[1, :2] = x[:1, 2:]
    x.fill(whole[2, 2])
    np.copyto(x, 1, where=whole > 3)
    return whole


def scalars_are_immutable(x):
    total = first = x[0, 0]
    total += 1
    x[0, 0] = 9
    zero_d = x[1, 1, ...]
    zero_d += 1
    return total, first, zero_d


def parts_and_bits(x):
    z = x + 1j
    z.imag *= x
    z.real = 2
    x.view(np.int64)[0] ^= np.int64(-(2**63))
    return z


def copies_do_not_alias(x):
    for other in (x.copy(), x.flatten(), x.T.reshape(-1), x + 0, x.astype(float), x[:, ::2].ravel()):
        other += 1


def through_flat(x):
    x.flat[::5] += 1
    x.T.flat[1:3] = [7, 8]
    x[:, ::2].flat[-1] = 9
    return x.flat[2], x.flat[1:4], sum(x.T.flat)


def setting_the_shape_and_flags(x):
    y, z = x * 2, np.zeros(3)
    y.shape = (2, -1)
    y.flags.writeable = False
    z.setflags(write=False)
    return y, z


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    "function",
    [
        *(through_views, shifted, into_concrete_buffers, through_a_view_that_numpy_took, casting),
        *(scalars_are_immutable, parts_and_bits, copies_do_not_alias, through_flat),
    ],
)
def test_writes_mean_what_they_do_in_numpy(function, order):
    check(function, lambda: (np.array(grid(3, 4), order=order),), "cpu")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # NumPy 2.5 deprecates setting the shape
def test_setting_the_shape_and_flags():
    check(setting_the_shape_and_flags, lambda: (grid(3, 4),))


def test_writes_reach_arguments_that_kernels_cannot_read_directly():
    def bump(x):
        x[1:] += x[:-1]

    check(bump, lambda: (grid(5).astype(">f8"),), "cpu")
    check(bump, lambda: (np.frombuffer(bytearray(b"\0" + grid(5).tobytes()), offset=1),), "cpu")


def random_view(rng, x):
    choice = rng.randrange(6)
    if choice == 0:
        return x.transpose(rng.sample(range(x.ndim), x.ndim))
    if choice == 1:
        first = rng.choice([k for k in range(1, x.size + 1) if x.size % k == 0] or [1])
        return x.reshape((first, x.size // first), order=rng.choice("CF"))
    if choice == 2:
        return x.ravel(rng.choice("CFK"))
    slices = [slice(None), slice(None, None, -1), slice(1, None), slice(None, None, 2), slice(None, -1)]
    key = [rng.choice([*slices, *[rng.randrange(-n, n)] * 2] if n else slices) for n in x.shape]
    if x.ndim < 4:
        key.insert(rng.randrange(len(key) + 1), rng.choice([None, ...]))
    return x[tuple(key) if any(part is ... for part in key) else (*key, ...)]


def random_program(seed, *arguments):
    rng, arrays = random.Random(seed), [*arguments, np.arange(12.0).reshape(3, 4)]
    for _ in range(14):
        x, action = rng.choice(arrays), rng.randrange(7)
        other = rng.choice([y for y in arrays if y.shape == x.shape])
        if action < 4:
            arrays.append(random_view(rng, x))
        elif action == 4:
            x += other * 2 + 1
        elif action == 5:
            x[...] = other - 3
        else:
            arrays.append(np.asarray(x - other))
    return arrays


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_random_views_and_writes_on_overlapping_arguments(backend):
    def make():
        base = np.arange(36.0).reshape(6, 6)
        return base[1:5, :3], base.T[::-1, 2:], np.asfortranarray(base[:2].reshape(2, 3, 2)), base

    for seed in range(150 if backend == "numpy" else 10):
        ours, theirs = make(), make()
        got = fusejit.jit(random_program, backend=backend, strict=True)(seed, *ours)
        assert_same((got, ours), (random_program(seed, *theirs), theirs))


def test_overlap_is_guarded_on_warm_calls():
    def update(target, source):
        before = source + 0.5
        target *= 2
        target += source
        return before, source + 0.5

    def windows(first, second):
        def make():
            base = grid(12)
            return base[first], base[second]

        return make

    apart = lambda: (grid(4), grid(4))
    same = lambda: (grid(4),) * 2
    starts = [windows(slice(a, a + 4), slice(b, b + 4)) for a, b in [(0, 4), (2, 0), (1, 0), (0, 1), (3, 3)]]
    interleaved = windows(slice(0, 8, 2), slice(1, 9, 2))
    check_calls(update, [apart, apart, apart, *starts, same, interleaved, *starts, same, apart], "cpu")


def test_an_argument_may_overlap_a_captured_array():
    state = np.zeros(4)

    @fusejit.jit(strict=True)
    def bump(x):
        x += 1
        return state * 2

    for x in (np.zeros(2), np.zeros(2), np.zeros(2), state[1:3], state[1:3], state[:2], np.zeros(2)):
        assert_same(bump(x), state * 2)
    assert state.tolist() == [1, 3, 2, 0]


def test_a_traced_integer_selects_a_view_without_a_new_trace():
    def f(x, i):
        row = x[np.argmax(x[:, 0])]
        row += 100
        x[i, i] = x[-i, 0]
        return x[i].sum()

    compiled = check(f, lambda: (grid(3, 3), 1), "cpu")
    traces = fusejit.stats().traces
    ours, theirs = grid(3, 3)[::-1].copy(), grid(3, 3)[::-1].copy()
    assert_same((compiled(ours, -2), ours), (f(theirs, -2), theirs))
    assert fusejit.stats().traces == traces


def test_a_returned_row_at_a_traced_integer_is_a_view():
    check_calls(lambda x, i: x[i], [lambda i=i: (grid(3, 2), i) for i in (0, 0, 2, -1, np.int8(1), 0)])


def test_a_read_only_argument_raises_on_a_warm_call_too():
    def bump(a, b):
        a += 1
        b[0] = 5

    compiled = check(bump, lambda: (grid(3), grid(3)))
    a, frozen = grid(3), grid(3)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="assignment destination is read-only"):
        compiled(a, frozen)
    assert_same((a, frozen.copy()), (grid(3) + 1, grid(3)))


@pytest.mark.parametrize(
    ("statement", "error"),
    [(lambda x, k: x[k[0]], IndexError), (lambda x, k: k**k, ValueError)],
)
def test_a_failing_statement_keeps_earlier_writes_and_makes_no_later_ones(statement, error, backend):
    def f(x, k):
        x += 1
        statement(x, k)  # its result is never used
        x *= 2

    compiled = check(f, lambda: (grid(3), np.array([2, 1])), backend)
    x = grid(3)
    with pytest.raises(error):
        compiled(x, np.array([-4, 1]))
    assert_same(x, grid(3) + 1)


def test_an_update_of_an_argument_allocates_nothing_of_its_size():
    @fusejit.jit(strict=True)
    def poke(x, k):
        x[3:6] += 1
        x[k[0]] = 7

    x, k = np.zeros(1_000_003), np.array([9])
    tracemalloc.start()
    for _ in range(3):
        poke(x, k)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x[:10].tolist() == [0, 0, 0, 3, 3, 3, 0, 0, 0, 7]
    assert peak < x.nbytes / 2


@dataclasses.dataclass
class Counter:
    total: np.ndarray
    steps: int = 0

    def add(self, x):
        self.total = self.total + x
        self.steps += 1
        return self


def test_changes_to_containers_reach_the_caller():
    def f(params, log, counter):
        params["w"] = params["w"] * 2
        params["inner"].append(params.pop("b"))
        log[0] = params["inner"]
        counter.add(params["w"])

    make = lambda: ({"w": grid(2), "b": grid(3), "inner": [1.5]}, [None], Counter(grid(2)))
    compiled = check(f, make)
    params, log, counter = make()
    inner = params["inner"]
    compiled(params, log, counter)
    assert log[0] is params["inner"] is inner


def test_a_returned_container_is_the_callers_own():
    add, counter = fusejit.jit(Counter.add, strict=True), Counter(np.zeros(2))
    for _ in range(4):
        assert add(counter, np.ones(2)) is counter
    assert (counter.total.tolist(), counter.steps) == ([4, 4], 4)


def test_a_changed_list_that_is_passed_twice_is_one_list():
    def f(a, b):
        a[0] = a[0] + 1
        return b[0]

    compiled = check(f, lambda: ([grid(2)], [grid(2)]))
    for _ in range(4):
        shared = [grid(2)]
        assert compiled(shared, shared) is shared[0]
        assert_same(shared[0], grid(2) + 1)
