"""The networks of a learned model, with the data and the units that they work in."""

import copy
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from modelgrad.data.replay import Replay
from modelgrad.data.scaling import Scaling
from modelgrad.data.signals import Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.models.dynamics import Dynamics
from modelgrad.models.outcomes import Outcomes, PerStep
from modelgrad.models.recurrent import Recurrent
from modelgrad.recipe import RECIPE


class Ensemble(nn.Module):
    """Each member predicts the next state, the reward and the end of an episode."""

    residuals: Float[Tensor, "lag state source"]

    def __init__(self, data: Trajectories, dynamics: Dynamics, generator: torch.Generator) -> None:
        super().__init__()
        self.data, self.scaling, self.architecture = data, Scaling.of(data), dynamics.architecture
        self.dynamics, self.outcomes = (
            dynamics,
            Outcomes(data.signals, self.architecture, generator),
        )
        self.rivals: Recurrent | None = None
        if count := self.architecture.rivals:
            self.rivals = Recurrent(
                data.signals, replace(self.architecture, members=count), generator
            )
            # Correlations of the one-step errors with their own past and with each input's.
            shape = RECIPE.log.residual_lags, dynamics.state_size, 1 + sum(dynamics.input_sizes)
            self.register_buffer("residuals", torch.zeros(shape))

    @property
    def kind(self) -> str:
        return self.architecture.kind

    @property
    def signals(self) -> Signals:
        return self.data.signals

    @property
    def reward_varies(self) -> bool:
        return bool(self.scaling.rewards.unit[0] > 0)

    @property
    def terminates(self) -> bool:
        return bool(self.data.terminated.any())

    @property
    def settling(self) -> int:
        """Rows that the system takes to settle after a step, or if it is unstable, to run away."""
        return self.architecture.settling or self.architecture.stretch

    def snapshot(self, device: torch.device | str = "cpu") -> Self:
        """A copy that further learning leaves alone. What learning never edits is shared."""
        shared = [self.data, self.scaling]
        return copy.deepcopy(self, {id(each): each for each in shared}).to(device)

    def plausible(self) -> Self:
        """The models that the data cannot rule out, as an ensemble that shares all else."""
        if self.rivals is None:
            return self
        other = copy.copy(self)
        other._modules = {**self._modules, "dynamics": self.rivals}
        other.architecture = replace(self.architecture, members=self.architecture.rivals)
        return other

    def holders(self) -> Int[np.ndarray, " row"]:
        """For each row, the member that never learns from it; -1 if they all do."""
        shape = self.architecture
        folds = holders(len(self.data.states), shape.members, shape.stretch)
        return np.where(folds > 0, -1, folds) if shape.rivals else folds

    def replay(self) -> Replay:
        return Replay(self.data, self.scaling, self.holders(), self.dynamics.change.device)

    def rewards(
        self,
        states: Float[Tensor, "visited row state"],
        actions: Float[Tensor, "time row action"],
        disturbances: Float[Tensor, "time row disturbance"],
    ) -> PerStep:
        """The predicted reward of each step between the states, all in standard units."""
        change = self.dynamics.relative(states[1:] - states[:-1])
        outcomes = self.outcomes
        rewards = outcomes.reward(states[:-1], actions, disturbances, change)
        if not outcomes.jumps:
            return rewards
        return torch.lerp(
            rewards, outcomes.last_reward(states[1:]), outcomes.end_chance(states[1:])
        )


def holders(rows: int, members: int, stretch: int) -> Int[np.ndarray, " row"]:
    """Each member holds out its own stretches, so no data is lost to validation, and no two members
    learn from the same data."""
    fold = np.arange(rows) // stretch % (2 * members)
    return np.where(fold % 2, fold // 2, -1)
