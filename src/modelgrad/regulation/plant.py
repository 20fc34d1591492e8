"""First experiments on a rig's model: where it can rest, how fast it answers, how noisy it is."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from modelgrad.compute.capture import Captured
from modelgrad.compute.runtime import Random
from modelgrad.data.replay import Replay
from modelgrad.models.dynamics import Carry, ridge
from modelgrad.models.ensemble import Ensemble
from modelgrad.regulation.task import Task, usual_range

# Tests for each member, and the most steps that one lasts.
TESTS, LONGEST_HOLD = 64, 1500
# The least share of tests that must come to rest, for the rig to count as settling by itself.
SETTLING_SHARE = 0.15
# No number in a sound carry is this large. Holding them to it keeps an unstable model finite.
FAR = 1e3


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

    def at_rest(self, tracked: list[int]) -> Float[np.ndarray, "tracked state+action"]:
        """How the states and the actions at rest move with the tracked states."""
        rests = torch.from_numpy(np.hstack([self.states, self.actions]))
        return ridge(rests[:, tracked], rests)[0].numpy()


@torch.no_grad()
def characterize(model: Ensemble, replay: Replay, task: Task, random: Random) -> Plant:
    scaling, data, members = model.scaling, model.data, model.architecture.members
    logged = scaling.states.standardize(data.states)
    covered, bounds = usual_range(logged), scaling.actions.standardize(task.bounds)
    tests = _StepTests(model, replay, random.numpy.choice(data.step_rows, TESTS))
    # Half of the tests hold a logged action, since the bounds may reach far beyond the log.
    held = scaling.actions.standardize(data.actions[tests.rows]).clip(*bounds)
    held[::2] = random.numpy.uniform(bounds[0], bounds[1], held[::2].shape)
    held[:2] = bounds
    course, rested = tests.hold(tests.start, held)

    focus = task.tracked or list(range(logged.shape[1]))
    widths, late = np.ptp(covered, axis=0), course[-len(course) // 4 :]
    ends = late.mean(0)
    inside = abs(ends - covered.mean(0)) <= 0.6 * widths
    calm = (inside & (np.ptp(late, axis=0) <= 0.1 * widths))[:, focus].all(1)
    settles = bool(calm.mean() >= SETTLING_SHARE) and _spread_out(ends[calm][:, focus])
    if settles:
        states, actions = ends[calm], np.tile(held, (members, 1))[calm]
        rows = np.tile(tests.rows, members)[calm]
    else:
        rows = random.numpy.choice(data.step_rows, members * TESTS)
        states = logged[rows].clip(*covered)
        actions = scaling.actions.standardize(data.actions[rows]).clip(*bounds)

    start, counted = (rested, calm) if settles else (tests.start, np.ones_like(calm))
    gains = np.stack(
        [tests.gain(start, held, index, bounds, counted) for index in range(held.shape[1])], 1
    )
    effects = abs(gains * np.ptp(bounds, axis=0)[:, None] / 2).max(1)[:, focus]
    pace = int((effects >= np.minimum(0.63 * effects.max(0), 1)).argmax(0).max()) + 1
    off = scaling.actions.standardize(np.zeros(held.shape[1]).clip(*task.bounds))
    early, final = gains[pace - 1], gains[-1 if settles else pace - 1]
    return Plant(
        settles, states, actions, rows, covered, bounds, off, pace, early, final, _noise(replay)
    )


def _spread_out(rests: Float[np.ndarray, "point state"]) -> bool:
    """False where every test falls to one place, as a pendulum does that was logged upright."""
    return bool(rests.std(0).max() > 0.05)


class _StepTests:
    """Every member plays every test: from a row of the data, with that row's disturbances held."""

    def __init__(self, model: Ensemble, replay: Replay, rows: Int[np.ndarray, " test"]) -> None:
        self.dynamics, self.rows, self.members = model.dynamics, rows, model.architecture.members
        past = replay.window(np.tile(rows, self.members), model.architecture.history, 0)
        self.start, self.disturbances = self.dynamics.start(past), past.disturbances[-1].clone()
        self.steps = min(
            LONGEST_HOLD, max(50, int(model.data.lengths.max()), 2 * model.architecture.settling)
        )
        self._advance = Captured(self._step)

    def _step(self, carry: Carry, action: Tensor) -> tuple[Carry, Tensor]:
        return self.dynamics.step(carry.clamp(-FAR, FAR), action, self.disturbances)

    def hold(
        self, carry: Carry, actions: Float[np.ndarray, "test action"]
    ) -> tuple[Float[np.ndarray, "time row state"], Carry]:
        action, course = carry.new_tensor(np.tile(actions, (self.members, 1))), []
        for _ in range(self.steps):
            carry, state = self._advance(carry, action)
            course.append(state.clone())
        return torch.stack(course).cpu().numpy(), carry.clone()

    def gain(
        self,
        carry: Carry,
        actions: Float[np.ndarray, "test action"],
        index: int,
        bounds: Float[np.ndarray, "2 action"],
        counted: np.ndarray,
    ) -> Float[np.ndarray, "time state"]:
        """The median response to a unit step of one action."""
        nudge = np.ptp(bounds, axis=0) / 10 * (np.arange(actions.shape[1]) == index)
        up, down = (self.hold(carry, actions + sign * nudge)[0] for sign in (1, -1))
        return np.median((up - down)[:, counted], axis=1) / max(2 * nudge[index], 1e-6)


def _noise(replay: Replay) -> Float[np.ndarray, " state"]:
    """The part of each measurement that the rows before and after it cannot explain."""
    side = 4
    window = replay.window(replay.step_rows[:: 1 + len(replay.step_rows) // 5000], side, side)
    around = [window.states[:side], window.states[side + 1 :], window.actions, window.disturbances]
    inputs = torch.cat([each.transpose(0, 1).flatten(1) for each in around], 1)
    weights, bias = ridge(inputs, window.states[side], 1e-9)
    misses = window.states[side] - inputs @ weights - bias
    # The neighbours' own noise is in each miss too, by as much as they were leant on.
    size = window.states.shape[-1]
    leant = weights[: 2 * side * size].view(2 * side, size, size).diagonal(dim1=1, dim2=2)
    return (misses.square().mean(0) / (1 + leant.square().sum(0))).sqrt().cpu().numpy()
