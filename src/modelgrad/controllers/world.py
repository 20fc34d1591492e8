"""A model as a place to act in: where rollouts start, how they go on, and what they earn."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from modelgrad.compute.runtime import Random
from modelgrad.compute.scan import scan
from modelgrad.controllers.policy import Action, Memory, Observation, Policy
from modelgrad.data.replay import Replay
from modelgrad.data.trajectories import Trajectories
from modelgrad.models.dynamics import Carry
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.outcomes import PerStep
from modelgrad.recipe import RECIPE

Inputs = Float[Tensor, "row exogenous"]

# Imagined carries are fenced in, or a runaway's gradient would drown the rest of its batch.
FARTHEST_HIDDEN = 100.0


class Scenario(NamedTuple):
    """All that chance decides about a batch of rollouts, drawn beforehand."""

    # Packed rows of real data, up to the one that each rollout starts from.
    past: Float[Tensor, "history row column"]
    # What reaches the system from outside at each step, such as noise.
    exogenous: Float[Tensor, "time row exogenous"]


class Rollout(NamedTuple):
    carries: Float[Tensor, "time+1 row carry"]
    observations: Float[Tensor, "time+1 row observation"]
    actions: Float[Tensor, "time row action"]
    outputs: Float[Tensor, "time row output"]
    # The policy's, after the last step.
    memory: Memory


class Objective:
    """What a rollout earns, in rewards that are centred and near 1 in size.

    Centring would change a task that can end, so the end itself pays `forfeit` for every step that
    is then not taken, which makes it the same task again.
    """

    forfeit: Float[Tensor, ""]
    # The user's rewards that count as 0, and as 1 more.
    centre, unit = 0.0, 1.0

    @property
    def form(self) -> tuple:
        """What decides its operations. A captured update is stale once this changes."""
        return ()

    def take(self, replay: Replay) -> None:
        """Follow the model after it has learned from new data."""

    def __call__(self, rollout: Rollout, scenario: Scenario) -> tuple[PerStep, PerStep]:
        """The reward of each step, and the chance that the episode goes on after it."""
        raise NotImplementedError

    def discounted(
        self, rewards: PerStep, continues: PerStep, discount: float
    ) -> tuple[PerStep, PerStep]:
        """The rewards with all future forfeits paid at the end, and each step's discount."""
        forfeited = self.forfeit * (discount / (1 - discount))
        return rewards + (1 - continues) * forfeited, discount * continues


class World:
    """A model and an objective. Each row of a batch stays with one member of the ensemble."""

    from_starts, relayed = RECIPE.policy.from_starts[0], RECIPE.policy.relayed
    # 1 if some rollouts start ahead of the best real rewards, and -1 if ahead of the worst.
    seeks = 1

    def __init__(self, model: Ensemble, replay: Replay, objective: Objective) -> None:
        self.model, self.objective, self.carry_size = model, objective, model.dynamics.carry_size
        self._lowest, self._highest = model.dynamics.change.new_zeros(2, self.carry_size)
        self.take(replay)

    def take(self, replay: Replay) -> None:
        """Follow the model after it has learned from new data."""
        self.replay, states = replay, self.model.data.states
        self.objective.take(replay)
        low, high = self.model.scaling.states.standardize(np.stack([states.min(0), states.max(0)]))
        for fence, edge, side in ((self._lowest, low, -1), (self._highest, high, 1)):
            fence.fill_(side * FARTHEST_HIDDEN)
            fence[: len(edge)] = torch.from_numpy(edge + side * RECIPE.policy.leeway * (high - low))

    @property
    def form(self) -> tuple:
        return self.model.dynamics.form, *self.objective.form

    def scenarios(
        self, count: int, rows: int, horizon: int, history: int, random: Random
    ) -> Iterator[Scenario]:
        """Scenarios for `count` updates, for a policy that recalls `history` rows."""
        before = max(history, self.model.architecture.history)
        for past in self.replay.batches(self.start_rows((count, rows), random), before, 0):
            yield Scenario(past, random.normal(horizon, rows, self.model.dynamics.state_size))

    def start_rows(self, shape: tuple[int, int], random: Random) -> Int[np.ndarray, "update row"]:
        rows = random.numpy.choice(self.replay.step_rows, shape)
        if len(promising := promising_rows(self.replay.data, self.seeks)):
            share = np.interp(self.replay.flatness, (0, 1), RECIPE.policy.promising)
            chosen = random.numpy.random(shape) < share
            rows = np.where(chosen, random.numpy.choice(promising, shape), rows)
        starts = random.numpy.choice(self.model.data.first_rows, shape)
        return np.where(random.numpy.random(shape) < self.from_starts, starts, rows)

    def start(self, policy: Policy, scenario: Scenario) -> tuple[Carry, Observation, Memory]:
        past = self.replay.unpack(scenario.past)
        earlier = past.between(None, -1)
        memory = policy.recall(earlier.states, earlier.actions, earlier.valid)
        return self.model.dynamics.start(past), past.states[-1], memory

    def step(self, carry: Carry, action: Action, exogenous: Inputs) -> tuple[Carry, Observation]:
        carry, state = self.model.dynamics.step(carry, action, action[:, :0], exogenous)
        fenced = carry.detach().clamp(self._lowest, self._highest)
        fenced = torch.where(fenced == carry, carry, fenced)
        return fenced, fenced if state is carry else state


def promising_rows(data: Trajectories, sign: int = 1, count: int = 2000) -> Int[np.ndarray, " row"]:
    """Steps in proportion to the square of how much more than usual was earned soon after.

    A rare reward has no slope from afar, so values must spread out from where it was found.
    """
    rows, discount = data.rewarded_rows, RECIPE.policy.foresight
    if data.rewards is None or not len(rows):
        return rows[:0]
    weights = discount ** np.arange(round(3 / (1 - discount)))
    ahead = np.convolve(data.rewards[rows] - data.rewards[rows].mean(), weights[::-1])[-len(rows) :]
    totals = ((sign * ahead).clip(0) ** 2).cumsum()
    return (
        rows[totals.searchsorted(np.linspace(0, totals[-1], count + 1)[1:])]
        if totals[-1]
        else rows[:0]
    )


def imagine(
    world: World,
    policy: Policy,
    scenario: Scenario,
    noise: Float[Tensor, "time row action"] | None,
    through_model: bool = True,
    start: tuple[Carry, Observation, Memory] | None = None,
) -> Rollout:
    """Let the policy act in the model. Gradients pass from step to step if `through_model`."""

    def step(
        carry: Carry, observation: Observation, memory: Memory, exogenous: Inputs, *draw: Action
    ) -> tuple[Tensor, ...]:
        action, memory, outputs = policy(observation, memory, draw[0] if draw else None)
        with torch.set_grad_enabled(through_model and torch.is_grad_enabled()):
            carry, observation = world.step(carry, action, exogenous)
        return carry, observation, memory if through_model else memory.detach(), action, outputs

    inputs = [scenario.exogenous] if noise is None else [scenario.exogenous, noise]
    carries, observations, memories, actions, outputs = scan(
        step, start or world.start(policy, scenario), inputs, policy.parameters()
    )
    return Rollout(carries, observations, actions, outputs, memories[-1])
