"""Stretches in which the rig was not itself, as in a shutdown.

There the states go their own way, whatever the actions do. So a linear model is fitted to the whole
log with the actions cut off in one stretch, and that stretch is moved to where the fit is best.
"""

from collections.abc import Iterable
from functools import cache
from itertools import combinations

import numpy as np
from jaxtyping import Float
from scipy.ndimage import uniform_filter1d
from scipy.signal import find_peaks

from modelgrad.identification.screening import arx
from modelgrad.identification.screening.arx import Lags, Mask, Matrix, Rows, Signal, Signals
from modelgrad.identification.screening.readings import covered, resolution

Span = tuple[int, int]

# Misses are averaged over this many rows, and surprise at this many times their usual size.
WINDOW, SURPRISE = 9, 5
MOST_SURPRISES, MOST_STRETCHES, SHORTEST, LONGEST_SHARE = 10, 6, 20, 0.4
# The fall in deviance that a stretch must bring.
EVIDENCE = 100


def shutdowns(states: Signals, actions: Signals, disturbances: Signals, lags: Lags) -> Mask:
    found, every = np.zeros(len(lags.age), bool), np.arange(len(actions))
    for _ in range(MOST_STRETCHES):
        if not lags.suffice(len(states) + 3 * len(actions) + len(disturbances)):
            break
        edges = _surprises(states, np.vstack([states, actions, disturbances]), lags)
        # All the actions may have been cut off, or just one.
        choices = [every, *every[:, None]] if len(actions) > 1 else [every]
        tried = (
            _shutdown(
                states, actions[cut], [*disturbances, *np.delete(actions, cut, 0)], lags, edges
            )
            for cut in choices
        )
        if not (len(edges) and (span := next(filter(None, tried), None))):
            break
        found[span[0] : span[1] + len(lags.basis)] = True
        lags = Lags.of(lags.age == 0, found)
    return found


def _shutdown(
    states: Signals, actions: Signals, others: list[Signal], lags: Lags, edges: Rows
) -> Span | None:
    """The stretch that looks most like a shutdown, unless something else explains it."""
    rows = lags.sample(covered(np.add.outer(edges, [-50, 50]), len(lags.age)))
    given = lags.past(np.vstack([states, *others]), rows)
    linear = _Trial(states.T[rows], given, actions, lags, rows)
    span = start, stop = linear.search(np.maximum(edges - WINDOW, 0).tolist())
    # Curves in the rig or its valves.
    recent = np.vstack([states[:, rows - 1], states[:, rows - 2]]).T
    given = np.hstack([given, np.tanh(recent), np.hypot(1, recent), recent**2, recent**3])
    unit = actions / abs(actions).max(1, keepdims=True).clip(1)
    curved = _Trial(linear.states, given, np.vstack([unit, unit**2, unit**3]), lags, rows)
    deaf, loaded = (curved.cost((0, 0)) - curved.cost(span, hears) for hears in (False, True))
    # A valve that sticks or saturates is deaf too, but stays near where it is asked to be.
    if deaf < EVIDENCE or linear.shortfall(span) < 0.9:
        return None
    # How far the states end up beyond their range, leaving aside the time it takes to come back.
    low, high = np.quantile(np.delete(states, slice(start, 2 * stop - start), 1), [0.05, 0.95], 1)
    late = np.median(states[:, (start + stop) // 2 : stop], axis=1)
    count = np.array([resolution(state) for state in states])
    astray = np.max((np.maximum(low - late, late - high) - count) / (high - low + arx.FLOOR))
    # One step of an action, whose effect the model's few lags cannot time.
    acted = actions[:, max(start - SHORTEST // 2, 0) : (start + stop) // 2]
    stepped = abs(np.diff(acted)).max(1) > np.maximum(0.8 * np.ptp(acted, axis=1), 1)
    # A load. In a closed loop it fits about as well, but leaves the states where they were.
    if astray > 0.25 and not stepped.any():
        return span if loaded < 1.1 * deaf else None
    return span if loaded < (0.8 if astray > -0.15 else 0.4) * deaf else None


def _surprises(states: Signals, signals: Signals, lags: Lags) -> Rows:
    """The rows at which a model of the whole log misses most, if it ever does by far."""
    rows, worst = lags.sample(), np.zeros(len(lags.age))
    weights = arx.solve(lags.past(signals, rows), states.T[rows])
    for state, own in zip(states, weights.T, strict=True):
        taps, missed = own[:-1].reshape(len(signals), -1) @ lags.basis.T, state - own[-1]
        for signal, tap in zip(signals, taps, strict=True):
            missed[1:] -= np.convolve(signal, tap)[: len(state) - 1]
        mean = abs(uniform_filter1d(missed * lags.usable, WINDOW))
        worst = np.maximum(worst, mean / (1.5 * np.median(mean[rows]) + arx.FLOOR / WINDOW))
    peaks, _ = find_peaks(worst, distance=SHORTEST)
    return peaks[np.argsort(-worst[peaks])[: MOST_SURPRISES * (worst.max() > SURPRISE)]]


class _Trial:
    """The fit to some rows when, within a span, a constant push stands in for the actions."""

    def __init__(
        self, states: Matrix, given: Matrix, actions: Signals, lags: Lags, rows: Rows
    ) -> None:
        self.states, self.lags, self.rows, self.earlier = states, lags, rows, lags.earlier(rows)
        # The last of these is the push.
        self.inputs = np.concatenate([actions[:, self.earlier], np.ones((1, *self.earlier.shape))])
        *heard, push = self.inputs @ lags.basis
        self.columns = np.hstack([given, *heard, 0 * push, states])
        self.heard = slice(given.shape[1], given.shape[1] + len(heard) * push.shape[1])
        self.push = slice(self.heard.stop, self.heard.stop + push.shape[1])
        self.gram = self.columns.T @ self.columns

    def fit(self, span: Span, hears: bool = False) -> tuple[Matrix, Float[np.ndarray, " state"]]:
        """The weights, and the variance of the misses. Only the span's rows are worked anew."""
        rows = slice(*np.searchsorted(self.rows, [span[0], span[1] + len(self.lags.basis) + 1]))
        within = (self.earlier[rows] >= span[0]) & (self.earlier[rows] < span[1])
        old, new = self.columns[rows], self.columns[rows].copy()
        *unheard, new[:, self.push] = (self.inputs[:, rows] * within) @ self.lags.basis
        if not hears:
            new[:, self.heard] -= np.hstack(unheard)
        gram, n = (self.gram - old.T @ old + new.T @ new) / len(self.rows), self.push.stop
        weights = np.linalg.solve(gram[:n, :n] + arx.RIDGE * np.eye(n), gram[:n, n:])
        return weights, np.diag(gram[n:, n:] - gram[n:, :n] @ weights).clip(0)

    def cost(self, span: Span, hears: bool = False) -> float:
        return arx.deviance(self.fit(span, hears)[1], len(self.rows))

    def shortfall(self, span: Span) -> float:
        """How far the span's push is from that of its actions, in their usual spread."""
        weights, inside = self.fit(span)[0], (self.rows >= span[0]) & (self.rows < span[1])
        # What each row's actions would add, once they have had their whole effect.
        gains = weights[self.heard].reshape(len(self.inputs) - 1, -1, weights.shape[1]).sum(1)
        pushes = self.inputs[:-1, :, 0].T @ gains
        missing = abs(pushes[inside].mean(0) - weights[self.push].sum(0))
        return float(np.max(missing / pushes[~inside].std(0).clip(1e-12)))

    def search(self, edges: list[int]) -> Span:
        """The best span, from those with an end at these rows, by moving one end at a time."""
        size, cost = len(self.lags.age), cache(self.cost)

        def ranked(spans: Iterable[Span]) -> list[Span]:
            inside = ((max(start, 0), min(stop, size)) for start, stop in spans)
            allowed = (
                each for each in inside if SHORTEST <= each[1] - each[0] <= LONGEST_SHARE * size
            )
            return sorted(allowed, key=cost)

        def improved(span: Span) -> Span:
            moves = [sign * 2**power for power in range(1, 10) for sign in (1, -1)]
            start, stop = span
            best = ranked(
                [span, *((start + by, stop) for by in moves), *((start, stop + by) for by in moves)]
            )[0]
            return improved(best) if cost(best) < cost(span) - 1 else best

        brief = [(edge + by, edge + by + SHORTEST) for edge in edges for by in (0, -SHORTEST)]
        first = ranked([*combinations(sorted({0, *edges, size}), 2), *brief])
        return min(map(improved, first[:3]), key=cost, default=(0, 0))
