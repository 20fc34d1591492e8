"""Two nudges that help a policy learn where the task's own reward says too little."""

import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.controllers.methods import DISCOUNT
from modelgrad.controllers.world import Rollout, Scenario, World
from modelgrad.data.replay import Replay
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.outcomes import Column

# The added chance of an end in each step, at one deviation from the middle of the data.
HAZARD = 0.006
# Rewards this many deviations up are a goal, if all others lie within the second of each other.
RARE, FLAT = 3.0, 0.3
# The strength of the pull to a goal, and the variance assumed of a goal that was seen only once.
PULL, GOAL_VARIANCE = 0.5, 0.1


class GuidedWorld(World):
    """Where only staying alive pays, leaving the data risks an end: those not met yet, such as the
    rail's limit under a slowly drifting cart, must lie out there. Where the reward is rare, the
    states that earned it pull, since a spike has no slope from afar, until it is no longer rare."""

    def __init__(self, model: Ensemble, replay: Replay) -> None:
        size, zeros = model.dynamics.state_size, model.dynamics.change.new_zeros
        self._goal, self._axes, self._usual = zeros(size), zeros(size, size), zeros(())
        super().__init__(model, replay)

    def take(self, replay: Replay) -> None:
        super().take(replay)
        steps = replay.window(replay.step_rows, 0, 1)
        rewards, ends, states = steps.rewards[0, :, 0], steps.ends[0, :, 0], steps.states[1]
        going_on = rewards[ends == 0]
        constant = len(going_on) > 0 and bool(going_on.max() - going_on.min() < FLAT)
        self.survival_only = constant and bool(self.forfeit < 0 and rewards.max() < RARE)
        rare = rewards > RARE
        self.has_goal = bool(rare.any() and rewards[~rare].std() < FLAT)
        if self.has_goal:
            self._goal.copy_(states[rare].mean(0))
            offsets = states[rare] - self._goal
            prior = GOAL_VARIANCE * torch.eye(len(self._goal), device=states.device)
            spread = (offsets.T @ offsets + prior) / (len(offsets) + 1)
            self._axes.copy_(torch.linalg.cholesky(spread).inverse().T)
            self._usual.copy_(self._remoteness(states).mean())

    @property
    def form(self) -> tuple:
        return *super().form, self.survival_only, self.has_goal

    def score(self, rollout: Rollout, scenario: Scenario) -> tuple[Column, Column]:
        rewards, continues = super().score(rollout, scenario)
        states = rollout.observations[1:]
        if self.has_goal:
            # The pull outlasts an end, or lingering near a goal would pay more than reaching it.
            lasting = 1 + (1 - continues) / (1 - DISCOUNT)
            rewards = rewards - PULL * (self._remoteness(states) - self._usual) * lasting
        if self.survival_only:
            continues = continues / (1 + HAZARD * states.square().mean(-1, keepdim=True))
        return rewards, continues

    def _remoteness(self, states: Float[Tensor, "*row state"]) -> Float[Tensor, "*row 1"]:
        return (1 + ((states - self._goal) @ self._axes).square().sum(-1, keepdim=True)).log()
