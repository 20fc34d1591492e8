"""`control`: a controller from a model, with no further real step."""

from typing import Any

from modelgrad.agent import Agent
from modelgrad.compute.runtime import Random, choose_device, learning
from modelgrad.controllers.methods import UPDATES, new_critic, new_learner, new_policy
from modelgrad.controllers.world import World
from modelgrad.errors import InputError
from modelgrad.models.model import Model
from modelgrad.progress import progress
from modelgrad.settings import ControlSettings


def control(model: Model, **options: Any) -> Agent:
    """Train a controller inside the model, which stays as it is. Options: see `ControlSettings`."""
    settings = ControlSettings.of(options)
    if not isinstance(model, Model):
        raise InputError(f"control takes what fit returns, not a {type(model).__name__}.")
    width = settings.width or model.architecture.width
    random = Random(settings.seed, choose_device(settings.device, width))
    imagined = model.snapshot(random.device)
    world = World(imagined, imagined.replay())
    policy = new_policy(model.signals, settings, width, model.architecture.history, random)
    policy.change.copy_(model.dynamics.change)
    critic = new_critic(world, settings, random)
    updates, metrics = settings.updates or UPDATES[settings.method], []
    with learning(), progress("Training the controller", updates, "updates") as show:

        def record(done: int, imagined_reward: float) -> None:
            metrics.append({"stage": "control", "update": done, "reward": imagined_reward})
            show(done, imagined_reward=imagined_reward)

        new_learner(world, policy, critic, settings, random).learn(updates, record)
    saved = {
        n: getattr(v, "__name__", "function") if callable(v) else v
        for n, v in vars(settings).items()
    }
    return Agent(
        policy.cpu(), model.scaling, model.data, model, critic and critic.cpu(), saved, metrics
    )
