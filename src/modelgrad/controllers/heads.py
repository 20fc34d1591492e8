"""One action head for each kind of space: from a network's outputs to actions in standard units.

Standard normal `noise` makes a differentiable draw. Without it, a head gives its likeliest action.
"""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn

from modelgrad.compute.choices import Choices
from modelgrad.data.signals import Signals
from modelgrad.recipe import RECIPE

Outputs = Float[Tensor, "*batch output"]
Action = Float[Tensor, "*batch action"]
Scalar = Float[Tensor, "*batch 1"]


class BoxHead(nn.Module):
    """A Gaussian squashed by tanh. The outputs are its mean and, through a sigmoid, its spread."""

    discrete = False

    def __init__(self, size: int, spread: Sequence[float] = RECIPE.policy.spread) -> None:
        super().__init__()
        self._least, first, most = map(math.log, spread)
        self._range, self._shift = (
            most - self._least,
            math.log((first - self._least) / (most - first)),
        )
        self.size, self.outputs = size, 2 * size

    def forward(self, outputs: Outputs, noise: Action | None = None) -> Action:
        if noise is None:
            return outputs[..., : self.size].tanh()
        mean, log_spread = self._gaussian(outputs)
        return torch.addcmul(mean, log_spread.exp(), noise).tanh()

    def log_probability(self, outputs: Outputs, noise: Action) -> Scalar:
        """Of the draw that this noise made, up to a term that no weight affects."""
        mean, log_spread = self._gaussian(outputs)
        drawn = torch.addcmul(mean, log_spread.exp(), noise).detach()
        return -(((drawn - mean) * (-log_spread).exp()).square() / 2 + log_spread).sum(-1, True)

    def entropy(self, outputs: Outputs) -> Scalar:
        """The Gaussian's, less a price for a mean that tanh flattens.

        The price turns steep where tanh saturates, since from there no other gradient leads back.
        """
        mean, log_spread = self._gaussian(outputs)
        flattened = (
            0.05 * mean.square() + 5 * (mean.abs() - RECIPE.policy.saturation).relu().square()
        )
        return (log_spread - flattened).sum(-1, True)

    def spread(self, outputs: Outputs) -> float:
        """The typical deviation of a draw."""
        return self._gaussian(outputs)[1].mean().exp().item()

    def _gaussian(self, outputs: Outputs) -> tuple[Action, Action]:
        mean, spread = outputs.split(self.size, -1)
        return mean, self._least + self._range * (spread + self._shift).sigmoid()


class ChoiceHead(nn.Module):
    """A softmax for each choice. The chosen option is 1 and the others are -1.

    A draw's gradient is that of its probabilities: the straight-through estimator.
    """

    discrete = True

    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self.choices, self.count = Choices(sizes), len(sizes)
        self.size = self.outputs = sum(sizes)

    def forward(self, outputs: Outputs, noise: Action | None = None) -> Action:
        if noise is None:
            return 2 * self.choices.best(outputs) - 1
        chances = self._chances(outputs)
        return 2 * (self.choices.sample(chances.detach(), noise) + (chances - chances.detach())) - 1

    def log_probability(self, outputs: Outputs, noise: Action) -> Scalar:
        chances = self._chances(outputs)
        return (self.choices.sample(chances.detach(), noise) * chances.log()).sum(-1, True)

    def entropy(self, outputs: Outputs) -> Scalar:
        """The mean log-probability of the options: unlike the entropy, it revives a dead one.

        It weighs more than a Gaussian's, since a sure choice passes on no gradient at all.
        """
        return 4 * self._chances(outputs).log().mean(-1, True)

    def spread(self, outputs: Outputs) -> float:
        """The typical deviation of a one-hot draw."""
        chances = self._chances(outputs)
        return ((chances * (1 - chances)).sum(-1).mean() / self.count).sqrt().item()

    def _chances(self, outputs: Outputs) -> Action:
        return self.choices.normalize(outputs.clamp(-30, 30).exp())


Head = BoxHead | ChoiceHead


def head_for(signals: Signals, spread: Sequence[float]) -> Head:
    sizes = [len(group) for group in signals.one_hot("actions")]
    return ChoiceHead(sizes) if sizes else BoxHead(len(signals.actions), spread)
