"""Acting at random, to gather the first data."""

import numpy as np
from jaxtyping import Float, Int

from modelgrad.data.signals import Signals
from modelgrad.recipe import RECIPE


class RandomActor:
    """Uniform over the middle `scale` of each range. If `correlated`, a draw is kept a while."""

    def __init__(
        self, signals: Signals, random: np.random.Generator, correlated: bool, scale: float = 1.0
    ) -> None:
        self.random, self.correlated, self.scale = random, correlated, min(scale, 1)
        self.low, self.high = signals.action_bounds
        self.sizes = np.array([len(group) for group in signals.one_hot("actions")], int)
        self.draws = np.zeros(len(self.sizes) or len(self.low))
        self.left = np.zeros_like(self.draws)
        self.episode, self.age = -1, 0

    def __call__(
        self, states: Float[np.ndarray, "env state"], episodes: Int[np.ndarray, " env"]
    ) -> Float[np.ndarray, "env action"]:
        return np.array([self._next(episode) for episode in episodes])

    def _next(self, episode: int) -> Float[np.ndarray, " action"]:
        if episode != self.episode:
            self.episode, self.age, self.left[:] = episode, 0, 0
        self.age += 1
        due = self.left <= 0
        self.draws[due] = self.random.random(due.sum())
        if self.correlated:
            # No hold outlasts a part of the episode so far, so that short episodes stay varied.
            longest = np.clip(self.age / 4, *RECIPE.exploring.hold)
            self.left[due] = longest ** self.random.random(due.sum())
            self.left -= 1
        if not len(self.sizes):
            shares = self.scale * self.draws + (1 - self.scale) / 2
            return self.low + shares * (self.high - self.low)
        action = np.zeros(self.sizes.sum())
        action[self.sizes.cumsum() - self.sizes + (self.draws * self.sizes).astype(int)] = 1
        return action
