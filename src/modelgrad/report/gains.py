"""What a log's model says that each input does, and what the log covers."""

import numpy as np

from modelgrad.analysis.evidence import Evidence
from modelgrad.analysis.gains import Gain
from modelgrad.report.content import (
    MOST_PLOTS,
    MUTED,
    Badge,
    Cell,
    Figure,
    Listing,
    Mark,
    Plot,
    Section,
)
from modelgrad.wording import number

MOST_GAINS, MOST_DOTS = 40, 500


def gains(run: Evidence) -> Section | None:
    if run.model is None or run.trust is None or (responses := run.trust.responses) is None:
        return None
    curves = responses.members.reshape(*responses.members.shape[:2], -1)
    # Where not all fit, the doubtful ones come first, and then those that matter.
    ranked = sorted(
        enumerate(responses.gains), key=lambda each: (not each[1].uncertain, not each[1].matters)
    )
    plots = [_response(gain, curves[..., place]) for place, gain in sorted(ranked[:MOST_PLOTS])]
    caption = (
        "How each state answers a lasting rise of one unit in an input, around the input's mean. "
        "The log rules out none of the refits. Check the shapes and the signs against "
        "what you know of the rig: a low error can hide wrong physics."
    )
    if len(ranked) > MOST_PLOTS:
        caption += f" These are {MOST_PLOTS} of {len(ranked)} pairs."
    header = ("Input", "State", "Steady gain", "Margin", "Range of the refits", "Finding")
    table = Listing(header, [_row(gain) for _, gain in sorted(ranked[:MOST_GAINS])])
    text = [
        f"The rig's response takes about {run.model.settling:,} rows. A gain's margin is two "
        "standard errors, from the differences between the refits."
    ]
    return Section("What each input does", text, [Figure(caption, plots)], table)


def coverage(run: Evidence) -> Section | None:
    if run.trust is None or (covered := run.trust.covered) is None:
        return None
    data, signals = run.data, run.data.signals
    rows = data.step_rows[:: 1 + data.steps // MOST_DOTS]
    plots = [
        Plot(state, action, [Mark("dots", data.actions[rows, column], data.states[rows, place])])
        for place, state in enumerate(signals.states[:MOST_PLOTS])
        for column, action in enumerate(signals.actions[:MOST_PLOTS])
    ]
    caption = "Rows from all over the log. Where there are no dots, the model is guessing."
    ranges = [(name, *ends) for name, ends in list(covered.items())[:MOST_GAINS]]
    table = Listing(("Column", "Lowest", "Highest"), ranges)
    return Section(
        "What the log covers", figures=[Figure(caption, plots[:MOST_PLOTS])], table=table
    )


def _response(gain: Gain, members: np.ndarray) -> Plot:
    rows = np.arange(members.shape[1])
    marks = [
        Mark("level", (), 0, colour=MUTED),
        Mark("line", rows, members.mean(0), "Mean of the refits"),
        Mark("band", rows, (members.min(0), members.max(0)), "Their range"),
    ]
    return Plot(f"{gain.source} → {gain.state}", "Rows after the step", marks)


def _row(gain: Gain) -> list[Cell]:
    if gain.uncertain:
        finding = Badge("Uncertain", "caution")
    elif not gain.matters:
        finding = Badge("Slight", "plain")
    else:
        finding = Badge("Sign stated", "plain") if gain.stated else Badge("Clear", "good")
    value = gain.value if gain.settles else f"{number(gain.value)} and still moving"
    spread = f"{number(gain.lowest)} to {number(gain.highest)}"
    return [gain.source, gain.state, value, gain.margin, spread, finding]
