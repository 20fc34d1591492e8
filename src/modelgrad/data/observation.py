"""The one description of what a controller observes, and in which order."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import Space
from jaxtyping import Float
from torch import Tensor

from modelgrad.data.scaling import Scale, Scaling
from modelgrad.data.signals import LOGGED_ROLES, Column, Signals
from modelgrad.envs.spaces import flat_vectors

# A stretch of the preview is this share of its distance long, so the far future is coarse.
POOLING = 0.4


class Seen(NamedTuple):
    """The parts of what a policy reads."""

    states: Float[Tensor, "*row state"]
    known: Float[Tensor, "*row known"]
    set_points: Float[Tensor, "*row tracked"]
    # For each stretch of the coming rows: how far the last two will then be from what they are.
    preview: Float[Tensor, "*row preview"]

    def joined(self) -> Float[Tensor, "*row observation"]:
        return torch.cat(self, -1)


class ObservationLayout:
    """The states, the disturbances, the schedules, and a set point for each state in `track`.

    The caller adds `preview` coming rows of all but the states, which are pooled for the policy.
    """

    def __init__(
        self,
        signals: Signals,
        track: Sequence[str] = (),
        preview: int = 0,
        pooling: float = POOLING,
    ) -> None:
        self.signals, self.tracked = signals, [signals.states.index(name) for name in track]
        parts = {role: getattr(signals, role) for role in LOGGED_ROLES if role != "actions"}
        parts["set points"] = tuple(f"{name} set point" for name in track)
        self.names: tuple[str, ...] = sum(parts.values(), ())
        self.preview, self.previewed, edges = preview, self.names[len(signals.states) :], [0]
        while edges[-1] < preview:
            edges.append(min(edges[-1] + max(1, round(pooling * edges[-1])), preview))
        self.stretches = list(pairwise(edges))
        self.sizes = [len(signals.states), len(signals.known), len(track)]
        self.sizes.append(len(self.stretches) * len(self.previewed))
        # With nothing added, an environment's observation is taken as the environment gives it.
        self.native = signals.interface is not None and not track
        self.columns = [Column(name, role) for role, names in parts.items() for name in names]
        self.space: Space = flat_vectors(len(self.names))
        if signals.interface and self.native:
            self.columns, self.space = (
                signals.columns("states"),
                signals.interface.observation_space,
            )

    def spread(self, states: np.ndarray, known: np.ndarray) -> Float[np.ndarray, "*row column"]:
        """Something known of each column, laid out so that a set point has its state's."""
        return np.concatenate([states, known, states[..., self.tracked]], -1)

    def scale(self, scaling: Scaling) -> Scale:
        parts = zip(vars(scaling.states).values(), vars(scaling.known).values(), strict=True)
        return Scale(*(self.spread(*pair) for pair in parts))

    def steady(
        self, states: Tensor, known: Tensor, set_points: Tensor
    ) -> Float[Tensor, "*row observation"]:
        """An observation after which nothing is expected to change."""
        return Seen(
            states, known, set_points, states.new_zeros(*states.shape[:-1], self.sizes[3])
        ).joined()

    def split(self, observation: Float[Tensor, "*row observation"]) -> Seen:
        return Seen(*observation.split(self.sizes, -1))

    def pool(self, course: Float[Tensor, "coming row column"]) -> Float[Tensor, "time row preview"]:
        """The preview at each time that has all its coming rows in this course."""
        steps, totals = len(course) - self.preview, course.cumsum(0)
        means = [
            (totals[end : end + steps] - totals[start : start + steps]) / (end - start)
            - course[:steps]
            for start, end in self.stretches
        ]
        return torch.cat([course[:steps, :, :0], *means], -1)
