"""Whether a log can tell what each action does, whatever model is fitted to it."""

import numpy as np
from jaxtyping import Float, Int

from modelgrad.data.scaling import Scaling
from modelgrad.data.trajectories import Trajectories
from modelgrad.identification.regression import Matrix, regress, with_one

MOST_ROWS, MOST_LAGS, MOST_REGRESSORS = 10_000, 20, 200
# An action follows the states if they leave less than this share of what its own past leaves.
FOLLOWS = 0.1
# What the rule may leave beside that, in variances of the log's rounding, which an integrator sums.
ROUNDING = 4.0


def dependent_actions(data: Trajectories, scaling: Scaling) -> list[str]:
    """The actions that move, but only as a fixed rule of the states makes them.

    A controller with a fixed set point is such a rule, and its log cannot tell the rig from the
    controller's inverse. A smooth test signal is easy to predict too, but from its own past, so
    the rule must explain even what that past cannot. It is linear in the recent states, their
    running sums, the time and the other inputs. It is fitted where the action is off its bounds,
    with a new offset after each, because an integrator stops at a bound.
    """
    states = (data.states - scaling.states.centre) * scaling.states.gain
    sums, steps = states.cumsum(0), data.step_rows
    lags = min(MOST_LAGS, max(min(data.steps // 10, MOST_REGRESSORS) // states.shape[1], 2))
    age = np.arange(len(states)) - np.repeat(data.first_rows, data.lengths)
    found = []
    for column, name in enumerate(data.signals.actions):
        action = data.actions[:, column]
        free = (action > action[steps].min()) & (action < action[steps].max()) & (age >= lags)
        rows = steps[free[steps] & free[steps - 1]]
        # Feedback keeps an action moving. One that is mostly held was set by someone.
        if len(rows) < data.steps / 3 or np.mean(action[rows] != action[rows - 1]) < 0.1:
            continue
        rows = rows[:: 1 + len(rows) // MOST_ROWS]
        earlier = rows[:, None] - np.arange(lags + 1)
        others = np.delete(data.actions[rows], column, 1), data.disturbances[rows]
        rule = np.hstack(
            [states[earlier].reshape(len(rows), -1), sums[rows], rows[:, None], *others]
        )
        spells = np.unique((~free).cumsum()[rows], return_inverse=True)[1]
        unexplained = _left(
            _centred(rule, spells), _centred(action[rows, None], spells), int(spells.max())
        )
        own_past = np.hstack([action[earlier[:, 1:]], *others])
        if unexplained - ROUNDING * _rounding(data, rows, column) < FOLLOWS * _left(
            own_past, action[rows, None], 0
        ):
            found.append(name)
    return found


def _rounding(data: Trajectories, rows: Int[np.ndarray, " row"], column: int) -> float:
    """The variance that the rounding of the action, and of the states it follows, leaves in it."""
    signals = np.c_[data.states, data.actions[:, column]]
    changes = signals[rows] - signals[rows - 1]
    steps = np.where(changes != 0, abs(changes), np.inf).min(0)
    gains = np.append(regress(changes[:, :-1], changes[:, -1:])[:-1], 1)
    # Unrounded numbers have a least step too, but the others are no multiples of it.
    steps = np.where(abs((changes / steps + 0.5) % 1 - 0.5).max(0) < 0.01, steps, 0)
    return float(((np.nan_to_num(steps, posinf=0) * gains) ** 2).sum() / 12)


def twin_actions(data: Trajectories) -> list[str]:
    """The actions that move only in step with the other inputs."""
    rows = data.step_rows[:: 1 + data.steps // (10 * MOST_ROWS)]
    inputs = np.hstack([data.actions[rows], data.disturbances[rows]])
    return [
        name
        for column, name in enumerate(data.signals.actions)
        if _left(np.delete(inputs, column, 1), inputs[:, [column]], 0)
        < 1e-4 * inputs[:, column].var()
    ]


def _centred(values: Matrix, groups: Int[np.ndarray, " row"]) -> Matrix:
    totals = np.zeros((groups.max() + 1, values.shape[1]))
    np.add.at(totals, groups, values)
    return values - (totals / np.bincount(groups)[:, None])[groups]


def _left(inputs: Matrix, target: Float[np.ndarray, "row 1"], fitted: int) -> float:
    """The variance that regression leaves, once `fitted` other numbers came from the data."""
    freedom = len(inputs) - inputs.shape[1] - fitted - 1
    if freedom < 5:
        return np.nan
    inputs = (inputs - inputs.mean(0)) / inputs.std(0).clip(1e-300)
    return float(
        ((target - with_one(inputs) @ regress(inputs, target, 1e-12)) ** 2).sum() / freedom
    )


def under_feedback(data: Trajectories, scaling: Scaling) -> bool:
    """Whether the latest states tell more of some action's next move than the inputs' own past."""
    lags, states = 4, scaling.states.standardize(data.states).astype(float)
    inputs = np.hstack([data.actions, data.disturbances])
    # The states echo older inputs, so a smooth one must be given a long past of its own.
    reach = int(np.clip(data.steps // (30 * inputs.shape[1]), lags, MOST_LAGS))
    rows = data.step_rows[reach :: 1 + data.steps // MOST_ROWS]
    for action in data.actions.T:
        # The largest moves come from outside, as steps of a set point do, and would hide the rest.
        recent = action[rows[:, None] - np.arange(lags + 1)]
        moves, free = np.ptp(recent, axis=1), ~np.isin(recent, (action.min(), action.max())).any(1)
        earlier = rows[free & (moves <= np.quantile(moves, 0.7)), None] - np.arange(reach + 1)
        if not len(earlier):
            continue
        own, seen = (
            x.reshape(len(earlier), -1)
            for x in (inputs[earlier[:, 1:]], states[earlier[:, : lags + 1]])
        )
        target = action[earlier[:, :1]]
        if (
            _left(np.hstack([own, seen]), target, 0)
            < 0.9 * _left(own, target, 0) - 1e-12 * action.var()
        ):
            return True
    return False
