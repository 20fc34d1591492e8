"""A regulator that looks ahead beside a PID, through a stretch of the log."""

import numpy as np

from modelgrad.analysis.evidence import Evidence, Record
from modelgrad.report.content import MOST_PLOTS, OTHER, REAL, Figure, Listing, Mark, Plot, Section
from modelgrad.report.responses import CONTROLLERS

SCORES = {"reward": "Mean reward", "error": "Mean error", "outside": "Mean distance beyond a limit"}


def course(run: Evidence) -> Section | None:
    if not (records := run.records("course")):
        return None
    record, signals, rows = (
        records[-1],
        run.data.signals,
        np.arange(len(records[-1]["controller"]["states"][0])),
    )
    played = {key: look for key, look in CONTROLLERS.items() if record[key]}

    def lines(role: str, index: int) -> list[Mark]:
        return [Mark("line", rows, record[key][role][index], *look) for key, look in played.items()]

    plots = [
        Plot(name, "Row", [*_aims(record, index, rows), *lines("states", index)])
        for index, name in enumerate(record["states"])
    ]
    plots += [Plot(name, "Row", lines("actions", i)) for i, name in enumerate(signals.actions)]
    known = zip(signals.known, record["known"], strict=True)
    plots += [
        Plot(name, "Row", [Mark("line", rows, values, colour=REAL)])
        for name, values in known
        if not any(np.allclose(values, end, 1e-4) for ends in record["limits"] for end in ends)
    ]
    text = [
        "These are the model's predictions, with its noise and an exact preview. The PID was tuned "
        "on the same model and sees nothing coming."
        + " It holds the state at the limit that binds most."
        * (not record["set_points"])
    ]
    figure = Figure(
        "One stretch. The table is the mean of several, on every model.", plots[:MOST_PLOTS]
    )
    scores = {key: name for key, name in SCORES.items() if record["controller"][key] is not None}
    table = Listing(
        ("Controller", *scores.values()),
        [[label, *(record[key][score] for score in scores)] for key, (label, _) in played.items()],
    )
    return Section("Looking ahead", text[: len(played) - 1], [figure], table)


def _aims(record: Record, index: int, rows: np.ndarray) -> list[Mark]:
    marks = [Mark("dashed", rows, end, "Limit", OTHER) for end in record["limits"][index]]
    set_points = record["set_points"][index : index + 1]
    return marks + [Mark("dashed", rows, each, "Set point", REAL) for each in set_points]
