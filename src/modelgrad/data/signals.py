"""What the columns of some data are: their names, roles, levels and ranges."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import Space, spaces
from jaxtyping import Float

from modelgrad.envs.interface import Interface
from modelgrad.envs.spaces import choice_sizes, column_names, flat_vectors, named_leaves

# The columns that a model reads, and all that a log may have.
ROLES = ("states", "actions", "disturbances")
LOGGED_ROLES = (*ROLES, "schedules")


class Column(NamedTuple):
    """One quantity. It is continuous, or has `levels` and then takes a one-hot place for each."""

    name: str
    # One of `LOGGED_ROLES`, or "set points".
    role: str
    low: float = -math.inf
    high: float = math.inf
    levels: tuple[float, ...] = ()
    whole: bool = False

    @property
    def width(self) -> int:
        return len(self.levels) or 1


@dataclass(frozen=True)
class Signals:
    """The names are those of the flat arrays' places, of which a column with levels has several."""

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
    # Known columns, such as a price, that rewards and limits may use and that move no state.
    schedules: tuple[str, ...] = ()

    @classmethod
    def of(cls, interface: Interface) -> Self:
        observed, acted = interface.observation_space, interface.action_space
        return cls(
            states=column_names(observed, "s", spaces.flatdim(observed)),
            actions=column_names(acted, "a", sum(choice_sizes(acted)) or spaces.flatdim(acted)),
            interface=interface,
        )

    def columns(self, role: str) -> list[Column]:
        if self.interface and role == "states":
            return list(_columns(self.interface.observation_space, "observation", role))
        if self.interface and role == "actions":
            return list(_columns(self.interface.action_space, "action", role))
        return [Column(name, role) for name in getattr(self, role)]

    def one_hot(self, role: str) -> list[range]:
        """The places of each column that has levels."""
        columns = self.columns(role)
        pairs = zip(columns, accumulate(each.width for each in columns), strict=True)
        return [range(end - each.width, end) for each, end in pairs if each.levels]

    def bounds(self, role: str) -> Float[np.ndarray, "2 place"]:
        """For each place of a flat row. They are infinite where the data does not say."""
        columns = self.columns(role)
        ends = [(0, 1) if each.levels else (each.low, each.high) for each in columns]
        return np.repeat(np.array(ends, float).T, [each.width for each in columns], axis=1)

    @property
    def known(self) -> tuple[str, ...]:
        """The columns that come from outside, whatever a controller does."""
        return self.disturbances + self.schedules

    @property
    def action_bounds(self) -> Float[np.ndarray, "2 action"]:
        return self.bounds("actions")

    @property
    def action_names(self) -> tuple[str, ...]:
        """One for each number or choice in an action, as settings name them."""
        return self.actions[: len(self.columns("actions"))]

    @property
    def off(self) -> Float[np.ndarray, " value"]:
        """The action nearest 0."""
        return np.array([np.clip(0.0, each.low, each.high) for each in self.columns("actions")])

    @property
    def action_space(self) -> Space:
        return self.interface.action_space if self.interface else flat_vectors(len(self.actions))

    @property
    def env_id(self) -> str | None:
        return self.interface.id if self.interface else None

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "interface": self.interface and self.interface.to_json()}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        names: dict[str, Any] = {role: tuple(saved.get(role, ())) for role in LOGGED_ROLES}
        interface = saved["interface"] and Interface.from_json(saved["interface"])
        return cls(**{**saved, **names, "interface": interface})


def _columns(space: Space, stem: str, role: str) -> Iterator[Column]:
    for name, leaf in named_leaves(space, stem):
        for index in np.ndindex(leaf.shape or ()):
            label = f"{name}{list(index) or ''}"
            if isinstance(leaf, spaces.Box):
                ends = float(leaf.low[index]), float(leaf.high[index])
                yield Column(label, role, *ends, whole=leaf.dtype.kind != "f")
            elif isinstance(leaf, spaces.MultiBinary):  # an observed bit serves as a number
                yield Column(label, role, 0, 1, (0, 1) if role == "actions" else (), whole=True)
            else:
                low = int(np.asarray(getattr(leaf, "start", 0))[index])
                size = int(np.reshape(choice_sizes(leaf), leaf.shape or ())[index])
                yield Column(label, role, low, low + size - 1, tuple(range(low, low + size)), True)
