"""Recorded experience: rows of states and actions, episode after episode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from modelgrad.data.signals import Signals
from modelgrad.wording import duration


@dataclass(frozen=True, eq=False, repr=False)
class Trajectories:
    """Row t holds the state s_t, the action a_t applied after it, and the reward that this earned.

    An episode of T steps has T + 1 rows. Its last row holds the final state; the action and the
    reward there lead nowhere and are never learned from. Every number is finite.
    """

    signals: Signals
    states: Float[np.ndarray, "row state"]
    actions: Float[np.ndarray, "row action"]
    disturbances: Float[np.ndarray, "row disturbance"]
    rewards: Float[np.ndarray, " row"] | None
    # The number of rows in each episode.
    lengths: Int[np.ndarray, " episode"]
    # Whether the task itself ended each episode. A time limit, or the end of a log, does not count.
    terminated: Bool[np.ndarray, " episode"]
    # What was done to the data on its way in, as sentences for the user.
    notes: tuple[str, ...] = ()
    # Where each row of a log stands in its file.
    row_numbers: Int[np.ndarray, " row"] | None = None
    # The rows that screening bridged or left out: their columns as logged, and their numbers.
    rejected: Float[np.ndarray, "rejected column"] | None = None
    rejected_rows: Int[np.ndarray, " rejected"] | None = None
    # False for rows whose reward is not known, as where a log was added to an environment's steps.
    rewarded: Bool[np.ndarray, " row"] | None = None
    schedules: Float[np.ndarray, "row schedule"] | None = None

    def __repr__(self) -> str:
        each = f" of {duration(self.signals.dt)}" if self.signals.dt else ""
        return (
            f"Trajectories({self.steps} steps{each} in {len(self.lengths)} episodes, "
            f"states={list(self.signals.states)}, actions={list(self.signals.actions)})"
        )

    @property
    def steps(self) -> int:
        """The number of transitions."""
        return len(self.states) - len(self.lengths)

    @property
    def columns(self) -> Float[np.ndarray, "row column"]:
        """The states, the actions and the disturbances, side by side."""
        return np.hstack([self.states, self.actions, self.disturbances])

    @property
    def known(self) -> Float[np.ndarray, "row known"]:
        """The disturbances and the schedules, side by side."""
        schedules = () if self.schedules is None else (self.schedules,)
        return np.hstack([self.disturbances, *schedules])

    @property
    def numbering(self) -> Int[np.ndarray, " row"]:
        """What to call each row in a message."""
        return np.arange(len(self.states)) if self.row_numbers is None else self.row_numbers

    @property
    def last_rows(self) -> Int[np.ndarray, " episode"]:
        return self.lengths.cumsum() - 1

    @property
    def first_rows(self) -> Int[np.ndarray, " episode"]:
        return self.lengths.cumsum() - self.lengths

    @property
    def step_rows(self) -> Int[np.ndarray, " step"]:
        """The rows that have a next row in their episode."""
        return np.delete(np.arange(len(self.states)), self.last_rows)

    @property
    def rewarded_rows(self) -> Int[np.ndarray, " step"]:
        return (
            self.step_rows
            if self.rewarded is None
            else self.step_rows[self.rewarded[self.step_rows]]
        )

    @property
    def returns(self) -> Float[np.ndarray, " episode"]:
        """The sum of each episode's rewards."""
        rewards = np.zeros(len(self.states))
        if self.rewards is not None:
            rewards[self.step_rows] = self.rewards[self.step_rows]
        return np.add.reduceat(rewards, self.first_rows)

    def episodes(self) -> list[slice]:
        """The rows of each episode."""
        firsts, stops = self.first_rows.tolist(), (self.last_rows + 1).tolist()
        return list(map(slice, firsts, stops, strict=True))

    def first_episodes(self, steps: int) -> Self:
        """Those that hold the first so many steps."""
        count = int(np.searchsorted((self.lengths - 1).cumsum(), steps)) + 1
        rows, by_episode = self.lengths[:count].sum(), ("lengths", "terminated")
        parts: dict[str, Any] = {
            name: array[: count if name in by_episode else rows]
            for name, array in self.arrays().items()
        }
        return replace(self, **parts)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The episodes of all the parts, in order."""
        held = [part.arrays() for part in parts]
        arrays = {
            name: np.concatenate([each[name] for each in held])
            if all(name in each for each in held)
            else None
            for name in held[0]
        }
        notes = tuple(note for part in parts for note in part.notes)
        return replace(parts[0], notes=notes, **arrays)  # type: ignore[arg-type]

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
