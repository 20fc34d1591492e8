"""All that is known of a run, for a verdict or a report to draw on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from modelgrad.analysis import accuracy
from modelgrad.analysis.verdict import Trust, Verdict
from modelgrad.controllers.policy import Policy
from modelgrad.data.trajectories import Trajectories
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.free_run import FreeRuns, free_runs

Record = Mapping[str, Any]


@dataclass(frozen=True)
class Evidence:
    """A run's parts, and the measurements that several sections share."""

    data: Trajectories
    settings: Mapping[str, Any]
    metrics: Sequence[Record]
    # None for a model with no controller yet.
    policy: Policy | None
    # None for a method that learns on the real environment alone.
    model: Ensemble | None = None
    trust: Trust | None = None
    fit_settings: Mapping[str, Any] | None = None
    # The verdict on the controller, and sentences on what it does when a sensor fails.
    verdict: Verdict | None = None
    guarding: Sequence[str] = ()

    def records(self, stage: str, having: str = "stage") -> list[Record]:
        """The records of one stage that have a value for some key, the oldest first."""
        return [r for r in self.metrics if r["stage"] == stage and r.get(having) is not None]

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
    def free_runs(self) -> FreeRuns:
        assert self.model
        return free_runs(self.model)

    @cached_property
    def reward_pairs(self) -> Float[np.ndarray, "real_or_predicted step"]:
        assert self.model
        return accuracy.reward_pairs(self.model)


def finite(pairs: Float[np.ndarray, "2 pair"]) -> Float[np.ndarray, "2 finite_pair"]:
    return pairs[:, np.isfinite(pairs).all(0)]


def forecasts(records: Sequence[Record]) -> Float[np.ndarray, "real_or_imagined forecast"]:
    return finite(np.hstack([np.array([r["real"], r["imagined"]], float) for r in records]))
