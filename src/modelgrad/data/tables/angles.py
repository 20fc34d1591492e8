"""States that wrap around."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from modelgrad.errors import InputError, suggest

Angles = str | Sequence[str] | Mapping[str, float]

NAMED_PERIODS = {"rad": math.tau, "2pi": math.tau, "deg": 360.0}
UNIT_IN_NAME = {
    math.tau: re.compile(r"(?<![a-z])rad(ians?)?(?![a-z])", re.IGNORECASE),
    360.0: re.compile(r"(?<![a-z])deg(rees?)?(?![a-z])|°", re.IGNORECASE),
}


def declared_periods(angles: Angles, states: Sequence[str]) -> dict[str, float | None]:
    """The period of each angle, or None where the data must show it."""
    given: dict[str, Any] = {}
    if isinstance(angles, Mapping):
        given.update(angles)
    else:
        for text in [angles] if isinstance(angles, str) else map(str, angles):
            for item in [text] if text in states else map(str.strip, text.split(",")):
                name, _, period = item.rpartition("=")
                given |= {name.strip(): period} if name and item not in states else {item: None}
    for name in given:
        if name not in states:
            raise InputError(f"The angle {name!r} is not a state. {suggest(str(name), states)}")
    return {
        name: period if period is None else _period(name, period) for name, period in given.items()
    }


def infer_period(name: str, title: str, values: Float[np.ndarray, " row"]) -> float:
    """The period that the column's title names, or at which its values are seen to wrap."""
    values = values[~np.isnan(values)]
    for period, unit in UNIT_IN_NAME.items():
        if unit.search(title):
            return period
    for period in UNIT_IN_NAME:
        fills_a_turn = 0.75 * period < np.ptp(values) < 1.05 * period
        if fills_a_turn and np.abs(np.diff(values)).max() > period / 2:
            return period
    raise InputError(
        f"The period of the angle {name!r} is unclear: it runs from {values.min():g} to "
        f"{values.max():g} and is not seen to wrap. Give it as '{name}=rad', '{name}=deg' or "
        f"'{name}=PERIOD'."
    )


def _period(name: str, given: Any) -> float:
    try:
        period = float(NAMED_PERIODS.get(str(given).strip().lower(), given))
    except (TypeError, ValueError):
        period = math.nan
    if not 0 < period < math.inf:
        raise InputError(f"The period of {name!r} must be rad, deg or a number above 0: {given!r}.")
    return period
