"""The scores of a comparison, and their summary over seeds."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Real
from scipy import stats

from modelgrad.settings import CompareSettings

RESAMPLES = 2000


@dataclass
class Run:
    """One method with one seed: its score after some real steps and seconds of learning."""

    method: str
    seed: int
    steps: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    error: str | None = None

    def add(self, steps: int, seconds: float, score: float) -> None:
        self.steps.append(steps)
        self.seconds.append(seconds)
        self.scores.append(score)


class Estimate(NamedTuple):
    """An interquartile mean over seeds, with the ends of its 95% bootstrap interval."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate(scores: Float[np.ndarray, "*point seed"]) -> Estimate:
    """The interquartile mean is the mean of the middle half (Agarwal et al., 2021)."""

    def middle(sample: np.ndarray, axis: int) -> np.ndarray:
        return stats.trim_mean(sample, 0.25, axis)

    mean = middle(scores, -1)
    if scores.shape[-1] == 1:
        return Estimate(mean, mean, mean)
    random = np.random.default_rng(0)
    resampled = stats.bootstrap(
        [scores], middle, n_resamples=RESAMPLES, batch=100, axis=-1, method="percentile", rng=random
    )
    return Estimate(mean, *np.asarray(resampled.confidence_interval))


@dataclass(frozen=True, repr=False)
class Comparison:
    env: str
    settings: CompareSettings
    runs: list[Run]

    def __repr__(self) -> str:
        rows = self.table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
        failed = [f"Failed: {run.method}, seed {run.seed}. {run.error}" for run in self.failures]
        return "\n".join(lines + failed)

    @property
    def failures(self) -> list[Run]:
        return [run for run in self.runs if run.error]

    @property
    def finished(self) -> dict[str, list[Run]]:
        """The finished runs of each method that has any."""
        methods: dict[str, list[Run]] = {run.method: [] for run in self.runs}
        for run in self.runs:
            methods[run.method] += [] if run.error else [run]
        return {method: runs for method, runs in methods.items() if runs}

    def final(self, method: str) -> Estimate:
        """The score of the agents that `train` returned."""
        return estimate(np.array([run.scores[-1] for run in self.finished[method]]))

    def curve(
        self, method: str, by: Literal["steps", "seconds"]
    ) -> tuple[Real[np.ndarray, " point"], Estimate]:
        """The score from the point at which every seed has one. A score holds until the next."""
        runs = self.finished[method]
        marks = [getattr(run, by) for run in runs]
        points = np.unique(np.concatenate(marks))
        points = points[points >= max(each[0] for each in marks)]
        points = points[np.unique(np.linspace(0, len(points) - 1, 200).round().astype(int))]
        held = [
            np.take(run.scores, np.searchsorted(each, points, "right") - 1)
            for run, each in zip(runs, marks, strict=True)
        ]
        return points, estimate(np.stack(held, -1))

    def table(self) -> list[list[str]]:
        """A header, and a row for each method."""
        rows = [["Method", "Runs", "Real steps", "Seconds", "Final score", "95% interval"]]
        for method, runs in self.finished.items():
            score, low, high = self.final(method)
            rows.append(
                [
                    method,
                    f"{len(runs)} of {self.settings.seeds}",
                    f"{runs[0].steps[-1]:,}",
                    f"{np.median([run.seconds[-1] for run in runs]):,.1f}",
                    f"{score:.5g}",
                    f"{low:.5g} to {high:.5g}" if len(runs) > 1 else "needs 2 runs",
                ]
            )
        return rows
