"""A policy in a real environment: flat states in, flat actions out, a memory for each episode."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from modelgrad.compute.capture import Captured
from modelgrad.controllers.policy import Policy
from modelgrad.data.collector import Episode
from modelgrad.data.replay import Window
from modelgrad.data.scaling import Scaling
from modelgrad.recipe import RECIPE


class PolicyActor:
    """Acts for `rows` episodes at once, episode n in row n modulo `rows`.

    Given a source of randomness it explores. With `exploration`, its noise lingers, and is wider
    than the policy's own in proportion.
    """

    def __init__(
        self,
        policy: Policy,
        scaling: Scaling,
        rows: int = 1,
        random: np.random.Generator | None = None,
        exploration: float | None = None,
    ) -> None:
        self.policy, self.acted, self._scaling = policy, scaling.actions, scaling
        self.observed = policy.layout.scale(scaling)
        bold = exploration is not None
        self.random, self.persistence = random, RECIPE.exploring.persistence if bold else 0.0
        # Discrete draws are exact only for noise of deviation 1.
        deviation = RECIPE.exploring.boldness if bold and not policy.head.discrete else 1.0
        deviation *= 1 if exploration is None else exploration
        self._fresh = deviation * (1 - self.persistence**2) ** 0.5
        self.episodes = np.full(rows, -1)
        sizes = len(self.observed.unit), policy.memory_size, policy.head.size
        self._inputs = [torch.zeros(rows, size) for size in sizes]
        self.states, self.memories, self.noise = (each.numpy() for each in self._inputs)
        self._decide = Captured(self._forward)
        # Recorded now, so that no environment waits for it.
        self._decide(*self._inputs)

    def take_over(self, episode: Episode) -> None:
        """Go on with an episode that something else began."""
        rows = torch.from_numpy(episode.past(self.policy.history, self._scaling))
        past = Window.of_past(rows, len(episode.state)).between(None, -1)
        row = (episode.ticket or 0) % len(self.episodes)
        memory = self.policy.recall(past.states, past.actions, past.valid)
        self.episodes[row], self.memories[row] = episode.ticket or 0, memory[0].numpy()

    def __call__(
        self, states: Float[np.ndarray, "env state"], episodes: Int[np.ndarray, " env"]
    ) -> Float[np.ndarray, "env action"]:
        rows = episodes % len(self.episodes)
        self.memories[rows[self.episodes[rows] != episodes]] = 0
        self.episodes[rows], self.states[rows] = episodes, self.observed.standardize(states)
        if self.random:
            self.noise *= self.persistence
            self.noise += self.random.normal(0, self._fresh, self.noise.shape)
        actions, memories = (each.numpy() for each in self._decide(*self._inputs))
        self.memories[rows] = memories[rows]
        return self.acted.restore(actions[rows])

    @torch.no_grad()
    def _forward(self, states: Tensor, memories: Tensor, noise: Tensor) -> Sequence[Tensor]:
        return self.policy(states, memories, noise if self.random else None)[:2]
