"""A rig's model as a place for a regulator to act in."""

from collections.abc import Iterator

import torch

from modelgrad.compute.runtime import Random
from modelgrad.controllers.policy import Action, Memory, Observation, Policy
from modelgrad.controllers.world import Inputs, Scenario, World
from modelgrad.data.observation import Seen
from modelgrad.data.replay import Replay, Window
from modelgrad.models.dynamics import Carry
from modelgrad.models.ensemble import Ensemble
from modelgrad.recipe import RECIPE
from modelgrad.regulation.costs import Costs
from modelgrad.regulation.limits import Limits
from modelgrad.regulation.plant import Plant
from modelgrad.regulation.regulator import Regulator
from modelgrad.regulation.scenarios import ScenarioSampler
from modelgrad.regulation.task import Task

# Scenarios are drawn for this many updates at a time, or as many as make this many numbers.
AT_ONCE, NUMBERS_AT_ONCE = 25, 2**22


class RigWorld(World):
    """The carry is the model's, then the last action, and the action as far as the rig has it."""

    def __init__(self, model: Ensemble, replay: Replay, task: Task, plant: Plant) -> None:
        self.task, self.plant, self.limits = task, plant, Limits(task, plant, model)
        self.sampler = ScenarioSampler(model, replay, task, self.limits)
        self.costs = Costs(model, task, plant, self.limits, self.sampler)
        super().__init__(model, replay, self.costs)
        self.parts = [self.carry_size, *[len(model.signals.actions)] * 2]
        self.carry_size = sum(self.parts)
        self._middle = self.costs.covered.mean(0)
        self._reach = self.costs.covered[1] - self._middle
        self._logged = replay.window(replay.step_rows, 0, 0).actions[0].aminmax(dim=0)
        # The rows before a rollout that the model and the regulator read.
        self.history = max(Regulator.history, model.architecture.history)

    def scenarios(
        self, count: int, rows: int, horizon: int, history: int, random: Random
    ) -> Iterator[Scenario]:
        """In search of a reward all members play the same ones, which shows where they differ."""
        copies = self.model.architecture.members if self.costs.doubts_reward else 1
        before = max(history, self.model.architecture.history)
        each = rows // copies
        at_once = min(AT_ONCE, 1 + NUMBERS_AT_ONCE // (each * horizon * sum(self.sampler.sizes)))
        references = self.sampler.references
        for done in range(0, count, at_once):
            drawn = self.sampler.draw(
                each * min(at_once, count - done), horizon, before, random.numpy
            )
            references.stride = min(references.stride + 1.5 * at_once / count * (count > 1), 1)
            for parts in zip(*(part.split(each, 1) for part in drawn), strict=True):
                yield Scenario(*(part.repeat(1, copies, 1) for part in parts))

    def start(self, policy: Policy, scenario: Scenario) -> tuple[Carry, Observation, Memory]:
        past, outside = (
            self.replay.unpack(scenario.past),
            self.sampler.unpack(scenario.exogenous[0]),
        )
        earlier, known = (
            past.between(-1 - policy.history, -1),
            outside.known.expand(policy.history, -1, -1),
        )
        seen = self.task.layout.steady(earlier.states, known, earlier.states @ self.costs.picker)
        commanded = ((earlier.actions - outside.load) / outside.gain).clamp(*self.costs.bounds)
        memory = policy.recall(seen, commanded, earlier.valid) * outside.handed_over
        # As if it had been in charge itself, with no hold on the action.
        memory = torch.cat([memory[:, :1].clamp(max=1), memory[:, 1:]], -1)
        carry = torch.cat([self._observed(past), commanded[-1], commanded[-1]], -1)
        observation = Seen(
            past.states[-1], outside.known, outside.set_points, outside.preview
        ).joined()
        return carry, observation, memory

    def _observed(self, past: Window) -> Carry:
        """An observer can lose track of an unstable rig. Then it starts from the last row."""
        dynamics = self.model.dynamics
        carry = dynamics.start(past)
        if self.plant.settles:
            return carry
        missed = (carry[:, : dynamics.state_size] - past.states[-1]).abs() / self.costs.widths
        lost = (missed - RECIPE.regulator.fences[0]).relu().sum(-1, True) > 0
        return torch.where(lost, dynamics.start(past._replace(valid=0 * past.valid)), carry)

    def step(self, carry: Carry, action: Action, inputs: Inputs) -> tuple[Carry, Observation]:
        dynamics, outside = self.model.dynamics, self.sampler.unpack(inputs)
        if action.requires_grad:
            # A rollout that oscillates has a gradient without bound, which would drown the others.
            steepest = RECIPE.regulator.steepest / len(action) / self.costs.ranges
            action.register_hook(lambda slope: slope.minimum(steepest).maximum(-steepest))
        inner, last, arrived = carry.split(self.parts, -1)
        arrived = torch.lerp(arrived, torch.lerp(action, last, outside.late), outside.speed)
        unlogged = (arrived - self._logged[1]).relu() - (self._logged[0] - arrived).relu()
        felt = torch.addcmul(outside.load, arrived, outside.gain).addcmul(unlogged, outside.beyond)
        if outside.drift.shape[-1]:
            inner = inner + outside.drift
        before = inner[:, : dynamics.state_size]
        # Far outside the data the model knows nothing, so no gradient comes back from there.
        # Further out still, a runaway stops.
        astray = ((before - self._middle).abs() - self._reach).detach() / self.costs.widths
        astray, stopped = (
            astray.sub(each).relu().sum(-1, True) > 0 for each in RECIPE.regulator.fences
        )
        moved = dynamics.step(inner, felt, outside.known[:, : dynamics.input_sizes[1]])[0]
        inner = torch.where(astray, torch.where(stopped, inner, moved).detach(), moved)
        state = inner[:, : before.shape[1]]
        state = torch.addcmul(state, state - before, outside.early)
        observation = Seen(
            state + outside.noise, outside.coming, outside.set_points, outside.preview
        ).joined()
        return torch.cat([inner, action, arrived], -1), observation
