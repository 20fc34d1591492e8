"""A policy against the start's copy, in the model: does it earn as much, and keep the limits?"""

import numpy as np
from jaxtyping import Float

from modelgrad.analysis.forecast import imagined, imagined_returns
from modelgrad.controllers.fences import OUTWARD, past_limits
from modelgrad.controllers.policy import Policy
from modelgrad.data.replay import Replay
from modelgrad.models.ensemble import Ensemble
from modelgrad.recipe import RECIPE


def earns_less(model: Ensemble, replay: Replay, policy: Policy, start: Policy) -> bool:
    """By more than the standard error."""
    count, steps = RECIPE.caution.trial
    rows = np.append(model.data.first_rows[-count // 2 :], replay.spread_rows(0, count))
    ours, theirs = (
        imagined_returns(model, each, replay, rows, steps, False) for each in (policy, start)
    )
    return bool((ours - theirs).mean() < -(ours - theirs).std() / len(rows) ** 0.5)


def nears_limits(
    model: Ensemble,
    replay: Replay,
    policy: Policy,
    start: Policy,
    limits: Float[np.ndarray, "2 state"],
) -> bool:
    """Whether, from a first state, it passes them by more than the start does."""
    count, steps = RECIPE.caution.trial
    rows, seen = np.resize(model.data.first_rows[-count:], count), model.data.states
    # Imagination stops at an edge around the data, and beyond that a limit may be passed unseen.
    edges = np.stack([seen.min(0), seen.max(0)]) + OUTWARD * 0.9 * RECIPE.policy.leeway * np.ptp(
        seen, axis=0
    )
    limits = np.where(np.isfinite(limits), limits.clip(*edges), limits)

    def excess(each: Policy) -> Float[np.ndarray, "2 state"]:
        course = imagined(model, each, replay, rows, 2 * steps, False)[0].observations
        states = model.scaling.states.restore(course.flatten(0, 1).cpu().numpy())
        return past_limits(states, limits).max(0)

    return bool((excess(policy) > excess(start).clip(0)).any())
