"""Rounds for a table, which learns from each step as it is taken."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

from modelgrad.agent import Agent
from modelgrad.compute.runtime import Random
from modelgrad.controllers.table import Table
from modelgrad.data.collector import Collector
from modelgrad.data.exploration import RandomActor
from modelgrad.data.journal import RESET, TERMINATED
from modelgrad.data.scaling import Scaling
from modelgrad.recipe import RECIPE
from modelgrad.settings import TrainSettings


class TableRounds:
    def __init__(self, collector: Collector, settings: TrainSettings, random: Random) -> None:
        self.collector, self.settings, self.random = collector, settings, random
        self.table = Table(collector.journal.signals, settings.discount or RECIPE.table.discount)
        self._counted, self._states = 0, dict[int, int]()

    def run(self, steps_left: int) -> dict[str, Any]:
        """The first round is random, so that there is something to judge the others against."""
        journal, recipe = self.collector.journal, RECIPE.rounds
        usual = min(
            max(recipe.shortest, int(recipe.growth * journal.steps)), RECIPE.table.longest_round
        )
        actor = (
            self._act if journal.steps else RandomActor(journal.signals, self.random.numpy, False)
        )
        self.collector.run(actor, steps_left if steps_left < 1.5 * usual else usual)
        self._count()
        data = journal.data()
        self._latest = Agent(
            self.table.policy(), Scaling.of(data), data, None, None, dict(vars(self.settings))
        )
        return {}

    def agent(self) -> Agent:
        return self._latest

    def _act(
        self, states: Float[np.ndarray, "env state"], _: Int[np.ndarray, " env"]
    ) -> Float[np.ndarray, "env action"]:
        self._count()
        chosen = [self.table.explore(state, self.random.numpy) for state in states.argmax(1)]
        return np.eye(self.table.shape[1])[chosen]

    def _count(self) -> None:
        for episode, event, reward, action, state in self.collector.journal.since(self._counted):
            following, self._counted = int(state.argmax()), self._counted + 1
            if event != RESET:
                self.table.add(
                    self._states[episode],
                    int(action.argmax()),
                    reward,
                    following,
                    event == TERMINATED,
                )
            self._states[episode] = following
