"""Taking a network back toward least squares, where held-out steps show that it learned noise.

Careful exploration moves a system little beside its noise, and there a linear model is far better.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.compute.network import Network, ridge
from modelgrad.data.replay import Replay
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.feedforward import FeedForward
from modelgrad.models.gaussian import spread_output
from modelgrad.recipe import RECIPE


@torch.no_grad()
def shrink(model: Ensemble, replay: Replay) -> None:
    dynamics, rows = model.dynamics, replay.spread_rows(0, RECIPE.model.shrinkage_rows)
    window = replay.window(rows, model.architecture.history, 1)
    now, holders = window.between(-2, -1), window.holder[-2, :, 0]
    if isinstance(dynamics, FeedForward) and not dynamics.choices:
        _shrink(dynamics.network, dynamics.inputs(window), dynamics.target(window), holders)
    if model.reward_varies and (known := now.rewarded[0, :, 0] > 0).any():
        change = dynamics.relative(window.states[-1:] - now.states)
        inputs = model.outcomes.reward_inputs(now.states, now.actions, now.disturbances, change)
        _shrink(
            model.outcomes.reward_network, inputs[0, known], now.rewards[0, known], holders[known]
        )


def _shrink(
    network: Network,
    inputs: Float[Tensor, "row input"],
    targets: Float[Tensor, "row target"],
    holders: Float[Tensor, " row"],
) -> None:
    """The network's outputs are the means of the targets, and then their spreads."""
    members, size, held = len(network.weights[0]), targets.shape[1], holders >= 0
    if not held.any() or network.linear is None or network.rank:
        return
    fits = [ridge(inputs[holders != m], targets[holders != m], 1e-7) for m in range(members)]
    weights, biases = map(torch.stack, zip(*fits, strict=True))
    own = holders[held].long(), torch.arange(int(held.sum()), device=held.device)
    linear = (inputs[held] @ weights + biases[:, None])[own]
    added = (
        network(inputs[held].repeat(members, 1)).unflatten(0, (members, -1))[own][:, :size] - linear
    )
    missed = targets[held] - linear
    kept = ((added * missed).mean(0) / (added.square().mean(0) + 1e-12)).clamp(0, 1)
    left = (missed - kept * added).square().mean(0)
    # Either whole model is preferred to a blend that gains little on it.
    kept[left > RECIPE.model.shrinkage_gain * missed.square().mean(0)] = 0
    kept[(kept > 0) & (left > RECIPE.model.shrinkage_gain * (missed - added).square().mean(0))] = 1

    spreads = spread_output(left.log() / 2).expand_as(biases)
    shares = torch.cat([kept, kept])
    network.weights[-1].mul_(shares)
    network.linear.lerp_(torch.cat([weights, 0 * weights], -1), 1 - shares)
    network.biases[-1].lerp_(torch.cat([biases, spreads], -1)[:, None], 1 - shares)
