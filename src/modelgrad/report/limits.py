"""Learning with care: the states beside their limits, the policy's say, and the interventions."""

import numpy as np

from modelgrad.analysis.evidence import Evidence
from modelgrad.analysis.limits import approaches
from modelgrad.report.content import (
    ACCENT,
    MOST_PLOTS,
    OTHER,
    REAL,
    Figure,
    Listing,
    Mark,
    Plot,
    Section,
)

# A longer run is drawn as the extremes of this many stretches.
STRETCHES = 400


def limits(run: Evidence) -> Section | None:
    if not (rounds := run.records("round", "interventions")) or not run.data.steps:
        return None
    data, found, plots = run.data, approaches(run.data, run.settings), []
    starts = np.unique(np.linspace(0, data.steps - 1, STRETCHES).astype(int))
    for name in [*dict.fromkeys(each[0] for each in found)][: MOST_PLOTS - 2]:
        values = data.states[data.step_rows + 1, data.signals.states.index(name)]
        ends = np.stack([each.reduceat(values, starts) for each in (np.minimum, np.maximum)], 1)
        marks = [Mark("line", starts.repeat(2), ends.ravel(), "Real", REAL)]
        marks += [Mark("level", [], each[1], "Limit", OTHER) for each in found if each[0] == name]
        plots.append(Plot(name, "Real steps", marks))
    for key, title in (
        ("say", "The policy's say"),
        ("interventions", "Interventions in each round"),
    ):
        steps, values = run.curve("round", "steps", key)
        plots.append(
            Plot(
                title,
                "Real steps",
                [Mark("line", np.r_[0, steps], np.r_[0, values], colour=ACCENT)],
            )
        )
    caption = (
        "The say is how far an action may differ from the start controller's, where its whole "
        "range is 2. In an intervention, the shield moved it back toward that one."
    )
    return Section(
        "Learning with care",
        figures=[Figure(caption, plots)],
        table=Listing(("State", "Limit", "Closest approach", "Steps beyond"), found)
        if found
        else None,
        facts={"Interventions": f"{sum(each['interventions'] for each in rounds):,}"},
    )
