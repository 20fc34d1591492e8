"""The disturbances and schedules of imagined rollouts, and what a forecast makes of them."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from modelgrad.data.replay import Replay
from modelgrad.models.ensemble import Ensemble
from modelgrad.recipe import RECIPE
from modelgrad.regulation.limits import Limits
from modelgrad.regulation.task import Task

Course = Float[np.ndarray, "time row known"]


class Forecaster:
    """In standard units."""

    def __init__(self, model: Ensemble, replay: Replay, task: Task, limits: Limits) -> None:
        scale, known = model.scaling.known, model.data.known
        self.table, self.replay, self.layout = scale.standardize(known), replay, task.layout
        self.is_schedule = np.arange(len(scale.unit)) >= len(model.signals.disturbances)
        self.is_limit = limits.slide.any((0, 2))
        # A limit varies by a share of its state's range, and never so far that two cross.
        room = np.minimum(
            RECIPE.ahead.limit_shift * limits.plant.widths, np.ptp(limits.given, axis=0) / 8
        )
        moves = (limits.slide / room.clip(1e-9)).max((0, 2)).clip(1e-9)
        self.shift = np.where(self.is_limit, 1 / moves, RECIPE.ahead.shift) * (scale.unit > 0)
        # What was never negative stays so.
        self.floor = np.where(known.min(0) >= 0, scale.standardize(known.min(0) / 2), -np.inf)

    def logged(
        self, rows: Int[np.ndarray, "*time row"], steps: int, speed: np.ndarray | float = 1
    ) -> Course:
        """The log from these rows on. At an episode's end, it turns back."""
        first, last = self.replay.first_rows[rows], self.replay.last_rows[rows]
        gone, span = (
            rows - first + (np.arange(steps)[:, None] * speed).astype(int),
            np.maximum(last - first, 1),
        )
        return self.table[np.maximum(last - abs(gone % (2 * span) - span), first)]

    def varied(
        self, rows: Int[np.ndarray, " row"], steps: int, random: np.random.Generator
    ) -> Course:
        """Weather that the log never had, and schedules that are pieced together from it anew."""
        course, count = self.logged(rows, steps), len(rows)
        cuts = (
            random.random((steps, count)) < random.uniform(0, 2, count) * RECIPE.ahead.cuts / steps
        )
        pieces, each = cuts.cumsum(0), np.arange(count)
        speed = np.exp(random.normal(0, RECIPE.ahead.tempo, count))
        # The ends of a band belong together.
        alone = np.diag(self.is_schedule & ~self.is_limit)
        for columns in (self.is_schedule & self.is_limit, *alone[alone.any(1)]):
            sources = random.choice(self.replay.step_rows, (pieces.max() + 1, count))
            course[..., columns] = self.logged(sources[pieces, each], steps, speed)[..., columns]
        shifts = random.normal(0, self.shift, (pieces.max() + 1, count, len(self.shift))).clip(
            -2 * self.shift, 2 * self.shift
        )
        course += np.where(self.is_schedule, shifts[pieces, each], shifts[0])
        course, kind = np.maximum(course, self.floor), random.random((count, 1))
        course = np.where(kind < RECIPE.ahead.as_logged, self.logged(rows, steps), course)
        # Else a policy could live off the rhythm of its schedules, and swing once they rest.
        held = course[0] * np.where(self.is_schedule, random.random(course[0].shape), 1)
        return np.where(kind > 1 - RECIPE.ahead.held, held, course)

    def preview(
        self,
        course: Float[np.ndarray, "coming row column"],
        random: np.random.Generator | None = None,
    ) -> Float[Tensor, "time row preview"]:
        """Given chance, forecasts of disturbances drift off with distance, and some are short."""
        layout, (steps, rows, columns) = self.layout, course.shape
        if random is None or not layout.preview:
            return layout.pool(torch.from_numpy(course).float())
        sizes = np.pad(~self.is_schedule, (0, columns - len(self.is_schedule))) * random.random(
            (rows, 1)
        )
        errors = RECIPE.ahead.forecast_error / layout.preview**0.5 * sizes
        drifts = (errors * random.standard_normal(course.shape)).cumsum(0)
        pooled = layout.pool(torch.from_numpy(course + drifts).float())
        stretches = pooled.view(steps - layout.preview, rows, -1, columns)
        for row in np.flatnonzero(random.random(rows) < RECIPE.ahead.short):
            given = random.integers(len(layout.stretches)) * random.integers(2)
            stretches[:, row, given:] = stretches[:, row, given - 1, None].clone() if given else 0
        return pooled
