"""Fitting cells to a log, each without its member's stretches, and scoring them on those."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from modelgrad.data.replay import Replay
from modelgrad.models.refinement import EXACT, Signs, refine
from modelgrad.models.sensitivity import Cell
from modelgrad.models.shooting import Shots, recalling_rows, spread_rows

# Steps of free run in a batch, and the fewest runs that they are split into.
BATCH, FEWEST_RUNS = 6000, 12
# A short log is covered by overlapping runs at most this many times.
OVERLAP = 4
SCORED_RUNS = 48
# A Gauss-Newton step costs the square of the weights for each error. Larger cells take none.
MOST_WEIGHTS = 1500
# The arithmetic that one fit may use. It is counted, not timed, so that one seed gives one result.
WORK = 8e11


@dataclass(frozen=True, eq=False)
class Trial:
    """One structure, fitted for the first few members."""

    cells: Sequence[Cell]
    # The logarithm of the held-out error, so a difference of 0.05 is 5%.
    score: float
    penalty: float = 0.0


@dataclass
class Bench:
    replay: Replay
    # Rows that the observer reads, and steps of free run to train on and to score.
    history: int
    horizon: int
    reach: int
    signs: Signs
    random: np.random.Generator
    # The budget in steps, if the user gave one.
    updates: int | None
    on_trial: Callable[["Bench", Trial], None]
    steps: int = 0
    work: float = 0.0
    _tests: dict[tuple, Shots] = field(default_factory=dict)

    @property
    def spent(self) -> float:
        """The share of the budget that is used."""
        return self.steps / self.updates if self.updates else self.work / WORK

    def batch(self, delays: Sequence[int], size: float = 1, horizon: int | None = None) -> Shots:
        """Runs from random rows that are spread over the whole log."""
        data, horizon = self.replay.data, horizon or self.horizon
        runs = size * max(BATCH / (horizon + self.history / 2), FEWEST_RUNS)
        runs = math.ceil(min(runs, max(OVERLAP * data.steps / horizon, 2 * FEWEST_RUNS)))
        rows = recalling_rows(self.replay, self.history + max(delays))
        rows = rows[((np.arange(runs) + self.random.random(runs)) * len(rows) / runs).astype(int)]
        if data.steps < BATCH:  # a short log cannot spare its first rows
            rows[0] = self.replay.step_rows[self.history // 4]
        kept = math.ceil(min(size * BATCH / data.states.shape[1], 2 * data.steps) / runs)
        return Shots.at(self.replay, rows, delays, self.history, horizon, kept)

    def fit(self, cell: Cell, member: int, shots: Shots, steps: int, penalty: float = 0.0) -> Cell:
        weights = len(cell.weights)
        if weights > MOST_WEIGHTS:
            return cell
        counted = shots.valid & (shots.holder != member)
        pull = penalty / self.replay.data.steps
        cell, taken = refine(cell, shots, counted, steps, pull, self.signs)
        moves = math.prod(shots.arrived.shape[:2]) * (weights * len(cell.stride) ** 2 + 2000)
        self.steps += taken
        self.work += taken * (2 * shots.real.size * weights**2 + weights**3 + 5 * moves)
        return cell

    def trial(
        self,
        cells: Sequence[Cell],
        steps: int,
        penalty: float = 0.0,
        size: float = 1,
        horizon: int | None = None,
    ) -> Trial:
        shots = self.batch(cells[0].delays, size, horizon)
        cells = [self.fit(cell, member, shots, steps, penalty) for member, cell in enumerate(cells)]
        trial = Trial(cells, self.score(cells), penalty)
        self.on_trial(self, trial)
        return trial

    def score(self, cells: Sequence[Cell], held_out: bool = True, first: int = 0) -> float:
        """The mean logarithm of the error, over the states and over short and long runs. The cells
        are those of the members from `first` on."""
        shots = self._test(cells[0].delays)
        bands, logs = [shots.times < self.reach / share for share in (1, 1, 4, 16)], []
        for member, cell in enumerate(cells, first):
            own = shots.valid & ((shots.holder == member) == held_out)
            squares, counts = (shots.errors(cell)[0] ** 2 * own[..., None]).sum(0), own.sum(0)
            means = [squares[b].sum(0) / counts[b].sum() for b in bands if counts[b].any()]
            logs += [np.log(mean + EXACT**2).mean() / 2 for mean in means]
        return float(np.mean(logs)) if logs else math.inf

    def _test(self, delays: Sequence[int]) -> Shots:
        key = tuple(delays), self.history
        if key not in self._tests:
            rows = spread_rows(
                self.replay,
                self.history + 20,
                max(SCORED_RUNS, min(8 * BATCH, 8 * self.replay.data.steps) // self.reach),
            )
            self._tests = {key: Shots.at(self.replay, rows, delays, self.history, self.reach, 400)}
        return self._tests[key]
