"""A regulator's margins, and its step responses beside those of a PID tuned on the same model."""

import math
from itertools import product

import numpy as np

from modelgrad.analysis.closed_loop import SETTLED, step_figures
from modelgrad.analysis.evidence import Evidence, Record
from modelgrad.analysis.margins import FREQUENCIES
from modelgrad.analysis.robustness import ENOUGH
from modelgrad.report.content import (
    ACCENT,
    MODEL,
    MOST_PLOTS,
    OTHER,
    REAL,
    Cell,
    Figure,
    Listing,
    Mark,
    Plot,
    Section,
)
from modelgrad.wording import number

CONTROLLERS = {"pid": ("PID", ACCENT), "controller": ("This controller", MODEL)}


def responses(run: Evidence) -> Section | None:
    if not (records := run.records("responses")):
        return None
    record, signals = records[-1], run.data.signals
    tracked = record["states"][: len(record["set_points"])]
    columns = [("states", *each) for each in enumerate(record["states"])]
    columns += [("actions", *each) for each in enumerate(signals.actions)]
    cut = f" The first {MOST_PLOTS} plots are shown." * (len(columns) > MOST_PLOTS)
    as_modelled = Figure(
        f"A step of the set points, and the actions that it calls for, without sensor noise.{cut}",
        [_plot(record, *column, case=0) for column in columns[:MOST_PLOTS]],
    )
    changed = Figure(
        "The same step on a rig that differs from the model. Neither controller is told of it.",
        [_plot(record, *columns[0], case=case) for case in range(1, len(record["cases"]))],
    )
    gains = (
        f"from {state} to {action}, P {number(p)}, I {number(i)}, D {number(d)} and set point "
        f"weight {number(1 + direct / (p or 1))}"
        for (state, action), (p, i, d, direct) in zip(
            product(tracked, signals.actions), np.reshape(record["pid_gains"], (-1, 4)), strict=True
        )
    )
    text = [
        "These are the model's predictions, not measurements. The PID was tuned on the same model "
        "for the same task, and has the same bounds, anti-windup and handling of limits.",
        f"Its gains, with time in rows: {'; '.join(list(gains)[:MOST_PLOTS])}.",
    ]
    return Section("Step responses", text, [as_modelled, changed], _scores(record))


def stability(run: Evidence) -> Section | None:
    if not (records := run.records("verdict", "bode")) or not records[-1]["margins"]:
        return None
    record, labels = records[-1], {"Least phase margin": ACCENT, "Typical": MODEL}
    x, plots = np.log10(FREQUENCIES), []
    periods = {math.log10(2 * math.pi / rows): f"{rows:,}" for rows in (10_000, 1000, 100, 10, 2)}
    for title, curves, critical, lowest in zip(
        ("Loop gain, dB", "Loop phase, degrees"),
        record["bode"],
        (0, -180),
        (-40, -400),
        strict=True,
    ):
        marks = [
            Mark("line", x, curve, *look)
            for curve, look in zip(curves, labels.items(), strict=True)
        ]
        marks.append(Mark("level", [], critical, "Critical", REAL))
        plots.append(Plot(title, "Period in rows", marks, y_range=(lowest, None), x_names=periods))
    caption = (
        "The loop broken at an action, and linearised at the set points offered on every model "
        "that the data cannot rule out. It would ring where the gain is 0 dB at a phase of -180°."
    )
    rows = [
        [name, *(each if each < 1e6 else "unlimited" for each in margins)]
        for name, margins in zip(
            ("Typical", "Least of all", "Needed for good"),
            [*record["margins"], ENOUGH],
            strict=True,
        )
    ]
    table = Listing(("Margins", "Gain, as a factor", "Phase, degrees", "Delay, rows"), rows)
    return Section("Stability", figures=[Figure(caption, plots)], table=table)


def _plot(record: Record, role: str, index: int, name: str, case: int) -> Plot:
    marks = []
    for key, (label, colour) in CONTROLLERS.items():
        values = record[key][role][case][index]
        marks.append(Mark("line", np.arange(len(values)), values, label, colour))
    if role == "states":
        set_points = record["set_points"][index : index + 1]
        marks += [Mark("level", [], level, "Set point", REAL) for level in set_points]
        marks += [Mark("level", [], level, "Limit", OTHER) for level in record["limits"][index]]
    title = f"{name}: {record['cases'][case].lower()}" if case else name
    return Plot(title, "Rows after the step", marks)


def _scores(record: Record) -> Listing:
    """For the first tracked state."""
    rows: list[list[Cell]] = [
        [case, label, error, f"{overshoot:.0%}", "not yet" if rows is None else rows]
        for index, case in enumerate(record["cases"])
        for key, (label, _) in reversed(CONTROLLERS.items())
        for error, overshoot, rows in [list(step_figures(record, key))[index]]
    ]
    error = f"Mean error of {record['states'][0]}"
    return Listing(("Rig", "Controller", error, "Overshoot", f"Rows to within {SETTLED:.0%}"), rows)
