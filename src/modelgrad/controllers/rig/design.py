"""From a model and a task to a regulator: survey the rig, tune a linear start, then learn."""

import math
from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float

from modelgrad.compute.runtime import Random
from modelgrad.controllers.gradient import Gradient, Recipe
from modelgrad.controllers.methods import SMALL_LAYERS, Learner, new_learner
from modelgrad.controllers.rig.linear import Gains, Layout, linear_quadratic, logged_chain
from modelgrad.controllers.rig.regulator import Regulator
from modelgrad.controllers.rig.rig_world import RigWorld
from modelgrad.controllers.rig.survey import survey
from modelgrad.controllers.rig.task import read_task
from modelgrad.controllers.rig.tuning import Contest, install
from modelgrad.controllers.world import imagine
from modelgrad.models.model import Model
from modelgrad.settings import ControlSettings

WIDTH, ROWS, RATE = 32, 48, 8e-3
# A rollout lasts this many times the rig's pace, within these numbers of rows.
PACES, SHORTEST, LONGEST = 5, 60, 300
# Imagined steps in a row that each method may take in all, which sets its number of updates.
STEPS = {"gradient": 150_000, "cem": 6_000, "reinforce": 60_000}
START = "best"
BRIEF = 0.25
BAND = 0.5
KEEN = 4
HUSH = 50


class Design:
    def __init__(self, model: Model, settings: ControlSettings, random: Random) -> None:
        self.settings, self.random = settings, random
        task, replay = read_task(model, settings), model.replay()
        self.world = RigWorld(model, replay, task, survey(model, replay, task, random))
        natural = min(max(PACES * self.world.survey.pace, SHORTEST), LONGEST)
        self.horizon = max(2, settings.horizon or max(natural, round(2 * (task.settle or 0))))
        self.updates = settings.updates or STEPS[settings.method] // max(self.horizon, SHORTEST)

    def learn(self, show: Callable[..., None]) -> tuple[Regulator, Regulator | None]:
        """The regulator and, where states are tracked, the PID tuned on the same model."""
        world, settings = self.world, self.settings
        bare = self._regulator([])
        layout = Layout(bare)
        chain = logged_chain(world.model, layout)
        contest = Contest(world, bare, self.horizon, self.random)
        plain = contest.tuned_pid() if world.task.tracked else layout.zeros()
        lq = linear_quadratic(chain, world.model, layout, world.survey)
        start = contest.best({"best": [plain, *lq], "pid": [plain], "lq": lq}[START])
        self.debug = contest.scores([plain, *lq])

        width = settings.width or WIDTH
        blank = self._regulator(SMALL_LAYERS.get(settings.method, [width, width]))
        self._scale(blank, layout, chain, plain)
        regulator = install(blank, [start])
        self._learner(regulator).learn(self.updates, show)
        # Learning can go astray, and then the linear start is the better controller.
        regulator = self._better(regulator, install(blank, [start]))
        return regulator, install(bare, [plain]) if world.task.tracked else None

    def _learner(self, regulator: Regulator) -> Learner:
        if self.settings.method == "gradient":
            recipe = Recipe(horizon=self.horizon, rows=ROWS, rate=RATE, explore=False)
            return Gradient(self.world, regulator, None, recipe, self.random)
        settings = ControlSettings(**{**vars(self.settings), "horizon": self.horizon})
        return new_learner(self.world, regulator, None, settings, self.random)

    @torch.no_grad()
    def _better(self, *regulators: Regulator) -> Regulator:
        world, rows = self.world, 64 * self.world.model.architecture.members
        (scene,) = world.scenes(1, rows, self.horizon, Regulator.history, self.random)
        scores = [
            world.score(imagine(world, each, scene, None), scene)[0].mean() for each in regulators
        ]
        self.debug2 = scores
        return regulators[int(torch.stack(scores).nan_to_num(-torch.inf).argmax())]

    def _regulator(self, hidden: list[int]) -> Regulator:
        """A regulator that keeps the task's bounds, rates and limits, and has no gains yet."""
        world, task, survey = self.world, self.world.task, self.world.survey
        signals, scaling = world.model.signals, world.model.scaling
        memory = max(survey.pace / 2, (task.settle or 0) / 4, 4)
        lags = [1.0, *(2.0**power for power in range(round(math.log2(memory)) + 1))]
        side, edge, slope = _guards(world)
        track = [signals.states[index] for index in task.tracked]
        regulator = Regulator(
            signals, self.random.weights, track, task.bounds.T.tolist(), lags, hidden, len(edge)
        )
        # Rounding to float32, here and in the user's units, must not carry a move past its rate.
        slack = 1e-6 * (abs(task.bounds).max(0) + abs(scaling.actions.centre))
        rates = np.minimum(task.rates, 2 * np.ptp(task.bounds, axis=0))
        periods = np.array([signals.angles.get(name, 0.0) for name in signals.states])
        turns = periods * scaling.states.gain
        turns *= turns > survey.widths
        steered = np.linalg.pinv(survey.final_gain[:, task.tracked])
        idle = np.eye(len(rates)) - np.linalg.pinv(steered) @ steered
        rests = survey.states[world.allowed_points | ~world.allowed_points.any()]
        ends = np.stack([rests.min(0) - survey.spans / 10, rests.max(0) + survey.spans / 10])
        lowest, highest = ends.clip(*world.aims)[:, task.tracked]
        _fill(
            regulator,
            low=survey.bounds[0],
            high=survey.bounds[1],
            rate=np.maximum(rates - slack, rates / 2) * scaling.actions.gain,
            safe=scaling.actions.standardize(task.safe),
            turn=np.hstack([turns, np.zeros(len(signals.disturbances)), turns[task.tracked]]),
            lowest=lowest,
            highest=highest,
            side=side,
            edge=edge,
            slope=slope[..., None],
            retreat=(slope / (slope**2).sum(1, keepdims=True))[:, None],
            retention=np.eye(len(rates)) - idle / (2 * memory),
        )
        return regulator.to(self.random.device)

    def _scale(
        self,
        regulator: Regulator,
        layout: Layout,
        chain: Float[np.ndarray, "row stage signal"],
        pid: Gains,
    ) -> None:
        """Give the regulator the usual size of each feature and action."""
        survey, sizes = self.world.survey, np.ones(layout.size)
        spans, ranges = survey.spans[layout.tracked], np.ptp(survey.bounds, axis=0).clip(1e-6)
        measured = np.hstack([layout.states, layout.disturbances])
        sizes[measured] = 2 * chain[..., : measured.shape[1]].std(0).clip(1e-3)
        # The error at which the PID calls for half of an action's range.
        band = np.minimum(
            spans / 2, BAND / (abs(pid.direct[layout.error]) / ranges).max(1).clip(1e-9)
        )
        sizes[layout.set_points] = band
        sizes[layout.set_points[0]] = spans / 2
        # A brief action does little to a slow rig, and much feedback of it would only oscillate.
        brevity = np.maximum(BRIEF * survey.pace / np.append(1, layout.lags), 1)
        sizes[layout.last] = brevity[:, None] * ranges
        sizes[layout.last[1:]] /= KEEN
        sizes[layout.set_points[1:]] *= brevity[1:, None]
        # Noise that fills a feature would reach every hidden unit, and so the action.
        noise = HUSH * survey.noise / np.append(1, layout.lags)[:, None] ** 0.5
        sizes[layout.states] = np.maximum(sizes[layout.states], noise)
        sizes[layout.error], sizes[layout.fine_error] = (
            band,
            np.maximum(band / 5, noise[0, layout.tracked] / 5),
        )
        # The search without gradients takes large steps in the weights.
        authority = ranges / (2 if self.settings.method == "gradient" else 20)
        _fill(regulator, sensitivity=1 / sizes, authority=authority)


def _guards(
    world: RigWorld,
) -> tuple[
    Float[np.ndarray, "state limit"],
    Float[np.ndarray, " limit"],
    Float[np.ndarray, "limit tracked"],
]:
    """The limits that the set points bear on. The tracked states' own come last, and so win."""
    tracked, size = world.task.tracked, world.aims.shape[1]
    sides, edges = np.vstack([-np.eye(size), np.eye(size)]), (world.aims * [[-1], [1]]).ravel()
    slopes = sides @ world.survey.at_rest(tracked)[:, :size].T
    kept = np.flatnonzero(np.isfinite(edges) & (np.linalg.norm(slopes, axis=1) > 0.2))
    kept = kept[np.argsort(np.isin(kept % size, tracked), kind="stable")]
    return sides[kept].T, edges[kept], slopes[kept]


def _fill(regulator: Regulator, **buffers: np.ndarray) -> None:
    for name, values in buffers.items():
        regulator.get_buffer(name).copy_(torch.tensor(values))
