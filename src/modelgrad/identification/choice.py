"""Choosing between the two ways to fit a log, and the final fits of the chosen structure."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from modelgrad.data.replay import Replay
from modelgrad.data.scaling import Scaling
from modelgrad.identification import structure
from modelgrad.identification.budget import room_for_units
from modelgrad.identification.levenberg_marquardt import EXACT
from modelgrad.identification.prediction_error import (
    PredictionError,
    one_step_segments,
    residual_correlations,
)
from modelgrad.identification.sensitivity import Cell
from modelgrad.identification.shooting import RESERVED, Segments
from modelgrad.identification.subspace import Autoregression, Guesses
from modelgrad.identification.validation import Candidate, CrossValidation
from modelgrad.recipe import RECIPE

# A member that holds out no row.
NOBODY = -3
# The first damping for a cell that already fits.
SLIGHT = 1e-7


class Choice(NamedTuple):
    candidate: Candidate
    # The prediction-error fit that its cells came from, or None if they were fitted to free runs.
    predictor: Cell | None = None
    actions_matter: bool = True
    runaway: int = 0


def choose(
    validation: CrossValidation,
    one_step: PredictionError | None,
    feedback: bool,
    families: Guesses,
    latents: Sequence[int],
    members: int,
    width: int,
) -> Choice:
    """The prediction-error fit is the best there is where its structure is right. Where none is, a
    fit to free runs spends the weights on what lasts, but feedback can mislead it."""
    search, recipe = (
        partial(structure.choose_cells, validation, families, latents, members, width),
        RECIPE.log,
    )
    if one_step is None or room_for_units(families[0][0].cell(0)) < 0:
        return Choice(search())
    best = one_step.search(families, latents, width)
    segments, count = one_step.segments(best.cell.delays), members if validation.log_is_short else 1
    cells = [
        _starting(validation, m, _refitted(validation, best.cell, m, segments, best.penalty))
        for m in range(count)
    ]
    choice = Choice(
        validation.judged(cells, best.penalty), best.cell, one_step.actions_matter(best)
    )

    noise = np.log((segments.errors(best.cell)[segments.valid] ** 2).mean(0) + EXACT**2).mean() / 2
    floor, left = noise + math.log(recipe.above_noise), validation.unexplained(cells)
    # Under feedback, free runs can take an unstable rig for a stable one.
    if feedback and (runaway := validation.runaway(best.cell)):
        return choice._replace(runaway=runaway)
    integrates = not best.cell.reads.all()
    # With no load to mislead it, a long log has the rows to polish a hidden layer on free runs.
    polishing = (
        not (integrates or validation.log_is_short) and best.cell.width > best.cell.frictions
    )
    # An integrator adds up even the errors of a right model.
    enough = validation.held_out(cells) < floor + integrates
    if (enough and not polishing) or (feedback and best.cell.loads) or not choice.actions_matter:
        return choice
    rival = validation.candidate([cell.unloaded() for cell in cells], recipe.steps, best.penalty)
    if (
        validation.held_out(rival.cells) > floor
        and validation.unexplained(rival.cells) > recipe.negligible
        and (found := search()).score < rival.score - recipe.affine_credit
    ):
        rival = found
    # A hidden layer that one-step errors chose has seen the held-out rows, and gets no benefit of
    # the doubt.
    share = recipe.free_run_shares[bool(best.cell.loads) or not best.cell.width]
    bar = min(left * (1 if polishing else share), recipe.unexplained if feedback else math.inf)
    # Free runs hardly see a dead time, and a controller that is made without it swings.
    actions = len(validation.replay.data.signals.actions)
    hasty = feedback and (np.subtract(best.cell.delays, rival.cell.delays)[:actions] > 1).any()
    return Choice(rival) if validation.unexplained(rival.cells) < bar and not hasty else choice


class Fitted(NamedTuple):
    members: Sequence[Cell]
    rivals: Sequence[Cell]
    residuals: Float[np.ndarray, "lag state source"]
    # The deviation of each load's steps.
    drift: Float[np.ndarray, " core"]


def fit_members(final: CrossValidation, choice: Choice, members: int, width: int) -> Fitted:
    """Fit each member to all but its own rows, and rivals to data that might as well have been."""
    chosen, by_free_runs = choice.candidate, choice.predictor is None
    cell, penalty, random = choice.predictor or chosen.cell, chosen.penalty, final.random
    one_step = segments = one_step_segments(final.replay, final.spans, cell.delays)
    if room_for_units(cell) < 0:
        cells = _regressed(final.replay, cell, members)
        return Fitted(cells, cells * 2, residual_correlations(cell, one_step), 0 * cell.stride)
    if by_free_runs:
        cells = [
            *structure.polished(final, chosen, members, width * (cell.width > cell.frictions)).cells
        ]
        segments = final.batch(cell.delays, 2)
        predictor = final.fit(
            cells[0], NOBODY, one_step, RECIPE.log.steps, penalty, observer_only=True
        )
        centres = cells
    else:
        predictor = _refitted(final, cell, NOBODY, segments, penalty)
        cells = [
            _refitted(final, predictor if m else cell, m, segments, penalty) for m in range(members)
        ]
        cells, centres = (
            [_starting(final, *each) for each in enumerate(cells)],
            [predictor] * members,
        )
    rivals = []
    for centre in centres:
        # The wild bootstrap. Errors of free runs hang together, so neighbours share a sign.
        runs, kept, _ = segments.real.shape
        signs = random.choice([-1, 1], (runs, kept, 1))
        signs = signs if segments.one_step else signs[np.arange(runs) * min(runs, 12) // runs, :1]
        shift = RECIPE.log.doubt * signs * np.nan_to_num(segments.errors(centre))
        for side in (1, -1):
            rival = final.fit(
                centre,
                NOBODY,
                replace(segments, real=segments.real + side * shift),
                5,
                penalty,
                damping=SLIGHT,
            )
            rivals.append(rival if by_free_runs else _starting(final, NOBODY, rival))
    surprises = (one_step.errors(predictor) * one_step.valid[..., None]).reshape(
        -1, len(cell.radians)
    )
    moves = surprises / cell.stride[: len(cell.radians)] @ predictor.parts[0] * cell.stride
    drift = moves.std(0) * np.isin(range(len(cell.stride)), cell.loads)
    return Fitted(cells, rivals, residual_correlations(predictor, one_step), drift)


def _refitted(
    validation: CrossValidation, cell: Cell, member: int, segments: Segments, penalty: float
) -> Cell:
    return validation.fit(cell, member, segments, RECIPE.log.steps, penalty, damping=SLIGHT)


def _starting(validation: CrossValidation, member: int, cell: Cell) -> Cell:
    """With an observer that finds its way in a short history, where the best one may take long."""
    segments = validation.batch(cell.delays, horizon=min(validation.spans.horizon, 12), even=True)
    return validation.fit(cell, member, segments, 8, 0.0, observer_only=True)


def _regressed(replay: Replay, cell: Cell, members: int) -> list[Cell]:
    """For a cell too large to refine: each member's own regression, on its own rows."""
    cells = []
    for member in range(members):
        own = Replay(
            replay.data, Scaling.of(replay.data), np.where(replay.holders == member, RESERVED, -1)
        )
        latent = len(cell.stride) - len(cell.radians)
        cells.append(Autoregression(own, cell.radians, cell.delays, cell.lags).cell(latent))
    return cells
