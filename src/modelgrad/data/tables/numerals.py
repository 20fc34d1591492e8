"""Cells to numbers, however they are spelled."""

import numpy as np
import pandas as pd

from modelgrad.data.tables.table import MISSING, WAY_IN, Table

# Loggers write the largest float for "no value".
HUGE = 1e300
SWITCHES = {"true": "1", "false": "0", "on": "1", "off": "0"}
AMBIGUOUS = "is ambiguous: its mark may be decimal or may group thousands. Write it as 1234.5."
OTHER_MARK = {".": ",", ",": "."}
# How a number is written with each decimal mark, with or without groups of thousands.
SPELLING = {
    mark: rf"[+\-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
    r"(?:[eE][+\-]?\d+)?"
    for mark, other in OTHER_MARK.items()
}


def numbers(table: Table, position: int) -> pd.Series:
    """A column's values, with NaN where a cell is missing or not finite."""
    cells = table.columns[position]
    if cells.dtype.kind not in "biuf":
        # A number that is one already keeps its value, whatever mark the texts around it use.
        is_number = cells.map(type).isin([float, int]) if cells.dtype == object else cells.isna()
        parsed = _parse(table, position, texts(cells[~is_number]))
        cells = parsed.reindex(cells.index).fillna(cells[is_number].astype(np.float64))
    values = cells.to_numpy(np.float64, na_value=np.nan)
    return pd.Series(np.where(np.abs(values) < HUGE, values, np.nan), cells.index, copy=False)


def texts(cells: pd.Series) -> pd.Series:
    """The cells that are not missing, as plain text."""
    plain = cells.dropna().astype(str).str.normalize("NFKC").str.strip()
    return plain[~plain.str.lower().str.fullmatch(f"(?:{MISSING})")]


def decimal_marks(cells: pd.Series) -> frozenset[str]:
    """The marks that some cell can only have as its decimal mark: 12,5 but not 1,234."""
    plain = texts(cells).str.replace("\u2212", "-")
    fits = {mark: plain.str.fullmatch(spelling) for mark, spelling in SPELLING.items()}
    return frozenset(mark for mark in fits if (fits[mark] & ~fits[OTHER_MARK[mark]]).any())


def _parse(table: Table, position: int, cells: pd.Series) -> pd.Series:
    plain = cells.str.lower().str.replace("\u2212", "-").replace(SWITCHES)
    marks = (own := decimal_marks(plain)) or table.marks
    # Who writes 990 would not write 1.000 for 1.
    if len(marks) > 1 and not own and plain.str.fullmatch(r"\d{3}").any():
        marks = frozenset(OTHER_MARK[m] for m in ".," if plain.str.match(rf".*\{m}..0$").any())
    mark = min(marks) if len(marks) == 1 else "."
    if len(marks) != 1:
        doubtful = plain.str.contains("[.,]" if marks and not own else ",")
        table.require(position, cells, ~(doubtful & plain.str.fullmatch(SPELLING[","])), AMBIGUOUS)
    is_number = plain.str.fullmatch(SPELLING[mark])
    table.require(position, cells, is_number, f"is not a number. {WAY_IN}")
    ungrouped = plain.str.replace(f"[{OTHER_MARK[mark]} ']", "", regex=True)
    return ungrouped.str.replace(",", ".").astype(np.float64)
