"""The model inside a user's own PyTorch code: batches in the data's units, with gradients."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.compute.network import frozen
from modelgrad.compute.runtime import default_dtype
from modelgrad.data.replay import Window
from modelgrad.data.scaling import Scale
from modelgrad.errors import InputError
from modelgrad.models.ensemble import Ensemble


class Prediction(NamedTuple):
    # The state after each action, and what that step earned. A log with no reward earns 0.
    states: Float[Tensor, "member batch time state"]
    rewards: Float[Tensor, "member batch time"]


def rollout(model: Ensemble, first_states: Any, actions: Any, disturbances: Any) -> Prediction:
    signals, scaling, members = model.signals, model.scaling, model.architecture.members
    acted = _batch("actions", actions, signals.actions)
    given = _tensor("first_states", first_states)
    given = _batch("first_states", given[:, None] if given.ndim == 2 else given, signals.states)
    if disturbances is None and signals.disturbances:
        raise InputError(f"This model needs disturbances: {', '.join(signals.disturbances)}.")
    outside = acted[..., :0] if disturbances is None else disturbances
    outside = _batch("disturbances", outside, signals.disturbances)
    if (
        len(given) != len(acted)
        or given.shape[1] > acted.shape[1]
        or outside.shape[:2] != acted.shape[:2]
    ):
        raise InputError(
            "first_states, actions and disturbances must have one size of batch, and each given "
            f"state needs a row of inputs. Their shapes are {tuple(given.shape)}, "
            f"{tuple(acted.shape)} and {tuple(outside.shape)}."
        )

    def standard(values: Tensor, scale: Scale) -> Float[Tensor, "time row column"]:
        centred = values.cpu().double() - torch.from_numpy(scale.centre)
        return (
            (centred * torch.from_numpy(scale.gain)).float().transpose(0, 1).repeat(1, members, 1)
        )

    def restored(values: Tensor, scale: Scale) -> Float[Tensor, "member batch time column"]:
        values = values.double() * torch.from_numpy(scale.unit) + torch.from_numpy(scale.centre)
        return values.transpose(0, 1).unflatten(0, (members, -1)).to(acted)

    with default_dtype(torch.float32), frozen(model):
        states, last = standard(given, scaling.states), given.shape[1] - 1
        inputs = standard(acted, scaling.actions), standard(outside, scaling.disturbances)
        past = past_of(model, states, *inputs)
        future = [each[last:] for each in inputs]
        predicted = model.dynamics.run(model.dynamics.start(past), future[0], future[1])[1]
        rewards = model.rewards(torch.cat([states[-1:], predicted]), *future)
    return Prediction(
        restored(predicted, scaling.states), restored(rewards, scaling.rewards)[..., 0]
    )


def past_of(model: Ensemble, states: Tensor, actions: Tensor, disturbances: Tensor) -> Window:
    """The rows that end at the last state. Before the first, everything has stood still."""
    wanted = torch.arange(-model.architecture.history, 1) + len(states) - 1
    valid = (wanted >= 0).float()[:, None, None].expand(-1, states.shape[1], 1)
    rows = wanted.clamp(min=0)
    return Window.of(states[rows], actions[rows], disturbances[rows], valid)


def _tensor(argument: str, values: Any) -> Tensor:
    try:
        tensor = torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{argument} must be a tensor of numbers: {error}") from error
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


def _batch(argument: str, values: Any, names: tuple[str, ...]) -> Float[Tensor, "batch time _"]:
    tensor = _tensor(argument, values)
    if tensor.ndim != 3 or tensor.shape[2] != len(names) or 0 in tensor.shape[:2]:
        raise InputError(
            f"{argument} must have the shape (batch, time, {len(names)}), for the columns "
            f"{list(names)}, not {tuple(tensor.shape)}."
        )
    if not tensor.isfinite().all():
        raise InputError(f"{argument} holds NaN or infinity.")
    return tensor
