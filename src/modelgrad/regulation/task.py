"""What the user asks of a rig's controller: checked, completed, and laid out by column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from modelgrad import options
from modelgrad.controllers.reward import Reward
from modelgrad.data.observation import ObservationLayout
from modelgrad.errors import InputError, suggest
from modelgrad.models.ensemble import Ensemble
from modelgrad.regulation.switches import read_dwell, read_levels
from modelgrad.settings import BY_GRADIENT, ControlSettings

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
    # The values of each action, which are none if it is continuous, and its fewest rows on and off.
    levels: list[list[float]]
    dwell: list[list[int]]
    # A limit that moves has its mean here, and its place among the known columns. Others have -1.
    limits: Float[np.ndarray, "2 state"]
    limit_sources: Int[np.ndarray, "2 state"]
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

    @property
    def moving(self) -> Bool[np.ndarray, "2 state"]:
        return self.limit_sources >= 0

    @property
    def looks_ahead(self) -> bool:
        """Whether what is to come matters, beyond the next set point."""
        return bool(self.layout.preview or self.layout.signals.schedules or self.moving.any())


def read_task(model: Ensemble, settings: ControlSettings) -> Task:
    signals = model.signals
    if signals.one_hot("actions"):
        raise InputError(
            "A regulator needs continuous actions, and this model's are "
            f"{signals.action_space}. Use reward alone."
        )
    if settings.method == "mpc" and callable(settings.reward):
        raise InputError("A planner is saved with its reward, so give that as an expression.")
    if settings.discount or settings.entropy is not None:
        raise InputError("discount and entropy have no effect on a regulator. Leave them out.")
    tracked = _tracked(model, settings.track)
    if not tracked and settings.reward is None and not model.reward_varies:
        raise InputError(
            "There is nothing to aim for. Name the states that should follow set points, as in "
            f"track=[{signals.states[0]!r}], or give a reward over the columns."
        )
    if settings.preview and not (tracked or signals.known):
        raise InputError(
            "preview shows disturbances, schedules and set points, and there are none."
        )
    levels, notes = read_levels(model.data, settings)
    bounds = _bounds(model, settings.bounds, levels, notes)
    limits, limit_sources = _limits(model, settings.limits)
    track = [signals.states[index] for index in tracked]
    weights = _positive("weights", settings.weights, [*track, *signals.actions], 1.0)
    reward = None
    if settings.reward is not None:
        reward = Reward(settings.reward, signals, settings.method in BY_GRADIENT).take(model)
    return Task(
        layout=ObservationLayout(signals, track, settings.preview),
        bounds=bounds,
        rates=_positive("rates", settings.rates, signals.actions, np.inf),
        safe=_safe(settings.safe, signals.actions, bounds, levels),
        levels=levels,
        dwell=read_dwell(signals.actions, levels, settings.dwell),
        limits=limits,
        limit_sources=limit_sources,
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
    tracked = [options.position("track", name, signals.states) for name in names or ()]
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


def _bounds(
    model: Ensemble, given: Any, levels: list[list[float]], notes: list[str]
) -> Float[np.ndarray, "2 action"]:
    names, declared = model.signals.actions, np.isfinite(model.signals.action_bounds).all(0)
    logged = usual_range(model.data.actions[model.data.step_rows])
    known = np.where(declared, model.signals.action_bounds, logged)
    bounds, guessed = known.copy(), ~declared
    for label, index, pair in options.entries("bounds", given, names):
        low, high = bounds[:, index] = options.interval(label, pair, known[:, index])
        guessed[index] &= any(end is None for end in pair)
        least, most = known[:, index]
        if declared[index] and not least <= low < high <= most:
            raise InputError(f"{label} must lie within the action space, {least:g} to {most:g}.")
        if max(least - low, high - most) > (most - least) / 2:
            notes.append(
                f"The log has {names[index]} only from {least:.4g} to {most:.4g}. Beyond that, "
                "within the bounds given, the model is guessing."
            )
    for index, values in enumerate(levels):
        if values:
            bounds[:, index], guessed[index] = (values[0], values[-1]), False
    notes += [
        f"The bounds of {name}, {low:.6g} to {high:.6g}, are a guess from the log. Give the "
        "actuator's own with bounds."
        for name, (low, high), guess in zip(names, bounds.T, guessed, strict=True)
        if guess
    ]
    return bounds


def _safe(
    given: Any,
    names: Sequence[str],
    bounds: Float[np.ndarray, "2 action"],
    levels: list[list[float]],
) -> Float[np.ndarray, " action"]:
    safe = np.array([min(each, key=abs, default=0.0) for each in levels]).clip(*bounds)
    for label, index, value in options.entries("safe", given, names):
        (low, high), safe[index] = bounds[:, index], options.finite(label, value)
        if not low <= value <= high:
            raise InputError(f"{label} is {value:g}, outside its bounds, {low:g} to {high:g}.")
        if levels[index] and value not in levels[index]:
            raise InputError(f"{label} is {value:g}, which is none of its levels, {levels[index]}.")
    return safe


def _settle(settle: Any, tracked: list[int]) -> float | None:
    if settle is None:
        return None
    if not tracked:
        raise InputError("settle is the time to reach a set point, so it needs track.")
    if not 1 <= options.finite("settle", settle) <= LONGEST_SETTLE:
        raise InputError(
            f"settle must be from 1 to {LONGEST_SETTLE:,} rows, not {settle:g}. For a slower "
            "loop, read the log with a longer dt."
        )
    return float(settle)


def _positive(
    option: str, given: Any, names: Sequence[str], default: float
) -> Float[np.ndarray, " name"]:
    values = np.full(len(names), default)
    for label, index, value in options.entries(option, given, names):
        values[index] = options.finite(label, value)
        if value <= 0:
            raise InputError(f"{label} must be above 0, not {value:g}.")
    return values


def _limits(
    model: Ensemble, given: Any
) -> tuple[Float[np.ndarray, "2 state"], Int[np.ndarray, "2 state"]]:
    data, signals = model.data, model.signals
    limits = np.repeat([[-np.inf], [np.inf]], len(signals.states), 1)
    sources = np.full(limits.shape, -1)
    for label, index, pair in options.entries("limits", given, signals.states):
        if isinstance(pair, list | tuple) and len(pair) == 2 and str in map(type, pair):
            sources[:, index] = [_source(label, end, signals.known) for end in pair]
            pair = [None if isinstance(end, str) else end for end in pair]
        moves, fixed = sources[:, index] >= 0, options.interval(label, pair)
        ends = np.tile(fixed, (len(data.states), 1))
        ends[:, moves] = data.known[:, sources[moves, index]]
        if (crossed := ends[:, 0] > ends[:, 1]).any():
            (low, high), row = ends[crossed.argmax()], data.numbering[crossed.argmax()]
            raise InputError(f"The {label} cross: in row {row}, they are {low:g} and {high:g}.")
        limits[:, index] = np.where(moves, ends.mean(0), fixed)
    return limits, sources


def _source(label: str, end: Any, known: Sequence[str]) -> int:
    if not isinstance(end, str):
        return -1
    if end not in known:
        advice = suggest(end, known) if known else "Name it in the schedules of read."
        raise InputError(f"{label} names {end!r}, which is no schedule or disturbance. {advice}")
    return known.index(end)
