"""Rounds of `gradient` and `mpc`: collect with the policy, refit the model, improve in it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from modelgrad.agent import Agent
from modelgrad.analysis.forecast import compare_stretches
from modelgrad.compute.runtime import Random
from modelgrad.controllers.acting import PolicyActor
from modelgrad.controllers.imitation import decided, imitate
from modelgrad.controllers.methods import (
    task_return,
)
from modelgrad.controllers.objective import Return
from modelgrad.controllers.policy import NetworkPolicy
from modelgrad.controllers.shaping import Curiosity, nothing_found
from modelgrad.controllers.world import World
from modelgrad.data.collector import Actor, Collector
from modelgrad.data.exploration import RandomActor
from modelgrad.model import Model
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.fitting import Fitter
from modelgrad.models.selection import new_fitter, predicts_better, telling_lags
from modelgrad.models.shrinkage import shrink
from modelgrad.recipe import RECIPE
from modelgrad.settings import TrainSettings
from modelgrad.training.actor_critic import ActorCritic, averaged
from modelgrad.training.given import Given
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
        # In real time the actors draw in another thread.
        self._chance = np.random.default_rng(random.seed()) if settings.realtime else random.numpy
        self._at_random = RandomActor(
            collector.journal.signals, self._chance, True, settings.exploration
        )
        self._next_check, self._curious_turn = RECIPE.rounds.first_check, False
        # An agent with no model is a table, of which only the steps are of use here.
        self._latest = earlier if earlier and earlier.model else None
        # The latest round's own policy, where the agent's may be an average.
        self._explorer = self._latest.policy if self._latest else None
        if earlier and earlier.model:
            self._adopt(Fitter(earlier.model.ensemble.snapshot(), random, earlier.model.metrics))
            self.actor_critic.policy.load_state_dict(earlier.policy.state_dict())
            if self.actor_critic.critic and earlier.critic:
                self.actor_critic.critic.load_state_dict(earlier.critic.state_dict())

    def run(self, steps_left: int) -> dict[str, Any]:
        journal, last, old = self.collector.journal, self._latest, self._last_model
        settings, supervisor, recipe = self.settings, self.supervisor, RECIPE.rounds
        growth = RECIPE.caution.round_growth if settings.limits else recipe.growth
        usual = min(max(recipe.shortest, int(growth * journal.steps)), recipe.longest)
        effort = (usual / recipe.shortest) ** recipe.effort
        effort *= recipe.offline if self.given.data and not last else 1
        exploring = not old or nothing_found(old.data, old.scaling)
        if last or supervisor or not self.given.is_enough_to_begin:
            self._collect(self._actor(exploring), steps_left if steps_left < 1.5 * usual else usual)

        real = journal.data()
        data, steps = self.given.around(real), real.steps - (last.steps if last else 0)
        figures = supervisor.review(old, data, real.steps) if supervisor else {}
        if last:
            self.fitter.take(data)
        else:
            kind = "mlp" if settings.kind == "auto" else settings.kind
            self._adopt(new_fitter(data, kind, settings, self.random))
        self._fit(self.fitter, round(effort * recipe.model_updates), steps)
        if self._reconsider_kind(round(2 * effort * recipe.model_updates)):
            effort *= 2
        self._explorer = self._improve(
            round(effort * recipe.policy_updates), real.steps >= (settings.steps or 0)
        )

        model = Model(self.fitter.model.snapshot(), dict(vars(settings)), list(self.fitter.metrics))
        critic = self.actor_critic.critic
        critic = critic and copy.deepcopy(critic).cpu()
        policy = self._explorer
        if last and isinstance(last.policy, NetworkPolicy):
            policy = averaged(policy, last.policy, self.actor_critic.age)
        self._latest = Agent(policy, model.scaling, real, model, critic, dict(vars(settings)))
        figures |= {
            "shaping": self._objective.active + [Curiosity.__name__] * self._curious_turn,
            "model_error": model.metrics[-1]["state_held_out"],
            "critic_error": self.actor_critic.learner.critic_error,
        }
        if last and old and steps and not (exploring or supervisor):
            figures |= compare_stretches(old, last.policy, data, steps)
        return figures

    def agent(self) -> Agent:
        assert self._latest
        return self._latest

    @property
    def _last_model(self) -> Ensemble | None:
        return self._latest.model.ensemble if self._latest and self._latest.model else None

    def _fit(self, fitter: Fitter, updates: int, fresh: int = 0) -> None:
        fitter.learn(updates, fresh=fresh)
        if self.supervisor:
            shrink(fitter.model, fitter.replay)

    def _improve(self, updates: int, is_last: bool) -> NetworkPolicy:
        learner, fitter = self.actor_critic, self.fitter
        learner.take(fitter)
        if self.supervisor and not self.supervisor.prepare(
            fitter.model, fitter.replay, learner.policy, not self._latest, is_last
        ):
            return copy.deepcopy(learner.policy).cpu()
        return learner.learn(updates)

    def _adopt(self, fitter: Fitter) -> None:
        model, settings, supervisor = fitter.model, self.settings, self.supervisor
        objective = task_return(model, settings.critic, settings.discount, self.given.reward)
        world = (supervisor.world if supervisor else World)(model, fitter.replay, objective)
        self.fitter, self._objective = fitter, objective
        self.actor_critic = ActorCritic(world, settings, self.random)
        self._curious: ActorCritic | None = None

    def _actor(self, exploring: bool) -> Actor:
        """While no reward has been found, rounds take turns: curiosity pushes the frontier out, and
        chance searches the ground within it."""
        agent, fitter = self._latest, self._latest and self.fitter
        if self.supervisor:
            return self.supervisor.actor(self._last_model, self._explorer)
        self._curious_turn = bool(agent and agent.critic and exploring and not self._curious_turn)
        if not (agent and fitter and self._explorer) or (exploring and not self._curious_turn):
            return self._at_random
        policy = agent.controller if agent.method == "mpc" else self._explorer
        if exploring:
            if self._curious is None:
                curiosity = Return(fitter.model, shaping=[Curiosity(fitter.model.dynamics)])
                world = World(fitter.model, fitter.replay, curiosity)
                self._curious = ActorCritic(world, self.settings, self.random)
            self._curious.take(fitter)
            policy = self._curious.learn(RECIPE.rounds.policy_updates)
        # Earlier data has done the bold exploring.
        scale = self.settings.exploration * (
            RECIPE.exploring.gentle if self.given.data and not exploring else 1
        )
        actor = PolicyActor(policy, agent.scaling, self.collector.size, self._chance, scale)
        for episode in list(self.collector.running.values()):
            actor.take_over(episode)
        return actor

    def _reconsider_kind(self, updates: int) -> bool:
        """Now and then, ask anew what the observation hides. True if the model was replaced."""
        current, policy = self.fitter.model, self.actor_critic.policy
        if self.settings.kind != "auto" or current.data.steps < self._next_check:
            return False
        growth = RECIPE.caution.check_growth if self.settings.limits else RECIPE.rounds.check_growth
        self._next_check = growth * current.data.steps

        def rival(lags: Sequence[int]) -> Fitter:
            fitter = new_fitter(
                current.data, "rnn" if lags else "mlp", self.settings, self.random, lags
            )
            self._fit(fitter, updates)
            return fitter

        lags, keen = telling_lags(current), bool(self.settings.limits)
        if not (lags and predicts_better((other := rival(lags)).model, current, keen)):
            # History that was taken up by chance shows that soon.
            if current.kind == "mlp" or current.data.steps > RECIPE.model.plenty:
                return False
            if predicts_better(current, (other := rival(())).model, keen):
                return False
        if not (self.supervisor or current.data.steps > RECIPE.rounds.mature):
            self._adopt(other)
            return True
        # There is much to lose, so the new policy starts from what the old one does.
        rows = self.fitter.replay.spread_rows(0, RECIPE.model.plenty)
        with torch.no_grad():
            labels = decided(policy, self.fitter.replay.window(rows, policy.history, 0)).action
        self._adopt(other)
        self.actor_critic.take(other)
        imitate(self.actor_critic.policy, other.replay, rows, labels, self.random)
        return True
