"""A run is one folder: JSON, safetensors, the steps as they were taken, metrics and a report."""

from dataclasses import replace
from pathlib import Path

from modelgrad.compute.runtime import learning
from modelgrad.errors import InputError
from modelgrad.results import ControlResult, Result, parts
from modelgrad.runs.contents import begins, supersedes
from modelgrad.runs.folder import RunFolder
from modelgrad.storage import PathLike


@learning()
def save(result: Result, path: PathLike, overwrite: bool = False) -> None:
    """Write a new run folder. `overwrite` replaces a run that is there, and no other file."""
    _, model = parts(result)
    at_home = Path(path).resolve() in (result.home, model and model.home)
    with RunFolder(path) as folder:
        if at_home and folder.holds_run and not overwrite:
            update(path, result)
        else:
            folder.create(result, overwrite)
            folder.report(result)


@learning()
def update(path: PathLike, result: Result) -> Path | None:
    """Add a controller, or new metrics such as a test, to the run that it was made from.

    A different controller that was there moves to a subfolder, which is returned.
    """
    with RunFolder(path) as folder:
        current = folder.open()
        if not begins(current.data, result.data):
            raise InputError(f"{path} holds a run with other data. Choose another folder.")
        kept = folder.set_aside(current) if supersedes(result, current) else None
        if isinstance(result, ControlResult):
            result = replace(result, data=current.data)
        folder.commit(result)
        folder.report(result)
        return kept
