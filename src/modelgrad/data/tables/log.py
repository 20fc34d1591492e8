"""One log's numbers, and mending them: gaps, missing cells, wrapped angles."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from modelgrad.errors import InputError
from modelgrad.wording import count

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
    # Actions, schedules and rewards hold from one row to the next. The other columns are samples.
    is_held: Bool[np.ndarray, " column"]
    # In seconds, or in rows where the `step` is not known.
    time: Float[np.ndarray, " row"]
    row_numbers: Int[np.ndarray, " row"]
    starts_episode: Bool[np.ndarray, " row"]
    terminates: Bool[np.ndarray, " row"]
    notes: list[str]
    # The usual number of seconds from row to row.
    step: float | None = None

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

    def take(self, rows: np.ndarray | slice) -> None:
        for name in ("values", "time", "row_numbers", "starts_episode", "terminates"):
            setattr(self, name, getattr(self, name)[..., rows])

    def keep(self, rows: Bool[np.ndarray, " row"]) -> None:
        """Drop the other rows. Episodes stay apart."""
        if not rows.all():
            episodes = self.episodes[rows]
            self.take(rows)
            self.starts_episode = np.diff(episodes, prepend=-1) > 0

    def leave_out(self, rows: Bool[np.ndarray, " row"], why: str) -> None:
        if rows.any():
            self.notes.append(f"Left out {self.which(rows)} {why}.")
            self.keep(~rows)

    def choose(self, rows: Bool[np.ndarray, " row"], by_time: bool) -> None:
        """Keep these rows. No episode spans the others, unless they took no time."""
        follows_hole = ~np.roll(rows, 1)[rows]
        self.keep(rows)
        steps = np.diff(self.time, prepend=np.inf)
        usual = np.quantile(abs(steps), 0.5, method="lower") if by_time else 0
        self.starts_episode |= follows_hole & (abs(steps) > 1.5 * usual)

    def split(self, gaps: Bool[np.ndarray, " row"]) -> None:
        if (gaps := gaps & ~self.starts_episode).any():
            self.notes.append(f"Started a new episode after {self.which(gaps, 'gap')} in time.")
            self.starts_episode = self.starts_episode | gaps

    def require_steps(self) -> None:
        if not self.steps.any():
            raise InputError(
                f"{self.source} has too few rows: no two follow each other in time within one "
                f"episode. {' '.join(self.notes)}".strip()
            )

    def which(self, rows: Bool[np.ndarray, " row"], thing: str = "row") -> str:
        """Some rows, in words."""
        amount, first = int(rows.sum()), self.row_numbers[rows.argmax()]
        return f"{count(amount, thing)} ({'at' if amount == 1 else 'the first at'} row {first})"


def mend(log: Log, dt: float | None, periods: Mapping[str, float]) -> None:
    """Leave no missing cell, and no episode that spans a long hole."""
    longest = (MAX_FILLED + 1.5) * (log.step or 1.0)
    if log.step and dt:  # a hole within one step of the new grid does no harm
        longest = max(longest, dt + log.step / 2)
    was_alone = log.starts_episode & log.ends_episode
    log.split(np.diff(log.time, prepend=np.inf) > longest)
    lost = np.zeros(len(log.time), bool)
    for index, name in enumerate(log.names):
        if name in periods:
            _unwrap(log, index, periods[name])
        if np.isnan(log.values[index]).any():
            lost |= _fill(log, index, longest)
    log.starts_episode[1:] |= lost[:-1]
    log.starts_episode |= lost
    stranded = log.starts_episode & log.ends_episode & ~was_alone
    log.keep(~lost)
    log.leave_out(stranded[~lost], "with a hole on either side")
    log.require_steps()


def _unwrap(log: Log, index: int, period: float) -> None:
    jumps = pd.Series(log.values[index]).ffill().groupby(log.episodes).diff()
    if (wraps := (jumps / period).round().fillna(0)).any():
        log.values[index] -= period * wraps.groupby(log.episodes).cumsum()
        log.notes.append(f"Unwrapped {log.names[index]!r} at {log.which(wraps.to_numpy() != 0)}.")


def _fill(log: Log, index: int, longest: float) -> Bool[np.ndarray, " row"]:
    """Fill a column's short holes, and return the rows that lie in long ones."""
    column, time, name = log.values[index], log.time, log.names[index]
    missing = np.isnan(column)
    known = pd.DataFrame(np.where(missing, np.nan, [time, column]).T).groupby(log.episodes)
    (since, before), (until, after) = known.ffill().to_numpy().T, known.bfill().to_numpy().T
    filled = missing & (until - since <= longest)
    if log.is_held[index]:
        # An episode's last action and reward lead nowhere, so logs often leave them out.
        held = filled | (missing & log.ends_episode & (time - since <= longest))
        column[held] = before[held]
    else:
        share = (time - since)[filled] / (until - since)[filled]
        column[filled] = before[filled] + share * (after - before)[filled]
    if filled.any():
        how = "holding the last value" if log.is_held[index] else "interpolation"
        log.notes.append(f"Filled {log.which(filled, 'missing cell')} of {name!r} by {how}.")
    if (lost := np.isnan(column)).any():
        log.notes.append(f"Left out {log.which(lost)} with no {name!r}; no episode spans them.")
    if lost.mean() > 0.5:
        log.notes.append(f"If {name!r} is logged less often, give time, and its period as dt.")
    return lost
