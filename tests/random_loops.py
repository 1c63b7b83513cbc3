"""Seeded programs with loops, branches, jumps and writes, as source text."""

import linecache
import math
import random

import numpy as np

SIZE = 7
FLOATS, INTEGERS, VECTORS = ("a", "b", "c"), ("m", "n"), ("u", "v", "x")


class Writer:
    """A smooth program has no kink in its floats, so a complex step can go through it."""

    def __init__(self, seed, smooth):
        self.random, self.smooth = random.Random(seed), smooth
        self.indices, self.loops, self.names = [], 0, 0

    def pick(self, *makers):
        choice = self.random.choice(makers)
        return choice() if callable(choice) else choice

    def integer(self, depth=2):
        if depth == 0:
            return self.pick(*INTEGERS, *self.indices, *self.indices, "1", "2", "count")
        one = lambda: self.integer(depth - 1)
        return self.pick(
            one,
            one,
            lambda: f"({one()} {self.pick('+', '-', '*', '^', '&')} {one()})",
            lambda: f"({one()} {self.pick('%', '//')} {self.pick('2', '3', '5')})",
            lambda: f"{self.pick('min', 'max')}({one()}, {one()})",
            lambda: f"{self.pick('', 'int')}(k[{self.index(0)}])",
        )

    def index(self, depth=1):
        if self.random.random() < 0.01 and not self.smooth:
            return self.integer(depth)
        return self.pick(
            *self.indices, "-1", *[lambda: f"{self.integer(depth)} % {SIZE}{self.pick('', '', ' - 3')}"] * 2
        )

    def span(self):
        return self.pick(
            f":{self.index(0)}",
            f"{self.index(0)}:",
            f"{self.index(0)}:{self.index(0)}",
            f"{self.index(0)}::-2",
        )

    def number(self, depth=2):
        if depth == 0:
            return self.pick(*FLOATS, "0.5", "s", lambda: f"{self.pick(*VECTORS)}[{self.index()}]")
        one, span = lambda: self.number(depth - 1), self.span()
        kinks = [
            lambda: f"{self.pick('min', 'max')}({one()}, {one()})",
            lambda: f"{self.pick('abs', 'float', 'math.cos')}({one()})",
            lambda: f"np.abs({self.pick(*VECTORS)}).max()",
        ]
        return self.pick(
            one,
            lambda: f"({one()} {self.pick('+', '-', '*')} {one()})",
            lambda: f"({one()} / (9 + np.sin({one()})))",
            lambda: f"np.{self.pick('sin', 'tanh')}({one()})",
            lambda: f"({one()} if {self.test(0)} else {one()})",
            lambda: f"g[{self.index()}, {self.index()}]",
            lambda: f"({self.pick(*VECTORS)}[{span}] @ {self.pick(*VECTORS)}[{span}])",
            lambda: f"{self.vector(0)}.{self.pick('sum', 'mean')}()",
            lambda: f"({self.integer(0)} % 4 * {one()})",
            *kinks * (not self.smooth),
        )

    def vector(self, depth=1):
        if depth == 0:
            return self.pick(
                *VECTORS, lambda: f"g[{self.index()}]", lambda: f"g[:, {self.index()}]", "u[::-1]"
            )
        one = lambda: self.vector(depth - 1)
        return self.pick(
            lambda: f"np.sin({one()} {self.pick('+', '-', '*')} {one()})",
            lambda: f"np.tanh({one()} * {self.number(0)})",
            lambda: f"np.sin(g @ {one()})",
            lambda: f"np.roll({one()}, 2)",
            lambda: f"{one()}.copy()",
            lambda: f"{one()}[k]",
        )

    def test(self, depth=1):
        simple = [
            lambda: f"{self.integer(1)} {self.pick('<', '==', '!=', '>=')} {self.integer(0)}",
            lambda: f"({self.number(0)}).real {self.pick('<', '>')} {self.pick('0.123', '-0.321')}",
        ]
        if depth == 0:
            return self.pick(*simple)
        joined = lambda: f"{self.pick('', 'not ')}{self.test(0)} {self.pick('and', 'or')} {self.test(0)}"
        return self.pick(*simple, joined, lambda: f"0 < {self.integer(0)} <= 3")

    def block(self, depth):
        return ["    " + line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth)]

    def loop(self, depth):
        self.names += 1
        i = f"i{self.names}"
        head = self.pick(
            [f"for {i} in range({self.pick('3', '6', 'count', str(SIZE))}):"],
            [f"for {i} in range({self.integer(0)} % {SIZE}{self.pick('', f', {SIZE}', ', -1, -2')}):"],
            [f"for {i}, c in enumerate({self.pick('x', 'x[::-1]', 'g[2]')}):"],
            [f"for {i}, b in zip(k, reversed(x)):"],
            [f"{i} = -1", f"while {i} < 5 and {self.pick('True', self.test(0))}:", f"    {i} += 1"],
        )
        self.indices.append(i)
        self.loops += 1
        body = self.block(depth - 1)
        self.indices.pop()
        self.loops -= 1
        return [*head, *body, *(["else:", *self.block(0)] if self.random.random() < 0.15 else [])]

    def statement(self, depth):
        vector, span = self.pick(*VECTORS), self.span()
        simple = [
            lambda: [f"{self.pick(*FLOATS)} = np.sin({self.number()})"],
            lambda: [f"{self.pick(*FLOATS)} {self.pick('=', '+=')} 0.25 * {self.number(1)}"],
            lambda: [f"{self.pick(*INTEGERS)} = {self.integer()} % 11"],
            lambda: [f"{vector}[{self.index()}] {self.pick('=', '+=', '*=')} np.cos({self.number()})"],
            lambda: [f"g[{self.index()}, {self.index()}] -= np.sin({self.number(1)})"],
            lambda: [f"{vector}[{span}] {self.pick('=', '+=')} np.sin({self.vector(0)}[{span}])"],
            lambda: [f"{self.pick('u', 'v')} {self.pick('=', '+=')} {self.vector()}"],
            lambda: [self.pick("u, v = v, u", "a, b = b, a", f"g[{self.index()}] = {self.vector()}")],
            lambda: [f"log.append({self.number(1)})"],
        ]
        jumps = ["break", "continue"] * 2 * bool(self.loops) + [f"return {self.number(0)}, u, log"]
        jumps += [] if self.smooth or self.random.random() < 0.7 else ["raise KeyError(m)"]
        nested = [
            lambda: self.loop(depth),
            lambda: [f"if {self.test()}:", *self.block(depth - 1)],
            lambda: [f"if {self.test()}:", *self.block(depth - 1), "else:", *self.block(depth - 1)],
            lambda: [f"if {self.test()}:", *self.block(0), "    " + self.pick(*jumps)],
        ]
        return self.pick(*simple, *nested * 2 * (depth > 0))


def source(seed, smooth=False):
    writer = Writer(seed, smooth)
    body = [
        "a, b, c, m, n, log = 0, 0.5, x[0], 1, k[1], []",
        "u, v = x * 0.5, np.cos(x)",
        *writer.loop(3),
        *(writer.loop(2) if seed % 3 == 0 else []),
        "return a + b * c + m - n, u - 2 * v, log",
    ]
    return "\n    ".join(["def program(x, g, k, s, count):", *body]) + "\n"


def defined(text, name):
    """With its source on record, as a notebook keeps it."""
    file, names = f"<{name}>", {"np": np, "math": math, "__name__": "program"}
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), names)
    return names["program"]


def arguments(seed):
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=SIZE), rng.normal(size=(SIZE, SIZE))
    return [x, g, rng.integers(0, SIZE, SIZE), float(rng.normal()), int(rng.integers(0, SIZE))]
