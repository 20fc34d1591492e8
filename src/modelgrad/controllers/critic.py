"""The value of a carry, which stands in for the steps after a short rollout."""

import copy
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from modelgrad.compute.network import Network
from modelgrad.compute.optimizer import Adam
from modelgrad.data.scaling import Conversion
from modelgrad.models.outcomes import PerStep
from modelgrad.recipe import RECIPE


class Critic(nn.Module):
    """Three things keep it from running away on its own targets: they come from a slow copy, it
    does not extrapolate, and no value passes what the best or worst reward would earn for ever."""

    # The lowest and the highest reward that it has learned from.
    extremes: Float[Tensor, "2"]

    def __init__(
        self, generator: torch.Generator, inputs: int, width: int, discount: float
    ) -> None:
        super().__init__()
        self.shape: dict[str, Any] = {
            "inputs": inputs,
            "width": width,
            "discount": discount,
        }
        sizes = [inputs, width, width, 1]
        self.network = Network(
            sizes, generator, linear_path=False, reach=RECIPE.policy.reach, scale=0.6
        )
        self.slow = copy.deepcopy(self.network).requires_grad_(False)
        self.register_buffer("extremes", torch.zeros(2))

    @property
    def discount(self) -> float:
        return self.shape["discount"]

    @property
    def unit(self) -> float:
        return RECIPE.policy.value_unit / (1 - self.discount)

    @torch.no_grad()
    def convert(self, states: Conversion, rewards: Conversion) -> None:
        """Follow a change of units: the states' from new to old, the rewards' from old to new."""
        for network in (self.network, self.slow):
            network.convert_inputs(*states)
            network.convert_outputs(rewards.gain, rewards.shift / RECIPE.policy.value_unit)
        self.extremes.mul_(rewards.gain.item()).add_(rewards.shift.item())

    def widen(self, width: int, generator: torch.Generator) -> None:
        self.network.widen(width, generator)
        self.slow, self.shape["width"] = copy.deepcopy(self.network).requires_grad_(False), width

    def look_further(self, discount: float) -> None:
        """Take a higher discount, if this is one, and keep the values for now."""
        if discount > self.discount:
            for network in (self.network, self.slow):
                network.convert_outputs([(1 - discount) / (1 - self.discount)], [0.0])
            self.shape["discount"] = discount

    def forward(self, carries: Float[Tensor, "time row carry"]) -> PerStep:
        values = self.slow(carries) * self.unit
        lowest, highest = self.extremes / (1 - self.discount)
        return torch.where(values > highest, highest, torch.where(values < lowest, lowest, values))

    @torch.no_grad()
    def allow(self, rewards: Float[Tensor, " reward"]) -> None:
        """Let values reach what these rewards would earn for ever."""
        seen = torch.cat([self.extremes, rewards.nan_to_num(0, 0, 0)])
        self.extremes.copy_(torch.stack(seen.aminmax()))

    def learn(
        self,
        optimizer: Adam,
        carries: Float[Tensor, "time row carry"],
        returns: PerStep,
        weights: PerStep,
        rate: Float[Tensor, ""],
    ) -> Float[Tensor, ""]:
        """One update toward these returns. Gives the share of their variance that it missed."""
        targets = returns / self.unit
        loss = (weights * (self.network(carries) - targets).square()).mean()
        optimizer.descend(loss, rate)
        with torch.no_grad():
            for slow, quick in zip(self.slow.parameters(), self.network.parameters(), strict=True):
                slow.lerp_(quick, RECIPE.policy.polyak)
            return loss / ((weights * (targets - targets.mean()).square()).mean() + 1e-8)
