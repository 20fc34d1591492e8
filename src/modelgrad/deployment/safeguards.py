"""What the guard knows: the safe action, and which readings the system can have produced.

Every default errs far to the side of believing a sensor, since a false fault stops a healthy rig.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from modelgrad import options
from modelgrad.analysis.gains import StepResponses
from modelgrad.data.signals import Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.errors import InputError
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.free_run import sensor_noise
from modelgrad.settings import ControlSettings, GuardSettings

# A log's range, stretched to hold 0, is widened by this many times its width: for a state that
# settles, for one that does not, and for a disturbance such as the weather.
SETTLING_MARGIN, DRIFTING_MARGIN, DISTURBANCE_MARGIN = 2, 5, 20
# A reading may jump by this many times the largest logged step, or the fastest modelled one.
LOGGED_STEPS, MODELLED_STEPS = 5, 3
# This share of what the actions can do must show in a reading; more where the state is an
# integrator, as those are mostly drives, with dry friction.
MUST_SHOW, MUST_SHOW_DRIFTING = 0.05, 0.15
# It must also be this many times the sensor's resolution, and stand out from its noise.
GRAINS = 4
# Within this share of its size from 0, an action may do nothing: pumps, valves and motors stick.
DEAD_ZONE = 0.2

PerState = Float[np.ndarray, " state"]
PerPair = Float[np.ndarray, "input state"]


class Motion(NamedTuple):
    """How a rig's readings move, in the user's units and in rows. Inputs begin with the actions."""

    # The most that a reading changes in one row.
    jump: PerState
    # The sensor's noise, and the two values at which it may show none.
    noise: PerState
    rails: Float[np.ndarray, "2 state"]
    # Each response as one lag: what a unit of the input does in the end, and how soon.
    gain: PerPair
    speed: PerPair
    dead_zone: Float[np.ndarray, " input"]
    # 1 for a state that comes to rest, and how far the actions can move it.
    settles: PerState
    reach: PerState
    # A reading is also stuck once a change of this size has been due for `patience` rows.
    visible: PerState
    patience: PerState


@dataclass(frozen=True)
class Safeguards:
    # The range of each state and then each known column.
    valid: Float[np.ndarray, "2 measured"]
    # None for a regulator, which holds its own.
    safe: Float[np.ndarray, " value"] | None = None
    motion: Motion | None = None


def check_settings(signals: Signals, settings: GuardSettings) -> None:
    """Refuse a mistake before the learning, and not after it."""
    safe_action(signals, settings.safe)
    _overridden(np.zeros((2, len(signals.states + signals.known))), signals, settings.valid)


def for_network(data: Trajectories, settings: GuardSettings) -> Safeguards:
    valid = _overridden(_declared(data), data.signals, settings.valid)
    return Safeguards(valid, safe_action(data.signals, settings.safe))


def for_regulator(
    model: Ensemble,
    responses: StepResponses | None,
    bounds: Float[np.ndarray, "2 action"],
    settings: ControlSettings,
) -> Safeguards:
    """An environment's model has no `responses`. Its states jump at each reset, and may rest."""
    motion = _motion(model, responses, bounds) if responses else None
    valid = _logged(model.data, motion) if motion else _declared(model.data)
    any_value = np.repeat([[-np.inf], [np.inf]], len(model.signals.schedules), 1)
    valid = _overridden(np.hstack([valid, any_value]), model.signals, settings.valid)
    return Safeguards(valid, motion=motion if settings.watch else None)


def unasked_safe(signals: Signals, safe: np.ndarray, settings: Mapping[str, Any]) -> str:
    """An objection, if an action is "on" in a fault only because its bounds were guessed."""
    for name, value in () if signals.interface else zip(signals.actions, safe, strict=True):
        given = (settings.get("bounds") or {}).get(name, (None, None))[int(value < 0)]
        stated = {*(settings.get("safe") or ()), *(settings.get("levels") or ())}
        if value and given is None and name not in stated:
            return (
                f"On a sensor fault, {name} would stay on at {value:.6g}, where its logged range "
                "ends. Run control again with the actuator's own bounds, and with safe, the "
                "action that is safe to apply."
            )
    return ""


def safe_action(signals: Signals, given: Any) -> Float[np.ndarray, " value"]:
    columns, safe = signals.columns("actions"), signals.off
    for label, index, value in options.entries("safe", given, signals.action_names):
        column, safe[index] = columns[index], options.finite(label, value)
        if not column.low <= value <= column.high or (column.whole and value % 1):
            raise InputError(
                f"{label} must be a {'whole ' * column.whole}number from {column.low:g} to "
                f"{column.high:g}, not {value:g}."
            )
    return safe


def _overridden(valid: np.ndarray, signals: Signals, given: Any) -> Float[np.ndarray, "2 measured"]:
    names = signals.states + signals.known
    for label, index, pair in options.entries("valid", given, names):
        valid[:, index] = options.interval(label, pair)
    return valid


def _widened(ends: np.ndarray, margin: np.ndarray, known: np.ndarray) -> np.ndarray:
    return np.where(known, ends + margin * [[-1], [1]], [[-np.inf], [np.inf]])


def _declared(data: Trajectories) -> Float[np.ndarray, "2 state"]:
    """Around the observation space, where the environment has kept to it. Its data is no guide:
    a better policy goes to states that none before it reached."""
    ends = data.signals.bounds("states").clip(-1e30, 1e30)
    kept = ((ends[0] <= data.states) & (data.states <= ends[1])).all(0)
    moves = (data.states != data.states[:1]).any(0)
    for group in data.signals.one_hot("states"):
        moves[group] = False
    return _widened(ends, ends[1] - ends[0], kept & moves & (abs(ends) < 1e30).all(0))


def _logged(data: Trajectories, motion: Motion) -> Float[np.ndarray, "2 measured"]:
    """A rig that is switched on starts from cold or from rest, which is nearer 0 than its log."""
    signals, values = data.signals, np.hstack([data.states, data.disturbances])
    turns = np.array([signals.angles.get(n, 0) for n in signals.states + signals.disturbances])
    ends = np.stack([np.minimum(values.min(0), -turns), np.maximum(values.max(0), turns)])
    width, span, states = ends[1] - ends[0], np.ptp(values, axis=0), len(signals.states)
    margin = np.tile(DISTURBANCE_MARGIN * width, (2, 1))
    usual = np.where(motion.settles, SETTLING_MARGIN, DRIFTING_MARGIN) * width[:states]
    # What was never seen on the other side of 0 does not go far there.
    across = np.maximum(width / 2, 2 * span)[:states]
    margin[:, :states] = np.maximum(np.where(ends[:, :states], usual, across), motion.reach)
    return _widened(ends, margin, span > 0)


def _motion(
    model: Ensemble, responses: StepResponses, bounds: Float[np.ndarray, "2 action"]
) -> Motion:
    data, actions, curves = model.data, bounds.shape[1], responses.members.mean(0)
    matters, settled = (
        np.reshape([getattr(each, name) for each in responses.gains], curves.shape[1:])
        for name in ("matters", "settles")
    )
    ranges, span = bounds[1] - bounds[0], np.ptp(data.states, axis=0)
    settles, whole = settled[:actions].all(0), ranges @ abs(curves[:, :actions])
    # A response that never settles is followed until it could cross the logged range.
    ends = np.where(settles | (whole < span).all(0), len(curves) - 1, (whole >= span).argmax(0))
    curves = np.take_along_axis(curves, np.indices((len(curves), 1, 1))[0].clip(max=ends), 0)
    gain = curves[-1] * matters
    progress = curves / np.where(gain, gain, np.inf)
    # The last row with under 5% of the response, and the first with 63%.
    dead = matters * (len(curves) - 1 - (progress[::-1] < 0.05).argmax(0))
    lag = (progress > 0.63).argmax(0) - dead

    reach, steps = ranges @ abs(gain[:actions]), np.diff(data.states, axis=0)[data.step_rows]
    fastest = ranges @ abs(np.diff(curves[:, :actions], axis=0)).max(0)
    jump = np.max([LOGGED_STEPS * abs(steps).max(0), MODELLED_STEPS * fastest, span / 2], axis=0)
    wraps = np.isin(data.signals.states, list(data.signals.angles))

    noise = sensor_noise(model, model.replay()).cpu().numpy() * model.scaling.states.unit
    resolution, repeats, *rails = np.array([_graininess(column) for column in data.states.T]).T
    share = np.where(settles, MUST_SHOW, MUST_SHOW_DRIFTING)
    zone = DEAD_ZONE * abs(bounds).max(0)
    return Motion(
        jump=np.where(wraps | (span == 0), np.inf, jump),
        noise=noise,
        rails=np.array(rails),
        gain=gain,
        speed=1 / np.maximum(lag, 1),
        dead_zone=np.pad(zone, (0, len(gain) - actions)),
        settles=settles.astype(float),
        reach=reach,
        visible=np.where(
            reach, np.max([share * reach, GRAINS * np.maximum(resolution, 1.5 * noise)], 0), np.inf
        ),
        patience=np.ceil(1.5 * dead[:actions].max(0) + np.minimum(repeats, dead.max(0)) + 2),
    )


def _graininess(values: Float[np.ndarray, " row"]) -> tuple[float, float, float, float]:
    """A column's resolution, the rows for which it often repeats, and its rails.

    A rail is an end of its range at which it rested, as a full tank does. Failing that, it is 0.
    """
    levels = np.unique(values)
    starts = np.flatnonzero(np.diff(values, prepend=np.nan) != 0)
    runs = np.diff(starts, append=len(values))
    low, high = (end * (runs[values[starts] == end].max() > 2) for end in levels[[0, -1]])
    resolution = np.median(np.diff(levels)) if len(levels) > 1 else 0
    return float(resolution), float(np.quantile(runs, 0.9)), float(low), float(high)
