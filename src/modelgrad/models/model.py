"""A learned model of a system, with the data that it was learned from."""

import copy
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor, nn

from modelgrad.data.replay import Replay
from modelgrad.data.scaling import Scaling
from modelgrad.data.trajectories import Signals, Trajectories
from modelgrad.models.dynamics import Architecture, Dynamics
from modelgrad.models.feedforward import FeedForward
from modelgrad.models.linearization import Point, StateSpace, linearize, operating_point
from modelgrad.models.outcomes import Column, Outcomes
from modelgrad.models.recurrent import Recurrent
from modelgrad.models.simulation import simulate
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
        # A log's `mlp` is a cell with no memory, so that it too is fitted to free runs.
        cell = FeedForward if architecture.kind == "mlp" and data.signals.interface else Recurrent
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
    def settling(self) -> int:
        """Rows that the system takes to settle after a step, or if it is unstable, to run away."""
        return self.architecture.settling or self.architecture.stretch

    @property
    def trust(self) -> "Trust":
        """The verdict on how far this model can be trusted, with its reasons."""
        from modelgrad.models.trust import judge

        return judge(self)

    def simulate(
        self, first_states: ArrayLike, actions: ArrayLike, disturbances: ArrayLike | None = None
    ) -> Float[np.ndarray, "time state"]:
        """Predict a log from its first rows of states and all of its inputs, in the user's units.

        The result has a row for each row of `actions`, and begins with the given states.
        `actions[t]` is applied after state t. The prediction is the median of the members' runs.
        """
        return simulate(
            self.dynamics, self.scaling, self.signals, first_states, actions, disturbances
        )

    def linearize(
        self,
        states: Point = None,
        actions: Point = None,
        disturbances: Point = None,
        member: int | None = None,
    ) -> StateSpace:
        """A, B, C, D in discrete time, for deviations from an operating point in the user's units.

        The point is the data's mean, except where given as a list or by name. The inputs are the
        actions and then the disturbances. By default the most typical member is linearised.
        """
        point = operating_point(self.data, states, actions, disturbances)
        return linearize(self.dynamics, self.scaling, point, self.settling, member)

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
        """For each row, the member that never learns from it; -1 if they all do."""
        return holders(len(self.data.states), self.architecture.members, self.architecture.stretch)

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


def holders(rows: int, members: int, stretch: int) -> Int[np.ndarray, " row"]:
    """Each member holds out its own stretches, so no data is lost to validation, and no two members
    learn from the same data."""
    fold = np.arange(rows) // stretch % (2 * members)
    return np.where(fold % 2, fold // 2, -1)
