"""How far the critic looks, where the user does not say."""

import math

import numpy as np

from modelgrad.data.goals import Relabelled
from modelgrad.data.replay import Replay
from modelgrad.recipe import RECIPE

# A drift is judged by so many whole episodes at least.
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
    if discount == recipe.discounts[-1] and endless and _drifts(replay, round(1 / (1 - discount))):
        return recipe.far_discount
    return discount


def _drifts(replay: Replay, horizon: int) -> bool:
    """Whether some state is still on its way after so many steps, as a swimmer's heading is."""
    states, rows = replay.data.states, replay.step_rows
    rows = rows[rows + horizon <= replay.last_rows[rows]]
    # Lags of one length could all be whole periods of a gait.
    lags = horizon - rows % (horizon // 4)
    near, far = (np.median(abs(states[rows + n] - states[rows]), 0) for n in (lags // 4, lags))
    return bool((far > RECIPE.policy.drift * near).any())
