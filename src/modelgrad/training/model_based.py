"""Rounds of `gradient` and `mpc`: collect with the policy, refit the model, improve in it."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from modelgrad.agent import Agent
from modelgrad.analysis.forecast import compare_stretches
from modelgrad.compute.runtime import Random
from modelgrad.controllers.imitation import decided, imitate
from modelgrad.controllers.methods import (
    task_return,
)
from modelgrad.controllers.policy import NetworkPolicy
from modelgrad.controllers.shaping import Curiosity
from modelgrad.controllers.world import World
from modelgrad.data.collector import Actor, Collector
from modelgrad.data.trajectories import Trajectories
from modelgrad.model import Model
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.fitting import Fitter
from modelgrad.recipe import RECIPE
from modelgrad.settings import TrainSettings
from modelgrad.training.actor_critic import ActorCritic, Learned, averaged, units
from modelgrad.training.exploring import Explorer
from modelgrad.training.given import Given
from modelgrad.training.modelling import Modeller
from modelgrad.training.supervision import Supervisor


class ModelRounds:
    """`collect` takes so many steps with an actor, or in real time waits until they are there."""

    def __init__(
        self,
        collector: Collector,
        settings: TrainSettings,
        random: Random,
        earlier: Agent | None,
        given: Given,
        supervisor: Supervisor | None,
        collect: Callable[[Actor, float], None],
    ) -> None:
        self.collector, self.settings, self.random = collector, settings, random
        self.given, self.supervisor, self._collect = given, supervisor, collect
        # An agent with no model is a table, of which only the steps are of use here.
        self._latest = earlier if earlier and earlier.model else None
        model = self._latest.model if self._latest else None
        self.modeller = Modeller(settings, random, given.goals, bool(supervisor), model)
        self.explorer = Explorer(collector, settings, random, bool(given.data))
        # The latest round's own policy, where the agent's may be an average.
        self._policy = self._latest.policy if self._latest else None
        if earlier and (fitter := self.modeller.fitter):
            assert isinstance(earlier.policy, NetworkPolicy)
            world = self._world(fitter)
            self.actor_critic = ActorCritic(
                world, settings, random, Learned(earlier.policy, earlier.critic, *units(world))
            )

    def run(self, steps_left: int) -> dict[str, Any]:
        journal, last, old = self.collector.journal, self._latest, self._last_model
        settings, supervisor, recipe = self.settings, self.supervisor, RECIPE.rounds
        growth = RECIPE.caution.round_growth if settings.limits else recipe.growth
        usual = min(max(recipe.shortest, int(growth * journal.steps)), recipe.longest)
        effort = (usual / recipe.shortest) ** recipe.effort
        effort *= recipe.offline if self.given.data and not last else 1
        if last or supervisor or not self.given.is_enough_to_begin:
            self._collect(self._actor(), steps_left if steps_left < 1.5 * usual else usual)

        real = journal.data()
        data, steps = self.given.around(real), real.steps - (last.steps if last else 0)
        figures = supervisor.review(old, data, real.steps) if supervisor else {}
        before, fitter = self.modeller.fitter, self.modeller.fit(data, effort, steps)
        if before and before.model.architecture.lags != fitter.model.architecture.lags:
            self._begin_anew(before, fitter)
            effort *= 2
        elif fitter is not before:
            learned = self.actor_critic.learned if before else None
            self.actor_critic = ActorCritic(self._world(fitter), settings, self.random, learned)
        is_last = real.steps >= (settings.steps or 0)
        self._policy = self._improve(fitter, round(effort * recipe.policy_updates), is_last)
        self._latest = self._agent(self._policy, fitter, real)

        if last and old and steps and self.explorer.follows_policy:
            figures |= compare_stretches(old, last.policy, data, steps)
        return figures | {
            "shaping": self._objective.active + [Curiosity.__name__] * self.explorer.is_curious,
            "model_error": fitter.metrics[-1]["state_held_out"],
            "critic_error": self.actor_critic.learner.critic_error,
        }

    def agent(self) -> Agent:
        assert self._latest
        return self._latest

    @property
    def _last_model(self) -> Ensemble | None:
        return self._latest.model.ensemble if self._latest and self._latest.model else None

    def _actor(self) -> Actor:
        if self.supervisor:
            return self.supervisor.actor(self._last_model, self._policy)
        if not (self._latest and self._policy and (fitter := self.modeller.fitter)):
            return self.explorer.at_random
        return self.explorer.actor(
            self._latest, self._objective, self._policy, fitter, self.actor_critic.ripeness
        )

    def _world(self, fitter: Fitter) -> World:
        # Limits come with fences of their own around the data.
        shaped = self.settings.critic and not self.settings.limits
        self._objective = objective = task_return(fitter.model, shaped, self.given.reward)
        return (self.supervisor.world if self.supervisor else World)(
            fitter.model, fitter.replay, objective
        )

    def _begin_anew(self, before: Fitter, fitter: Fitter) -> None:
        """For a model with another history. The new policy starts from what the old one does."""
        self.actor_critic.take(before)
        old, rows = self.actor_critic.policy, before.replay.spread_rows(0, RECIPE.model.plenty)
        with torch.no_grad():
            labels = decided(old, before.replay.window(rows, old.history, 0)).action
        self.actor_critic = ActorCritic(self._world(fitter), self.settings, self.random)
        self.actor_critic.take(fitter)
        imitate(self.actor_critic.policy, fitter.replay, rows, labels, self.random)

    def _improve(self, fitter: Fitter, updates: int, is_last: bool) -> NetworkPolicy:
        learner = self.actor_critic
        learner.take(fitter)
        if not (supervisor := self.supervisor):
            learner.learn(updates)
        elif supervisor.prepare(
            fitter.model, fitter.replay, learner.policy, not self._latest, is_last
        ):
            learner.learn(updates)
            supervisor.vet(fitter.model, fitter.replay, learner.policy)
            while is_last and supervisor.sends_back(fitter.model, fitter.replay, learner.policy):
                learner.learn(2 * updates)
        return copy.deepcopy(learner.policy).cpu()

    def _agent(self, policy: NetworkPolicy, fitter: Fitter, real: Trajectories) -> Agent:
        last, settings, critic = self._latest, vars(self.settings), self.actor_critic.critic
        model = Model(fitter.model.snapshot(), dict(settings), list(fitter.metrics))
        if last and isinstance(last.policy, NetworkPolicy):
            conversion = last.scaling.states.from_units(model.scaling.states)
            policy = averaged(policy, last.policy, conversion, self.actor_critic.ripeness)
        return Agent(
            policy,
            model.scaling,
            real,
            model,
            critic and copy.deepcopy(critic).cpu(),
            dict(settings),
        )
