"""What ONNX and C both hold: a guarded policy that reads plain float32, and its description."""

from collections.abc import Iterator

import numpy as np
from gymnasium import Space, spaces
from torch import nn

from modelgrad.controllers.policy import Observation
from modelgrad.deployment.guard import Guarded, OneHot, State, Values, constant
from modelgrad.envs.spaces import observation_groups


class Standalone(nn.Module):
    """An observation is its numbers side by side, with a discrete part as its value."""

    def __init__(self, guarded: Guarded) -> None:
        super().__init__()
        self.guarded, space = guarded, guarded.observation_space
        named = list(_named_leaves(space, "observation"))
        leaves = [leaf for _, leaf in named]
        self.choices = OneHot.of(leaves, binary=False) if observation_groups(space) else None
        # In two parts, so that a large offset costs no precision.
        self.centre = constant(guarded.centre)
        self.remainder = constant(guarded.centre - self.centre.numpy())
        interface = guarded.signals.interface
        if interface and space is interface.observation_space:
            self.inputs = [name for each in named for name in _elements(*each)]
        else:
            self.inputs = list(guarded.names)
        signals = guarded.signals
        self.outputs = _elements("action", guarded.action_space) if interface else signals.actions

    def forward(self, obs: Values, state: State) -> tuple[Values, State]:
        return self.guarded(self._centred(obs), state)

    def follow(self, obs: Values, applied: Values, state: State) -> State:
        return self.guarded.follow(self._centred(obs), applied, state)

    def _centred(self, obs: Values) -> Observation:
        return (self.choices(obs) if self.choices else obs) - self.centre - self.remainder


def _named_leaves(space: Space, name: str) -> Iterator[tuple[str, Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _named_leaves(part, f"{name}[{key!r}]")
    else:
        yield name, space


def _elements(name: str, leaf: Space) -> list[str]:
    return [f"{name}{list(index) or ''}" for index in np.ndindex(leaf.shape or ())]
