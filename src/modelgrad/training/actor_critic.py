"""A policy and its critic that learn on from round to round."""

import copy
from typing import NamedTuple

import numpy as np
import torch

from modelgrad.compute.runtime import Random
from modelgrad.controllers.critic import Critic
from modelgrad.controllers.discount import discount_for
from modelgrad.controllers.imitation import decided
from modelgrad.controllers.methods import (
    episode_length,
    gradient_for,
    is_hard,
    new_critic,
    new_policy,
    policy_width,
    rollouts_for,
)
from modelgrad.controllers.policy import NetworkPolicy
from modelgrad.controllers.world import World
from modelgrad.data.scaling import Conversion, Scale
from modelgrad.models.fitting import Fitter
from modelgrad.models.selection import is_slim
from modelgrad.recipe import RECIPE
from modelgrad.settings import TrainSettings


class Learned(NamedTuple):
    policy: NetworkPolicy
    critic: Critic | None
    # The units that they work in.
    states: Scale
    rewards: Scale
    # The step at which the objective last changed, and the factor on the weight of the entropy.
    settled_at: int = 0
    boldness: float = 1.0


class ActorCritic:
    """A policy with its critic, learning in one world as the model under it changes."""

    def __init__(
        self, world: World, settings: TrainSettings, random: Random, earlier: Learned | None = None
    ) -> None:
        """It goes on from what was learned `earlier`, in a model whose carry means the same."""
        self.world, self.settings, model = world, settings, world.model
        if earlier is None:
            width, history = self._width, model.architecture.history
            policy = new_policy(model.signals, settings, width, history, random)
            earlier = Learned(policy, new_critic(world, settings, width, random), *units(world))
        self.learned = copy.deepcopy(earlier)
        self.policy, self.critic = self.learned[:2]
        self._form, self._discount = world.objective.form, self.critic and self.critic.discount
        if self.policy.shape["hidden"][0] < self._width:
            self.policy.widen(self._width, random.weights)
            if self.critic:
                self.critic.widen(self._width, random.weights)
        self._begin_learner(random)

    @property
    def _width(self) -> int:
        model, settings = self.world.model, self.settings
        return (
            RECIPE.model.slim if is_slim(model, settings) else policy_width(model.signals, settings)
        )

    def _begin_learner(self, random: Random) -> None:
        self._stage = self._current_stage()
        self.learner = gradient_for(
            self.world, self.policy, self.critic, self.settings, random, not self.ripeness
        )

    def _current_stage(self) -> tuple:
        """What a learner is made for."""
        rollouts = rollouts_for(self.world.model, self.critic, not self.ripeness)
        return rollouts, self.critic and self.critic.discount

    @property
    def age(self) -> int:
        """The real steps since the objective last changed, which upsets a policy."""
        return self.world.model.data.steps - self.learned.settled_at

    @property
    def ripeness(self) -> float:
        """From 0 to 1 as a long run nears its end, when it matters more to keep than to find."""
        steps, recipe = self.world.model.data.steps, RECIPE.rounds
        first, last = np.multiply(recipe.ripening, self.settings.steps or 0)
        return float(
            np.interp(steps, (max(first, recipe.long_run), max(last, 2 * recipe.long_run)), (0, 1))
        )

    @property
    def youth(self) -> float:
        """The longer the policy has learned, the less a round moves it."""
        recipe = RECIPE.rounds
        return min(1, recipe.mature / max(self.age, 1)) ** recipe.decay

    def take(self, fitter: Fitter) -> None:
        """Follow the model. A change of its units is folded into the networks' outer layers."""
        world, old = self.world, self.learned
        world.take(fitter.replay)
        states, rewards = units(world)
        self.learned = old._replace(states=states, rewards=rewards)
        if world.objective.form != self._form:
            self._form = world.objective.form
            self.learned = self.learned._replace(settled_at=fitter.model.data.steps)
        self.policy.network.convert_inputs(*old.states.from_units(states))
        self.policy.change.copy_(fitter.model.dynamics.change)
        if self.critic:
            self.critic.convert(old.states.from_units(states), rewards.from_units(old.rewards))
            self.critic.look_further(self.settings.discount or discount_for(fitter.replay))
        if self._stage != self._current_stage():
            self._begin_learner(self.learner.random)
        self.learner.relay.share.fill_(np.interp(fitter.replay.flatness, (0, 1), world.relayed))

    def learn(self, updates: int) -> None:
        settings, learner, recipe = self.settings, self.learner, RECIPE.rounds
        assert settings.learning_rate
        youth = self.youth * (1 - self.ripeness * (1 - recipe.ripe_rate))
        # A step of Adam moves a unit in proportion to the numbers that it reads.
        slimness = policy_width(self.world.model.signals, settings) / self._width
        learner.hyper = learner.hyper._replace(rate=youth * slimness * settings.learning_rate)
        if not (self.critic or settings.horizon):
            learner.hyper = learner.hyper._replace(horizon=episode_length(self.world.model.data))
        learner.entropy.fill_(self.learned.boldness * (settings.entropy or 0))
        # While values rise to a longer view, the policy would linger wherever they rose first.
        discount = self.critic and self.critic.discount
        for _ in range(1 if discount == self._discount else recipe.adjusting):
            learner.learn(updates)
        self._discount = discount
        if is_hard(self.world.model):
            self._tune_entropy(least=self.youth**2)

    @torch.no_grad()
    def _tune_entropy(self, least: float) -> None:
        """As in SAC. A policy that narrows early keeps its first gait, and one that stays wide
        comes to rely on its noise."""
        recipe, replay, policy = RECIPE.policy, self.world.replay, self.policy
        recent = replay.window(replay.step_rows[-RECIPE.exploring.stall :], policy.history, 0)
        spread = policy.head.spread(decided(policy, recent).outputs) + 1e-6
        boldness = self.learned.boldness * (recipe.wanted_spread / spread) ** recipe.temper
        self.learned = self.learned._replace(boldness=min(max(boldness, least), recipe.boldest))


def units(world: World) -> tuple[Scale, Scale]:
    """Those of the states, and of the rewards."""
    centre, unit = np.array([[world.objective.centre], [world.objective.unit]])
    return world.model.scaling.states, Scale(centre, unit)


def averaged(
    policy: NetworkPolicy, last: NetworkPolicy, units: Conversion, ripeness: float
) -> NetworkPolicy:
    """With many steps, a running average of the rounds' weights is steadier than any one."""
    share = 1 - ripeness * (1 - RECIPE.rounds.averaging)
    if share >= 1 or last.shape != policy.shape:
        return policy
    policy, last = copy.deepcopy((policy, last))
    last.network.convert_inputs(*units)
    for new, old in zip(policy.parameters(), last.parameters(), strict=True):
        new.data.lerp_(old.data, 1 - share)
    return policy
