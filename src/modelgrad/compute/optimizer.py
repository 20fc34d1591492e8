"""Adam on one flat vector, in plain tensor operations so that an update can be captured."""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters


class Adam:
    """AdamW (Loshchilov and Hutter, 2019) with a clipped gradient norm.

    The parameters become views of `weights`. An update whose gradient is not finite moves nothing.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        betas: tuple[float, float] = (0.9, 0.99),
        decay: float = 0.0,
        clip: float = 1.0,
    ) -> None:
        self.parameters, self.betas, self.decay, self.clip = list(parameters), betas, decay, clip
        self.weights = parameters_to_vector(self.parameters).detach()
        vector_to_parameters(self.weights, self.parameters)
        self.mean, self.square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        # The share of each moving average that is made of gradients, not of its start at zero.
        self.mean_share, self.square_share = self.weights.new_zeros(()), self.weights.new_zeros(())

    def restore(self, weights: Float[Tensor, " weight"]) -> None:
        """Go back to earlier weights, and forget the gradients since."""
        self.weights.copy_(weights)
        for average in (self.mean, self.square, self.mean_share, self.square_share):
            average.zero_()

    def descend(self, loss: Float[Tensor, ""], rate: Float[Tensor, ""] | float) -> None:
        parts = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        with torch.no_grad():
            gradient = torch.cat([part.reshape(-1) for part in parts])
            norm = (gradient * gradient).sum().sqrt()
            sound = norm < torch.inf
            first, second = self.betas
            self.mean_share.mul_(first).add_(1 - first)
            self.square_share.mul_(second).add_(1 - second)
            rate = sound * rate
            size = rate * self.square_share.sqrt() / self.mean_share
            gradient = torch.where(sound, gradient * (self.clip / norm.clamp(min=self.clip)), 0.0)
            self.mean.lerp_(gradient, 1 - first)
            self.square.lerp_(gradient * gradient, 1 - second)
            kept = self.weights * (1 - rate * self.decay) if self.decay else self.weights
            self.weights.copy_(torch.addcmul(kept, self.mean / (self.square.sqrt() + 1e-10), -size))


def schedule(rate: float, updates: int, device: torch.device) -> Float[Tensor, " update"]:
    """Rates that rise over the first few updates, and then fall in a line to almost nothing."""
    done = torch.arange(1, updates + 1, device=device) / updates
    return rate * torch.minimum(20 * done, 1.02 - done)
