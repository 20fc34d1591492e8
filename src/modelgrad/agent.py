"""The thing that acts, saves and exports."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.compute.capture import Captured
from modelgrad.controllers.critic import Critic
from modelgrad.controllers.mpc import Planner
from modelgrad.controllers.policy import Policy
from modelgrad.controllers.world import World
from modelgrad.data.scaling import Scaling
from modelgrad.data.trajectories import Trajectories
from modelgrad.envs.spaces import flatten_observations, is_batch, unflatten_actions
from modelgrad.errors import InputError
from modelgrad.models.model import Model
from modelgrad.storage import PathLike

# A captured step works in buffers of its own, so two threads must not share it.
_ACTING = threading.Lock()


@dataclass(eq=False, repr=False)
class Agent:
    """A controller, with the data, and the model if any, that it was learned from."""

    policy: Policy
    scaling: Scaling
    data: Trajectories
    model: Model | None
    critic: Critic | None
    # The settings that made it, and a record of each round of learning and each real test.
    settings: dict[str, Any]
    metrics: list[dict[str, Any]] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"Agent(method={self.method!r}, steps={self.steps})"

    @property
    def method(self) -> str:
        return self.settings["method"]

    @property
    def steps(self) -> int:
        """The real steps that it has learned from."""
        return self.data.steps

    @cached_property
    def controller(self) -> Policy:
        """What acts: the policy, or for `mpc` a planner that starts from the policy."""
        if self.method != "mpc" or self.model is None:
            return self.policy
        world = World(self.model, self.model.replay())
        return Planner(world, self.policy, self.critic, self.settings["horizon"])

    def predict(
        self,
        observation: Any,
        state: Float[np.ndarray, "row memory"] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
    ) -> tuple[Any, Float[np.ndarray, "row memory"] | None]:
        """The action for one observation or a batch, and the `state` to pass to the next call."""
        interface = self.data.signals.interface
        assert interface
        try:
            batched = is_batch(interface.observation_space, observation)
            flat = flatten_observations(interface.observation_space, observation)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise InputError(f"The observation does not fit this agent: {error}.") from error
        memory = np.zeros((len(flat), self.controller.memory_size), np.float32)
        if state is not None:
            memory[:] = state
            if episode_start is not None:
                memory[np.asarray(episode_start, bool).reshape(-1)] = 0
        inputs = [self.scaling.states.standardize(flat), memory]
        if not deterministic:
            inputs.append(self._random.standard_normal((len(flat), self.policy.head.size), "f"))
        with _ACTING:
            action, memory = (t.numpy().copy() for t in self._act(*map(torch.from_numpy, inputs)))
        actions = unflatten_actions(interface.action_space, self.scaling.actions.restore(action))
        return actions if batched else actions[0, ...], memory if memory.size else None

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write a run folder, with its report, that `modelgrad.load` opens."""
        from modelgrad.runs import save

        save(self, path, overwrite)

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self.settings["seed"])

    @cached_property
    def _act(self) -> Captured:
        return Captured(self._decide)

    @torch.no_grad()
    def _decide(
        self, seen: Tensor, memory: Tensor, noise: Tensor | None = None
    ) -> Sequence[Tensor]:
        return self.controller(seen, memory, noise)[:2]
