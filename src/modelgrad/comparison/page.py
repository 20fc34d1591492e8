"""The page of a comparison: each method's score by real steps and by seconds."""

from typing import Literal

import numpy as np

from modelgrad.comparison.scores import Comparison
from modelgrad.report.content import COLOURS, Badge, Figure, Listing, Mark, Plot, Section
from modelgrad.report.page import fragment, write_page
from modelgrad.settings import METHODS, CompareSettings
from modelgrad.storage import PathLike
from modelgrad.wording import count


def write_comparison(path: PathLike, comparison: Comparison) -> None:
    sections = [_failures(comparison)] if comparison.failures else []
    if comparison.finished:
        sections += [_result(comparison), _each_run(comparison)]
    methods = count(len({run.method for run in comparison.runs}), "method")
    subtitle = f"{methods}, with {count(comparison.settings.seeds, 'seed')} each"
    write_page(path, comparison.env, subtitle, [*sections, _settings(comparison.settings)])


def summary(comparison: Comparison) -> str:
    parts = [_failures] * bool(comparison.failures) + [_result] * bool(comparison.finished)
    return "".join(fragment(make(comparison)) for make in parts)


def curves(comparison: Comparison) -> Figure:
    return Figure(
        "Each line is the interquartile mean over seeds, which is the mean of their middle half, "
        "and its band is a 95% bootstrap interval. The horizontal axes are logarithmic.",
        [_plot(comparison, "steps", "Real steps"), _plot(comparison, "seconds", "Seconds")],
    )


def _result(comparison: Comparison) -> Section:
    header, *rows = comparison.table()
    text = [
        f"A score is the mean return of {count(comparison.settings.episodes, 'test episode')} "
        "without exploration. Their steps and their time are not counted. Runs that share a "
        "machine slow each other, so compare seconds only as ratios."
    ]
    if min(map(len, comparison.finished.values())) < 5:
        text.append("With fewer than 5 runs of a method, its interval is too narrow to rely on.")
    return Section("Learning curves", text, [curves(comparison)], Listing(header, rows))


def _plot(comparison: Comparison, by: Literal["steps", "seconds"], label: str) -> Plot:
    marks = []
    for method in comparison.finished:
        points, scores = comparison.curve(method, by)
        x, colour = np.log10(points), COLOURS[METHODS.index(method)]
        marks.append(Mark("band", x, [scores.low, scores.high], colour=colour))
        marks.append(Mark("line", x, scores.mean, method, colour))
    powers = np.concatenate([mark.x for mark in marks])
    decades = range(int(np.floor(powers.min())), int(np.ceil(powers.max())) + 1)
    names = {float(power): f"{10.0**power:,.10g}" for power in decades}
    return Plot(f"Score by {label.lower()}", label, marks, x_names=names)


def _each_run(comparison: Comparison) -> Section:
    rows: list[list[str | float]] = [
        [method, str(run.seed), run.seconds[-1], f"{run.scores[-1]:.5g}", f"{max(run.scores):.5g}"]
        for method, runs in comparison.finished.items()
        for run in runs
    ]
    header = ["Method", "Seed", "Seconds", "Final score", "Best score"]
    return Section("Each run", table=Listing(header, rows))


def _failures(comparison: Comparison) -> Section:
    rows = [[run.method, str(run.seed), run.error] for run in comparison.failures]
    return Section(
        "Failed runs",
        ["They are left out of the curves and the means. Comparing again tries them anew."],
        table=Listing(["Method", "Seed", "Error"], rows),
        badge=Badge(f"{len(rows)} of {len(comparison.runs)}", "caution"),
    )


def _settings(settings: CompareSettings) -> Section:
    given = (f"{name}={value!r}" for name, value in vars(settings).items() if value is not None)
    return Section("Settings", [", ".join(given)])
