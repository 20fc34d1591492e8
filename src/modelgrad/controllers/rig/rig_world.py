"""A rig's model as a place for a regulator to act in, and what each step there costs."""

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.compute.runtime import Random
from modelgrad.controllers.policy import Action, Memory, Observation, Policy
from modelgrad.controllers.rig.scripts import Author, Script
from modelgrad.controllers.rig.survey import FAR, Survey
from modelgrad.controllers.rig.task import Task
from modelgrad.controllers.world import Column, Cue, Rollout, Scene, World
from modelgrad.data.replay import Replay
from modelgrad.models.dynamics import Carry
from modelgrad.models.model import Model

# Costs are counted against an error as large as a tracked state's span, or a reward's spread.
# These are for passing a limit, and for leaving the data, by a state's whole range.
TRESPASS, STRAY = 25.0, 2.0
# For moving an action across its range, and for doing so once things should have calmed down.
MOVE, CHATTER = 0.03, 0.3
# The share of its range that an action may move in a calm step for nothing.
CALM_MOVE = 0.015
# Errors under this share of a span count the most, so that small steps and offsets are not ignored.
NEAR, COARSE = 0.03, 0.6
# For the members' variance about what a reward-seeking policy leads to.
DISAGREEMENT = 1.0
STEEPEST = 5.0
OFFSET = 1.0
EXCESS = 0.02
# Below these shares of a span and a range, an error and a move cost their square.
FINE_ERROR, FINE_MOVE = 0.0005, 0.005
# The share of a state's range, and the deviations of its noise, that are kept clear of a limit.
MARGIN, MARGIN_NOISE = 0.02, 3.0


def margins(survey: Survey, limits: Float[np.ndarray, "2 state"]) -> Float[np.ndarray, " state"]:
    return np.minimum(
        MARGIN * survey.widths + MARGIN_NOISE * survey.noise, np.diff(limits, axis=0)[0] / 4
    )


class RigWorld(World):
    """The carry is the model's, then the last action, and the action as far as the rig has it."""

    def __init__(self, model: Model, replay: Replay, task: Task, survey: Survey) -> None:
        super().__init__(model, replay)
        self.task, self.survey = task, survey
        self.parts = [self.carry_size, *[len(model.signals.actions)] * 2]
        self.carry_size = sum(self.parts)
        self.seeks_reward = bool(task.reward) or not task.tracked
        self.forfeit.zero_()

        moved = model.scaling.states.unit > 0
        limits = np.where(
            moved, task.limits - model.scaling.states.centre, [[-1], [1]] * np.array(np.inf)
        )
        limits = limits / np.where(moved, model.scaling.states.unit, 1)
        inward = np.array([[1], [-1]]) * margins(survey, limits)
        # The regulator aims a whole margin inside each limit, and pays from half a margin on.
        self.aims = limits + inward
        self.allowed_points = (
            (self.aims[0] <= survey.states) & (survey.states <= self.aims[1])
        ).all(1)
        self.author = Author(replay, task, survey, self.allowed_points)
        self.limited = bool(np.isfinite(limits).any())

        tensor = self.forfeit.new_tensor
        self._allowed = tensor((limits + inward / 2).clip(-FAR, FAR))
        self._targets = tensor(self.aims.clip(-FAR, FAR)[:, task.tracked])
        self._covered = tensor(survey.covered + [[-0.15], [0.15]] * survey.widths)
        self._widths, self._bounds = tensor(survey.widths), tensor(survey.bounds)
        self._ranges = tensor(np.ptp(survey.bounds, axis=0).clip(1e-6))
        self._picker = tensor(np.eye(len(moved))[:, task.tracked])
        self._spans = tensor(survey.spans[task.tracked])
        self._error_weights = tensor(task.error_weights / max(1, len(task.tracked)))
        self._move_weights = tensor(task.move_weights)
        self._reward_weight = 1.0
        if task.reward and task.tracked:
            spans = (survey.spans * model.scaling.states.unit)[task.tracked]
            self._reward_weight = task.reward.unit / float(spans.sum())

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
        seen = torch.cat([earlier.states, earlier.disturbances, earlier.states @ self._picker], -1)
        # At a hand-over the integrator cancels whatever the weights ask for. A gradient that did
        # not know this would push them on for ever.
        with torch.enable_grad():
            memory = policy.recall(seen, earlier.actions, earlier.valid) * script.handed_over
        carry = torch.cat([self.model.dynamics.start(past), *[earlier.actions[-1]] * 2], -1)
        observation = torch.cat([past.states[-1], past.disturbances[-1], script.set_points], -1)
        return carry, observation, memory

    def step(self, carry: Carry, action: Action, cue: Cue) -> tuple[Carry, Observation]:
        script = self.author.unpack(cue)
        if action.requires_grad:
            # A rollout that oscillates has a gradient without bound, which would drown the others.
            steepest = STEEPEST / len(action) / self._ranges
            action.register_hook(lambda slope: torch.minimum(slope, steepest).maximum(-steepest))
        inner, last, arrived = carry.split(self.parts, -1)
        arrived = torch.lerp(arrived, torch.lerp(action, last, script.late), script.speed)
        felt = torch.addcmul(script.load, arrived, script.gain)
        inner, state = self.model.dynamics.step(inner, felt, script.disturbances)
        if not self.survey.settles:
            inner = inner.clamp(-FAR, FAR)
        observation = torch.cat([state + script.noise, script.coming, script.set_points], -1)
        return torch.cat([inner, action, arrived], -1), observation

    def score(self, rollout: Rollout, scene: Scene) -> tuple[Column, Column]:
        script, actions = self.author.unpack(scene.script), rollout.actions
        seen = rollout.observations[..., : len(self._widths)]
        states = seen[1:] - script.noise
        cost = self._restlessness(rollout) + STRAY * _total(
            _tamed(_beyond(states, self._covered) / self._widths)
        )
        if self.limited:
            # By the root mean square, since a brief trespass is nearly as bad as a long one.
            over = _tamed(_beyond(states, self._allowed) / self._widths)
            cost = cost + TRESPASS * _total((over.square().mean(0, keepdim=True) + 1e-8).sqrt())
        if self.task.tracked:
            errors = (states @ self._picker - script.targets.clamp(*self._targets)) / self._spans
            sizes = _size(errors, FINE_ERROR)
            felt = NEAR * _tamed(sizes / NEAR) + COARSE * _tamed(sizes)
            offsets = _size(errors[-max(1, len(errors) // 6) :].mean(0), FINE_ERROR)
            felt = felt + OFFSET * NEAR / 3 * _tamed(3 * offsets / NEAR)
            cost = cost + _total(felt * self._error_weights)
        # Beyond a bound no gradient reaches the action, so something must call it back.
        cost = cost + EXCESS * _total(_tamed(_beyond(rollout.outputs, self._bounds) / self._ranges))
        if self.model.terminates:
            cost = cost + self.model.outcomes.end_chance(states)
        if self.seeks_reward:
            states = torch.cat([seen[:1], states]).clamp(*self._covered)
            cost = cost - self._reward_weight * self._reward(states, actions, script)
        return -cost, torch.ones_like(cost)

    def _restlessness(self, rollout: Rollout) -> Column:
        """A small price for every move, and a steep one for chatter at the end of a rollout."""
        # A little of what the bounds cut off counts too, or flapping between them has no gradient.
        actions = torch.lerp(rollout.actions, rollout.outputs, 0.1)
        moves = (actions - torch.cat([actions[:1], actions[:-1]])) / self._ranges
        sizes = _tamed(_size(moves, FINE_MOVE)) * self._move_weights
        chatter = (sizes[-max(1, len(sizes) // 6) :].mean(0) - CALM_MOVE).relu()
        return (MOVE * sizes + CHATTER * chatter).mean(-1, keepdim=True)

    def _reward(
        self, states: Float[Tensor, "time+1 row state"], actions: Tensor, script: Script
    ) -> Column:
        """The reward, less the members' disagreement about the states that earn it."""
        if self.task.reward:
            reward = self.task.reward(states[:-1], actions, script.disturbances)
        else:
            learned = self.model.rewards(states, actions, script.disturbances)
            reward = self.model.outcomes.bounded(learned)
        by_member = states[1:].unflatten(1, (self.model.architecture.members, -1))
        apart = (by_member - by_member.mean(1, keepdim=True)).flatten(1, 2)
        return reward - DISAGREEMENT * apart.square().mean(-1, keepdim=True)


def _total(costs: Float[Tensor, "time row _"]) -> Column:
    return costs.sum(-1, keepdim=True)


def _size(values: Tensor, fine: float) -> Tensor:
    """The absolute value, rounded off near 0."""
    return (values.square() + fine**2).sqrt() - fine


def _tamed(sizes: Tensor) -> Tensor:
    """Small sizes as they are, and large ones shrunk, so that one runaway cannot rule a batch."""
    return (1 + sizes).log()


def _beyond(values: Tensor, ends: Float[Tensor, "2 column"]) -> Tensor:
    return (ends[0] - values).relu() + (values - ends[1]).relu()
