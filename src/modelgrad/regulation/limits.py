"""Limits on the states, drawn in by a margin, and how set points bear on them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from modelgrad.data.scaling import Scale
from modelgrad.recipe import RECIPE
from modelgrad.regulation.plant import Plant
from modelgrad.regulation.task import Task

# A limited state that follows the set points less than this is left to the network alone.
LEAST_SLOPE = 0.2


class Guards(NamedTuple):
    """The limits as a `Regulator` holds them."""

    side: Float[np.ndarray, "state limit"]
    edge: Float[np.ndarray, " limit"]
    slope: Float[np.ndarray, "limit tracked 1"]
    retreat: Float[np.ndarray, "limit 1 tracked"]
    lowest: Float[np.ndarray, " tracked"]
    highest: Float[np.ndarray, " tracked"]


class Limits:
    """In standard units, and infinite where there is none."""

    def __init__(self, task: Task, plant: Plant, scale: Scale) -> None:
        self.tracked, self.plant = task.tracked, plant
        limits = (task.limits - scale.centre) / np.where(scale.unit > 0, scale.unit, 1)
        margins = (
            RECIPE.regulator.margin * plant.widths + RECIPE.regulator.margin_noise * plant.noise
        )
        inward = np.outer([1, -1], np.minimum(margins, (limits[1] - limits[0]) / 4))
        # The regulator aims a whole margin inside each limit, and pays from half a margin on.
        self.aims: Float[np.ndarray, "2 state"] = limits + inward
        self.tolerated: Float[np.ndarray, "2 state"] = limits + inward / 2
        kept = ((self.aims[0] <= plant.states) & (plant.states <= self.aims[1])).all(1)
        self.attainable = bool(kept.any())
        # The operating points that keep the limits, or all of them if none does.
        self.allowed: Bool[np.ndarray, " point"] = kept if self.attainable else ~kept

    def guards(self) -> Guards:
        """The tracked states' own limits come last, and so win."""
        plant, size = self.plant, self.aims.shape[1]
        sides, edges = np.vstack([-np.eye(size), np.eye(size)]), (self.aims * [[-1], [1]]).ravel()
        slopes = sides @ plant.at_rest(self.tracked)[:, :size].T
        steepness = np.linalg.norm(slopes, axis=1, keepdims=True)
        kept = np.flatnonzero(np.isfinite(edges) & (steepness[:, 0] > LEAST_SLOPE))
        kept = kept[np.argsort(np.isin(kept % size, self.tracked), kind="stable")]
        rests = plant.states[self.allowed]
        ends = np.stack([rests.min(0), rests.max(0)]) + np.outer([-0.1, 0.1], plant.spans)
        return Guards(
            sides[kept].T,
            edges[kept],
            slopes[kept, :, None],
            (slopes[kept] / steepness[kept] ** 2)[:, None],
            *ends.clip(*self.aims)[:, self.tracked],
        )
