"""First experiments on a rig's model: where it can rest, how fast it answers, how noisy it is."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int

from modelgrad.compute.runtime import Random
from modelgrad.data.replay import Replay
from modelgrad.models.dynamics import ridge
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.free_run import run_on, sensor_noise
from modelgrad.models.responses import step_response
from modelgrad.regulation.task import Task, usual_range

# Tests for each member, and the most steps that one lasts.
TESTS, LONGEST_HOLD = 64, 1500
# The least share of tests that must come to rest, for the rig to count as settling by itself.
SETTLING_SHARE = 0.15


@dataclass(frozen=True)
class Plant:
    """In standard units."""

    # Whether a constant action brings the rig to rest. If not, the log's rows stand in for rests.
    settles: bool
    # Operating points: the states, the action that holds them, and the row of their disturbances.
    states: Float[np.ndarray, "point state"]
    actions: Float[np.ndarray, "point action"]
    rows: Int[np.ndarray, " point"]
    # The lowest and highest value of each state in the data, and the bounds of each action.
    covered: Float[np.ndarray, "2 state"]
    bounds: Float[np.ndarray, "2 action"]
    # The action within the bounds that is nearest to nothing, about which a wrong gain turns.
    off: Float[np.ndarray, " action"]
    # The rows that a step of the actions needs to have much of its effect.
    pace: int
    # The effect of each action on each state, by then and in the end.
    early_gain: Float[np.ndarray, "action state"]
    final_gain: Float[np.ndarray, "action state"]
    noise: Float[np.ndarray, " state"]

    @property
    def spans(self) -> Float[np.ndarray, " state"]:
        """How far each state moves between operating points, or a fair part of its range."""
        return np.maximum(np.ptp(usual_range(self.states), axis=0), self.widths / 10)

    @property
    def widths(self) -> Float[np.ndarray, " state"]:
        return np.ptp(self.covered, axis=0).clip(1e-3)

    @property
    def ranges(self) -> Float[np.ndarray, " action"]:
        return np.ptp(self.bounds, axis=0).clip(1e-6)

    def at_rest(self, tracked: list[int]) -> Float[np.ndarray, "tracked column"]:
        """How the states and the actions at rest move with the tracked states."""
        rests = torch.from_numpy(np.hstack([self.states, self.actions]))
        return ridge(rests[:, tracked], rests)[0].numpy()


@torch.no_grad()
def characterize(model: Ensemble, replay: Replay, task: Task, random: Random) -> Plant:
    scaling, data, members = model.scaling, model.data, model.architecture.members
    logged = scaling.states.standardize(data.states)
    covered, bounds = usual_range(logged), scaling.actions.standardize(task.bounds)
    starts = random.numpy.choice(data.step_rows, TESTS)
    # Half of the tests hold a logged action, since the bounds may reach far beyond the log.
    held = scaling.actions.standardize(data.actions[starts]).clip(*bounds)
    held[::2] = random.numpy.uniform(bounds[0], bounds[1], held[::2].shape)
    held[:2] = bounds
    # Every member plays every test: from a row of the data, with that row's disturbances held.
    held, starts = np.tile(held, (members, 1)), np.tile(starts, members)
    past = replay.window(starts, model.architecture.history, 0)
    start, inputs = model.dynamics.start(past), past.inputs[-1]
    inputs[:, : held.shape[1]] = torch.from_numpy(held)
    steps = min(LONGEST_HOLD, max(50, int(data.lengths.max()), 2 * model.architecture.settling))
    rested, course = run_on(model.dynamics, start, inputs.expand(steps, -1, -1))

    focus = task.tracked or list(range(logged.shape[1]))
    widths, late = np.ptp(covered, axis=0), course[-steps // 4 :].cpu().numpy()
    ends = late.mean(0)
    inside = abs(ends - covered.mean(0)) <= 0.6 * widths
    calm = (inside & (np.ptp(late, axis=0) <= 0.1 * widths))[:, focus].all(1)
    settles = bool(calm.mean() >= SETTLING_SHARE) and _spread_out(ends[calm][:, focus])
    if settles:
        states, actions, rows = ends[calm], held[calm], starts[calm]
    else:
        rows = random.numpy.choice(data.step_rows, members * TESTS)
        states = logged[rows].clip(*covered)
        actions = scaling.actions.standardize(data.actions[rows]).clip(*bounds)

    start, counted = (rested, calm) if settles else (start, np.ones_like(calm))
    nudges = start.new_tensor(
        np.eye(held.shape[1], inputs.shape[1]) * np.ptp(bounds, axis=0)[:, None] / 10
    )
    gains = np.median(step_response(model.dynamics, start, inputs, nudges, steps)[:, counted], 1)
    effects = abs(gains * np.ptp(bounds, axis=0)[:, None] / 2).max(1)[:, focus]
    pace = int((effects >= np.minimum(0.63 * effects.max(0), 1)).argmax(0).max()) + 1
    off = scaling.actions.standardize(np.zeros(held.shape[1]).clip(*task.bounds))
    early, final = gains[pace - 1], gains[-1 if settles else pace - 1]
    noise = sensor_noise(model, replay).cpu().numpy()
    return Plant(settles, states, actions, rows, covered, bounds, off, pace, early, final, noise)


def _spread_out(rests: Float[np.ndarray, "point state"]) -> bool:
    """False where every test falls to one place, as a pendulum does that was logged upright."""
    return bool(rests.std(0).max() > 0.05)
