"""Columns that can share a seed, because each entry can still be read from their sum.

The colours that a row has seen are the bits of a Python int, so the work is one step an entry.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fusejit.passes.sparsity import Integers, Pattern

UNCOLOURED = -1


def _lists(pattern: Pattern) -> list[list[int]]:
    columns = pattern.columns.tolist()
    return [columns[start:stop] for start, stop in pairwise(pattern.starts.tolist())]


def _longest_first(pattern: Pattern) -> list[int]:
    lengths = np.diff(pattern.starts)
    order: list[int] = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)].tolist()
    return order


def _lowest_free(taken: int) -> int:
    return ~taken & (taken + 1)


def column_colours(pattern: Pattern) -> Integers:
    """No two columns of one colour meet in a row."""
    by_column = pattern.transposed()
    rows_of, seen, colours = _lists(by_column), [0] * pattern.height, [UNCOLOURED] * pattern.width
    for column in _longest_first(by_column):
        taken = 0
        for row in rows_of[column]:
            taken |= seen[row]
        bit = _lowest_free(taken)
        colours[column] = bit.bit_length() - 1
        for row in rows_of[column]:
            seen[row] |= bit
    return np.array(colours, np.intp)


def star_colours(pattern: Pattern) -> Integers:
    """For a symmetric matrix. A colour comes twice in a row only if it is later than the row's own.

    So entry (i, j) can be read from row i if j has the earlier colour, and otherwise from row j.
    """
    neighbours, seen, bits = _lists(pattern), [0] * pattern.height, [0] * pattern.height
    for vertex in _longest_first(pattern):
        taken = seen[vertex]
        for other in neighbours[vertex]:
            # Of one with no colour yet, `bits - 1` is all ones.
            taken |= seen[other] & (bits[other] - 1)
        bit = bits[vertex] = _lowest_free(taken)
        for other in neighbours[vertex]:
            seen[other] |= bit
    return np.array([bit.bit_length() - 1 for bit in bits], np.intp)


def reverse_rows(pattern: Pattern) -> NDArray[np.bool_]:
    """The rows that are better found in reverse mode: none, all, or the few long ones.

    Forward mode needs at least as many seeds as its longest row has entries, and reverse mode likewise.
    """
    lengths, rows = np.diff(pattern.starts), pattern.rows

    def seeds(longest: int) -> float:
        left = np.bincount(pattern.columns[lengths[rows] > longest], minlength=1).max()
        return float(longest + 1.5 * left + 2 * (left > 0))

    distinct = np.unique(np.append(lengths, 0))
    # Of lengths within a factor of two, the greatest stands for all.
    octaves = np.frexp(distinct)[1]
    candidates: list[int] = distinct[np.append(np.diff(octaves) > 0, True)].tolist()
    return lengths > min(reversed(candidates), key=seeds)
