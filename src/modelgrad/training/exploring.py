"""Who acts in a round when nothing has to be spared: chance, curiosity or the policy."""

import copy

import numpy as np

from modelgrad.agent import Agent
from modelgrad.compute.runtime import Random
from modelgrad.controllers.acting import PolicyActor
from modelgrad.controllers.objective import Return
from modelgrad.controllers.policy import Policy
from modelgrad.controllers.shaping import Curiosity
from modelgrad.controllers.world import World
from modelgrad.data.collector import Actor, Collector
from modelgrad.data.exploration import RandomActor
from modelgrad.data.scaling import Scaling
from modelgrad.data.trajectories import Trajectories
from modelgrad.models.fitting import Fitter
from modelgrad.recipe import RECIPE
from modelgrad.settings import TrainSettings
from modelgrad.training.actor_critic import ActorCritic


class Explorer:
    """While learning has stalled, rounds take turns: curiosity pushes the frontier out, and the
    ground within it is searched by the policy or, if that has nothing to go by, by chance."""

    def __init__(
        self, collector: Collector, settings: TrainSettings, random: Random, gentle: bool
    ) -> None:
        """If `gentle`, earlier data has done the bold exploring."""
        self.collector, self.settings, self.random = collector, settings, random
        # In real time the actors draw in another thread.
        self._chance = np.random.default_rng(random.seed()) if settings.realtime else random.numpy
        self.at_random = RandomActor(
            collector.journal.signals, self._chance, True, settings.exploration
        )
        self._share, self._calm = RECIPE.exploring.gentle if gentle else 1, 1.0
        # The ends and the steps so far.
        self._counts = np.zeros(2)
        self._curious: ActorCritic | None = None
        # Whether this round is the policy's, and whether it is curiosity's.
        self.follows_policy = self.is_curious = False

    def actor(
        self, agent: Agent, objective: Return, policy: Policy, fitter: Fitter, ripeness: float
    ) -> Actor:
        """`policy` is the latest round's own, where the agent's may be an average."""
        data, recipe = fitter.model.data, RECIPE.exploring
        stalled = nothing_found(data, agent.scaling, recipe.stall)
        self.is_curious = bool(stalled and agent.critic and not self.is_curious)
        self.follows_policy = not (
            self.is_curious or nothing_found(data, agent.scaling, data.steps)
        )
        if self.is_curious:
            return self._acting(self._curious_policy(fitter), agent.scaling, 1)
        if not self.follows_policy:
            return self.at_random
        # Noise that ends episodes at once keeps the policy from the states that it has earned.
        before, self._counts = self._counts, np.array([data.terminated.sum(), data.steps])
        ends, steps = self._counts - before
        failed = ends * recipe.brief > steps and objective.fears_ends
        self._calm = min(
            max(self._calm * recipe.calming ** (1 if failed else -1), recipe.calmest), 1
        )
        acting = agent.controller if agent.method == "mpc" else policy
        # Noise slows a policy, so without it the agent would meet states that no step has shown.
        quiet = 1 - ripeness * (1 - RECIPE.rounds.ripe_noise)
        return self._acting(acting, agent.scaling, self._share * self._calm * quiet)

    def _curious_policy(self, fitter: Fitter) -> Policy:
        model = fitter.model
        if self._curious is None or self._curious.world.model is not model:
            world = World(model, fitter.replay, Return(model, shaping=[Curiosity(model.dynamics)]))
            self._curious = ActorCritic(world, self.settings, self.random)
        self._curious.take(fitter)
        self._curious.learn(RECIPE.rounds.policy_updates)
        return copy.deepcopy(self._curious.policy).cpu()

    def _acting(self, policy: Policy, scaling: Scaling, share: float) -> Actor:
        actor = PolicyActor(
            policy, scaling, self.collector.size, self._chance, share * self.settings.exploration
        )
        for episode in list(self.collector.running.values()):
            actor.take_over(episode)
        return actor


def nothing_found(data: Trajectories, scaling: Scaling, steps: int) -> bool:
    """Whether no state has mattered in the last so many steps: the actions explain their rewards,
    which are no better than usual, and no end has made a difference to a return."""
    if data.rewards is None or (data.terminated.any() and data.rewards.any()):
        return False
    rows = data.rewarded_rows[-steps:]
    rewards = scaling.rewards.standardize(data.rewards[rows, None])
    actions = data.actions[rows] * scaling.actions.gain
    costs = np.hstack([actions, actions**2, abs(actions), np.ones_like(rewards)])
    explained = costs @ np.linalg.lstsq(costs, rewards)[0]
    is_poor = (
        steps >= len(data.rewarded_rows)
        or data.rewards[rows].mean() <= data.rewards[data.rewarded_rows].mean()
    )
    return bool(is_poor and np.mean((rewards - explained) ** 2) < 1e-4)
