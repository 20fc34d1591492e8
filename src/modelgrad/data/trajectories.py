"""Recorded experience: rows of states and actions, episode after episode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from modelgrad.envs.interface import Interface
from modelgrad.envs.spaces import action_bounds, column_names, observation_groups, spaces


@dataclass(frozen=True)
class Signals:
    """What the columns are called, and where they came from."""

    states: tuple[str, ...]
    actions: tuple[str, ...]
    disturbances: tuple[str, ...] = ()
    # The period of each state that wraps. Its column is stored unwrapped.
    angles: Mapping[str, float] = field(default_factory=dict)
    # Seconds from one row to the next, where known.
    dt: float | None = None
    # None for a log from a rig.
    interface: Interface | None = None
    # The arguments that `read` was given, as JSON, so that another log can be read the same way.
    reading: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, interface: Interface) -> Self:
        observed, acted = interface.observation_space, interface.action_space
        return cls(
            states=column_names(observed, "s", spaces.flatdim(observed)),
            actions=column_names(acted, "a", action_bounds(acted).shape[1]),
            interface=interface,
        )

    @property
    def one_hot_states(self) -> list[range]:
        """The columns of each discrete choice among the states."""
        return observation_groups(self.interface.observation_space) if self.interface else []

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "interface": self.interface and self.interface.to_json()}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        names: dict[str, Any] = {
            role: tuple(saved[role]) for role in ("states", "actions", "disturbances")
        }
        interface = saved["interface"] and Interface.from_json(saved["interface"])
        return cls(**{**saved, **names, "interface": interface})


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

    def __repr__(self) -> str:
        return (
            f"Trajectories({self.steps} steps in {len(self.lengths)} episodes, "
            f"states={list(self.signals.states)}, actions={list(self.signals.actions)})"
        )

    @property
    def steps(self) -> int:
        """The number of transitions."""
        return len(self.states) - len(self.lengths)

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
    def returns(self) -> Float[np.ndarray, " episode"]:
        """The sum of each episode's rewards."""
        rewards = np.zeros(len(self.states))
        if self.rewards is not None:
            rewards[self.step_rows] = self.rewards[self.step_rows]
        return np.add.reduceat(rewards, self.first_rows)

    def episodes(self) -> list[slice]:
        """The rows of each episode."""
        return list(map(slice, self.first_rows.tolist(), (self.last_rows + 1).tolist()))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The episodes of all the parts, in order."""
        arrays = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in parts[0].arrays()
        }
        notes = tuple(note for part in parts for note in part.notes)
        return replace(parts[0], notes=notes, **arrays)  # type: ignore[arg-type]

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
