"""What the controller earned, and what the model had expected it to earn."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from modelgrad.report.content import ACCENT, REAL, Figure, Mark, Plot, Section
from modelgrad.report.predictions import agreement
from modelgrad.report.run import Record, Run, finite


def returns(run: Run) -> Section | None:
    figures = [_learning_curve(run), _imagined_learning(run)]
    if rounds := run.records("round", "imagined"):
        plot = agreement("Imagined return in training", "Real return", forecasts(rounds), "Stretch")
        caption = (
            "What each round's model expected of short stretches of the next round, before it saw "
            "them. Dots above the line are promises that the real system did not keep."
        )
        figures.append(Figure(caption, [plot]))
    if tests := run.records("test", "imagined")[-1:]:
        plot = agreement("Imagined return in the test", "Real return", forecasts(tests), "Episode")
        caption = (
            "Each tested episode, imagined whole from its first state. Near the line, the model "
            "knows what this controller really earns."
        )
        figures.append(Figure(caption, [plot]))
    shown = [figure for figure in figures if figure]
    return Section("Return", figures=shown) if shown else None


def forecasts(records: Sequence[Record]) -> Float[np.ndarray, "real_or_imagined forecast"]:
    return finite(np.hstack([np.array([r["real"], r["imagined"]], float) for r in records]))


def _learning_curve(run: Run) -> Figure | None:
    curve = run.curve("round", "steps", "return")
    if not curve.size:
        return None
    marks = [Mark("line", *curve, "In training", REAL)]
    if curve.shape[1] <= 30:
        marks.append(Mark("dots", *curve, colour=REAL))
    if tests := run.records("test", "real"):
        marks.append(Mark("cross", [run.data.steps], [np.mean(tests[-1]["real"])], "Test", ACCENT))
    return Figure(
        "The mean return of the episodes that ended in each round. They include exploration, so "
        "the finished controller usually does better.",
        [Plot("Real return", "Real steps", marks)],
    )


def _imagined_learning(run: Run) -> Figure | None:
    curve = run.curve("control", "update", "reward")
    if not curve.size:
        return None
    return Figure(
        "What the controller earns inside the model as it learns. If this still climbs at the "
        "end, more updates would help.",
        [Plot("Imagined reward", "Updates", [Mark("line", *curve)])],
    )
