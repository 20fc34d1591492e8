"""What the user asks of a rig's controller: checked, completed, and laid out by column."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float

from modelgrad.controllers.reward import Reward
from modelgrad.data.observation import ObservationLayout
from modelgrad.errors import InputError, suggest
from modelgrad.models.ensemble import Ensemble
from modelgrad.settings import ControlSettings

# The share of a log's rows at either end that may be glitches.
OUTLIERS = 0.005
LONGEST_SETTLE = 1000


@dataclass(frozen=True)
class Task:
    """In the user's units. A missing limit or rate is infinite."""

    layout: ObservationLayout
    bounds: Float[np.ndarray, "2 action"]
    rates: Float[np.ndarray, " action"]
    safe: Float[np.ndarray, " action"]
    limits: Float[np.ndarray, "2 state"]
    error_weights: Float[np.ndarray, " tracked"]
    move_weights: Float[np.ndarray, " action"]
    settle: float | None
    # With neither this nor a tracked state, the aim is the learned reward.
    reward: Reward | None
    # What was assumed, as sentences for the user.
    notes: list[str]

    @property
    def tracked(self) -> list[int]:
        return self.layout.tracked


def read_task(model: Ensemble, settings: ControlSettings) -> Task:
    signals = model.signals
    if signals.one_hot("actions"):
        raise InputError(
            "track, bounds, rates, limits, settle, weights and safe need continuous actions, and "
            f"this model's are {signals.action_space}. Use reward alone."
        )
    if settings.method == "mpc":
        raise InputError(
            "method 'mpc' plans for an environment's own reward only. For a log, or with track, "
            "bounds or limits, use 'gradient', 'cem' or 'reinforce'."
        )
    if settings.discount or settings.entropy is not None:
        raise InputError("discount and entropy have no effect on a regulator. Leave them out.")
    tracked = _tracked(model, settings.track)
    if not tracked and settings.reward is None and not model.reward_varies:
        raise InputError(
            "There is nothing to aim for. Name the states that should follow set points, as in "
            f"track=[{signals.states[0]!r}], or give a reward over the columns."
        )
    bounds, notes = _bounds(model, settings.bounds)
    track = [signals.states[index] for index in tracked]
    weights = _positive("weights", settings.weights, [*track, *signals.actions], 1.0)
    limits = np.repeat([[-np.inf], [np.inf]], len(signals.states), 1)
    for label, index, pair in _entries("limits", settings.limits, signals.states):
        limits[:, index] = _range(label, pair, limits[:, index])
    reward = None
    if settings.reward is not None:
        reward = Reward(settings.reward, model, smooth=settings.method == "gradient")
    return Task(
        layout=ObservationLayout(signals, track),
        bounds=bounds,
        rates=_positive("rates", settings.rates, signals.actions, np.inf),
        safe=_safe(settings.safe, signals.actions, bounds),
        limits=limits,
        error_weights=weights[: len(track)],
        move_weights=weights[len(track) :],
        settle=_settle(settings.settle, tracked),
        reward=reward,
        notes=notes,
    )


def usual_range(values: Float[np.ndarray, "row column"]) -> Float[np.ndarray, "2 column"]:
    """The lowest and highest values, glitches aside, unless only those few rows differ at all."""
    usual = np.stack(
        [
            np.quantile(values, OUTLIERS, axis=0, method="higher"),
            np.quantile(values, 1 - OUTLIERS, axis=0, method="lower"),
        ]
    )
    return np.where(usual[0] < usual[1], usual, [values.min(0), values.max(0)])


def _tracked(model: Ensemble, track: Any) -> list[int]:
    signals, names = model.signals, [track] if isinstance(track, str) else track
    if not isinstance(names, list | tuple | None):
        raise InputError(f"track must be a list of states' names, not {track!r}.")
    tracked = [_position("track", name, signals.states) for name in names or ()]
    for index in tracked:
        if tracked.count(index) > 1:
            raise InputError(f"track names {signals.states[index]!r} twice.")
        if not model.scaling.states.unit[index]:
            raise InputError(
                f"track names {signals.states[index]!r}, which never moves in the data."
            )
    if len(tracked) > len(signals.actions):
        raise InputError(
            f"track names {len(tracked)} states, but {len(signals.actions)} action(s) can hold no "
            "more set points than that. Track fewer, and put the rest in reward or limits."
        )
    return tracked


def _bounds(model: Ensemble, given: Any) -> tuple[Float[np.ndarray, "2 action"], list[str]]:
    names, declared = model.signals.actions, np.isfinite(model.signals.action_bounds).all(0)
    logged = usual_range(model.data.actions[model.data.step_rows])
    known = np.where(declared, model.signals.action_bounds, logged)
    bounds, guessed, notes = known.copy(), ~declared, []
    for label, index, pair in _entries("bounds", given, names):
        low, high = bounds[:, index] = _range(label, pair, known[:, index])
        guessed[index] &= any(end is None for end in pair)
        least, most = known[:, index]
        if declared[index] and not least <= low < high <= most:
            raise InputError(f"{label} must lie within the action space, {least:g} to {most:g}.")
        if max(least - low, high - most) > (most - least) / 2:
            notes.append(
                f"The log has {names[index]} only from {least:.4g} to {most:.4g}. Beyond that, "
                "within the bounds given, the model is guessing."
            )
    notes += [
        f"The bounds of {name}, {low:.6g} to {high:.6g}, are a guess from the log. Give the "
        "actuator's own with bounds."
        for name, (low, high), guess in zip(names, bounds.T, guessed, strict=True)
        if guess
    ]
    return bounds, notes


def _safe(
    given: Any, names: Sequence[str], bounds: Float[np.ndarray, "2 action"]
) -> Float[np.ndarray, " action"]:
    safe = np.zeros(len(names)).clip(*bounds)
    for label, index, value in _entries("safe", given, names):
        (low, high), safe[index] = bounds[:, index], _number(label, value)
        if not low <= value <= high:
            raise InputError(f"{label} is {value:g}, outside its bounds, {low:g} to {high:g}.")
    return safe


def _settle(settle: Any, tracked: list[int]) -> float | None:
    if settle is None:
        return None
    if not tracked:
        raise InputError("settle is the time to reach a set point, so it needs track.")
    if not 1 <= _number("settle", settle) <= LONGEST_SETTLE:
        raise InputError(
            f"settle must be from 1 to {LONGEST_SETTLE:,} rows, not {settle:g}. For a slower "
            "loop, read the log with a longer dt."
        )
    return float(settle)


def _positive(
    option: str, given: Any, names: Sequence[str], default: float
) -> Float[np.ndarray, " name"]:
    values = np.full(len(names), default)
    for label, index, value in _entries(option, given, names):
        values[index] = _number(label, value)
        if value <= 0:
            raise InputError(f"{label} must be above 0, not {value:g}.")
    return values


def _entries(option: str, given: Any, names: Sequence[str]) -> Iterator[tuple[str, int, Any]]:
    """For each name in a mapping: what to call it in a message, its position, and its value."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"{option} must be a dict by name, as in {{{names[0]!r}: ...}}.")
    for name, value in (given or {}).items():
        yield f"{option} of {name!r}", _position(option, name, names), value


def _position(option: str, name: Any, names: Sequence[str]) -> int:
    if name not in names:
        raise InputError(f"{option} cannot name {name!r}. {suggest(str(name), names)}")
    return names.index(name)


def _range(label: str, pair: Any, defaults: Float[np.ndarray, "2"]) -> tuple[float, float]:
    if not (isinstance(pair, list | tuple | np.ndarray) and len(pair) == 2):
        raise InputError(f"{label} must be a pair (low, high), not {pair!r}.")
    low, high = (
        default if end is None or end == default else _number(label, end)
        for end, default in zip(pair, defaults, strict=True)
    )
    if low >= high:
        raise InputError(f"{label} must have low below high, not {low:g} and {high:g}.")
    return low, high


def _number(label: str, value: Any) -> float:
    if not (isinstance(value, Real) and math.isfinite(value)):
        raise InputError(f"{label} must be a finite number, not {value!r}.")
    return float(value)
