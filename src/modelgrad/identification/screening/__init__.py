"""Screening a log: what is not the rig's own behaviour is found, named and left out."""

from dataclasses import replace
from typing import Any

import numpy as np

from modelgrad.data.signals import ROLES
from modelgrad.data.trajectories import Trajectories
from modelgrad.identification.screening import arx, readings
from modelgrad.identification.screening.arx import Lags, Mask, Signal, components
from modelgrad.identification.screening.order import is_backwards
from modelgrad.identification.screening.readings import BRIEF, beyond, covered, spans
from modelgrad.identification.screening.stretches import shutdowns
from modelgrad.wording import count

MOST_NAMED = 10
BACKWARDS = (
    "Reversed the rows: the states move before the actions do, so the newest row is first. "
    "If it is not, give time."
)
# Twice the log of the likelihood ratio that settles whether the states felt an input.
EVIDENCE = 10


def screen(data: Trajectories) -> tuple[Trajectories, list[str]]:
    """The log less its faults, and a sentence on each. A clean log comes back as it is."""
    log = _Screening(data)
    states, actions, _ = log.parts()
    if "time" not in data.signals.reading and is_backwards(states, actions, log.starts, log.lost):
        log = _Screening(_reversed(data))
        log.notes.insert(0, BACKWARDS)
    return (log.screened() if log.notes else data), log.notes


class _Screening:
    def __init__(self, data: Trajectories) -> None:
        self.data, self.size = data, len(data.signals.states)
        self.names = [name for role in ROLES for name in getattr(data.signals, role)]
        self.actions = range(self.size, self.size + len(data.signals.actions))
        self.values = np.array(data.columns.T, float, order="C")
        self.starts, self.faulty, self.lost = np.zeros((3, len(data.states)), bool)
        self.starts[data.first_rows] = True
        self.notes: list[str] = []
        self.check_readings()
        self.check_behaviour()

    def check_readings(self) -> None:
        coded = [readings.sentinels(values) for values in self.values]
        logged = {at: self.values[at].copy() for at, rows in enumerate(coded) if rows.any()}
        for column in logged:
            self.values[column] = _bridged(self.values[column], coded[column])
        for column in range(self.size):
            self.reject(column, coded[column], 'holds a code for "no value"')
            self.check_state(column)
        for column in range(self.size, len(self.values)):
            if column in logged and self.felt(column, logged[column], coded[column]) > EVIDENCE:
                self.values[column] = logged[column]
            else:
                self.reject(column, coded[column], 'holds a code for "no value"')
            self.check_input(column)

    def check_state(self, column: int) -> None:
        values = self.values[column]
        jumped = readings.jumps(values, self.starts)
        found = readings.excursions(values, jumped, self.starts)
        if jumped.any():
            foretold = self.foretold(column, jumped)
            found, jumped = found[~foretold[found[:, 0]]], jumped * ~foretold
        self.reject(column, covered(found, len(values)), "jumps off its course")
        self.reject(column, readings.frozen(values, jumped, self.starts), "is frozen")

    def foretold(self, column: int, jumped: Signal) -> Mask:
        """The jumps of a state that follow from the inputs, and so are the rig's own."""
        lags, at = Lags.of(self.starts, self.lost), np.flatnonzero(jumped)
        signals = np.vstack(
            [components(self.values[[column]]), components(self.values[self.size :])]
        )
        foretold = np.zeros(len(jumped), bool)
        if lags.suffice(len(signals)):
            rows = lags.sample(jumped != 0)
            weights = arx.solve(lags.past(signals, rows), signals[0, rows])
            missed = (signals[0, at] - lags.past(signals, at) @ weights) * self.values[column].std()
            foretold[at] = abs(missed) < abs(jumped[at]) / 2
        return foretold

    def parts(self) -> list[arx.Signals]:
        return [components(part) for part in np.split(self.values, [self.size, self.actions.stop])]

    def check_input(self, column: int) -> None:
        values, is_measured = self.values[column], column not in self.actions
        jumped = readings.jumps(values, self.starts, is_measured)
        found = readings.excursions(values, jumped, self.starts)
        found = found[(found[:, 1] - found[:, 0] <= BRIEF) | is_measured]
        suspect = covered(found, len(values))
        outside = beyond(values, suspect) > (0.1 if is_measured else 3)
        for rows, doubt in (
            (suspect & outside, EVIDENCE),
            (suspect & ~outside & (values == 0), -EVIDENCE),
        ):
            if rows.any():
                logged, values[:] = values.copy(), _bridged(values, rows)
                if self.felt(column, logged, rows) > doubt:
                    values[:] = logged
                else:
                    self.reject(column, rows, "jumps off its course")
        if is_measured:
            self.reject(column, readings.frozen(values, 0 * jumped, self.starts), "is frozen")

    def felt(self, column: int, logged: Signal, suspect: Mask) -> float:
        """How much better the states fit an input as it was logged than as it is now."""
        lags, states = Lags.of(self.starts, self.lost), components(self.values[: self.size])
        others = components(np.delete(self.values, np.r_[: self.size, column], 0))
        if not lags.suffice(len(states) + len(others) + 1):
            return 0.0
        after = np.add(spans(suspect), [0, len(lags.basis)]).clip(max=len(logged))
        rows = lags.sample(covered(after, len(logged)))
        now, then = (
            arx.misses(
                lags.past(np.vstack([states, others, components(each[None])]), rows), states.T[rows]
            )
            for each in (self.values[column], logged)
        )
        return arx.deviance(now.var(0), len(rows)) - arx.deviance(then.var(0), len(rows))

    def check_behaviour(self) -> None:
        states, actions, disturbances = self.parts()
        rows = shutdowns(states, actions, disturbances, Lags.of(self.starts, self.lost))
        self.reject(0, rows, "does not follow the actions")

    def reject(self, column: int, rows: Mask, fault: str) -> None:
        """Bridge the brief runs of these rows, and leave out the others."""
        if not rows.any():
            return
        runs = spans(rows)
        edges = np.r_[0, np.cumsum(rows & (self.starts | np.roll(self.starts, -1)))]
        brief = (runs[:, 1] - runs[:, 0] <= BRIEF) & (edges[runs[:, 1]] == edges[runs[:, 0]])
        self.values[column] = _bridged(self.values[column], rows)
        self.faulty |= rows
        self.lost |= covered(runs[~brief], len(rows))
        for verb, some in (("Bridged", runs[brief]), ("Left out", runs[~brief])):
            if len(some):
                amount = count(int(np.diff(some).sum()), "row")
                where = f"where {self.names[column]!r} {fault}"
                self.notes.append(f"{verb} {amount} {where}: {self.named(some)}.")

    def named(self, runs: readings.Spans) -> str:
        ends = self.data.numbering[runs[:MOST_NAMED] - [0, 1]]
        names = [f"{first}" if first == last else f"{first} to {last}" for first, last in ends]
        more = f" and {len(runs) - MOST_NAMED:,} more" if len(runs) > MOST_NAMED else ""
        return ", ".join(names) + more

    def screened(self) -> Trajectories:
        data, starts = self.data, self.starts | np.roll(self.lost, 1)
        kept = ~self.lost & ~(starts & np.roll(starts | self.lost, -1))
        rejected = self.faulty | ~kept
        lengths = np.bincount(starts[kept].cumsum())[1:]
        terminates = np.zeros(len(kept), bool)
        terminates[data.last_rows] = data.terminated
        parts = np.split(self.values[:, kept], [self.actions.start, self.actions.stop])
        states, actions, disturbances = (part.T.copy() for part in parts)
        return replace(
            data,
            states=states,
            actions=actions,
            disturbances=disturbances,
            rewards=None if data.rewards is None else data.rewards[kept],
            lengths=lengths,
            terminated=terminates[kept][lengths.cumsum() - 1],
            row_numbers=data.numbering[kept],
            rejected=data.columns[rejected],
            rejected_rows=data.numbering[rejected],
        )


def _reversed(data: Trajectories) -> Trajectories:
    arrays = {**data.arrays(), "row_numbers": data.numbering}
    turned: dict[str, Any] = {name: array[::-1] for name, array in arrays.items()}
    return replace(data, **turned)


def _bridged(values: Signal, rows: Mask) -> Signal:
    bridged = values.copy()
    bridged[rows] = np.interp(np.flatnonzero(rows), np.flatnonzero(~rows), values[~rows])
    return bridged
