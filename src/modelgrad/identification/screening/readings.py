"""Readings that no sensor on the rig gave: codes for "no value", spikes, and frozen values."""

import numpy as np
from jaxtyping import Int
from scipy.ndimage import median_filter

from modelgrad.identification.screening.arx import MOST_ROWS, Mask, Signal, Some

Spans = Int[np.ndarray, "span 2"]

# What loggers write for "no value": nines, the ends of integer types, and anything above HUGE.
CODES = [sign * (10.0**n - d) for sign in (1, -1) for n in range(3, 10) for d in (1, 0.1, 0.01)]
CODES += [end for n in (15, 16, 31, 32) for end in (2.0**n - 1, 1 - 2.0**n, -(2.0**n))]
HUGE = 1e30
# The most rows that a spike lasts, and that are bridged.
BRIEF = 3
# A jump is this many times the usual change of slope, in the whole log and in the rows nearby.
JUMP, NEARBY = 8, 12
# A frozen value lasts this many rows or more, and this many times as long as values usually do.
FROZEN, LONGER = 12, 4


def spans(rows: Mask) -> Spans:
    """The start and stop of each unbroken run."""
    return np.flatnonzero(np.diff(rows, prepend=False, append=False)).reshape(-1, 2)


def covered(found: Spans, rows: int) -> Mask:
    opened, closed = (np.bincount(ends.clip(0, rows), minlength=rows + 1) for ends in found.T)
    edges = opened - closed
    return edges.cumsum()[:-1] > 0


def beyond(values: Signal, suspect: Mask) -> Signal:
    """How far each value lies outside the range of those above suspicion, in such ranges."""
    rest = values[~suspect] if not suspect.all() else values
    distance = np.maximum(values - rest.max(), rest.min() - values)
    return distance / max(np.ptp(rest), 1e-12 * abs(rest).max(), 1e-100)


def resolution(values: Signal) -> float:
    """One count of the sensor: the usual distance between the values that it gives."""
    gaps = np.diff(np.unique(values))
    return float(np.median(gaps)) if len(gaps) else 0.0


def sentinels(values: Signal) -> Mask:
    """Codes that lie far from all the other values."""
    coded = abs(values) >= min(map(abs, CODES))
    coded[coded] = (abs(values[coded]) > HUGE) | np.isin(values[coded], CODES)
    if not coded.any():
        return coded
    # Resampling smears a code into the rows on either side.
    near = coded | np.roll(coded, 1) | np.roll(coded, -1)
    far = beyond(values, near) > 0.5
    return far & near if (far & coded).any() else far & coded


def jumps(values: Signal, starts: Mask, is_measured: bool = True) -> Signal:
    """How far each row leaves the course of the rows around it, where that is a jump; else 0."""
    steps = np.diff(values, prepend=values[0]) * ~starts
    kinks = (steps - median_filter(steps, 7, mode="mirror")) * ~starts
    size, moving = abs(kinks), abs(steps[steps != 0])
    if not len(moving):
        return kinks
    # One count of a coarse sensor is no jump, and neither is a sliver of the signal's range.
    usual = max(
        np.quantile(size[:: 1 + len(size) // MOST_ROWS], 0.75),
        is_measured * moving.min() / 2,
        np.ptp(values) / 500,
    )
    rows = np.flatnonzero(size > JUMP * usual)
    around = (rows[:, None] + np.arange(-NEARBY, NEARBY + 1)) % len(values)
    rows = rows[size[rows] > JUMP * np.median(size[around], axis=1)]
    found = np.zeros(len(values))
    found[rows] = kinks[rows]
    return found


def excursions(values: Signal, jumped: Signal, starts: Mask) -> Spans:
    """Where a signal jumps off its course and back, after a moment or after one fixed value.

    At an episode's ends, one of the two jumps is enough.
    """
    rows, done = np.flatnonzero(jumped), -1
    found: list[tuple[int, int]] = []
    changes = np.cumsum(np.diff(values, prepend=values[0]) != 0)
    edges = np.r_[np.flatnonzero(starts), len(starts)]
    for place, start in enumerate(rows.tolist()):
        if start <= done:
            continue
        stops = rows[place + 1 : place + 2 + BRIEF]
        left, size = jumped[start] + jumped[stops].cumsum(), abs(jumped[start])
        brief = (stops - start <= BRIEF) & (abs(left) < size / 2)
        fixed = (changes[stops - 1] == changes[start]) & (jumped[stops] * jumped[start] < 0)
        first, end = edges[np.searchsorted(edges, start) + np.array([-1, 0])]
        if (back := (brief | fixed & (stops > start + 1)) & (stops < end)).any():
            # Spikes may follow each other, so the first return that is nearly whole counts.
            off = np.where(back, abs(left).clip(size / 20), np.inf)
            found.append((start, done := stops[off.argmin() if brief.any() else back.argmax()]))
        elif changes[first] == changes[start - 1]:
            found.append((first, start))
        elif changes[start] == changes[end - 1]:
            found.append((start, end))
    return np.array([span for span in found if _stands_out(values, *span)], int).reshape(-1, 2)


def _stands_out(values: Signal, start: int, stop: int) -> bool:
    """A fast transient has kinks too, but the signal moves about as much on one side of it."""
    sides = [values[max(start - 2 * BRIEF, 0) : start][::-1], values[stop : stop + 2 * BRIEF]]
    sides = [side for side in sides if len(side)]
    pace = max(np.median(abs(np.diff(side))) if len(side) > 1 else 0 for side in sides)
    inside, ends = values[start:stop], [side[0] for side in sides]
    return bool(max(inside.max() - max(ends), min(ends) - inside.min()) > BRIEF * pace)


def frozen(values: Signal, jumped: Mask, starts: Mask) -> Mask:
    """Where a value repeats for far longer than is usual, and the rig cannot just be at rest.

    At rest the noise would go on, and the signal would leave as smoothly as it moves elsewhere.
    """
    repeats = (np.diff(values, prepend=np.nan) == 0) & ~starts
    runs = spans(repeats)
    lengths = runs[:, 1] - runs[:, 0]
    usual = np.quantile(np.r_[lengths, np.ones(30)], 0.9)
    runs = runs[lengths >= max(FROZEN, LONGER * usual)]
    count = resolution(values) if len(runs) else 0.0
    # A noisy signal that stays at its highest or lowest value is saturated.
    is_inside = (values > values.min()) & (values < values.max())
    found, share = [], repeats.mean()
    for start, stop in runs:
        before = values[max(start - 4 * NEARBY, 0) : start]
        chance = np.mean(np.diff(before, prepend=np.nan) == 0).clip(share) ** ((stop - start) / 2)
        is_unlikely = chance < 1e-7 and is_inside[start] and _is_noisy(before, count)
        if is_unlikely or jumped[stop : stop + 1].any():
            found.append((start, stop))
    return covered(np.array(found, int).reshape(-1, 2), len(values))


def _is_noisy(before: Some, count: float) -> bool:
    bends, ripples = np.diff(before, 2), np.diff(before, 4)
    if len(bends) < NEARBY:
        return False
    # A last digit that flickers bends the signal by two counts, and a smooth one keeps its bend.
    rough = np.mean(abs(bends) > 2.5 * count) > 0.1 and np.mean(bends[1:] * bends[:-1] < 0) > 0.4
    # In a wide swing, the noise shows only in higher differences.
    rough |= np.mean((ripples[1:] * ripples[:-1] < 0) & (abs(ripples[1:]) > 8 * count)) > 0.5
    return bool(rough)
