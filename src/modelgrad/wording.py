"""Numbers as they stand in sentences."""

import math


def number(value: float | None) -> str:
    """Three significant digits, but never fewer than the whole part has."""
    if value is None or not math.isfinite(value):
        return "none"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:z.3g}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
