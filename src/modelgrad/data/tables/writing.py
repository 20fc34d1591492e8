"""Writing trajectories and other columns as a table."""

import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from modelgrad.data.tables.columns import DESCRIPTION, FORMULA, Request
from modelgrad.data.tables.description import describe, described, own_column, signal_names
from modelgrad.data.tables.formats import open_table
from modelgrad.data.trajectories import Trajectories
from modelgrad.errors import InputError, import_extra
from modelgrad.storage import PathLike, check_ours, replacing

EXCEL_ROWS = 1_048_576
EXCEL_CHARACTERS = 32_767


def write(data: Trajectories, path: PathLike, overwrite: bool = False) -> None:
    """Write a plain table from which `read(path)` gives the same trajectories again.

    Without `overwrite`, it replaces only a table that it wrote.
    """
    signals, names = data.signals, signal_names(data.signals)
    if DESCRIPTION in map(str.casefold, names):
        raise InputError(f"A written table keeps the name {DESCRIPTION!r} for itself.")
    terminated = np.zeros(len(data.states), int)
    terminated[data.last_rows] = data.terminated
    description = np.full(len(data.states), "", object)
    description[0] = describe(signals)
    values = np.hstack([data.states, data.actions, data.known], dtype=np.float64)
    rewards = {} if data.rewards is None else {own_column("reward", signals): data.rewards}
    columns = {
        own_column("episode", signals): np.repeat(np.arange(len(data.lengths)), data.lengths),
        **dict(zip(names, values.T, strict=True)),
        **{name: column.astype(np.float64) for name, column in rewards.items()},
        own_column("terminated", signals): terminated,
        DESCRIPTION: description,
    }
    write_table(columns, path, overwrite)


def write_table(columns: Mapping[str, ArrayLike], path: PathLike, overwrite: bool = False) -> None:
    """Write columns of one length, whole or not at all, in the format that the ending names.

    Without `overwrite`, it replaces only a table with the same columns.
    """
    writer = WRITERS[check_ending(path)]
    arrays = {str(name): np.asarray(column) for name, column in columns.items()}
    shapes = {name: array.shape for name, array in arrays.items()}
    if len(set(shapes.values())) != 1 or any(len(shape) != 1 for shape in shapes.values()):
        raise InputError(f"A table takes columns of one length, not of the shapes {shapes}.")
    if not overwrite:
        check_ours(Path(path), partial(_is_like, list(arrays)))
    with replacing(path) as scratch:
        writer(pd.DataFrame(arrays), scratch)


def _is_like(names: list[str], path: Path) -> bool:
    request = Request.of(states=None if DESCRIPTION in names else names)
    table = open_table(path, request)
    if DESCRIPTION in names:
        return bool(described(table))
    return table.header.names in (names, [*names, "index"])  # a Parquet file is read with its index


def check_ending(path: PathLike) -> str:
    """The path's ending, if a table can be written there. Ask before collecting costly data."""
    ending = Path(path).suffix.lower()
    if ending not in WRITERS:
        raise InputError(f"Cannot write {path}: the name must end in one of {', '.join(WRITERS)}.")
    if ending in NEEDS:
        import_extra(NEEDS[ending], "tables")
    return ending


def _write_text(frame: pd.DataFrame, path: Path, separator: str) -> None:
    header = [FORMULA.sub("'", name) for name in frame.columns]
    frame.replace(FORMULA, "'", regex=True).to_csv(path, sep=separator, index=False, header=header)


def _write_excel(frame: pd.DataFrame, path: Path) -> None:
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    words = [*frame.columns, *frame.select_dtypes(exclude="number").astype(str).stack().dropna()]
    if len(frame) >= EXCEL_ROWS or any(
        len(word) > EXCEL_CHARACTERS or ILLEGAL_CHARACTERS_RE.search(word) for word in words
    ):
        raise InputError(
            f"An .xlsx file holds under {EXCEL_ROWS:,} rows, {EXCEL_CHARACTERS:,} characters in a "
            "cell, and no control characters. Write this table as .csv or .parquet."
        )
    with pd.ExcelWriter(path, engine="openpyxl") as book:
        frame.replace([np.inf, -np.inf], np.nan).to_excel(book, index=False)
        # Left to itself, openpyxl makes "=1+1" a formula and drops a float's 17th digit.
        for cell in chain.from_iterable(book.book.active):
            if isinstance(value := cell.value, str | float) and value != "":
                cell.value, cell.data_type = str(value), "s" if isinstance(value, str) else "n"


def _write_npz(frame: pd.DataFrame, path: Path) -> None:
    # np.savez would take a column named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, column in frame.items():
            if name == DESCRIPTION:  # NumPy would pad every empty cell to the first one's size
                column = column.head(1)
            array = column.to_numpy(str if column.dtype.kind == "O" else None)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)


NEEDS = {".parquet": "pyarrow", ".xlsx": "openpyxl"}
WRITERS: dict[str, Callable[[pd.DataFrame, Path], None]] = {
    ".csv": partial(_write_text, separator=","),
    ".tsv": partial(_write_text, separator="\t"),
    ".parquet": partial(pd.DataFrame.to_parquet, index=False),
    ".xlsx": _write_excel,
    ".npz": _write_npz,
}
