"""A time column to seconds: numbers, dates, or times of day."""

import re

import numpy as np
import pandas as pd
from jaxtyping import Float

from modelgrad.data.tables.numerals import SPELLING, numbers, texts
from modelgrad.data.tables.table import Table

DAY = 86_400.0
TIME_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": DAY}
STAMP = re.compile(
    r"^(?P<date>[^:]*?)(?:(?:^|[ ,T_]+)(?P<first>\d+):(?P<second>\d\d(?:[.,]\d+)?)"
    r"(?::(?P<third>\d\d(?:[.,]\d+)?))? ?(?P<half>[AaPp][Mm])?)?$"
)
NUMERIC_DATE = re.compile(r"(\d\d?)([./\-])(\d\d?)[./\-](\d{4}|\d\d)")
# How a spreadsheet numbers the days of 2000 and of 2040.
SERIAL_DAYS = (36_526, 51_136)
NOT_A_TIME = "is neither a number nor a date or time."


def seconds(table: Table, position: int, unit: str) -> Float[np.ndarray, " row"]:
    """Seconds since the first stamp, with NaN where a stamp is missing."""
    cells = table.columns[position]
    if cells.dtype.kind in "mM":
        return _elapsed(cells).to_numpy(np.float64, na_value=np.nan)
    first = texts(cells.dropna().head(10))
    if cells.dtype.kind in "iuf" or first.str.fullmatch("|".join(SPELLING.values())).any():
        return _from_numbers(table, position, unit)
    stamps = texts(cells).str.removesuffix(" UTC")
    moments: pd.Series = pd.to_datetime(stamps, format="ISO8601", utc=True, errors="coerce")
    if first.str.match(r"\d+ days? ").any():  # durations, as pandas writes them
        moments = pd.to_timedelta(stamps, errors="coerce")
    if moments.notna().mean() > 0.5:
        _require(table, position, stamps, moments)
        elapsed = _elapsed(moments)
    else:
        elapsed = _from_local_spelling(table, position, stamps, unit)
    return elapsed.reindex(cells.index).to_numpy(np.float64)


def _elapsed(moments: pd.Series) -> pd.Series:
    return (moments - moments.min()) / pd.Timedelta(seconds=1)


def _require(table: Table, position: int, stamps: pd.Series, parsed: pd.Series) -> None:
    if parsed.isna().any():
        raise table.fault(position, stamps[parsed.isna()], NOT_A_TIME)


def _from_numbers(table: Table, position: int, unit: str) -> Float[np.ndarray, " row"]:
    name = table.header.names[position]
    values = numbers(table, position)
    first, last = np.fmin.reduce(values), np.fmax.reduce(values)
    hint = re.search(r"[_(\[ ](ms|us|ns|min|h)[)\]]?$", name)
    if unit == "s" and (hint or SERIAL_DAYS[0] < first <= last < SERIAL_DAYS[1]):
        what, other = (hint[1], hint[1]) if hint else ("a spreadsheet's count of days", "d")
        table.notes.append(
            f"Took {table.header.title(position)} as seconds. If it is in {what}, give "
            f"time_unit={other!r}."
        )
    return (values - first) * TIME_UNITS[unit]


def _from_local_spelling(table: Table, position: int, stamps: pd.Series, unit: str) -> pd.Series:
    parts = stamps.str.extract(STAMP)
    _require(table, position, stamps, parts["date"])
    first, second, third = (
        parts[field].fillna("nan").str.replace(",", ".").astype(np.float64)
        for field in ("first", "second", "third")
    )
    half = parts["half"].fillna("").astype(str).str.lower()
    hours = first.where(half == "", first % 12 + 12 * (half == "pm"))
    of_day = (3600 * hours + 60 * second + third.fillna(0)).fillna(0)
    if (parts["date"] != "").mean() > 0.5:
        return _with_dates(table, position, stamps, parts["date"], of_day)
    _require(table, position, stamps, first.where(parts["date"] == ""))
    turn = DAY
    if third.isna().all() and (half == "").all() and unit != "min":
        of_day, turn = of_day / 60, DAY / 24
        table.notes.append(
            f"Took {stamps.iloc[0]!r} as minutes and seconds. For hours and minutes, give "
            "time_unit='min'."
        )
    # A clock with no date starts again at midnight.
    return of_day + turn * (of_day.diff() < -turn / 2).cumsum()


def _with_dates(
    table: Table, position: int, stamps: pd.Series, dates: pd.Series, of_day: pd.Series
) -> pd.Series:
    """Read the dates day first and month first, and keep the order that the file bears out."""
    codes, distinct = pd.factorize(dates)
    readings = []
    for day_first in (True, False):
        ordered = pd.Series([_year_first(date, day_first) for date in distinct])
        days = pd.to_datetime(ordered, format="mixed", errors="coerce", utc=True)
        readings.append(_elapsed(days).to_numpy()[codes] + of_day)
    valid = [reading for reading in readings if reading.notna().all()]
    if not valid:
        _require(table, position, stamps, max(readings, key=pd.Series.count))
    valid = [reading for reading in valid if reading.is_monotonic_increasing] or valid[:1]
    if len(valid) == 1 or valid[0].equals(valid[1]):
        return valid[0]
    # In the wrong order, a log that runs through midnight skips a month there.
    unbroken = [reading for reading in valid if reading.diff().max() < DAY]
    if len(unbroken) == 1:
        return unbroken[0]
    raise table.fault(
        position,
        stamps,
        "is ambiguous: the day or the month may come first. Write dates as 2024-01-31.",
    )


def _year_first(date: str, day_first: bool) -> str | None:
    if not (match := NUMERIC_DATE.fullmatch(date)):
        return date if re.search(r"\d{4}|\d[ \-][A-Za-z]{3}", date) else None
    day, separator, month, year = match.groups()
    if not day_first and separator != ".":
        day, month = month, day
    century = "20" if len(year) == 2 else ""
    return f"{century}{year}-{month}-{day}" if int(month) <= 12 else None
