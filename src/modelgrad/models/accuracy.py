"""How well a model predicts the stretches that its members held out."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from modelgrad.data.replay import Replay, Window
from modelgrad.models.dynamics import ridge
from modelgrad.models.model import Model
from modelgrad.models.simulation import run_on

# Enough rows for steady figures, however long the data is.
MOST_ROWS = 20_000
LINEAR_LAGS = 4


@dataclass(frozen=True)
class FreeRuns:
    """Predictions from the actions alone, in standard units. Time 0 is one step after the start."""

    rows: Int[np.ndarray, " run"]
    # The member that never saw each run, and the steps for which that holds.
    holders: Int[np.ndarray, " run"]
    counted: Bool[np.ndarray, "time run"]
    first: Float[np.ndarray, "run state"]
    real: Float[np.ndarray, "time run state"]
    members: Float[np.ndarray, "member time run state"]

    @property
    def predicted(self) -> Float[np.ndarray, "time run state"]:
        return self.members[self.holders, :, np.arange(len(self.rows))].swapaxes(0, 1)

    def error(
        self, predicted: Float[np.ndarray, "#time run state"]
    ) -> Float[np.ndarray, "time state"]:
        """The root-mean-square error at each horizon that some run reaches."""
        squares = np.where(self.counted[..., None], (predicted - self.real).astype(float) ** 2, 0)
        counts = self.counted.sum(1)
        return np.sqrt(squares.sum(1)[counts > 0] / counts[counts > 0, None])


def held_out_rows(replay: Replay, most: int) -> Int[np.ndarray, " row"]:
    """Up to `most` held-out steps, evenly spread."""
    rows = replay.step_rows[replay.holders[replay.step_rows] >= 0]
    return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)]


@torch.no_grad()
def free_runs(model: Model, horizon: int | None = None) -> FreeRuns:
    """Run every member from held-out rows, by default for the length of a stretch."""
    replay, history, members = (
        model.replay(),
        model.architecture.history,
        model.architecture.members,
    )
    horizon = horizon or model.architecture.stretch
    rows = held_out_rows(replay, max(MOST_ROWS // horizon, 100))
    if not len(rows):
        raise ValueError("The data is too short to hold any of it out.")
    # Long runs fit only at the very start of a stretch, so those starts are always taken.
    openings = replay.step_rows[replay.step_rows % model.architecture.stretch == 0]
    rows = np.union1d(rows, openings[replay.holders[openings] >= 0][:100])
    window = replay.window(rows, history, horizon)
    steps = window.between(history, -1)
    counted = (steps.valid * (steps.holder == steps.holder[0])).cumprod(0)[..., 0] > 0
    carry = model.dynamics.start(window.between(None, history + 1).repeated(members))
    inputs = (part.repeat(1, members, 1) for part in (steps.actions, steps.disturbances))
    predicted = run_on(model.dynamics, carry, *inputs)
    return FreeRuns(
        rows,
        replay.holders[rows],
        counted.cpu().numpy(),
        first=window.states[history].cpu().numpy(),
        real=window.states[history + 1 :].cpu().numpy(),
        members=predicted.unflatten(1, (members, -1)).transpose(0, 1).cpu().numpy(),
    )


def linear_runs(model: Model, runs: FreeRuns) -> Float[np.ndarray, "time run state"]:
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
def reward_pairs(model: Model) -> Float[np.ndarray, "real_or_predicted step"]:
    """Real and predicted rewards of held-out steps, in the user's units."""
    replay, members = model.replay(), model.architecture.members
    rows = held_out_rows(replay, 2000)
    window = replay.window(rows, 0, 1).repeated(members)
    predicted = model.rewards(window.states, window.actions[:1], window.disturbances[:1])
    pairs = torch.stack([window.rewards[0], predicted[0]]).view(2, members, -1).cpu().numpy()
    return model.scaling.rewards.restore(pairs[:, replay.holders[rows], np.arange(len(rows))])
