"""Each method with its default sizes, set up to improve a policy in a world."""

from collections.abc import Callable
from typing import Protocol

from modelgrad.compute.runtime import Random
from modelgrad.controllers.cem import ImaginedCem
from modelgrad.controllers.critic import Critic
from modelgrad.controllers.gradient import Gradient, Recipe
from modelgrad.controllers.policy import NetworkPolicy, Policy
from modelgrad.controllers.reinforce import ImaginedReinforce
from modelgrad.controllers.world import World
from modelgrad.data.trajectories import Signals, Trajectories
from modelgrad.settings import MethodSettings

DISCOUNT = 0.98
LONGEST_EPISODE = 200
# Without the model's gradient, only a small network can be searched in reasonable time.
SMALL_LAYERS = {"cem": [8], "reinforce": [32]}
UPDATES = {"gradient": 1500, "mpc": 1000, "cem": 100, "reinforce": 1000}


class Learner(Protocol):
    def learn(self, updates: int, show: Callable[..., None]) -> object: ...


def new_policy(
    signals: Signals, settings: MethodSettings, width: int, history: int, random: Random
) -> NetworkPolicy:
    hidden = SMALL_LAYERS.get(settings.method, [width, width])
    return NetworkPolicy(signals, random.weights, hidden, history)


def new_critic(world: World, settings: MethodSettings, random: Random) -> Critic | None:
    if not settings.critic or settings.method in SMALL_LAYERS:
        return None
    width = settings.width or world.model.architecture.width
    return Critic(random.weights, world.carry_size, width, DISCOUNT)


def new_learner(
    world: World, policy: Policy, critic: Critic | None, settings: MethodSettings, random: Random
) -> Learner:
    if critic:
        recipe = Recipe(horizon=settings.horizon or Recipe.horizon)
        return Gradient(world, policy, critic, recipe, random)
    horizon = settings.horizon or episode_length(world.model.data)
    world.from_starts = 0.5
    if settings.method == "cem":
        return ImaginedCem(world, policy, horizon, random)
    if settings.method == "reinforce":
        return ImaginedReinforce(world, policy, horizon, settings.baseline, random)
    return Gradient(world, policy, None, Recipe(horizon, explore=policy.head.discrete), random)


def episode_length(data: Trajectories) -> int:
    """The longest episode, or more if the task ended that one, since a good policy may last longer."""
    longest = data.lengths.argmax()
    steps = int(data.lengths[longest]) - 1
    return min(2 * steps if data.terminated[longest] else steps, LONGEST_EPISODE)
