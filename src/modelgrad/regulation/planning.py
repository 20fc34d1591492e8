"""Model-predictive control of a rig: at every step, search for changes to what a regulator asks.

The changes pass through the regulator, so its bounds, rates, levels and dwell hold as ever, and its
integrator still leaves no offset.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.controllers.mpc import Plan, Plans, Scores, search
from modelgrad.controllers.policy import Action, Decision, Memory, Observation, Policy
from modelgrad.controllers.world import Scenario, imagine
from modelgrad.data.observation import ObservationLayout, Seen
from modelgrad.data.replay import Window
from modelgrad.recipe import RECIPE
from modelgrad.regulation.references import paced
from modelgrad.regulation.regulator import PlainHead, Regulator
from modelgrad.regulation.scenarios import Exogenous
from modelgrad.regulation.world import RigWorld

# A change fades over each of these shares of the horizon.
FADES = (0.01, 0.03, 0.08, 0.2, 0.5)


class RigPlanner(Policy):
    """It is shown every coming row. The memory is the regulator's, the plan, and the last rows."""

    draws: Float[Tensor, "iteration candidate time action"]

    def __init__(self, world: RigWorld, guide: Regulator) -> None:
        super().__init__()
        self.world, self.guide, self.head, self.shape = world, guide, guide.head, guide.shape
        model, preview, recipe = world.model, guide.layout.preview, RECIPE.ahead
        self.layout = ObservationLayout(model.signals, guide.shape["track"], preview, pooling=0)
        self.horizon = int(np.clip(max(2 * world.plant.pace, preview), *recipe.plan_horizon))
        self.history, self._members = model.architecture.history, model.architecture.members
        self._row = [model.dynamics.state_size, *model.dynamics.input_sizes, 1]
        self._parts = [
            guide.memory_size,
            self.horizon * self.head.size,
            self.history * sum(self._row),
        ]
        self.memory_size = sum(self._parts)
        times = np.arange(self.horizon)[:, None] / self.horizon
        bumps = (1 - abs(times - np.subtract(FADES, FADES[0]) / 2) / FADES).clip(0)
        shape = recipe.iterations, recipe.plans - 2, len(FADES), self.head.size
        draws = (
            bumps
            @ np.random.default_rng(0).normal(0, recipe.plan_spread, shape)
            * world.plant.ranges
        )
        self.register_buffer("draws", torch.tensor(draws / PlainHead.SPREAD, dtype=torch.float32))

    def safe_action(self) -> Float[Tensor, " action"]:
        return self.guide.safe

    @torch.no_grad()
    def forward(self, observation: Observation, memory: Memory, noise: Action | None) -> Decision:
        plans = torch.stack(
            [self._plan(*row) for row in zip(observation.split(1), memory.split(1), strict=True)]
        )
        own, _, rows = memory.split(self._parts, -1)
        shown = self._shown(observation, self._course(observation, 0))[0]
        action, own, wanted = self.guide(shown, own, plans[:, 0] + (0 if noise is None else noise))
        rest = torch.cat([plans[:, 1:], 0 * plans[:, :1]], 1).flatten(1)
        return Decision(
            action, torch.cat([own, rest, self._noted(observation, action, rows)], -1), wanted
        )

    def follow(self, observation: Observation, applied: Action, memory: Memory) -> Memory:
        own, plan, rows = memory.split(self._parts, -1)
        own = self.guide.follow(
            self.guide.layout.steady(*self.layout.split(observation)[:3]), applied, own
        )
        return torch.cat([own, 0 * plan, self._noted(observation, applied, rows)], -1)

    def _noted(
        self, observation: Observation, action: Action, rows: Tensor
    ) -> Float[Tensor, "row _"]:
        return torch.cat([rows, self._as_row(observation, action)], -1)[:, sum(self._row) :]

    def _as_row(self, observation: Observation, action: Action) -> Float[Tensor, "row column"]:
        states, known, *_ = self.layout.split(self.guide.unwrapped(observation))
        return torch.cat(
            [states, action, known[:, : self._row[2]], torch.ones_like(action[:, :1])], -1
        )

    def _course(self, observation: Observation, steps: int) -> Float[Tensor, "coming row column"]:
        """The known columns and set points, for so many steps and a preview beyond."""
        seen = self.layout.split(self.guide.unwrapped(observation))
        now = torch.cat([seen.known, seen.set_points], -1)
        changes = seen.preview.view(len(now), self.layout.preview, now.shape[1]).transpose(0, 1)
        course = torch.cat([now[None], now + changes])
        return torch.cat([course, course[-1:].expand(steps, -1, -1)])

    def _shown(self, observation: Observation, course: Tensor) -> Float[Tensor, "time row shown"]:
        """What the regulator would see along a course, if the states stayed as they are."""
        previews = self.guide.layout.pool(course)
        states = self.layout.split(self.guide.unwrapped(observation)).states.expand(
            len(previews), -1, -1
        )
        return torch.cat([states, course[: len(previews)], previews], -1)

    def _plan(
        self, observation: Float[Tensor, "1 observation"], memory: Float[Tensor, "1 memory"]
    ) -> Plan:
        world, (own, plan, rows), plans = (
            self.world,
            memory.split(self._parts, -1),
            RECIPE.ahead.plans,
        )
        last, count = own.split(self.guide.parts, -1)[1], self._members * RECIPE.ahead.plans
        rows = torch.cat([rows, self._as_row(observation, last)], -1).view(-1, 1, sum(self._row))
        past = Window.of(*rows.split(self._row, -1)).repeated(self._members)
        carry = torch.cat([world.model.dynamics.start(past), last.repeat(self._members, 2)], -1)
        shown = self._shown(observation, self._course(observation, self.horizon))
        start = (
            carry[:, None].expand(-1, plans, -1).flatten(0, 1),
            shown[0].expand(count, -1),
            own.expand(count, -1),
        )
        scenario = Scenario(
            rows, self._exogenous(self.guide.layout.split(shown)).expand(-1, count, -1)
        )

        def score(candidates: Plans) -> Scores:
            changes = torch.cat([candidates.transpose(0, 1)] * self._members, 1)
            rollout = imagine(world, self.guide, scenario, changes, start=start)
            return world.objective(rollout, scenario)[0].mean(0).view(self._members, -1)

        plan = plan.view(self.horizon, -1)
        # Until the model has seen enough rows to know the rig's state, the regulator acts alone.
        return search(score, 0 * plan, plan, self.draws) * rows[0, 0, -1]

    def _exogenous(self, seen: Seen) -> Float[Tensor, "time 1 exogenous"]:
        """The rig as it is modelled, with no noise."""
        sizes = self.world.sampler.sizes
        quiet = Exogenous(*(seen.known.new_zeros(self.horizon, 1, size) for size in sizes))
        now = seen.states[0] @ self.guide.picker
        outside = quiet._replace(
            known=seen.known[:-1],
            coming=seen.known[1:],
            set_points=seen.set_points[1:],
            preview=seen.preview[1:],
            targets=paced(now, seen.set_points[1:], self.world.task.settle),
            speed=quiet.speed + 1,
            gain=quiet.gain + 1,
        )
        return torch.cat(outside, -1)
