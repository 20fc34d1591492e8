"""`fit`: choosing the kind and the size of a model for some data, and training it."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from modelgrad.compute.runtime import Random, choose_device, learning
from modelgrad.data.trajectories import Signals, Trajectories
from modelgrad.errors import InputError
from modelgrad.models.accuracy import free_runs
from modelgrad.models.dynamics import Architecture
from modelgrad.models.fitting import Fitter
from modelgrad.models.model import Model
from modelgrad.progress import progress
from modelgrad.settings import FitSettings, ModelSettings

FEWEST_STEPS = 20
# History is tried if a usual step leaves this share of some state's change unexplained.
UNEXPLAINED = 0.02


def fit(data: Trajectories, **options: Any) -> Model:
    """Learn a model from what `collect` or `read` returned. Options: see `FitSettings`."""
    settings = FitSettings.of(options)
    if not isinstance(data, Trajectories):
        raise InputError(f"fit takes what collect or read returns, not a {type(data).__name__}.")
    if data.steps < FEWEST_STEPS:
        raise InputError(f"Too few rows: fit needs {FEWEST_STEPS} steps, and has {data.steps}.")
    width = settings.width or default_width(data.signals)
    random = Random(settings.seed, choose_device(settings.device, width))
    with learning():
        if data.signals.interface is None:
            from modelgrad.models.identification import identify

            model = identify(data, settings, random)
        else:
            model = _fit_environment(data, settings, random)
    model.settings = vars(settings)
    return model.snapshot()


def _fit_environment(data: Trajectories, settings: FitSettings, random: Random) -> Model:
    if settings.signs:
        raise InputError("signs is for logs from a rig. This data came from an environment.")
    updates = settings.updates or min(3000 + data.steps // 2, 20_000)

    def fitted(kind: str) -> Model:
        fitter = new_fitter(data, kind, settings, random)
        with progress(f"Fitting {kind}", updates, "updates") as show:
            fitter.learn(updates, show)
        return fitter.model

    if settings.kind != "auto":
        return fitted(settings.kind)
    model = fitted("mlp")
    if may_hide_state(model) and history_helps(model, recurrent := fitted("rnn")):
        return recurrent
    return model


def default_width(signals: Signals) -> int:
    """64 units for every dozen quantities, up to 256."""
    repeated = sum(len(group) - 1 for group in signals.one_hot_states)
    return 64 * min(4, math.ceil((len(signals.states) - repeated + len(signals.actions)) / 12))


def new_fitter(data: Trajectories, kind: str, settings: ModelSettings, random: Random) -> Fitter:
    """An untrained model of an environment, ready to learn."""
    states = len(data.signals.states)
    shape = {
        "mlp": {},
        "rnn": {"history": 4, "latent": 8, "horizon": 6},
        "open-loop": {"latent": states + 8, "horizon": min(int(data.lengths.max()) - 1, 50)},
    }[kind]
    width = settings.width or default_width(data.signals)
    stretch = min(data.steps // 2, 25 if data.steps < 2000 else 50)
    architecture = Architecture(kind, settings.members, width, stretch, **shape)
    return Fitter(Model(data, architecture, random.weights), random)


def may_hide_state(model: Model) -> bool:
    """Whether a feed-forward model leaves much unexplained, even of the data that it saw."""
    seen = (model.metrics[-1]["state_train"] or 0) * len(model.signals.states)
    return min(seen, _usual_errors(model)[0].max()) > UNEXPLAINED


def history_helps(plain: Model, recurrent: Model) -> bool:
    """Whether history cuts some state's held-out error by more than chance would."""
    (without, count), (with_history, _) = _usual_errors(plain), _usual_errors(recurrent)
    cut = with_history < without * math.exp(-0.5 - 6 / math.sqrt(count))
    return bool((cut & (without > UNEXPLAINED)).any() and with_history.sum() < without.sum())


def _usual_errors(model: Model) -> tuple[Float[np.ndarray, " state"], int]:
    """The median squared error of a held-out step, relative to a typical change, and how many.

    Hidden state spoils most steps. A mean would be ruled by the rare hard ones, such as impacts.
    """
    runs = free_runs(model, horizon=1)
    errors = (runs.predicted - runs.real)[0] / model.dynamics.change.cpu().numpy().clip(1e-6)
    return np.median(errors**2, axis=0), len(errors)
