"""An agent or a model as a description in JSON and a set of arrays, and back.

A change that older folders do not fit needs a new `FORMAT`, and `decode` must go on reading them.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from modelgrad import storage
from modelgrad.controllers.critic import Critic
from modelgrad.controllers.policy import NetworkPolicy
from modelgrad.data.scaling import Scaling
from modelgrad.data.signals import ROLES, Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.deployment.safeguards import Motion, Safeguards
from modelgrad.errors import InputError
from modelgrad.models.dynamics import Architecture
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.selection import new_dynamics
from modelgrad.regulation.regulator import Regulator
from modelgrad.results import ControlResult, FitResult, Result, parts
from modelgrad.settings import MethodSettings

FORMAT = 2
POLICIES = {each.__name__: each for each in (NetworkPolicy, Regulator)}

Arrays = dict[str, np.ndarray]


def encode(result: Result) -> tuple[dict[str, Any], Arrays]:
    agent, model = parts(result)
    signals = result.data.signals
    if signals.interface and not _is_json(signals.interface.to_json()):
        # Such an environment cannot be made again, so it counts as one given as an object.
        signals = replace(
            signals, interface=replace(signals.interface, id=None, kwargs={}, wrappers=())
        )
    description = {"format": FORMAT, "signals": signals.to_json(), "notes": result.data.notes}
    groups = {"data": result.data.arrays(), "scaling": result.scaling.arrays(), **_learned(result)}
    if model:
        description["model"] = {
            "architecture": vars(model.ensemble.architecture),
            **_settings(model),
        }
        if model.data.steps != result.data.steps:
            groups["fitted"] = model.data.arrays()
    if agent:
        description["agent"] = {
            "trained": agent.trained,
            "policy": {"type": type(agent.policy).__name__, **agent.policy.shape},
            "critic": agent.critic and agent.critic.shape,
            **_settings(agent),
        }
        if guard := agent.safeguards:
            groups["guard"] = {n: a for n, a in vars(guard).items() if isinstance(a, np.ndarray)}
            groups["motion"] = guard.motion._asdict() if guard.motion else {}
    arrays = {f"{group}.{name}": a for group, part in groups.items() for name, a in part.items()}
    for name, array in arrays.items():
        if np.isnan(array).any():
            raise InputError(f"Learning has diverged ({name} holds NaN), so it is not saved.")
    metrics = storage.to_json([each.metrics if each else [] for each in (model, agent)])
    return description, {**arrays, "metrics": np.frombuffer(metrics.encode(), np.uint8)}


def decode(description: Mapping[str, Any], arrays: Arrays) -> Result:
    """Only the classes named in this file are built. Raises whatever a misfit leads to."""

    def group(prefix: str) -> dict[str, Any]:
        named = ((name.partition("."), array) for name, array in arrays.items())
        return {rest: array for (first, _, rest), array in named if first == prefix}

    def filled[Module: nn.Module](module: Module, prefix: str) -> Module:
        module.load_state_dict({name: torch.tensor(a) for name, a in group(prefix).items()})
        return module

    signals, generator = Signals.from_json(description["signals"]), torch.Generator()
    notes = tuple(description["notes"])
    columns: dict[str, Any] = {"rewards": None, **group("data")}
    data = Trajectories(signals, **columns, notes=notes)
    _check_columns(data)
    scaling, model = Scaling.from_arrays(group("scaling")), None
    model_metrics, metrics = json.loads(arrays["metrics"].tobytes())
    if group("model"):
        saved = description["model"]
        fitted = replace(data, **group("fitted")) if group("fitted") else data
        dynamics = new_dynamics(signals, Architecture(**saved["architecture"]), generator)
        ensemble = filled(Ensemble(fitted, dynamics, generator), "model")
        ensemble.scaling = scaling
        model = FitResult(ensemble, dict(saved["settings"]), model_metrics, saved.get("recipe", {}))
        if not group("policy"):
            return model
    saved = description["agent"]
    shape, settings = dict(saved["policy"]), saved["settings"]
    MethodSettings.of({name: settings[name] for name in ("method", "seed")})
    policy = filled(POLICIES[shape.pop("type")](signals, generator, **shape), "policy")
    critic = filled(Critic(generator, **saved["critic"]), "critic") if group("critic") else None
    settings = {"discount": critic.discount, **settings} if critic else settings
    rest = settings, metrics, saved["trained"], saved.get("recipe", {})
    motion = Motion(**group("motion")) if group("motion") else None
    # Format 1 has none, and its agent goes on acting without them.
    safeguards = Safeguards(**group("guard"), motion=motion) if group("guard") else None
    return ControlResult(policy, scaling, data, model, critic, *rest, safeguards=safeguards)


def begins(data: Trajectories, start: Trajectories) -> bool:
    """Whether `data` is `start`, or `start` with further steps and episodes."""
    count = len(start.lengths)
    if count > len(data.lengths) or (start.lengths > data.lengths[:count]).any():
        return False
    shifts = np.repeat(data.first_rows[:count] - start.first_rows, start.lengths)
    return np.array_equal(data.states[np.arange(len(shifts)) + shifts], start.states)


def supersedes(new: Result, old: Result) -> bool:
    """Whether `old` has learned something that `new` does not hold."""
    if isinstance(old, ControlResult) and not old.trained:
        return False
    kept = _learned(new)
    return not all(
        np.array_equal(array, kept.get(group, {}).get(name, ()))
        for group, weights in _learned(old).items()
        for name, array in weights.items()
    )


def _learned(result: Result) -> dict[str, Arrays]:
    agent, model = parts(result)
    modules = {
        "model": model and model.ensemble,
        **({"policy": agent.policy, "critic": agent.critic} if agent else {}),
    }
    return {
        group: {name: tensor.cpu().numpy() for name, tensor in module.state_dict().items()}
        for group, module in modules.items()
        if module
    }


def _settings(result: Result) -> dict[str, Any]:
    settings = {name: value for name, value in result.settings.items() if _is_json(value)}
    return {"settings": settings, "recipe": result.recipe}


def _is_json(value: Any) -> bool:
    try:
        storage.to_json(value)
    except TypeError:
        return False
    return True


def _check_columns(data: Trajectories) -> None:
    signals = data.signals
    for named in (signals, Signals.of(signals.interface) if signals.interface else signals):
        for role in (*ROLES, "known"):
            names, held = getattr(named, role), getattr(data, role).shape[1]
            if len(names) != held:
                raise ValueError(f"it describes {len(names)} {role}, and the data has {held}")
