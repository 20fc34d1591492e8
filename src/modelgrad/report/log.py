"""The whole log, with the rows that screening rejected."""

import numpy as np
from jaxtyping import Float

from modelgrad.analysis.evidence import Evidence
from modelgrad.data.signals import ROLES
from modelgrad.report.content import ACCENT, MOST_PLOTS, REAL, Figure, Mark, Plot, Section
from modelgrad.wording import count

# A plot is this many bins wide. Each shows its lowest and its highest value, so no spike is lost.
BINS = 500


def whole_log(run: Evidence) -> Section | None:
    data = run.data
    if data.signals.interface:
        return None
    names, rows, columns = (
        [n for role in ROLES for n in getattr(data.signals, role)],
        data.numbering,
        data.columns,
    )
    rejected = columns[:0] if data.rejected is None else data.rejected
    lost = rows[:0] if data.rejected_rows is None else data.rejected_rows
    first, last = min(rows.min(), lost.min(initial=rows[0])), max(rows.max(), lost.max(initial=0))
    bins = min(BINS, len(rows))
    edges = np.linspace(first - 0.5, last + 0.5, bins + 1)

    def outline(at: np.ndarray, values: np.ndarray) -> Float[np.ndarray, " point"]:
        ends = np.full((2, bins), np.nan)
        for extreme, found in zip((np.fmin, np.fmax), ends, strict=True):
            extreme.at(found, np.searchsorted(edges, at) - 1, values)
        return ends.T.ravel()

    x, plots = edges.repeat(2)[1:-1], []
    shaded = np.where(np.isnan(outline(lost, lost)), np.nan, 1)
    # The first action is shown also where the states are many.
    size = len(data.signals.states)
    for column in [*range(size)[: MOST_PLOTS - 1], *range(size, len(names))][:MOST_PLOTS]:
        used = outline(rows, columns[:, column])
        marks = [Mark("faint", x, used, "Learned from", REAL)]
        low, high = np.nanmin(used), np.nanmax(used)
        if len(lost):
            room = (high - low) / 3 or 1
            logged = outline(lost, rejected[:, column].clip(low - room, high + room))
            low, high = np.fmin(low, np.nanmin(logged)), np.fmax(high, np.nanmax(logged))
            band = Mark("band", x, np.outer([low, high], shaded), "Bridged or left out", ACCENT)
            marks += [band, Mark("dots", x, logged, "As logged", ACCENT)]
        plots.append(Plot(names[column], "Row", marks))
    caption = "Screening found no fault."
    if len(lost):
        caption = (
            f"Screening bridged or left out {count(len(lost), 'row')}, which the notes name. "
            "Values beyond a plot are drawn at its edge."
        )
    if len(plots) < len(names):
        caption += f" These are {len(plots)} of {len(names)} columns."
    return Section("The log", figures=[Figure(caption, plots)])
