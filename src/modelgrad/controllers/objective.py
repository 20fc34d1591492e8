"""The objective in an environment: its return, by the learned reward or by the user's own."""

from collections.abc import Sequence

import numpy as np
import torch

from modelgrad.controllers.reward import Reward
from modelgrad.controllers.shaping import Shaping
from modelgrad.controllers.world import Objective, Rollout, Scenario
from modelgrad.data.replay import Replay
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.outcomes import PerStep


class Return(Objective):
    def __init__(
        self, model: Ensemble, reward: Reward | None = None, shaping: Sequence[Shaping] = ()
    ) -> None:
        self.model, self.reward, self.shaping = model, reward, list(shaping)
        self._gain, self.forfeit = model.dynamics.change.new_zeros(2)

    @property
    def active(self) -> list[str]:
        """The names of the shaping that now changes it."""
        return [type(each).__name__ for each in self.shaping if each.active]

    @property
    def form(self) -> tuple:
        return self.model.reward_varies, self.model.terminates, *self.active

    def take(self, replay: Replay) -> None:
        scale, ends = self.model.scaling.rewards, self.model.terminates
        (centre,), (unit,) = scale.centre, scale.unit
        # The user's reward that counts as 1 here.
        self.unit = float(np.hypot(unit, centre * ends)) or 1.0
        if self.reward:
            centre, self.unit = self.reward.take(self.model).centre, self.reward.unit
        self._gain.fill_(unit / self.unit)
        self.forfeit.fill_(-centre / self.unit * ends)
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
            if each.active:
                rewards, continues = each(rewards, continues, rollout)
        return rewards, continues
