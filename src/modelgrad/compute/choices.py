"""Several discrete choices side by side, each a group of one-hot columns."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn

Options = Float[Tensor, "*batch option"]


class Choices(nn.Module):
    """Sums and comparisons within each group are products with fixed 0/1 matrices."""

    together: Float[Tensor, "option option"]
    earlier: Float[Tensor, "option option"]
    following: Float[Tensor, "option option"]
    leader: Float[Tensor, "option option"]

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        together = torch.block_diag(*(torch.ones(size, size) for size in sizes))
        earlier = together.triu(1)
        matrices = {
            "together": together,
            "earlier": earlier,
            "following": together.tril(-1).triu(-1),
            "leader": together * (earlier.sum(0) == 0)[:, None],
        }
        for name, matrix in matrices.items():
            self.register_buffer(name, matrix, persistent=False)

    def normalize(self, weights: Options) -> Options:
        return weights / (weights @ self.together)

    def sample(self, probabilities: Options, noise: Options) -> Options:
        """One-hot draws, by the inverse distribution function of standard normal `noise`."""
        uniform = torch.special.ndtr(noise @ self.leader)
        reached = (probabilities @ self.earlier <= uniform).float()
        return reached - reached @ self.following

    def best(self, scores: Options) -> Options:
        """One-hot for the highest score in each group, and for the first among equals."""
        rival, own = scores[..., :, None], scores[..., None, :]
        beaten = (rival > own).float() * self.together + (rival == own).float() * self.earlier
        return (beaten.sum(-2) == 0).float()
