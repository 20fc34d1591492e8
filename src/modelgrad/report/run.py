"""What a report is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from modelgrad.controllers.policy import Policy
from modelgrad.data.trajectories import Trajectories
from modelgrad.models import accuracy
from modelgrad.models.model import Model
from modelgrad.models.trust import Trust

Record = Mapping[str, Any]


@dataclass(frozen=True)
class Run:
    """A run's parts, and the measurements that several sections share."""

    data: Trajectories
    # None for a method that learns on the real environment alone.
    model: Model | None
    # None for a model with no controller yet.
    policy: Policy | None
    settings: Mapping[str, Any]
    metrics: Sequence[Record]

    def records(self, stage: str, having: str = "stage") -> list[Record]:
        """The records of one stage that have a value for some key, the oldest first."""
        every = [*(self.model.metrics if self.model else ()), *self.metrics]
        return [each for each in every if each["stage"] == stage and each.get(having) is not None]

    def curve(self, stage: str, x: str, y: str) -> Float[np.ndarray, "x_or_y record"]:
        """One key of a stage's records against another, where both are finite."""
        pairs = np.array([(each[x], each[y]) for each in self.records(stage, y)], float)
        return finite(pairs.reshape(-1, 2).T)

    @property
    def tested_return(self) -> float | None:
        """The mean return of the latest test in the real environment."""
        tests = self.records("test", "real")
        return float(np.array(tests[-1]["real"], float).mean()) if tests else None

    @cached_property
    def trust(self) -> Trust:
        assert self.model
        return self.model.trust

    @cached_property
    def free_runs(self) -> accuracy.FreeRuns:
        assert self.model
        return accuracy.free_runs(self.model)

    @cached_property
    def reward_pairs(self) -> Float[np.ndarray, "real_or_predicted step"]:
        assert self.model
        return accuracy.reward_pairs(self.model)


def finite(pairs: Float[np.ndarray, "2 pair"]) -> Float[np.ndarray, "2 finite_pair"]:
    return pairs[:, np.isfinite(pairs).all(0)]
