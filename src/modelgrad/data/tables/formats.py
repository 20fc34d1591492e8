"""Opening a file or a DataFrame as a table."""

import os
import zipfile
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from modelgrad.data.tables.columns import Header, Request
from modelgrad.data.tables.delimited import read_delimited
from modelgrad.data.tables.limits import check_bytes, check_shape
from modelgrad.data.tables.numerals import decimal_marks
from modelgrad.data.tables.table import HEAD_ROWS, WAY_IN, Table, body, locate
from modelgrad.errors import InputError, import_extra


def open_table(source: Any, request: Request) -> Table:
    if isinstance(source, pd.DataFrame):
        return _from_frame("The DataFrame", source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"source must be files or DataFrames, not a {type(source).__name__}.")
    ending = (source := Path(source)).suffix.lower()
    if ending in (".xls", ".ods", ".gz", ".zip"):
        raise InputError(f"{source}: {ending} files are not read. Save the table as .csv or .xlsx.")
    try:
        check_bytes(str(source), source.stat().st_size)
        if ending not in BINARY_READERS:
            return read_delimited(source, request)
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror or error}.") from error
    try:
        return BINARY_READERS[ending](source, request)
    except InputError, MemoryError:
        raise
    except Exception as error:  # each of these libraries has many ways to fail on a damaged file
        raise InputError(f"Cannot read {source} as a {ending} file: {error}") from error


def _read_excel(path: Path, request: Request) -> Table:
    import_extra("openpyxl", "tables")
    _check_unpacked_size(path)
    with pd.ExcelFile(path, engine="openpyxl") as book:
        parse: Any = partial(pd.read_excel, book, header=None, dtype=object, na_filter=False)
        heads = [parse(sheet, nrows=HEAD_ROWS) for sheet in book.sheet_names]
        pages = [[[str(cell).strip() for cell in row] for row in head.values] for head in heads]
        layout = locate(str(path), pages, request)
        cells = parse(sheet := book.sheet_names[layout.page]).iloc[layout.first_row :]
    check_shape(str(path), *cells.shape)
    cells.index += 1
    empty = cells.eq("")
    cells, notes = body(cells.mask(empty), empty.all(axis=1).to_numpy())
    if len(heads) > 1:
        notes.append(f"Read the sheet {sheet!r}.")
    # Only a number stored as text shows which decimal mark its writer uses.
    texts = [cell for cell in cells.head(100).to_numpy().ravel() if isinstance(cell, str)]
    columns = [cells[position].infer_objects() for position in cells]
    return Table(layout.header, columns, decimal_marks(pd.Series(texts, dtype=str)), notes)


def _read_parquet(path: Path, request: Request) -> Table:
    metadata = import_extra("pyarrow.parquet", "tables").read_metadata(path)
    check_shape(str(path), metadata.num_rows, metadata.num_columns)
    return _from_frame(str(path), pd.read_parquet(path))


def _read_npz(path: Path, request: Request) -> Table:
    _check_unpacked_size(path)
    with np.load(path, allow_pickle=False) as arrays:
        return _from_arrays(str(path), dict(arrays))


def _read_mat(path: Path, request: Request) -> Table:
    import scipy.io

    if scipy.io.matlab.matfile_version(str(path))[0] == 2:
        with import_extra("h5py", "tables").File(path) as file:
            return _from_arrays(str(path), dict(_fields(file)))
    with suppress(TypeError):  # whosmat cannot list an object
        check_bytes(f"{path}, unpacked,", sum(8 * prod(v[1]) for v in scipy.io.whosmat(path)))
    return _from_arrays(str(path), dict(_fields(scipy.io.loadmat(path, simplify_cells=True))))


def _fields(value: Any, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The arrays of numbers within MATLAB's structs and cells, as `run.channels[0].data`."""
    if isinstance(value, Mapping):
        for key in (key for key in value if not key.startswith(("#", "__"))):
            yield from _fields(value[key], f"{name}.{key}".lstrip("."))
    elif isinstance(value, list):
        for index, each in enumerate(value):
            yield from _fields(each, f"{name}[{index}]")
    elif hasattr(value, "dtype") and value.dtype.kind in "biuf":
        check_bytes(f"{name}, unpacked,", value.nbytes)
        yield name, np.asarray(value)


def _from_arrays(source: str, arrays: Mapping[str, np.ndarray]) -> Table:
    """A vector is a column, and a matrix `x` is the columns `x[0]`, `x[1]` and so on."""
    columns: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        if array.ndim and array.size == max(array.shape) > 0:
            columns[name] = array.ravel()
        elif array.ndim == 2 and array.size:
            tall = array if len(array) >= array.shape[1] else array.T
            check_shape(source, *tall.shape)
            columns |= {f"{name}[{index}]": column for index, column in enumerate(tall.T)}
    if not columns:
        raise InputError(f"{source} holds no plain vectors or matrices of numbers. {WAY_IN}")
    check_shape(source, max(map(len, columns.values())), len(columns))
    return Table(Header(source, list(columns)), [pd.Series(each) for each in columns.values()])


def _from_frame(source: str, frame: pd.DataFrame) -> Table:
    """The index comes last, so that the columns keep their positions. Rows count from 0."""
    check_shape(source, *frame.shape)
    labels: list[Hashable] = list(frame.columns)
    columns = [column.reset_index(drop=True) for _, column in frame.items()]
    for level, name in enumerate(frame.index.names):
        if (label := name or "index") not in labels:
            labels.append(label)
            columns.append(pd.Series(frame.index.get_level_values(level)))
    return Table(Header(source, labels), columns)


def _check_unpacked_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        check_bytes(f"{path}, unpacked,", sum(entry.file_size for entry in archive.infolist()))


BINARY_READERS = {
    ".xlsx": _read_excel,
    ".xlsm": _read_excel,
    ".parquet": _read_parquet,
    ".npz": _read_npz,
    ".mat": _read_mat,
}
