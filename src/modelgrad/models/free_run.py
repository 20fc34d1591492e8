"""Free runs: predictions from a start and the inputs alone."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from modelgrad.compute.capture import Captured
from modelgrad.compute.runtime import learning
from modelgrad.data.replay import Replay
from modelgrad.models.dynamics import Carry, Dynamics
from modelgrad.models.ensemble import Ensemble

# Steps that are recorded once and replayed, and the shortest run for which that pays.
CHUNK, FEWEST_REPLAYED = 16, 200
# Enough rows for steady figures, however long the data is.
MOST_ROWS = 20_000


def run_on(
    dynamics: Dynamics, carry: Carry, inputs: Float[Tensor, "time row input"]
) -> tuple[Carry, Float[Tensor, "time row state"]]:
    """A long run without gradients, replayed in chunks."""

    def advance(carry: Carry, inputs: Tensor) -> tuple[Carry, Tensor]:
        return dynamics.run(carry, *inputs.split(dynamics.input_sizes, -1))

    replayed = Captured(advance) if len(inputs) >= FEWEST_REPLAYED else advance
    states = carry.new_empty(len(inputs), len(carry), dynamics.state_size)
    with learning(), torch.no_grad():
        for first in range(0, len(inputs), CHUNK):
            chunk = inputs[first : first + CHUNK]
            carry, states[first : first + CHUNK] = (replayed if len(chunk) == CHUNK else advance)(
                carry, chunk
            )
    return carry.clone(), states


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
    ) -> Float[np.ndarray, "reached state"]:
        """The root-mean-square error at each horizon that some run reaches."""
        squares = np.where(self.counted[..., None], (predicted - self.real).astype(float) ** 2, 0)
        counts = self.counted.sum(1)
        return np.sqrt(squares.sum(1)[counts > 0] / counts[counts > 0, None])


def held_out_rows(replay: Replay, most: int) -> Int[np.ndarray, " row"]:
    """Up to `most` held-out steps, evenly spread."""
    rows = replay.step_rows[replay.holders[replay.step_rows] >= 0]
    return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)]


@torch.no_grad()
def free_runs(model: Ensemble, horizon: int | None = None) -> FreeRuns:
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
    predicted = run_on(model.dynamics, carry, steps.repeated(members).inputs)[1]
    return FreeRuns(
        rows,
        replay.holders[rows],
        counted.cpu().numpy(),
        first=window.states[history].cpu().numpy(),
        real=window.states[history + 1 :].cpu().numpy(),
        members=predicted.unflatten(1, (members, -1)).transpose(0, 1).cpu().numpy(),
    )


def sensor_noise(model: Ensemble, replay: Replay) -> Float[Tensor, " state"]:
    """Noise is at most the error of one step, and at most what a fourth difference leaves."""
    states = replay.window(replay.spread_rows(3, 20_000), 3, 1).states
    rough = (states.diff(n=4, dim=0)[0].square().mean(0) / math.comb(8, 4)).sqrt()
    runs = free_runs(model, horizon=1)
    return torch.minimum(rough, rough.new_tensor(runs.error(runs.predicted)[0]))
