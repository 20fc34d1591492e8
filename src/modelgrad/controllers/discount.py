"""How far the critic looks, where the user does not say."""

import math

import numpy as np

from modelgrad.data.goals import Relabelled
from modelgrad.data.replay import Replay
from modelgrad.data.trajectories import Trajectories
from modelgrad.recipe import RECIPE

# Fading is judged by so many whole episodes at least.
FEWEST_EPISODES = 3


def discount_for(replay: Replay) -> float:
    """The longer an episode can last, the further. Relabelled goals are never far."""
    recipe, data = RECIPE.policy, replay.data
    if isinstance(replay, Relabelled):
        return recipe.discounts[0]
    # While the task ends every episode, nobody knows how long one can last.
    longest = (
        math.inf if data.terminated[:-1].all() and data.terminated.any() else data.lengths.max()
    )
    view = min(np.multiply(recipe.view, (longest, data.steps)))
    discount = max(
        (d for d in recipe.discounts if 1 / (1 - d) <= view), default=recipe.discounts[0]
    )
    endless = not data.terminated.any() and data.rewards is not None
    if discount == recipe.discounts[-1] and endless and _fades(data, round(1 / (1 - discount))):
        return recipe.far_discount
    return discount


def _fades(data: Trajectories, horizon: int) -> bool:
    """Whether episodes pay clearly less beyond the horizon than within it. The policy then takes
    what is near at the cost of what is far, as a swimmer does that lets its heading drift."""
    assert data.rewards is not None
    rewards = [data.rewards[rows][:-1] for rows in data.episodes()]
    losses = [r[:horizon].mean() - r[horizon:].mean() for r in rewards if len(r) >= 2 * horizon]
    if len(losses) < FEWEST_EPISODES:
        return False
    return bool(
        np.mean(losses) > RECIPE.policy.fading * np.std(losses, ddof=1) / len(losses) ** 0.5
    )
