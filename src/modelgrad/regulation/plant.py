"""First experiments on a rig's model: where it can rest, how fast it answers, how noisy it is."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int

from modelgrad.compute.runtime import Random
from modelgrad.data.replay import Replay
from modelgrad.identification.regression import regress
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.free_run import run_on, sensor_noise
from modelgrad.models.responses import step_response
from modelgrad.recipe import RECIPE
from modelgrad.regulation.task import Task, usual_range

# Tests for each member, and the most steps that one lasts.
TESTS, LONGEST_HOLD = 64, 1500
# The least share of tests that must come to rest, for the rig to count as settling by itself.
SETTLING_SHARE = 0.15
# It does not if this share of the log lies this share of its range from any rest.
UNSTABLE_SHARE, UNSTABLE_GAP = 0.25, 0.07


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
    # How far the model can vouch for each state.
    vouched: Float[np.ndarray, "2 state"]
    # The rows that a step of the actions needs to have much of its effect.
    pace: int
    # The effect of each action on each state, by then and in the end.
    early_gain: Float[np.ndarray, "action state"]
    final_gain: Float[np.ndarray, "action state"]
    noise: Float[np.ndarray, " state"]
    # The deviation of each step that a load adds to the model's carry. Empty if there is no load.
    drift: Float[np.ndarray, " carry"]

    @property
    def spans(self) -> Float[np.ndarray, " state"]:
        """How far each state moves between operating points, or a fair part of its range."""
        return np.maximum(np.ptp(usual_range(self.states), axis=0), self.widths / 10)

    @property
    def widths(self) -> Float[np.ndarray, " state"]:
        return np.ptp(self.covered, axis=0).clip(1e-3)

    def coarseness(self, tracked: list[int]) -> float:
        """Below 1 where the sensors are so precise that finer control is worth its price."""
        noise = max((self.noise / self.spans)[tracked], default=1)
        return float(np.clip(noise / RECIPE.regulator.precise, RECIPE.regulator.finest, 1))

    @property
    def ranges(self) -> Float[np.ndarray, " action"]:
        return np.ptp(self.bounds, axis=0).clip(1e-6)

    def at_rest(self, tracked: list[int]) -> Float[np.ndarray, "term column"]:
        """How the states and actions at rest move with the tracked states, then their offset."""
        rests = np.hstack([self.states, self.actions]).astype(float)
        return regress(rests[:, tracked], rests, 1e-6)


@torch.no_grad()
def characterize(model: Ensemble, replay: Replay, task: Task, random: Random) -> Plant:
    scaling, data, shape = model.scaling, model.data, model.architecture
    logged, acted = (
        scaling.states.standardize(data.states),
        scaling.actions.standardize(data.actions),
    )
    covered, bounds = usual_range(logged), scaling.actions.standardize(task.bounds)
    rows = random.numpy.choice(data.step_rows, TESTS)
    # The bounds may reach far beyond the log, so most tests hold an action near it.
    held, near = acted[rows], _widened(usual_range(acted), RECIPE.regulator.beyond[1]).clip(*bounds)
    held[::3], held[1::3] = (
        random.numpy.uniform(low, high, held[k::3].shape)
        for k, (low, high) in enumerate((bounds, near))
    )
    held[:2] = bounds
    # Every member plays every test, from a row of the data whose disturbances are held.
    held, rows = np.tile(held.clip(*bounds), (shape.members, 1)), np.tile(rows, shape.members)
    past = replay.window(rows, shape.history, 0)
    start, inputs = model.dynamics.start(past), past.inputs[-1]
    drift = np.pad(shape.drift, (0, start.shape[1] - len(shape.drift)))
    start[:, np.flatnonzero(drift).tolist()], inputs[:, : held.shape[1]] = 0, torch.from_numpy(held)
    steps = min(
        LONGEST_HOLD, max(50, min(int(data.lengths.max()), 6 * model.settling), 2 * shape.settling)
    )
    rested, course = run_on(model.dynamics, start, inputs.expand(steps, -1, -1))

    focus = task.tracked or list(range(logged.shape[1]))
    widths, late = np.ptp(covered, axis=0), course[-steps // 4 :].cpu().numpy()
    ends, still = late.mean(0), (np.ptp(late, axis=0) <= 0.1 * widths)[:, focus].all(1)

    def resting_within(ends_allowed: np.ndarray) -> np.ndarray:
        return still & ((ends_allowed[0] <= ends) & (ends <= ends_allowed[1]))[:, focus].all(1)

    calm = resting_within(_widened(covered, 0.1))
    # Bounds that are narrower than the log's leave part of it out of reach.
    reachable = rows[(acted[rows] == acted[rows].clip(*_widened(bounds, 0.05))).all(1)]
    dwelt = logged[reachable if len(reachable) else rows][:, focus]
    settles = bool(calm.mean() >= SETTLING_SHARE) and _spans(ends[calm][:, focus], dwelt)
    places, counted = (ends, calm) if settles else (logged[rows], np.ones_like(calm))
    if not settles:
        inputs = past.inputs[-1]
    nudges = np.eye(held.shape[1], inputs.shape[1]) * np.ptp(near, axis=0)[:, None] / 20
    responses = step_response(
        model.dynamics, rested if settles else start, inputs, start.new_tensor(nudges), steps
    )[:, counted]
    gains = np.median(responses, 1)
    effects = abs(gains * np.ptp(bounds, axis=0)[:, None] / 2).max(1)[:, focus]
    pace = int((effects >= np.minimum(0.63 * effects.max(0), 1)).argmax(0).max()) + 1
    early, final = gains[pace - 1], gains[-1 if settles else pace - 1]
    probes = np.linalg.norm(responses[[pace - 1, -1 if settles else pace - 1]], axis=2)
    curves = [_curvature(places[counted, state], probes[..., state]) for state in task.tracked]
    share = RECIPE.regulator.straight / (max(curves, default=np.inf) + 1e-9)
    vouched = _widened(covered, np.clip(share, *RECIPE.regulator.beyond))
    if settles:
        calm |= resting_within(vouched)
        states, actions, rows = ends[calm], held[calm], rows[calm]
    else:
        # Each is the calmest of a few, since some rows catch an unstable rig past saving.
        rows = random.numpy.choice(data.step_rows, (4, len(rows)))
        recent = np.maximum(rows - np.arange(-1, 4)[:, None, None], replay.first_rows[rows])
        rows = rows[np.ptp(logged[recent], axis=0).sum(-1).argmin(0), range(rows.shape[1])]
        states, actions = logged[rows].clip(*covered), acted[rows].clip(*bounds)
    noise, drift = sensor_noise(model, replay).cpu().numpy(), drift[: len(drift) * drift.any()]
    return Plant(
        settles,
        states,
        actions,
        rows,
        covered,
        bounds,
        vouched,
        pace,
        early,
        final,
        noise,
        drift,
    )


def _widened(ends: Float[np.ndarray, "2 column"], share: float) -> Float[np.ndarray, "2 column"]:
    return ends + np.outer([-share, share], np.ptp(ends, axis=0))


def _curvature(places: Float[np.ndarray, " test"], gains: Float[np.ndarray, "time test"]) -> float:
    """By how much the gain's logarithm differs between the quarters of a state's range."""
    quarters = np.digitize(places, np.linspace(places.min(), places.max(), 5)[1:-1])
    typical = [np.median(gains[:, quarters == each], 1) for each in np.unique(quarters)]
    return float(np.ptp(np.log(np.add(typical, 1e-9)), axis=0).max())


def _spans(rests: Float[np.ndarray, "point state"], logged: Float[np.ndarray, "row state"]) -> bool:
    """False where all tests fall to one place, as a pendulum does that was logged upright, or where
    much of the log lies far from any rest, since only feedback held it there."""
    far = abs(logged[:, None] - rests).min(1) > UNSTABLE_GAP * np.ptp(logged, axis=0)
    return bool(rests.std(0).max() > 0.05 and (far.mean(0) < UNSTABLE_SHARE).all())
