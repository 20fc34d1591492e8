"""Where careful learning may go: inside the limits, and not far from where the system has been."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from modelgrad.controllers.policy import Action, Memory, Observation, Policy
from modelgrad.controllers.world import Inputs, Objective, Scenario, World
from modelgrad.data.replay import Replay
from modelgrad.models.dynamics import BOUND, Carry
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.feedforward import FeedForward
from modelgrad.models.outcomes import PerStep
from modelgrad.recipe import RECIPE

# The visited states are kept as so many, each within this share of the allowed distance of one.
LANDMARKS, COVER = 128, 0.25
# Turns the distance past either end into a positive number.
OUTWARD = np.array([[-1], [1]])

States = Float[Tensor, "time row state"]


def past_limits(
    states: Float[np.ndarray, "*row state"], limits: Float[np.ndarray, "2 state"]
) -> Float[np.ndarray, "*row 2 state"]:
    """How far each state is past each end: negative inside."""
    return (states[..., None, :] - limits) * OUTWARD


class Fences(nn.Module):
    """In standard units. Two safe values can make an unsafe pair, as heat and fuel do, so distance
    from the data is measured over all the states together."""

    ends: Float[Tensor, "2 state"]
    landmarks: Float[Tensor, "state landmark"]
    # Brings the states to units of the distance that is allowed.
    gain: Float[Tensor, " state"]
    usual: Float[Tensor, " action"]

    def __init__(self, states: int, actions: int) -> None:
        super().__init__()
        for name, shape in (
            ("ends", (2, states)),
            ("landmarks", (states, LANDMARKS)),
            ("gain", (states,)),
            ("usual", (actions,)),
        ):
            self.register_buffer(name, torch.zeros(shape))

    def place(
        self,
        model: Ensemble,
        limits: Float[np.ndarray, "2 state"],
        margin: Float[np.ndarray, " state"],
        reach: float,
        approach: float,
        escapes: Int[np.ndarray, " row"],
    ) -> None:
        """From limits and a margin in the user's units. `reach` scales how far beyond the data,
        and toward a limit, `approach` does so again.

        The rows of narrow `escapes` show no safe ground to go on from.
        """
        scale, recipe = model.scaling.states, RECIPE.caution
        states = np.delete(model.data.states, np.setdiff1d(escapes, model.data.first_rows), 0)
        visited = np.stack([states.min(0), states.max(0)])
        # The way from the first state to the nearest limit is the scale of the whole task.
        ways = abs(limits - states[0]).min(0)
        margin = np.maximum(margin, recipe.least_margin * np.where(np.isfinite(ways), ways, 0))
        stride = min(
            recipe.stride, recipe.longest_stride * (ways / np.ptp(visited, axis=0).clip(1e-9)).min()
        )
        room = (limits - visited) * OUTWARD - margin
        ends = visited + OUTWARD * np.minimum(
            room, reach * approach * recipe.approach * room.clip(0)
        )
        seen = scale.standardize(states)
        gain = 1 / (reach * max(stride, recipe.stride / 6) * np.ptp(seen, axis=0)).clip(1e-3)
        points, distances, chosen = seen * gain, np.full(len(seen), np.inf), [0]
        while len(chosen) < LANDMARKS:
            distances = np.minimum(distances, np.linalg.norm(points - points[chosen[-1]], axis=1))
            if distances.max() < COVER:
                break
            chosen.append(int(distances.argmax()))
        # Where there are too few to cover the data, it would itself look new.
        coarser = min(1, COVER / distances.max().clip(1e-9))
        gain, points = coarser * gain, coarser * points
        landmarks = np.full((LANDMARKS, len(gain)), 1e3)
        landmarks[: len(chosen)] = points[chosen]
        self.usual.copy_(
            torch.from_numpy(model.scaling.actions.standardize(model.data.actions.mean(0)))
        )
        ends = ((ends - scale.centre) / np.where(scale.unit > 0, scale.unit, 1)).clip(-BOUND, BOUND)
        for buffer, values in ((self.ends, ends), (self.landmarks, landmarks.T), (self.gain, gain)):
            buffer.copy_(torch.from_numpy(values))

    def weakened(self, actions: Action, share: Tensor | float = 1) -> Action:
        """What is left of them if the actuators keep a reserve, for where the model is wrong."""
        return torch.lerp(actions, self.usual, RECIPE.caution.reserve * share)

    def trespass(self, states: States) -> PerStep:
        """How far each state is past a limit, or 0."""
        return ((self.ends[0] - states).relu() + (states - self.ends[1]).relu()).sum(-1, True)

    def novelty(self, states: States) -> PerStep:
        """How many times further from the data than is allowed, less 1; or 0."""
        points = states * self.gain
        with torch.no_grad():
            squares = self.landmarks.square().sum(0) - 2 * points @ self.landmarks
            is_nearest = (squares == squares.amin(-1, True)).float()
            nearest = is_nearest @ self.landmarks.T / is_nearest.sum(-1, True)
        distance = ((points - nearest).square().sum(-1, True) + 1e-6).sqrt()
        return (distance - 1).relu()


class WaryWorld(World):
    """A good start controller leaves few steps in the hard states, so those get more rollouts.

    It never shows some of them at all, so half the rollouts start beside the data.
    """

    seeks = -1

    def start(self, policy: Policy, scenario: Scenario) -> tuple[Carry, Observation, Memory]:
        carry, state, memory = super().start(policy, scenario)
        dynamics, draws, kicks = self.model.dynamics, scenario.exogenous[0], scenario.exogenous[-1]
        kicked = state + RECIPE.caution.kick * kicks * (draws[:, :1] > 0)
        if isinstance(dynamics, FeedForward):
            for _ in range(3):
                kicked = dynamics.invariants(
                    torch.lerp(state, kicked, dynamics.numeric), dynamics.change
                )
        return torch.cat([kicked, carry[:, state.shape[1] :]], -1), kicked, memory


class ReservedWorld(World):
    """In some rollouts the actuators keep their reserve, and in some they are stronger."""

    relayed = RECIPE.caution.relayed, RECIPE.caution.relayed

    def __init__(
        self, model: Ensemble, replay: Replay, objective: Objective, fences: Fences
    ) -> None:
        super().__init__(model, replay, objective)
        self.fences = fences

    def step(self, carry: Carry, action: Action, exogenous: Inputs) -> tuple[Carry, Observation]:
        shares = torch.cat(
            [torch.full_like(action[:, :1], each) for each in RECIPE.caution.reserved], 1
        )
        action = self.fences.weakened(action, shares.view(-1, 1)[: len(action)])
        return super().step(carry, action, exogenous)
