"""A run is one folder: JSON, safetensors, the steps as they were taken, metrics and a report."""

import warnings
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

from modelgrad.agent import Agent
from modelgrad.errors import InputError
from modelgrad.runs.contents import Made, begins, parts, supersedes
from modelgrad.runs.folder import RunFolder
from modelgrad.storage import PathLike

# The folder that each was loaded from or trained in, to which it may be saved unasked.
HOMES: WeakKeyDictionary[Made, Path] = WeakKeyDictionary()


def load(path: PathLike) -> Made:
    """Open a run folder: its agent if it has one, and otherwise its model."""
    made = RunFolder(path).read()
    HOMES[made] = Path(path).resolve()
    if isinstance(made, Agent) and not made.trained:
        warnings.warn(
            f"{path} holds {made.steps:,} steps, but nothing has been learned from them yet. "
            "Resume the run to get a controller.",
            stacklevel=2,
        )
    return made


def save(made: Made, path: PathLike, overwrite: bool = False) -> None:
    """Write a new run folder. `overwrite` replaces a run that is there, and no other file."""
    _, model = parts(made)
    at_home = Path(path).resolve() in (HOMES.get(made), model and HOMES.get(model))
    with RunFolder(path) as folder:
        if at_home and folder.holds_run and not overwrite:
            update(path, made)
        else:
            folder.create(made, overwrite)
            folder.report(made)


def update(path: PathLike, made: Made) -> Path | None:
    """Add a controller, or new metrics such as a test, to the run that it was made from.

    A different controller that was there moves to a subfolder, which is returned.
    """
    with RunFolder(path) as folder:
        current = folder.open()
        if not begins(current.data, made.data):
            raise InputError(f"{path} holds a run with other data. Choose another folder.")
        kept = folder.set_aside(current) if supersedes(made, current) else None
        if isinstance(made, Agent):
            made = replace(made, data=current.data)
        folder.commit(made)
        folder.report(made)
        return kept
