"""The model that `fit` returns."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from modelgrad import runs
from modelgrad.analysis.linearization import Point, StateSpace, linearize, operating_point
from modelgrad.analysis.rollout import Prediction, rollout
from modelgrad.analysis.simulation import simulate
from modelgrad.compute.runtime import learning
from modelgrad.data.signals import Signals
from modelgrad.deployment.model_env import ModelEnv, RewardFunction
from modelgrad.models.dynamics import Architecture
from modelgrad.results import FitResult, evidence_of
from modelgrad.storage import PathLike


class Model(FitResult):
    """A learned model of a system, with the data that it was learned from."""

    def __repr__(self) -> str:
        return f"Model(kind={self.kind!r}, data={self.data})"

    def _repr_html_(self) -> str:
        from modelgrad.report.notebook import summary

        return summary(evidence_of(self))

    @property
    def architecture(self) -> Architecture:
        return self.ensemble.architecture

    @property
    def kind(self) -> str:
        return self.architecture.kind

    @property
    def signals(self) -> Signals:
        return self.data.signals

    @property
    def settling(self) -> int:
        return self.ensemble.settling

    def simulate(
        self, first_states: ArrayLike, actions: ArrayLike, disturbances: ArrayLike | None = None
    ) -> Float[np.ndarray, "time state"]:
        """Predict a log from its first rows of states and all of its inputs, in the user's units.

        The result has a row for each row of `actions`, and begins with the given states.
        `actions[t]` is applied after state t. The prediction is the median of the members' runs.
        """
        with learning(self.settings.get("eager", False)):
            return simulate(self.ensemble, first_states, actions, disturbances)

    def rollout(
        self,
        first_states: Tensor | ArrayLike,
        actions: Tensor | ArrayLike,
        disturbances: Tensor | ArrayLike | None = None,
    ) -> Prediction:
        """Each member's states and rewards after each action, with gradients to the arguments.

        `first_states` is (batch, state), and the inputs are (batch, time, column), in the data's
        units. States of (batch, rows, state) are a history, with which the inputs then begin too.
        """
        return rollout(self.ensemble, first_states, actions, disturbances)

    @learning()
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
        return linearize(self.ensemble, point, member)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write a run folder, with its report, that `modelgrad.load` opens."""
        runs.save(self, path, overwrite)

    @learning()
    def as_env(
        self, reward: RewardFunction | None = None, max_steps: int | None = None
    ) -> ModelEnv:
        """This model as a Gymnasium environment. `reward(obs, action, next_obs)` replaces the
        learned reward, which is 0 for a log that has none."""
        return ModelEnv(self.ensemble, reward, max_steps)
