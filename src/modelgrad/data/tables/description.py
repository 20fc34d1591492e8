"""How a written table describes itself, so that it can be read with no arguments."""

import json

from modelgrad.data.signals import LOGGED_ROLES, Signals
from modelgrad.data.tables.columns import DESCRIPTION
from modelgrad.data.tables.table import Table
from modelgrad.errors import InputError


def signal_names(signals: Signals) -> list[str]:
    return [name for role in LOGGED_ROLES for name in getattr(signals, role)]


def own_column(role: str, signals: Signals) -> str:
    """The name of the episode, reward or terminated column, clear of the signals' names."""
    taken = {name.casefold() for name in signal_names(signals)}
    while role in taken:
        role += "_"
    return role


def describe(signals: Signals) -> str:
    try:
        return json.dumps(signals.to_json(), default=lambda value: value.tolist())
    except AttributeError as error:
        raise InputError(f"The environment's arguments must be plain values: {error}.") from error


def described(table: Table) -> Signals | None:
    """The signals of a table that `write` made; None for any other."""
    if not (positions := table.header.named(DESCRIPTION)):
        return None
    cells = table.columns[positions[0]].dropna()
    if (cells := cells[cells != ""]).empty:
        return None
    try:
        return Signals.from_json(json.loads(cells.iloc[0]))
    except (ValueError, TypeError, LookupError, AssertionError, RecursionError) as error:
        raise table.fault(
            positions[0], cells, "is damaged. Delete this column and name the others."
        ) from error
