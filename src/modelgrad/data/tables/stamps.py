"""The sample time behind a log's stamps, which may be reversed, repeated, rounded or late."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from modelgrad.data.tables.log import MAX_FILLED, ROUNDING, Log
from modelgrad.errors import InputError

Rows = Bool[np.ndarray, " _"]
Steps = Float[np.ndarray, " _"]
Moves = Float[np.ndarray, "_ column"]
# Rows that come this close, in sample times and in seconds, were stamped together.
TOGETHER = 0.05
# A burst seldom has more rows than this, or more seconds between them.
LONGEST_BURST, FAST = 50, 1e-3


class _UnclearError(Exception):
    """Why the stamps do not show the sample time."""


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
    try:
        if _recover_clock(log):
            return
    except _UnclearError as cause:
        if may_refuse:
            raise InputError(
                f"{log.source}: {cause}, so the sample time cannot be told. Give dt: with time "
                "if the stamps are right, or else without."
            ) from None
    if (repeats := (np.diff(log.time, prepend=np.nan) == 0) & ~log.starts_episode).any():
        log.notes.append(f"Kept the last values at {log.which(repeats, 'repeated time stamp')}.")
        last = pd.DataFrame(log.values.T).groupby((~repeats).cumsum()).last()
        log.keep(~np.roll(repeats, -1))
        log.values = last.to_numpy().T.copy()
    log.step = _sample_time(log.steps)


def _sample_time(steps: Steps) -> float:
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


def _recover_clock(log: Log) -> bool:
    """Where the rows are even samples and only their stamps are not, put in the even clock."""
    if np.ptp(log.steps) <= ROUNDING * log.steps.min():
        return False
    # Rows that share a stamp may each carry other columns.
    samples = pd.DataFrame(log.values[~log.is_held].T).groupby(log.time).bfill().ffill()
    moves = samples.diff().abs().fillna(0).to_numpy()
    steps, pace = _runs_or_bursts(log, moves)
    gaps = _gaps(steps, pace)
    inner = ~(gaps | log.starts_episode)
    if not (steps := steps[inner]).any():
        return False
    together, moves = steps < TOGETHER * min(steps.mean(), 1), moves[inner]
    is_poor = together.sum() > 2 or moves[together].any(1).sum() > 1 or _is_rounded(steps, moves)
    if not is_poor or _values_jump(moves, steps > steps.mean()):
        return False
    turns, is_crowded = np.flatnonzero(inner)[~together], together.mean() > 0.2
    if is_crowded and not np.diff(log.values)[:, inner[1:]][:, together].any():
        raise _UnclearError("the rows that share a stamp may be samples or copies")
    if is_crowded and _values_jump(moves, steps > 1.5 * np.median(steps[~together])):
        raise _UnclearError("rows share their stamps, and others are missing between them")
    # A stamp may be far off, but it changes between two known rows: at its own time if it is late
    # or cut short, and halfway to the next if it is rounded.
    row = _centred(np.arange(len(inner)), inner, turns)
    if not row.any():
        raise _UnclearError("the stamps change too seldom")
    before = np.roll(log.time, 1)
    edges = [_centred(at, inner, turns) for at in (before, (before + log.time) / 2, log.time)]
    scatter, step = min((np.std(at - (s := row @ at / (row @ row)) * row), s) for at in edges)
    # A change is placed no better than to a row, or to a tick of the clock if that is shorter.
    slack = max(3 * scatter, min(step, np.ptp(steps))) / np.ptp(row)
    row, time = (_centred(each, inner, slice(None)) for each in (np.arange(len(inner)), log.time))
    bound = (1.25 + together.any()) * np.ptp(steps) + 0.05 * np.ptp(time) * (together.mean() > 0.05)
    is_broken = np.mean(row == 0) > 0.1 or (not pace and gaps.sum() > 2 + 0.05 * len(turns))
    if np.ptp(time - step * row) > bound or is_broken:
        if is_crowded:
            raise _UnclearError("the rows come in uneven bursts")
        return False
    if together.any() and slack > 0.009 * min(len(turns), 5) * step:
        raise _UnclearError("the stamps are too coarse for so few rows")
    log.step = _shortest(step, min(slack / 3, 0.01 * step))
    log.time = log.time - time + log.step * row
    log.split(gaps)
    log.notes.append(f"Took the rows as {log.step:g} s apart: the stamps are rounded or late.")
    return True


def _centred(values: np.ndarray, inner: Rows, rows: np.ndarray | slice) -> Steps:
    """The values in these rows, less their mean between the same two gaps."""
    chosen = pd.Series(values[rows])
    return (chosen - chosen.groupby((~inner).cumsum()[rows]).transform("mean")).to_numpy()


def _is_rounded(steps: Steps, moves: Moves) -> bool:
    """Rounding leaves a few close sizes of step. So do skipped rows, if they are rare."""
    sizes = np.unique((200 * steps / steps.mean()).round(), return_counts=True)[1]
    if len(sizes) > min(len(steps) / 5, 40) or steps.max() > 2.1 * steps[steps > 0].min():
        return False
    # Rare odd steps are rounding if they keep a beat, or if the values move on them as usual.
    odd = np.flatnonzero(abs(steps - np.median(steps)) > steps.mean() / 4)
    keep_beat = len(odd) > 2 and np.ptp(np.diff(odd)) <= 1
    around = moves.take([odd - 1, odd + 1], axis=0, mode="clip").mean(axis=0)
    move_on = len(odd) > 1 and around.any() and np.allclose(moves[odd], around, rtol=0.3, atol=0)
    return any([sizes.max() < 0.95 * len(steps) - 3, keep_beat, move_on])


def _runs_or_bursts(log: Log, moves: Moves) -> tuple[Steps, float]:
    """The step before each row, which is 0 within a burst, and the step within runs, if any."""
    steps, inner = np.diff(log.time, prepend=0) * ~log.starts_episode, ~log.starts_episode
    pauses = steps > (MAX_FILLED + 1.5) * np.median(steps[steps > 0])
    runs = pd.Series(steps * ~pauses).groupby((pauses | ~inner).cumsum())
    if not (pauses.any() and 0 < runs.sum().median() < np.median(steps[pauses])):
        return steps, 0.0
    from scipy.stats import kendalltau

    pace, is_long = steps[inner & ~pauses].mean(), runs.size().median() >= LONGEST_BURST
    # A burst holds the rows of the pause before it, so the two grow together.
    rows = runs.transform("size").to_numpy()[pauses]
    grows = len(rows) > 2 and kendalltau(steps[pauses], rows, alternative="greater").pvalue < 1e-4
    # Each of these is a sign of runs, and no one of them is proof.
    signs = sum([is_long, pace >= FAST, len(rows) <= 2])
    if _values_jump(moves[inner], pauses[inner]) or (not grows and (pace >= TOGETHER or signs > 1)):
        return steps, pace
    if signs and not grows:
        raise _UnclearError(f"the rows may be runs, {pace:.3g} s apart, or may arrive in bursts")
    return steps * pauses, 0.0


def _values_jump(moves: Moves, long: Rows) -> bool:
    """Whether the values bear the stamps out, by moving most on the long steps."""
    from scipy.stats import hypergeom

    moves = moves[:, moves.any(axis=0)]
    if not (moves.size and 0 < long.mean() < 1):
        return False
    sizes = (moves / moves.mean(0)).sum(axis=1)
    is_usual = np.median(sizes[long]) >= 1.5 * np.median(sizes[~long])
    # The few moves of a coarse sensor may fall on the long steps by chance.
    large = sizes > np.sort(sizes)[-long.sum() - 1]
    chance = hypergeom.sf(large[long].sum() - 1, len(long), long.sum(), large.sum())
    return all([is_usual, chance < 1e-3, *(moves[long].mean(0) > 1.5 * moves[~long].mean(0))])


def _gaps(steps: Steps, pace: float) -> Rows:
    """The long steps for which no crowd of rows, just before or after, makes up."""
    time, gaps = steps.cumsum(), np.zeros(len(steps), bool)
    reach = max(len(steps) // 8, min(len(steps) // 4, 10), 1)
    usual = pace or np.median(time[reach:] - time[:-reach]) / reach or steps.mean()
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
