"""`load`: a run folder as an agent or a model."""

import warnings
from pathlib import Path

from modelgrad.agent import Agent
from modelgrad.compute.runtime import learning
from modelgrad.model import Model
from modelgrad.results import FitResult
from modelgrad.runs.folder import RunFolder
from modelgrad.storage import PathLike


@learning()
def load(path: PathLike) -> Agent | Model:
    """Open a run folder: its agent if it has one, and otherwise its model."""
    made = RunFolder(path).read()
    made.home = Path(path).resolve()
    if isinstance(made, FitResult):
        return Model(**vars(made))
    if not made.trained:
        warnings.warn(
            f"{path} holds {made.steps:,} steps, but nothing has been learned from them yet. "
            "Resume the run to get a controller.",
            stacklevel=3,
        )
    return Agent.of(made)
