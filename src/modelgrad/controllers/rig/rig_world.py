"""A rig's model as a place for a regulator to act in."""

from collections.abc import Iterator

import torch
from torch import Tensor

from modelgrad.compute.runtime import Random
from modelgrad.controllers.policy import Action, Memory, Observation, Policy
from modelgrad.controllers.rig.costs import Costs, States
from modelgrad.controllers.rig.limits import Limits
from modelgrad.controllers.rig.scripts import Author, Script
from modelgrad.controllers.rig.survey import FAR, Survey
from modelgrad.controllers.rig.task import Task
from modelgrad.controllers.world import Column, Cue, Rollout, Scene, World
from modelgrad.data.replay import Replay
from modelgrad.models.dynamics import Carry
from modelgrad.models.model import Model

# The cost of the members' variance about the states that a reward-seeking policy leads to.
DISAGREEMENT = 1.0
# The steepest slope of one rollout's cost that counts, for a move across an action's range.
STEEPEST = 20.0


class RigWorld(World):
    """The carry is the model's, then the last action, and the action as far as the rig has it."""

    def __init__(self, model: Model, replay: Replay, task: Task, survey: Survey) -> None:
        super().__init__(model, replay)
        self.task, self.survey, device = task, survey, self.forfeit.device
        self.limits = Limits(task, survey, model.scaling.states)
        self.author = Author(replay, task, survey, self.limits.allowed)
        self.costs = Costs(task, survey, self.limits, device)
        self.parts = [self.carry_size, *[len(model.signals.actions)] * 2]
        self.carry_size = sum(self.parts)
        self.picker = torch.eye(len(model.signals.states), device=device)[:, task.tracked]
        self.forfeit.zero_()
        self.seeks_reward, self.reward_weight = bool(task.reward) or not task.tracked, 1.0
        if task.reward and task.tracked:
            # A unit of reward is then worth a unit of error, both in the user's own units.
            spans = (survey.spans * model.scaling.states.unit)[task.tracked]
            self.reward_weight = task.reward.unit / float(spans.sum())

    def scenes(
        self, count: int, rows: int, horizon: int, history: int, random: Random
    ) -> Iterator[Scene]:
        """In search of a reward all members play the same scenes, which shows where they differ."""
        copies = self.model.architecture.members if self.seeks_reward else 1
        before = max(history, self.model.architecture.history)
        for _ in range(count):
            scene = self.author.draw(rows // copies, horizon, before, random.numpy)
            yield Scene(*(part.repeat(1, copies, 1) for part in scene))

    def start(self, policy: Policy, scene: Scene) -> tuple[Carry, Observation, Memory]:
        past, script = self.replay.unpack(scene.past), self.author.unpack(scene.script[0])
        earlier = past.between(-1 - policy.history, -1)
        seen = torch.cat([earlier.states, earlier.disturbances, earlier.states @ self.picker], -1)
        commanded = ((earlier.actions - script.load) / script.gain).clamp(*self.costs.bounds)
        memory = policy.recall(seen, commanded, earlier.valid) * script.handed_over
        carry = torch.cat([self.model.dynamics.start(past), commanded[-1], commanded[-1]], -1)
        observation = torch.cat([past.states[-1], past.disturbances[-1], script.set_points], -1)
        return carry, observation, memory

    def step(self, carry: Carry, action: Action, cue: Cue) -> tuple[Carry, Observation]:
        dynamics, script = self.model.dynamics, self.author.unpack(cue)
        if action.requires_grad:
            # A rollout that oscillates has a gradient without bound, which would drown the others.
            steepest = STEEPEST / len(action) / self.costs.ranges
            action.register_hook(lambda slope: slope.minimum(steepest).maximum(-steepest))
        inner, last, arrived = carry.split(self.parts, -1)
        arrived = torch.lerp(arrived, torch.lerp(action, last, script.late), script.speed)
        felt = torch.addcmul(script.load, arrived, script.gain)
        inner, state = dynamics.step(inner, felt, script.disturbances)
        state = torch.lerp(state, dynamics.step(inner, felt, script.coming)[1], script.early)
        observation = torch.cat([state + script.noise, script.coming, script.set_points], -1)
        return torch.cat([inner.clamp(-FAR, FAR), action, arrived], -1), observation

    def score(self, rollout: Rollout, scene: Scene) -> tuple[Column, Column]:
        """No rollout ends early. Where the model knows of an end, the chance of it is a cost."""
        script = self.author.unpack(scene.script)
        seen = rollout.observations[..., : len(self.picker)]
        states = seen[1:] - script.noise
        cost = self.costs.of_actions(rollout) + self.costs.of_states(states)
        if self.task.tracked:
            cost = cost + self.costs.of_errors(states @ self.picker, script.targets)
        if self.model.terminates:
            cost = cost + self.model.outcomes.end_chance(states)
        if self.seeks_reward:
            # Nothing is earned by going further than the data does.
            states = torch.cat([seen[:1], states]).clamp(*self.costs.covered)
            cost = cost - self.reward_weight * self._reward(states, rollout.actions, script)
        return -cost, torch.ones_like(cost)

    def _reward(self, states: States, actions: Tensor, script: Script) -> Column:
        """The reward, less the members' disagreement about the states that earn it."""
        # The last actions would pay their full price for effects that the rollout cuts off, and
        # the policy would learn to spend too little. Their price counts as far as they are seen.
        left = torch.arange(len(actions) - 1.0, -1, -1, device=actions.device)[:, None, None]
        actions = torch.lerp(actions.detach(), actions, 1 - (-left / self.survey.pace).exp())
        if self.task.reward:
            reward = self.task.reward(states[:-1], actions, script.disturbances)
        else:
            learned = self.model.rewards(states, actions, script.disturbances)
            reward = self.model.outcomes.bounded(learned)
        by_member = states[1:].unflatten(1, (self.model.architecture.members, -1))
        apart = (by_member - by_member.mean(1, keepdim=True)).flatten(1, 2)
        return reward - DISAGREEMENT * apart.square().mean(-1, keepdim=True)
