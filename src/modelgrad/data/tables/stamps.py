"""The sample time behind a log's stamps, which may be reversed, repeated, rounded or late."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from modelgrad.data.tables.log import MAX_FILLED, ROUNDING, Log
from modelgrad.errors import InputError

# Rows that come this close, in sample times and in seconds, were stamped together.
TOGETHER = 0.05
# Longer bursts than this, with stamps that differ, may be runs of their own.
LONGEST_BURST = 50


def order_stamps(log: Log, may_refuse: bool) -> None:
    """Leave a time that rises strictly within each episode, and find its usual step."""
    if (log.steps < 0).sum() > (log.steps > 0).sum():
        log.starts_episode = log.ends_episode
        log.take(slice(None, None, -1))
        log.notes.append("Reversed the rows, since the newest was first.")
    back = (np.diff(log.time, prepend=-np.inf) < 0) & ~log.starts_episode
    if back[:-1].any():
        raise InputError(
            f"{log.source}, row {log.row_numbers[back.argmax()]}: time runs backwards, by "
            f"{-log.steps[log.steps < 0][0]:g} s. If a new run starts here, name an episode column."
        )
    log.leave_out(back, "whose time is cut off")
    log.require_steps()
    if _recover_clock(log, may_refuse):
        return
    if (repeats := (np.diff(log.time, prepend=np.nan) == 0) & ~log.starts_episode).any():
        log.notes.append(f"Kept the last values at {log.which(repeats, 'repeated time stamp')}.")
        last = pd.DataFrame(log.values.T).groupby((~repeats).cumsum()).last()
        log.keep(~np.roll(repeats, -1))
        log.values = last.to_numpy().T.copy()
    log.step = _sample_time(log.steps)


def _sample_time(steps: Float[np.ndarray, " step"]) -> float:
    """The mean step, allowing for skipped rows."""
    counts = np.round(steps / np.quantile(steps, 0.5, method="lower"))
    steps, counts = steps[counts <= MAX_FILLED + 1], counts[counts <= MAX_FILLED + 1]
    if np.std(steps / np.median(steps) - counts) > 0.21:
        counts[:] = 1  # amid this much jitter, a long step is no sign of a skipped row
    mean = steps.sum() / counts.sum()
    # Rounding may shift the last row by about the jitter, but must leave an even log even.
    jitter = np.std(steps - counts * mean) / mean
    drift = mean * np.clip(3 * jitter, 1e-7, 0.2 if jitter > ROUNDING else ROUNDING / 5)
    return _shortest(mean, drift / counts.sum())


def _shortest(step: float, slack: float) -> float:
    """In as few digits as the stamps support."""
    rounded = (float(f"{step:.{digits}g}") for digits in range(1, 18))
    return next(each for each in rounded if abs(each - step) <= slack)


def _recover_clock(log: Log, may_refuse: bool) -> bool:
    """Where the rows are even samples and only their stamps are not, put in the even clock."""
    steps = np.diff(log.time, prepend=log.time[0]) * ~log.starts_episode
    if np.ptp(log.steps) <= ROUNDING * log.steps.min():
        return False
    gaps = _gaps(steps)
    inner = ~(gaps | log.starts_episode)
    if not (steps := steps[inner]).any():
        return False
    together = steps < TOGETHER * min(steps.mean(), 1)
    # Rows that were logged twice, or that each carry other columns, hold no new sample.
    moves = np.nan_to_num(abs(np.diff(log.values[~log.is_held])))[:, inner[1:]]
    # A coarse sensor often repeats itself anyway, so there a few such rows show nothing.
    telling = together.sum() * moves[:, ~together].any(0).mean() > 10
    if telling and (moves[:, together].mean(1) <= moves[:, ~together].mean(1) / 3).all():
        return False
    # Rounding leaves only a few sizes of step, and no one of them nearly always.
    sizes = np.unique((200 * steps / steps.mean()).round(), return_counts=True)[1]
    is_rounded = len(sizes) <= min(len(steps) / 5, 40) and sizes.max() < 0.95 * len(steps) - 3
    are_runs = together.mean() > 1 - 1 / LONGEST_BURST and np.median(steps) > 0
    if not (is_rounded or together.sum() > 2) or (are_runs and np.median(steps) >= 1e-3):
        return False
    frame = pd.DataFrame({"row": np.arange(len(inner)), "time": log.time})
    row, time = (frame - frame.groupby((~inner).cumsum()).transform("mean")).to_numpy().T
    step, in_bursts = row @ time / (row @ row), together.mean() > 0.05
    slack = (1.25 + together.any()) * np.ptp(steps) + 0.05 * np.ptp(time) * in_bursts
    is_broken = np.mean(time == 0) > 0.1 or gaps.sum() > 2 + 0.05 * (~together).sum()
    if np.ptp(time - step * row) > slack or is_broken or are_runs:
        if together.mean() > 0.2 and may_refuse:
            raise InputError(
                f"{log.source}: the rows come in uneven bursts, so the sample time cannot be "
                "told. Give dt: with time if the stamps are right, or else without."
            )
        return False
    log.step = _shortest(step, 2 * np.std(time - step * row) / np.ptp(row))
    log.time = log.time - time + log.step * row
    log.split(gaps)
    log.notes.append(f"Took the rows as {log.step:g} s apart: the stamps are rounded or late.")
    return True


def _gaps(steps: Float[np.ndarray, " row"]) -> Bool[np.ndarray, " row"]:
    """The long steps for which no crowd of rows, just before or after, makes up."""
    time, gaps = steps.cumsum(), np.zeros(len(steps), bool)
    reach = max(len(steps) // 8, min(len(steps) // 4, 10), 1)
    usual = np.median(time[reach:] - time[:-reach]) / reach or steps.mean()
    for _ in range(2):
        tick = np.median(steps[steps > TOGETHER * min(usual, 1)]) if usual else 0
        rows = np.flatnonzero(steps > max((MAX_FILLED + 1.5) * usual, 2.5 * tick))
        before = rows - np.searchsorted(time, time[rows - 1] - steps[rows] / 4)
        after = np.searchsorted(time, time[rows] + steps[rows] / 4) - rows
        gaps[rows] = np.maximum(before, after) * usual < 0.7 * steps[rows]
        # Late rows may also catch up bit by bit. Then the least late ones keep to one clock.
        late = pd.Series(time - usual * np.arange(len(steps)))
        then, now = (each.rolling(LONGEST_BURST, 1).min() for each in (late.shift(), late[::-1]))
        gaps &= (now - then > steps / 2).to_numpy()
        usual = steps[~gaps].mean()
    return gaps
