"""Readings that no sensor on the rig gave: codes for "no value", spikes, and frozen values."""

import numpy as np
from jaxtyping import Float, Int
from scipy.ndimage import median_filter

from modelgrad.identification.screening.arx import Mask, Signal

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
    edges = np.bincount(found[:, 0], minlength=rows + 1) - np.bincount(found[:, 1], None, rows + 1)
    return edges.cumsum()[:-1] > 0


def beyond(values: Signal, suspect: Mask) -> Signal:
    """How far each value lies outside the range of those above suspicion, in such ranges."""
    rest = values[~suspect] if not suspect.all() else values
    distance = np.maximum(values - rest.max(), rest.min() - values)
    return distance / max(np.ptp(rest), 1e-12 * abs(rest).max(), 1e-100)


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
    kinks = steps - median_filter(steps, 7, mode="mirror")
    size, moving = abs(kinks), abs(steps[steps != 0])
    if not len(moving):
        return kinks
    # One count of a coarse sensor is no jump, and neither is a sliver of the signal's range.
    usual = max(np.quantile(size, 0.75), is_measured * moving.min() / 2, np.ptp(values) / 500)
    rows = np.flatnonzero(size > JUMP * usual)
    around = (rows[:, None] + np.arange(-NEARBY, NEARBY + 1)) % len(values)
    rows = rows[size[rows] > JUMP * np.median(size[around], axis=1)]
    found = np.zeros(len(values))
    found[rows] = kinks[rows]
    return found


def excursions(values: Signal, jumped: Signal, starts: Mask) -> Spans:
    """Where a signal jumps off its course and back, after a moment or after one fixed value."""
    rows, found, done = np.flatnonzero(jumped), [], -1
    changes = np.cumsum(np.diff(values, prepend=values[0]) != 0)
    for place, start in enumerate(rows):
        if start <= done:
            continue
        stops = rows[place + 1 : place + 2 + BRIEF]
        left, size = jumped[start] + jumped[stops].cumsum(), abs(jumped[start])
        brief = (stops - start <= BRIEF) & (abs(left) < size / 2)
        fixed = (changes[stops - 1] == changes[start]) & (jumped[stops] * jumped[start] < 0)
        if (brief | fixed).any():
            done = stops[(brief | fixed).argmax()]
            found.append((start, done))
        elif starts[start - 1]:
            found.append((start - 1, start))
        elif starts[(start + 1) % len(starts)]:
            found.append((start, start + 1))
    return np.array(found, int).reshape(-1, 2)


def frozen(values: Signal, jumped: Signal, starts: Mask) -> Mask:
    """Where a value repeats for far longer than is usual, and the rig cannot just be at rest.

    At rest the noise would go on, and the signal would leave as smoothly as it moves elsewhere.
    """
    repeats = (np.diff(values, prepend=np.nan) == 0) & ~starts
    runs = spans(repeats)
    lengths = runs[:, 1] - runs[:, 0]
    usual = np.quantile(np.r_[lengths, np.ones(30)], 0.9)
    runs = runs[lengths >= max(FROZEN, LONGER * usual)]
    # A signal that stays at its highest or lowest value is saturated.
    runs = runs[(values[runs[:, 0]] > values.min()) & (values[runs[:, 0]] < values.max())]
    count = np.diff(np.unique(values)).min() if len(runs) else 0.0
    found = [
        (start, stop)
        for start, stop in runs
        if jumped[stop : stop + 1].any()
        or _is_noisy(values[max(start - 4 * NEARBY, 0) : start], count, stop - start)
    ]
    return covered(np.array(found, int).reshape(-1, 2), len(values))


def _is_noisy(before: Float[np.ndarray, " some"], count: float, repeats: int) -> bool:
    """Whether these values are too noisy to repeat so often by chance."""
    bends = np.diff(before, 2)
    if len(bends) < NEARBY:
        return False
    # A last digit that flickers bends the signal by two counts, and a smooth one keeps its bend.
    rough = np.mean(abs(bends) > 2.5 * count) > 0.1 and np.mean(bends[1:] * bends[:-1] < 0) > 0.4
    return bool(rough and np.mean(np.diff(before) == 0) ** (repeats / 2) < 1e-7)
