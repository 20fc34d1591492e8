"""What a model expects a policy to earn, to set beside what it really earned."""

import numpy as np
import torch
from jaxtyping import Float, Int

from modelgrad.compute.runtime import Random
from modelgrad.controllers.objective import Return
from modelgrad.controllers.policy import Policy
from modelgrad.controllers.returns import total_reward
from modelgrad.controllers.world import Rollout, Scenario, World, imagine
from modelgrad.data.replay import Replay
from modelgrad.data.trajectories import Trajectories
from modelgrad.models.ensemble import Ensemble

STRETCH = 20


@torch.no_grad()
def imagined(
    model: Ensemble,
    policy: Policy,
    replay: Replay,
    rows: Int[np.ndarray, " row"],
    steps: int,
    explore: bool,
) -> tuple[Rollout, Scenario, Return]:
    """What each member makes of `steps` steps from each of these real rows."""
    objective, members, random = Return(model), model.architecture.members, Random(0, replay.device)
    past = replay.packed(np.tile(rows, members), max(policy.history, model.architecture.history), 0)
    scenario = Scenario(past, random.normal(steps, past.shape[1], model.dynamics.state_size))
    noise = random.normal(steps, past.shape[1], policy.head.size) if explore else None
    return imagine(World(model, replay, objective), policy, scenario, noise), scenario, objective


@torch.no_grad()
def imagined_returns(
    model: Ensemble,
    policy: Policy,
    replay: Replay,
    rows: Int[np.ndarray, " row"],
    steps: int,
    explore: bool,
) -> Float[np.ndarray, " row"]:
    """The ensemble's mean return, in the user's units."""
    rollout, scenario, objective = imagined(model, policy, replay, rows, steps, explore)
    members = model.architecture.members
    centred = (
        total_reward(*objective(rollout, scenario), objective.forfeit).view(members, -1).mean(0)
    )
    return centred.cpu().numpy() * objective.unit + steps * model.scaling.rewards.centre[0]


def compare_stretches(
    model: Ensemble, policy: Policy, data: Trajectories, steps: int
) -> dict[str, list[float]]:
    """What the model expected of short stretches of the last `steps`, and what they earned.

    The model has not seen them, and the policy is the one that explored them.
    """
    assert data.rewards is not None
    replay = Replay(data, model.scaling, np.full(len(data.states), -1))
    rows = replay.step_rows[-steps::STRETCH]
    ends = np.minimum(rows + STRETCH, replay.last_rows[rows])
    whole = (ends - rows == STRETCH) | np.isin(ends, data.last_rows[data.terminated])
    if not whole.any():
        return {}
    imagined = imagined_returns(model, policy, replay, rows[whole], STRETCH, explore=True)
    real = [data.rewards[row:end].sum() for row, end in zip(rows[whole], ends[whole], strict=True)]
    return {"imagined": imagined.tolist(), "real": np.array(real).tolist()}
