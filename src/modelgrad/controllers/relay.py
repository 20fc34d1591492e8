"""Rollouts that go on from one update to the next."""

import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.controllers.policy import Memory, Observation, Policy
from modelgrad.controllers.world import Rollout, World
from modelgrad.models.dynamics import Carry

Start = tuple[Carry, Observation, Memory]


class Relay:
    """Short rollouts from real states never show the critic where a new policy leads in the end.
    So a `share` of them take over where the last update's stopped."""

    def __init__(self, world: World, policy: Policy, rows: int) -> None:
        zeros = world.model.dynamics.change.new_zeros
        sizes = world.carry_size, world.model.dynamics.state_size, policy.memory_size
        self.share, self._chances = zeros(()), zeros(rows, 1)
        self._ends = [zeros(rows, size) for size in sizes]

    def start(self, fresh: Start, noise: Float[Tensor, "row 1"]) -> Start:
        goes_on = torch.special.ndtr(noise) < self._chances
        carry, observation, memory = (
            torch.where(goes_on, *pair) for pair in zip(self._ends, fresh, strict=True)
        )
        return carry, observation, memory

    @torch.no_grad()
    def keep(self, rollout: Rollout, survival: Float[Tensor, "row 1"]) -> None:
        ends = rollout.carries[-1], rollout.observations[-1], rollout.memory
        for kept, end in zip(self._ends, ends, strict=True):
            kept.copy_(end)
        self._chances.copy_(self.share * survival)

    def drop(self) -> None:
        self._chances.zero_()
