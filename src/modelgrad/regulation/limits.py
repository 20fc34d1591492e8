"""Limits on the states, drawn in by a margin, and how set points bear on them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from modelgrad.models.ensemble import Ensemble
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
    slide: Float[np.ndarray, "known limit"]
    gauge: Float[np.ndarray, "measured+1 headroom"]


class Limits:
    """In standard units, and infinite where there is none. Those that move are at their means."""

    def __init__(self, task: Task, plant: Plant, model: Ensemble) -> None:
        self.tracked, self.plant, self.moving = task.tracked, plant, task.moving
        scale, known = model.scaling.states, model.scaling.known
        unit = np.where(scale.unit > 0, scale.unit, 1)
        limits = (task.limits - scale.centre) / unit
        named = task.limit_sources[:, None] == np.arange(len(known.unit))[:, None]
        # What each known column adds to each limit.
        self.slide: Float[np.ndarray, "2 known state"] = named * known.unit[:, None] / unit
        self.given: Float[np.ndarray, "2 state"] = limits
        margins = (
            RECIPE.regulator.margin * plant.widths * ~task.moving
            + RECIPE.regulator.margin_noise * plant.noise
        )
        inward = np.minimum(margins, (limits[1] - limits[0]) / 4) * [[1], [-1]]
        # The regulator aims a whole margin inside each limit, and pays from half a margin on.
        self.aims: Float[np.ndarray, "2 state"] = limits + inward
        self.tolerated: Float[np.ndarray, "2 state"] = limits + inward / 2
        shifts = known.standardize(model.data.known) @ self.slide
        for low, high in (
            self.aims + np.stack([shifts[0].max(0), shifts[1].min(0)]),
            self.aims + np.stack([shifts[0].min(0), shifts[1].max(0)]),
        ):  # at their tightest if that can be, or else at their widest
            if (kept := ((low <= plant.states) & (plant.states <= high)).all(1)).any():
                break
        self.attainable = bool(kept.any())
        # The operating points that keep the limits, or all of them if none does.
        self.allowed: Bool[np.ndarray, " point"] = kept if self.attainable else ~kept

    def retreat(self, amounts: Float[np.ndarray, "2 state"]) -> None:
        """Aim further inside each limit, but not past the middle between two."""
        room = (self.aims[1] - self.aims[0]) / 3
        self.aims = self.aims + np.minimum(amounts, room) * [[1], [-1]]

    @property
    def offered(self) -> Float[np.ndarray, "2 tracked"]:
        """The set points that the model can vouch for, the rig can hold, and the limits allow."""
        plant, others = self.plant, np.delete(np.arange(len(self.aims.T)), self.tracked)
        # A tracked state's own limit cuts its range exactly. Another's rules out operating points.
        kept = ((self.aims[0] <= plant.states) & (plant.states <= self.aims[1]))[:, others].all(1)
        rests = plant.states[kept if kept.any() else ~kept]
        ends = (
            np.stack([rests.min(0), rests.max(0)])
            if plant.settles or not kept.all()
            else plant.vouched
        )
        return ends.clip(*plant.vouched).clip(*self.aims)[:, self.tracked]

    def guards(self) -> Guards:
        """What the model vouches for comes first. The tracked states' limits come last, to win."""
        plant, size = self.plant, self.aims.shape[1]
        vouched = np.where(np.isin(range(size), self.tracked), plant.vouched, [[-np.inf], [np.inf]])
        sides = np.vstack([-np.eye(size), np.eye(size)] * 2)
        edges = (np.stack([vouched, self.aims]) * [[-1], [1]]).ravel()
        slopes = sides @ plant.at_rest(self.tracked)[:-1, :size].T
        steepness = np.linalg.norm(slopes, axis=1, keepdims=True)
        kept = np.flatnonzero(np.isfinite(edges) & (steepness[:, 0] > LEAST_SLOPE))
        kept = kept[
            np.argsort(np.isin(kept % size, self.tracked) & (kept >= 2 * size), kind="stable")
        ]
        ends = self.offered + np.outer([-0.1, 0.1], plant.spans[self.tracked])
        slides = np.hstack([-self.slide[0], self.slide[1]])
        # A tracked state's fixed limit needs no headroom: it is met by cutting the set point back.
        gauged = np.isfinite(self.aims) & (self.moving | ~np.isin(range(size), self.tracked))
        widest = np.where(self.moving, [[-np.inf], [np.inf]], self.aims)
        lowest, highest = ends.clip(*plant.vouched[:, self.tracked]).clip(*widest[:, self.tracked])
        return Guards(
            sides[kept].T,
            edges[kept],
            slopes[kept, :, None],
            (slopes[kept] / steepness[kept] ** 2)[:, None],
            lowest,
            highest,
            np.hstack([0 * slides, slides])[:, kept],
            np.vstack([-sides[: 2 * size].T, slides, edges[2 * size :]])[:, gauged.ravel()],
        )
