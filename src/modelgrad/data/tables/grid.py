"""Putting a log on an even grid of time."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from modelgrad.data.tables.limits import check_shape
from modelgrad.data.tables.log import MAX_FILLED, ROUNDING, Log
from modelgrad.data.tables.stamps import order_stamps
from modelgrad.errors import InputError

Times = Float[np.ndarray, "..."]
# An episode's last row may come this share of a step early, and still fill its grid point.
EARLY = 0.25


def put_on_grid(log: Log, step: float, dt: float) -> None:
    """Resample a log whose rows are about `step` apart, so that they are exactly `dt` apart.

    A sample is the mean over the step around it. A held column is the mean over the step after it.
    """
    episodes, finest = log.episodes, min(1.0, step / dt)
    # Time counts grid steps from here on, from the start of each episode.
    time = (log.time - log.time[log.starts_episode][episodes]) / dt
    spans = time[log.ends_episode]
    check_shape(f"At dt={dt:g} s, {log.source}", spans.sum() + len(spans), len(log.names))
    lengths = (spans + EARLY * finest).astype(int) + 1
    offset = np.abs(time - time.round())
    if lengths.sum() == len(time) and offset.max() <= ROUNDING and np.diff(time.round()).all():
        if offset.max() > 1e-3:
            log.notes.append(f"Took the rows as {dt:g} s apart; the stamps are nearly so.")
        return

    # The episodes lie along one axis with room between them, so one call serves them all.
    origins = lengths.cumsum() - lengths + 2 * np.arange(len(lengths))
    time = np.where(offset < 1e-6, time.round(), time) + origins[episodes]
    new_episodes = np.repeat(np.arange(len(lengths)), lengths)
    grid = np.arange(len(new_episodes)) + 2.0 * new_episodes
    bounds = origins[new_episodes, None], time[log.ends_episode][new_episodes, None]
    probes = max(1, round(min(dt / step, len(time))))
    within = (np.arange(probes) + 0.5) / probes
    moments = (grid[:, None] + within - 1e-3 / probes).clip(*bounds)
    in_force = np.searchsorted(time, moments, side="right") - 1
    # At an episode's ends the step around a sample is cut, so the two next to it are extended.
    centres = grid[:, None].clip(bounds[0] + 0.5 - within[0], bounds[1] - 0.5 + within[0])
    near, far = ((at + within - 0.5).clip(*bounds) for at in (centres, 2 * centres - grid[:, None]))
    values = np.empty((len(log.names), len(grid)))
    for new, old, is_held in zip(values, log.values, log.is_held, strict=True):
        taken = old[in_force] if is_held else np.interp(near, time, old)
        if probes > 1 and not is_held:
            taken = 2 * taken - np.interp(far, time, old)
        # As a change from the first value, so that a constant stays exactly constant.
        new[:] = taken[:, 0] + (taken - taken[:, :1]).mean(axis=1)
        if is_held and len(levels := np.unique(old)) == 2:  # a switch stays one, on for as long
            on = np.floor(((new - levels[0]) / np.ptp(levels)).cumsum() + 0.5)
            new[:] = levels[(np.diff(on, prepend=0) > 0).astype(int)]

    log.notes.append(
        f"Put {len(time):,} rows, {log.steps.min():.4g} to {log.steps.max():.4g} s apart, on an "
        f"even grid of {len(grid):,} rows, {dt:g} s apart."
    )
    log.terminates = log.terminates[log.ends_episode][episodes]
    log.take(in_force[:, 0])
    log.values, log.time = values, grid * dt
    log.starts_episode = np.diff(new_episodes, prepend=-1) > 0
    log.require_steps()


def join_columns(log: Log, states: int) -> None:
    """Bring columns that each have their own stamps onto one grid.

    It is as fine as the fastest state, so that none is aliased. The slowest sets the sample time.
    """
    parts = []
    for values, is_held in zip(log.values, log.is_held, strict=True):
        parts.append(part := replace(log, values=values[None], is_held=is_held[None], notes=[]))
        part.keep(~np.isnan(values))
        if np.ptp(part.time):
            order_stamps(part, may_refuse=False)
    start, end = max(p.time[0] for p in parts), min(p.time[-1] for p in parts[:states])
    if start >= end:
        raise InputError(f"{log.source}: the columns have no stretch of time in common.")
    steps = [part.step or np.inf for part in parts[:states]]
    log.step, slowest = max(steps), parts[np.argmax(steps)].time
    step = log.step / round(log.step / min(steps))
    start = slowest[np.searchsorted(slowest, start - step / 2)]
    check_shape(log.source, (end - start) / step, len(parts))
    grid = start + step * np.arange(int((end - start) / step + EARLY) + 1)
    log.take((np.searchsorted(log.time, grid + step / 2) - 1).clip(0))
    log.values, log.time = np.array([_on_grid(part, grid, step) for part in parts]), grid
    log.starts_episode = grid == start
    log.notes.append("Joined the columns by their times.")


def _on_grid(part: Log, grid: Times, step: float) -> Times:
    time, [values], [is_held], own = part.time, part.values, part.is_held, part.step or np.inf
    last = (np.searchsorted(time, grid + step * (0.499 if is_held else 1e-3)) - 1).clip(0)
    since, until = time[last], np.append(time, grid[-1])[last + 1]
    found = values[last] if is_held else np.interp(grid, time, values)
    # A column that never repeats a value is logged only when it changes, and so has no holes.
    if np.mean(np.diff(values, prepend=np.nan) == 0) < 0.05:
        return np.where(until - grid > 0.999 * own, values[last], found)
    in_hole = (until - since > (MAX_FILLED + 1.5) * own) & (grid > since + own / 2)
    return np.where(in_hole, np.nan, found)
