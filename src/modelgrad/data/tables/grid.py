"""Putting a log on an even grid of time."""

import numpy as np

from modelgrad.data.tables.limits import check_shape
from modelgrad.data.tables.log import ROUNDING, Log

# An episode's last row may come this share of a step early, and still fill its grid point.
EARLY = 0.25


def put_on_grid(log: Log, step: float, dt: float) -> None:
    """Resample a log whose rows are about `step` apart, so that they are exactly `dt` apart.

    Samples are interpolated. A held column takes the value in force in the middle of each new
    step, or its mean where a new step covers several rows.
    """
    episodes, finest = log.episodes, min(1.0, step / dt)
    # Time counts grid steps from here on, from the start of each episode.
    time = (log.time - log.time[log.starts_episode][episodes]) / dt
    spans = time[log.ends_episode]
    check_shape(f"At dt={dt:g} s, {log.source}", spans.sum() + len(spans), len(log.names))
    lengths = (spans + EARLY * finest).astype(int) + 1
    firsts = lengths.cumsum() - lengths
    offset = np.abs(time - time.round())
    if (
        lengths.sum() == len(time)
        and offset.max() <= ROUNDING
        and (np.diff(time.round()) != 0).all()
    ):
        if offset.max() > 1e-3:
            log.notes.append(f"Took the rows as {dt:g} s apart; the stamps are nearly so.")
        return

    # The episodes lie along one axis with room between them, so one call serves them all.
    origins = firsts + 2 * np.arange(len(lengths))
    time = np.where(offset < 1e-6, time.round(), time) + origins[episodes]
    new_episodes = np.repeat(np.arange(len(lengths)), lengths)
    grid = np.arange(len(new_episodes)) + 2.0 * new_episodes
    ends = time[log.ends_episode][new_episodes]
    probes = max(1, round(min(dt / step, len(time))))
    moments = np.minimum(grid[:, None] + (np.arange(probes) + 0.499) / probes, ends[:, None])
    in_force = np.searchsorted(time, moments, side="right") - 1
    values = np.empty((len(log.names), len(grid)))
    for new, old, is_held in zip(values, log.values, log.is_held, strict=True):
        if is_held:
            # As a change from the first value, so that a constant stays exactly constant.
            new[:] = old[in_force[:, 0]] + (old[in_force] - old[in_force[:, :1]]).mean(axis=1)
        else:
            new[:] = np.interp(np.minimum(grid, ends), time, old)

    log.notes.append(
        f"Put {len(time):,} rows, {log.steps.min():.4g} to {log.steps.max():.4g} s apart, on an "
        f"even grid of {len(grid):,} rows, {dt:g} s apart."
    )
    log.values, log.time = values, grid * dt
    log.row_numbers = log.row_numbers[in_force[:, 0]]
    log.terminates = log.terminates[log.ends_episode][new_episodes]
    log.starts_episode = np.diff(new_episodes, prepend=-1) > 0
    log.require_steps()
