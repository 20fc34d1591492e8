"""What a lasting step of each input does to each state."""

from collections.abc import Mapping
from itertools import product

import numpy as np
import torch
from jaxtyping import Float

from modelgrad.data.signals import Signals
from modelgrad.errors import InputError, suggest
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.free_run import run_on

# Steps start at this many rows of the log, and go this many deviations from the mean input.
STARTS, NUDGE = 8, 0.5


@torch.no_grad()
def standard_responses(model: Ensemble) -> Float[np.ndarray, "member time input state"]:
    signals, architecture, replay = model.signals, model.architecture, model.replay()
    actions, inputs = len(signals.actions), len(signals.actions + signals.disturbances)
    rows = replay.spread_rows(architecture.history, STARTS)
    shape = (architecture.members, 2, inputs, len(rows))
    past = replay.window(np.broadcast_to(rows, shape).ravel(), architecture.history, 0)
    nudges = NUDGE * torch.stack([-torch.eye(inputs), torch.eye(inputs)])[:, :, None]
    held = nudges.to(past.states.device).expand(*shape, -1).flatten(0, -2)
    held = held.expand(max(3 * model.settling // 2, 8), -1, -1)
    runs = run_on(
        model.dynamics, model.dynamics.start(past), held[..., :actions], held[..., actions:]
    )
    down, up = runs.unflatten(1, shape).mean(4).permute(2, 1, 0, 3, 4).double().cpu().numpy()
    return np.pad((up - down) / (2 * NUDGE), [(0, 0), (1, 0), (0, 0), (0, 0)])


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
