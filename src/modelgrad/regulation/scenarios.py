"""What befalls a regulator in imagination: set points, disturbances, and a rig unlike its model."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from modelgrad.controllers.world import Scenario
from modelgrad.data.replay import Replay
from modelgrad.recipe import RECIPE
from modelgrad.regulation.plant import Plant
from modelgrad.regulation.task import Task


class Exogenous(NamedTuple):
    """The columns of a scenario's exogenous."""

    # The next observation is the state with this noise, then these disturbances and set points.
    noise: Float[Tensor, "*row state"]
    coming: Float[Tensor, "*row disturbance"]
    set_points: Float[Tensor, "*row tracked"]
    # Where the tracked states should be after this step.
    targets: Float[Tensor, "*row tracked"]
    disturbances: Float[Tensor, "*row disturbance"]
    # The rig gets the action `late` by this part of a step, follows that with this `speed`, and
    # feels it with this gain and load.
    late: Float[Tensor, "*row action"]
    speed: Float[Tensor, "*row action"]
    gain: Float[Tensor, "*row action"]
    load: Float[Tensor, "*row action"]
    # The states show this part of a step sooner than the model has it.
    early: Float[Tensor, "*row 1"]
    # What an unmeasured load adds to the model's carry.
    drift: Float[Tensor, "*row carry"]
    # 0 where the regulator starts with an empty memory.
    handed_over: Float[Tensor, "*row 1"]


class ScenarioSampler:
    """Writes scenarios for one rig and one task."""

    def __init__(
        self, replay: Replay, task: Task, plant: Plant, allowed: Bool[np.ndarray, " point"]
    ) -> None:
        """Few rollouts start from operating points that the limits do not allow."""
        odds = np.where(allowed, 1, 0.05)
        self.odds, self.hands_over = odds / odds.sum(), True
        self.replay, self.task, self.plant = replay, task, plant
        states, actions = plant.states.shape[1], plant.actions.shape[1]
        tracked, disturbances = len(task.tracked), len(replay.data.signals.disturbances)
        self.sizes = [states, disturbances, tracked, tracked, disturbances, *[actions] * 4]
        self.sizes += [1, len(plant.drift), 1]
        # Above 1, the rig is taken to differ more from its model, for a gentler controller.
        self.doubt = 1.0
        # Large steps can send an unstable rig past saving, which teaches nothing until the small
        # ones are mastered. So they start at this share of their size, and grow.
        self.stride = 1.0 if plant.settles else RECIPE.regulator.first_stride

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
        ahead = self.replay.window(plant.rows[points], 0, horizon).disturbances.cpu().numpy()

        when = 1 + horizon * (random.uniform(0.35, 0.6, (rows, 1)) + chance(RECIPE.regulator.quiet))
        later, by_load = np.arange(horizon + 1)[:, None, None] >= when, chance(0.5)
        first = self._set_points(now, random)
        set_points = np.where(later & ~by_load, self._set_points(first, random), first)
        loaded = (later & by_load) ^ chance(RECIPE.regulator.burdened)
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
        exogenous = self._joined(
            horizon,
            rows,
            **self._chance(horizon, rows, random, least),
            coming=ahead[1:],
            set_points=set_points[1:],
            targets=self._paced(now, set_points[:-1]),
            disturbances=ahead[:-1],
            late=delay.clip(0),
            speed=1 / (1 + lag),
            gain=gain,
            load=(1 - gain) * plant.actions[points] + load,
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
    ) -> Scenario:
        """From the operating point nearest each first set point, with its disturbances held."""
        (steps, rows, _), plant = set_points.shape, self.plant
        distances = np.linalg.norm(
            plant.states[:, self.task.tracked] - set_points[0, :, None], axis=-1
        )
        points = (
            distances.argmin(1)
            if self.task.tracked
            else random.choice(len(self.odds), rows, p=self.odds)
        )
        past = self._past(np.asarray(points), before, np.full((rows, 1), plant.settles))
        held = self.replay.unpack(past.cpu()).disturbances[-1].numpy()
        exogenous = self._joined(
            steps,
            rows,
            **{name: noisy * each for name, each in self._chance(steps, rows, random).items()},
            coming=held,
            set_points=set_points,
            targets=set_points,
            disturbances=held,
            late=late,
            speed=1,
            gain=gain,
            load=(1 - gain) * plant.actions[points],
            early=0,
            handed_over=1,
        )
        return Scenario(past, exogenous.to(past.device))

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

    def _set_points(
        self, now: Float[np.ndarray, "row tracked"], random: np.random.Generator
    ) -> Float[np.ndarray, "row tracked"]:
        """Steps toward operating points: many go all the way, and many are small."""
        rests = self.plant.states[:, self.task.tracked]
        now = now.clip(rests.min(0), rests.max(0))
        shares = np.minimum(1.7 * random.random((len(now), 1)), 1) ** 2
        return now + (random.choice(rests, len(now)) - now) * shares * self.stride

    def _paced(
        self,
        now: Float[np.ndarray, "row tracked"],
        set_points: Float[np.ndarray, "time row tracked"],
    ) -> Float[np.ndarray, "time row tracked"]:
        """The set points or, given a settling time, a course that is within 2% of them by then."""
        if not self.task.settle:
            return set_points
        kept, course = 0.02 ** (1 / self.task.settle), [now]
        for set_point in set_points:
            course.append(set_point + kept * (course[-1] - set_point))
        return np.array(course[1:])

    def _joined(
        self, horizon: int, rows: int, **columns: object
    ) -> Float[Tensor, "time row exogenous"]:
        exogenous = torch.empty(horizon, rows, sum(self.sizes))
        for name, part in self.unpack(exogenous)._asdict().items():
            part.numpy()[:] = columns[name]
        return exogenous
