"""The one interface of every policy, and the network policy that serves environments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from modelgrad.compute.network import Network
from modelgrad.controllers.heads import Head, head_for
from modelgrad.data.observation import ObservationLayout
from modelgrad.data.signals import Signals
from modelgrad.recipe import RECIPE

Observation = Float[Tensor, "row observation"]
Action = Float[Tensor, "row action"]
Memory = Float[Tensor, "row memory"]

FORMAT_1_SPREAD = 0.08, 0.08**0.1824255, 1.0


class Decision(NamedTuple):
    action: Action
    memory: Memory
    # What the head was given, from which probabilities and entropy follow.
    outputs: Float[Tensor, "row output"]


class Policy(nn.Module):
    """Acts in standard units. Its memory is one flat tensor, in which zeros mean a fresh start."""

    layout: ObservationLayout
    head: Head
    network: Network
    memory_size: int
    # How many earlier rows `follow` needs to fill the memory.
    history: int
    # The constructor's arguments after the signals and the generator, as JSON.
    shape: dict[str, Any]

    def forward(self, observation: Observation, memory: Memory, noise: Action | None) -> Decision:
        """Decide: at random given standard normal `noise`, and otherwise the likeliest action."""
        raise NotImplementedError

    def follow(self, observation: Observation, applied: Action, memory: Memory) -> Memory:
        """The next memory, when something else chose the action that was applied."""
        raise NotImplementedError

    def safe_action(self) -> Float[Tensor, " action"]:
        """What to apply when the measurements cannot be trusted."""
        return self.head(torch.zeros(self.head.outputs))

    def recall(
        self,
        observations: Float[Tensor, "time row observation"],
        actions: Float[Tensor, "time row action"],
        valid: Float[Tensor, "time row 1"],
    ) -> Memory:
        """The memory after these rows, of which those before the episode's start are not valid."""
        memory = observations.new_zeros(observations.shape[1], self.memory_size)
        for observation, action, real in zip(observations, actions, valid, strict=True):
            memory = self.follow(observation, action, memory) * real
        return memory


class NetworkPolicy(Policy):
    """A network of the state and, where the state hides something, of the last few steps.

    The memory is a flag, the last state, the last `history` actions, and the changes between them.
    """

    # The typical size of one step's change in each state.
    change: Float[Tensor, " state"]

    def __init__(
        self,
        signals: Signals,
        generator: torch.Generator,
        hidden: list[int],
        history: int = 0,
        spread: Sequence[float] = FORMAT_1_SPREAD,
    ) -> None:
        super().__init__()
        self.shape = {"hidden": hidden, "history": history, "spread": list(spread)}
        self.layout = ObservationLayout(signals)
        self.head, self.history = head_for(signals, spread), history
        self.states, self.step_size = len(signals.states), len(signals.states) + self.head.size
        self.memory_size = history and 1 + history * self.step_size
        inputs = self.states + history * self.step_size
        sizes = [inputs, *hidden, self.head.outputs]
        self.network = Network(
            sizes, generator, linear_path=False, reach=RECIPE.policy.reach, scale=0.6
        )
        self.register_buffer("change", torch.ones(self.states))

    def widen(self, width: int, generator: torch.Generator) -> None:
        self.network.widen(width, generator)
        self.shape["hidden"] = [width] * len(self.shape["hidden"])

    def forward(self, observation: Observation, memory: Memory, noise: Action | None) -> Decision:
        past = self._past(observation, memory)
        outputs = self.network(torch.cat([observation, past], -1) if self.history else observation)
        action = self.head(outputs, noise)
        return Decision(action, self._remember(observation, action, past), outputs)

    def follow(self, observation: Observation, applied: Action, memory: Memory) -> Memory:
        return self._remember(observation, applied, self._past(observation, memory))

    def _past(self, observation: Observation, memory: Memory) -> Float[Tensor, "row past"]:
        """The change of state and the action of each remembered step, newest first."""
        if not self.history:
            return memory
        started, last, rest = memory.split([1, self.states, memory.shape[1] - 1 - self.states], -1)
        change = started * (observation - last) / self.change.clamp(min=1e-6)
        return torch.cat([change, rest], -1)

    def _remember(self, observation: Observation, action: Action, past: Tensor) -> Memory:
        if not self.history:
            return past
        started = torch.ones_like(action[:, :1])
        return torch.cat([started, observation, action, past[:, : -self.step_size]], -1)
