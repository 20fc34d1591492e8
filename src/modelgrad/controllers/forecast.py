"""What a model expects a policy to earn, to set beside what it really earned."""

import numpy as np
import torch
from jaxtyping import Float, Int

from modelgrad.compute.runtime import Random
from modelgrad.controllers.policy import Policy
from modelgrad.controllers.returns import total_reward
from modelgrad.controllers.world import Scene, World, imagine
from modelgrad.data.replay import Replay
from modelgrad.models.model import Model


@torch.no_grad()
def imagined_returns(
    model: Model,
    policy: Policy,
    replay: Replay,
    rows: Int[np.ndarray, " row"],
    steps: int,
    explore: bool,
) -> Float[np.ndarray, " row"]:
    """The ensemble's mean return, in the user's units, over `steps` steps from these real rows."""
    world, members, random = World(model, replay), model.architecture.members, Random(0)
    past = replay.packed(np.tile(rows, members), max(policy.history, model.architecture.history), 0)
    scene = Scene(past, random.normal(steps, past.shape[1], model.dynamics.state_size))
    noise = random.normal(steps, past.shape[1], policy.head.size) if explore else None
    rollout = imagine(world, policy, scene, noise)
    centred = total_reward(*world.score(rollout, scene), world.forfeit).view(members, -1).mean(0)
    return centred.numpy() * world.reward_unit + steps * model.scaling.rewards.centre[0]
