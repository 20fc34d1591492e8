"""Rounds of `cem` and `reinforce`, which learn from the real environment with no model."""

import copy
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from modelgrad.agent import Agent
from modelgrad.compute.optimizer import Adam
from modelgrad.compute.runtime import Random
from modelgrad.controllers import cem, reinforce
from modelgrad.controllers.acting import PolicyActor
from modelgrad.controllers.methods import new_policy
from modelgrad.data.collector import Actor, Collector
from modelgrad.data.exploration import RandomActor
from modelgrad.data.scaling import Scaling
from modelgrad.recipe import RECIPE
from modelgrad.settings import TrainSettings


class DirectRounds:
    def __init__(
        self, collector: Collector, settings: TrainSettings, random: Random, earlier: Agent | None
    ) -> None:
        self.collector, self.settings, self.random = collector, settings, random
        self.policy = new_policy(collector.journal.signals, settings, 0, 0, random)
        self.scaling = earlier and earlier.scaling
        if earlier:
            self.policy.load_state_dict(earlier.policy.state_dict())
        self._scaled_at = 0

    def run(self, steps_left: int) -> dict[str, Any]:
        if self.scaling:
            self._improve(self.scaling, steps_left)
        else:
            actor = RandomActor(self.collector.journal.signals, self.random.numpy, False)
            self.collector.run(
                actor, min(steps_left, RECIPE.rounds.first_steps), RECIPE.rounds.first_episodes
            )
        self.collector.running.clear()
        self.data = data = self.collector.journal.data()
        # New units change what the weights mean, so the last steps are left to settle in the old.
        if not self.scaling or steps_left > data.steps > 1.2 * self._scaled_at:
            self.scaling = self.scaling.updated(data) if self.scaling else Scaling.of(data)
            self._scaled_at = data.steps
        return {}

    def agent(self) -> Agent:
        assert self.scaling
        policy = copy.deepcopy(self.policy)
        return Agent(policy, self.scaling, self.data, None, None, dict(vars(self.settings)))

    def _improve(self, scaling: Scaling, steps_left: int) -> None:
        raise NotImplementedError

    def _play(self, actor: Actor, episodes: int, steps_left: int) -> Float[Tensor, " row"] | None:
        """The return in each of the actor's rows, or None if the steps ran out first."""
        before = len(self.collector.finished)
        self.collector.run(actor, steps_left, episodes, RECIPE.rounds.longest_episode)
        finished = sorted(
            self.collector.finished[before:], key=lambda each: (each.ticket or 0) % episodes
        )
        returns = torch.tensor([episode.total_reward for episode in finished])
        return returns if len(finished) == episodes else None

    def _share_left(self, steps_left: int) -> float:
        return steps_left / (steps_left + self.collector.journal.steps)


class CemRounds(DirectRounds):
    """Each candidate plays one episode."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._search = cem.WeightSearch(self.policy, self.random)

    def _improve(self, scaling: Scaling, steps_left: int) -> None:
        self._search.draw()
        actor = PolicyActor(self._search.crowd, scaling, RECIPE.search.population)
        if (returns := self._play(actor, RECIPE.search.population, steps_left)) is not None:
            self._search.tell(returns, self._share_left(steps_left))


class ReinforceRounds(DirectRounds):
    """One group of episodes makes one update."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._optimizer = Adam(self.policy.parameters())

    def _improve(self, scaling: Scaling, steps_left: int) -> None:
        actor = PolicyActor(self.policy, scaling, RECIPE.search.group, self.random.numpy)
        seen: dict[int | None, list[np.ndarray]] = {}

        def act(
            states: Float[np.ndarray, "env state"], episodes: Int[np.ndarray, " env"]
        ) -> Float[np.ndarray, "env action"]:
            actions, inputs = actor(states, episodes), np.hstack([actor.states, actor.noise])
            for episode in episodes.tolist():
                seen.setdefault(episode, []).append(inputs[episode % RECIPE.search.group])
            return actions

        if self._play(act, RECIPE.search.group, steps_left) is None:
            return
        played = self.collector.finished[-RECIPE.search.group :]
        inputs = pad_sequence([torch.from_numpy(np.array(seen[each.ticket])) for each in played])
        rewards = pad_sequence([torch.tensor(each.rewards) for each in played])
        taken = pad_sequence([torch.ones(len(each.rewards)) for each in played])
        states, noise = inputs.split([actor.states.shape[1], actor.noise.shape[1]], -1)
        chosen = self.policy.head.log_probability(self.policy.network(states), noise)[..., 0]
        rewards = rewards / rewards.abs().max().clamp(min=1e-30)
        objective = reinforce.surrogate(chosen * taken, rewards, self.settings.baseline)
        rate = self.settings.learning_rate or 2 * RECIPE.search.reinforce_rate
        self._optimizer.descend(-objective, rate * self._share_left(steps_left))
