"""What a notebook shows: a verdict and the main plot."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from modelgrad.analysis.evidence import Evidence
from modelgrad.analysis.verdict import Verdict
from modelgrad.compute.runtime import learning
from modelgrad.report import overview, predictions, responses, returns
from modelgrad.report.content import ACCENT, REAL, Cell, Figure, Mark, Plot
from modelgrad.report.page import fragment


def summary(run: Evidence) -> str:
    makers = (responses.responses, returns.returns) if run.policy else (predictions.trajectories,)
    with learning(run.settings.get("eager", False)):
        figures = next((each.figures[:1] for make in makers if (each := make(run))), ())
    return fragment(replace(overview.verdict(run), figures=figures))


def test_summary(earned: Float[np.ndarray, " episode"], trust: Verdict) -> str:
    mean = float(earned.mean())
    marks = [
        Mark("dots", np.arange(1, len(earned) + 1), earned, "Episodes", REAL),
        Mark("level", [], mean, "Mean", ACCENT),
    ]
    figure = Figure("Real episodes, with no exploration.", [Plot("Return", "Episode", marks)])
    facts: dict[str, Cell] = {"Mean return": mean, "Deviation": float(earned.std())}
    return fragment(replace(overview.judged("controller", trust, facts), figures=[figure]))
