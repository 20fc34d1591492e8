"""Tables whose columns each have rows of their own: the long format, and files to be joined."""

import re
from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from modelgrad.data.tables.columns import Header, Request
from modelgrad.data.tables.table import Table
from modelgrad.errors import InputError

VALUE = re.compile(r"_?(val(ue)?|state|reading|wert|valeur|valor)", re.IGNORECASE)


def widened(table: Table, request: Request) -> Table:
    """If the names asked for are not in the header but in a column, one more column for each."""
    header = table.header
    if any(request.held_by(header)) or not request.roles["time"]:
        return table
    for position, names in enumerate(table.columns):
        tags = names.dropna().unique() if names.dtype.kind == "O" else []
        if not any(request.held_by(Header("", list(tags)))):
            continue
        spare = set(range(len(header.names))) - {*request.positions(header, "time"), position}
        found = [at for at in spare if VALUE.fullmatch(header.names[at])]
        found = found or [at for at in spare if len(spare) < 2 or table.columns[at].dtype == float]
        if len(found) != 1:
            raise InputError(f"{header.source} is in long format. Call its values' column 'value'.")
        groups = dict(list(table.columns[found[0]].groupby(names)))
        wide = Header(header.source, [*header.labels, *groups])
        return Table(wide, [*table.columns, *groups.values()], table.marks, table.notes, True)
    return table


def joined(tables: Sequence[Table], request: Request) -> Table:
    """The rows of all the tables, counted on from one to the next, under all their names."""
    parts, rows = defaultdict(list), 0
    stamps = [tables[0].header.names[at] for at in request.positions(tables[0].header, "time")]
    for table in tables:
        times = request.positions(table.header, "time")
        for at, cells in enumerate(table.columns):
            # The time's columns are one in all the tables, also where they are given by position.
            name = stamps[times.index(at)] if at in times else table.header.names[at]
            parts[name].append(cells.set_axis(cells.index + rows))
        rows += table.columns[times[0]].index.max() + 1
    header = Header(" + ".join(table.header.source for table in tables), list(parts))
    notes = [note for table in tables for note in table.notes]
    return Table(header, list(map(pd.concat, parts.values())), tables[0].marks, notes, True)
