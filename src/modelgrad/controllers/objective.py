"""The objective in an environment: its return, by the learned reward or by the user's own."""

from collections.abc import Sequence

import numpy as np
import torch

from modelgrad.controllers.reward import Reward
from modelgrad.controllers.shaping import Shaping
from modelgrad.controllers.world import Objective, Rollout, Scenario
from modelgrad.data.goals import Relabelled
from modelgrad.data.replay import Replay
from modelgrad.data.trajectories import Trajectories
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.outcomes import PerStep
from modelgrad.recipe import RECIPE


class Return(Objective):
    def __init__(
        self, model: Ensemble, reward: Reward | None = None, shaping: Sequence[Shaping] = ()
    ) -> None:
        self.model, self.reward, self.shaping = model, reward, list(shaping)
        self._gain, self.forfeit = model.dynamics.change.new_zeros(2)

    @property
    def active(self) -> list[str]:
        """The names of the shaping that changes it."""
        return [type(each).__name__ for each in self.shaping]

    @property
    def form(self) -> tuple:
        return (
            self.model.reward_varies,
            self.model.terminates,
            self.model.outcomes.jumps,
            *self.active,
        )

    @property
    def fears_ends(self) -> bool:
        return self.punishes or bool(self.forfeit < 0)

    def take(self, replay: Replay) -> None:
        scale, ends = self.model.scaling.rewards, self.model.terminates
        (centre,), (unit,) = scale.centre, scale.unit
        # An end that is punished, or that misses a goal, must be no way out of the steps' costs.
        self.punishes = bool(self.shaping) and ends and _punished(replay)
        costs_go_on = self.punishes or isinstance(replay, Relabelled)
        lost = min(_usual_reward(replay.data), 0) if costs_go_on and ends else 0
        self.unit = float(np.hypot(unit, (centre - lost) * ends)) or 1.0
        if self.reward:
            centre, self.unit = self.reward.take(self.model).centre, self.reward.unit
        self._gain.fill_(unit / self.unit)
        self.centre = float(centre)
        self.forfeit.fill_((lost - centre) / self.unit * ends)
        for each in self.shaping:
            each.take(replay, float(self.forfeit))

    def __call__(self, rollout: Rollout, scenario: Scenario) -> tuple[PerStep, PerStep]:
        model, states, actions = self.model, rollout.observations, rollout.actions
        rewards, continues = torch.zeros_like(actions[..., :1]), torch.ones_like(actions[..., :1])
        if self.reward:
            rewards = self.reward(states[:-1], actions)
        elif model.reward_varies:
            predicted = model.rewards(states, actions, actions[..., :0])
            rewards = model.outcomes.bounded(predicted) * self._gain
        if model.terminates:
            continues = 1 - model.outcomes.end_chance(states[1:])
        for each in self.shaping:
            rewards, continues = each(rewards, continues, rollout)
        return rewards, continues


def _usual_reward(data: Trajectories) -> float:
    """Of the latest steps that ended nothing."""
    rows = np.setdiff1d(data.rewarded_rows, data.last_rows - 1)[-RECIPE.exploring.stall :]
    return float(data.rewards[rows].mean()) if data.rewards is not None and len(rows) else 0.0


def _punished(replay: Replay) -> bool:
    """Whether most ends come with a reward far below the usual ones."""
    data = replay.data
    last = replay.window(data.last_rows[data.terminated] - 1, 0, 0).rewards
    return bool(last.median() < -RECIPE.model.jump)
