"""Every change that is made to the user's objective. The report names those that were active.

A spike of reward has no slope from afar. The ends not met yet must lie away from the data.
Disagreement as a reward is from Pathak et al. (2019).
"""

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.controllers.fences import Fences
from modelgrad.controllers.world import Rollout
from modelgrad.data.replay import Replay
from modelgrad.data.scaling import Scaling
from modelgrad.data.trajectories import Trajectories
from modelgrad.models.dynamics import Dynamics
from modelgrad.models.outcomes import PerStep
from modelgrad.recipe import RECIPE

Scored = tuple[PerStep, PerStep]


class Shaping:
    # For the user, on what it did and why.
    note: str
    active = True

    def take(self, replay: Replay, forfeit: float) -> None:
        """Decide from the data whether to be active."""

    def __call__(self, rewards: PerStep, continues: PerStep, rollout: Rollout) -> Scored:
        raise NotImplementedError


class GoalPull(Shaping):
    note = "The reward was rare, so the states that earned it were made to attract the policy."

    def __init__(self, dynamics: Dynamics, discount: float) -> None:
        size, zeros, self.discount = dynamics.state_size, dynamics.change.new_zeros, discount
        self._goal, self._axes, self._usual = zeros(size), zeros(size, size), zeros(())

    def take(self, replay: Replay, forfeit: float) -> None:
        steps = replay.window(replay.step_rows, 0, 1)
        rewards, states = steps.rewards[0, :, 0], steps.states[1]
        rare = rewards > RECIPE.shaping.rare
        self.active = bool(rare.any() and rewards[~rare].std() < RECIPE.shaping.flat)
        if self.active:
            self._goal.copy_(states[rare].mean(0))
            offsets = states[rare] - self._goal
            prior = RECIPE.shaping.goal_variance * torch.eye(len(self._goal), device=states.device)
            spread = (offsets.T @ offsets + prior) / (len(offsets) + 1)
            self._axes.copy_(torch.linalg.cholesky(spread).inverse().T)
            self._usual.copy_(self._remoteness(states).mean())

    def __call__(self, rewards: PerStep, continues: PerStep, rollout: Rollout) -> Scored:
        # The pull outlasts an end, or lingering near a goal would pay more than reaching it.
        lasting = 1 + (1 - continues) / (1 - self.discount)
        remoteness = self._remoteness(rollout.observations[1:]) - self._usual
        return rewards - RECIPE.shaping.pull * remoteness * lasting, continues

    def _remoteness(self, states: Float[Tensor, "*row state"]) -> Float[Tensor, "*row 1"]:
        return (1 + ((states - self._goal) @ self._axes).square().sum(-1, keepdim=True)).log()


class Hazard(Shaping):
    note = "Only staying alive paid, so straying from the data was counted as a risk of an end."

    def take(self, replay: Replay, forfeit: float) -> None:
        steps = replay.window(replay.step_rows, 0, 0)
        going_on = steps.rewards[steps.ends == 0]
        constant = len(going_on) > 0 and bool(going_on.max() - going_on.min() < RECIPE.shaping.flat)
        self.active = constant and forfeit < 0 and bool(steps.rewards.max() < RECIPE.shaping.rare)

    def __call__(self, rewards: PerStep, continues: PerStep, rollout: Rollout) -> Scored:
        distance = rollout.observations[1:].square().mean(-1, keepdim=True)
        return rewards, continues / (1 + RECIPE.shaping.hazard * distance)


class Curiosity(Shaping):
    note = "No reward had been found, so a second policy explored where the members disagree."

    def __init__(self, dynamics: Dynamics) -> None:
        self.dynamics = dynamics

    def __call__(self, rewards: PerStep, continues: PerStep, rollout: Rollout) -> Scored:
        actions = rollout.actions
        spread = self.dynamics.disagreement(rollout.carries[:-1], actions, actions[..., :0])
        surprise = (spread + 1e-6).log()
        surprise = surprise - surprise.mean().detach()
        return surprise / (surprise.square().mean().sqrt().detach() + 1e-6), torch.ones_like(spread)


class LimitPenalty(Shaping):
    note = "Passing a limit, or going far beyond the data, was given a price."

    def __init__(self, fences: Fences) -> None:
        self.fences = fences

    def __call__(self, rewards: PerStep, continues: PerStep, rollout: Rollout) -> Scored:
        states, recipe = rollout.observations[1:], RECIPE.caution
        beyond = self.fences.trespass(states) + recipe.straying * self.fences.novelty(states)
        return rewards - recipe.trespass * beyond, continues


class MovePenalty(Shaping):
    note = "Moving an action was given a small price, to spare the actuator."

    def __call__(self, rewards: PerStep, continues: PerStep, rollout: Rollout) -> Scored:
        moves = rollout.actions - torch.cat([rollout.actions[:1], rollout.actions[:-1]])
        return rewards - RECIPE.caution.move * moves.square().mean(-1, keepdim=True), continues


class TrustRegion(Shaping):
    note = (
        "Actions far from the start controller's were given a price, until the model earned trust."
    )

    def __init__(self, start: Callable[[Tensor], Tensor], like: Tensor) -> None:
        self.start, self.say = start, like.new_ones(())

    def __call__(self, rewards: PerStep, continues: PerStep, rollout: Rollout) -> Scored:
        with torch.no_grad():
            advised = self.start(rollout.carries[:-1])
        beyond = ((rollout.actions - advised).abs() - self.say).relu().mean(-1, keepdim=True)
        return rewards - RECIPE.caution.trust_region * (1 + beyond / self.say).log(), continues


def nothing_found(data: Trajectories, scaling: Scaling) -> bool:
    """Whether no state has mattered so far: the actions explain every reward, and no end has
    made a difference to a return."""
    if data.rewards is None or (data.terminated.any() and data.rewards.any()):
        return False
    steps = data.rewarded_rows
    rewards = scaling.rewards.standardize(data.rewards[steps, None])
    actions = data.actions[steps] * scaling.actions.gain
    costs = np.hstack([actions, actions**2, abs(actions), np.ones_like(rewards)])
    explained = costs @ np.linalg.lstsq(costs, rewards)[0]
    return bool(np.mean((rewards - explained) ** 2) < 1e-4)
