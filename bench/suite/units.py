"""Figures as text. A missing figure is an empty cell."""

from __future__ import annotations


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    scale, unit = (1e6, "us") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def megabytes(count: float | None) -> str:
    return "" if count is None else f"{count / 1e6:.1f} MB"


def size_name(size: int) -> str:
    return f"2**{size.bit_length() - 1}" if size.bit_count() == 1 else f"{size:,}"
