"""A model near one operating point, as the matrices of a linear state-space model."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from modelgrad.compute.runtime import learning
from modelgrad.data.replay import Window
from modelgrad.data.scaling import Scaling
from modelgrad.data.signals import ROLES
from modelgrad.data.trajectories import Trajectories
from modelgrad.errors import InputError, suggest
from modelgrad.models.dynamics import Dynamics
from modelgrad.models.ensemble import Ensemble

Point = ArrayLike | Mapping[str, float] | None


class StateSpace(NamedTuple):
    """x' = A x + B u and y = C x + D u. The first entries of x are the states themselves."""

    A: Float[np.ndarray, "carry carry"]
    B: Float[np.ndarray, "carry input"]
    C: Float[np.ndarray, "state carry"]
    D: Float[np.ndarray, "state input"]


def operating_point(data: Trajectories, *given: Point) -> list[Float[np.ndarray, " column"]]:
    """The states, actions and disturbances that are given, and the data's means for the rest."""
    point = []
    for role, values in zip(ROLES, given, strict=True):
        names, columns = getattr(data.signals, role), getattr(data, role)
        means = dict(zip(names, columns[data.step_rows].mean(0), strict=True))
        if values is None or isinstance(values, Mapping):
            for name in (values or {}).keys() - means.keys():
                raise InputError(f"{role} has no column {name!r}. {suggest(str(name), names)}")
            values = list({**means, **(values or {})}.values())
        problem = f"{role} must hold one finite number for each of {list(names)}, not {values!r}."
        try:
            point.append(np.asarray(values, dtype=float).reshape(len(names)))
        except (TypeError, ValueError) as error:
            raise InputError(problem) from error
        if not np.isfinite(point[-1]).all():
            raise InputError(problem)
    return point


def linearize(
    model: Ensemble, point: list[Float[np.ndarray, " column"]], member: int | None
) -> StateSpace:
    """Members keep their hidden numbers each in its own way, so their matrices have no mean. The
    typical member is the one whose step responses, lie closest to the others'."""
    dynamics, scaling = model.dynamics, model.scaling
    members, size = dynamics.architecture.members, dynamics.state_size
    if member is not None and member not in range(members):
        raise InputError(f"member must be a whole number from 0 to {members - 1}, not {member!r}.")
    a, b = _jacobians(dynamics, scaling, point)
    if member is None:
        response, distance = np.zeros_like(b), np.zeros(members)
        for _ in range(model.settling):
            response = (a @ response + b).clip(-1e9, 1e9)
            distance += ((response - response.mean(0))[:, :size] ** 2).sum((1, 2))
        member = int(distance.argmin())
    units = np.ones(dynamics.carry_size)
    units[:size] = np.where(scaling.states.unit > 0, scaling.states.unit, 1)
    input_gain = np.concatenate([scaling.actions.gain, scaling.disturbances.gain])
    return StateSpace(
        units[:, None] * a[int(member)] / units,
        units[:, None] * b[int(member)] * input_gain,
        np.eye(size, dynamics.carry_size),
        np.zeros((size, len(input_gain))),
    )


def jacobian(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], outputs: int
) -> Float[np.ndarray, "row output input"]:
    """Of a function that works row by row. Each row is repeated, so one backward pass finds all."""
    inputs = [each.detach().repeat_interleave(outputs, 0).requires_grad_() for each in inputs]
    with learning():
        total = function(*inputs).unflatten(0, (-1, outputs)).diagonal(dim1=1, dim2=2).sum()
        parts = torch.autograd.grad(total, inputs, materialize_grads=True)
    return torch.cat(parts, -1).unflatten(0, (-1, outputs)).double().cpu().numpy()


def _jacobians(
    dynamics: Dynamics, scaling: Scaling, point: list[Float[np.ndarray, " column"]]
) -> tuple[Float[np.ndarray, "member carry carry"], Float[np.ndarray, "member carry input"]]:
    """The derivatives of one step, in standard units, after a history of standing at the point."""
    architecture, size = dynamics.architecture, dynamics.carry_size
    shape = (architecture.history + 1, architecture.members, -1)
    scales = scaling.states, scaling.actions, scaling.disturbances
    states, actions, disturbances = (
        dynamics.change.new_tensor(scale.standardize(values)).expand(shape)
        for scale, values in zip(scales, point, strict=True)
    )
    past = Window.of(states, actions, disturbances, torch.ones_like(states[..., :1]))
    with torch.no_grad():
        carry = dynamics.start(past)
    slopes = jacobian(
        lambda *inputs: dynamics.step(*inputs)[0], [carry, actions[0], disturbances[0]], size
    )
    return slopes[..., :size], slopes[..., size:]
