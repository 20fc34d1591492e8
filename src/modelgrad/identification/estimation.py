"""Fitting a model to a log from a rig."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.compute.runtime import Random
from modelgrad.data.replay import Replay
from modelgrad.data.scaling import Scaling
from modelgrad.data.trajectories import Trajectories
from modelgrad.identification import structure
from modelgrad.identification.levenberg_marquardt import Signs
from modelgrad.identification.sensitivity import Cell
from modelgrad.identification.subspace import Autoregression, first_guesses
from modelgrad.identification.validation import CrossValidation, Spans
from modelgrad.models.dynamics import Architecture
from modelgrad.models.ensemble import Ensemble, holders
from modelgrad.models.fitting import Fitter
from modelgrad.models.free_run import free_runs
from modelgrad.models.recurrent import Recurrent, radians
from modelgrad.models.responses import standard_responses, stated_signs
from modelgrad.progress import progress
from modelgrad.recipe import RECIPE
from modelgrad.settings import FitSettings


def identify(
    data: Trajectories, settings: FitSettings, random: Random
) -> tuple[Ensemble, list[dict]]:
    """Choose the structure by held-out free runs, and fit every member. Gives the metrics too."""
    signals, scaling, size = data.signals, Scaling.of(data), len(data.signals.states)
    signs = stated_signs(signals, settings.signs)
    periods = [signals.angles.get(name, math.inf) for name in signals.states]
    turning = np.flatnonzero(np.ptp(data.states, axis=0) > periods).tolist()
    observes = settings.kind in ("auto", "rnn")
    families = first_guesses(
        Replay(data, scaling, np.full(len(data.states), -1)),
        radians(signals, scaling, turning),
        with_delays=observes,
    )
    spans = _spans(data, families, observes)
    stretch = max(
        min(data.steps // (2 * max(settings.members, 4)), 2 * spans.horizon, RECIPE.log.horizon[1]),
        1,
    )
    replay = Replay(data, scaling, holders(len(data.states), settings.members, stretch))
    latents = [0] if settings.kind == "mlp" else range(0, 4 * size + 3, math.ceil(size / 2))
    width = settings.width or max(
        RECIPE.log.width[0] if data.steps < RECIPE.log.batch else RECIPE.log.width[1], 2 * size
    )
    with progress("Fitting", 100, "% of the budget") as show:
        validation = CrossValidation(replay, spans, signs, settings.updates, random.numpy, show)
        chosen = structure.choose_cells(validation, families, latents, settings.members, width)

    history = structure.shortest_history(validation, chosen) + max(chosen.cell.delays)
    latent = len(chosen.cell.stride) - size
    found = "rnn" if history or latent else "mlp"
    architecture = Architecture(
        kind=found if settings.kind == "auto" else settings.kind,
        members=settings.members,
        width=width,
        stretch=stretch,
        history=history,
        latent=latent,
        horizon=min(spans.horizon, RECIPE.log.adam_horizon),
        depth=1,
        delays=list(chosen.cell.delays),
        turning=turning,
        settling=int(np.median([_settling(cell, spans.reach) for cell in chosen.cells])),
    )
    dynamics, metrics = Recurrent(signals, architecture, random.weights), validation.metrics
    model = _assembled(Ensemble(data, dynamics, random.weights), chosen.cells, replay)
    if model.reward_varies or model.terminates:
        metrics += _learn_outcomes(model, settings, random)
    if structure.room_for_units(chosen.cell) < width - chosen.cell.width:
        fitter = Fitter(model.snapshot(), random, metrics, batch=8, rate=2e-3)
        if _adam_helps(fitter, model, settings.updates or RECIPE.log.adam_updates, signs):
            return fitter.model, fitter.metrics
    return model, metrics


def _spans(
    data: Trajectories, families: Sequence[Sequence[Autoregression]], observes: bool
) -> Spans:
    """How far to look back and ahead, from the slowest or the most unstable pole."""
    poles = [guess.poles for guess in families[0]]
    radius = float(np.median([abs(each).max() for each in poles]))
    integrators = max((abs(each - 1) * data.steps < RECIPE.log.decays).sum() for each in poles)
    delay, longest = max(families[-1][0].delays), int(data.lengths.max()) - 1
    wanted = max(round(RECIPE.log.decays / max(1 - radius, 1e-9)), RECIPE.log.horizon[0]) + delay
    horizon = max(min(wanted, RECIPE.log.horizon[1], data.steps // 4, longest), 1)
    reach = min(4 * horizon, longest)
    if radius > 1:
        reach = min(reach, max(round(RECIPE.log.growths / math.log(radius)), 4))
    history = min(max(horizon // 4, RECIPE.log.history[0]), RECIPE.log.history[1], longest // 4)
    return Spans(
        history * observes, math.ceil(1.5 * delay), min(horizon, reach), reach, int(integrators)
    )


def _settling(cell: Cell, reach: int) -> int:
    """Rows until the step responses, or an integrator's slopes, stay within 5% of their ends."""
    size, inputs = len(cell.radians), len(cell.delays)
    arrived = np.repeat(np.eye(inputs + 1, inputs)[:, None] / 2, 2 * reach, 1)
    opening = np.zeros(inputs + 1, int)
    runs = cell.run(np.zeros((inputs + 1, 1, size)), arrived, opening, np.arange(2 * reach))
    responses = runs[:-1] - runs[-1]
    responses = np.where(cell.reads[:size], responses, np.diff(responses, axis=1, prepend=0))
    away = abs(responses - responses[:, -1:]).max(0) > 0.05 * abs(responses).max((0, 1))
    return int(min(np.flatnonzero(away.any(1)).max(initial=0) + 2, reach) + max(cell.delays))


def _assembled(model: Ensemble, cells: Sequence[Cell], replay: Replay) -> Ensemble:
    assert isinstance(model.dynamics, Recurrent)
    model.dynamics.calibrate(replay, model.scaling, first=False)
    for member, cell in enumerate(cells):
        cell.write(model.dynamics, member)
    model.dynamics.noise.copy_(_sensor_noise(model, replay))
    return model


def _sensor_noise(model: Ensemble, replay: Replay) -> Float[Tensor, " state"]:
    """Noise is at most the error of one step, and at most what a fourth difference leaves."""
    states = replay.window(replay.spread_rows(3, 20_000), 3, 1).states
    rough = (states.diff(n=4, dim=0)[0].square().mean(0) / math.comb(8, 4)).sqrt()
    runs = free_runs(model, horizon=1)
    return torch.minimum(rough, rough.new_tensor(runs.error(runs.predicted)[0]))


def _learn_outcomes(model: Ensemble, settings: FitSettings, random: Random) -> list[dict]:
    """Fit the reward and the ends beside a stand-in, so that the chosen cells stay as they are."""
    plain = replace(model.architecture, history=0, latent=0, horizon=1, delays=())
    stand_in = Recurrent(model.signals, plain, random.weights)
    fitter = Fitter(Ensemble(model.data, stand_in, random.weights), random)
    updates = settings.updates or 2 * RECIPE.log.adam_updates
    with progress("Fitting the reward", updates, "updates") as show:
        fitter.learn(updates, show)
    model.outcomes = fitter.model.outcomes.cpu()
    return [{n: v for n, v in p.items() if not n.startswith("state")} for p in fitter.metrics]


def _adam_helps(fitter: Fitter, model: Ensemble, updates: int, signs: Signs) -> bool:
    """Go on with Adam where Gauss-Newton steps cost too much."""
    with progress("Fitting the wide cell", updates, "updates") as show:
        fitter.learn(updates, show)

    def faults(each: Ensemble) -> tuple[int, float]:
        runs, ends = free_runs(each), standard_responses(each)[:, -1] if signs else np.empty(0)
        wrong = sum((sign * ends[:, *pair]).min() < 0 for pair, sign in signs.items())
        return wrong, np.log(runs.error(runs.predicted) + 1e-9).mean()

    return faults(fitter.model.snapshot()) < faults(model)
