"""Checks on where a result is to go, made before the work rather than after it."""

import os
from pathlib import Path

from modelgrad import storage
from modelgrad.errors import InputError


def check_run(path: Path, overwrite: bool, resumable: bool = False) -> None:
    from modelgrad.runs.folder import RunFolder

    _check_parent(path)
    folder = RunFolder(path)
    if folder.holds_run and not overwrite:
        other = "Add --resume to go on with it, or" if resumable else "Choose another name, or add"
        raise InputError(f"{path} already exists. {other} --overwrite to replace it.")
    folder.check_free(overwrite)


def check_file(path: Path, overwrite: bool) -> None:
    _check_parent(path)
    with storage.writing(path):
        is_folder, exists = path.is_dir(), path.exists()
    if is_folder:
        raise InputError(f"{path} is a folder. Give the name of a file.")
    if exists and not overwrite:
        raise InputError(
            f"{path} already exists. Choose another name, or add --overwrite to replace it."
        )


def check_table(path: Path, overwrite: bool) -> None:
    from modelgrad.data.tables.writing import check_ending

    check_file(path, overwrite)
    check_ending(path)


def _check_parent(path: Path) -> None:
    nearest = next(filter(os.path.lexists, path.absolute().parents), path)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"Cannot write {path}: {nearest} is no folder that you may write in.")
