"""CSV and other delimited text."""

import csv
import io
import math
import re
import warnings
from codecs import BOM_UTF16
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd
from charset_normalizer.constant import IANA_SUPPORTED

from modelgrad.data.tables.columns import FORMULA, Header, Request
from modelgrad.data.tables.limits import MAX_CELLS, MAX_ROWS, check_shape
from modelgrad.data.tables.numerals import decimal_marks, numbers
from modelgrad.data.tables.table import HEAD_ROWS, WAY_IN, Page, Table, body, locate
from modelgrad.errors import InputError

HEAD_BYTES = 1 << 21
WESTERN = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
SPACES = " "
# Aligned columns whose names or dates hold single spaces.
ALIGNED = "  "
ALIGNED_GAP = re.compile(r"[ \t]{2,}|\t|(?<=\d) (?=[+\-]?\.?\d[\d.,eE+\-]*(?:\s|$))")
SEPARATORS = ("\t", ";", ",", "|", SPACES, ALIGNED)
# Forms that single devices write, by what most of their lines hold.
NOT_TABLES = {
    r"[\x00-\x08]": "the file is not text",
    r"^[^;]*\d[\s,][^;]*;$|^\s*\[[-+\d.e]+[\s,]": "the rows are inside brackets",
    r'^"[^"]*[,;\t][^"]*"$': "each row is one quoted cell",
    r"(\b[A-Za-z_]\w* ?= ?-?\d.*){2}": "the lines are name=value pairs, not a table",
    r"(\b[A-Za-z_]\w* ?: ?-?\d.*){2}": "the lines are name:value pairs, not a table",
}
# Beyond those that pandas knows. Naming them keeps their columns on the parser's fast path.
COMMON_MISSING = ["-", "NAN", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!"]
# From version 3.1 on, pandas parses every digit without being asked.
EXACT: dict[str, Any] = (
    {}
    if [*map(int, pd.__version__.split(".")[:2])] >= [3, 1]
    else {"float_precision": "round_trip"}
)


def read_delimited(path: Path, request: Request) -> Table:
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    # The cut must not fall within a character.
    head = head.rstrip(bytes(range(128, 256))) if len(head) == HEAD_BYTES else head
    # A log has too little prose to show its code page, but the names asked for rule out most.
    words = re.findall(r"[^\x00-\x7f]+", str(request))
    # Lone accents and signs, as in "T (°C)", would pass for halves of Chinese characters.
    known = IANA_SUPPORTED if words or re.search(rb"[\x80-\xff]{3}", head) else WESTERN
    pages = [
        page
        for page in known
        if all(w.encode(page, "namereplace").removeprefix(BOM_UTF16) in head for w in words)
    ]
    found = charset_normalizer.from_bytes(head, cp_isolation=pages, threshold=math.inf)
    if (text := min(found, key=lambda match: match.encoding != "utf_8", default=None)) is None:
        raise InputError(f"{path}: the file is not text. {WAY_IN}")
    lines = io.StringIO(str(text), newline=None).readlines()[:HEAD_ROWS]
    encoding = "utf_8_sig" if text.encoding in ("ascii", "utf_8") else text.encoding
    for sign, form in NOT_TABLES.items():
        if sum(bool(re.search(sign, line[:200].strip())) for line in lines) >= len(lines) / 2 > 0:
            try:  # the named columns may be numbers all the same
                table = _read(path, encoding, lines, request)
                numbers(table, request.positions(table.header, "states")[0])
            except (InputError, IndexError) as error:
                raise InputError(f"{path}: {form}. {WAY_IN}") from error
    return _read(path, encoding, lines, request)


def _read(path: Path, encoding: str, lines: list[str], request: Request) -> Table:
    pages = [_page(lines, separator) for separator in SEPARATORS]
    layout = locate(str(path), pages, request)
    separator, header = SEPARATORS[layout.page], layout.header
    first_rows = pages[layout.page][layout.first_row :]
    marks = decimal_marks(pd.Series([cell for row in first_rows[:100] for cell in row], dtype=str))
    # R writes each row's name, quoted or counted from 1, with no cell for them in the header.
    is_named = lines[-1][0] == '"' or all(r[:1] == [str(n)] for n, r in enumerate(first_rows, 1))
    if is_named and all(any(row[len(header.names) :]) for row in first_rows):
        header = Header(header.source, ["", *header.labels])
    decimal, width = "," if marks == {","} and separator != "," else ".", len(header.names)
    if separator == ";" and not marks:
        # Either mark may yet group thousands, so the parser must leave both alone.
        decimal, marks = "\x01", frozenset(".,")
    # One more column than the rows should have, to see a row that runs over.
    spare = max([width, *map(len, first_rows)]) + 1

    def uneven(row: object, comparison: str) -> InputError:
        return InputError(
            f"{path}, row {row}: there are {comparison} cells than the table's {width} columns, "
            f"so it is unclear which is which. {WAY_IN}"
        )

    def parse(**options: Any) -> pd.DataFrame:
        with path.open(encoding=encoding, errors="replace") as file, warnings.catch_warnings():
            # Columns that mix numbers and text are sorted out later, with a better message.
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            list(islice(_rows(file, separator), layout.first_row))
            return pd.read_csv(
                io.StringIO("".join(map(_tabbed, file))) if separator == ALIGNED else file,
                sep={SPACES: r"\s+", ALIGNED: "\t"}.get(separator, separator),
                names=range(spare),
                skip_blank_lines=False,
                skipinitialspace=True,
                na_values=COMMON_MISSING,
                nrows=min(MAX_ROWS, MAX_CELLS // width) + 1,
                **options,
            )

    try:
        cells = parse(decimal=decimal, **EXACT)
    except pd.errors.ParserError as error:
        if line := re.search(r"fields in line (\d+)", str(error)):
            raise uneven(layout.first_row + int(line[1]), "more") from error
        raise InputError(f"{path} is damaged or cut off: {error}") from error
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
        raise uneven(long.idxmax(), "more")
    if is_spaced and (short := ~present[width - 1].iloc[:-1]).any():
        raise uneven(short.idxmax(), "fewer")
    return Table(header, [cells[position] for position in range(width)], marks, notes)


def _page(lines: list[str], separator: str) -> Page:
    try:
        rows = [[cell.strip() for cell in row] for row in _rows(iter(lines), separator)]
    except csv.Error:  # a cell of absurd length, so this is not the separator
        return []
    return [[c.removeprefix("'") if FORMULA.match(c) else c for c in row] for row in rows]


def _rows(lines: Iterator[str], separator: str) -> Iterator[list[str]]:
    if separator == ALIGNED:
        return csv.reader(map(_tabbed, lines), delimiter="\t")
    if separator == SPACES:
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _tabbed(line: str) -> str:
    return ALIGNED_GAP.sub("\t", line.strip()) + "\n"
