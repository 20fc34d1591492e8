"""Trajectories in standard units on a device, cut into windows for learning."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from modelgrad.data.scaling import Scaling
from modelgrad.data.trajectories import Trajectories

# Windows are cut for many updates at once, up to about this many numbers.
NUMBERS_AT_ONCE = 2**18


class Window(NamedTuple):
    """Consecutive rows. Beyond either end of its episode, a window repeats the nearest row."""

    states: Float[Tensor, "time row state"]
    actions: Float[Tensor, "time row action"]
    disturbances: Float[Tensor, "time row disturbance"]
    rewards: Float[Tensor, "time row 1"]
    # 1 where that reward is known.
    rewarded: Float[Tensor, "time row 1"]
    # 1 where the step from this row terminated the episode.
    ends: Float[Tensor, "time row 1"]
    # The ensemble member that never learns from this row's step, or a number that is no member.
    holder: Float[Tensor, "time row 1"]
    # 1 where a real step leads on from this row.
    valid: Float[Tensor, "time row 1"]

    @property
    def inputs(self) -> Float[Tensor, "time row input"]:
        return torch.cat([self.actions, self.disturbances], -1)

    def between(self, start: int | None, stop: int | None) -> Window:
        return Window(*(part[start:stop] for part in self))

    def repeated(self, times: int) -> Window:
        """All the rows once for each of `times` members."""
        return Window(*(part.repeat(1, times, 1) for part in self))

    @classmethod
    def of_past(cls, past: Float[Tensor, "time row column"], states: int) -> Window:
        """From the rows that a running episode gives."""
        seen, actions, valid = past.split([states, past.shape[-1] - states - 1, 1], -1)
        return cls.of(seen, actions, actions[..., :0], valid)

    @classmethod
    def of(
        cls,
        states: Float[Tensor, "time row state"],
        actions: Float[Tensor, "time row action"],
        disturbances: Float[Tensor, "time row disturbance"],
        valid: Float[Tensor, "time row 1"],
    ) -> Window:
        """A window of rows that come from outside the data."""
        unknown = torch.zeros_like(valid)
        return cls(states, actions, disturbances, unknown, unknown, unknown, unknown, valid)


class Replay:
    def __init__(
        self,
        data: Trajectories,
        scaling: Scaling,
        holders: Int[np.ndarray, " row"],
        device: torch.device | str = "cpu",
    ) -> None:
        # Rows with a holder below -1 are not offered to learn from.
        self.data, self.holders, self.device = data, holders, device
        self.step_rows = data.step_rows[holders[data.step_rows] >= -1]
        rows = len(data.states)
        rewards = np.zeros(rows) if data.rewards is None else data.rewards
        ends = np.zeros((rows, 1), np.float32)
        ends[data.last_rows[data.terminated & (data.lengths > 1)] - 1] = 1
        rewarded = (
            np.ones_like(ends)
            if data.rewarded is None
            else data.rewarded[:, None].astype(np.float32)
        )
        columns = [
            scaling.states.standardize(data.states),
            scaling.actions.standardize(data.actions),
            scaling.disturbances.standardize(data.disturbances),
            scaling.rewards.standardize(rewards[:, None]) * rewarded,
            rewarded,
            ends,
            holders[:, None].astype(np.float32),
            np.ones_like(ends),
        ]
        self._sizes = [column.shape[1] for column in columns]
        self._table = torch.from_numpy(np.hstack(columns)).to(device)
        self.first_rows = np.repeat(data.first_rows, data.lengths)
        self.last_rows = np.repeat(data.last_rows, data.lengths)

    @cached_property
    def flatness(self) -> float:
        """The share of the steps that pay exactly the median reward."""
        rewards = self.unpack(self._table[None]).rewards[0, self.step_rows]
        return (rewards == rewards.median()).float().mean().item()

    def packed(
        self, rows: Int[np.ndarray, "*batch row"], before: int, after: int
    ) -> Float[Tensor, "*batch time row column"]:
        """The windows around these rows, as one tensor that `unpack` takes apart."""
        rows = rows[..., None, :]
        wanted = rows + np.arange(-before, after + 1)[:, None]
        first, last = self.first_rows[rows], self.last_rows[rows]
        index = torch.from_numpy(wanted.clip(first, last).ravel()).to(self._table.device)
        packed = self._table.index_select(0, index).view(*wanted.shape, -1)
        packed[..., -1] = torch.from_numpy((first <= wanted) & (wanted < last))
        return packed

    def unpack(self, packed: Float[Tensor, "time row column"]) -> Window:
        return Window(*packed.split(self._sizes, dim=-1))

    def window(self, rows: Int[np.ndarray, " row"], before: int, after: int) -> Window:
        return self.unpack(self.packed(rows, before, after))

    def recalling_rows(self, history: int) -> Int[np.ndarray, " row"]:
        """The steps with this much of their episode before them, or all if those are too few."""
        rows = self.step_rows
        whole = rows[rows - self.first_rows[rows] >= history]
        return whole if 2 * len(whole) >= len(rows) else rows

    def spread_rows(self, history: int, most: int) -> Int[np.ndarray, " row"]:
        rows = self.recalling_rows(history)
        return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)]

    def batches(
        self, rows: Int[np.ndarray, "update row"], before: int, after: int
    ) -> Iterator[Float[Tensor, "time row column"]]:
        """The packed windows for one update after another."""
        each = rows.shape[1] * (before + after + 1) * self._table.shape[1]
        at_once = max(1, NUMBERS_AT_ONCE // each)
        for start in range(0, len(rows), at_once):
            yield from self.packed(rows[start : start + at_once], before, after)
