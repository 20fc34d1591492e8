"""Sums of rewards over time. Gradients flow through every argument."""

import torch
from jaxtyping import Float
from torch import Tensor

Series = Float[Tensor, "time *row"]


def lambda_returns(rewards: Series, discounts: Series, next_values: Series, trace: float) -> Series:
    """G_t = r_t + d_t ((1 - trace) V_t+1 + trace G_t+1), closed by the last V (Sutton, 1988)."""
    immediate = torch.addcmul(rewards, discounts, next_values, value=1 - trace)
    later, returns = next_values[-1], []
    for now, onward in reversed(list(zip(immediate, discounts * trace, strict=True))):
        later = torch.addcmul(now, onward, later)
        returns.append(later)
    return torch.stack(returns[::-1])


def rewards_to_go(rewards: Series, discounts: Series) -> Series:
    return lambda_returns(rewards, discounts, torch.zeros_like(rewards), trace=1.0)


def survival(continues: Series) -> Series:
    """The chance that each step is reached."""
    reached = [torch.ones_like(continues[0])]
    for chance in continues[:-1]:
        reached.append(reached[-1] * chance)
    return torch.stack(reached)


def payments(rewards: Series, continues: Series, forfeit: Tensor) -> Series:
    """What each step is expected to pay: its reward if it is reached, and otherwise `forfeit`."""
    return torch.lerp(forfeit, rewards, survival(continues))


def total_reward(rewards: Series, continues: Series, forfeit: Tensor) -> Float[Tensor, "*row"]:
    return payments(rewards, continues, forfeit).sum(0)
