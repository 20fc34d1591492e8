"""Each method with its default sizes, set up to improve a policy in a world."""

from collections.abc import Callable
from typing import Protocol

from modelgrad.compute.runtime import Random
from modelgrad.controllers.cem import ImaginedCem
from modelgrad.controllers.critic import Critic
from modelgrad.controllers.gradient import Gradient, Hyperparameters
from modelgrad.controllers.objective import Return
from modelgrad.controllers.policy import NetworkPolicy, Policy
from modelgrad.controllers.reinforce import ImaginedReinforce
from modelgrad.controllers.shaping import GoalPull, Hazard
from modelgrad.controllers.world import World
from modelgrad.data.signals import Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.models.ensemble import Ensemble
from modelgrad.recipe import RECIPE
from modelgrad.settings import MethodSettings

SMALL_LAYERS = {method: [size] for method, size in RECIPE.policy.small_layer.items()}


class Learner(Protocol):
    def learn(self, updates: int, show: Callable[..., None]) -> object: ...


def new_policy(
    signals: Signals, settings: MethodSettings, width: int, history: int, random: Random
) -> NetworkPolicy:
    hidden = SMALL_LAYERS.get(settings.method, [width, width])
    return NetworkPolicy(signals, random.weights, hidden, history)


def shaped_return(model: Ensemble) -> Return:
    return Return(model, shaping=[GoalPull(model.dynamics, RECIPE.policy.discount[0]), Hazard()])


def new_critic(world: World, settings: MethodSettings, random: Random) -> Critic | None:
    if not settings.critic or settings.method in SMALL_LAYERS:
        return None
    width = settings.width or world.model.architecture.width
    return Critic(
        random.weights, world.carry_size, width, RECIPE.policy.discount[width > RECIPE.model.width]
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
    recipe = RECIPE.policy
    if critic is None:
        entropy = recipe.entropy if policy.head.discrete else None
        hyper = Hyperparameters(
            _whole_episodes(world, settings), recipe.rows, recipe.learning_rate[0], entropy
        )
    else:
        large = critic.shape["width"] > RECIPE.model.width
        rows = critic.shape["width"] // 2 if large else recipe.rows
        hyper = Hyperparameters(
            settings.horizon or recipe.horizon[large],
            rows,
            recipe.learning_rate[large],
            recipe.entropy,
        )
    return Gradient(world, policy, critic, hyper, random)


def _whole_episodes(world: World, settings: MethodSettings) -> int:
    """Set the world up for rollouts that no critic closes, and return their length."""
    world.from_starts = RECIPE.policy.from_starts[1]
    return settings.horizon or episode_length(world.model.data)


def episode_length(data: Trajectories) -> int:
    """The longest episode, or twice that if the task ended it: a good policy may last longer."""
    longest = data.lengths.argmax()
    steps = int(data.lengths[longest]) - 1
    return min(2 * steps if data.terminated[longest] else steps, RECIPE.policy.longest_episode)
