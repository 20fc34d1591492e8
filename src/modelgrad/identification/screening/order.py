"""Whether a log with no time has its newest row first."""

from typing import NamedTuple

import numpy as np

from modelgrad.identification.screening import arx
from modelgrad.identification.screening.arx import Lags, Mask, Matrix, Signals


class _Order(NamedTuple):
    """What one order of the rows looks like, in nats a row."""

    # How widely the misses of a model of all the signals are smeared over the rows.
    smear: float
    # What the actions' past tells about the states, and what the states tell about the actions.
    driven: float
    fed_back: float


def is_backwards(states: Signals, actions: Signals, starts: Mask, lost: Mask) -> bool:
    """A state may lead an action under feedback too, so that alone shows nothing.

    But only forwards does a step or a new set point surprise once, and explain what follows it.
    And no feedback makes a log that, read backwards, is an open-loop test.
    """
    forwards = Lags.of(starts, lost)
    if not forwards.suffice(len(states) + len(actions)):
        return False
    given = _order(states, actions, forwards)
    backwards = Lags.of(np.roll(starts, -1)[::-1], lost[::-1])
    other = _order(states[:, ::-1], actions[:, ::-1], backwards)
    chance = 0.08 + 2 / np.sqrt(len(forwards.sample()))
    if given.smear - other.smear > chance:
        return given.driven < 2 * other.driven + chance
    is_test = other.driven > max(2 * given.driven, 20 * other.fed_back, chance)
    return is_test and (other.smear - given.smear < chance or other.driven > 1)


def _order(states: Signals, actions: Signals, lags: Lags) -> _Order:
    rows = lags.sample()
    now, acted = states.T[rows], actions.T[rows]
    seen, done = lags.past(states, rows), lags.past(actions, rows)
    of_states = arx.misses(np.hstack([seen, done]), now)
    of_actions = arx.misses(np.hstack([seen, done, now]), acted)

    def nats(missed: Matrix, power: float = 2) -> float:
        return float(np.log(((abs(missed) + 1e-4) ** power).mean(0)).sum() / power)

    return _Order(
        smear=nats(np.hstack([of_states, of_actions]), 0.5),
        driven=nats(arx.misses(seen, now)) - nats(of_states),
        fed_back=nats(arx.misses(done, acted)) - nats(of_actions),
    )
