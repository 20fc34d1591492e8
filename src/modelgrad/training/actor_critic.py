"""A policy and its critic that learn on from round to round."""

import copy

from modelgrad.compute.runtime import Random
from modelgrad.controllers.methods import episode_length, gradient_for, new_critic, new_policy
from modelgrad.controllers.policy import NetworkPolicy
from modelgrad.controllers.world import World
from modelgrad.models.fitting import Fitter
from modelgrad.recipe import RECIPE
from modelgrad.settings import TrainSettings


class ActorCritic:
    """A policy with its critic, learning in one world as the model under it changes."""

    def __init__(self, world: World, settings: TrainSettings, random: Random) -> None:
        shape = world.model.architecture
        self.world, self.settings = world, settings
        self.policy = new_policy(world.model.signals, settings, shape.width, shape.history, random)
        self.critic = new_critic(world, settings, random)
        self.learner = gradient_for(world, self.policy, self.critic, settings, random)
        self._task, self._settled_at = _task(world), 0

    @property
    def age(self) -> int:
        """The real steps since the units or the objective last changed, which upsets a policy."""
        return self.world.model.data.steps - self._settled_at

    def take(self, fitter: Fitter) -> None:
        self.world.take(fitter.replay)
        if (task := _task(self.world)) != self._task:
            self._task, self._settled_at = task, fitter.model.data.steps
        self.policy.change.copy_(fitter.model.dynamics.change)

    def learn(self, updates: int) -> NetworkPolicy:
        """A copy of the improved policy. The longer it has learned, the less a round moves it."""
        settings, data = self.settings, self.world.model.data
        assert settings.learning_rate
        rate = (
            settings.learning_rate
            * min(1, RECIPE.rounds.mature / max(self.age, 1)) ** RECIPE.rounds.decay
        )
        hyper = self.learner.hyper._replace(rate=rate)
        if not (self.critic or settings.horizon):
            hyper = hyper._replace(horizon=episode_length(data))
        self.learner.hyper = hyper
        self.learner.learn(updates)
        return copy.deepcopy(self.policy).cpu()


def _task(world: World) -> tuple:
    scaling = world.model.scaling
    return *scaling.states.unit.tolist(), *scaling.rewards.unit.tolist(), *world.objective.form


def averaged(policy: NetworkPolicy, last: NetworkPolicy, age: int) -> NetworkPolicy:
    """With many steps, a running average of the rounds' weights is steadier than any one."""
    share = max(RECIPE.rounds.mature / max(age, 1), RECIPE.rounds.averaging)
    if share >= 1 or last.shape != policy.shape:
        return policy
    policy = copy.deepcopy(policy)
    for new, old in zip(policy.parameters(), last.parameters(), strict=True):
        new.data.lerp_(old.data, 1 - share)
    return policy
