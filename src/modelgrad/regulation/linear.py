"""Linear controllers in a regulator's own terms: PID, and linear-quadratic from the log."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg import solve_discrete_are

from modelgrad.models.ensemble import Ensemble
from modelgrad.regulation.filters import filtered, transition
from modelgrad.regulation.plant import Plant
from modelgrad.regulation.regulator import Regulator

# One PID loop is set by the logarithms of three gains, a filter, and the set point's two weights.
PID_SIZE = 6
# The Riccati equation of a larger model would take longer than all the learning.
LARGEST_MODEL = 160
MOST_LEADS = 15

Chain = Float[np.ndarray, "row stage signal"]


class Gains(NamedTuple):
    direct: Float[np.ndarray, "feature action"]
    integral: Float[np.ndarray, "tracked action"]


class FeatureIndex:
    """Where each thing stands among a regulator's features."""

    def __init__(self, regulator: Regulator) -> None:
        self.lags, self.tracked = np.array(regulator.shape["lags"]), regulator.tracked
        self.size, self.actions = len(regulator.sensitivity), regulator.head.size
        tracked, sizes = len(self.tracked), regulator.layout.sizes
        ends = np.cumsum(
            [
                (1 + len(self.lags)) * regulator.signal_size,
                tracked,
                tracked,
                regulator.shape["headrooms"],
            ]
        )
        chain, self.error, self.fine_error, self.headroom, preview = np.split(
            np.arange(self.size), ends
        )
        self.distances = [end for _, end in regulator.layout.stretches]
        self.preview = preview.reshape(len(regulator.layout.stretches), sum(sizes[1:3]))
        # In each of these, row 0 is the signal itself and the others are its gaps.
        self.states, self.known, self.set_points, self.last = np.split(
            chain.reshape(1 + len(self.lags), -1), np.cumsum(sizes[:3]), axis=1
        )

    def zeros(self) -> Gains:
        return Gains(
            np.zeros((self.size, self.actions)), np.zeros((len(self.tracked), self.actions))
        )


def logged_chain(model: Ensemble, places: FeatureIndex) -> Chain:
    """The chain of the states, the known columns and the last action, at every row of the data."""
    data, scaling = model.data, model.scaling
    earlier = np.arange(len(data.states)) - 1
    earlier[data.first_rows] += 1
    columns = {
        "states": data.states,
        "known": data.known,
        "actions": data.actions[earlier],
    }
    signals = np.hstack(
        [getattr(scaling, role).standardize(each) for role, each in columns.items()]
    )
    return np.concatenate(
        [filtered(signals[rows].astype(float), places.lags) for rows in data.episodes()]
    )


def pid(numbers: Float[np.ndarray, "6 tracked"], places: FeatureIndex, plant: Plant) -> Gains:
    """A loop for each tracked state, decoupled by the rig's gains. Zeros give a fair first guess.

    The derivative is read off the chain between two neighbouring filters.
    """
    gains, tracked = places.zeros(), places.tracked
    early, final = (
        np.linalg.pinv(each[:, tracked], 0.02) for each in (plant.early_gain, plant.final_gain)
    )
    proportional, integral, derivative = np.exp(numbers[:3].clip(-8, 8))[..., None]
    stage = (1 + numbers[3]).clip(0, len(places.lags) - 1)
    withheld = (0.3 * numbers[4, :, None]).clip(0, 1)
    shares = (1 - abs(np.arange(len(places.lags))[:, None] - stage)).clip(0) / places.lags[:, None]
    gains.direct[places.error] = proportional * early
    gains.direct[places.set_points[0]] = -withheld * proportional * early
    damping = shares[..., None] * derivative * early * plant.pace / 5
    gains.direct[places.states[1:, tracked]] = -damping
    gains.direct[places.set_points[1:]] = (0.5 + 0.3 * numbers[5, :, None]).clip(0, 1.2) * damping
    gains.integral[:] = integral * final / plant.pace
    return gains


def leading(gains: Gains, places: FeatureIndex) -> Iterator[Gains]:
    """The same controller, shown the set points of each stretch of the preview for its own."""
    own = np.vstack([places.error, places.set_points[0]])
    for coming in places.preview[:MOST_LEADS, places.known.shape[1] :]:
        for kept in (0, 1):
            direct = gains.direct.copy()
            direct[coming] = gains.direct[own].sum(0)
            direct[places.set_points[1:]] *= kept
            yield gains._replace(direct=direct)


def linear_quadratic(
    chain: Chain, model: Ensemble, places: FeatureIndex, plant: Plant
) -> list[Gains]:
    """Optimal controllers, from gentle to fierce, for a least-squares model of the log.

    That model's state is the chain itself, so its controllers need no observer. They can hold rigs
    that no PID can, such as those with a second unstable state.
    """
    tracked, own = places.tracked, np.hstack([places.states, places.last])
    if own.size > LARGEST_MODEL:
        return []
    moves, pushes = _linear_model(chain, model, places)
    size, states, actions = own.size, places.states.shape[1], places.actions
    # The state grows by the sum of each tracked state's errors.
    moves = np.pad(moves, (0, len(tracked)))
    moves[size:, size:], moves[size:, :size] = np.eye(len(tracked)), -np.eye(size)[tracked]
    pushes = np.pad(pushes, ((0, len(tracked)), (0, 0)))
    last = np.eye(len(moves))[states : states + actions]
    rests = plant.at_rest(tracked)[:-1]

    found = []
    for effort, patience in product(np.logspace(-3, 2, 8), (0.5, 2, 8) if tracked else (1,)):
        costs = np.full(len(moves), 1e-9)
        costs[tracked or slice(states)], costs[size:] = 1, (patience * plant.pace) ** -2.0
        # Effort is the action's change, and a little of its size.
        cost = np.diag(costs) + effort * last.T @ last
        price, cross = 1.02 * effort * np.eye(actions), -effort * last.T
        try:
            value = solve_discrete_are(moves, pushes, cost, price, s=cross)
        except np.linalg.LinAlgError, ValueError:
            continue  # no controller stabilises this linear model
        feedback = -np.linalg.solve(
            price + pushes.T @ value @ pushes, pushes.T @ value @ moves + cross.T
        ).T
        gains = places.zeros()
        gains.direct[own.ravel()], gains.integral[:] = feedback[:size], feedback[size:]
        gains.direct[places.set_points[0]] = (
            rests[:, states:] - rests @ feedback[: states + actions]
        )
        found.append(gains)
    return found


def _linear_model(
    chain: Chain, model: Ensemble, places: FeatureIndex
) -> tuple[Float[np.ndarray, "size size"], Float[np.ndarray, "size action"]]:
    """A and B for the chain of the states and the last action."""
    states, actions, rows = places.states.shape[1], places.actions, model.data.step_rows
    own = np.concatenate([chain[..., :states], chain[..., -actions:]], -1)
    width, size = states + actions, own[0].size
    inputs = [own[rows].reshape(len(rows), -1), own[rows + 1, 0, states:]]
    inputs += [chain[rows, :, states:-actions].reshape(len(rows), -1), np.ones((len(rows), 1))]
    change = own[rows + 1, 0, :states] - own[rows, 0, :states]
    weights = np.linalg.lstsq(np.hstack(inputs), change, rcond=1e-6)[0][: size + actions].T
    system = np.pad(np.kron(transition(places.lags), np.eye(width)), ((0, 0), (0, actions)))
    identity = np.eye(size + actions)
    changes = np.vstack([weights, identity[size:] - identity[states:width]])
    system[: 2 * width] += np.vstack([changes, changes])
    return system[:, :size], system[:, size:]
