"""A run's results as one HTML file that opens offline."""

from collections.abc import Callable

from modelgrad.analysis.evidence import Evidence
from modelgrad.compute.runtime import learning
from modelgrad.report import (
    course,
    gains,
    limits,
    log,
    overview,
    paths,
    predictions,
    responses,
    returns,
)
from modelgrad.report.content import Section
from modelgrad.report.page import write_page
from modelgrad.storage import PathLike

# In the order of the page. Each gives None where it does not apply.
SECTIONS: list[Callable[[Evidence], Section | None]] = [
    overview.verdict,
    overview.model_verdict,
    overview.notes,
    log.whole_log,
    course.course,
    responses.responses,
    responses.stability,
    limits.limits,
    returns.returns,
    overview.shaping,
    overview.diagnosis,
    paths.paths,
    gains.gains,
    predictions.trajectories,
    predictions.errors,
    gains.coverage,
    predictions.fitting,
    overview.settings,
]


def write_report(path: PathLike, run: Evidence) -> None:
    with learning(run.settings.get("eager", False)):
        sections = [section for make in SECTIONS if (section := make(run))]
    write_page(path, *overview.heading(run), sections)
