"""Choosing the kind and the size of an environment's model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from modelgrad.compute.network import ridge
from modelgrad.compute.runtime import Random
from modelgrad.data.goals import Goals
from modelgrad.data.replay import Replay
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
from modelgrad.settings import FitSettings, MethodSettings, ModelSettings

FEWEST_STEPS = 20


def fit_environment(data: Trajectories, settings: FitSettings, random: Random) -> Fitter:
    if settings.signs:
        raise InputError("signs is for logs from a rig. This data came from an environment.")
    updates = settings.updates or min(
        RECIPE.model.updates[0] + data.steps // 2, RECIPE.model.updates[1]
    )

    def fitted(shape: Architecture) -> Fitter:
        fitter = new_fitter(data, shape, random)
        with progress(f"Fitting {shape.kind}", updates, "updates") as show:
            fitter.learn(updates, show)
        return fitter

    best = fitted(architecture_for(data, settings.kind.replace("auto", "mlp"), settings))
    while larger := grown(best, settings):
        best = fitted(larger)
    if settings.kind == "auto" and (lags := telling_lags(best.model)):
        other = fitted(with_lags(best.model, settings, lags))
        return other if predicts_better(other.model, best.model) else best
    return best


def quantities(signals: Signals) -> int:
    """How many states and actions there are. A one-hot state counts once."""
    return len(signals.columns("states")) + len(signals.actions)


def widest_layer(signals: Signals, settings: MethodSettings | ModelSettings) -> int:
    return max(settings.width or 0, len(signals.states))


def grown(fitter: Fitter, settings: ModelSettings) -> Architecture | None:
    """A larger model, if there are the steps for one, and this one misses even those it saw."""
    model, shape, recipe = fitter.model, fitter.model.architecture, RECIPE.model
    is_wide = quantities(model.signals) > recipe.quantities
    may_widen = not settings.width and shape.width < recipe.widest[is_wide]
    if not isinstance(model.dynamics, FeedForward) or (shape.is_deep and not may_widen):
        return None
    (steps, error), held_out = recipe.growth[shape.is_deep], fitter.error("held_out")
    if model.data.steps < steps or not error < held_out < recipe.overfit * fitter.error("train"):
        return None
    if _against_linear(model.dynamics, fitter.replay) > recipe.curved:
        return None
    widens = may_widen and (shape.is_deep or is_wide)
    return replace(shape, width=shape.width * (1 + widens), depth=3)


@torch.no_grad()
def _against_linear(dynamics: FeedForward, replay: Replay) -> float:
    """The network's squared error over that of least squares, as a geometric mean of the states.

    It is the median error, since neither foresees an impact.
    """
    shape = dynamics.architecture
    window = replay.window(replay.spread_rows(0, RECIPE.model.plenty), shape.history, 1)
    inputs, targets = dynamics.inputs(window), dynamics.target(window)
    weights, bias = ridge(inputs, targets)
    learned = dynamics.network(inputs.repeat(shape.members, 1)).view(shape.members, len(inputs), -1)
    predictions = learned.mean(0)[:, : dynamics.state_size], inputs @ weights + bias
    ours, theirs = (
        ((each - targets).square().median(0)[0] + 1e-3).log().mean() for each in predictions
    )
    return math.exp(ours - theirs)


def architecture_for(
    data: Trajectories, kind: str, settings: ModelSettings, lags: Sequence[int] = ()
) -> Architecture:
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
    if lags:
        latent = lags[0] * states + lags[1] * len(data.signals.actions)
        shapes["rnn"] = {"lags": list(lags), "history": max(lags), "latent": latent}
    width = settings.width or RECIPE.model.width
    stretch = min(data.steps // 2, 25 if data.steps < 2000 else 50)
    return Architecture(
        kind,
        settings.members,
        width,
        stretch,
        outcome_width=min(width, RECIPE.model.width),
        rank=RECIPE.model.rank * (states > RECIPE.model.full_rank),
        last_rewards=True,
        **shapes[kind],
    )


def with_lags(model: Ensemble, settings: ModelSettings, lags: Sequence[int]) -> Architecture:
    """As large as this model, and with these lags, or none."""
    shape = architecture_for(model.data, "rnn" if lags else "mlp", settings, lags)
    own = model.architecture
    return replace(shape, width=own.width, depth=own.depth, outcome_width=own.outcome_width)


def is_slim(model: Ensemble, settings: ModelSettings) -> bool:
    return not settings.width and model.architecture.width < RECIPE.model.width


def new_fitter(
    data: Trajectories, shape: Architecture, random: Random, goals: Goals | None = None
) -> Fitter:
    """An untrained model of an environment, ready to learn."""
    dynamics = new_dynamics(data.signals, shape, random.weights)
    return Fitter(Ensemble(data, dynamics, random.weights), random, goals=goals)


def new_dynamics(signals: Signals, shape: Architecture, generator: torch.Generator) -> Dynamics:
    """An identified `mlp` is a cell with no memory, so that it too is fitted to free runs."""
    plain = shape.lags or (shape.kind == "mlp" and not shape.identified)
    return (FeedForward if plain else Recurrent)(signals, shape, generator)


def telling_lags(model: Ensemble) -> tuple[int, ...]:
    """How many past changes and actions explain what the model misses, by the Bayesian information
    criterion. Empty if it misses no more than scant data would, or they explain little of it."""
    if _unexplained(model, 1)[0].max() < _too_much(model):
        return ()
    runs, longest = free_runs(model, horizon=1), RECIPE.model.longest_lag
    every = slice(None, None, 1 + len(runs.rows) // RECIPE.model.plenty)
    past = model.replay().window(runs.rows[every], longest, 0)
    missed = (runs.real[0] - runs.predicted[0])[every].astype(float)
    changes, actions = (
        each.flip(0).double().cpu().numpy()
        for each in (past.states.diff(dim=0), (past.actions * past.valid)[:-1])
    )
    now = np.hstack([past.states[-1].cpu(), past.actions[-1].cpu(), np.ones((len(missed), 1))])

    def criterion(lags: tuple[int, int]) -> float:
        inputs = np.hstack([now, *changes[: lags[0]], *actions[: lags[1]]])
        if 4 * inputs.shape[1] > len(inputs):
            return math.inf
        left = missed - inputs @ np.linalg.lstsq(inputs.T @ inputs, inputs.T @ missed)[0]
        charge = inputs.shape[1] * max(math.log(len(left)) / len(left), RECIPE.model.least_lag_gain)
        return float(np.log((left**2).mean(0) + 1e-12).mean() + charge)

    first, second = model.architecture.lags or (0, 0)
    best = own = first, second
    least, grid = criterion(own), [n for n in (0, 1, 2, 3, 4, 6, 8, 12, 16) if n <= longest]
    for axis in (0, 1, 0):
        tried = [(n, best[1]) if axis == 0 else (best[0], n) for n in grid if n >= own[axis]]
        best = min(tried, key=criterion)
    if criterion(best) > least - RECIPE.model.lag_evidence / len(missed):
        return ()
    # What is hidden now follows from the past changes together with the actions among them.
    return best[0], max(best)


def predicts_better(
    rival: Ensemble, model: Ensemble, keen: bool = False, held: bool = False
) -> bool:
    """Whether it cuts a state's large error by more than chance would.

    History makes a policy harder to learn, so it must gain much, unless most is missed without it.
    If `keen`, as where safety rests on the model, less will do, also if it shows only later.
    If the rival is `held` already, the bar does not rise with the data.
    """
    for horizon in (1, max(rival.architecture.history, RECIPE.model.horizon))[: 1 + keen]:
        (theirs, count), (ours, _) = _unexplained(rival, horizon), _unexplained(model, horizon)
        gain = np.where(keen | (ours > 0.5), *RECIPE.model.rival_gains)
        cut = theirs < ours.clip(max=1) * np.exp(-gain - RECIPE.model.luck / math.sqrt(count))
        if (cut & (ours > _too_much(model, held))).any() and theirs.sum() < ours.sum():
            return True
    return False


def _too_much(plain: Ensemble, held: bool = False) -> float:
    steps = plain.data.steps
    return (
        RECIPE.model.unexplained + RECIPE.model.scant / steps
        if held or steps < RECIPE.model.plenty
        else RECIPE.model.unexplained_in_plenty
    )


def _unexplained(model: Ensemble, horizon: int) -> tuple[Float[np.ndarray, " state"], int]:
    """The share of each state's change that held-out predictions miss, and over how many steps.

    Hidden state spoils most steps, so the rare hard ones, such as impacts, are left out.
    """
    runs = free_runs(model, horizon)
    ends = runs.counted.sum(0) - 1, np.arange(len(runs.rows))
    errors, changes = (
        (runs.predicted[ends] - runs.real[ends]) ** 2,
        (runs.real[ends] - runs.first) ** 2,
    )
    usual = errors <= np.quantile(errors, 0.9, axis=0)
    floor = 0.01 * model.dynamics.change.cpu().numpy() ** 2 + 1e-12
    return errors.mean(0, where=usual) / (changes.mean(0, where=usual) + floor), len(errors)
