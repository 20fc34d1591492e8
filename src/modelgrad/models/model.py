"""A learned model of a system, with the data that it was learned from."""

import copy
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from modelgrad.data.replay import Replay
from modelgrad.data.scaling import Scaling
from modelgrad.data.trajectories import Signals, Trajectories
from modelgrad.models.dynamics import Architecture, Dynamics
from modelgrad.models.feedforward import FeedForward
from modelgrad.models.outcomes import Column, Outcomes
from modelgrad.models.recurrent import Recurrent
from modelgrad.storage import PathLike

if TYPE_CHECKING:
    from modelgrad.models.environment import ModelEnv, Reward
    from modelgrad.models.trust import Trust


class Model(nn.Module):
    """Ensembles for the next state, the reward and the end of an episode."""

    def __init__(
        self, data: Trajectories, architecture: Architecture, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.data, self.architecture, self.scaling = data, architecture, Scaling.of(data)
        cell = FeedForward if architecture.kind == "mlp" else Recurrent
        self.dynamics: Dynamics = cell(data.signals, architecture, generator)
        self.outcomes = Outcomes(data.signals, architecture, generator)
        # The settings that made it, and its errors as fitting went on.
        self.settings: dict[str, Any] = {}
        self.metrics: list[dict[str, Any]] = []

    def __repr__(self) -> str:
        return f"Model(kind={self.kind!r}, data={self.data})"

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
    def trust(self) -> "Trust":
        """The verdict on how far this model can be trusted, with its reasons."""
        from modelgrad.models.trust import judge

        return judge(self)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write a run folder, with its report, that `modelgrad.load` opens."""
        from modelgrad.runs import save

        save(self, path, overwrite)

    def as_env(self, reward: "Reward | None" = None, max_steps: int | None = None) -> "ModelEnv":
        """This model as a Gymnasium environment. `reward(obs, action, next_obs)` replaces the
        learned reward, which is 0 for a log that has none."""
        from modelgrad.models.environment import ModelEnv

        return ModelEnv(self, reward, max_steps)

    def snapshot(self, device: torch.device | str = "cpu") -> Self:
        """A copy that further learning leaves alone. What learning never edits is shared."""
        shared = [self.data, self.scaling, *self.metrics]
        return copy.deepcopy(self, {id(each): each for each in shared}).to(device)

    def holders(self) -> Int[np.ndarray, " row"]:
        """For each row, the member that never learns from it; -1 if they all do.

        Each member holds out its own stretches, so no data is lost to validation, and no two
        members learn from the same data.
        """
        members = self.architecture.members
        fold = np.arange(len(self.data.states)) // self.architecture.stretch % (2 * members)
        return np.where(fold % 2, fold // 2, -1)

    def replay(self) -> Replay:
        return Replay(self.data, self.scaling, self.holders(), self.dynamics.change.device)

    def rewards(
        self,
        states: Float[Tensor, "time+1 row state"],
        actions: Float[Tensor, "time row action"],
        disturbances: Float[Tensor, "time row disturbance"],
    ) -> Column:
        """The predicted reward of each step, all in standard units."""
        change = self.dynamics.relative(states[1:] - states[:-1])
        return self.outcomes.reward(states[:-1], actions, disturbances, change)
