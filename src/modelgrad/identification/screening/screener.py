"""One pass over a log: each check in turn, on the values as the checks before it left them."""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from modelgrad.data.tables.description import signal_names
from modelgrad.data.trajectories import Trajectories
from modelgrad.identification.screening import arx, readings
from modelgrad.identification.screening.arx import Lags, Mask, Signal, Signals, components
from modelgrad.identification.screening.readings import BRIEF, Spans, covered, spans
from modelgrad.identification.screening.stretches import shutdowns
from modelgrad.wording import count

Masks = Bool[np.ndarray, "state row"]

CODED, JUMPS, FROZEN = 'holds a code for "no value"', "jumps off its course", "is frozen"
MOST_NAMED, PASSES = 10, 3
# The change in deviance that settles whether the states felt an input.
EVIDENCE = 10


class Screener:
    def __init__(self, data: Trajectories) -> None:
        self.data, self.values = data, np.array(data.columns.T, float, order="C")
        self.states = range(len(data.signals.states))
        self.actions = range(self.states.stop, self.states.stop + len(data.signals.actions))
        # Rows that open an episode, that hold a fault, and that cannot be bridged.
        self.starts, self.faulty, self.lost = np.zeros((3, len(data.states)), bool)
        self.starts[data.first_rows] = True
        self.notes: list[str] = []

        # A code would swamp every model, so all of them go first. An input's may come back.
        coded = [readings.sentinels(values) for values in self.values]
        logged = [self.bridge(column, rows) for column, rows in enumerate(coded)]
        for column in self.states:
            self.reject(column, coded[column], CODED)
        self.check_states()
        for column in range(self.actions.start, len(self.values)):
            self.try_input(column, coded[column], logged[column], EVIDENCE, CODED)
            self.check_input(column)
        states, actions, disturbances = self.parts()
        rows = shutdowns(states, actions, disturbances, self.lags)
        self.reject(None, rows, "do not follow the actions")

    @property
    def lags(self) -> Lags:
        return Lags.of(self.starts, self.lost)

    def parts(self) -> list[Signals]:
        """The states, the actions and the disturbances, for a model."""
        edges = [self.actions.start, self.actions.stop]
        return [components(part) for part in np.split(self.values, edges)]

    def check_states(self) -> None:
        # Large spikes hide small ones, and the jump with which a frozen value ends.
        spikes = np.zeros((len(self.states), len(self.lost)), bool)
        for _ in range(PASSES):
            found, surprises = self.spikes()
            if not (found & ~spikes).any():
                break
            spikes |= found
            for column in self.states:
                self.bridge(column, spikes[column])
        for column in self.states:
            self.reject(column, spikes[column], JUMPS)
        for column in self.states:
            stuck = readings.frozen(self.values[column], surprises[column], self.starts)
            self.reject(column, stuck & ~self.lost, FROZEN)

    def spikes(self) -> tuple[Masks, Masks]:
        """For each state, the rows that are off its course, and the jumps that surprise."""
        inputs, states = components(self.values[self.actions.start :]), self.values[self.states]
        spikes, surprises, lasting = np.zeros((3, *states.shape), bool)
        steps = np.any([self.course(self.values[column])[2] for column in self.actions], 0)
        suspects, stepped = [], covered(np.add(spans(steps), [0, 1]), len(steps))
        for column, values in enumerate(states):
            jumped, found, stays = self.course(values)
            lasting[column] = stays | np.roll(stays, 1) | np.roll(stays, -1)
            surprises[column] = self.unforetold(values, inputs, jumped)
            (start, stop), opens = found.T, self.starts[found[:, 0]]
            # A value that is held, opens an episode or follows a step must be one the rig avoids.
            is_odd = readings.beyond(values, covered(found, len(values)))[start] > 0.1
            is_odd |= (~opens & ~stepped[start] & (stop - start <= BRIEF)) | (values[start] == 0)
            suspects.append(found[surprises[column, np.where(opens, stop, start)] & is_odd])
        for column, found in enumerate(suspects):
            # A spike is real where another state jumps for good, as a force is in an impact.
            in_impact = lasting[:, found[:, 0]].sum(0) > lasting[column, found[:, 0]]
            found = found[~in_impact | (np.diff(found)[:, 0] > BRIEF)]
            spikes[column] = covered(found, len(self.lost))
        return spikes, surprises

    def course(self, values: Signal) -> tuple[Signal, Spans, Mask]:
        """A signal's jumps, its excursions, and the jumps from which it does not come back."""
        jumped = readings.jumps(values, self.starts)
        found = readings.excursions(values, jumped, self.starts)
        return jumped, found, (jumped != 0) & ~covered(np.add(found, [0, 2]), len(values))

    def unforetold(self, state: Signal, inputs: Signals, jumped: Signal) -> Mask:
        """The jumps that do not follow from the state's past and the inputs."""
        found = jumped != 0
        if found.any() and (lags := self.lags).suffice(1 + len(inputs)):
            signals, at = np.vstack([components(state[None]), inputs]), np.flatnonzero(found)
            rows = lags.sample(found)
            known, past = lags.past(signals, rows), lags.past(signals, at)
            missed = (signals[0, at] - past @ arx.solve(known, signals[0, rows])) * state.std()
            # A row must not foretell itself, so this is the miss of a fit without it.
            leverage = arx.leverage(known, past) * np.isin(at, rows)
            found[at] = abs(missed) > abs(jumped[at]) / 2 * (1 - leverage)
        return found

    def check_input(self, column: int) -> None:
        """Inputs may well jump, so only zeros and values beyond the range are in doubt."""
        values, is_measured = self.values[column], column not in self.actions
        jumped = readings.jumps(values, self.starts, is_measured)
        found = readings.excursions(values, jumped, self.starts)
        is_brief = np.diff(found)[:, 0] <= BRIEF
        suspect = covered(found[is_brief | (is_measured & (values[found[:, 0]] == 0))], len(values))
        if suspect.any():
            zero = values == 0
            far = readings.beyond(values, suspect) > np.where(is_measured | zero, 0.1, 3)
            for rows, doubt in ((suspect & far, EVIDENCE), (suspect & ~far & zero, -EVIDENCE)):
                self.try_input(column, rows, self.bridge(column, rows), doubt, JUMPS)
        if is_measured:
            self.reject(column, readings.frozen(values, suspect & False, self.starts), FROZEN)

    def try_input(
        self, column: int, rows: Mask, logged: arx.Some, doubt: float, fault: str
    ) -> None:
        """Put back what was logged in these bridged rows, if the states fit it that much better."""
        if not rows.any():
            return
        lags, states = self.lags, components(self.values[: self.states.stop])
        known = np.vstack([states, components(np.delete(self.values, [*self.states, column], 0))])
        sample = lags.sample(covered(np.add(spans(rows), [0, len(lags.basis)]), len(rows)))

        def deviance() -> float:
            if not lags.suffice(len(known) + 1):
                return 0.0
            past = lags.past(np.vstack([known, components(self.values[[column]])]), sample)
            return arx.deviance(arx.misses(past, states.T[sample]).var(0), len(sample))

        without = deviance()
        self.values[column, rows] = logged
        if without - deviance() <= doubt:
            self.reject(column, rows, fault)

    def bridge(self, column: int, rows: Mask) -> arx.Some:
        """Draw straight lines over these rows, and return what they held."""
        values, held = self.values[column], self.values[column, rows]
        if rows.any() and not rows.all():
            values[rows] = np.interp(np.flatnonzero(rows), np.flatnonzero(~rows), values[~rows])
        return held

    def reject(self, column: int | None, rows: Mask, fault: str) -> None:
        """Bridge the brief runs of these rows within episodes, and leave out the others."""
        if not rows.any():
            return
        runs, subject = spans(rows), "the states"
        if column is not None:
            self.bridge(column, rows)
            subject = repr(signal_names(self.data.signals)[column])
        ends = np.r_[0, np.cumsum(self.starts | np.roll(self.starts, -1))]
        brief = (np.diff(runs)[:, 0] <= BRIEF) & (ends[runs[:, 1]] == ends[runs[:, 0]])
        self.faulty |= rows
        self.lost |= covered(runs[~brief], len(rows))
        for verb, some in (("Bridged", runs[brief]), ("Left out", runs[~brief])):
            if len(some):
                amount = count(int(np.diff(some).sum()), "row")
                self.notes.append(f"{verb} {amount} where {subject} {fault}: {self.named(some)}.")

    def named(self, runs: Spans) -> str:
        ends = np.sort(self.data.numbering[runs[:MOST_NAMED] - [0, 1]])
        names = [f"{first}" if first == last else f"{first} to {last}" for first, last in ends]
        more = f" and {len(runs) - MOST_NAMED:,} more" if len(runs) > MOST_NAMED else ""
        return f"row{'s' * (len(runs) > 1 or ' ' in names[0])} {', '.join(names)}{more}"

    def screened(self) -> Trajectories:
        data, starts = self.data, self.starts | np.roll(self.lost, 1)
        kept = ~self.lost & ~(starts & np.roll(starts | self.lost, -1))
        rejected, lengths = self.faulty | ~kept, np.bincount(starts[kept].cumsum())[1:]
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
            schedules=None if data.schedules is None else data.schedules[kept],
            lengths=lengths,
            terminated=terminates[kept][lengths.cumsum() - 1],
            row_numbers=data.numbering[kept],
            rejected=data.columns[rejected],
            rejected_rows=data.numbering[rejected],
        )
