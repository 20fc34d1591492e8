"""CSV and other delimited text."""

import csv
import io
import locale
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import pandas as pd

from modelgrad.data.tables.columns import Request, unguard_formula
from modelgrad.data.tables.limits import MAX_CELLS, MAX_ROWS, check_shape
from modelgrad.data.tables.numerals import decimal_marks
from modelgrad.data.tables.table import HEAD_ROWS, Layout, Page, Table, body, locate
from modelgrad.errors import InputError

HEAD_BYTES = 1 << 21
# A log has too little prose to tell more code pages apart than these. Latin-1 fits any bytes.
ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1", locale.getencoding()]
SPACES = " "
# Aligned columns whose names or dates hold single spaces.
ALIGNED = "  "
ALIGNED_GAP = re.compile(r"[ \t]{2,}|\t|(?<=\d) (?=[+\-]?\.?\d[\d.,eE+\-]*(?:\s|$))")
SEPARATORS = ("\t", ";", ",", "|", SPACES, ALIGNED)
# Beyond those that pandas knows. Naming them keeps their columns on the parser's fast path.
COMMON_MISSING = ["-", "NAN", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!"]
# From version 3.1 on, pandas parses every digit without being asked.
EXACT: dict[str, Any] = (
    {}
    if [*map(int, pd.__version__.split(".")[:2])] >= [3, 1]
    else {"float_precision": "round_trip"}
)


def read_delimited(path: Path, request: Request) -> Table:
    encoding, lines = _head(path)
    pages = [_page(lines, separator) for separator in SEPARATORS]
    layout = locate(str(path), pages, request)
    separator, header = SEPARATORS[layout.page], layout.header
    first_rows = pages[layout.page][layout.first_row :]
    marks = decimal_marks(pd.Series([cell for row in first_rows[:100] for cell in row], dtype=str))
    width = len(header.names)
    # One more column than the rows should have, to see a row that runs over.
    spare = max([width, *map(len, first_rows)]) + 1

    def parse(**options: Any) -> pd.DataFrame:
        with _opened(path, encoding, separator, layout) as text:
            return pd.read_csv(
                text,
                sep={SPACES: r"\s+", ALIGNED: "\t"}.get(separator, separator),
                header=None,
                names=range(spare),
                skip_blank_lines=False,
                skipinitialspace=True,
                na_values=COMMON_MISSING,
                nrows=min(MAX_ROWS, MAX_CELLS // width) + 1,
                **options,
            )

    cells = parse(decimal="," if marks == {","} and separator != "," else ".", **EXACT)
    check_shape(str(path), len(cells), width)
    cells.index += layout.first_row + 1
    is_spaced = separator in (SPACES, ALIGNED)
    # The parser gives NaN both for a cell that says so and for one that is not there.
    present = cells.notna()
    doubtful = ~present[width - 1] if is_spaced else ~present.any(axis=1)
    if doubtful.iloc[:-1].any():
        spelled = parse(converters={0: bool, width - 1: bool})[[0, width - 1]]
        present[[0, width - 1]] = spelled.to_numpy(bool)
    cells, notes = body(cells, ~present.any(axis=1).to_numpy())
    present = present.loc[cells.index]
    if (long := present.iloc[:, width:].any(axis=1)).any():
        raise _uneven(str(path), long.idxmax(), "more", width)
    if is_spaced and (short := ~present[width - 1].iloc[:-1]).any():
        raise _uneven(str(path), short.idxmax(), "fewer", width)
    return Table(header, [cells[position] for position in range(width)], marks, notes)


def _head(path: Path) -> tuple[str, list[str]]:
    """The file's encoding and its first lines."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    is_cut = len(head) == HEAD_BYTES
    # The cut must not fall within a character.
    whole = head.rstrip(bytes(range(128, 256))) if is_cut else head
    matches = charset_normalizer.from_bytes(whole, cp_isolation=ENCODINGS, threshold=math.inf)
    match = min(matches, key=lambda match: (match.encoding != "utf_8", match.chaos))
    lines = io.StringIO(str(match), newline=None).readlines()
    encoding = "utf_8_sig" if match.encoding == "utf_8" else match.encoding
    return encoding, lines[: -1 if is_cut and len(lines) > 1 else None][:HEAD_ROWS]


def _page(lines: list[str], separator: str) -> Page:
    rows = _rows(iter(lines), separator)
    try:
        return [[unguard_formula(cell.strip()) for cell in row] for row in rows]
    except csv.Error:  # a cell of absurd length, so this is not the separator
        return []


def _rows(lines: Iterator[str], separator: str) -> Iterator[list[str]]:
    if separator == ALIGNED:
        return csv.reader(map(_tabbed, lines), delimiter="\t")
    if separator == SPACES:
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _tabbed(line: str) -> str:
    return ALIGNED_GAP.sub("\t", line.strip()) + "\n"


@contextmanager
def _opened(path: Path, encoding: str, separator: str, layout: Layout) -> Iterator[IO[str]]:
    """The text from the first row of data on, with the parser's errors in the user's terms."""
    with path.open(encoding=encoding, errors="replace") as file, warnings.catch_warnings():
        # Columns that mix numbers and text are sorted out later, with a better message.
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        list(islice(_rows(file, separator), layout.first_row))
        try:
            yield io.StringIO("".join(map(_tabbed, file))) if separator == ALIGNED else file
        except pd.errors.ParserError as error:
            if line := re.search(r"fields in line (\d+)", str(error)):
                row = layout.first_row + int(line[1])
                raise _uneven(str(path), row, "more", len(layout.header.names)) from error
            raise InputError(f"{path} is damaged or cut off: {error}") from error


def _uneven(source: str, row: object, comparison: str, width: int) -> InputError:
    return InputError(
        f"{source}, row {row}: there are {comparison} cells than the table's {width} columns, so "
        "it is unclear which is which. Look for a separator within a number or a name."
    )
