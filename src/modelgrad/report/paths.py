"""The point mass's paths in the plane."""

import math
from collections.abc import Sequence

import numpy as np

from modelgrad.analysis.evidence import Evidence
from modelgrad.envs.point_mass import PointMass
from modelgrad.report.content import ACCENT, MODEL, REAL, Figure, Mark, Plot, Section

MOST_PATHS = 20


def paths(run: Evidence) -> Section | None:
    interface = run.data.signals.interface
    if not interface or interface.id != "modelgrad/PointMass-v0":
        return None
    dimensions = len(run.data.signals.actions)
    if dimensions < 2:
        return None
    given = {name: value for name, value in interface.kwargs.items() if name == "target"}
    target = PointMass(dimensions, **given).target
    episodes = run.data.episodes()
    collected = [
        run.data.states[rows] for rows in episodes[:: math.ceil(len(episodes) / MOST_PATHS)]
    ]
    title = f"Collected: {len(collected)} of {len(episodes):,} episodes"
    plots = [_plane(title, collected, target, "Collected", REAL)]
    if tests := run.records("test", "paths"):
        tested = [np.array(path) for path in tests[-1]["paths"][:MOST_PATHS]]
        plots.append(_plane("Tested with the controller", tested, target, "Tested", MODEL))
    caption = (
        "Each path starts at a dot. The collected ones show where there is data; a good "
        "controller goes to the target and stops there."
    )
    return Section("Paths in the plane", figures=[Figure(caption, plots)])


def _plane(
    title: str, states: Sequence[np.ndarray], target: np.ndarray, label: str, colour: str
) -> Plot:
    joined = np.vstack([part for path in states for part in (path[:, :2], [np.nan, np.nan])])
    starts = np.array([path[0, :2] for path in states])
    marks = [
        Mark("faint", joined[:, 0], joined[:, 1], label, colour),
        Mark("dots", starts[:, 0], starts[:, 1], colour=colour),
        Mark("cross", target[:1], target[1:2], "Target", ACCENT),
    ]
    return Plot(title, "Position: first axis across, second axis up", marks, equal_units=True)
