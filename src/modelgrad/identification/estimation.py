"""Fitting a model to a log from a rig."""

import math
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float

from modelgrad.compute.runtime import Random
from modelgrad.data.replay import Replay
from modelgrad.data.scaling import Scaling
from modelgrad.data.trajectories import Trajectories
from modelgrad.identification import structure
from modelgrad.identification.budget import Budget, room_for_units
from modelgrad.identification.choice import choose, fit_members
from modelgrad.identification.informativity import under_feedback
from modelgrad.identification.levenberg_marquardt import Signs
from modelgrad.identification.prediction_error import PredictionError
from modelgrad.identification.shooting import RESERVED
from modelgrad.identification.subspace import Guesses, first_guesses
from modelgrad.identification.validation import CrossValidation, Spans
from modelgrad.models.dynamics import Architecture
from modelgrad.models.ensemble import Ensemble, holders
from modelgrad.models.fitting import Fitter
from modelgrad.models.free_run import free_runs, sensor_noise
from modelgrad.models.recurrent import Recurrent, radians
from modelgrad.models.responses import settling_time, standard_responses, stated_signs
from modelgrad.progress import progress
from modelgrad.recipe import RECIPE
from modelgrad.settings import FitSettings


def identify(
    data: Trajectories, settings: FitSettings, random: Random
) -> tuple[Ensemble, list[dict]]:
    """Choose the structure, and fit every member and its rivals. Gives the metrics too.

    The rows that member 0 holds out are reserved for the verdict, and inform no choice.
    """
    signals, scaling, size = data.signals, Scaling.of(data), len(data.signals.states)
    signs, members = stated_signs(signals, settings.signs), settings.members
    periods = [signals.angles.get(name, math.inf) for name in signals.states]
    turning = np.flatnonzero(np.ptp(data.states, axis=0) > periods).tolist()
    observes, rows = settings.kind in ("auto", "rnn"), len(data.states)
    stretch = min(max(data.steps // (2 * max(members, 4)), 1), RECIPE.log.stretch)
    folds = holders(rows, members, stretch)
    # While choosing, each member holds out the stretches before its own.
    choosing = np.where(folds == 0, RESERVED, holders(rows + stretch, members, stretch)[stretch:])
    replay, whole = Replay(data, scaling, choosing), Replay(data, scaling, folds)
    families = first_guesses(replay, radians(signals, scaling, turning), with_delays=observes)
    spans = _spans(data, families, observes)
    latents = [0] if settings.kind == "mlp" else range(0, 4 * size + 3, math.ceil(size / 2))
    width = settings.width or max(RECIPE.log.width[data.steps >= RECIPE.log.batch], 2 * size)
    with progress("Fitting", 100, "% of the budget") as show:
        budget = Budget(data.steps, signs, settings.updates)
        validation = CrossValidation(replay, spans, budget, random.numpy, show)
        final = CrossValidation(whole, spans, budget, random.numpy, show)
        quick = Budget(data.steps, signs, settings.updates, share=0.2)
        one_step = PredictionError(replay, spans, quick, random.numpy) if observes else None
        choice = choose(
            validation, one_step, under_feedback(data, scaling), families, latents, members, width
        )
        history = structure.shortest_history(validation, choice.candidate)
        fitted = fit_members(final, choice, members, width)

    cell = fitted.members[0]
    latent = len(cell.stride) - size
    history += max(cell.delays)
    too_wide = choice.predictor is None and room_for_units(cell) < width - cell.width
    found = "rnn" if history or latent else "mlp"
    architecture = Architecture(
        kind=found if settings.kind == "auto" else settings.kind,
        members=members,
        width=width,
        stretch=stretch,
        history=history,
        latent=latent,
        horizon=min(spans.horizon, RECIPE.log.adam_horizon),
        depth=int(too_wide or cell.width > cell.frictions),
        delays=list(cell.delays),
        turning=turning,
        frictions=cell.frictions,
        drift=fitted.drift.tolist(),
        actions_matter=choice.actions_matter,
        runaway=choice.runaway,
        rivals=len(fitted.rivals),
    )
    dynamics, metrics = Recurrent(signals, architecture, random.weights), validation.metrics
    model = Ensemble(data, dynamics, random.weights)
    for network, cells in ((dynamics, fitted.members), (model.rivals, fitted.rivals)):
        assert network
        network.calibrate(whole, scaling, first=False)
        for member, each in enumerate(cells):
            each.write(network, member)
        network.noise.copy_(sensor_noise(model, whole))
    model.residuals.copy_(torch.from_numpy(fitted.residuals))
    settling = _settling(model, cell.reads[:size], spans.reach)
    model.architecture = dynamics.architecture = replace(architecture, settling=settling)
    if model.reward_varies or model.terminates:
        metrics += _learn_outcomes(model, settings, random)
    if too_wide:
        fitter = Fitter(model.snapshot(), random, metrics, batch=8, rate=2e-3)
        if _adam_helps(fitter, model, settings.updates or RECIPE.log.adam_updates, signs):
            return fitter.model, fitter.metrics
    return model, metrics


def _spans(data: Trajectories, families: Guesses, observes: bool) -> Spans:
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
    warm_up = min(RECIPE.log.warm_up, int(np.median(np.repeat(data.lengths, data.lengths))) // 4)
    history, delay = history * observes, math.ceil(1.5 * delay)
    return Spans(history, delay, min(horizon, reach), reach, int(integrators), warm_up)


def _settling(model: Ensemble, reads: Float[np.ndarray, " state"], reach: int) -> int:
    """Rows until the step responses, or an integrator's slopes, stay within 5% of their ends."""
    delay = max(model.architecture.delays)
    responses = standard_responses(model, 2 * reach + delay).swapaxes(0, 1)
    responses = np.where(reads, responses, np.diff(responses, axis=0, prepend=0))
    band = 0.05 * abs(responses).max((0, 2), keepdims=True)
    times = settling_time(responses - responses[-1], band).max((1, 2))
    return int(np.clip(np.median(times), 2, reach + delay))


def _learn_outcomes(model: Ensemble, settings: FitSettings, random: Random) -> list[dict]:
    """Fit the reward and the ends beside a stand-in, so that the chosen cells stay as they are."""
    plain = replace(model.architecture, history=0, latent=0, horizon=1, delays=(), rivals=0)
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
        return int(wrong), np.log(runs.error(runs.predicted) + 1e-9).mean()

    return faults(fitter.model.snapshot()) < faults(model)
