"""Checks on the settings that are given by column, such as `valid={"T": (0, 150)}`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float

from modelgrad.errors import InputError, suggest


def entries(option: str, given: Any, names: Sequence[str]) -> Iterator[tuple[str, int, Any]]:
    """For each name in a mapping: what to call it in a message, its position, and its value."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"{option} must be a dict by name, as in {{{names[0]!r}: ...}}.")
    for name, value in (given or {}).items():
        yield f"{option} of {name!r}", position(option, name, names), value


def position(option: str, name: Any, names: Sequence[str]) -> int:
    if name not in names:
        raise InputError(f"{option} cannot name {name!r}. {suggest(str(name), names)}")
    return names.index(name)


def interval(label: str, pair: Any, defaults: Any = (-math.inf, math.inf)) -> tuple[float, float]:
    """A low and a high end. One that is None takes its default."""
    if not (isinstance(pair, list | tuple | np.ndarray) and len(pair) == 2):
        raise InputError(f"{label} must be a pair (low, high), not {pair!r}.")
    low, high = (
        default if end is None or end == default else finite(label, end)
        for end, default in zip(pair, defaults, strict=True)
    )
    if low >= high:
        raise InputError(f"{label} must have low below high, not {low:g} and {high:g}.")
    return low, high


def ranges(option: str, given: Any, names: Sequence[str]) -> Float[np.ndarray, "2 name"]:
    """The low and the high end for each name, which are infinite where none is given."""
    ends = np.repeat([[-np.inf], [np.inf]], len(names), 1)
    for label, index, pair in entries(option, given, names):
        ends[:, index] = interval(label, pair)
    return ends


def finite(label: str, value: Any) -> float:
    if not (isinstance(value, Real) and math.isfinite(value)):
        raise InputError(f"{label} must be a finite number, not {value!r}.")
    return float(value)
