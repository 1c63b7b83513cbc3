"""Random NumPy programs: views, reductions, indexing and writes over arrays of any layout."""

import math

import numpy as np

SMALL_EXTENTS = [1, 2, 3, 4, 5, 7, 16, 19]
LARGE_EXTENTS = [1, 3, 8, 13, 64, 67, 256, 300, 1024, 2051]
MOST_ELEMENTS = 1_000_000  # a column beside a row must not fill the memory


def random_key(rng, shape):
    key = []
    for n in shape:
        start, stop = sorted(rng.choice([0, 1, n // 2, n - 1, n, n]) for _ in "ab")
        choices = [
            slice(None),
            slice(None),
            slice(start, max(stop, start + 1)),
            slice(1, None),
            slice(None, -1),
        ]
        choices += [slice(None, None, rng.choice([-1, 2, 3, -2]))] + ([rng.randrange(n)] if n else [])
        key.append(rng.choice(choices))
    return (*key, Ellipsis)


def random_shape_of_size(rng, size):
    shape = []
    for _ in range(rng.randrange(3)):
        shape.append(rng.choice([d for d in range(1, min(size, 70) + 1) if size % d == 0] or [1]))
        size //= shape[-1]
    shape.append(size)
    rng.shuffle(shape)
    return tuple(shape)


def broadcast_size(*shapes):
    try:
        return math.prod(np.broadcast_shapes(*shapes))
    except ValueError:
        return 0


def random_step(rng, arrays, smooth):
    """A line of Python that makes a new array from `a`, the list of those so far, or writes to one."""
    i, j = (rng.choice([-1, -1, -2, *range(len(arrays))]) % len(arrays) for _ in "ij")
    x, y, shape = f"a[{i}]", f"a[{j}]", np.shape(arrays[i])
    other = np.shape(arrays[j])
    pairs = [(shape, other), ((*shape, 1), other), (shape, shape[::-1]), (shape, (*other[:-1], 1))]
    is_safe = all(broadcast_size(*pair) <= MOST_ELEMENTS for pair in pairs)
    axis = rng.randrange(max(len(shape), 1))
    axes = tuple(k for k in range(len(shape)) if k == axis or rng.random() < 0.25)
    n, key = (shape or [1])[axis], random_key(rng, shape)
    count, step, below_zero = rng.choice([1, 5, 40]), rng.choice([1, 3, 7]), rng.choice([0, n])
    picks = f"(np.arange({count}) * {step} % {max(n, 1)} - {below_zero})"
    picked = f"({'slice(None), ' * axis}{picks},)"
    reduction = rng.choice(["sum", "sum", "mean"] if smooth else ["sum", "sum", "max", "min"])
    made = [
        f"{x} + {y}", f"{x} - {y}", f"{x} * {y}", f"{x} * 3 + 1", f"{x}[..., None] + {y}", f"{x} + {x}.T",
        f"{x}[{key}]", f"{x}[{key}]", f"{x}.T", f"np.moveaxis({x}, {axis}, -1)",
        f"{x}.reshape({random_shape_of_size(rng, math.prod(shape))})",
        f"{x}.{reduction}(axis={axes})", f"{x}.{reduction}(axis={axes}, keepdims=True)",
        f"{x} - {x}.{reduction}(axis={axes}, keepdims=True)",
        f"{x} * {y}.{reduction}(axis=-1, keepdims=True)",
        f"np.roll({x}, {rng.choice([1, -1, 5])}, {axis})", f"np.diff({x}, axis={axis})",
        f"np.concatenate([{x}, {y} * 2], {axis})", f"np.stack([{x}, {x} * 2, {y}], {rng.choice([0, -1])})",
        f"np.pad({x}, 1)", f"{x}[{picked}]", f"np.cumsum({x}, {axis})",
    ]  # fmt: skip
    # A row kernel whose result is also summed over the other axes, as in a layer norm's gradient.
    rows = tuple(range(axis))
    centred = f"({x} - {x}.{reduction}(axis={tuple(range(axis, len(shape)))}, keepdims=True))"
    made += [f"({centred} * {x}).sum(axis={rows}) + {centred}", f"{centred}.sum() + {centred}[None]"]
    made += [f"np.sin({x})", f"np.tanh({x}) * {y}"] if smooth else [
        f"np.maximum({x}, {y})", f"np.where({x} > 0, {y}, {x})", f"{x} % 7", f"{x}.astype(np.int16)",
        f"np.argmax({x}, {axis})", f"({x} > 1).any(axis={axes})",
    ]  # fmt: skip
    writes = [
        f"{x}[{key}] = 2", f"{x}[{key}] += 1", f"{x}[{key}] = {y}", f"{x} += {y}",
        f"{x}[{key}] = {x}[{key}] * 2", f"{x}[{key}] = np.flip({x}[{key}])",
        f"{x}[{picked}] = {x}[{picked}] + 1", f"np.add.at({x}, {picked}, {x}.dtype.type(1))",
    ]  # fmt: skip
    if not smooth:
        writes.append(f"{x}[{x} > 1] = -1")
    if not is_safe:
        made = [line for line in made if y not in line.replace(x, "", 1) and f"+ {x}.T" not in line]
    return rng.choice(writes) if rng.random() < 0.2 else f"a.append({rng.choice(made)})"


def random_argument(rng, shape, dtype, smooth):
    """Makes equal arrays of one layout. Whole numbers keep every sum exact in any order."""
    seed, order = rng.randrange(2**32), rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 1, 1, 2, -1]) for _ in shape]
    order = order if rng.random() < 0.3 else sorted(order)

    def make():
        full = [shape[k] * abs(steps[k]) for k in order]
        draws = np.random.default_rng(seed)
        data = draws.uniform(-1, 1, full) if smooth else draws.integers(-3, 4, full)
        return np.asarray(data, dtype).transpose(np.argsort(order))[
            (*[slice(None, None, s) for s in steps], ...)
        ]

    return make


def random_program(rng, *, large=False, smooth=False, most_steps=10, limit=None):
    """Returns (function, argument maker, source). Lines that NumPy rejects are left out."""
    limit = limit or (150_000 if large else 2_000)
    shape = (limit + 1,)
    while not (limit // 4 if large else 0) <= math.prod(shape) <= limit:
        shape = [rng.choice(LARGE_EXTENTS if large else SMALL_EXTENTS) for _ in range(rng.randrange(4))]
    dtypes = [np.float64] if smooth else [np.float64, np.float64, np.int32, np.int64]
    shapes = [shape, shape, [rng.choice([n, n, 1]) for n in shape[rng.randrange(2) :]]]
    makers = [random_argument(rng, shape, rng.choice(dtypes), smooth) for shape in shapes]
    arrays, lines = [make() for make in makers], []
    for _ in range(rng.randint(1, most_steps)):
        line = random_step(rng, arrays, smooth)
        try:
            exec(line, {"np": np, "a": arrays})
        except (ValueError, TypeError, IndexError):
            continue
        if smooth and line.startswith("a.append") and not np.all(np.abs(arrays[-1]) < 300):
            arrays.pop()  # finite differences say nothing about NaN, or through the sine of a huge number
            continue
        lines.append(line)
        if np.size(arrays[-1]) > 3 * limit or any(np.any(np.abs(array) > 1e4) for array in arrays[-1:]):
            break
    returned = sorted({len(arrays) - 1, *rng.sample(range(len(arrays)), rng.randrange(len(arrays)))})
    start = "a = [x + 0, y + 0, z + 0]" if smooth and all(shapes) else "a = [x, y, z]"
    source = "\n    ".join(["def program(x, y, z):", start, *lines, f"return [a[k] for k in {returned}]"])
    namespace = {"np": np}
    exec(source, namespace)
    return namespace["program"], lambda: [make() for make in makers], source


def random_loop(rng):
    """As `random_program`: a loop of small reads and writes in arrays too large to be worth copying."""
    height, width = rng.choice([(9, 8000), (40, 1800), (1800, 40)])
    length = rng.choice([1, 6, 30])

    def window(array, rows):
        row, column, step = rng.randrange(4), rng.choice([0, 0, 1, 3, 8]), rng.choice([1, 1, 1, -1])
        return f"{array}[t + {row} : t + {row + rows}, {column} : {column + length}][:, ::{step}]"

    lines = []
    for _ in range(rng.randint(1, 4)):
        rows = rng.choice([1, 1, 2])
        target, p, q = (window(rng.choice(names), rows) for names in ("uv", "uvx", "uvx"))
        piece = rng.choice([
            p, "0.5", f"np.sin({p}) * {q}", f"{p} - {q}.mean()", f"np.roll({p}, 1, 1) + {q}",
            f"np.tanh({p}[..., None] * x[0, :20]).mean(axis=-1)", f"{p} @ np.sin(x[1, :{length}, None])",
            f"{rng.choice('uvx')}[picks[t : t + {rows}], :{length}]",
        ])  # fmt: skip
        target = (
            f"{rng.choice('uv')}[picks[t : t + {rows}] // 2, :{length}]"
            if rng.random() < 0.2
            else f"{target}[...]"
        )
        lines.append(f"    {target} {rng.choice(['=', '=', '+=', '-='])} {piece}")
    if rng.random() < 0.3:
        lines.append(
            "    v[1:-1, 1:-1] = 0.25 * (v[2:, 1:-1] + np.roll(u, 1, 0)[1:-1, :-2]) - 0.5 * v[1:-1, 1:-1]"
        )
    source = "\n    ".join([
        "def program(x, y, z):",
        f"u = {rng.choice(['y', 'y * 2', 'np.zeros_like(y)'])}",
        f"v = {rng.choice(['z + 0', 'np.ones_like(z)'])}",
        "picks = np.argsort(np.sin(np.arange(9)) + 0 * x[0, 0])",
        f"for t in {rng.choice(['range(4)', 'range(3, -1, -1)', 'range(0, 4, 3)'])}:",
        *lines,
        f"return {rng.choice(['u, v', 'u + v', 'u[:9, :40], v[2]', 'v'])}",
    ])  # fmt: skip
    namespace = {"np": np}
    exec(source, namespace)
    makers = [random_argument(rng, (height, width), np.float64, smooth=True) for _ in "xyz"]
    return namespace["program"], lambda: [make() for make in makers], source
