"""Python's integers in loops, where they pass 64 bits: hashes and generators compile, and nothing wraps."""

import random
import warnings

import numpy as np
import pytest
from like_python import assert_same, like_python, loops_in, outcome
from random_loops import defined

import fusejit

WORD = (1 << 64) - 1
BYTES = np.random.default_rng(0).integers(256, size=400).astype(np.uint8)


def fowler_noll_vo(data, seed):
    digest = seed ^ 0xCBF29CE484222325
    for byte in data:
        digest ^= int(byte)
        digest *= 0x100000001B3
        digest &= WORD
    return digest, digest * 3, f"{digest:016x}"


def multiplicative(data, seed):
    digest = seed % 2**32
    for byte in data:
        mixed = (int(byte) * 0x01010101 * 0xCC9E2D51) & 0xFFFFFFFF
        digest = ((digest ^ (mixed << 15 | mixed >> 17)) * 0xE6546B64 + 5) % 2**32
    return digest


def congruential(data, seed):
    state, draws = seed, np.empty(len(data))
    for i in range(len(data)):
        state = (6364136223846793005 * state + 1442695040888963407) % 2**64
        draws[i] = state / 2**64 if data[i] % 2 else (state >> 11) * 2.0**-53
    return draws, state


def shifting(data, seed):
    state, words, counts = seed | 1, np.zeros(len(data), np.uint64), np.zeros(10, int)
    for i in range(len(data)):
        state ^= (state << 13) & WORD
        state ^= state >> 7
        if state > 2**63:
            state ^= (state << 17) & WORD
        words[i] = state
        counts[state % 10] += 1
    return words, counts


class SplitMix:
    def __init__(self, seed):
        self.state = seed

    def draw(self):
        mixed = self.state = (self.state + 0x9E3779B97F4A7C15) & WORD
        mixed = ((mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9) & WORD
        return float(mixed ^ (mixed >> 27)) / 2**64


def walk(data, seed):
    generator, place = SplitMix(seed), 0.0
    for step in data:
        for _ in range(int(step) % 3):
            place += step * generator.draw()
    return place, generator.state


@pytest.mark.parametrize("function", [fowler_noll_vo, multiplicative, congruential, shifting, walk])
def test_hashes_and_generators_are_native_loops(function):
    seeds = (7, 2**63 + 5, WORD, 8)
    like_python(function, *[(BYTES, seed) for seed in seeds], rtol=0, rounds=2)

    assert len(loops_in(function, BYTES, 7)) == 1


def test_a_new_seed_is_no_new_trace():
    compiled = like_python(congruential, (BYTES, 1), (BYTES, 2**63))
    traces = fusejit.stats().traces

    assert compiled(BYTES, 2**64 - 2)[1] == congruential(BYTES, 2**64 - 2)[1]
    assert fusejit.stats().traces == traces


def test_a_gradient_goes_through_such_draws():
    weights = BYTES.astype(float)

    def loss(x):
        state, total = int(BYTES[0]), 0.0
        for each in x:
            state = (6364136223846793005 * state + 1) & WORD
            total += each * (state / 2**64)
        return total

    np.testing.assert_array_equal(fusejit.grad(loss)(weights), [loss(row) for row in np.eye(len(weights))])


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x / 3,
        lambda x: (x >> 1) / (2**63 - 25),
        lambda x: 7 / (x | 1),
        lambda x: (x >> 2) == float(x >> 2),
        lambda x: float(x >> 2) > (x >> 2),
    ],
)
def test_long_integers_are_divided_and_compared_exactly(use):
    def function(data):
        state, results = 1, np.empty(len(data))
        for i, byte in enumerate(data):
            state = (state * 6364136223846793005 + int(byte)) & WORD
            results[i] = use(state)
        return results

    with pytest.warns(fusejit.FallbackWarning):
        np.testing.assert_array_equal(fusejit.jit(function)(BYTES), function(BYTES))


CONSTANTS = [3, -7, 255, 2**31 - 1, 0x9E3779B1, 2**62 + 1, 2**63, 0x9E3779B97F4A7C15, WORD, 2**70 + 9]
MASKS = ["& WORD", "& WORD", "% 2**64", "& 0xFFFFFFFF", "% 2**63", "& (2**63 + 77)", "% 1000003", "& limit"]


def random_source(rng):
    def term(depth):
        if depth == 0:
            return rng.choice(["a", "b", "a", "b", "int(byte)"])
        left, right = term(depth - 1), rng.choice([term(0), str(rng.choice(CONSTANTS))])
        left, right = rng.sample([left, right], 2)
        return rng.choice([
            *[f"({left} {rng.choice('*+-^|&')} {right})"] * 3,
            *[f"({term(depth - 1)} {rng.choice(MASKS)})"] * 2,
            f"({rng.choice('-~')}{term(depth - 1)})",
            f"({term(depth - 1)} << {rng.choice([1, 13, 64, 'int(byte) % 70'])})",
            f"({term(0)} {rng.choice(['>> 9', '>> int(byte)', '// 12345', '% 97', '// (b | 1)'])})",
        ])  # fmt: skip

    masked = lambda: f"{term(rng.randint(1, 3))} {rng.choice(MASKS)}"
    return f"""
def program(data, a, b, limit):
    total = 0
    for byte in data:
        a = {masked()}
        if {rng.choice(["byte % 2", "a > b", "a < 2**63", "a & 4", "a == b"])}:
            b = {masked()}
        total += {rng.choice(["a % 1000", "b >> 60", "1", "1", term(1) + " % 7"])}
    return a, b, total
"""


@pytest.mark.parametrize("seed", range(40))
def test_random_arithmetic_is_pythons(seed):
    program = defined(f"WORD = {WORD}" + random_source(random.Random(seed)), f"integers {seed}")
    compiled = fusejit.jit(program)

    for given in [(5, 6, WORD), (WORD, 2**63, 2**40 - 1), (-3, 9, -2), (2**65, 1, WORD), (6, 5, WORD)]:
        with warnings.catch_warnings(action="ignore", category=fusejit.FallbackWarning):
            assert_same(outcome(compiled, (BYTES, *given)), outcome(program, (BYTES, *given)))
