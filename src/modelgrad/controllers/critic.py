"""The value of a carry, which stands in for the steps after a short rollout."""

import copy

import torch
from jaxtyping import Float
from torch import Tensor, nn

from modelgrad.compute.network import Network
from modelgrad.compute.optimizer import Adam

Column = Float[Tensor, "time row 1"]

# How far the slow copy moves toward the learning one in each update.
FOLLOW = 0.05
UNIT = 0.3


class Critic(nn.Module):
    """Values come from a slow copy of the network, so that its targets do not chase it."""

    def __init__(
        self, generator: torch.Generator, inputs: int, width: int, discount: float
    ) -> None:
        super().__init__()
        self.shape = {"inputs": inputs, "width": width, "discount": discount}
        self.discount, self.unit = discount, UNIT / (1 - discount)
        self.network = Network([inputs, width, width, 1], generator, linear_path=False)
        self.slow = copy.deepcopy(self.network).requires_grad_(False)

    def forward(self, carries: Float[Tensor, "time row carry"]) -> Column:
        return self.slow(carries) * self.unit

    def learn(
        self,
        optimizer: Adam,
        carries: Float[Tensor, "time row carry"],
        returns: Column,
        weights: Column,
        rate: Float[Tensor, ""],
    ) -> Float[Tensor, ""]:
        loss = (weights * (self.network(carries) - returns / self.unit).square()).mean()
        optimizer.descend(loss, rate)
        with torch.no_grad():
            for slow, quick in zip(self.slow.parameters(), self.network.parameters(), strict=True):
                slow.lerp_(quick, FOLLOW)
        return loss
