"""Levenberg-Marquardt steps, counted against a budget."""

import math
from typing import Any

import numpy as np
from jaxtyping import Bool

from modelgrad.identification.levenberg_marquardt import Fit, Signs, refine
from modelgrad.identification.sensitivity import Cell
from modelgrad.identification.shooting import Segments
from modelgrad.recipe import RECIPE

# A Gauss-Newton step costs the square of the weights for each error. Larger cells take none.
MOST_WEIGHTS = 800
# The share of a fit's work that one cell may take on one batch.
MOST_AT_ONCE = 0.05


class Budget:
    """`updates` steps if given, or else this share of the recipe's work."""

    def __init__(self, rows: int, signs: Signs, updates: int | None, share: float = 1.0) -> None:
        self.rows, self.signs, self.steps = rows, signs, 0
        self._updates, self._work, self._allowed = updates, 0.0, share * RECIPE.log.work

    @property
    def spent(self) -> float:
        return self.steps / self._updates if self._updates else self._work / self._allowed

    def refine(
        self,
        cell: Cell,
        segments: Segments,
        counted: Bool[np.ndarray, "run kept"],
        steps: int,
        penalty: float,
        **options: Any,
    ) -> Fit:
        weights = len(cell.weights)
        if weights > MOST_WEIGHTS or not counted.any():
            return Fit(cell, 0, 0.0)
        moves = math.prod(segments.arrived.shape[:2]) * (weights * len(cell.stride) ** 2 + 2000)
        work = 2 * segments.real.size * weights**2 + weights**3 + 8 * moves
        steps = min(steps, max(int(MOST_AT_ONCE * RECIPE.log.work / work), 2))
        fit = refine(cell, segments, counted, steps, penalty / self.rows, self.signs, **options)
        self.steps, self._work = self.steps + fit.steps, self._work + fit.steps * work
        return fit


def room_for_units(cell: Cell) -> int:
    """How many more hidden units Gauss-Newton steps could fit."""
    return (MOST_WEIGHTS - len(cell.weights)) // sum(cell.parts[1].shape)
