"""Gymnasium's goal convention, by which one step teaches about many goals.

This is hindsight relabelling (Andrychowicz et al., 2017), done as each batch is cut.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise, starmap
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces
from jaxtyping import Float, Int
from torch import Tensor

from modelgrad.data.replay import Replay
from modelgrad.data.scaling import Scaling
from modelgrad.data.trajectories import Trajectories
from modelgrad.recipe import RECIPE

Goal = Float[np.ndarray, "*row goal"]


class Goals(NamedTuple):
    """The places of both goals in a flat state, and the environment's own rule for the reward."""

    achieved: slice
    desired: slice
    shape: tuple[int, ...]
    compute_reward: Callable[..., Any]

    @classmethod
    def of(cls, env: Any) -> Self | None:
        """None unless the environment follows the convention."""
        space, names = env.observation_space, ("achieved_goal", "desired_goal")
        if not (isinstance(space, spaces.Dict) and env.has_wrapper_attr("compute_reward")):
            return None
        achieved, desired = map(space.spaces.get, names)
        if not (isinstance(achieved, spaces.Box) and isinstance(desired, spaces.Box)):
            return None
        ends = np.cumsum([spaces.flatdim(each) for each in space.values()]).tolist()
        places = dict(zip(space, starmap(slice, pairwise([0, *ends])), strict=False))
        return cls(
            places[names[0]],
            places[names[1]],
            desired.shape,
            env.get_wrapper_attr("compute_reward"),
        )

    def explain(self, data: Trajectories) -> bool:
        """Whether each episode has one goal, and the rule gives most of the real rewards. It does
        not where a wrapper has changed either, or where it needs a step's `info`."""
        assert data.rewards is not None
        rows, desired = data.rewarded_rows, data.states[:, self.desired]
        try:
            paid = self.rewards(data.states[rows + 1, self.achieved], desired[rows])
        except ValueError, TypeError, LookupError, AttributeError:
            return False
        agrees = np.isclose(paid, data.rewards[rows], rtol=1e-3, atol=1e-6)
        return bool((desired[rows] == desired[rows + 1]).all() and agrees.mean() > 0.5)

    def rewards(self, achieved: Goal, desired: Goal) -> Float[np.ndarray, "*row"]:
        pairs = (each.reshape(-1, *self.shape) for each in np.broadcast_arrays(achieved, desired))
        return np.asarray(self.compute_reward(*pairs, {}), float).reshape(achieved.shape[:-1])


class Relabelled(Replay):
    """Most windows of a batch get another goal, and the reward that it would have paid."""

    def __init__(
        self, real: Replay, scaling: Scaling, goals: Goals, random: np.random.Generator
    ) -> None:
        super().__init__(data := real.data, scaling, real.holders, real.device)
        self.scaling, self.goals, self.random = scaling, goals, random
        self._achieved, self._desired = (
            data.states[:, goals.achieved],
            data.states[:, goals.desired],
        )
        steps, ended = data.step_rows, data.last_rows[data.terminated] - 1
        self._paid = goals.rewards(np.roll(self._achieved, -1, 0), self._desired)
        # An end at the goal would not have come with another.
        arrivals = self._paid[ended] > self._paid[np.setdiff1d(steps, ended)].max(initial=-np.inf)
        self.unpack(self._table[None]).ends[0, ended[arrivals]] = 0

    def batches(
        self, rows: Int[np.ndarray, "update row"], before: int, after: int
    ) -> Iterator[Float[Tensor, "time row column"]]:
        goals, scale, recipe, random = self.goals, self.scaling.states, RECIPE.goal, self.random
        later = np.minimum(
            rows + random.geometric(1 / recipe.wait, rows.shape), self.last_rows[rows]
        )
        other, draws = random.choice(self.step_rows, rows.shape), random.random(rows.shape)
        donors = np.where(draws < recipe.other, other, rows)
        hindsight = (draws > 1 - recipe.later)[..., None] & (scale.unit[goals.desired] > 0)
        chosen = np.where(hindsight, self._achieved[later], self._desired[donors])
        gained = goals.rewards(self._achieved[rows + 1], chosen) - self._paid[rows]
        seen = (chosen - scale.centre[goals.desired]) * scale.gain[goals.desired]
        seen, gained = map(self._table.new_tensor, (seen, gained * self.scaling.rewards.gain))
        reward = sum(self._sizes[:3])
        for packed, goal, gain in zip(
            super().batches(rows, before, after), seen, gained, strict=True
        ):
            packed[..., goals.desired] = goal
            packed[before, :, reward] += gain
            yield packed
