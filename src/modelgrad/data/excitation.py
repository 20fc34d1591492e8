"""A test signal to run on a rig, so that its log shows what each action does."""

import math
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Float

from modelgrad.data.tables.limits import check_shape
from modelgrad.errors import InputError, suggest

TIME = "time"
# Each round of steps visits every one of this many bands of the range.
BANDS = 6
# The longest hold over the shortest, where only the shortest is given.
HOLD_SPREAD = 20


def excite(
    bounds: Mapping[str, tuple[float, float]],
    *,
    rows: int = 3000,
    hold: int | tuple[int, int] | None = None,
    dt: float | None = None,
    rate: float | Mapping[str, float] | None = None,
    seed: int = 0,
) -> dict[str, Float[np.ndarray, " row"]]:
    """Steps of random height and length, independent for each action, ready for `write_table`.

    Args:
        bounds: The lowest and the highest value of each action.
        rows: The length of the signal.
        hold: For how many rows a level is held: the shortest, or (shortest, longest). By default
            from 2 rows to a thirtieth of the signal.
        dt: Seconds from row to row. With it, the first column is "time".
        rate: The largest change from one row to the next, for all actions or for each by name.
        seed: The same seed gives the same signal.
    """
    if not bounds:
        raise InputError("bounds must name at least one action.")
    if not isinstance(rows, Integral) or rows < 2:
        raise InputError(f"rows must be a whole number of at least 2, not {rows!r}.")
    check_shape("The test signal", rows, len(bounds))
    holds = _holds(hold, rows)
    rates = (
        rate
        if isinstance(rate, Mapping)
        else dict.fromkeys(bounds if rate is not None else (), rate)
    )
    for name in rates.keys() - bounds.keys():
        raise InputError(f"rate names {name!r}, which has no bounds. {suggest(name, bounds)}")
    columns = {}
    if dt is not None:
        if TIME in bounds:
            raise InputError(f"With dt, the name {TIME!r} is taken by the time column.")
        columns[TIME] = (np.arange(rows) * _positive("dt", dt)).round(12)
    streams = np.random.default_rng(seed).spawn(len(bounds))
    for (name, given), random in zip(bounds.items(), streams, strict=True):
        low, high = _range(name, given)
        slope = _positive(f"The rate of {name!r}", rates[name]) if name in rates else math.inf
        columns[name] = _steps(random, rows, low, high, holds, slope).clip(low, high)
    return columns


def _steps(
    random: np.random.Generator,
    rows: int,
    low: float,
    high: float,
    holds: tuple[int, int],
    slope: float,
) -> Float[np.ndarray, " row"]:
    """Ramp to each level as fast as allowed, and then hold it."""
    signal, row = np.empty(rows), 0
    shares = _shares(random)
    level = low + (high - low) * next(shares)
    while row < rows:
        start, level = level, low + (high - low) * next(shares)
        # A hair under the limit, so that rounding cannot pass it.
        ramp = 1 + int(abs(level - start) / slope * (1 + 1e-9))
        # Log-uniform holds show both the fast response and the settled one.
        held = round(math.exp(random.uniform(*np.log(holds))))
        passed = np.arange(1, min(ramp - 1 + held, rows - row) + 1)
        signal[row : row + len(passed)] = np.interp(passed, [0, ramp], [start, level])
        row += len(passed)
    return signal


def _shares(random: np.random.Generator) -> Iterator[float]:
    """Levels from 0 to 1 that cover the range evenly, and now and then touch its ends."""
    while True:
        even = (random.permutation(BANDS) + random.random(BANDS)) / BANDS
        yield from (1.1 * even - 0.05).clip(0, 1)


def _holds(hold: Any, rows: int) -> tuple[int, int]:
    if hold is None:
        return 2, max(4, rows // 30)
    if isinstance(hold, Integral):
        hold = int(hold), max(int(hold), min(HOLD_SPREAD * int(hold), rows // 10))
    if np.shape(hold) != (2,) or not 1 <= hold[0] <= hold[1] <= rows:
        raise InputError(f"hold must be 1 to {rows} rows, or (shortest, longest), not {hold!r}.")
    return hold[0], hold[1]


def _range(name: str, given: Any) -> tuple[float, float]:
    try:
        low, high = map(float, given)
    except TypeError, ValueError:
        low = high = math.nan
    if not 0 < high - low < math.inf:
        raise InputError(f"The bounds of {name!r} must be two numbers, low to high, not {given!r}.")
    return low, high


def _positive(what: str, value: Any) -> float:
    if not (isinstance(value, int | float | np.number) and 0 < value < math.inf):
        raise InputError(f"{what} must be a number above 0, not {value!r}.")
    return float(value)
