"""A table's cells as the file holds them, and where on a page of cells the table starts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mean, median_high
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from modelgrad.data.tables.columns import Header, Request
from modelgrad.data.tables.limits import check_shape
from modelgrad.errors import InputError
from modelgrad.wording import count

# The header and the first data must lie within this many rows of the top.
HEAD_ROWS = 500
NUMBER_OR_DATE = re.compile(
    r"[(+\-\u2212]?[.,]?\d[\d.,']*(\s\d{3}[\d.,]*)*(e[+\-]?\d+)?[)\-]?|true|false"
    r"|\d+[-/.:]\d+([-/.:][\d\-/.,:+ tzapm]+)?",
    re.IGNORECASE,
)
MISSING = r"|-+|\?|[+\-]?(?:nan|inf|infinity)|n/?a|null|none|unavailable|unknown|#[a-z/0]+[!?]?"
WAY_IN = "A table that you load yourself goes in as a DataFrame: mg.read(frame, states=..., ...)."
# A comment, a code fence, or the zero bytes that a logger leaves when it loses power.
COMMENT = r"#(?:\s|$)|`{3}|\x00+$"
FOOTER = re.compile(r"(grand )?(totals?|sum|average|mean|end)\b", re.IGNORECASE)

# The top rows of a sheet, or of a text that was cut up at one separator.
Page = Sequence[Sequence[str]]


@dataclass
class Table:
    header: Header
    # Each column's index holds the row numbers that the user sees in the file.
    columns: Sequence[pd.Series]
    # The decimal marks that the file's first rows show beyond doubt.
    marks: frozenset[str] = frozenset()
    notes: list[str] = field(default_factory=list)
    # Whether each column has rows of its own, which only their times relate.
    is_sparse: bool = False

    def fault(self, position: int, wrong: pd.Series, cause: str) -> InputError:
        """An error about the first of some wrong cells."""
        return InputError(
            f"{self.header.source}, row {wrong.index[0]}, {self.header.title(position)}: "
            f"{str(wrong.iloc[0])[:60]!r} {cause}"
        )

    def require(self, position: int, cells: pd.Series, right: pd.Series, cause: str) -> None:
        if not right.all():
            raise self.fault(position, cells[~right], cause)


class Layout(NamedTuple):
    page: int
    header: Header
    first_row: int
    # Whether the header holds the names that were asked for, and one for each cell; how like a
    # table the page is; and whether the rows reach the header's last name.
    merit: tuple[bool, bool, float, bool]


def locate(source: str, pages: Sequence[Page], request: Request) -> Layout:
    """The page whose header holds the user's names; failing that, the one most like a table."""
    found = (_layout(source, index, page, request) for index, page in enumerate(pages))
    layouts = list(filter(None, found))
    if not layouts:
        raise InputError(f"{source} has no rows of numbers.")
    best = max(layouts, key=lambda layout: layout.merit)
    check_shape(source, 1, len(best.header.names))
    return best


def body(cells: pd.DataFrame, empty: Bool[np.ndarray, " row"]) -> tuple[pd.DataFrame, list[str]]:
    """The rows under a header, less empty rows, comments and a closing row of totals."""
    skipped, filled, notes = empty.copy(), np.flatnonzero(~empty), []
    if len(filled) and (inner := empty[filled[0] : filled[-1]].sum()):
        notes.append(f"Skipped {count(int(inner), 'empty row')}.")
    first = cells.iloc[:, 0]
    if not pd.api.types.is_numeric_dtype(first):
        skipped = skipped | first.astype(str).str.match(COMMENT, na=False).to_numpy()
    for row in np.flatnonzero(~skipped)[:-4:-1]:
        label, above = (str(next(iter(cells.iloc[at].dropna()), "")) for at in (row, row - 1))
        if not FOOTER.match(label) or label == above:
            break
        skipped[row] = True
        notes.append(f"Left out row {cells.index[row]}, which starts with {label!r}.")
    return (cells[~skipped] if skipped.any() else cells), notes


def _layout(source: str, index: int, page: Page, request: Request) -> Layout | None:
    counts = [_data_cells(row) for row in page]
    data_rows = np.flatnonzero(counts).tolist()
    # A list of channels above the table may hold the names too, so the last such row counts.
    named = None
    for row, cells in enumerate(page):
        if named is not None and counts[row]:
            break
        has_text = counts[row] < sum(map(bool, cells))
        if has_text and request.is_named_by(_header(source, cells, 0)):
            named = row
    if named is not None:
        first_row, labels = next((row for row in data_rows if row > named), named + 1), page[named]
    elif data_rows:
        usual = median_high(counts[row] for row in data_rows[-50:])
        full = next(row for row in data_rows if counts[row] > usual / 2)
        if _is_header(*page[full : full + 2]):
            first_row, labels = next((row for row in data_rows if row > full), full + 1), page[full]
        else:
            first_row, labels = full, _likely_labels(page[:full], page[full])
    else:
        return None
    width = median_high([len(cells) for cells in page[first_row:] if any(cells)] or [0])
    header = _header(source, labels, width)
    is_whole = named is not None and width <= len(header.names)
    merit = (named is not None, is_whole, _likeness(page), not any(header.names[width:]))
    return Layout(index, header, first_row, merit)


def _likely_labels(above: Page, first_data: Sequence[str]) -> Sequence[str]:
    """The row above the data that names the most columns. Units stand below names."""
    rows = [cells for cells in above if any(cells)][-2:]
    labels = max(rows, key=lambda cells: len(set(cells) - {""}), default=[])
    is_title = len(set(labels) - {""}) < 2 < len(first_data) or len(labels) < 2
    return [""] * len(first_data) if is_title else labels


def _header(source: str, cells: Sequence[str], width: int) -> Header:
    labels = list(cells)
    if labels[0] in ("#", "%") and len(labels) == width + 1 > 1:
        del labels[0]
    labels[0] = re.sub(r"^#+\s+", "", labels[0])
    return Header(source, labels if any(labels) else [""] * width)


def _is_header(cells: Sequence[str], below: Sequence[str] = ()) -> bool:
    """Whether these digits are names: pandas' 0, 1, 2, ..., or channels above their units."""
    numbers = list(cells[1:] if cells[0] == "" else cells)
    units = [cell for cell in below if not re.fullmatch(rf"(?i){MISSING}|.*[\d#].*", cell)]
    is_whole = _data_cells(cells) == sum(map(str.isdecimal, cells))
    is_numbering = len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
    return is_numbering or (is_whole and len(units) == len(cells))


def _data_cells(cells: Sequence[str]) -> int:
    if cells and cells[0].startswith("# "):
        return 0
    return sum(bool(NUMBER_OR_DATE.fullmatch(cell)) for cell in cells)


def _likeness(page: Page) -> float:
    """The mean share of data among the cells of the page's last rows. A lone cell is no row."""
    rows = [cells for cells in page if any(cells)][-50:]
    return mean((len(row) > 1) * _data_cells(row) / sum(map(bool, row)) for row in rows)
