"""A run's results as one HTML file that opens offline."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from modelgrad.compute.runtime import learning
from modelgrad.controllers.policy import Policy
from modelgrad.data.trajectories import Trajectories
from modelgrad.models.model import Model
from modelgrad.report import diagnosis, gains, overview, paths, predictions, responses, returns
from modelgrad.report.content import Section
from modelgrad.report.page import write_page
from modelgrad.report.run import Run
from modelgrad.storage import PathLike

# In the order of the page. Each gives None where it does not apply.
SECTIONS: list[Callable[[Run], Section | None]] = [
    overview.verdict,
    overview.notes,
    responses.responses,
    returns.returns,
    diagnosis.diagnosis,
    paths.paths,
    gains.gains,
    predictions.trajectories,
    predictions.errors,
    gains.coverage,
    predictions.fitting,
    overview.settings,
]


def write_report(
    path: PathLike,
    data: Trajectories,
    model: Model | None,
    policy: Policy | None,
    settings: Mapping[str, Any],
    metrics: Sequence[Mapping[str, Any]],
) -> None:
    run = Run(data, model, policy, settings, metrics)
    with learning():
        sections = [section for make in SECTIONS if (section := make(run))]
    write_page(path, *overview.heading(run), sections)
