"""Numbers as they stand in sentences."""

import math


def number(value: float | None) -> str:
    """Three significant digits, but never fewer than the whole part has."""
    if value is None or not math.isfinite(value):
        return "none"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:z.3g}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def duration(seconds: float) -> str:
    """In the largest unit of which it has at least one, or for minutes and above, two."""
    units = {"days": 86400, "hours": 3600, "minutes": 60, "s": 1, "ms": 1e-3, "µs": 1e-6}
    fitting = (name for name, size in units.items() if seconds >= size * (0.99995 + (size > 1)))
    unit = next(fitting, "µs")
    return f"{seconds / units[unit]:.4g} {unit}"
