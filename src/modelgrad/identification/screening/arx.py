"""Quick linear models, against which a log's rows are checked."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

Signal = Float[np.ndarray, " row"]
Mask = Bool[np.ndarray, " row"]
Signals = Float[np.ndarray, "_ row"]
Rows = Int[np.ndarray, " _"]
Some = Float[np.ndarray, " _"]
Matrix = Float[np.ndarray, "_ _"]

# The lags between two edges share a weight, so that a few weights reach past a dead time.
EDGES = np.array([0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32])
COMPONENTS, MOST_ROWS, ROWS_PER_WEIGHT = 4, 6000, 4
# In standard units: a miss that means nothing, and the ridge for signals that never move.
FLOOR, RIDGE = 1e-3, 1e-10


def components(columns: Signals) -> Signals:
    """The columns in standard units or, if they are many, their first principal components."""
    sample = columns[:, :: 1 + columns.shape[1] // MOST_ROWS]
    centre, spread = sample.mean(1, keepdims=True), columns.std(1, keepdims=True)
    gain = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
    axes = np.eye(len(columns))
    if len(columns) > COMPONENTS:
        standard = (sample - centre) * gain
        axes = np.linalg.eigh(standard @ standard.T)[1][:, -COMPONENTS:]
    return (axes * gain).T @ columns - (axes * gain).T @ centre


@dataclass(frozen=True)
class Lags:
    """How a model looks back in a log, without looking past the start of an episode or a hole."""

    # One column for each weight, which spreads it over its lags, from lag 1 on.
    basis: Float[np.ndarray, "lag weight"]
    # The number of unbroken rows before each.
    age: Int[np.ndarray, " row"]

    @classmethod
    def of(cls, starts: Mask, lost: Mask) -> Self:
        rows = np.arange(len(starts))
        age = rows - np.maximum.accumulate(rows * (starts | lost | np.roll(lost, 1)))
        edges = EDGES[: max(np.searchsorted(EDGES, np.median(age[~lost]) / 4, "right"), 3)]
        return cls(np.repeat(np.eye(len(edges) - 1), np.diff(edges), 0) / np.diff(edges), age)

    @property
    def usable(self) -> Mask:
        return self.age >= len(self.basis)

    def suffice(self, signals: int) -> bool:
        return bool(self.usable.sum() > ROWS_PER_WEIGHT * signals * self.basis.shape[1])

    def sample(self, *groups: Mask) -> Rows:
        """Rows to fit to: some from all over the log, and as many from each group."""
        found = [np.flatnonzero(rows & self.usable) for rows in (self.usable, *groups)]
        return np.unique(np.hstack([rows[:: 1 + len(rows) // MOST_ROWS] for rows in found]))

    def earlier(self, rows: Rows) -> Int[np.ndarray, "some lag"]:
        return rows[:, None] - np.minimum(1 + np.arange(len(self.basis)), self.age[rows, None])

    def past(self, signals: Signals, rows: Rows) -> Matrix:
        """The regressors of some rows. The last is the constant."""
        earlier = self.earlier(rows)
        return np.hstack(
            [*(each[earlier] @ self.basis for each in signals), np.ones((len(rows), 1))]
        )


def _gram(past: Matrix) -> Matrix:
    return past.T @ past + RIDGE * len(past) * np.eye(past.shape[1])


def solve(past: Matrix, targets: np.ndarray) -> np.ndarray:
    return np.linalg.solve(_gram(past), past.T @ targets)


def leverage(past: Matrix, some: Matrix) -> Some:
    """How much of each of some rows' fit comes from that row itself."""
    return (some.T * np.linalg.solve(_gram(past), some.T)).sum(0)


def misses(past: Matrix, targets: Matrix) -> Matrix:
    return targets - past @ solve(past, targets)


def deviance(variances: Float[np.ndarray, " signal"], rows: int) -> float:
    """Minus twice the log-likelihood of misses with these variances, less a constant."""
    return float(rows * np.log(variances + FLOOR**2).sum())
