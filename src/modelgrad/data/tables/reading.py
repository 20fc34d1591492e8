"""`read`: from logs to trajectories."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from modelgrad.data.signals import LOGGED_ROLES, Signals
from modelgrad.data.tables.angles import Angles, periods_of
from modelgrad.data.tables.clock import TIME_UNITS, seconds
from modelgrad.data.tables.columns import Columns, Name, NamedColumn, Request
from modelgrad.data.tables.condition import chosen
from modelgrad.data.tables.description import described, own_column, signal_names
from modelgrad.data.tables.formats import open_table
from modelgrad.data.tables.grid import join_columns, put_on_grid
from modelgrad.data.tables.log import Log, mend
from modelgrad.data.tables.minari_sets import is_minari, read_minari
from modelgrad.data.tables.numerals import numbers, texts
from modelgrad.data.tables.sparse import joined, widened
from modelgrad.data.tables.stamps import order_stamps
from modelgrad.data.tables.table import Table
from modelgrad.data.trajectories import Trajectories
from modelgrad.errors import InputError, suggest
from modelgrad.storage import PathLike

Source = PathLike | pd.DataFrame
Options = Mapping[str, str | None]


def read(
    source: Source | Sequence[Source] | Any,
    *,
    states: Columns | None = None,
    actions: Columns | None = None,
    disturbances: Columns = (),
    schedules: Columns = (),
    reward: Name | None = None,
    time: Columns | None = None,
    time_unit: str | None = None,
    time_format: str | None = None,
    keep: str | None = None,
    episode: Name | None = None,
    dt: float | None = None,
    angles: Angles = (),
) -> Trajectories:
    """Read logs as trajectories. `notes` on the result says what was done to them.

    Args:
        source: A file or a DataFrame, a list of them, or a Minari data set or "minari:ID".
        states: The measured columns: names, positions from 0, or {short name: name or position}.
        actions: The columns that a controller will set.
        disturbances: Measured inputs that no controller can set.
        schedules: Known columns, such as a price, for rewards and limits. No model reads them.
        reward: The column with the reward that each row's action earned.
        time: The column of numbers or dates that says when each row was taken, or several.
        time_unit: ns, us, ms, s, min, h or d, where the time's name or size does not say it.
        time_format: How dates are written, as "%d.%m.%Y %H:%M", where that is unclear.
        keep: A condition that chooses the rows, as "mode == 1".
        episode: A column whose value changes where a new episode starts.
        dt: Seconds from row to row. With `time`, the log is resampled to it.
        angles: The states that wrap: names, "name=360", or {name: period}.
    """
    roles = dict(zip(LOGGED_ROLES, (states, actions, disturbances, schedules), strict=True))
    request = Request.of(**roles, reward=reward, time=time, episode=episode)
    options = {"time_unit": time_unit, "time_format": time_format, "keep": keep}
    if time_unit not in (None, *TIME_UNITS):
        raise InputError(f"Unknown time_unit {time_unit!r}. {suggest(str(time_unit), TIME_UNITS)}")
    if dt is not None and not (isinstance(dt, Real) and 0 < dt < math.inf):
        raise InputError(f"dt must be a number of seconds above 0, not {dt!r}.")
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise InputError("There is nothing to read: the list of files is empty.")
    if any(map(is_minari, sources)):
        if not all(map(is_minari, sources)) or any(request.roles.values()) or dt or angles or keep:
            raise InputError("A Minari data set names its own columns. Give no options or files.")
        parts = [read_minari(each) for each in sources]
        _check_alike([part.signals for part in parts], list(map(str, sources)))
        return Trajectories.join(parts)

    tables = [widened(open_table(each, request), request) for each in sources]
    if time is not None and sources[1:] and not any(all(request.held_by(t.header)) for t in tables):
        tables = [joined(tables, request)]
    logs, described_as = zip(*(_load(t, request, options, bool(dt)) for t in tables), strict=True)
    _check_alike(described_as, [log.source for log in logs])
    if len({len(log.names) for log in logs}) > 1:
        raise InputError("Only some of the files have a reward column. Read them apart.")
    signals = described_as[0]
    # The slowest log sets the grid, so that no file has its data made up.
    dt = float(dt) if dt else max((log.step for log in logs if log.step), default=None)
    periods = {**signals.angles, **periods_of(angles or (), signals, logs)}
    for log in logs:
        mend(log, dt, {name: periods[name] for name in periods.keys() - signals.angles.keys()})
        if log.step and dt:
            put_on_grid(log, log.step, dt)
    if (dt, periods) != (signals.dt, signals.angles):
        reading = {**signals.reading, "dt": dt, "angles": periods}
        signals = replace(signals, dt=dt, angles=periods, reading=reading)
    for earlier, log in pairwise(logs):
        log.row_numbers = log.row_numbers + earlier.row_numbers.max() + 1
    return Trajectories.join([_trajectories(log, signals, len(logs) > 1) for log in logs])


def _load(table: Table, request: Request, options: Options, has_dt: bool) -> tuple[Log, Signals]:
    if saved := described(table):
        request = _with_saved_columns(request, saved, table)
    if not (request.roles["states"] and request.roles["actions"]):
        raise InputError(
            f"{table.header.source}: say which columns are the states and which are the actions, "
            f"with states= and actions= (--states and --actions). {table.header}"
        )
    found = request.find(table.header)
    reading = {role: {each.short: each.name for each in found[role]} for role in LOGGED_ROLES}
    names: dict[str, Any] = {role: tuple(reading[role]) for role in LOGGED_ROLES}
    others = {role: [each.name for each in found[role]] for role in ("reward", "time", "episode")}
    given = {role: each if each[1:] else each[0] for role, each in others.items() if each}
    signals = Signals(**names, reading=reading | given | {n: v for n, v in options.items() if v})
    if saved and all(getattr(saved, role) == names[role] for role in LOGGED_ROLES):
        signals = saved
        if options["keep"] == saved.reading.get("keep"):  # its rows were chosen before writing
            options = {**options, "keep": None}
    log = _log(table, found, options)
    if found["time"] and not table.is_sparse:
        order_stamps(log, may_refuse=not has_dt)
    elif saved and saved.dt:
        log.time, log.step = log.time * saved.dt, saved.dt
    return log, signals


def _with_saved_columns(request: Request, saved: Signals, table: Table) -> Request:
    """What to read from a table that `write` made: its own columns, unless others are named."""
    own: dict[str, Any] = {role: [(n, n) for n in getattr(saved, role)] for role in LOGGED_ROLES}
    for role in ("reward", "episode", "terminated"):
        name = own_column(role, saved)
        own[role] = [(role, name)] if table.header.named(name) else []
    asked = [short for role in LOGGED_ROLES for short, _ in request.roles[role]]
    if asked == signal_names(saved) and all(table.header.named(str(name)) for name in asked):
        # These are the arguments of the log that the table was written from.
        return Request({"time": [], **own})
    if request.roles["states"] or request.roles["actions"]:
        own["disturbances"] = own["schedules"] = []
    return Request({**request.roles, **{r: own[r] for r in own if not request.roles.get(r)}})


def _log(table: Table, found: Mapping[str, list[NamedColumn]], options: Options) -> Log:
    header, at = table.header, {role: [each.position for each in found[role]] for role in found}
    roles = (*LOGGED_ROLES, "reward")
    signals = [each for role in roles for each in found[role]]
    time = _time(table, at, options)
    rows, kept = time.index, pd.Series(True, time.index)
    if keep := options["keep"]:
        kept = chosen(table, keep, rows, {each.short: each.position for each in signals})
        table.notes.append(f"Kept the {kept.sum():,} of {len(rows):,} rows where {keep}.")
        if not table.is_sparse:  # what the other rows hold need not be numbers
            table.columns = [cells[kept.reindex(cells.index).eq(True)] for cells in table.columns]
    values = np.array([numbers(table, each.position).reindex(rows) for each in signals])
    if (empty := np.isnan(values).all(1)).any():
        title = header.title(signals[empty.argmax()].position)
        raise InputError(" ".join([f"{header.source}: {title} has no values.", *table.notes]))
    starts, ends = np.arange(len(rows)) == 0, np.zeros(len(rows), bool)
    for each in at["episode"]:  # an empty cell carries on the one above
        labels = table.columns[each]
        labels = (labels if labels.dtype.kind in "biuf" else texts(labels)).reindex(rows)
        starts |= np.diff(pd.factorize(labels.ffill().bfill())[0], prepend=0) != 0
    for each in at.get("terminated", ()):
        ends = numbers(table, each).reindex(rows).to_numpy() > 0
    names = [each.short for each in signals]
    is_held = np.array([r not in ("states", "disturbances") for r in roles for _ in found[r]])
    stamps, numbering = time.to_numpy(np.float64), rows.to_numpy()
    log = Log(header.source, names, values, is_held, stamps, numbering, starts, ends, table.notes)
    log.leave_out(np.isnan(log.time), "with no time")
    if table.is_sparse:
        join_columns(log, len(at["states"]))
    if keep:
        log.choose(kept.loc[log.row_numbers].to_numpy(bool), by_time=bool(at["time"]))
    log.require_steps()
    return log


def _time(table: Table, at: Mapping[str, list[int]], options: Options) -> pd.Series:
    """The time of each row, or else its place."""
    header, rows = table.header, table.columns[(at["time"] or at["states"])[0]].index
    sizes = {header.title(each): len(table.columns[each]) for role in at.values() for each in role}
    if table.is_sparse and at["episode"]:
        raise InputError(f"{header.source}: columns that are joined by time take no episode.")
    if len(set(sizes.values())) > 1 and not table.is_sparse:
        listed = ", ".join(f"{title} has {size}" for title, size in sizes.items())
        raise InputError(f"{header.source}: the columns differ in length: {listed}.")
    if len(rows) < 2:
        raise InputError(f"{header.source} has too few rows of data: {len(rows)}. It takes 2.")
    if not at["time"]:
        return pd.Series(np.arange(float(len(rows))), rows)
    if pd.isna(table.columns[at["states"][0]].iloc[-1]):  # the last line may be cut in its stamp
        table.columns = [cells.drop(rows[-1], errors="ignore") for cells in table.columns]
    time = seconds(table, at["time"], options["time_unit"], options["time_format"]).reindex(rows)
    return time.sort_values(kind="stable") if table.is_sparse else time


def _check_alike(described_as: Sequence[Signals], sources: Sequence[str]) -> None:
    first = described_as[0]
    for signals, source in zip(described_as, sources, strict=True):
        if signal_names(signals) != signal_names(first):
            raise InputError(
                f"{source} has the columns {signal_names(signals)}, but {sources[0]} has "
                f"{signal_names(first)}. Give short names if they are the same signals."
            )
        if signals.interface and first.interface and signals.interface != first.interface:
            raise InputError(f"{source} and {sources[0]} come from different environments.")


def _trajectories(log: Log, signals: Signals, is_one_of_many: bool) -> Trajectories:
    sizes = np.cumsum([len(getattr(signals, role)) for role in LOGGED_ROLES])
    states, actions, disturbances, schedules, rewards = (
        np.ascontiguousarray(part.T) for part in np.split(log.values, sizes)
    )
    return Trajectories(
        signals,
        states,
        actions,
        disturbances,
        rewards[:, 0] if rewards.size else None,
        lengths=np.bincount(log.episodes),
        terminated=log.terminates[log.ends_episode],
        schedules=schedules if signals.schedules else None,
        row_numbers=None if signals.interface else log.row_numbers,
        notes=tuple(f"{log.source}: {note}" if is_one_of_many else note for note in log.notes),
    )
