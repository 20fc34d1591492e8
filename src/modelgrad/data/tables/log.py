"""One log's numbers, and mending them: repeated stamps, gaps, missing cells, wrapped angles."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Float, Int

from modelgrad.data.tables.table import counted
from modelgrad.errors import InputError

# Up to this many samples in a row are filled in. A longer hole starts a new episode.
MAX_FILLED = 3
# Stamps that all lie within this share of a step from the grid were only rounded.
ROUNDING = 0.025


@dataclass
class Log:
    source: str
    names: list[str]
    # NaN marks a missing cell.
    values: Float[np.ndarray, "column row"]
    # Actions and rewards hold from one row to the next. The other columns are samples.
    is_held: Bool[np.ndarray, " column"]
    # In seconds, or in rows where the `step` is not known.
    time: Float[np.ndarray, " row"]
    row_numbers: Int[np.ndarray, " row"]
    starts_episode: Bool[np.ndarray, " row"]
    terminates: Bool[np.ndarray, " row"]
    # The usual number of seconds from row to row.
    step: float | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def steps(self) -> Float[np.ndarray, " step"]:
        """The times from row to row, within episodes."""
        return np.diff(self.time)[~self.starts_episode[1:]]

    @property
    def ends_episode(self) -> Bool[np.ndarray, " row"]:
        return np.roll(self.starts_episode, -1)

    @property
    def episodes(self) -> Int[np.ndarray, " row"]:
        return self.starts_episode.cumsum() - 1

    def keep(self, rows: Bool[np.ndarray, " row"]) -> None:
        """Drop the other rows. Episodes stay apart."""
        if not rows.all():
            self.starts_episode = np.diff(self.episodes[rows], prepend=-1) > 0
            self.values, self.time = self.values[:, rows], self.time[rows]
            self.row_numbers, self.terminates = self.row_numbers[rows], self.terminates[rows]

    def require_steps(self) -> None:
        if not (self.steps > 0).any():
            raise InputError(
                f"{self.source} has too few rows: no two follow each other in time within one "
                f"episode. {' '.join(self.notes)}".strip()
            )

    def which(self, rows: Bool[np.ndarray, " row"], thing: str = "row") -> str:
        """Some rows, in words."""
        count, first = rows.sum(), self.row_numbers[rows.argmax()]
        return f"{counted(count, thing)} ({'at' if count == 1 else 'the first at'} row {first})"


def order_stamps(log: Log) -> None:
    """Leave a time that rises strictly within each episode."""
    if (unstamped := np.isnan(log.time)).any():
        log.notes.append(f"Left out {log.which(unstamped)} with no time.")
        log.keep(~unstamped)
    change = np.where(log.starts_episode, np.nan, np.diff(log.time, prepend=np.nan))
    if (change < 0).any():
        row = (change < 0).argmax()
        raise InputError(
            f"{log.source}, row {log.row_numbers[row]}: time runs backwards, by {-change[row]:g} "
            "s. Sort the rows by time or, if a new run starts here, name an episode column."
        )
    log.require_steps()
    if not (repeats := change == 0).any():
        return
    # Rows that were logged twice, or that each carry other columns, hold no second sample.
    is_new_sample = (np.abs(np.diff(log.values)[:, repeats[1:]]) > 0).any(axis=0)
    if repeats.mean() > 1 / 3 and is_new_sample.mean() > 0.1:
        _spread_repeats(log, repeats, tick=float(np.median(change[change > 0])))
    else:
        _merge_repeats(log, repeats)


def _spread_repeats(log: Log, repeats: Bool[np.ndarray, " row"], tick: float) -> None:
    """The clock is coarser than the sampling, so the rows of one stamp share out its tick."""
    stamp, firsts = (~repeats).cumsum() - 1, np.flatnonzero(~repeats)
    sizes = np.bincount(stamp)
    # The first and the last tick of an episode are only partly logged.
    opens, closes = log.starts_episode[firsts], log.ends_episode[firsts + sizes - 1]
    whole = sizes[~opens & ~closes]
    usual = whole.mean() if len(whole) else sizes.max()
    shares = np.where(opens | closes, np.maximum(sizes, usual), sizes)
    place = np.arange(len(stamp)) - firsts[stamp] + (opens * (shares - sizes))[stamp]
    log.time = log.time + tick * place / shares[stamp]
    log.step = float(f"{tick / usual:.6g}")
    log.notes.append(f"Spread the rows that share a time stamp, about {usual:.3g} each, evenly.")


def _merge_repeats(log: Log, repeats: Bool[np.ndarray, " row"]) -> None:
    log.notes.append(f"Kept the last values at {log.which(repeats, 'repeated time stamp')}.")
    stamp = (~repeats).cumsum()
    for column in log.values:
        last = _last_valid(column)
        column[:] = np.where(stamp[last] == stamp, column[last], np.nan)
    log.keep(~np.roll(repeats, -1))


def sample_time(log: Log) -> float:
    """The mean step, allowing for skipped rows, in as few digits as the stamps support."""
    steps = log.steps
    counts = np.round(steps / np.quantile(steps, 0.5, method="lower"))
    steps, counts = steps[counts <= MAX_FILLED + 1], counts[counts <= MAX_FILLED + 1]
    if np.std(steps / np.median(steps) - counts) > 0.21:
        counts[:] = 1  # amid this much jitter, a long step is no sign of a skipped row
    mean = steps.sum() / counts.sum()
    # Rounding may shift the last row by about the jitter, but must leave an even log even.
    jitter = np.std(steps - counts * mean) / mean
    drift = mean * np.clip(3 * jitter, 1e-7, 0.2 if jitter > ROUNDING else ROUNDING / 5)
    rounded = (float(f"{mean:.{digits}g}") for digits in range(1, 18))
    return next(step for step in rounded if abs(step - mean) * counts.sum() <= drift)


def mend(log: Log, dt: float | None, periods: Mapping[str, float]) -> None:
    """Leave no missing cell, and no episode that spans a long hole."""
    longest = (MAX_FILLED + 1.5) * (log.step or 1.0)
    if log.step and dt:  # a hole within one step of the new grid does no harm
        longest = max(longest, dt + log.step / 2)
    was_alone = log.starts_episode & log.ends_episode
    gaps = (np.diff(log.time, prepend=np.inf) > longest) & ~log.starts_episode
    if gaps.any():
        log.notes.append(f"Started a new episode after {log.which(gaps, 'gap')} in time.")
        log.starts_episode |= gaps
    lost = np.zeros(len(log.time), bool)
    for index, name in enumerate(log.names):
        if name in periods:
            _unwrap(log, index, periods[name])
        if np.isnan(log.values[index]).any():
            lost |= _fill(log, index, longest)
    log.starts_episode[1:] |= lost[:-1]
    log.starts_episode |= lost
    if (stranded := log.starts_episode & log.ends_episode & ~was_alone & ~lost).any():
        log.notes.append(f"Left out {log.which(stranded)} with a hole on either side.")
    log.keep(~lost & ~stranded)
    log.require_steps()


def _unwrap(log: Log, index: int, period: float) -> None:
    column = log.values[index]
    jumps = np.diff(column[_last_valid(column)], prepend=np.nan)
    wraps = np.nan_to_num(np.round(jumps / period)) * ~log.starts_episode
    if wraps.any():
        turns = wraps.cumsum()
        column -= period * (turns - turns[log.starts_episode][log.episodes])
        log.notes.append(f"Unwrapped {log.names[index]!r} at {log.which(wraps != 0)}.")


def _fill(log: Log, index: int, longest: float) -> Bool[np.ndarray, " row"]:
    """Fill a column's short holes, and return the rows that lie in long ones."""
    column, time, episodes = log.values[index], log.time, log.episodes
    missing = np.isnan(column)
    before, after = _last_valid(column), len(column) - 1 - _last_valid(column[::-1])[::-1]
    has_before, has_after = (~missing[at] & (episodes[at] == episodes) for at in (before, after))
    span = time[after] - time[before]
    filled = missing & has_before & has_after & (span <= longest)
    if log.is_held[index]:
        # An episode's last action and reward lead nowhere, so logs often leave them out.
        unused = missing & has_before & log.ends_episode & (time - time[before] <= longest)
        missing &= ~unused
        column[filled | unused] = column[before[filled | unused]]
    else:
        share = (time - time[before])[filled] / span[filled]
        column[filled] = column[before][filled] + share * (column[after] - column[before])[filled]
    name, lost = log.names[index], missing & ~filled
    if filled.any():
        how = "holding the last value" if log.is_held[index] else "interpolation"
        log.notes.append(f"Filled {log.which(filled, 'missing cell')} of {name!r} by {how}.")
    if lost.any():
        log.notes.append(f"Left out {log.which(lost)} with no {name!r}; no episode spans them.")
    if lost.mean() > 0.5:
        log.notes.append(f"If {name!r} is logged less often, give time, and its period as dt.")
    return lost


def _last_valid(column: Float[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
    """For each row, the latest row up to it that has a value; row 0 if there is none."""
    return np.maximum.accumulate(np.where(np.isnan(column), 0, np.arange(len(column))))
