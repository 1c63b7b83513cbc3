"""The source of random programs whose loops change Python lists."""

import random

NAMES = ("a", "b", "c")
FRESH = ("[0] * 6", "[0.5, 1, 2, 3, 4, True]", "list(range(6))", "[s] * 6", "[k * 0.5 for k in range(6)]")


class Writer:
    def __init__(self, seed, may_escape):
        self.rng, self.may_escape = random.Random(seed), may_escape

    def index(self, counters):
        return self.rng.choice([*counters, *counters, "0", "-1", *[f"{x} - 3" for x in counters], "n"])

    def place(self, counters):
        if self.rng.random() < 0.25:
            return f"t[{self.index(counters)}][{self.index(counters)}]"
        return f"{self.rng.choice(NAMES)}[{self.index(counters)}]"

    def number(self, counters):
        first, second = self.place(counters), self.place(counters)
        forms = [first, f"{first} + {second}", f"{first} * 0.5", f"max({first}, {second})", "1", "2.5"]
        forms += [f"x[{self.index(counters)}]", f"len({self.rng.choice(NAMES)})", *counters]
        return self.rng.choice(forms)

    def statement(self, counters, depth):
        p, q = self.rng.sample(NAMES, 2)
        luck = self.rng.random()
        if luck < 0.25 and depth < 3 and len(counters) < 2:
            counter = "ij"[len(counters)]
            head = self.rng.choice([f"for {counter} in range({x}):" for x in ("6", "n", "1, 5")])
            return [head, *self.block([*counters, counter], depth + 1)]
        if luck < 0.35 and depth < 3 and counters:
            sides = [self.block(counters, depth + 1) for _ in "ab"]
            return [f"if x[{self.index(counters)}] > 0:", *sides[0], "else:", *sides[1]]
        if luck < 0.75:
            return [f"{self.place(counters)} {self.rng.choice(['=', '=', '+='])} {self.number(counters)}"]
        choices = [
            [f"{p}, {q} = {q}, {p}"],
            [f"{p} = {q}", f"{q} = {self.rng.choice(FRESH)}"],
            [f"{p} = {q}[:]"],
            [f"{p} = {q}.copy()"],
            [f"{p} = list({q})"],
            [f"{p}.append({self.number(counters)})"],
            [f"{p}.append({self.number(counters)})", f"total += {p}.pop()"],
            [f"total += max({p}) + sum({q})"],
            [f"total += {self.number(counters)}"],
        ]
        escapes = [
            [f"{p} = {q}"],
            [f"held[0] = {p}"],
            ["held[1] = t[2]"],
            ["held[0][1] = 7"],
            ["t[0] = t[1]"],
        ]
        return self.rng.choice(choices + escapes * self.may_escape)

    def block(self, counters, depth):
        statements = [self.statement(counters, depth) for _ in range(self.rng.randint(1, 3))]
        return [f"    {line}" for lines in statements for line in lines]


def source(seed):
    """With an odd seed, lists may come to have two names."""
    writer = Writer(seed, seed % 2)
    lines = [f"{name} = {writer.rng.choice(FRESH)}" for name in NAMES]
    lines += ["t = [[0] * 6 for _ in range(6)]", "total, held = 0, [[0, 0], None]"]
    for _ in range(2):
        lines += [*writer.statement([], 3), "for i in range(6):", *writer.block(["i"], 1)]
    lines.append("return total, a, b, c, t, held, a is b, held[0] is c")
    return "def program(x, s, n):\n" + "".join(f"    {line}\n" for line in lines)
