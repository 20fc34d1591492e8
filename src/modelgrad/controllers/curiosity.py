"""Exploring where the ensemble disagrees, for tasks whose reward has not shown itself yet."""

import numpy as np
import torch

from modelgrad.controllers.world import Rollout, Scenario, World
from modelgrad.data.scaling import Scaling
from modelgrad.data.trajectories import Trajectories
from modelgrad.models.outcomes import Column


def nothing_found(data: Trajectories, scaling: Scaling) -> bool:
    """Whether no state has mattered so far: the actions explain every reward, and no end has
    made a difference to a return."""
    if data.rewards is None or (data.terminated.any() and data.rewards.any()):
        return False
    steps = data.step_rows
    rewards = scaling.rewards.standardize(data.rewards[steps, None])
    actions = data.actions[steps] * scaling.actions.gain
    costs = np.hstack([actions, actions**2, abs(actions), np.ones_like(rewards)])
    explained = costs @ np.linalg.lstsq(costs, rewards)[0]
    return bool(np.mean((rewards - explained) ** 2) < 1e-4)


class CuriousWorld(World):
    """Pays for steps on whose outcome the members differ (Pathak et al., 2019)."""

    @property
    def form(self) -> tuple:
        return (self.model.dynamics.form,)

    def score(self, rollout: Rollout, scenario: Scenario) -> tuple[Column, Column]:
        actions = rollout.actions
        spread = self.model.dynamics.disagreement(rollout.carries[:-1], actions, actions[..., :0])
        surprise = (spread + 1e-6).log()
        surprise = surprise - surprise.mean().detach()
        return surprise / (surprise.square().mean().sqrt().detach() + 1e-6), torch.ones_like(spread)
