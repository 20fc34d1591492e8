"""How far the critic looks, where the user does not say."""

import math

import numpy as np

from modelgrad.data.goals import Relabelled
from modelgrad.data.replay import Replay
from modelgrad.recipe import RECIPE

# A task is taken to have no end after so many whole episodes.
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
    endless = not data.terminated.any() and len(data.lengths) > FEWEST_EPISODES
    # With no end to fear, a gait can go slowly wrong, as a swimmer's heading does.
    return recipe.far_discount if endless and discount == recipe.discounts[-1] else discount
