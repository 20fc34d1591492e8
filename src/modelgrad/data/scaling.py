"""Standard units: everything learned sees columns near mean 0 and deviation 1."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from modelgrad.data.trajectories import Trajectories
from modelgrad.recipe import RECIPE

Columns = Float[np.ndarray, "*row column"]


class Conversion(NamedTuple):
    """From one kind of standard units to another: times `gain`, plus `shift`."""

    gain: Float[np.ndarray, " column"]
    shift: Float[np.ndarray, " column"]


@dataclass(frozen=True)
class Scale:
    """Kept in float64, so that a large offset costs no precision.

    A column that never moved has unit 0: it reads as 0 whatever it later holds.
    """

    centre: Float[np.ndarray, " column"]
    unit: Float[np.ndarray, " column"]

    @classmethod
    def of(cls, values: Float[np.ndarray, "row column"]) -> Self:
        centre = values.mean(0)
        moves = np.ptp(values, axis=0) > 1e-12 * np.abs(centre)
        return cls(centre, np.where(moves, values.std(0), 0.0))

    @classmethod
    def between(cls, low: Float[np.ndarray, " column"], high: Float[np.ndarray, " column"]) -> Self:
        return cls((low + high) / 2, (high - low) / 2)

    @property
    def gain(self) -> Float[np.ndarray, " column"]:
        return 1 / np.where(self.unit > 0, self.unit, np.inf)

    def standardize(self, values: Columns) -> Columns:
        return ((values - self.centre) * self.gain).astype(np.float32)

    def restore(self, values: Columns) -> Columns:
        return values * self.unit + self.centre

    def from_units(self, other: Self) -> Conversion:
        """A column whose unit changes beyond recognition is left as it is, to be learned anew."""
        gain, shift = other.unit * self.gain, (other.centre - self.centre) * self.gain
        kept = abs(np.log(gain + 1e-12)) < np.log(RECIPE.model.foldable)
        return Conversion(np.where(kept, gain, 1), np.where(kept, shift, 0))

    def resembles(self, other: Self, share: float) -> bool:
        slack = share * np.minimum(self.unit, other.unit)
        moved = np.maximum(abs(self.centre - other.centre), abs(self.unit - other.unit))
        return bool(((moved <= slack) | (self.unit + other.unit == 0)).all())


@dataclass(frozen=True)
class Scaling:
    states: Scale
    actions: Scale
    disturbances: Scale
    rewards: Scale
    schedules: Scale = field(default_factory=lambda: Scale(np.zeros(0), np.zeros(0)))

    @classmethod
    def of(cls, data: Trajectories) -> Self:
        """Actions of known range span -1 to 1, and one-hot states stay as they are."""
        steps = data.step_rows
        states, actions = Scale.of(data.states), Scale.of(data.actions[steps])
        if np.isfinite(bounds := data.signals.action_bounds).all():
            actions = Scale.between(*bounds)
        for group in data.signals.one_hot("states"):
            states.centre[group], states.unit[group] = 0, 1
        # A schedule that never moved in the log may do so later.
        centre, unit = vars(Scale.of(data.known[:, data.disturbances.shape[1] :])).values()
        schedules = Scale(centre, np.where(unit > 0, unit, abs(centre) / 5 + (centre == 0)))
        others = Scale.of(data.disturbances), _reward_scale(data), schedules
        return cls(states, actions, *others)

    @property
    def known(self) -> Scale:
        pairs = zip(vars(self.disturbances).values(), vars(self.schedules).values(), strict=True)
        return Scale(*map(np.concatenate, pairs))

    def updated(self, data: Trajectories) -> Self:
        """New units only where the old ones no longer suit, since a change unsettles the nets."""
        pairs = zip(vars(self).values(), vars(self.of(data)).values(), strict=True)
        share = RECIPE.model.rescale * max(1, data.steps / RECIPE.model.settled)
        return type(self)(*(old if old.resembles(new, share) else new for old, new in pairs))

    def arrays(self) -> dict[str, Float[np.ndarray, "2 column"]]:
        return {name: np.stack([each.centre, each.unit]) for name, each in vars(self).items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Float[np.ndarray, "2 column"]]) -> Self:
        return cls(**{name: Scale(*array) for name, array in arrays.items()})


def _reward_scale(data: Trajectories) -> Scale:
    """That of the ordinary rewards, unless the rare and the last ones are all that there is."""
    if data.rewards is None or not len(rows := data.rewarded_rows):
        return Scale(np.zeros(1), np.zeros(1))
    whole = Scale.of(data.rewards[rows, None])
    going_on = data.rewards[np.setdiff1d(rows, data.last_rows[data.terminated] - 1)]
    if not (len(going_on) and data.terminated.any()):
        return whole
    ends = np.quantile(going_on, [RECIPE.model.rare_rewards, 1 - RECIPE.model.rare_rewards])
    ordinary = Scale.of(going_on.clip(*ends)[:, None])
    return ordinary if ordinary.unit > RECIPE.model.flat_rewards * whole.unit else whole
