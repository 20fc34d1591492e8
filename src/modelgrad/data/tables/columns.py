"""Finding the columns that the user names in a table's header."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from modelgrad.data.signals import LOGGED_ROLES
from modelgrad.errors import InputError, suggest

Name = str | int
Columns = Name | Sequence[Name] | Mapping[str, Name]

# The column in which a table that `write` made describes itself.
DESCRIPTION = "modelgrad"
# A spreadsheet runs a cell that starts like this, unless an apostrophe stands before it.
FORMULA = re.compile(r"^(?='*\s*[=+\-@\t\r])")


class NamedColumn(NamedTuple):
    short: str
    # What to ask for to find this column in another log.
    name: Name
    position: int


class Header:
    """A table's column names, with "" for a column that has none."""

    def __init__(self, source: str, labels: Sequence[Any]) -> None:
        self.source, self.labels = source, list(labels)
        self.names = [str(label).strip() for label in labels]
        self._positions = defaultdict(list)
        for position, name in enumerate(self.names):
            # pandas calls a column with no name "Unnamed: 0".
            self._positions[_loosely(name or f"Unnamed: {position}")].append(position)

    def named(self, name: Name) -> list[int]:
        """The columns with this name. Letter case and spacing count only to break a tie."""
        if not isinstance(name, str):
            return [position for position, label in enumerate(self.labels) if label == name]
        alike = self._positions.get(_loosely(name or "Unnamed: 0"), [])
        return [position for position in alike if self.names[position] == name.strip()] or alike

    def holds(self, name: Name) -> bool:
        return bool(self.named(name)) or is_position(name)

    def column(self, short: str | None, name: Name) -> NamedColumn:
        positions = self.named(name)
        if len(positions) > 1:
            raise InputError(
                f"{self.source} has several columns named {name!r}. "
                f"Give the position of the one you mean: {' or '.join(map(str, positions))}."
            )
        if positions:
            return NamedColumn(short or str(name).strip(), name, positions[0])
        if not is_position(name):
            advice = suggest(str(name), filter(None, self.names))
            raise InputError(
                f"{self.source} has no column {name!r}. {advice if any(self.names) else self}"
            )
        position = int(name)
        if not 0 <= position < len(self.names):
            raise InputError(f"{self.source} has no column at position {position}. {self}")
        return NamedColumn(short or self.names[position] or f"column{position}", position, position)

    def title(self, position: int) -> str:
        """How a message refers to a column."""
        return f"column {self.names[position] or position!r}"

    def __str__(self) -> str:
        if not any(self.names):
            return f"It has no header, so give positions, from 0 to {len(self.names) - 1}."
        shown = [repr(name or position) for position, name in enumerate(self.names)]
        return f"Its columns are {', '.join(shown[:40])}{', ...' if len(shown) > 40 else '.'}"


@dataclass(frozen=True)
class Request:
    """The columns that were asked for, as (short name, name) pairs for each role."""

    roles: Mapping[str, Sequence[tuple[str | None, Name]]]

    @classmethod
    def of(cls, **roles: Columns | None) -> "Request":
        return cls({role: _pairs(role, given) for role, given in roles.items()})

    def names(self, header: Header, role: str) -> list[tuple[str | None, Name]]:
        """What a role asks for, once "A,B" and "T=Temperature" are taken apart."""
        return [pair for short, name in self.roles[role] for pair in _split(header, short, name)]

    def is_named_by(self, header: Header) -> bool:
        """Whether a row that holds these labels is the header that the user has in mind."""
        names = [name for role in self.roles for _, name in self.names(header, role)]
        return bool(header.named(DESCRIPTION)) or (
            all(map(header.holds, names)) and not all(map(is_position, names))
        )

    def positions(self, header: Header, role: str) -> list[int]:
        return [header.column(*pair).position for pair in self.names(header, role)]

    def held_by(self, header: Header) -> list[bool]:
        return [header.holds(name) for role in LOGGED_ROLES for _, name in self.names(header, role)]

    def find(self, header: Header) -> dict[str, list[NamedColumn]]:
        found = {
            role: [header.column(*pair) for pair in self.names(header, role)] for role in self.roles
        }
        for role, columns in found.items():
            if role not in (*LOGGED_ROLES, "time") and len(columns) > 1:
                raise InputError(f"{role} takes one column, not {len(columns)}.")
        signals = [column for role in LOGGED_ROLES for column in found[role]]
        for index, column in enumerate(signals):
            if any(column.position == other.position for other in signals[:index]):
                raise InputError(
                    f"{header.source}: {header.title(column.position)} is given twice among the "
                    "states, actions, disturbances and schedules."
                )
            if any(column.short == other.short for other in signals[:index]):
                raise InputError(f"Two columns have the short name {column.short!r}.")
        return found


def is_position(name: Name) -> bool:
    return isinstance(name, int) or name.strip().isdecimal()


def _pairs(role: str, given: Any) -> list[tuple[str | None, Name]]:
    many = isinstance(given, Iterable) and not isinstance(given, str)
    pairs: list[Any] = [(None, n) for n in (given if many else [] if given is None else [given])]
    if isinstance(given, Mapping):
        pairs = [(str(short), name) for short, name in given.items()]
    for _, name in pairs:
        if isinstance(name, bool) or not isinstance(name, str | Integral):
            raise InputError(f"{role} takes column names or positions, not {name!r}.")
    return [(short, str(name) if isinstance(name, str) else int(name)) for short, name in pairs]


def _split(header: Header, given: str | None, text: Name) -> list[tuple[str | None, Name]]:
    """Commas part names and "=" gives a short name, except within a name that the header holds."""
    if given or isinstance(text, int):
        return [(given, text)]
    pieces = text.split(",")
    longest = 1 + max((name.count(",") for name in header.names), default=0)
    pairs: list[tuple[str | None, Name]] = []
    while pieces:
        for count in range(min(longest, len(pieces)), 0, -1):
            name = ",".join(pieces[:count]).strip()
            short, _, rest = map(str.strip, name.partition("="))
            pair = (short, rest) if short and rest and not header.named(name) else (None, name)
            if header.holds(pair[1]):
                break
        pairs.append(pair)
        pieces = pieces[count:]
    return pairs


def _loosely(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().lstrip("#%' ").split())
