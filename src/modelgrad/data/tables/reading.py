"""`read`: from logs to trajectories."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from modelgrad.data.signals import ROLES, Signals
from modelgrad.data.tables.angles import Angles, declared_periods, infer_period
from modelgrad.data.tables.clock import TIME_UNITS, seconds
from modelgrad.data.tables.columns import Columns, Name, NamedColumn, Request
from modelgrad.data.tables.description import described, own_column, signal_names
from modelgrad.data.tables.formats import open_table
from modelgrad.data.tables.grid import put_on_grid
from modelgrad.data.tables.log import Log, mend, order_stamps, sample_time
from modelgrad.data.tables.minari_sets import is_minari, read_minari
from modelgrad.data.tables.numerals import numbers, texts
from modelgrad.data.tables.table import Table
from modelgrad.data.trajectories import Trajectories
from modelgrad.errors import InputError, suggest
from modelgrad.storage import PathLike

Source = PathLike | pd.DataFrame
Found = Mapping[str, Sequence[NamedColumn]]


def read(
    source: Source | Sequence[Source] | Any,
    *,
    states: Columns | None = None,
    actions: Columns | None = None,
    disturbances: Columns = (),
    reward: Name | None = None,
    time: Name | None = None,
    time_unit: str = "s",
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
        reward: The column with the reward that each row's action earned.
        time: The column of numbers or dates that says when each row was taken.
        time_unit: The unit of a time column of numbers: ns, us, ms, s, min, h or d.
        episode: A column whose value changes where a new episode starts.
        dt: Seconds from row to row. With `time`, the log is resampled to it.
        angles: The states that wrap: names, "name=360", or {name: period}.
    """
    request = Request.of(
        states=states,
        actions=actions,
        disturbances=disturbances,
        reward=reward,
        time=time,
        episode=episode,
    )
    if time_unit not in TIME_UNITS:
        raise InputError(f"Unknown time_unit {time_unit!r}. {suggest(str(time_unit), TIME_UNITS)}")
    if dt is not None and not (isinstance(dt, Real) and 0 < dt < math.inf):
        raise InputError(f"dt must be a number of seconds above 0, not {dt!r}.")
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise InputError("There is nothing to read: the list of files is empty.")
    if all(map(is_minari, sources)):
        if any(request.roles.values()) or dt or angles:
            raise InputError("A Minari data set names its own columns. Give it with no options.")
        parts = [read_minari(each) for each in sources]
        _check_alike([part.signals for part in parts], list(map(str, sources)))
        return Trajectories.join(parts)

    logs, described_as = zip(*(_load(each, request, time_unit) for each in sources), strict=True)
    _check_alike(described_as, [log.source for log in logs])
    if len({len(log.names) for log in logs}) > 1:
        raise InputError("Only some of the files have a reward column. Read them apart.")
    signals = described_as[0]
    # The slowest log sets the grid, so that no file has its data made up.
    dt = float(dt) if dt else max((log.step for log in logs if log.step), default=None)
    periods = {**signals.angles, **_periods(angles, signals, logs)}
    for log in logs:
        mend(log, dt, {name: periods[name] for name in periods.keys() - signals.angles.keys()})
        if log.step and dt:
            put_on_grid(log, log.step, dt)
    if (dt, periods) != (signals.dt, signals.angles):
        reading = {**signals.reading, "dt": dt, "angles": periods}
        signals = replace(signals, dt=dt, angles=periods, reading=reading)
    parts = [_trajectories(log, signals, is_one_of_many=len(logs) > 1) for log in logs]
    return parts[0] if len(parts) == 1 else Trajectories.join(parts)


def _load(source: Any, request: Request, time_unit: str) -> tuple[Log, Signals]:
    if is_minari(source) or not isinstance(source, str | os.PathLike | pd.DataFrame):
        raise InputError(
            "source must be files or DataFrames, or else Minari data sets, "
            f"not a {type(source).__name__} among them."
        )
    table = open_table(source if isinstance(source, pd.DataFrame) else Path(source), request)
    saved = described(table)
    if saved:
        request = _with_saved_columns(request, saved, table)
    if not (request.roles["states"] and request.roles["actions"]):
        raise InputError(
            f"{table.header.source}: say which columns are the states and which are the actions, "
            f"with states= and actions= (--states and --actions). {table.header}"
        )
    found = request.find(table.header)
    names: dict[str, Any] = {role: tuple(each.short for each in found[role]) for role in ROLES}
    signals = Signals(**names, reading=_arguments(found, time_unit))
    if saved and all(getattr(saved, role) == names[role] for role in ROLES):
        signals = saved
    log = _log(table, found, time_unit)
    order_stamps(log)
    if found["time"]:
        log.step = log.step or sample_time(log)
    elif saved and saved.dt:
        log.time, log.step = log.time * saved.dt, saved.dt
    return log, signals


def _with_saved_columns(request: Request, saved: Signals, table: Table) -> Request:
    """What to read from a table that `write` made: its own columns, unless others are named."""
    own: dict[str, Any] = {role: [(n, n) for n in getattr(saved, role)] for role in ROLES}
    for role in ("reward", "episode", "terminated"):
        name = own_column(role, saved)
        own[role] = [(role, name)] if table.header.named(name) else []
    asked = [short for role in ROLES for short, _ in request.roles[role]]
    if asked == signal_names(saved) and all(table.header.named(str(name)) for name in asked):
        # These are the arguments of the log that the table was written from.
        return Request({"time": [], **own})
    if request.roles["states"] or request.roles["actions"]:
        own["disturbances"] = []
    return Request(
        {role: request.roles.get(role) or own.get(role, []) for role in {**request.roles, **own}}
    )


def _arguments(found: Found, time_unit: str) -> dict[str, Any]:
    return {
        **{role: {each.short: each.name for each in found[role]} for role in ROLES},
        **{role: each.name for role in ("reward", "time", "episode") for each in found[role]},
        "time_unit": time_unit,
    }


def _log(table: Table, found: Found, time_unit: str) -> Log:
    header = table.header
    used = {
        each.position: len(table.columns[each.position]) for role in found.values() for each in role
    }
    if len(set(used.values())) > 1:
        sizes = ", ".join(f"{header.title(at)} has {size}" for at, size in used.items())
        raise InputError(f"{header.source}: the columns differ in length: {sizes}.")
    row_numbers = table.columns[next(iter(used))].index.to_numpy()
    if (rows := len(row_numbers)) < 2:
        raise InputError(f"{header.source} has too few rows of data: {rows}. It takes 2 or more.")
    roles = [(role, each) for role in (*ROLES, "reward") for each in found[role]]
    values = np.empty((len(roles), rows))
    for column, (_, each) in zip(values, roles, strict=True):
        column[:] = numbers(table, each.position)
        if np.isnan(column).all():
            raise InputError(f"{header.source}: {header.title(each.position)} has no values.")
    time, starts, terminates = np.arange(float(rows)), np.arange(rows) == 0, np.zeros(rows, bool)
    for each in found["time"]:
        time = seconds(table, each.position, time_unit)
    for each in found["episode"]:
        starts |= _changes(table.columns[each.position])
    for each in found.get("terminated", ()):
        terminates = numbers(table, each.position) > 0
    return Log(
        source=header.source,
        names=[each.short for _, each in roles],
        values=values,
        is_held=np.array([role in ("actions", "reward") for role, _ in roles]),
        time=time,
        row_numbers=row_numbers,
        starts_episode=starts,
        terminates=terminates,
        notes=table.notes,
    )


def _changes(labels: pd.Series) -> Bool[np.ndarray, " row"]:
    """Where a label differs from the one above. An empty cell carries that one on."""
    if labels.dtype.kind not in "biuf":
        labels = texts(labels).reindex(labels.index)
    return np.diff(pd.factorize(labels.ffill().bfill())[0], prepend=0) != 0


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


def _periods(angles: Angles, signals: Signals, logs: Sequence[Log]) -> dict[str, float]:
    def inferred(name: str) -> float:
        title = f"{name} {signals.reading.get('states', {}).get(name)}"
        values = np.concatenate([log.values[log.names.index(name)] for log in logs])
        return infer_period(name, title, values)

    declared = declared_periods(angles or (), signals.states)
    return {name: period or inferred(name) for name, period in declared.items()}


def _trajectories(log: Log, signals: Signals, is_one_of_many: bool) -> Trajectories:
    sizes = np.cumsum([len(getattr(signals, role)) for role in ROLES])
    states, actions, disturbances, rewards = (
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
        notes=tuple(f"{log.source}: {note}" if is_one_of_many else note for note in log.notes),
    )
