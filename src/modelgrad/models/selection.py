"""Choosing the kind and the size of an environment's model."""

import math
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from modelgrad.compute.runtime import Random
from modelgrad.data.signals import Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.errors import InputError
from modelgrad.models.dynamics import Architecture, Dynamics
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.feedforward import FeedForward
from modelgrad.models.fitting import Fitter
from modelgrad.models.free_run import free_runs
from modelgrad.models.recurrent import Recurrent
from modelgrad.progress import progress
from modelgrad.recipe import RECIPE
from modelgrad.settings import FitSettings, ModelSettings

FEWEST_STEPS = 20


def fit_environment(data: Trajectories, settings: FitSettings, random: Random) -> Fitter:
    if settings.signs:
        raise InputError("signs is for logs from a rig. This data came from an environment.")
    updates = settings.updates or min(
        RECIPE.model.updates[0] + data.steps // 2, RECIPE.model.updates[1]
    )

    def fitted(kind: str) -> Fitter:
        fitter = new_fitter(data, kind, settings, random)
        with progress(f"Fitting {kind}", updates, "updates") as show:
            fitter.learn(updates, show)
        return fitter

    if settings.kind != "auto":
        return fitted(settings.kind)
    plain = fitted("mlp")
    if may_hide_state(plain.model) and history_helps(plain.model, (other := fitted("rnn")).model):
        return other
    return plain


def default_width(signals: Signals) -> int:
    """64 units for every dozen quantities, up to 256."""
    repeated = sum(len(group) - 1 for group in signals.one_hot("states"))
    return RECIPE.model.width * min(
        4,
        math.ceil(
            (len(signals.states) - repeated + len(signals.actions)) / RECIPE.model.quantities
        ),
    )


def new_fitter(data: Trajectories, kind: str, settings: ModelSettings, random: Random) -> Fitter:
    """An untrained model of an environment, ready to learn."""
    states = len(data.signals.states)
    shapes: dict[str, dict[str, Any]] = {
        "mlp": {},
        "rnn": {
            "history": RECIPE.model.history,
            "latent": RECIPE.model.latent,
            "horizon": RECIPE.model.horizon,
        },
        "open-loop": {
            "latent": states + RECIPE.model.latent,
            "horizon": min(int(data.lengths.max()) - 1, 50),
        },
    }
    width = settings.width or default_width(data.signals)
    stretch = min(data.steps // 2, 25 if data.steps < 2000 else 50)
    architecture = Architecture(kind, settings.members, width, stretch, **shapes[kind])
    dynamics = new_dynamics(data.signals, architecture, random.weights)
    return Fitter(Ensemble(data, dynamics, random.weights), random)


def new_dynamics(signals: Signals, shape: Architecture, generator: torch.Generator) -> Dynamics:
    """An identified `mlp` is a cell with no memory, so that it too is fitted to free runs."""
    plain = shape.kind == "mlp" and not shape.identified
    return (FeedForward if plain else Recurrent)(signals, shape, generator)


def may_hide_state(plain: Ensemble) -> bool:
    """Whether a feed-forward model leaves more of some state unexplained than scant data would."""
    return bool(_unexplained(plain)[0].max() > _too_much(plain))


def history_helps(plain: Ensemble, recurrent: Ensemble) -> bool:
    """Whether history cuts such a state's error by more than chance would."""
    (without, count), (with_history, _) = _unexplained(plain), _unexplained(recurrent)
    cut = with_history < without.clip(max=1) * math.exp(-0.3 - 22 / math.sqrt(count))
    return bool((cut & (without > _too_much(plain))).any() and with_history.sum() < without.sum())


def _too_much(plain: Ensemble) -> float:
    steps = plain.data.steps
    return (
        RECIPE.model.unexplained + RECIPE.model.scant / steps
        if steps < RECIPE.model.plenty
        else RECIPE.model.unexplained_in_plenty
    )


def _unexplained(model: Ensemble) -> tuple[Float[np.ndarray, " state"], int]:
    """The share of each state's change that held-out predictions miss, and over how many steps.

    Hidden state spoils most steps, so the rare hard ones, such as impacts, are left out.
    """
    runs = free_runs(model, horizon=1)
    errors, changes = (runs.predicted[0] - runs.real[0]) ** 2, (runs.real[0] - runs.first) ** 2
    usual = errors <= np.quantile(errors, 0.9, axis=0)
    floor = 0.01 * model.dynamics.change.cpu().numpy() ** 2 + 1e-12
    return errors.mean(0, where=usual) / (changes.mean(0, where=usual) + floor), len(errors)
