"""Which way time runs in a log that has none."""

from itertools import chain
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from modelgrad.identification.screening import arx
from modelgrad.identification.screening.arx import Lags, Mask, Matrix, Signals


class _Order(NamedTuple):
    """What one order of the rows looks like, in nats a row."""

    # How widely a model's misses are smeared over the rows: of the actions, and of everything.
    smear: Float[np.ndarray, " 2"]
    # What the actions' past tells about the states, and what the states tell about the actions.
    driven: float
    fed_back: float


def runs_forwards(states: Signals, actions: Signals, starts: Mask, lost: Mask) -> bool:
    """Whether the log shows clearly that its oldest row is first. Many show neither order.

    A state may lead an action under feedback too, so that alone shows nothing. But only forwards
    does a step or a new set point surprise once, and explain what follows it. And no feedback makes
    a log that, read backwards, is an open-loop test.
    """
    forwards, backwards = Lags.of(starts, lost), Lags.of(np.roll(starts, -1)[::-1], lost[::-1])
    # Both orders are judged on the same rows, or a step near one end would decide.
    shared = forwards.usable & backwards.usable[::-1]
    forwards = Lags(forwards.basis, forwards.age * shared)
    backwards = Lags(forwards.basis, backwards.age * shared[::-1])
    if not forwards.suffice(len(states) + len(actions)):
        return False
    given, chance = _order(states, actions, forwards), 0.06 + 2 / np.sqrt(len(forwards.sample()))
    # Some loggers write the actions a row early or late, so those orders must look worse too.
    rows = np.arange(len(starts))[::-1]
    shifted = (actions.take(rows - by, axis=1, mode="clip") for by in (0, 1, -1))
    rivals = (_order(states[:, ::-1], each, backwards) for each in shifted)
    other = next(rivals)
    if given.driven > max(2 * other.driven, 20 * given.fed_back, chance):
        return bool(max(given.smear - other.smear) < chance or given.driven > 1)
    is_sharper = (min(each.smear - given.smear) > chance for each in chain([other], rivals))
    return bool(other.driven < 2 * given.driven + chance) and all(is_sharper)


def _order(states: Signals, actions: Signals, lags: Lags) -> _Order:
    rows = lags.sample()
    now, acted = states.T[rows], actions.T[rows]
    seen, done = lags.past(states, rows), lags.past(actions, rows)
    of_states = arx.misses(np.hstack([seen, done]), now)
    of_actions = arx.misses(np.hstack([seen, done, now]), acted)

    def nats(missed: Matrix, power: float = 2) -> float:
        return float(np.log(((abs(missed) + 1e-4) ** power).mean(0)).sum() / power)

    return _Order(
        smear=np.cumsum([nats(of_actions, 0.5), nats(of_states, 0.5)]),
        driven=nats(arx.misses(seen, now)) - nats(of_states),
        fed_back=nats(arx.misses(done, acted)) - nats(of_actions),
    )
