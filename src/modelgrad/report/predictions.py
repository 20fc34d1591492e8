"""How well the model predicts data that it did not learn from."""

import math

import numpy as np
from jaxtyping import Float

from modelgrad.analysis.accuracy import linear_runs
from modelgrad.analysis.evidence import Evidence, finite
from modelgrad.analysis.verdict import TOLERANCE, correlated_errors
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.free_run import FreeRuns
from modelgrad.report.content import (
    ACCENT,
    MOST_PLOTS,
    MUTED,
    OTHER,
    Figure,
    Mark,
    Plot,
    Section,
)
from modelgrad.wording import count

PARTS = {"state": "State model", "reward": "Reward model", "end": "Termination model"}
MOST_DOTS = 400


def trajectories(run: Evidence) -> Section | None:
    if run.model is None:
        return None
    runs, names = run.free_runs, run.data.signals.states
    chosen = _examples(runs)
    lengths = runs.counted.sum(0)[list(chosen.values())]
    starts = np.arange(len(chosen)) * 1.12 * lengths.max()
    places = {start + n / 2: name for start, n, name in zip(starts, lengths, chosen, strict=True)}
    x = np.concatenate([start + np.arange(n + 2) for start, n in zip(starts, lengths, strict=True)])

    def side_by_side(states: Float[np.ndarray, "time run state"]) -> Float[np.ndarray, "state x"]:
        assert run.model
        gap, rows = np.full(len(names), np.nan), []
        for index, length in zip(chosen.values(), lengths, strict=True):
            rows += [runs.first[index], *states[:length, index], gap]
        return run.model.scaling.states.restore(np.array(rows)).T

    real, predicted, low, high = map(
        side_by_side, (runs.real, runs.predicted, runs.members.min(0), runs.members.max(0))
    )
    hardest = np.argsort(-runs.error(runs.predicted).mean(0), kind="stable")[:MOST_PLOTS]
    plots = [
        Plot(
            names[column],
            f"Held-out runs of up to {lengths.max()} steps",
            [
                Mark("broad", x, real[column], "Real", MUTED),
                Mark("line", x, predicted[column], "Predicted"),
                Mark("band", x, (low[column], high[column]), "Range of the ensemble"),
            ],
            x_names=places,
        )
        for column in sorted(hardest)
    ]
    caption = (
        "Each run starts from a real state and then follows the actions alone, in a member of the "
        "ensemble that never saw it. Where the band is wide, the members disagree and more data "
        "would help."
    )
    if len(plots) < len(names):
        caption += f" These are the {len(plots)} worst predicted of {len(names)} states."
    return Section("Predicted against real", figures=[Figure(caption, plots)])


def _examples(runs: FreeRuns) -> dict[str, int]:
    """The best, the median and the worst of the long runs that do not overlap."""
    lengths = runs.counted.sum(0)
    misses = np.where(runs.counted, abs(runs.predicted - runs.real).mean(-1), 0).sum(0) / lengths
    apart: list[int] = []
    for index in np.flatnonzero(lengths >= lengths.max() / 2).tolist():
        if not apart or runs.rows[index] >= runs.rows[apart[-1]] + lengths[apart[-1]]:
            apart.append(index)
    ranked = [apart[place] for place in np.argsort(misses[apart])]
    if len(ranked) < 3:
        return {f"run {place}": index for place, index in enumerate(apart, 1)}
    return {"best": ranked[0], "median": ranked[len(ranked) // 2], "worst": ranked[-1]}


def errors(run: Evidence) -> Section | None:
    if run.model is None:
        return None
    figures = [_error_by_horizon(run)]
    if run.model.reward_varies:
        pairs = run.reward_pairs
        plot = agreement("Predicted reward", "Real reward", finite(pairs), "Held-out steps")
        caption = (
            "The closer the dots lie to the line, the better the reward model. Dots above it are "
            "steps that the model overrates, and a controller will seek those out."
        )
        figures.append(Figure(caption, [plot]))
    if run.model.rivals:
        figures.append(_residuals(run.model))
    return Section("Size of the errors", figures=figures)


def _error_by_horizon(run: Evidence) -> Figure:
    assert run.model
    runs = run.free_runs
    model, linear, held = (
        100 * np.sqrt((runs.error(predicted) ** 2).mean(1))
        for predicted in (runs.predicted, linear_runs(run.model, runs), runs.first[None])
    )
    steps = np.arange(1, len(model) + 1)
    marks = [
        Mark("line", steps, model, "This model"),
        Mark("dashed", steps, linear, "Linear model", ACCENT),
        Mark("dashed", steps, held, "Hold the last value", MUTED),
        Mark("level", (), 100 * TOLERANCE, "Tolerance", OTHER),
    ]
    plot = Plot("State error, % of the state's spread", "Steps ahead", marks, log_y=True)
    return Figure(
        "The root-mean-square error of held-out runs, beside two simple predictors; few runs reach "
        "the far end. A prediction holds while it stays under the tolerance.",
        [plot],
    )


def _residuals(model: Ensemble) -> Figure:
    signals, scores = model.signals, model.residuals.numpy()
    sources, lags = (
        ("its own past", *signals.actions, *signals.disturbances),
        np.arange(len(scores)) + 1,
    )
    plots = [
        Plot(
            f"Error in {signals.states[state]} against {sources[source]}",
            "Rows earlier",
            [
                Mark("band", lags, np.outer([-3, 3], lags > 0), "What chance gives", MUTED),
                Mark("dots", lags, scores[:, state, source], "Correlation"),
            ],
        )
        for place in np.argsort(-abs(scores).max(0), axis=None)[: MOST_PLOTS // 2]
        for state, source in [divmod(int(place), len(sources))]
    ]
    failed = len(correlated_errors(model))
    caption = (
        "Residual tests, in standard errors. The one-step errors of a right model follow neither "
        f"their own past nor an input's moves. Here {failed or 'none'} of "
        f"{count(scores[0].size, 'test')} found a sizeable correlation."
    )
    return Figure(caption, plots)


def agreement(title: str, x_label: str, pairs: Float[np.ndarray, "2 pair"], label: str) -> Plot:
    """Dots that lie on the diagonal where a prediction is right."""
    # The line reaches past the dots, so that rounding noise never fills the plot.
    ends = np.percentile(pairs, [0, 100]) if pairs.size else np.zeros(2)
    ends += 0.02 * abs(ends).min() * np.array([-1, 1])
    # Evenly by rank of error, so that the worst is always among those shown.
    ranked = np.argsort(-abs(pairs[0] - pairs[1]))
    real, predicted = pairs[:, ranked[:: math.ceil(len(ranked) / MOST_DOTS) or 1]]
    if len(real) < len(ranked):
        label += f" ({len(real)} of {len(ranked):,})"
    marks = [Mark("dashed", ends, ends, "Exact", MUTED), Mark("dots", real, predicted, label)]
    return Plot(title, x_label, marks)


def fitting(run: Evidence) -> Section | None:
    plots = []
    for part, title in PARTS.items():
        train, held_out = (run.curve("fit", "update", f"{part}_{n}") for n in ("train", "held_out"))
        if train.shape[1] > 1:
            marks = [
                Mark("line", train[0], train[1], "Training"),
                Mark("line", held_out[0], held_out[1], "Held out", ACCENT),
            ]
            plots.append(Plot(f"{title}: squared error", "Updates", marks, log_y=True))
    caption = (
        "Both curves should fall. If the held-out one stays far above the other, the model needs "
        "more data; if both still fall at the end, it needs more updates."
    )
    if run.records("round"):
        caption += " A jump is new data arriving."
    return Section("Fitting", figures=[Figure(caption, plots)]) if plots else None
