"""First guesses from linear regression alone: dead times, poles, and cells of any order.

A high-order autoregression with inputs (ARX) is consistent even in closed loop. The few directions
in which its predicted futures vary are the hidden state, as in predictor-based subspace methods.
"""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from modelgrad.data.replay import Replay
from modelgrad.data.trajectories import Trajectories
from modelgrad.identification.regression import regress, with_one
from modelgrad.identification.sensitivity import HIDDEN_SPAN, Cell
from modelgrad.identification.shooting import arrivals
from modelgrad.recipe import RECIPE

MOST_ROWS = 4000
MOST_REGRESSORS = 200


def longest_delay(data: Trajectories) -> int:
    return min(RECIPE.log.longest_delay, int(data.lengths.max()) // 6)


def guess_delays(replay: Replay, lags: int) -> tuple[int, ...]:
    """For each input, the age at which three of its rows best complete an ARX model."""
    longest = longest_delay(replay.data)
    window = replay.window(replay.spread_rows(longest + lags, MOST_ROWS), longest + lags, 1)
    states, inputs = window.states.double().cpu().numpy(), arrivals(window)[:, :-1]
    recent = states[-lags - 1 : -1].swapaxes(0, 1).reshape(len(inputs), -1)
    delays = [0] * inputs.shape[2]
    for column in [*range(len(delays))] * min(2, len(delays)):
        others = [inputs[:, ::-1, k][:, d : d + lags] for k, d in enumerate(delays) if k != column]
        known, own = np.hstack([recent, *others]), inputs[:, ::-1, column]
        # What the other regressors explain is taken out once, which leaves small problems.
        rest = np.hstack([own, states[-1]])
        rest -= with_one(known) @ regress(known, rest)
        own, target = np.hsplit(rest, [own.shape[1]])
        errors = []
        for delay in range(longest + 1):
            taps = own[:, delay : delay + 3]
            misses = target - with_one(taps) @ regress(taps, target)
            errors.append(2 * np.log(abs(misses).mean(0) + 1e-6).sum())  # glitches count little
        # A smooth input fits nearly as well at any delay, and then a lag is the likelier cause.
        surprise = len(target) * (np.array(errors) - min(errors))
        delays[column] = int(np.argmin(errors)) if surprise[0] > RECIPE.log.delay_evidence else 0
    return tuple(delays)


class Autoregression:
    """An ARX model of the last `lags` rows, and the cells that its predictions imply."""

    def __init__(
        self,
        replay: Replay,
        radians: Float[np.ndarray, "state angle"],
        delays: tuple[int, ...],
        lags: int,
    ) -> None:
        self.radians, self.delays, self.lags = radians, delays, lags
        before = lags + max(delays)
        window = replay.window(replay.spread_rows(before, MOST_ROWS), before, 1)
        states = window.states[-lags - 2 :].transpose(0, 1).double().cpu().numpy()
        angles = states @ radians
        rows = [states, np.sin(angles), np.cos(angles), arrivals(window, delays)]
        self.rows, self.size = np.concatenate(rows, -1), len(radians)
        low, high = self.rows.min((0, 1)), self.rows.max((0, 1))
        self.span = np.stack(
            [low - RECIPE.log.margin * (high - low), high + RECIPE.log.margin * (high - low)]
        )
        past, now = self.rows[:, 1:-1].reshape(len(states), -1), states[:, -1]
        # The pull to zero is slight beside one step's change, however finely the log is sampled.
        change = np.mean((now - states[:, -2]) ** 2)
        weights = regress(past, now, 1e-12 + 1e-2 * change * past.shape[1] / len(past))
        self.weights, self.bias = weights[:-1], weights[-1]

    @property
    def poles(self) -> np.ndarray:
        size = self.size
        companion = np.eye(self.lags * size, k=size)
        companion[-size:] = self.weights.reshape(self.lags, -1, size)[:, :size].reshape(-1, size).T
        return np.linalg.eigvals(companion)

    def cell(self, latent: int) -> Cell:
        """The linear cell that has this many hidden numbers."""
        size, rows = self.size, len(self.rows)
        pasts = [self.rows[:, k : k + self.lags].reshape(rows, -1) for k in (0, 1)]
        # With many states, a few coming rows already span every direction.
        coming = min(latent, math.ceil(max(latent, MOST_REGRESSORS) / size))
        responses = self._responses(max(self.lags, coming) + 1)
        # The core that each past leads one to expect, at a row and at the next.
        predicted, future = pasts[0] @ self.weights + self.bias, pasts[0] @ responses
        explained = regress(predicted, future)
        future -= with_one(predicted) @ explained
        variances, directions = np.linalg.eigh(future.T @ future / rows)
        directions = (directions / np.sqrt(variances.clip(1e-14)))[:, ::-1][:, :latent]
        later = pasts[1] @ self.weights + self.bias
        now = np.hstack([predicted, future @ directions])
        then = np.hstack([later, (pasts[1] @ responses - with_one(later) @ explained) @ directions])

        measured, inputs = np.hsplit(self.rows[:, -2], [size])
        features, core = np.hstack([now, inputs]), size + latent
        weights = regress(np.hstack([features, measured - predicted]), then - now, 1e-12)
        linear, innovation = np.delete(weights, range(-size - 1, -1), 0), weights[-size - 1 : -1]
        stride = np.sqrt(((with_one(features) @ linear) ** 2).mean(0)).clip(1e-6)
        stride[:size] = stride[:size].clip(0.01 * (self.rows[:, -1, :size] - measured).std(0))
        # The regression corrects after a step, and the cell before it. In doubt, trust the sensor.
        moves, trusting = np.eye(core) + linear[:core], np.eye(size, core)
        pull = np.linalg.solve(moves @ moves.T + 1e-3 * np.eye(core), moves)
        gain = trusting + (innovation - trusting @ moves) @ pull.T
        flat = np.append(gain * stride[:size, None] / stride, (linear / stride).T)
        reads = np.append(~self.radians.any(1), np.ones(latent))
        span = np.insert(self.span, [size] * latent, [[-HIDDEN_SPAN], [HIDDEN_SPAN]], 1)
        return Cell(flat, stride, reads, self.radians, span, self.delays, lags=self.lags)

    def _responses(self, steps: int) -> Float[np.ndarray, "regressor coming"]:
        """How each regressor bears on the coming states, if the inputs from now on are 0."""
        columns = self.rows.shape[2]
        past, responses = np.eye(len(self.weights)), []
        for _ in range(steps):
            responses.append(past @ self.weights)
            newest = np.pad(responses[-1], [(0, 0), (0, columns - self.size)])
            past = np.hstack([past[:, columns:], newest])
        return np.hstack(responses)


# Each family of first guesses shares its dead times.
Guesses = Sequence[Sequence[Autoregression]]


def first_guesses(
    replay: Replay, radians: Float[np.ndarray, "state angle"], with_delays: bool
) -> list[list[Autoregression]]:
    """ARX models of several lengths with no dead time, and the same with the likely dead times."""
    data = replay.data
    inputs = data.actions.shape[1] + data.disturbances.shape[1]
    regressors = min(data.steps // 10, MOST_REGRESSORS)
    most = max(min(regressors // (len(radians) + inputs), int(data.lengths.max()) // 4), 1)
    choices = {(0,) * inputs, *([guess_delays(replay, min(10, most))] if with_delays else [])}
    lengths = sorted({min(lags, most) for lags in RECIPE.log.lags})
    return [[Autoregression(replay, radians, d, n) for n in lengths] for d in sorted(choices)]
