"""A time column to seconds: numbers in some unit, dates, times of day or durations."""

import re
from datetime import UTC, datetime

import numpy as np
import pandas as pd
from dateutil import parser
from jaxtyping import Float

from modelgrad.data.tables.numerals import SPELLING, numbers, texts
from modelgrad.data.tables.table import Table
from modelgrad.errors import InputError

HOUR, DAY = 3600.0, 86_400.0
TIME_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": HOUR, "d": DAY}
UNIT_WORDS = "ns|nano [uµμ]s|micro|мкс ms|milli|мс s|ss min|minute|hh|мин h|hr|hour d|day"
# The years 2000 to 2045 in seconds since 1970, and in the days of a spreadsheet and of MATLAB.
EPOCH, SERIAL_DAYS = (9.4e8, 2.4e9), ((36_526, 53_000), (730_486, 747_000))
CLOCK_STEPS = np.outer([0.1, 0.2, 0.5, 1, 2, 3, 4, 5, 10, 15, 20, 30], [1, 60, HOUR])
# A clock within a date, and a zone's name, which is dropped. Its offset is kept.
STAMP = (
    r"^\[?(?P<before>.*?)[T_]?(?P<first>\d+):(?P<second>\d\d?(?:[.,]\d+)?)"
    r"(?::(?P<third>\d\d?(?:[.,]\d+)?))? ?(?P<half>[AaPp][Mm]\b)?(?P<after>.*?)\]?$"
)
ZONE = r"[(\[].*|[A-Z]\w+/\w+|\b(?!OCT|SAT)(?:[A-Z]{0,4}[TZ]|UTC|MSK)\b"
# For dates with no year, a leap year. A spreadsheet's durations count from the last day of 1899.
NO_YEAR, LEAP_DAY, NO_DATE = datetime(1904, 1, 1, tzinfo=UTC), 59, "1899-12-31"
NOT_A_TIME = "is neither a number nor a date or time. Give time_format if it is one."


def seconds(table: Table, at: list[int], unit: str | None, form: str | None) -> pd.Series:
    """Seconds since the earliest stamp, for the rows that have one. Several columns are joined."""
    cells, name = table.columns[at[0]].dropna(), table.header.names[at[0]]
    is_number = texts(cells.head(10)).str.fullmatch("|".join(SPELLING.values())).any()
    if is_number and not (form or at[1:]):
        return _from_numbers(table, at[0], unit or _named_unit(name))
    if cells.dtype.kind in "mM" and not at[1:]:
        return _without_clock_change(table, _elapsed(cells))
    stamps, *clocks = (texts(table.columns[each].convert_dtypes()) for each in at)
    for clock in clocks:
        stamps = stamps.str.removesuffix(" 00:00:00") + " " + clock.str.removeprefix("0 days ")
    dated, pattern = stamps, form or "ISO8601"
    if "%d" in pattern and not re.search("%[YyG]", pattern):  # which Python 3.15 refuses
        dated, pattern = f"{NO_YEAR.year} " + stamps, f"%Y {pattern}"
    try:
        moments = pd.to_datetime(dated, format=pattern, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise InputError(f"time_format: {error}") from error
    fits = moments.notna() | stamps.isna()
    if not (form or fits.all()):
        unit = unit or _named_unit(name.lower().replace("hh:mm", "min"))
        return _from_spelling(table, at[0], stamps.dropna(), unit)
    table.require(at[0], stamps, fits, f"does not fit the time_format {form!r}.")
    turn = DAY if form and not re.search("%[djcx]", form) else np.inf
    return _without_clock_change(table, _unwrapped(_elapsed(moments), turn))


def _elapsed(moments: pd.Series) -> pd.Series:
    return (moments - moments.min()) / pd.Timedelta(seconds=1)


def _named_unit(name: str) -> str | None:
    """The finest unit among the name's words."""
    spaced = re.sub("US/|(?<=[a-z])(?=[A-Z][a-zA-Z])", " ", name).lower()
    words = re.findall(r"[^\W_]+", re.sub("sec(ond)?s?|of.day", "s", spaced.replace("time", " ")))
    said = zip(TIME_UNITS, UNIT_WORDS.split(), strict=True)
    return next((u for u, stem in said for w in words if re.fullmatch(f"({stem})s?", w)), None)


def _from_numbers(table: Table, position: int, unit: str | None) -> pd.Series:
    values = numbers(table, position).dropna()
    low, high = values.min(), values.max()
    if not unit and re.fullmatch(r"(199|20[0-5])\d(\d\d){2,5}", digits := f"{low // 1:.0f}"):
        form = "%Y%m%d%H%M%S"[: len(digits) - 2]
        moments = pd.to_datetime(values.map("{:f}".format).str[:-7], format=form, errors="coerce")
        if moments.notna().all():
            return _without_clock_change(table, _elapsed(moments) + values % 1)
    if not unit and any(start < low < high < end for start, end in SERIAL_DAYS):
        steps = values.diff().abs()
        step = steps[steps < 3 * steps[steps > 0].median()].mean()
        is_round = np.isclose(step, float(f"{step:.2g}"), rtol=2e-3, atol=0)
        if "dat" in table.header.names[position].lower() or not is_round:
            is_clock = np.isclose(step * DAY, [*CLOCK_STEPS.flat, DAY], rtol=0.01).any()
            doubt = "may count seconds, or days as a spreadsheet does. Give time_unit='s' or 'd'."
            table.require(position, values, values.notna() & bool(is_clock), doubt)
            return _without_clock_change(table, (values - low) * DAY)
    sized = (u for u in ("ns", "us", "ms") if EPOCH[0] < low * TIME_UNITS[u] < EPOCH[1])
    return (values - low) * TIME_UNITS[unit or next(sized, "s")]


def _from_spelling(table: Table, position: int, stamps: pd.Series, unit: str | None) -> pd.Series:
    """Dates go to dateutil, which is slow, so the clocks are taken off first. They may pass 24."""
    parts = stamps.str.extract(STAMP)
    first, second, third = (
        parts[field].fillna("nan").str.replace(",", ".").astype(np.float64)
        for field in ("first", "second", "third")
    )
    half = parts["half"].fillna("").astype(str).str.lower()
    hours = first.where(half == "", first % 12 + 12 * (half == "pm"))
    of_day = (HOUR * hours + 60 * second + third.fillna(0)).fillna(0)
    after = parts["after"].str.replace(ZONE, "", regex=True)
    dates = (parts["before"] + " 0:00 " + after).fillna(stamps).str.strip()
    days = dates.str.extract(r"^(?:(\d+)(?: days?,? |[.d] ?) *)?(0:00)$")
    if days[1].isna().mean() > 0.5 or dates.str.startswith("1900").any():
        return _with_dates(table, position, stamps, dates.replace("0:00", NO_DATE), of_day)
    table.require(position, stamps, days[1].notna(), NOT_A_TIME)
    of_day += DAY * days[0].fillna("0").astype(np.float64)
    if third.notna().any() or (half != "").any():
        return _unwrapped(of_day, DAY)
    # The turn of the clock tells hours and minutes from minutes and seconds, as a fraction does.
    turned = first.diff().abs().max() > 12 and first.max()
    if not unit and (turned == 59 or turned == 23 or (second % 1).any()):
        unit = "min" if turned == 23 else "s"
    doubt = "may be hours and minutes, or minutes and seconds. Give time_unit='min' or 's'."
    table.require(position, stamps, stamps.notna() & bool(unit), doubt)
    return _unwrapped(of_day / 60, HOUR) if unit == "s" else _unwrapped(of_day, DAY)


def _with_dates(
    table: Table, position: int, stamps: pd.Series, dates: pd.Series, of_day: pd.Series
) -> pd.Series:
    """Read the dates in each order, and keep the one that the file bears out."""

    def day(date: str, first: str) -> float:
        # Where points part the fields, the month never comes first.
        marks = {"month": r"\.", "day": "[./-]", "year": "$"}[first]
        order = {
            "dayfirst": bool(re.match(rf"\D*\d\d?{marks}", date)),
            "yearfirst": first == "year",
        }
        try:
            return parser.parse(date, None, default=NO_YEAR, **order).timestamp()
        except ValueError, OverflowError:
            return np.nan

    codes, distinct = pd.factorize(dates)
    days = (np.array([day(date, first) for date in distinct]) for first in ("month", "day", "year"))
    *both, year_first = (_moments(each[codes], of_day) for each in days)
    table.require(position, stamps, max(both, key=pd.Series.count).notna(), NOT_A_TIME)
    both = [each for each in both if each.notna().all()]
    # In the wrong order, a log that runs through midnight skips a month there, or goes back.
    fitting = [each for each in (*both, year_first) if np.diff(np.sort(each)).max(initial=0) < DAY]
    fitting = fitting or [each for each in both if not each.diff().min() < 0 < each.diff().max()]
    elapsed, *others = (each - each.min() for each in fitting or both)
    doubt = "is ambiguous: the day or the month may come first. Give time_format, as '%d/%m/%Y'."
    if others and not np.allclose(elapsed, others[0], rtol=0, atol=1):
        raise table.fault(position, stamps, doubt)
    return _without_clock_change(table, elapsed)


def _moments(days: Float[np.ndarray, " row"], of_day: pd.Series) -> pd.Series:
    """Dates that name no year have a leap day only if the log shows it."""
    if not (abs((day := (days - NO_YEAR.timestamp()) / DAY) - 183) < 184).all():
        return days + of_day
    missing = LEAP_DAY not in day.round()
    return _unwrapped(days - DAY * missing * (day > LEAP_DAY) + of_day, (366 - missing) * DAY)


def _unwrapped(time: pd.Series, turn: float) -> pd.Series:
    """A clock with no date starts again at midnight, and a date with no year in January."""
    turns = np.cumsum(1 * (time.diff() < -turn / 2) - (time.diff() > 0.9 * turn))
    return time + turn * turns if turns.any() else time


def _without_clock_change(table: Table, time: pd.Series) -> pd.Series:
    """In autumn a local clock goes back by an hour, less the usual step."""
    usual = time.diff().median()
    steps = time.diff() * np.sign(usual)
    back = (steps < 0) | ((steps == 0) & (abs(usual) == HOUR) & ((steps == 0).sum() == 1))
    back &= (steps + HOUR).between(0, 2 * abs(usual) + 1) & (not table.is_sparse)
    table.notes += [f"The clock goes back an hour at row {row}." for row in time.index[back]]
    return time + np.copysign(HOUR, usual) * back.cumsum()
