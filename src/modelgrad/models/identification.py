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
from modelgrad.models import search
from modelgrad.models.accuracy import free_runs
from modelgrad.models.dynamics import Architecture
from modelgrad.models.fitting import Fitter
from modelgrad.models.gains import stated_signs, step_responses
from modelgrad.models.model import Model, holders
from modelgrad.models.recurrent import Recurrent, radians
from modelgrad.models.sensitivity import Cell
from modelgrad.models.shooting import spread_rows
from modelgrad.models.subspace import Autoregression, first_guesses
from modelgrad.models.trials import BATCH, Bench, Spans
from modelgrad.progress import progress
from modelgrad.settings import FitSettings

SHORTEST_HORIZON, LONGEST_HORIZON = 32, 2000
SHORTEST_HISTORY, LONGEST_HISTORY = 10, 32
# Free runs last this many of the slowest time constant, or of the time that an error takes to grow.
DECAYS, GROWTHS = 4.0, 2.0
# Hidden units for a short log, and for a long one.
NARROW, WIDE = 12, 24
# Adam's updates and their longest run, for the parts that Gauss-Newton steps do not fit.
ADAM_UPDATES, ADAM_HORIZON = 1500, 32


def identify(data: Trajectories, settings: FitSettings, random: Random) -> Model:
    """Choose the model's structure by held-out free runs, and fit every member."""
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
        min(data.steps // (2 * max(settings.members, 4)), 2 * spans.horizon, LONGEST_HORIZON), 1
    )
    replay = Replay(data, scaling, holders(len(data.states), settings.members, stretch))
    latents = [0] if settings.kind == "mlp" else range(0, 4 * size + 3, math.ceil(size / 2))
    width = settings.width or max(NARROW if data.steps < BATCH else WIDE, 2 * size)
    with progress("Fitting", 100, "% of the budget") as show:
        bench = Bench(replay, spans, signs, settings.updates, random.numpy, show)
        chosen = search.choose_cells(bench, families, latents, settings.members, width)

    history = search.shortest_history(bench, chosen) + max(chosen.cell.delays)
    latent = len(chosen.cell.stride) - size
    found = "rnn" if history or latent else "mlp"
    architecture = Architecture(
        kind=found if settings.kind == "auto" else settings.kind,
        members=settings.members,
        width=width,
        stretch=stretch,
        history=history,
        latent=latent,
        horizon=min(spans.horizon, ADAM_HORIZON),
        depth=1,
        delays=list(chosen.cell.delays),
        turning=turning,
        settling=int(np.median([_settling(cell, spans.reach) for cell in chosen.cells])),
    )
    model = _assembled(Model(data, architecture, random.weights), chosen.cells, replay)
    model.metrics, model.settings = bench.metrics, vars(settings)
    if model.reward_varies or model.terminates:
        _learn_outcomes(model, settings, random)
    if search.room_for_units(chosen.cell) < width - chosen.cell.width:
        model = _descended(model, settings, random)
    return model


def _spans(
    data: Trajectories, families: Sequence[Sequence[Autoregression]], observes: bool
) -> Spans:
    """How far to look back and ahead, from the slowest or the most unstable pole."""
    poles = [guess.poles for guess in families[0]]
    radius = float(np.median([abs(each).max() for each in poles]))
    integrators = max((abs(each - 1) * data.steps < DECAYS).sum() for each in poles)
    delay, longest = max(families[-1][0].delays), int(data.lengths.max()) - 1
    wanted = max(round(DECAYS / max(1 - radius, 1e-9)), SHORTEST_HORIZON) + delay
    horizon = max(min(wanted, LONGEST_HORIZON, data.steps // 4, longest), 1)
    reach = min(4 * horizon, longest)
    if radius > 1:
        reach = min(reach, max(round(GROWTHS / math.log(radius)), 4))
    history = min(max(horizon // 4, SHORTEST_HISTORY), LONGEST_HISTORY, longest // 4)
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


def _assembled(model: Model, cells: Sequence[Cell], replay: Replay) -> Model:
    assert isinstance(model.dynamics, Recurrent)
    model.dynamics.calibrate(replay, model.scaling, first=False)
    for member, cell in enumerate(cells):
        cell.write(model.dynamics, member)
    model.dynamics.noise.copy_(_sensor_noise(model, replay))
    return model


def _sensor_noise(model: Model, replay: Replay) -> Float[Tensor, " state"]:
    """Noise is at most the error of one step, and at most what a fourth difference leaves."""
    states = replay.window(spread_rows(replay, 3, 20_000), 3, 1).states
    rough = (states.diff(n=4, dim=0)[0].square().mean(0) / math.comb(8, 4)).sqrt()
    runs = free_runs(model, horizon=1)
    return torch.minimum(rough, rough.new_tensor(runs.error(runs.predicted)[0]))


def _learn_outcomes(model: Model, settings: FitSettings, random: Random) -> None:
    """Fit the reward and the ends beside a stand-in, so that the chosen cells stay as they are."""
    plain = replace(model.architecture, history=0, latent=0, horizon=1, delays=())
    fitter = Fitter(Model(model.data, plain, random.weights), random)
    updates = settings.updates or 2 * ADAM_UPDATES
    with progress("Fitting the reward", updates, "updates") as show:
        fitter.learn(updates, show)
    model.outcomes = fitter.model.outcomes.cpu()
    for point in fitter.model.metrics:
        model.metrics.append({n: v for n, v in point.items() if not n.startswith("state")})


def _descended(model: Model, settings: FitSettings, random: Random) -> Model:
    """Go on with Adam where Gauss-Newton steps cost too much, and keep the result if it helped."""
    fitter = Fitter(model.snapshot(), random, batch=8, rate=2e-3)
    updates = settings.updates or ADAM_UPDATES
    with progress("Fitting the wide cell", updates, "updates") as show:
        fitter.learn(updates, show)
    trained = fitter.model.snapshot()

    def faults(candidate: Model) -> tuple[int, float]:
        runs = free_runs(candidate)
        errors = np.log(runs.error(runs.predicted) + 1e-9).mean()
        return len(step_responses(candidate).against_signs) if settings.signs else 0, errors

    return min(model, trained, key=faults)
