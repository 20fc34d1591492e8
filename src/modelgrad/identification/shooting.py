"""Stretches of a log to run a cell along: each has a history to observe, then a free run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from modelgrad.data.replay import Replay, Window
from modelgrad.identification.sensitivity import Cell

ERRORS_AT_ONCE = 400
# The holder of rows that are kept for the verdict: no fit counts them, and no choice.
RESERVED = -2

Errors = Float[np.ndarray, "run kept state"]


def arrivals(window: Window, delays: Sequence[int] = ()) -> Float[np.ndarray, "row time input"]:
    """The inputs as they leave their dead times. The longest delay's first rows are used up."""
    rows = window.inputs.transpose(0, 1).double().cpu().numpy()
    lead, length = max(delays, default=0), rows.shape[1]
    delays = delays or [0] * rows.shape[2]
    return np.stack([rows[:, lead - d : length - d, k] for k, d in enumerate(delays)], -1)


@dataclass(frozen=True)
class Segments:
    """The first four fields are the arguments of `Cell.run`."""

    measured: Float[np.ndarray, "run past state"]
    arrived: Float[np.ndarray, "run step input"]
    opening: Int[np.ndarray, " run"]
    times: Int[np.ndarray, " kept"]
    real: Float[np.ndarray, "run kept state"]
    # Whether each real state lies within its run's episode, and which member holds it out.
    valid: Bool[np.ndarray, "run kept"]
    holder: Int[np.ndarray, "run kept"]

    @classmethod
    def at(
        cls,
        replay: Replay,
        rows: Int[np.ndarray, " run"],
        delays: Sequence[int],
        history: int,
        horizon: int,
        kept: int,
    ) -> Self:
        """Runs from these rows, each compared with the log at about `kept` times."""
        lead, every = max(delays), math.ceil(horizon / kept)
        early = 2 ** np.arange(every.bit_length()) - 1
        times = np.union1d(early, np.arange(horizon - 1, -1, -every))
        return cls._cut(replay.window(rows, lead + history, horizon), delays, history, times)

    @classmethod
    def observed(cls, replay: Replay, delays: Sequence[int], warm_up: int, most: int) -> Self:
        """Up to `most` rows, each predicted one step ahead by an observer that has warmed up."""
        data = replay.data
        length = min(int(np.median(np.repeat(data.lengths, data.lengths))) - 1, 20 * warm_up + 20)
        starts = [
            np.arange(rows.start, rows.stop - 1 - warm_up, length - warm_up)
            for rows in data.episodes()
        ]
        rows = np.concatenate(starts)
        window = replay.window(rows[:: 1 + len(rows) * length // most], max(delays), length)
        return cls._cut(window, delays, length, np.arange(warm_up - length, 0))

    @classmethod
    def _cut(cls, window: Window, delays: Sequence[int], history: int, times: np.ndarray) -> Self:
        states, valid, holder = (
            part[max(delays) :].transpose(0, 1).cpu().numpy()
            for part in (window.states, window.valid[..., 0], window.holder[..., 0])
        )
        return cls(
            np.ascontiguousarray(states[:, : history + 1], float),
            np.ascontiguousarray(arrivals(window, delays)),
            valid[:, : history + 1].argmax(1),
            times,
            states[:, history + 1 + times].astype(float),
            (valid[:, history + times] > 0) & (holder[:, history + times] != RESERVED),
            holder[:, history + times].astype(int),
        )

    @property
    def one_step(self) -> bool:
        return bool(self.times[0] < 0)

    def shuffled(self) -> Self:
        """The same histories, each followed by inputs from elsewhere in the log."""
        history, (runs, _, inputs) = self.measured.shape[1] - 1, self.arrived.shape
        arrived = self.arrived.copy()
        for column in range(inputs):
            shift = runs * (column + 1) // (inputs + 2)
            arrived[:, history:, column] = np.roll(arrived[:, history:, column], shift, 0)
        return replace(self, arrived=arrived)

    def errors(self, cell: Cell) -> Errors:
        return cell.run(self.measured, self.arrived, self.opening, self.times) - self.real

    def slopes(
        self, cell: Cell
    ) -> Iterator[tuple[slice, Float[np.ndarray, "run kept state weight"]]]:
        """The errors' derivatives a few runs at a time, in one buffer that stays in the cache."""
        at_once = math.ceil(ERRORS_AT_ONCE / self.real[0].size)
        buffer = np.empty((*self.real[:at_once].shape, len(cell.weights)))
        for first in range(0, len(self.real), at_once):
            runs = slice(first, first + at_once)
            slopes = buffer[: len(self.real[runs])]
            cell.run(
                self.measured[runs], self.arrived[runs], self.opening[runs], self.times, slopes
            )
            yield runs, slopes
