"""What each input of a rig does to each state: step responses and gains, member by member."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from modelgrad.models.ensemble import Ensemble
from modelgrad.models.responses import gain_pairs, settling_time, standard_responses, stated_signs
from modelgrad.recipe import RECIPE

# A response has settled if its last quarter moves it by less than this share of its peak.
SETTLED = 0.1
# A gain matters if one deviation of the input could move the state by this many of its own.
MATTERS = 0.1


@dataclass(frozen=True)
class Gain:
    """A state's change for a lasting unit change of an input, in the user's units."""

    source: str
    state: str
    # The mean over the plausible models, and two standard errors from their differences.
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


def step_responses(model: Ensemble, stated: Mapping[str, int] | None) -> StepResponses:
    """Of the models that the log cannot rule out.

    A run of format 1 has only its members for that. They share most of their data, so their spread
    is widened as in the jackknife.
    """
    signals, scaling, members = model.signals, model.scaling, model.architecture.members
    standard = standard_responses(model.plausible())
    per_input = np.concatenate([scaling.actions.gain, scaling.disturbances.gain])
    units = per_input[:, None] * scaling.states.unit
    ends, settles = standard[:, -1], _settles(standard.mean(0))
    widening = 1 / RECIPE.log.doubt if model.rivals else np.sqrt(2 * members - 1)
    value, margin = ends.mean(0), 2 * widening * ends.std(0, ddof=1)
    signs, gains = stated_signs(signals, stated), []
    for (column, source), (place, state) in gain_pairs(signals):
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


def _settles(responses: Float[np.ndarray, "time input state"]) -> Bool[np.ndarray, "input state"]:
    band = SETTLED * np.maximum(abs(responses).max(0), MATTERS)
    return settling_time(responses - responses[-1], band) <= 3 * len(responses) // 4
