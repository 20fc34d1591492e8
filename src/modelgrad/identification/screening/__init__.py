"""Screening a log: what is not the rig's own behaviour is found, named and left out."""

from dataclasses import replace
from typing import Any

from modelgrad.data.trajectories import Trajectories
from modelgrad.identification.screening.order import runs_forwards
from modelgrad.identification.screening.screener import Screener

BACKWARDS = (
    "Reversed the rows: the states move before the actions do, so the newest row is first. "
    "If it is not, give time."
)


def screen(data: Trajectories) -> tuple[Trajectories, list[str]]:
    """The log less its faults, and a sentence on each. A clean log comes back as it is."""
    log = Screener(data)
    # Faults hide the order, and the order hides faults, so each order is screened on its own.
    if "time" not in data.signals.reading and not _is_in_order(log):
        arrays = {**data.arrays(), "row_numbers": data.numbering}
        backwards: dict[str, Any] = {name: array[::-1] for name, array in arrays.items()}
        if _is_in_order(turned := Screener(replace(data, **backwards))):
            return turned.screened(), [BACKWARDS, *turned.notes]
    return (log.screened() if log.notes else data), log.notes


def _is_in_order(log: Screener) -> bool:
    states, actions, _ = log.parts()
    return runs_forwards(states, actions, log.starts, log.lost)
