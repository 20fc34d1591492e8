"""What a lasting step of each input does to each state."""

from collections.abc import Mapping
from itertools import product

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from modelgrad.data.signals import Signals
from modelgrad.errors import InputError, suggest
from modelgrad.models.dynamics import Carry, Dynamics
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.free_run import run_on

# Steps start at this many rows of the log, and go this many deviations from the mean input.
STARTS, NUDGE = 8, 0.5


def step_response(
    dynamics: Dynamics,
    carry: Carry,
    held: Float[Tensor, "row input"],
    nudges: Float[Tensor, "nudge input"],
    steps: int,
) -> Float[np.ndarray, "time row nudge state"]:
    """To a unit step along each nudge: the difference between one up and one down from `held`."""
    inputs = (held[:, None, None] + torch.stack([-nudges, nudges])).flatten(0, 2)
    carry = carry.repeat_interleave(2 * len(nudges), 0)
    runs = run_on(dynamics, carry, inputs.expand(steps, -1, -1))[1]
    down, up = runs.unflatten(1, (len(held), 2, -1)).unbind(2)
    return ((up - down) / (2 * nudges.norm(dim=1, keepdim=True)).clamp(min=1e-6)).cpu().numpy()


@torch.no_grad()
def standard_responses(
    model: Ensemble, steps: int | None = None
) -> Float[np.ndarray, "member time input state"]:
    """Around the mean input, averaged over starts from all over the data. Time 0 is the step."""
    dynamics, shape, replay = model.dynamics, model.architecture, model.replay()
    rows = np.tile(replay.spread_rows(shape.history, STARTS), shape.members)
    past = replay.window(rows, shape.history, 0)
    held, steps = 0 * past.inputs[-1], steps or max(3 * model.settling // 2, 8)
    nudges = NUDGE * torch.eye(held.shape[1], device=held.device)
    runs = step_response(dynamics, dynamics.start(past), held, nudges, steps)
    means = runs.reshape(steps, shape.members, -1, *runs.shape[2:]).mean(2, dtype=float)
    return np.pad(means.swapaxes(0, 1), [(0, 0), (1, 0), (0, 0), (0, 0)])


def settling_time(
    errors: Float[np.ndarray, "time *each"], band: np.ndarray | float
) -> Int[np.ndarray, "*each"]:
    """The first time from which the errors stay within the band."""
    outside = ~(abs(errors) <= band)
    return np.asarray(np.where(outside.any(0), len(errors) - outside[::-1].argmax(0), 0))


def stated_signs(signals: Signals, signs: Mapping[str, int] | None) -> dict[tuple[int, int], int]:
    """From {'heater->T': 1} to the places of the input and of the state."""
    places = {f"{source}->{state}": (i, j) for (i, source), (j, state) in gain_pairs(signals)}
    if not isinstance(signs, Mapping | None):
        raise InputError(f"signs must be like {{{next(iter(places))!r}: 1}}, not {signs!r}.")
    stated = {}
    for name, sign in (signs or {}).items():
        key = name if name in places else "->".join(map(str.strip, str(name).split("->")))
        if key not in places:
            raise InputError(f"signs names {name!r}, which is no gain. {suggest(key, places)}")
        if sign not in (1, -1):
            raise InputError(f"The sign of {name!r} must be 1 or -1, not {sign!r}.")
        stated[places[key]] = int(sign)
    return stated


def gain_pairs(signals: Signals) -> list[tuple[tuple[int, str], tuple[int, str]]]:
    return list(
        product(enumerate(signals.actions + signals.disturbances), enumerate(signals.states))
    )
