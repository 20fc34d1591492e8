"""`control`: a controller from a model, with no further real step."""

import json
from typing import Any

import numpy as np

from modelgrad.agent import Agent
from modelgrad.compute.runtime import Random, choose_device, learning
from modelgrad.controllers.critic import Critic
from modelgrad.controllers.methods import (
    new_critic,
    new_learner,
    new_policy,
    policy_width,
    resolved,
    task_return,
)
from modelgrad.controllers.objective import Return
from modelgrad.controllers.policy import Policy
from modelgrad.controllers.reward import Reward
from modelgrad.controllers.world import World
from modelgrad.deployment.safeguards import check_settings, for_network, for_regulator
from modelgrad.errors import InputError
from modelgrad.model import Model
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.selection import widest_layer
from modelgrad.progress import recording
from modelgrad.recipe import RECIPE
from modelgrad.regulating import learn_regulator
from modelgrad.results import Metrics
from modelgrad.settings import ControlSettings

# Any of these asks for a regulator, even in an environment's model.
REGULATOR_OPTIONS = ("track", "bounds", "rates", "levels", "dwell", "limits", "settle", "weights")


@learning()
def control(model: Model, **options: Any) -> Agent:
    """Train a controller inside the model, which stays as it is. Options: see `ControlSettings`."""
    settings = ControlSettings.of(options)
    if not isinstance(model, Model):
        raise InputError(f"control takes what fit returns, not a {type(model).__name__}.")
    trust = model.trust
    if trust.verdict == "unusable":
        raise InputError(f"This model is unusable. {trust.reasons[0]} {trust.experiment}")
    check_settings(model.signals, settings)
    width = policy_width(model.signals, settings)
    random = Random(
        settings.seed, choose_device(settings.device, widest_layer(model.signals, settings))
    )
    imagined, critic = model.ensemble.snapshot(random.device), None
    metrics: Metrics = []
    asked = (getattr(settings, name) is not None for name in REGULATOR_OPTIONS)
    with learning(settings.eager):
        if model.signals.interface and not (any(asked) or settings.preview):
            settings = resolved(settings, model.signals)
            policy, critic = _learn_network(imagined, settings, width, random, metrics)
            guard = for_network(model.data, settings)
        else:
            policy = learn_regulator(imagined, settings, random, metrics)
            bounds = np.array(policy.shape["bounds"]).T
            guard = for_regulator(model.ensemble, trust.responses, bounds, settings)
    saved = json.loads(json.dumps(vars(settings), default=_plain), parse_constant=lambda _: None)
    learned = model.scaling, model.data, model, critic and critic.cpu()
    return Agent(policy.cpu(), *learned, saved, metrics, safeguards=guard)


def _learn_network(
    model: Ensemble, settings: ControlSettings, width: int, random: Random, metrics: Metrics
) -> tuple[Policy, Critic | None]:
    if settings.reward is None:
        objective = task_return(model, settings.critic)
    elif settings.method == "mpc":
        raise InputError("method 'mpc' plans for the learned reward only. Use 'gradient'.")
    else:
        objective = Return(
            model, Reward(settings.reward, model.signals, settings.method == "gradient")
        )
    world = World(model, model.replay(), objective)
    metrics.append({"stage": "objective", "shaping": objective.active})
    policy = new_policy(model.signals, settings, width, model.architecture.history, random)
    policy.change.copy_(model.dynamics.change)
    critic = new_critic(world, settings, width, random)
    updates = settings.updates or RECIPE.policy.updates[settings.method]
    with recording(updates, metrics) as record:
        new_learner(world, policy, critic, settings, random).learn(updates, record)
    return policy, critic


def _plain(value: Any) -> Any:
    """What JSON holds in place of a function, an array, or a mapping that is no dict."""
    if callable(value):
        return getattr(value, "__name__", "function")
    return value.tolist() if hasattr(value, "tolist") else dict(value)
