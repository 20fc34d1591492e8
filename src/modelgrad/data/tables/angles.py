"""States that wrap around."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modelgrad.data.signals import Signals
from modelgrad.data.tables.log import Log
from modelgrad.errors import InputError, suggest

Angles = str | Sequence[str] | Mapping[str, float]

NAMED_PERIODS = {"rad": math.tau, "2pi": math.tau, "deg": 360.0}
UNIT_IN_NAME = {
    math.tau: r"(?<![a-z])rad(ians?)?(?![a-z])",
    360.0: r"(?<![a-z])deg(rees?)?(?![a-z])|°",
}


def periods_of(angles: Angles, signals: Signals, logs: Sequence[Log]) -> dict[str, float]:
    """The period of each angle, as it was given or else as the logs show it."""
    given: dict[str, Any] = dict(angles) if isinstance(angles, Mapping) else {}
    for text in () if given else [angles] if isinstance(angles, str) else map(str, angles):
        for item in [text] if text in signals.states else map(str.strip, text.split(",")):
            name, _, period = item.rpartition("=")
            given |= {name.strip(): period} if name and item not in signals.states else {item: None}
    if others := [str(name) for name in given if name not in signals.states]:
        advice = suggest(others[0], signals.states)
        raise InputError(f"The angle {others[0]!r} is not a state. {advice}")
    return {
        name: _inferred(name, signals, logs) if period is None else _period(name, period)
        for name, period in given.items()
    }


def _inferred(name: str, signals: Signals, logs: Sequence[Log]) -> float:
    """The period that the column's title names, or at which its values are seen to wrap."""
    title = f"{name} {signals.reading.get('states', {}).get(name)}".lower()
    values = np.concatenate([log.values[log.names.index(name)] for log in logs])
    values = values[~np.isnan(values)]
    named = [period for period, unit in UNIT_IN_NAME.items() if re.search(unit, title)]
    turns = [period for period in UNIT_IN_NAME if 0.75 < np.ptp(values) / period < 1.05]
    if found := named or [period for period in turns if abs(np.diff(values)).max() > period / 2]:
        return found[0]
    raise InputError(
        f"The period of the angle {name!r} is unclear: it runs from {values.min():g} to "
        f"{values.max():g} and is not seen to wrap. Give it as '{name}=rad', '{name}=deg' or "
        f"'{name}=PERIOD'."
    )


def _period(name: str, given: Any) -> float:
    try:
        period = float(NAMED_PERIODS.get(str(given).strip().lower(), given))
    except TypeError, ValueError:
        period = math.nan
    if not 0 < period < math.inf:
        raise InputError(f"The period of {name!r} must be rad, deg or a number above 0: {given!r}.")
    return period
