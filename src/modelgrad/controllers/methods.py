"""Each method with its default sizes, set up to improve a policy in a world."""

from collections.abc import Callable
from typing import Protocol

from modelgrad.compute.runtime import Random
from modelgrad.controllers.cem import ImaginedCem
from modelgrad.controllers.critic import Critic
from modelgrad.controllers.gradient import Gradient, Recipe
from modelgrad.controllers.objective import Return
from modelgrad.controllers.policy import NetworkPolicy, Policy
from modelgrad.controllers.reinforce import ImaginedReinforce
from modelgrad.controllers.shaping import GoalPull, Hazard
from modelgrad.controllers.world import World
from modelgrad.data.signals import Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.models.ensemble import Ensemble
from modelgrad.settings import MethodSettings

# A task that needs wider networks than this has a model that holds for fewer steps, so its rollouts
# are shorter, and its critic looks further ahead.
NARROW = 64
DISCOUNT, FAR_DISCOUNT = 0.98, 0.995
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


def shaped_return(model: Ensemble) -> Return:
    return Return(model, shaping=[GoalPull(model.dynamics, DISCOUNT), Hazard()])


def new_critic(world: World, settings: MethodSettings, random: Random) -> Critic | None:
    if not settings.critic or settings.method in SMALL_LAYERS:
        return None
    width = settings.width or world.model.architecture.width
    return Critic(
        random.weights, world.carry_size, width, FAR_DISCOUNT if width > NARROW else DISCOUNT
    )


def new_learner(
    world: World, policy: Policy, critic: Critic | None, settings: MethodSettings, random: Random
) -> Learner:
    if settings.method not in SMALL_LAYERS:
        return gradient_for(world, policy, critic, settings, random)
    horizon = _whole_episodes(world, settings)
    if settings.method == "cem":
        return ImaginedCem(world, policy, horizon, random)
    return ImaginedReinforce(world, policy, horizon, settings.baseline, random)


def gradient_for(
    world: World, policy: Policy, critic: Critic | None, settings: MethodSettings, random: Random
) -> Gradient:
    if critic is None:
        recipe = Recipe(_whole_episodes(world, settings), explore=policy.head.discrete)
        return Gradient(world, policy, None, recipe, random)
    if critic.shape["width"] > NARROW:
        recipe = Recipe(settings.horizon or 8, rows=critic.shape["width"] // 2, rate=2e-3)
    else:
        recipe = Recipe(settings.horizon or Recipe.horizon)
    return Gradient(world, policy, critic, recipe, random)


def _whole_episodes(world: World, settings: MethodSettings) -> int:
    """Set the world up for rollouts that no critic closes, and return their length."""
    world.from_starts = 0.5
    return settings.horizon or episode_length(world.model.data)


def episode_length(data: Trajectories) -> int:
    """The longest episode, or twice that if the task ended it: a good policy may last longer."""
    longest = data.lengths.argmax()
    steps = int(data.lengths[longest]) - 1
    return min(2 * steps if data.terminated[longest] else steps, LONGEST_EPISODE)
