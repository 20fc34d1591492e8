"""Each method with its default sizes, set up to improve a policy in a world."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from modelgrad.compute.runtime import Random
from modelgrad.controllers.cem import ImaginedCem
from modelgrad.controllers.critic import Critic
from modelgrad.controllers.discount import discount_for
from modelgrad.controllers.gradient import Gradient, Hyperparameters
from modelgrad.controllers.objective import Return
from modelgrad.controllers.policy import NetworkPolicy, Policy
from modelgrad.controllers.reinforce import ImaginedReinforce
from modelgrad.controllers.reward import Reward
from modelgrad.controllers.shaping import Hazard
from modelgrad.controllers.world import World
from modelgrad.data.signals import Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.selection import quantities
from modelgrad.recipe import RECIPE
from modelgrad.settings import BY_GRADIENT, MethodSettings

SMALL_LAYERS = {method: [size] for method, size in RECIPE.policy.small_layer.items()}


class Learner(Protocol):
    def learn(self, updates: int, show: Callable[..., None]) -> object: ...


def new_policy(
    signals: Signals, settings: MethodSettings, width: int, history: int, random: Random
) -> NetworkPolicy:
    hidden = SMALL_LAYERS.get(settings.method, [width, width])
    spread = RECIPE.policy.planning_spread if settings.method == "mpc" else RECIPE.policy.spread
    return NetworkPolicy(signals, random.weights, hidden, history, spread)


def is_large(signals: Signals) -> bool:
    return quantities(signals) > RECIPE.policy.quantities


def is_hard(model: Ensemble) -> bool:
    return is_large(model.signals) or model.architecture.is_deep


def policy_width(signals: Signals, settings: MethodSettings) -> int:
    return settings.width or RECIPE.model.width * (1 + is_large(signals))


def resolved[Chosen: MethodSettings](settings: Chosen, signals: Signals) -> Chosen:
    """The settings, with the recipe's values for this task where none are given."""
    recipe, large = RECIPE.policy, is_large(signals)
    defaults: dict[str, Any] = {}
    if settings.method in BY_GRADIENT:
        defaults["learning_rate"] = recipe.learning_rate[large and settings.critic]
        defaults["entropy"] = (
            recipe.entropy if settings.critic or signals.one_hot("actions") else None
        )
    return replace(settings, **{n: v for n, v in defaults.items() if getattr(settings, n) is None})


def task_return(model: Ensemble, shaped: bool, reward: Reward | None = None) -> Return:
    """The return: shaped, or as it is for the plain method."""
    return Return(model, reward, [Hazard(model.dynamics)] if shaped else [])


def new_critic(world: World, settings: MethodSettings, width: int, random: Random) -> Critic | None:
    if not (settings.critic and settings.method in BY_GRADIENT):
        return None
    return Critic(
        random.weights, world.carry_size, width, settings.discount or discount_for(world.replay)
    )


def new_learner(
    world: World, policy: Policy, critic: Critic | None, settings: MethodSettings, random: Random
) -> Learner:
    if settings.method not in SMALL_LAYERS:
        return gradient_for(world, policy, critic, settings, random)
    horizon = _whole_episodes(world, settings)
    if settings.method == "cem":
        return ImaginedCem(world, policy, horizon, random)
    return ImaginedReinforce(world, policy, horizon, settings, random)


def rollouts_for(model: Ensemble, critic: Critic | None, young: bool) -> tuple[int, int, float]:
    """A large task's are short, since its model holds for fewer steps. But those spread values too
    slowly for a long view. Only a `young` policy that can fail is better for being that rash:
    one that foresees every fall learns to stand still."""
    recipe = RECIPE.policy
    if not (critic and is_hard(model)):
        return recipe.rollouts[0]
    return recipe.rollouts[critic.discount < recipe.long_view or (young and model.terminates)]


def gradient_for(
    world: World,
    policy: Policy,
    critic: Critic | None,
    settings: MethodSettings,
    random: Random,
    young: bool = False,
) -> Gradient:
    recipe, large = RECIPE.policy, settings.critic and is_hard(world.model)
    horizon, rows, trace = rollouts_for(world.model, critic, young)
    assert settings.learning_rate
    hyper = Hyperparameters(
        (settings.horizon or horizon) if critic else _whole_episodes(world, settings),
        rows,
        settings.learning_rate,
        settings.entropy,
        settings.discount,
        trace,
        recipe.critic_rate[large],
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
