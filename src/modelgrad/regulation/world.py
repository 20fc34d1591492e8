"""A rig's model as a place for a regulator to act in."""

from collections.abc import Iterator

import torch
from torch import Tensor

from modelgrad.compute.runtime import Random
from modelgrad.controllers.policy import Action, Memory, Observation, Policy
from modelgrad.controllers.world import Inputs, Rollout, Scenario, World
from modelgrad.data.replay import Replay
from modelgrad.models.dynamics import Carry
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.outcomes import Column
from modelgrad.regulation.costs import Costs, States
from modelgrad.regulation.limits import Limits
from modelgrad.regulation.plant import FAR, Plant
from modelgrad.regulation.scenarios import Exogenous, ScenarioSampler
from modelgrad.regulation.task import Task

# The cost of the members' variance about the states that a reward-seeking policy leads to.
DISAGREEMENT = 1.0
# The steepest slope of one rollout's cost that counts, for a move across an action's range.
STEEPEST = 20.0


class RigWorld(World):
    """The carry is the model's, then the last action, and the action as far as the rig has it."""

    def __init__(self, model: Ensemble, replay: Replay, task: Task, plant: Plant) -> None:
        super().__init__(model, replay)
        self.task, self.plant, device = task, plant, self.forfeit.device
        self.limits = Limits(task, plant, model.scaling.states)
        self.sampler = ScenarioSampler(replay, task, plant, self.limits.allowed)
        self.costs = Costs(task, plant, self.limits, device)
        self.parts = [self.carry_size, *[len(model.signals.actions)] * 2]
        self.carry_size = sum(self.parts)
        self.picker = torch.eye(len(model.signals.states), device=device)[:, task.tracked]
        self.forfeit.zero_()
        self.seeks_reward, self.reward_weight = bool(task.reward) or not task.tracked, 1.0
        if task.reward and task.tracked:
            # A unit of reward is then worth a unit of error, both in the user's own units.
            spans = (plant.spans * model.scaling.states.unit)[task.tracked]
            self.reward_weight = task.reward.unit / float(spans.sum())

    def scenarios(
        self, count: int, rows: int, horizon: int, history: int, random: Random
    ) -> Iterator[Scenario]:
        """In search of a reward all members play the same ones, which shows where they differ."""
        copies = self.model.architecture.members if self.seeks_reward else 1
        before = max(history, self.model.architecture.history)
        for _ in range(count):
            scenario = self.sampler.draw(rows // copies, horizon, before, random.numpy)
            yield Scenario(*(part.repeat(1, copies, 1) for part in scenario))

    def start(self, policy: Policy, scenario: Scenario) -> tuple[Carry, Observation, Memory]:
        past, exogenous = (
            self.replay.unpack(scenario.past),
            self.sampler.unpack(scenario.exogenous[0]),
        )
        earlier = past.between(-1 - policy.history, -1)
        seen = torch.cat([earlier.states, earlier.disturbances, earlier.states @ self.picker], -1)
        commanded = ((earlier.actions - exogenous.load) / exogenous.gain).clamp(*self.costs.bounds)
        memory = policy.recall(seen, commanded, earlier.valid) * exogenous.handed_over
        carry = torch.cat([self.model.dynamics.start(past), commanded[-1], commanded[-1]], -1)
        observation = torch.cat([past.states[-1], past.disturbances[-1], exogenous.set_points], -1)
        return carry, observation, memory

    def step(self, carry: Carry, action: Action, inputs: Inputs) -> tuple[Carry, Observation]:
        dynamics, exogenous = self.model.dynamics, self.sampler.unpack(inputs)
        if action.requires_grad:
            # A rollout that oscillates has a gradient without bound, which would drown the others.
            steepest = STEEPEST / len(action) / self.costs.ranges
            action.register_hook(lambda slope: slope.minimum(steepest).maximum(-steepest))
        inner, last, arrived = carry.split(self.parts, -1)
        arrived = torch.lerp(arrived, torch.lerp(action, last, exogenous.late), exogenous.speed)
        felt = torch.addcmul(exogenous.load, arrived, exogenous.gain)
        inner, state = dynamics.step(inner, felt, exogenous.disturbances)
        state = torch.lerp(state, dynamics.step(inner, felt, exogenous.coming)[1], exogenous.early)
        observation = torch.cat(
            [state + exogenous.noise, exogenous.coming, exogenous.set_points], -1
        )
        return torch.cat([inner.clamp(-FAR, FAR), action, arrived], -1), observation

    def score(self, rollout: Rollout, scenario: Scenario) -> tuple[Column, Column]:
        """No rollout ends early. Where the model knows of an end, the chance of it is a cost."""
        exogenous = self.sampler.unpack(scenario.exogenous)
        seen = rollout.observations[..., : len(self.picker)]
        states = seen[1:] - exogenous.noise
        cost = self.costs.of_actions(rollout) + self.costs.of_states(states)
        if self.task.tracked:
            cost = cost + self.costs.of_errors(states @ self.picker, exogenous.targets)
        if self.model.terminates:
            cost = cost + self.model.outcomes.end_chance(states)
        if self.seeks_reward:
            # Nothing is earned by going further than the data does.
            states = torch.cat([seen[:1], states]).clamp(*self.costs.covered)
            cost = cost - self.reward_weight * self._reward(states, rollout.actions, exogenous)
        return -cost, torch.ones_like(cost)

    def _reward(self, states: States, actions: Tensor, exogenous: Exogenous) -> Column:
        """The reward, less the members' disagreement about the states that earn it."""
        # The last actions would pay their full price for effects that the rollout cuts off, and
        # the policy would learn to spend too little. Their price counts as far as they are seen.
        left = torch.arange(len(actions) - 1.0, -1, -1, device=actions.device)[:, None, None]
        actions = torch.lerp(actions.detach(), actions, 1 - (-left / self.plant.pace).exp())
        if self.task.reward:
            reward = self.task.reward(states[:-1], actions, exogenous.disturbances)
        else:
            learned = self.model.rewards(states, actions, exogenous.disturbances)
            reward = self.model.outcomes.bounded(learned)
        by_member = states[1:].unflatten(1, (self.model.architecture.members, -1))
        apart = (by_member - by_member.mean(1, keepdim=True)).flatten(1, 2)
        return reward - DISAGREEMENT * apart.square().mean(-1, keepdim=True)
