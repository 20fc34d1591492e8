"""What befalls a regulator in imagination: set points, disturbances, and a rig unlike its model."""

from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from modelgrad.controllers.world import Scenario
from modelgrad.data.replay import Replay
from modelgrad.models.ensemble import Ensemble
from modelgrad.recipe import RECIPE
from modelgrad.regulation.forecasts import Forecaster
from modelgrad.regulation.limits import Limits
from modelgrad.regulation.references import References, paced
from modelgrad.regulation.task import Task


class Exogenous(NamedTuple):
    """The columns of a scenario's exogenous."""

    # The next observation is the state with this noise, and then these three.
    noise: Float[Tensor, "*row state"]
    coming: Float[Tensor, "*row known"]
    set_points: Float[Tensor, "*row tracked"]
    preview: Float[Tensor, "*row preview"]
    # Where the tracked states should be after this step.
    targets: Float[Tensor, "*row tracked"]
    known: Float[Tensor, "*row known"]
    # The rig gets the action `late` by this part of a step, follows that with this `speed`, and
    # feels it with this gain and load.
    late: Float[Tensor, "*row action"]
    speed: Float[Tensor, "*row action"]
    gain: Float[Tensor, "*row action"]
    load: Float[Tensor, "*row action"]
    # What lies beyond the logged actions acts by this share more, as through a curved valve.
    beyond: Float[Tensor, "*row action"]
    # The states show this part of a step sooner than the model has it.
    early: Float[Tensor, "*row 1"]
    # What an unmeasured load adds to the model's carry.
    drift: Float[Tensor, "*row carry"]
    # 0 where the regulator starts with an empty memory.
    handed_over: Float[Tensor, "*row 1"]


class ScenarioSampler:
    """Writes scenarios for one rig and one task."""

    def __init__(self, model: Ensemble, replay: Replay, task: Task, limits: Limits) -> None:
        """Few rollouts start from operating points that the limits do not allow."""
        odds, plant = np.where(limits.allowed, 1, 0.05), limits.plant
        self.odds, self.hands_over, self.allowed = odds / odds.sum(), True, limits.allowed
        self.replay, self.task, self.plant = replay, task, plant
        self.forecaster = Forecaster(model, replay, task, limits)
        self.references = References(plant.states[:, task.tracked], plant.pace, plant.settles)
        self.sizes = [*task.layout.sizes, *task.layout.sizes[2:0:-1], *[len(plant.ranges)] * 5]
        self.sizes += [1, len(plant.drift), 1]
        # Above 1, the rig is taken to differ more from its model, for a gentler controller.
        self.doubt = 1.0

    def unpack(self, exogenous: Float[Tensor, "*row exogenous"]) -> Exogenous:
        return Exogenous(*exogenous.split(self.sizes, -1))

    def draw(self, rows: int, horizon: int, before: int, random: np.random.Generator) -> Scenario:
        """Each rollout begins with a change of set point. Later comes another, or a load."""
        plant, shape = self.plant, (rows, len(self.plant.ranges))

        def chance(share: float) -> np.ndarray:
            return random.random((rows, 1)) < share

        points = random.choice(len(self.odds), rows, p=self.odds)
        past = self._past(points, before, resting=~chance(RECIPE.regulator.moving) & plant.settles)
        now = self.replay.unpack(past.cpu()).states[-1].numpy()[:, self.task.tracked]
        preview, forecaster, references = self.task.layout.preview, self.forecaster, self.references
        times, starts = np.arange(horizon + 1.0 + preview), plant.rows[points]
        known = (
            forecaster.varied(starts, len(times), random)
            if self.task.looks_ahead
            else forecaster.logged(starts, len(times))
        )

        when = 1 + horizon * (
            random.uniform(0.35, 0.6, (rows, 1)) + 2 * chance(RECIPE.regulator.quiet)
        )
        later, by_load = times[:, None, None] >= when, chance(0.5)
        first = references.step(now, random)
        set_points = np.where(later & ~by_load, references.step(first, random), first)
        # With a preview, the first step is seen coming.
        notice = min(preview, horizon / 4) * random.uniform(-0.25, 1, (rows, 1))
        set_points = np.where(times[:, None, None] < notice, now, set_points)
        if len(moves := np.flatnonzero(chance(RECIPE.regulator.sweeping))) and self.task.tracked:
            set_points[:, moves] = references.moving(
                now[moves], times.clip(max=0.75 * horizon), random
            )
        loaded = (later[: horizon + 1] & by_load) ^ chance(RECIPE.regulator.burdened)
        load = RECIPE.regulator.load * plant.ranges * random.standard_normal(shape) * loaded[1:]

        # Most rollouts are near the model, and a few far enough off to demand a margin.
        gain = RECIPE.regulator.gain_error ** (self.doubt * random.uniform(-1, 1, shape) ** 3)
        delay = np.where(
            chance(self.doubt * RECIPE.regulator.late),
            1,
            random.uniform(-1, 1, (rows, 1)) * chance(RECIPE.regulator.mistimed),
        )
        # A slow rig's dead time may be off by more than a step.
        lag = (
            max(0, self.doubt * RECIPE.regulator.lag * plant.pace - 1)
            * random.random(shape)
            * chance(0.5)
        )
        # Noise keeps the feedback from growing fierce, even where the sensors have none.
        least = self.doubt**2 * RECIPE.regulator.least_noise * plant.spans
        least *= plant.coarseness(self.task.tracked)
        exogenous = self._joined(
            horizon,
            rows,
            **self._chance(horizon, rows, random, least),
            **self._ahead(known, set_points, random),
            targets=paced(
                torch.from_numpy(now),
                torch.from_numpy(set_points[1 : horizon + 1]),
                self.task.settle,
            ),
            late=delay.clip(0),
            speed=1 / (1 + lag),
            gain=gain,
            load=(1 - gain) * plant.actions[points] + load,
            beyond=RECIPE.regulator.unlogged * random.uniform(-1, 1, shape) * chance(0.5),
            early=(-delay).clip(0),
            handed_over=~chance(RECIPE.regulator.fresh) & self.hands_over,
        )
        return Scenario(past, exogenous.to(past.device))

    def step_test(
        self,
        set_points: Float[np.ndarray, "time row tracked"],
        before: int,
        random: np.random.Generator,
        noisy: np.ndarray | float = 0,
        gain: np.ndarray | float = 1,
        late: np.ndarray | float = 0,
        known: Float[np.ndarray, "coming row known"] | None = None,
        beyond: np.ndarray | float = 0,
    ) -> Scenario:
        """From the operating point nearest each first set point. Unless their course is given, the
        disturbances are held, and the schedules are at their means."""
        (steps, rows, _), plant = set_points.shape, self.plant
        distances = np.linalg.norm(
            plant.states[:, self.task.tracked] - set_points[0, :, None], axis=-1
        )
        points = (
            distances.argmin(1)
            if self.task.tracked
            else random.choice(np.flatnonzero(self.allowed), rows)
        )
        past = self._past(np.asarray(points), before, np.full((rows, 1), plant.settles))
        course = np.pad(set_points, [(1, self.task.layout.preview), (0, 0), (0, 0)], "edge")
        if known is None:
            held = self.forecaster.table[plant.rows[points]] * ~self.forecaster.is_schedule
            known = np.tile(held, (len(course), 1, 1))
        exogenous = self._joined(
            steps,
            rows,
            **{name: noisy * each for name, each in self._chance(steps, rows, random).items()},
            **self._ahead(known, course),
            targets=set_points,
            late=late,
            speed=1,
            gain=gain,
            load=(1 - gain) * plant.actions[points],
            beyond=beyond,
            early=0,
            handed_over=1,
        )
        return Scenario(past, exogenous.to(past.device))

    def _ahead(
        self,
        known: Float[np.ndarray, "coming row known"],
        set_points: Float[np.ndarray, "coming row tracked"],
        random: np.random.Generator | None = None,
    ) -> dict[str, Any]:
        preview = self.forecaster.preview(np.concatenate([known, set_points], -1), random)
        known, set_points = known[: len(preview)], set_points[: len(preview)]
        return {
            "known": known[:-1],
            "coming": known[1:],
            "set_points": set_points[1:],
            "preview": preview[1:],
        }

    def _chance(
        self, steps: int, rows: int, random: np.random.Generator, least: np.ndarray | float = 0
    ) -> dict[str, np.ndarray]:
        drift = np.zeros((steps, rows, len(self.plant.drift)), np.float32)
        loads = np.flatnonzero(self.plant.drift)
        drift[..., loads] = self.plant.drift[loads] * random.standard_normal(
            (steps, rows, len(loads))
        )
        noise = random.standard_normal((steps, rows, len(self.plant.noise)))
        return {"noise": np.hypot(self.plant.noise, least) * noise, "drift": drift}

    def _past(
        self, points: Int[np.ndarray, " row"], before: int, resting: np.ndarray
    ) -> Float[Tensor, "history row column"]:
        """The log up to each point's row or, where `resting`, a long stay at that point."""
        past = self.replay.packed(self.plant.rows[points], before, 0)
        window, stays = self.replay.unpack(past), torch.from_numpy(resting[:, 0])
        for part, value in (
            (window.states, past.new_tensor(self.plant.states[points])),
            (window.actions, past.new_tensor(self.plant.actions[points])),
            (window.disturbances, window.disturbances[-1].clone()),
            (window.valid, torch.ones_like(window.valid[-1])),
        ):
            part[:, stays] = value[stays]
        return past

    def _joined(
        self, horizon: int, rows: int, **columns: object
    ) -> Float[Tensor, "time row exogenous"]:
        exogenous = torch.empty(horizon, rows, sum(self.sizes))
        for name, part in self.unpack(exogenous)._asdict().items():
            part.numpy()[:] = columns[name]
        return exogenous
