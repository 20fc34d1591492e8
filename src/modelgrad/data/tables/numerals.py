"""Cells to numbers, however they are spelled."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from modelgrad.data.tables.table import Table

MISSING = r"|-+|\?|[+\-]?(?:nan|inf|infinity)|n/?a|null|none|#[a-z/0]+[!?]?"
# Loggers write the largest float for "no value".
HUGE = 1e300
SWITCHES = {"true": "1", "false": "0", "on": "1", "off": "0"}
OTHER_MARK = {".": ",", ",": "."}
# How a number is written with each decimal mark, with or without groups of thousands.
SPELLING = {
    mark: rf"[+\-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
    r"(?:[eE][+\-]?\d+)?"
    for mark, other in OTHER_MARK.items()
}


def numbers(table: Table, position: int) -> Float[np.ndarray, " row"]:
    """A column's values, with NaN where a cell is missing or not finite."""
    cells = table.columns[position]
    if cells.dtype.kind in "biuf":
        values = cells.to_numpy(np.float64, na_value=np.nan)
    else:
        # A number that is one already keeps its value, whatever mark the texts around it use.
        is_number = cells.map(type).isin([float, int]) if cells.dtype == object else cells.isna()
        parsed = _parse(table, position, texts(cells[~is_number]))
        values = parsed.reindex(cells.index).to_numpy(np.float64, copy=True)
        if cells.dtype == object:
            values[is_number] = cells[is_number].astype(np.float64)
    return np.where(np.abs(values) < HUGE, values, np.nan)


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
    marks = decimal_marks(plain) or table.marks
    if len(marks) == 1:
        [mark] = marks
    else:
        mark = "."
        if (doubtful := plain.str.fullmatch(SPELLING[","]) & plain.str.contains(",")).any():
            raise table.fault(
                position,
                cells[doubtful],
                "is ambiguous: its comma may be a decimal mark or may group thousands. "
                "Save the numbers with a decimal point and no grouping.",
            )
    if (wrong := ~plain.str.fullmatch(SPELLING[mark])).any():
        raise table.fault(position, cells[wrong], "is not a number.")
    ungrouped = plain.str.replace(f"[{OTHER_MARK[mark]} ']", "", regex=True)
    return ungrouped.str.replace(",", ".").astype(np.float64)
