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
from modelgrad.settings import FitSettings, ModelSettings

FEWEST_STEPS = 20
# History is tried if this share of some state's change goes unexplained, plus SCANT over the steps.
UNEXPLAINED, SCANT = 0.02, 20.0
# With plenty of data, history also polishes what is merely hard, such as contacts. That is not
# worth a slower model and, in `train`, a policy that starts anew.
PLENTY, UNEXPLAINED_IN_PLENTY = 3000, 0.15


def fit_environment(data: Trajectories, settings: FitSettings, random: Random) -> Fitter:
    if settings.signs:
        raise InputError("signs is for logs from a rig. This data came from an environment.")
    updates = settings.updates or min(3000 + data.steps // 2, 20_000)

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
    return 64 * min(4, math.ceil((len(signals.states) - repeated + len(signals.actions)) / 12))


def new_fitter(data: Trajectories, kind: str, settings: ModelSettings, random: Random) -> Fitter:
    """An untrained model of an environment, ready to learn."""
    states = len(data.signals.states)
    shapes: dict[str, dict[str, Any]] = {
        "mlp": {},
        "rnn": {"history": 4, "latent": 8, "horizon": 6},
        "open-loop": {"latent": states + 8, "horizon": min(int(data.lengths.max()) - 1, 50)},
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
    return UNEXPLAINED + SCANT / steps if steps < PLENTY else UNEXPLAINED_IN_PLENTY


def _unexplained(model: Ensemble) -> tuple[Float[np.ndarray, " state"], int]:
    """The share of each state's change that held-out predictions miss, and over how many steps.

    Hidden state spoils most steps, so the rare hard ones, such as impacts, are left out.
    """
    runs = free_runs(model, horizon=1)
    errors, changes = (runs.predicted[0] - runs.real[0]) ** 2, (runs.real[0] - runs.first) ** 2
    usual = errors <= np.quantile(errors, 0.9, axis=0)
    floor = 0.01 * model.dynamics.change.cpu().numpy() ** 2 + 1e-12
    return errors.mean(0, where=usual) / (changes.mean(0, where=usual) + floor), len(errors)
