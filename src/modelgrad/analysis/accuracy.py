"""How well a model predicts the stretches that its members held out."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.compute.network import ridge
from modelgrad.data.replay import Window
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.free_run import MOST_ROWS, FreeRuns, held_out_rows

LINEAR_LAGS = 4


def linear_runs(model: Ensemble, runs: FreeRuns) -> Float[np.ndarray, "time run state"]:
    """The same runs by a linear least-squares model of the last few rows, fitted without them."""
    replay, lags = model.replay(), min(model.architecture.history, LINEAR_LAGS)
    predicted = np.zeros_like(runs.real)

    def regressors(window: Window, time: int) -> Float[Tensor, "row regressor"]:
        recent = window.between(time, time + lags + 1)
        return torch.cat(recent[:3], -1).transpose(0, 1).flatten(1)

    for member in np.unique(runs.holders):
        rows = replay.step_rows[replay.holders[replay.step_rows] != member]
        seen = replay.window(rows[:: 1 + len(rows) // MOST_ROWS], lags, 1)
        weights, bias = ridge(regressors(seen, 0), seen.states[-1], 1e-9)
        window = replay.window(runs.rows[runs.holders == member], lags, len(runs.real))
        for time in range(len(runs.real)):
            window.states[time + lags + 1] = (regressors(window, time) @ weights + bias).clamp(
                -1e6, 1e6
            )
        predicted[:, runs.holders == member] = window.states[lags + 1 :].cpu().numpy()
    return predicted


@torch.no_grad()
def reward_pairs(model: Ensemble) -> Float[np.ndarray, "real_or_predicted step"]:
    """Real and predicted rewards of held-out steps, in the user's units."""
    replay, members = model.replay(), model.architecture.members
    rows = held_out_rows(replay, 2000)
    window = replay.window(rows, 0, 1).repeated(members)
    predicted = model.rewards(window.states, window.actions[:1], window.disturbances[:1])
    pairs = torch.stack([window.rewards[0], predicted[0]]).view(2, members, -1).cpu().numpy()
    return model.scaling.rewards.restore(pairs[:, replay.holders[rows], np.arange(len(rows))])
