"""What a regulator pays at each imagined step.

The unit is an error as large as a tracked state's span or, with no set point, a reward's spread.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.controllers.world import Objective, Rollout, Scenario
from modelgrad.models.dynamics import BOUND
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.outcomes import PerStep
from modelgrad.recipe import RECIPE
from modelgrad.regulation.limits import Limits
from modelgrad.regulation.plant import Plant
from modelgrad.regulation.scenarios import Exogenous, ScenarioSampler
from modelgrad.regulation.task import Task

States = Float[Tensor, "time row state"]


class Costs(Objective):
    def __init__(
        self, model: Ensemble, task: Task, plant: Plant, limits: Limits, sampler: ScenarioSampler
    ) -> None:
        def tensor(values: np.ndarray) -> Tensor:
            return model.dynamics.change.new_tensor(values.clip(-BOUND, BOUND))

        self.model, self.task, self.pace, self.sampler = model, task, plant.pace, sampler
        self.forfeit, self.picker = (
            tensor(np.array(0.0)),
            tensor(np.eye(len(plant.spans))[:, task.tracked]),
        )
        self.limited = bool(np.isfinite(limits.aims).any())
        self.tolerated, self.aims = tensor(limits.tolerated), tensor(limits.aims[:, task.tracked])
        self.slide = tensor(limits.slide) if task.moving.any() else None
        self.moving = tensor(1.0 * task.moving[:, None, None])
        self.switched = tensor(np.array(list(map(bool, task.levels)), float))
        self.covered = tensor(
            plant.vouched + np.outer([-RECIPE.cost.leeway, RECIPE.cost.leeway], plant.widths)
        )
        self.widths, self.spans = tensor(plant.widths), tensor(plant.spans[task.tracked])
        self.bounds, self.ranges = tensor(plant.bounds), tensor(plant.ranges)
        self.error_weights = tensor(task.error_weights / max(1, len(task.tracked)))
        self.move_weights = tensor(task.move_weights)
        self.trespass, self.outside = RECIPE.cost.trespass, RECIPE.cost.outside
        coarseness = plant.coarseness(task.tracked)
        self.near, self.fine = coarseness * RECIPE.cost.near, coarseness * RECIPE.cost.fine_error
        self.move = coarseness * min(RECIPE.cost.move * plant.pace, RECIPE.cost.dearest_move)
        self.excess = RECIPE.cost.excess[bool(task.tracked)]
        self.seeks_reward, self.reward_weight = bool(task.reward) or not task.tracked, 1.0
        self.doubts_reward = self.seeks_reward and (not task.reward or task.reward.reads_states)
        if task.reward and task.tracked:
            # A unit of reward is then worth a unit of error, both in the user's own units.
            spans = (plant.spans * model.scaling.states.unit)[task.tracked]
            self.reward_weight = task.reward.unit / float(spans.sum())

    def __call__(self, rollout: Rollout, scenario: Scenario) -> tuple[PerStep, PerStep]:
        """No rollout ends early. Where the model knows of an end, the chance of it is a cost."""
        outside = self.sampler.unpack(scenario.exogenous)
        seen = self.task.layout.split(rollout.observations).states
        states, tolerated, aims = seen[1:] - outside.noise, self.tolerated, self.aims
        if self.slide is not None:
            shifts = torch.stack([outside.coming @ each for each in self.slide])
            tolerated, aims = (
                tolerated[:, None, None] + shifts,
                aims[:, None, None] + shifts @ self.picker,
            )
        cost = self.of_actions(rollout) + self.of_states(states, tolerated)
        if self.task.tracked:
            cost = cost + self.of_errors(states @ self.picker, outside.targets.clamp(*aims))
        if self.model.terminates:
            cost = cost + self.model.outcomes.end_chance(states)
        if self.seeks_reward:
            # Nothing is earned by going further than the data does.
            states = torch.cat([seen[:1], states]).clamp(*self.covered)
            cost = cost - self.reward_weight * self._reward(states, rollout.actions, outside)
        return -cost, torch.ones_like(cost)

    def _reward(
        self, states: Float[Tensor, "visited row state"], actions: Tensor, outside: Exogenous
    ) -> PerStep:
        """The reward, less the members' disagreement about the states that earn it."""
        # The last actions would pay their full price for effects that the rollout cuts off, and
        # the policy would learn to spend too little. Their price counts as far as they are seen.
        left = torch.arange(len(actions) - 1.0, -1, -1, device=actions.device)[:, None, None]
        actions = torch.lerp(actions.detach(), actions, 1 - (-left / self.pace).exp())
        if self.task.reward:
            reward = self.task.reward(states[:-1], actions, outside.known)
        else:
            disturbances = outside.known[..., : len(self.model.signals.disturbances)]
            reward = self.model.outcomes.bounded(self.model.rewards(states, actions, disturbances))
        if not self.doubts_reward:
            return reward
        by_member = states[1:].unflatten(1, (self.model.architecture.members, -1))
        apart = (by_member - by_member.mean(1, keepdim=True)).flatten(1, 2)
        return reward - RECIPE.cost.disagreement * apart.square().mean(-1, keepdim=True)

    def of_errors(
        self, now: Float[Tensor, "time row tracked"], targets: Float[Tensor, "time row tracked"]
    ) -> PerStep:
        errors = (now - targets) / self.spans
        sizes, offsets = (_size(errors, self.fine), _size(_calm_end(errors), self.fine))
        costs = (
            _tamed(sizes)
            + _tamed(sizes, self.near) / 2
            + RECIPE.cost.offset * _tamed(offsets, self.near / 3)
        )
        return _total(costs * self.error_weights)

    def of_states(self, states: States, tolerated: Float[Tensor, "2 ..."]) -> PerStep:
        cost = RECIPE.cost.stray * _total(_tamed(_beyond(states, self.covered) / self.widths))
        if not self.limited:
            return cost
        over = _tamed(
            torch.stack([tolerated[0] - states, states - tolerated[1]]).relu() / self.widths
        )
        if self.slide is not None:
            # A limit that jumps cannot always be kept, so there it counts for how long.
            cost = cost + self.outside * _total((over * self.moving).sum(0))
            over = over * (1 - self.moving)
        # By the root mean square, since a brief trespass is nearly as bad as a long one.
        over = over.sum(0)
        return cost + self.trespass * _total((over.square().mean(0, keepdim=True) + 1e-10).sqrt())

    def of_actions(self, rollout: Rollout) -> PerStep:
        # A little of what the bounds cut off counts too, or flapping between them has no gradient.
        demands = torch.lerp(rollout.actions, rollout.outputs.clamp(*self.bounds), self.switched)
        actions = torch.lerp(demands, rollout.outputs, 0.1)
        moves = (actions - torch.cat([actions[:1], actions[:-1]])) / self.ranges
        sizes = _tamed(_size(moves, RECIPE.cost.fine_move)) * self.move_weights
        chatter = (_calm_end(sizes) - RECIPE.cost.calm_move).relu()
        excess = _tamed(_beyond(rollout.outputs, self.bounds) / self.ranges)
        return (self.move * sizes + RECIPE.cost.chatter * chatter + self.excess * excess).mean(
            -1, keepdim=True
        )


def _calm_end(values: Float[Tensor, "time row _"]) -> Float[Tensor, "row _"]:
    """The mean over the last sixth of a rollout, in which no scenario has anything happen."""
    return values[-max(1, len(values) // 6) :].mean(0)


def _total(costs: Float[Tensor, "time row _"]) -> PerStep:
    return costs.sum(-1, keepdim=True)


def _size(values: Tensor, fine: float) -> Tensor:
    """The absolute value, rounded off near 0."""
    return (values.square() + fine**2).sqrt() - fine


def _tamed(sizes: Tensor, knee: float = 1.0) -> Tensor:
    """Sizes below the knee as they are, and larger ones shrunk, so that they rule no batch."""
    return knee * (1 + sizes / knee).log()


def _beyond(values: Tensor, ends: Float[Tensor, "2 ..."]) -> Tensor:
    return (ends[0] - values).relu() + (values - ends[1]).relu()
