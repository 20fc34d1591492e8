"""Equations that every real state obeys, such as sin^2 + cos^2 = 1, found from the data.

No data lies off them, so a network's behaviour there is arbitrary and often unstable. Left alone, a
rollout drifts off within some ten steps, and the policy learns to feed on the drift.
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from modelgrad.recipe import RECIPE

MOST_EQUATIONS, MOST_STATES, MOST_ROWS = 8, 32, 2000


class Invariants(nn.Module):
    """Quadratic equations z' Q z = 0 in z = (state, 1), by Taubin's (1991) eigenvalue fit."""

    forms: Float[Tensor, "state+1 equation state+1"]

    def __init__(self, states: int) -> None:
        super().__init__()
        slots = min(states // 2, MOST_EQUATIONS) if states <= MOST_STATES else 0
        self.register_buffer("forms", torch.zeros(states + 1, slots, states + 1))
        # Known on the host, so that a model without equations spends nothing on them.
        self.count = 0
        self.register_load_state_dict_post_hook(Invariants._recount)

    def find(self, states: Float[Tensor, "row state"], change: Float[Tensor, " state"]) -> None:
        size, slots, _ = self.forms.shape
        first, second = torch.triu_indices(size, size)[:, :-1]
        if not slots or len(states) < 3 * len(first):
            return
        z = _extended(states[:: 1 + len(states) // MOST_ROWS]).double().cpu()
        terms = z[:, first] * z[:, second]
        basis = torch.zeros(len(first), size, size, dtype=z.dtype)
        basis[range(len(first)), first, second] = 0.5
        basis = basis + basis.mT
        # The mean products of the terms' values, and of their slopes in units of a typical change.
        slopes = (2 * basis[:, :-1] * change.cpu()[:, None]).flatten(1)
        moments = (slopes.view(len(first), -1, size) @ (z.T @ z / len(z))).flatten(1)
        steepness, values = moments @ slopes.T, terms.T.cov()
        ridge = 1e-10 * torch.eye(len(first), dtype=z.dtype)
        whiten = torch.linalg.inv(
            torch.linalg.cholesky(values + ridge * values.trace() / len(first) + ridge)
        )
        ratios, vectors = torch.linalg.eigh(whiten @ steepness @ whiten.T)
        kept = ratios.argsort(descending=True)[
            : min(slots, int((ratios > RECIPE.model.invariant_miss**-2).sum()))
        ]
        weights = (whiten.T @ vectors[:, kept] / ratios[kept].sqrt()).T
        forms = torch.einsum("et,tij->iej", weights, basis)
        forms[-1, :, -1] = -weights @ terms.mean(0)
        self.forms.zero_()[:, : len(kept)] = forms
        self._recount()

    def forward(
        self, state: Float[Tensor, "row state"], change: Float[Tensor, " state"]
    ) -> Float[Tensor, "row state"]:
        """One step of Polyak's rule toward the nearest state that obeys the equations."""
        if not self.count:
            return state
        z = _extended(state)
        halves = (z @ self.forms[:, : self.count].flatten(1)).view(len(z), self.count, -1)
        misses = (halves * z[:, None]).sum(-1, keepdim=True)
        slopes = halves.detach()[..., :-1] * (2 * change)
        direction = (misses * slopes).sum(1)
        with torch.no_grad():
            missed = misses.square().sum(1)
            length = missed / (direction.square().sum(-1, keepdim=True) + 0.05 * missed + 1e-20)
        return state - direction * (length * change)

    def _recount(self, *_: object) -> None:
        self.count = int(self.forms.abs().sum((0, 2)).count_nonzero())


def _extended(state: Float[Tensor, "row state"]) -> Float[Tensor, "row state+1"]:
    return torch.cat([state, torch.ones_like(state[:, :1])], -1)
