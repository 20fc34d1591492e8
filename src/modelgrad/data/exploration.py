"""Acting at random, to gather the first data."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from modelgrad.data.signals import Signals
from modelgrad.recipe import RECIPE


@dataclass
class Hold:
    """An episode's latest draws, and the steps for which each is still kept."""

    draws: np.ndarray
    left: np.ndarray
    age: int = 0


class RandomActor:
    """Uniform over the middle `scale` of each range. If `correlated`, a draw is kept a while."""

    def __init__(
        self, signals: Signals, random: np.random.Generator, correlated: bool, scale: float = 1.0
    ) -> None:
        self.random, self.correlated, self.scale = random, correlated, min(scale, 1)
        self.low, self.high = signals.action_bounds
        self.sizes = np.array([len(group) for group in signals.one_hot("actions")], int)
        self._holds: dict[int, Hold] = {}

    def __call__(
        self, states: Float[np.ndarray, "env state"], episodes: Int[np.ndarray, " env"]
    ) -> Float[np.ndarray, "env action"]:
        size = len(self.sizes) or len(self.low)
        self._holds = {
            n: self._holds.get(n) or Hold(*np.zeros((2, size))) for n in episodes.tolist()
        }
        return np.array([self._next(hold) for hold in self._holds.values()])

    def _next(self, hold: Hold) -> Float[np.ndarray, " action"]:
        hold.age += 1
        due = hold.left <= 0
        hold.draws[due] = self.random.random(due.sum())
        if self.correlated:
            # No hold outlasts a part of the episode so far, so that short episodes stay varied.
            longest = np.clip(hold.age / 4, *RECIPE.exploring.hold)
            hold.left[due] = longest ** self.random.random(due.sum())
            hold.left -= 1
        if not len(self.sizes):
            shares = self.scale * hold.draws + (1 - self.scale) / 2
            return self.low + shares * (self.high - self.low)
        action = np.zeros(self.sizes.sum())
        action[self.sizes.cumsum() - self.sizes + (hold.draws * self.sizes).astype(int)] = 1
        return action
