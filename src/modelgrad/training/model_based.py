"""Rounds of `gradient` and `mpc`: collect with the policy, refit the model, improve in it."""

import copy
from typing import Any

from modelgrad.agent import Agent
from modelgrad.analysis.forecast import compare_stretches
from modelgrad.compute.runtime import Random
from modelgrad.controllers.acting import PolicyActor
from modelgrad.controllers.methods import gradient_for, new_critic, new_policy, task_return
from modelgrad.controllers.objective import Return
from modelgrad.controllers.policy import Policy
from modelgrad.controllers.shaping import Curiosity, nothing_found
from modelgrad.controllers.world import World
from modelgrad.data.collector import Actor, Collector
from modelgrad.data.exploration import RandomActor
from modelgrad.model import Model
from modelgrad.models.fitting import Fitter
from modelgrad.models.selection import history_helps, may_hide_state, new_fitter
from modelgrad.recipe import RECIPE
from modelgrad.settings import TrainSettings


class ActorCritic:
    """A policy with its critic, learning in one world as the model under it changes."""

    def __init__(self, world: World, settings: TrainSettings, random: Random) -> None:
        shape = world.model.architecture
        self.world = world
        self.policy = new_policy(world.model.signals, settings, shape.width, shape.history, random)
        self.critic = new_critic(world, settings, random)
        self.learner = gradient_for(world, self.policy, self.critic, settings, random)

    def learn(self, fitter: Fitter, updates: int) -> Policy:
        """Returns a copy of the improved policy."""
        self.world.take(fitter.replay)
        self.policy.change.copy_(fitter.model.dynamics.change)
        self.learner.learn(updates)
        return copy.deepcopy(self.policy).cpu()


class ModelRounds:
    def __init__(
        self, collector: Collector, settings: TrainSettings, random: Random, earlier: Agent | None
    ) -> None:
        self.collector, self.settings, self.random = collector, settings, random
        self._at_random = RandomActor(
            collector.journal.signals, random.numpy, True, settings.exploration
        )
        self._latest, self._next_check, self._curious_turn = (
            earlier,
            RECIPE.rounds.first_check,
            False,
        )
        if earlier and earlier.model:
            self._adopt(Fitter(earlier.model.ensemble.snapshot(), random, earlier.model.metrics))
            self.actor_critic.policy.load_state_dict(earlier.policy.state_dict())
            if self.actor_critic.critic and earlier.critic:
                self.actor_critic.critic.load_state_dict(earlier.critic.state_dict())

    def run(self, steps_left: int) -> dict[str, Any]:
        journal, settings, last = self.collector.journal, self.settings, self._latest
        usual = min(
            max(RECIPE.rounds.shortest, int(RECIPE.rounds.growth * journal.steps)),
            RECIPE.rounds.longest,
        )
        steps = steps_left if steps_left < 1.5 * usual else usual
        exploring = last is None or nothing_found(last.data, last.scaling)
        self.collector.run(self._actor(exploring), steps)

        data, effort = journal.data(), (usual / RECIPE.rounds.shortest) ** RECIPE.rounds.effort
        if last:
            self.fitter.take(data)
        else:
            kind = "mlp" if settings.kind == "auto" else settings.kind
            self._adopt(new_fitter(data, kind, settings, self.random))
        self.fitter.learn(round(effort * RECIPE.rounds.model_updates), fresh=steps)
        self._reconsider_kind(round(2 * effort * RECIPE.rounds.model_updates))
        policy = self.actor_critic.learn(self.fitter, round(effort * RECIPE.rounds.policy_updates))

        model = Model(self.fitter.model.snapshot(), dict(vars(settings)), list(self.fitter.metrics))
        critic = self.actor_critic.critic
        critic = critic and copy.deepcopy(critic).cpu()
        self._latest = Agent(policy, model.scaling, data, model, critic, dict(vars(settings)))
        figures = {
            "shaping": self._objective.active + [Curiosity.__name__] * self._curious_turn,
            "model_error": model.metrics[-1]["state_held_out"],
            "critic_error": self.actor_critic.learner.critic_error,
        }
        if last and last.model and steps and not exploring:
            figures |= compare_stretches(last.model.ensemble, last.policy, data, steps)
        return figures

    def agent(self) -> Agent:
        assert self._latest
        return self._latest

    def _adopt(self, fitter: Fitter) -> None:
        objective = task_return(fitter.model, self.settings.critic, self.settings.discount)
        self.fitter, self._objective = fitter, objective
        world = World(fitter.model, fitter.replay, objective)
        self.actor_critic = ActorCritic(world, self.settings, self.random)
        self._curious: ActorCritic | None = None

    def _actor(self, exploring: bool) -> Actor:
        """While no reward has been found, rounds take turns: curiosity pushes the frontier out, and
        chance searches the ground within it."""
        agent, fitter = self._latest, self._latest and self.fitter
        self._curious_turn = bool(agent and agent.critic and exploring and not self._curious_turn)
        if not (agent and fitter) or (exploring and not self._curious_turn):
            return self._at_random
        policy = agent.controller
        if exploring:
            if self._curious is None:
                curiosity = Return(fitter.model, shaping=[Curiosity(fitter.model.dynamics)])
                world = World(fitter.model, fitter.replay, curiosity)
                self._curious = ActorCritic(world, self.settings, self.random)
            policy = self._curious.learn(fitter, RECIPE.rounds.policy_updates)
        collector, noise = self.collector, (self.random.numpy, self.settings.exploration)
        actor = PolicyActor(policy, agent.scaling, collector.size, *noise)
        places = collector.journal.places()
        for episode in collector.running.values():
            if episode.rewards and episode.ticket is not None:
                last = agent.data.last_rows[[places[episode.number]]]
                past = fitter.replay.window(last, policy.history, 0)
                actor.take_over(episode.ticket, past.between(None, -1))
        return actor

    def _reconsider_kind(self, updates: int) -> None:
        """Now and then, ask anew whether the observation hides a state."""
        current = self.fitter.model
        if self.settings.kind != "auto" or current.data.steps < self._next_check:
            return
        self._next_check = RECIPE.rounds.check_growth * current.data.steps

        def rival(kind: str) -> Fitter:
            fitter = new_fitter(current.data, kind, self.settings, self.random)
            fitter.learn(updates)
            return fitter

        if current.kind == "rnn":
            if not history_helps((plain := rival("mlp")).model, current):
                self._adopt(plain)
        elif may_hide_state(current) and history_helps(current, (other := rival("rnn")).model):
            self._adopt(other)
