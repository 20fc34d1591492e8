"""What befalls a regulator in imagination: set points, disturbances, and a rig unlike its model."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from modelgrad.controllers.rig.survey import Survey
from modelgrad.controllers.rig.task import Task
from modelgrad.controllers.world import Scene
from modelgrad.data.replay import Replay

# The most that an action's gain is off by, as a factor.
GAIN_ERROR = 1.4
# The usual size of a load, as a share of an action's range.
LOAD = 0.05
# The shares of rollouts with a whole step of extra delay, with a start in the midst of the log's
# motion, and with a regulator that is switched on and not handed over to.
LATE, MOVING, FRESH = 0.25, 0.15, 0.3
QUIET = 0.25


class Script(NamedTuple):
    """The columns of a scene's script."""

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
    # 0 where the regulator starts with an empty memory.
    handed_over: Float[Tensor, "*row 1"]


class Author:
    """Writes scenes for one rig and one task."""

    def __init__(
        self, replay: Replay, task: Task, survey: Survey, allowed: Bool[np.ndarray, " point"]
    ) -> None:
        """Few rollouts start from operating points that the limits do not allow."""
        odds = np.where(allowed, 1, 0.05)
        self.odds = odds / odds.sum()
        self.replay, self.task, self.survey = replay, task, survey
        self.states, self.actions = survey.states.shape[1], survey.actions.shape[1]
        tracked, disturbances = len(task.tracked), len(replay.data.signals.disturbances)
        self.sizes = [self.states, disturbances, tracked, tracked, disturbances]
        self.sizes += [self.actions] * 4 + [1]

    def unpack(self, script: Float[Tensor, "*row cue"]) -> Script:
        return Script(*script.split(self.sizes, -1))

    def draw(self, rows: int, horizon: int, before: int, random: np.random.Generator) -> Scene:
        """Each rollout begins with a change of set point. Later comes another, or a load."""
        survey, shape = self.survey, (rows, self.actions)

        def chance(share: float) -> np.ndarray:
            return random.random((rows, 1)) < share

        points = random.choice(len(self.odds), rows, p=self.odds)
        resting = ~chance(MOVING) & survey.settles
        past = self._past(points, before, resting)
        window = self.replay.unpack(past.cpu())
        state, action = window.states[-1].numpy(), window.actions[-2].numpy()
        ahead = self.replay.window(survey.rows[points], 0, horizon).disturbances.cpu().numpy()

        now = state[:, self.task.tracked]
        first = self._set_points(now, random)
        second, loaded, fresh = self._set_points(first, random), chance(0.5), chance(FRESH)
        when = horizon * (random.uniform(0.35, 0.6, (rows, 1)) + chance(QUIET))
        later = np.arange(horizon + 1)[:, None, None] >= when
        set_points = np.where(later & ~loaded, second, first)

        gain = GAIN_ERROR ** np.cos(np.pi * random.random(shape))
        load = LOAD * np.ptp(survey.bounds, axis=0) * random.standard_normal(shape)
        # A slow rig's dead time may be off by more than the one step that `late` can add.
        lag = max(0, 0.1 * survey.pace - 1) * random.random(shape) * chance(0.5)
        script = self._joined(
            horizon,
            rows,
            noise=survey.noise * random.standard_normal((horizon, rows, self.states)),
            coming=ahead[1:],
            set_points=set_points[1:],
            targets=self._paced(now, set_points[:-1]),
            disturbances=ahead[:-1],
            late=np.where(chance(LATE), 1, random.random(shape) * chance(LATE)),
            speed=1 / (1 + lag),
            gain=gain,
            load=(1 - gain) * action + load * (later & loaded | fresh)[1:],
            handed_over=~fresh,
        )
        return Scene(past, script.to(past.device))

    def step_test(
        self,
        point: int,
        set_points: Float[np.ndarray, "time tracked"],
        gains: Float[np.ndarray, "row 1"],
        late: Float[np.ndarray, "row 1"],
        before: int,
    ) -> Scene:
        """A scene without chance: from one operating point, with its disturbances held."""
        points = np.full(len(gains), point)
        past = self._past(points, before, np.ones_like(gains, bool))
        held = self.replay.unpack(past.cpu()).disturbances[-1].numpy()
        script = self._joined(
            len(set_points),
            len(gains),
            noise=0,
            coming=held,
            set_points=set_points[:, None],
            targets=set_points[:, None],
            disturbances=held,
            late=late,
            speed=1,
            gain=gains,
            load=(1 - gains) * self.survey.actions[point],
            handed_over=1,
        )
        return Scene(past, script.to(past.device))

    def _past(
        self, points: Int[np.ndarray, " row"], before: int, resting: np.ndarray
    ) -> Float[Tensor, "history row column"]:
        """The log up to each point's row or, where `resting`, a long stay at that point."""
        past = self.replay.packed(self.survey.rows[points], before, 0)
        window, stays = self.replay.unpack(past), torch.from_numpy(resting[:, 0])
        for part, value in (
            (window.states, past.new_tensor(self.survey.states[points])),
            (window.actions, past.new_tensor(self.survey.actions[points])),
            (window.disturbances, window.disturbances[-1].clone()),
            (window.valid, torch.ones_like(window.valid[-1])),
        ):
            part[:, stays] = value[stays]
        return past

    def _set_points(
        self, now: Float[np.ndarray, "row tracked"], random: np.random.Generator
    ) -> Float[np.ndarray, "row tracked"]:
        """Steps of all sizes toward operating points, from within the range of those."""
        rests = self.survey.states[:, self.task.tracked]
        now = now.clip(rests.min(0), rests.max(0))
        shares = np.minimum(1.15 * random.random((len(now), 1)), 1) ** 2
        return now + (random.choice(rests, len(now)) - now) * shares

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

    def _joined(self, horizon: int, rows: int, **columns: object) -> Float[Tensor, "time row cue"]:
        script = torch.empty(horizon, rows, sum(self.sizes))
        for name, part in self.unpack(script)._asdict().items():
            part.numpy()[:] = columns[name]
        return script
