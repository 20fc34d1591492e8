"""Fitting cells to a log, each without its member's stretches, and scoring them on those."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from modelgrad.data.replay import Replay
from modelgrad.identification.budget import Budget
from modelgrad.identification.levenberg_marquardt import EXACT
from modelgrad.identification.sensitivity import Cell
from modelgrad.identification.shooting import Errors, Segments
from modelgrad.recipe import RECIPE

# The fewest runs that a batch is split into.
FEWEST_RUNS = 12
# A short log is covered by overlapping runs at most this many times.
OVERLAP = 4
FEWEST_SCORED = 32
# A small difference in standard units, and the share of an unstable rig's runs in which it grows.
NUDGE, UNSTABLE_SHARE = 1e-3, 0.2
SLOWEST_RUNAWAY = 100


class Spans(NamedTuple):
    """The rig's time scales, in rows."""

    # What the observer reads, and the longest dead time that may come before it.
    history: int
    delay: int
    # The free runs to train on, and the longer ones to score, in which slow drift shows.
    horizon: int
    reach: int
    # How many poles are so slow that the whole log cannot tell them from an integrator.
    integrators: int
    # What an observer needs before its one-step errors count.
    warm_up: int


@dataclass(frozen=True, eq=False)
class Candidate:
    """One structure, fitted for the first few members."""

    cells: Sequence[Cell]
    # The logarithm of the held-out error, with the members' disagreement. 0.05 more is 5% worse.
    score: float
    penalty: float

    @property
    def cell(self) -> Cell:
        return self.cells[0]


class CrossValidation:
    def __init__(
        self,
        replay: Replay,
        spans: Spans,
        budget: Budget,
        random: np.random.Generator,
        show: Callable[..., None],
    ) -> None:
        self.replay, self.spans, self.budget, self.random = replay, spans, budget, random
        self._show = show
        # Each candidate that was the best so far, as a point of the training curves.
        self.metrics: list[dict] = []
        self._rows = replay.recalling_rows(spans.history + spans.delay)
        scored = max(FEWEST_SCORED, 6 * min(RECIPE.log.batch, replay.data.steps) // spans.reach)
        self._scored = replay.spread_rows(spans.history + spans.delay, scored)
        self._tests: dict[tuple, Segments] = {}

    @property
    def log_is_short(self) -> bool:
        return self.replay.data.steps < RECIPE.log.batch

    def batch(
        self, delays: Sequence[int], size: int = 1, horizon: int | None = None, even: bool = False
    ) -> Segments:
        """Runs from rows all over the log: random ones, or with `even` always the same."""
        data, history, horizon = self.replay.data, self.spans.history, horizon or self.spans.horizon
        runs = max(
            size * RECIPE.log.batch // (horizon + history // 2), FEWEST_RUNS * (1 + (size > 1))
        )
        runs = min(runs, max(OVERLAP * data.steps // horizon, 2 * FEWEST_RUNS))
        places = (np.arange(runs) + (0.5 if even else self.random.random(runs))) / runs
        rows = self._rows[(places * len(self._rows)).astype(int)]
        if self.log_is_short:  # it cannot spare its first rows
            rows[0] = self.replay.step_rows[history // 4]
        kept = math.ceil(min(size * RECIPE.log.batch / data.states.shape[1], 2 * data.steps) / runs)
        return Segments.at(self.replay, rows, delays, history, horizon, kept)

    def fit(
        self,
        cell: Cell,
        member: int,
        segments: Segments,
        steps: int,
        penalty: float,
        **options: Any,
    ) -> Cell:
        counted = segments.valid & (segments.holder != member)
        return self.budget.refine(cell, segments, counted, steps, penalty, **options).cell

    def candidate(
        self, cells: Sequence[Cell], steps: int, penalty: float = 0.0, horizon: int | None = None
    ) -> Candidate:
        segments = self.batch(cells[0].delays, horizon=horizon)
        fitted = [self.fit(cell, m, segments, steps, penalty) for m, cell in enumerate(cells)]
        return self.judged(fitted, penalty)

    def judged(self, cells: Sequence[Cell], penalty: float) -> Candidate:
        held_out = self.held_out(cells)
        if not self.metrics or math.exp(2 * held_out) < self.metrics[-1]["state_held_out"]:
            seen = np.mean([self.seen(*each) for each in enumerate(cells)])
            errors = {"state_train": math.exp(2 * seen), "state_held_out": math.exp(2 * held_out)}
            place = {"stage": "fit", "update": self.budget.steps, "steps": self.replay.data.steps}
            self.metrics.append(place | errors)
        self._show(
            min(int(100 * self.budget.spent), 99), held_out=self.metrics[-1]["state_held_out"]
        )
        return Candidate(cells, self._with_doubt(held_out, cells), penalty)

    def held_out(self, cells: Sequence[Cell], history: int | None = None) -> float:
        """The logarithm of the error on the rows that each member holds out."""
        segments = self._test(cells[0].delays, history)
        owns = [segments.valid & (segments.holder == member) for member in range(len(cells))]
        scores = [
            self._score(segments.errors(c), own, segments)
            for c, own in zip(cells, owns, strict=True)
            if own.any()
        ]
        return float(np.mean(scores or [self.seen(0, cells[0])]))

    def seen(self, member: int, cell: Cell) -> float:
        """The same on the rows that the member learns from."""
        segments = self._test(cell.delays)
        return self._score(
            segments.errors(cell), segments.valid & (segments.holder != member), segments
        )

    def unexplained(self, cells: Sequence[Cell]) -> float:
        """The mean square of held-out free runs' errors, over that of holding the last value."""
        segments, squares = (
            self._test(cells[0].delays),
            np.full((2, len(cells[0].radians)), EXACT**2),
        )
        for member, cell in enumerate(cells):
            own = segments.valid & (segments.holder == member)
            errors = np.stack([segments.errors(cell), segments.real - segments.measured[:, -1:]])
            squares += np.nan_to_num(errors[:, own] ** 2, nan=1e12).sum(1)
        return float(np.exp(np.log(squares[0] / squares[1]).mean()))

    def runaway(self, cell: Cell) -> int:
        """The rows in which a small difference grows tenfold in much of the log, or 0."""
        segments = self.batch(cell.delays, horizon=SLOWEST_RUNAWAY, even=True)
        nudged = replace(segments, measured=segments.measured + NUDGE)
        gaps = np.nan_to_num(abs(nudged.errors(cell) - segments.errors(cell)), nan=1).max(2)
        grown = (np.maximum.accumulate(gaps, 1) > 10 * NUDGE).mean(0) > UNSTABLE_SHARE
        return int(segments.times[grown.argmax()] + 1) if grown.any() else 0

    def _with_doubt(self, score: float, cells: Sequence[Cell]) -> float:
        """Add the members' disagreement under inputs that did not occur together in the log.

        Held-out stretches lie between seen ones, so a cell can predict them with the wrong physics.
        """
        if len(cells) == 1 or not self.log_is_short:
            return score
        segments = self._test(cells[0].delays).shuffled()
        spread = np.std([segments.errors(cell) for cell in cells], axis=0, ddof=1)
        return float(
            np.logaddexp(2 * score, 2 * self._score(1.0 * spread, segments.valid, segments)) / 2
        )

    def _score(
        self, errors: Errors, counted: Bool[np.ndarray, "run kept"], segments: Segments
    ) -> float:
        """The error's logarithm: its mean over the states, and over runs of several lengths."""
        totals = np.einsum("rts,rt->ts", np.nan_to_num(errors**2, nan=1e12), counted)
        reach, counts = self.spans.reach, counted.sum(0)
        lengths = [reach, reach, *(reach / share for share in (4, 16, 64) if reach >= 4 * share)]
        bands = [segments.times < length for length in lengths]
        means = [totals[band].sum(0) / counts[band].sum() for band in bands if counts[band].any()]
        return float(np.log(np.add(means, EXACT**2)).mean() / 2) if means else 0.0

    def _test(self, delays: tuple[int, ...], history: int | None = None) -> Segments:
        key = delays, self.spans.history if history is None else history
        if key not in self._tests:
            self._tests = {key: Segments.at(self.replay, self._scored, *key, self.spans.reach, 200)}
        return self._tests[key]
