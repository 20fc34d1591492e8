"""The one description of what a controller observes, and in which order."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import Space
from jaxtyping import Float
from torch import Tensor

from modelgrad.data.scaling import Scale, Scaling
from modelgrad.data.signals import Column, Signals
from modelgrad.envs.spaces import flat_vectors


class ObservationLayout:
    """The states, then the disturbances, then a set point for each state in `track`."""

    def __init__(self, signals: Signals, track: Sequence[str] = ()) -> None:
        self.signals, self.tracked = signals, [signals.states.index(name) for name in track]
        parts = {"states": signals.states, "disturbances": signals.disturbances}
        parts["set points"] = tuple(f"{name} set point" for name in track)
        self.names, self.sizes = sum(parts.values(), ()), [len(each) for each in parts.values()]
        # With nothing added, an environment's observation is taken as the environment gives it.
        self.native = signals.interface is not None and not track
        self.columns = [Column(name, role) for role, names in parts.items() for name in names]
        self.space: Space = flat_vectors(len(self.names))
        if signals.interface and self.native:
            self.columns, self.space = (
                signals.columns("states"),
                signals.interface.observation_space,
            )

    def spread(
        self, states: np.ndarray, disturbances: np.ndarray
    ) -> Float[np.ndarray, "*row observation"]:
        """Something known of each column, laid out so that a set point has its state's."""
        return np.concatenate([states, disturbances, states[..., self.tracked]], -1)

    def scale(self, scaling: Scaling) -> Scale:
        parts = zip(vars(scaling.states).values(), vars(scaling.disturbances).values(), strict=True)
        return Scale(*(self.spread(*pair) for pair in parts))

    def join(
        self, states: Tensor, disturbances: Tensor, set_points: Tensor
    ) -> Float[Tensor, "*row observation"]:
        return torch.cat([states, disturbances, set_points], -1)

    def split(self, observation: Float[Tensor, "*row observation"]) -> Sequence[Tensor]:
        """The inverse of `join`."""
        return observation.split(self.sizes, -1)
