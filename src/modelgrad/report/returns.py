"""What the controller earned, and what the model had expected it to earn."""

import numpy as np

from modelgrad.analysis.evidence import Evidence, forecasts
from modelgrad.report.content import ACCENT, REAL, Figure, Mark, Plot, Section
from modelgrad.report.predictions import agreement


def returns(run: Evidence) -> Section | None:
    figures = [_learning_curve(run), _reward_by_round(run), _imagined_learning(run)]
    if rounds := run.records("round", "imagined"):
        plot = agreement(
            "Imagined return in training", "Real return", forecasts(rounds), "Stretches"
        )
        caption = (
            "What each round's model expected of short stretches of the next round, before it saw "
            "them. Dots above the line are promises that the real system did not keep."
        )
        figures.append(Figure(caption, [plot]))
    if tests := run.records("test", "imagined")[-1:]:
        plot = agreement("Imagined return in the test", "Real return", forecasts(tests), "Episodes")
        caption = (
            "Each tested episode, imagined whole from its first state. Near the line, the model "
            "knows what this controller really earns."
        )
        figures.append(Figure(caption, [plot]))
    shown = [figure for figure in figures if figure]
    return Section("Return", figures=shown) if shown else None


def _learning_curve(run: Evidence) -> Figure | None:
    steps, earned = run.curve("round", "steps", "return")
    if not len(steps):
        return None
    marks = _dotted_line(steps, earned, "In training")
    if run.tested_return is not None:
        marks.append(Mark("cross", [run.data.steps], [run.tested_return], "Test", ACCENT))
    return Figure(
        "The mean return of the episodes that ended in each round. These include exploration, "
        "which a test leaves out.",
        [Plot("Real return", "Real steps", marks)],
    )


def _reward_by_round(run: Evidence) -> Figure | None:
    ends = np.unique([0, *(each["steps"] for each in run.records("round"))])
    if len(ends) < 3 or not (run.model and run.model.reward_varies):
        return None
    assert run.data.rewards is not None
    totals = np.append(0, run.data.rewards[run.data.step_rows].cumsum())
    means = np.diff(totals[ends]) / np.diff(ends)
    return Figure(
        "The mean reward of each round's steps. It shows progress before an episode ends, and "
        "may dip where a new one begins.",
        [Plot("Real reward per step", "Real steps", _dotted_line(ends[1:], means, "In training"))],
    )


def _dotted_line(x: np.ndarray, y: np.ndarray, label: str) -> list[Mark]:
    line = Mark("line", x, y, label, REAL)
    return [line, Mark("dots", x, y, colour=REAL)] if len(x) <= 30 else [line]


def _imagined_learning(run: Evidence) -> Figure | None:
    curve = run.curve("control", "update", "reward")
    if not curve.size:
        return None
    return Figure(
        "What the controller earns inside the model as it learns. If this still climbs at the "
        "end, more updates would help.",
        [Plot("Imagined reward, in standard units", "Updates", [Mark("line", *curve)])],
    )
