"""Counts, optimism and value iteration, for an observation and an action of one choice each."""

import numpy as np
import torch
from jaxtyping import Float

from modelgrad.controllers.policy import NetworkPolicy
from modelgrad.data.signals import ROLES, Signals
from modelgrad.recipe import RECIPE

Values = Float[np.ndarray, "state action"]


def is_tabular(signals: Signals) -> bool:
    return all(len(signals.columns(role)) == len(signals.one_hot(role)) == 1 for role in ROLES[:2])


class Table:
    """Every outcome that each action has had in each state. An end leads to one more state."""

    def __init__(self, signals: Signals, discount: float) -> None:
        self.signals, self.discount = signals, discount
        self.shape = len(signals.states), len(signals.actions)
        self._places: dict[tuple[int, int], int] = {}
        # For each outcome: its state and action as one number, what followed, its reward and count.
        self._outcomes = np.zeros((4, 0))
        self._hopes = np.zeros(self.shape)

    def add(self, state: int, action: int, reward: float, following: int, terminated: bool) -> None:
        key = state * self.shape[1] + action, self.shape[0] if terminated else following
        if (place := self._places.setdefault(key, len(self._places))) == self._outcomes.shape[1]:
            self._outcomes = np.c_[self._outcomes, [*key, 0, 0]]
        mean, count = self._outcomes[2:, place]
        self._outcomes[2:, place] = mean + (reward - mean) / (count + 1), count + 1

    def explore(self, state: int, random: np.random.Generator) -> int:
        """The action with the best value that the counts leave possible."""
        self._hopes = self._iterated(self._hopes, RECIPE.table.sweeps, RECIPE.table.optimism)
        values = self._hopes[state]
        return int(random.choice(np.flatnonzero(values == values.max())))

    def policy(self) -> NetworkPolicy:
        """Greedy among what has been tried, as a network of one layer."""
        values = self._iterated(np.zeros(self.shape), round(5 / (1 - self.discount)), 0)
        policy = NetworkPolicy(self.signals, torch.Generator(), hidden=[])
        best = torch.from_numpy(values == values.max(1, keepdims=True))
        policy.network.weights[0].data.copy_(RECIPE.table.certainty * best)
        return policy

    def _iterated(self, values: Values, sweeps: int, optimism: float) -> Values:
        """What was never tried is worth more than any outcome so far or, with no optimism, less."""
        (pairs, following), (rewards, counts) = self._outcomes[:2].astype(int), self._outcomes[2:]
        visits = np.bincount(pairs, counts, values.size)
        chances, tried = counts / visits[pairs], visits > 0
        scale = abs(rewards).max(initial=0) or 1.0
        untried = rewards.max(initial=0) + scale / 2 if optimism else -scale / (1 - self.discount)
        # Where no action has ever had two outcomes, one try tells all.
        doubt = optimism * (len(pairs) > tried.sum()) / visits.clip(1)
        for _ in range(sweeps):
            worth = np.append(values.max(1), 0)
            returns = rewards + self.discount * worth[following]
            mean = np.bincount(pairs, chances * returns, values.size)
            variance = np.bincount(pairs, chances * (returns - mean[pairs]) ** 2, values.size)
            hoped = (
                mean + np.sqrt(doubt * variance) + (untried - mean).clip(0) * doubt / (1 + doubt)
            )
            values = np.where(tried, np.minimum(hoped, np.maximum(mean, untried)), untried).reshape(
                self.shape
            )
        return values
