"""The point mass's paths in the plane."""

from collections.abc import Sequence

import numpy as np

from modelgrad.envs.point_mass import PointMass
from modelgrad.report.content import ACCENT, MODEL, REAL, Figure, Mark, Plot, Section
from modelgrad.report.run import Run

MOST_PATHS = 20


def paths(run: Run) -> Section | None:
    interface = run.data.signals.interface
    if not interface or interface.id != "modelgrad/PointMass-v0":
        return None
    axes = len(run.data.signals.actions)
    if axes < 2:
        return None
    target = PointMass(axes, **{n: v for n, v in interface.kwargs.items() if n == "target"}).target
    episodes = run.data.episodes()
    collected = [run.data.states[rows] for rows in episodes[:: -(-len(episodes) // MOST_PATHS)]]
    title = f"Collected: {len(collected)} of {len(episodes):,} episodes"
    plots = [_plane(title, collected, target, "Collected", REAL)]
    if tests := run.records("test", "paths"):
        tested = [np.array(path) for path in tests[-1]["paths"][:MOST_PATHS]]
        plots.append(_plane("Tested with the controller", tested, target, "Tested", MODEL))
    caption = (
        "Each path starts at a dot. The collected ones show where the model has data, and a good "
        "controller's run to the target and stop there."
    )
    return Section("Paths in the plane", figures=[Figure(caption, plots)])


def _plane(
    title: str, states: Sequence[np.ndarray], target: np.ndarray, label: str, colour: str
) -> Plot:
    joined = np.vstack([part for path in states for part in (path[:, :2], [np.nan, np.nan])])
    starts = np.array([path[0, :2] for path in states])
    marks = [
        Mark("faint", *joined.T, label, colour),
        Mark("dots", *starts.T, colour=colour),
        Mark("cross", target[:1], target[1:2], "Target", ACCENT),
    ]
    return Plot(title, "Position: first axis across, second axis up", marks, equal_units=True)
