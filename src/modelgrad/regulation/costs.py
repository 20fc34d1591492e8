"""What a regulator pays at each imagined step.

The unit is an error as large as a tracked state's span or, with no set point, a reward's spread.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.controllers.world import Rollout
from modelgrad.models.outcomes import Column
from modelgrad.regulation.limits import Limits
from modelgrad.regulation.plant import FAR, Plant
from modelgrad.regulation.task import Task

# For passing a limit, and for leaving the data, by a state's whole range.
TRESPASS, STRAY = 35.0, 2.0
# How far past the data a state may go for nothing, as a share of its range.
LEEWAY = 0.15
# Errors under this share of a span count extra, so that small steps are not ignored.
NEAR = 0.03
# For the mean error over the calm end of a rollout.
OFFSET = 0.3
# For moving an action across its range: for each row of the rig's pace, and at most.
MOVE, DEAREST_MOVE = 0.001, 0.04
# For moves in the calm end of a rollout, beyond this share of the range in each step.
CHATTER, CALM_MOVE = 0.3, 0.015
# For wanting an action beyond its bound. No other gradient reaches it there to call it back.
EXCESS = {"set points": 0.002, "reward": 0.05}
# Below these shares of a span and a range, an error and a move cost their square.
FINE_ERROR, FINE_MOVE = 0.0005, 0.005

States = Float[Tensor, "time row state"]


class Costs:
    def __init__(self, task: Task, plant: Plant, limits: Limits, device: torch.device) -> None:
        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(values.clip(-FAR, FAR), dtype=torch.float32, device=device)

        self.limited = bool(np.isfinite(limits.aims).any())
        self.tolerated, self.aims = tensor(limits.tolerated), tensor(limits.aims[:, task.tracked])
        self.covered = tensor(plant.covered + np.outer([-LEEWAY, LEEWAY], plant.widths))
        self.widths, self.spans = tensor(plant.widths), tensor(plant.spans[task.tracked])
        self.bounds, self.ranges = tensor(plant.bounds), tensor(plant.ranges)
        self.error_weights = tensor(task.error_weights / max(1, len(task.tracked)))
        self.move_weights = tensor(task.move_weights)
        self.move = min(MOVE * plant.pace, DEAREST_MOVE)
        self.excess = EXCESS["set points" if task.tracked else "reward"]

    def of_errors(
        self, now: Float[Tensor, "time row tracked"], targets: Float[Tensor, "time row tracked"]
    ) -> Column:
        errors = (now - targets.clamp(*self.aims)) / self.spans
        sizes, offsets = _size(errors, FINE_ERROR), _size(_calm_end(errors), FINE_ERROR)
        costs = _tamed(sizes) + _tamed(sizes, NEAR) / 2 + OFFSET * _tamed(offsets, NEAR / 3)
        return _total(costs * self.error_weights)

    def of_states(self, states: States) -> Column:
        cost = STRAY * _total(_tamed(_beyond(states, self.covered) / self.widths))
        if not self.limited:
            return cost
        # By the root mean square, since a brief trespass is nearly as bad as a long one.
        over = _tamed(_beyond(states, self.tolerated) / self.widths)
        return cost + TRESPASS * _total((over.square().mean(0, keepdim=True) + 1e-10).sqrt())

    def of_actions(self, rollout: Rollout) -> Column:
        # A little of what the bounds cut off counts too, or flapping between them has no gradient.
        actions = torch.lerp(rollout.actions, rollout.outputs, 0.1)
        moves = (actions - torch.cat([actions[:1], actions[:-1]])) / self.ranges
        sizes = _tamed(_size(moves, FINE_MOVE)) * self.move_weights
        chatter = (_calm_end(sizes) - CALM_MOVE).relu()
        excess = _tamed(_beyond(rollout.outputs, self.bounds) / self.ranges)
        return (self.move * sizes + CHATTER * chatter + self.excess * excess).mean(-1, keepdim=True)


def _calm_end(values: Float[Tensor, "time row _"]) -> Float[Tensor, "row _"]:
    """The mean over the last sixth of a rollout, in which no exogenous has anything happen."""
    return values[-max(1, len(values) // 6) :].mean(0)


def _total(costs: Float[Tensor, "time row _"]) -> Column:
    return costs.sum(-1, keepdim=True)


def _size(values: Tensor, fine: float) -> Tensor:
    """The absolute value, rounded off near 0."""
    return (values.square() + fine**2).sqrt() - fine


def _tamed(sizes: Tensor, knee: float = 1.0) -> Tensor:
    """Sizes below the knee as they are, and larger ones shrunk, so that they rule no batch."""
    return knee * (1 + sizes / knee).log()


def _beyond(values: Tensor, ends: Float[Tensor, "2 column"]) -> Tensor:
    return (ends[0] - values).relu() + (values - ends[1]).relu()
