"""What each input of a rig does to each state: step responses and gains, member by member."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from jaxtyping import Bool, Float

from modelgrad.data.trajectories import Signals
from modelgrad.errors import InputError, suggest
from modelgrad.models.model import Model
from modelgrad.models.shooting import spread_rows
from modelgrad.models.simulation import run_on

# Steps start at this many rows of the log, and go this many deviations from the mean input.
STARTS, NUDGE = 8, 0.5
# A response has settled if its last quarter moves it by less than this share of its peak.
SETTLED = 0.1
# A gain matters if one deviation of the input could move the state by this many of its own.
MATTERS = 0.1


@dataclass(frozen=True)
class Gain:
    """A state's change for a lasting unit change of an input, in the user's units."""

    source: str
    state: str
    # The mean over the members, and two standard errors from their differences.
    value: float
    margin: float
    lowest: float
    highest: float
    # False for an integrator or an unstable rig. The value is then that of the last row.
    settles: bool
    matters: bool
    # The sign that the user stated, or 0.
    stated: int

    @property
    def name(self) -> str:
        return f"{self.source}->{self.state}"

    @property
    def uncertain(self) -> bool:
        return self.matters and self.margin > abs(self.value) / 2


@dataclass(frozen=True)
class StepResponses:
    # In the user's units, for a step of 1 at time 0. The inputs are actions, then disturbances.
    members: Float[np.ndarray, "member time input state"]
    # Input by input, and within each state by state.
    gains: tuple[Gain, ...]

    @property
    def against_signs(self) -> list[Gain]:
        """The gains for which some member has the other sign than the stated one."""
        return [g for g in self.gains if min(g.stated * g.lowest, g.stated * g.highest) < 0]


@torch.no_grad()
def step_responses(model: Model) -> StepResponses:
    """Half the difference between a step up and a step down, averaged over rows of the log.

    The members are refits, each without one stretch in `2 * members`. They share most of their
    data, so their spread is widened as in the jackknife.
    """
    signals, scaling, members = model.signals, model.scaling, model.architecture.members
    standard = _standard_responses(model)
    per_input = np.concatenate([scaling.actions.gain, scaling.disturbances.gain])
    units = per_input[:, None] * scaling.states.unit
    ends, settles = standard[:, -1], _settles(standard.mean(0))
    value, margin = ends.mean(0), 2 * ends.std(0, ddof=1) * np.sqrt(2 * members - 1)
    signs, gains = stated_signs(signals, model.settings.get("signs")), []
    for (column, source), (place, state) in _pairs(signals):
        pair, unit = (column, place), units[column, place]
        refits = ends[:, column, place] * unit
        gain = Gain(
            source,
            state,
            value=float(value[pair] * unit),
            margin=float(margin[pair] * unit),
            lowest=float(refits.min()),
            highest=float(refits.max()),
            settles=bool(settles[pair]),
            matters=bool(abs(value[pair]) + margin[pair] > MATTERS),
            stated=signs.get(pair, 0),
        )
        gains.append(gain)
    return StepResponses(standard * units, tuple(gains))


def stated_signs(signals: Signals, signs: Mapping[str, int] | None) -> dict[tuple[int, int], int]:
    """From {'heater->T': 1} to the places of the input and of the state."""
    places = {f"{source}->{state}": (i, j) for (i, source), (j, state) in _pairs(signals)}
    if not isinstance(signs, Mapping | None):
        raise InputError(f"signs must be like {{{next(iter(places))!r}: 1}}, not {signs!r}.")
    stated = {}
    for name, sign in (signs or {}).items():
        key = name if name in places else "->".join(map(str.strip, str(name).split("->")))
        if key not in places:
            raise InputError(f"signs names {name!r}, which is no gain. {suggest(key, places)}")
        if sign not in (1, -1):
            raise InputError(f"The sign of {name!r} must be 1 or -1, not {sign!r}.")
        stated[places[key]] = int(sign)
    return stated


def _pairs(signals: Signals) -> list[tuple[tuple[int, str], tuple[int, str]]]:
    return list(
        product(enumerate(signals.actions + signals.disturbances), enumerate(signals.states))
    )


def _standard_responses(model: Model) -> Float[np.ndarray, "member time input state"]:
    signals, architecture, replay = model.signals, model.architecture, model.replay()
    actions, inputs = len(signals.actions), len(signals.actions + signals.disturbances)
    rows = spread_rows(replay, architecture.history, STARTS)
    shape = (architecture.members, 2, inputs, len(rows))
    past = replay.window(np.broadcast_to(rows, shape).ravel(), architecture.history, 0)
    nudges = NUDGE * torch.stack([-torch.eye(inputs), torch.eye(inputs)])[:, :, None]
    held = nudges.to(past.states.device).expand(*shape, -1).flatten(0, -2)
    held = held.expand(max(3 * model.settling // 2, 8), -1, -1)
    runs = run_on(
        model.dynamics, model.dynamics.start(past), held[..., :actions], held[..., actions:]
    )
    down, up = runs.unflatten(1, shape).mean(4).permute(2, 1, 0, 3, 4).double().cpu().numpy()
    return np.pad((up - down) / (2 * NUDGE), [(0, 0), (1, 0), (0, 0), (0, 0)])


def _settles(responses: Float[np.ndarray, "time input state"]) -> Bool[np.ndarray, "input state"]:
    late = np.ptp(responses[3 * len(responses) // 4 :], axis=0)
    return late <= SETTLED * np.maximum(abs(responses).max(0), MATTERS)
