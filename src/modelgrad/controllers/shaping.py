"""Every change that is made to the user's objective. The report names those that were active.

The ends not met yet, and the model's worst errors, must lie away from the data.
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
from modelgrad.models.dynamics import Dynamics
from modelgrad.models.outcomes import PerStep
from modelgrad.recipe import RECIPE

MOST_ROWS = 3000

Scored = tuple[PerStep, PerStep]


class Shaping:
    # For the user, on what it did and why.
    note: str

    def take(self, replay: Replay, forfeit: float) -> None:
        """Follow the data."""

    def __call__(self, rewards: PerStep, continues: PerStep, rollout: Rollout) -> Scored:
        raise NotImplementedError


class Hazard(Shaping):
    note = (
        "The model knows little far from the data, so going there was counted as a risk of an end."
    )

    def __init__(self, dynamics: Dynamics) -> None:
        size, zeros, self.dynamics = dynamics.state_size, dynamics.change.new_zeros, dynamics
        self._axes = zeros(size, min(size, RECIPE.shaping.axes))
        self._middle, self._rate = zeros(self._axes.shape[1]), zeros(())

    @torch.no_grad()
    def take(self, replay: Replay, forfeit: float) -> None:
        recipe, shape = RECIPE.shaping, self.dynamics.architecture
        rows = replay.spread_rows(0, MOST_ROWS)
        rows = np.resize(rows, -(-len(rows) // shape.members) * shape.members)
        window = replay.unpack(*replay.batches(rows[None], shape.history, shape.horizon))
        error = self.dynamics.loss(window)[1][0].mean().nan_to_num(1).clamp(max=1)
        # Where an end loses all, the hazard would be a wall. That suits only a flat reward.
        weight = max(replay.flatness, 1 - abs(forfeit))
        self._rate.copy_(weight * (recipe.hazard + recipe.hazard_per_error * error))
        states = window.states[shape.history]
        centred = (states - states.mean(0)) / len(states) ** 0.5
        _, deviations, directions = torch.linalg.svd(centred, full_matrices=False)
        axes = (directions.T / (deviations.square() + recipe.least_variance).sqrt())[
            :, : recipe.axes
        ]
        self._axes.zero_()[:, : axes.shape[1]] = axes
        self._middle.copy_(states.mean(0) @ self._axes)
        edge = self._remoteness(states).quantile(recipe.familiar).sqrt() + 1e-3
        self._axes /= edge
        self._middle /= edge

    def __call__(self, rewards: PerStep, continues: PerStep, rollout: Rollout) -> Scored:
        beyond = (self._remoteness(rollout.observations[1:]) - 1).relu()
        return rewards, continues / (1 + self._rate * beyond)

    def _remoteness(self, states: Float[Tensor, "*row state"]) -> Float[Tensor, "*row 1"]:
        return (states @ self._axes - self._middle).square().sum(-1, keepdim=True)


class Curiosity(Shaping):
    note = "No reward was being found, so a second policy explored where the members disagree."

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
