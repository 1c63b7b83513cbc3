"""Fit the polynomials of the vector math and write fusejit/loops/functions/coefficients.py.

Run `python tools/fit_coefficients.py`. It prints each fit's error before rounding, in units of
2**-24 or 2**-53, which are between half an ulp and one.
"""

import itertools
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp
import numpy as np

OUTPUT = Path(__file__).parent.parent / "fusejit/loops/functions/coefficients.py"
PRECISION = {32: 24, 64: 53}
EXP_TABLE_SIZE = {32: 32, 64: 16}
ERF_PIECES = 16
# Short binary fractions, so that their multiples are exact. Erf rounds to 1 at the last centre.
ERF_STEP = {32: 17 / 64, 64: 51 / 128}
ERF_TERMS = {32: 6, 64: 13}
ERF_LIMIT = {32: 4.0, 64: 6.0}
ERFCX_CENTRE = {32: 2.0, 64: 4.0}
GAMMA_SERIES_START = 8.0


def alternating_peaks(errors, count):
    """Where the error peaks with alternating signs, keeping the `count` largest."""
    runs = itertools.groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    size = lambda i: abs(errors[i])
    peaks = [max(run, key=size) for _, run in runs]
    while len(peaks) > count:
        least = min(peaks, key=size) if len(peaks) > count + 1 else min(peaks[0], peaks[-1], key=size)
        place = peaks.index(least)
        if 0 < place < len(peaks) - 1:
            peaks.remove(min(peaks[place - 1], peaks[place + 1], key=size))
        peaks.remove(least)
    return peaks


def remez(function, weight, low, high, terms):
    """The polynomial of least weighted error on a Chebyshev grid, lowest power first, and that error."""
    points = 24 * (terms + 1)
    low, high = mp.mpf(low), mp.mpf(high)
    grid = [low + (high - low) * (1 - mp.cospi(mp.mpf(2 * i + 1) / (2 * points))) / 2 for i in range(points)]
    values, weights = [function(x) for x in grid], [abs(weight(x)) for x in grid]
    nodes = [i * (points - 2) // terms for i in range(terms + 1)]
    for _ in range(60):
        rows = [[grid[i] ** k for k in range(terms)] + [(-1) ** n / weights[i]] for n, i in enumerate(nodes)]
        *coefficients, level = mp.lu_solve(rows, [values[i] for i in nodes])
        errors = [
            (mp.polyval(coefficients[::-1], x) - y) * w for x, y, w in zip(grid, values, weights, strict=True)
        ]
        worst = max(map(abs, errors))
        if worst < 1.01 * abs(level):
            return coefficients, worst
        nodes = alternating_peaks(errors, terms + 1)
    raise ArithmeticError("the exchange did not converge")


@dataclass
class Fit:
    """`weight` turns an error in `function` into the relative error of the result that uses it."""

    meaning: str
    function: Callable
    weight: Callable
    interval: tuple
    terms: int | None


def odd_tail(name, function, reach, terms):
    ratio = lambda z: function(mp.sqrt(z)) / mp.sqrt(z)
    meaning = f"{name} = x + x**3 P(x**2)"
    return Fit(meaning, lambda z: (ratio(z) - 1) / z, lambda z: z / ratio(z), (0, reach**2), terms)


def erfcx(x):
    return mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi) if x > 20 else mp.erfc(x) * mp.exp(x * x)


def fits(width):
    terms = lambda single, double: single if width == 32 else double
    half_step = mp.ln2 / 2 * 1.002
    table_step = half_step / EXP_TABLE_SIZE[width]
    # The quadrant is estimated in working precision, so a large angle can land a little outside it.
    octant = mp.pi / 4 * terms(1.01, 1.0002)
    log_ratio = lambda z: 2 * mp.atanh(mp.sqrt(z) / 2) / mp.sqrt(z)
    flattened = lambda x: (1 + 2 * x) * erfcx(x)
    unmapped = lambda t: ERFCX_CENTRE[width] * (1 + t) / (1 - t)
    far = lambda z: 1 / mp.sqrt(z)
    stirling = lambda x: (x - 0.5) * mp.log(x) - x + mp.log(2 * mp.pi) / 2
    series = (0, GAMMA_SERIES_START**-2)
    exp_slope = ("exp(r) = 1 + r P(r)", lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r))
    return {
        "EXP": Fit(*exp_slope, (-half_step, half_step), terms(5, 11)),
        "EXP_BETWEEN_ENTRIES": Fit(*exp_slope, (-table_step, table_step), terms(2, 6)),
        "EXPM1": Fit(
            "expm1(r) = r + r**2 P(r)",
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: r * r / mp.expm1(r),
            (-half_step, half_step),
            terms(5, 10),
        ),
        "TANH": odd_tail("tanh(x)", mp.tanh, half_step / 2, terms(2, 6)),
        "SINH": odd_tail("sinh(x)", mp.sinh, 1, terms(3, 6)),
        "LOG": odd_tail("2 artanh(x / 2)", lambda s: 2 * mp.atanh(s / 2), 0.4, terms(3, 7)),
        "LOG_PRECISE": Fit(
            "2 artanh(x / 2) = x + x**3 / 12 + x**5 P(x**2)",
            lambda z: (log_ratio(z) - 1 - z / 12) / z**2,
            lambda z: z * z,
            (0, 0.16),
            terms(3, 8),
        ),
        "CBRT": Fit("cbrt(x) = P(x), roughly", mp.cbrt, lambda x: 1 / mp.cbrt(x), (0.375, 3), 6),
        "SIN": odd_tail("sin(x)", mp.sin, octant, terms(3, 6)),
        "COS": Fit(
            "cos(x) = 1 + x**2 P(x**2)",
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
            lambda z: z / mp.cos(mp.sqrt(z)),
            (0, octant**2),
            terms(3, 6),
        ),
        "TAN": odd_tail("tan(x)", mp.tan, octant, terms(6, 14)),
        "ARCSIN": odd_tail("arcsin(x)", mp.asin, 0.5, terms(5, 12)),
        "ARCTAN": odd_tail("arctan(x)", mp.atan, 1, terms(8, 19)),
        "ERF": Fit(
            "erf(x) = -expm1(-x - x P(x))",
            lambda x: -mp.log(mp.erfc(x)) / x - 1,
            # The floor keeps the tail close enough for the result to round to 1 at the limit.
            lambda x: x * (mp.erfc(x) / mp.erf(x) + 2.0 ** -PRECISION[width]),
            (0, ERF_LIMIT[width]),
            terms(8, 23),
        ),
        "ERFCX": Fit(
            "(1 + 2 x) exp(x**2) erfc(x) = 1 + P((x - centre) / (x + centre))",
            lambda t: flattened(unmapped(t)) - 1,
            lambda t: 1 / flattened(unmapped(t)),
            (-1, 1),
            terms(12, 25),
        ),
        "GAMMALN": Fit(
            "gammaln(2 + t) = t P(t)",
            lambda t: mp.loggamma(2 + t) / t,
            lambda t: t / mp.loggamma(2 + t),
            (-0.5, 0.5),
            terms(None, 18),
        ),
        "GAMMALN_SERIES": Fit(
            "gammaln(x) = (x - 1/2) log(x) - x + log(2 pi) / 2 + P(1 / x**2) / x",
            lambda z: (mp.loggamma(far(z)) - stirling(far(z))) * far(z),
            lambda z: 1 / (far(z) * mp.loggamma(far(z))),
            series,
            terms(None, 5),
        ),
        "PSI": Fit(
            "psi(2 + t) = P(t)", lambda t: mp.psi(0, 2 + t), lambda t: 2, (-0.5, 0.5), terms(None, 20)
        ),
        "COTANGENT": Fit(
            "pi cot(pi t) = 1 / t + t P(t**2)",
            lambda z: (mp.pi * mp.cot(mp.pi * mp.sqrt(z)) - far(z)) * far(z),
            mp.sqrt,
            (0, 0.25),
            terms(None, 15),
        ),
        "PSI_SERIES": Fit(
            "psi(x) = log(x) - 1 / (2 x) + P(1 / x**2) / x**2",
            lambda z: (mp.psi(0, far(z)) - mp.log(far(z)) + 1 / (2 * far(z))) / z,
            lambda z: z / mp.psi(0, far(z)),
            series,
            terms(None, 6),
        ),
    }


def erf_pieces(width):
    """Row k holds each piece's coefficient of (x - centre)**k."""
    step, terms = mp.mpf(ERF_STEP[width]), ERF_TERMS[width]
    reach = step / 2 * 1.001
    slope, worst = remez(lambda x: mp.erf(x) / x, lambda x: x / mp.erf(x), 0, reach, terms - 1)
    pieces = [[0, *slope]]
    for piece in range(1, ERF_PIECES):
        shifted = lambda r, centre=piece * step: mp.erf(centre + r)
        coefficients, error = remez(shifted, lambda r, f=shifted: 1 / f(r), -reach, reach, terms)
        pieces.append(coefficients)
        worst = max(worst, error)
    report("ERF_PIECES", width, worst)
    return list(zip(*pieces, strict=True))


def parts(value, bits):
    """A constant as a sum of floats with these numbers of significant bits, each of the same sign."""
    result = []
    for count in bits:
        result.append(mp.fadd(value, 0, prec=count, rounding="d"))
        value = value - result[-1]
    return result


def constants(width):
    full = PRECISION[width]
    size = EXP_TABLE_SIZE[width]
    return {
        "LN2_SHORT": (
            "log(2), whose first part times any exponent is exact",
            parts(mp.ln2, [full - 11, full]),
        ),
        "LN2": ("log(2) in two parts", parts(mp.ln2, [full] * 2)),
        "LOG10_E": ("1 / log(10) in two parts", parts(1 / mp.ln10, [full] * 2)),
        "TWELFTH": ("1 / 12 in two parts", parts(mp.mpf(1) / 12, [full] * 2)),
        "HALF_PI": ("pi / 2 in three parts", parts(mp.pi / 2, [full] * 3)),
        "EXP_TABLE": ("2**(i / size)", [2 ** (mp.mpf(i) / size) for i in range(size)]),
        "ERF_PIECES": ("row k: the coefficient of (x - i step)**k in piece i of erf", erf_pieces(width)),
    }


def report(name, width, error):
    print(f"{name:20} float{width} {float(error * 2 ** PRECISION[width]):10.3g}")


def spell(values, width, indent):
    """The inside of a tuple of numbers, or of rows of numbers."""
    if isinstance(values[0], tuple):
        return "\n".join(f"{indent}(\n{spell(row, width, indent + '    ')}\n{indent})," for row in values)
    with mp.workprec(PRECISION[width]):
        numbers = " ".join(f"{np.dtype(f'f{width // 8}').type(float(+mp.mpf(v)))!s}," for v in values)
    return textwrap.fill(
        numbers, 110, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )


def main():
    mp.mp.dps = 70
    entries = {}
    for width in PRECISION:
        found = constants(width)
        for name, fit in fits(width).items():
            if fit.terms:
                coefficients, error = remez(fit.function, fit.weight, *fit.interval, fit.terms)
                report(name, width, error)
                found[name] = (fit.meaning, coefficients)
        for name, (meaning, values) in found.items():
            entry = entries.setdefault(name, [f"# {meaning}\n{name} = {{"])
            entry.append(f"    {width}: (\n{spell(values, width, ' ' * 8)}\n    ),")
    zeta_series = [mp.bernoulli(2 * k) / mp.factorial(2 * k) for k in range(1, 13)]
    lines = [
        '"""Written by tools/fit_coefficients.py. Keys are widths in bits; the lowest power comes first."""',
        "\n# fmt: off",
        f"{ERF_STEP = }\n{ERF_LIMIT = }\n{ERFCX_CENTRE = }\n{GAMMA_SERIES_START = }",
        f"# The Bernoulli numbers B(2k) / (2k)!\nEULER_MACLAURIN = (\n{spell(zeta_series, 64, ' ' * 4)}\n)",
        *("\n".join([*entry, "}"]) for entry in entries.values()),
    ]
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
