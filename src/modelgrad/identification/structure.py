"""Choosing a cell for a log by held-out free runs: its order, dead times, integrators and bends.

Linear cells come first, since they cost little. A hidden layer then starts from each of the better
ones, and is kept only if it predicts better than they do.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from modelgrad.identification.budget import room_for_units
from modelgrad.identification.sensitivity import Cell
from modelgrad.identification.subspace import Guesses
from modelgrad.identification.validation import Candidate, CrossValidation
from modelgrad.recipe import RECIPE

LINEAR, NONLINEAR, PENALTIES, RESTARTS, POLISH = RECIPE.log.stages


def choose_cells(
    validation: CrossValidation,
    families: Guesses,
    latents: Sequence[int],
    members: int,
    width: int,
) -> Candidate:
    """A cell for each member, with one of these numbers of hidden numbers, and at most this wide.

    A family is the first guesses that share their dead times. On a long log, one member's stretches
    are enough to choose by, and the others join at the end with hidden units of their own.
    """
    orders = _linear_orders(
        validation, families, latents, members if validation.log_is_short else 1
    )
    linear = _integrating(validation, _simplest(chain(*orders)), slack=0.1)
    width = min(width, room_for_units(linear.cell))
    if width < 2:
        return linear
    narrow = width if validation.log_is_short else width * 2 // 3
    tried = _nonlinear(validation, orders, narrow, len(linear.cell.radians) + latents[-1])
    best = _with_best_penalty(validation, _simplest(tried))
    if best.score < linear.score - RECIPE.log.gain:
        best = _averaged(validation, _restarted(validation, best), tried)
    else:
        best = linear
    return _with_friction(validation, best, _simplest(chain(*orders), charge=0.3))


def _averaged(
    validation: CrossValidation, best: Candidate, tried: Sequence[Candidate]
) -> Candidate:
    """A short log chooses an order by chance, so every other member takes the next best one."""

    def form(cell: Cell) -> tuple:
        return cell.delays, cell.is_affine, cell.reads.min()

    others = [
        each
        for each in tried
        if form(each.cell) == form(best.cell) and len(each.cell.reads) != len(best.cell.reads)
    ]
    if len(best.cells) == 1 or not others:
        return best
    other = _best(
        [_best(others), validation.candidate(_best(others).cells, RECIPE.log.steps, best.penalty)]
    )
    if other.score > best.score + 2 * RECIPE.log.setback:
        return best
    core = max(len(best.cell.reads), len(other.cell.reads))
    cells = [(best, other)[m % 2].cells[m] for m in range(len(best.cells))]
    return replace(best, cells=[cell.grown_to(core, 0.5, validation.random) for cell in cells])


def _with_friction(validation: CrossValidation, best: Candidate, lean: Candidate) -> Candidate:
    """A lean linear cell with dry friction, where that does as well as the best.

    An integrator adds up the errors of a hidden layer under new inputs, so there it may do worse.
    """
    if len(lean.cell.reads) == len(lean.cell.radians) or validation.budget.spent > POLISH:
        return best  # a speed is a hidden number, and there is none
    cells = _integrating(validation, lean, RECIPE.log.integrator_credit).cells
    rubbing = _lengthened(validation, [cell.rubbing() for cell in cells], RECIPE.log.penalty / 20)
    slack = RECIPE.log.integrator_credit * (best.cell.width > 0 and not rubbing.cell.reads.all())
    return rubbing if rubbing.score < best.score + (slack or -RECIPE.log.setback) else best


def shortest_history(validation: CrossValidation, candidate: Candidate) -> int:
    """The fewest rows from which the observer predicts as well as from all."""
    longest, score = validation.spans.history, validation.held_out(candidate.cells)
    for history in (0, longest // 4, longest // 2):
        if validation.held_out(candidate.cells, history) < score + 0.005:
            return history
    return longest


def _best(candidates: Iterable[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.score)


def _simplest(
    candidates: Iterable[Candidate],
    charge: float = RECIPE.log.gain,
    affine: float = RECIPE.log.affine_credit,
) -> Candidate:
    """The best, once size is charged for, and forms that carry over to new inputs are credited."""

    def charged(candidate: Candidate) -> float:
        cell = candidate.cell
        credit = RECIPE.log.integrator_credit * (cell.reads == 0).sum() + affine * cell.is_affine
        return candidate.score + charge * len(cell.reads) - credit

    return min(candidates, key=charged)


def _linear_orders(
    validation: CrossValidation, families: Guesses, latents: Sequence[int], members: int
) -> list[list[Candidate]]:
    """A linear cell for each family at each order, until two orders in a row bring nothing."""
    orders: list[list[Candidate]] = []
    for latent in latents:
        rivals = []
        for place, family in enumerate(families):
            starts = [guess.cell(latent) for guess in family]
            if orders:
                starts.append(
                    orders[-1][place].cell.grown_to(len(starts[0].stride), 0.2, validation.random)
                )
            fitted = [_lengthened(validation, [start], 0.0, steps=6).cell for start in starts]
            cell = min(fitted, key=lambda each: validation.seen(0, each))
            rivals.append(
                _with_best_delays(
                    validation, validation.candidate([cell] * members, RECIPE.log.steps), LINEAR
                )
            )
        orders.append(rivals)
        if _simplest(chain(*orders)) not in chain(*orders[-2:]) or validation.budget.spent > LINEAR:
            break
    return orders


def _nonlinear(
    validation: CrossValidation, orders: Sequence[Sequence[Candidate]], width: int, largest: int
) -> list[Candidate]:
    """Cells with a hidden layer, and with a core of at most `largest` numbers.

    A linear cell's error hides what its order lacks, so the orders are tried anew, from the lowest.
    """
    lean = _simplest(chain(*orders), charge=0.3)
    untried = [order for order in orders if _best(order).score < lean.score + 1]
    candidates: list[Candidate] = []
    while not candidates or validation.budget.spent < NONLINEAR:
        leader = _simplest(candidates) if candidates else None
        for start in _starts(validation, untried.pop(0)) if untried else []:
            # Where an integrator leads, a cell that reads the level could win only by rote.
            by_rote = candidates and start.cell.reads.min() > _simplest(candidates).cell.reads.min()
            if not candidates or (validation.budget.spent < NONLINEAR and not by_rote):
                candidates.append(
                    _with_hidden_layer(
                        validation, start, width, _simplest(candidates) if candidates else None
                    )
                )
        if leader and (core := len(leader.cell.stride) + 1) <= largest:
            cells = [cell.grown_to(core, 0.5, validation.random) for cell in leader.cells]
            candidates.append(validation.candidate(cells, RECIPE.log.steps, RECIPE.log.penalty))
        if _simplest(candidates) is leader and lean not in chain(*untried):
            break
    return candidates


def _with_hidden_layer(
    validation: CrossValidation, start: Candidate, width: int, leader: Candidate | None
) -> Candidate:
    """A linear cell with a hidden layer that reads the inputs, or one that does not.

    The leader's way comes first, and the other only if that makes a new leader.
    """
    candidates = []
    for affine in (False, True) if leader and not leader.cell.is_affine else (True, False):
        cells = [
            (c.affine() if affine else c).widened(width, validation.random) for c in start.cells
        ]
        candidates.append(_lengthened(validation, cells, RECIPE.log.penalty))
        if leader and _simplest([leader, candidates[0]]) is leader:
            break
    # An integrator adds up whatever error a new kind of input brings.
    credit = (
        RECIPE.log.affine_credit if start.cell.reads.all() else 2 * RECIPE.log.integrator_credit
    )
    return _with_best_delays(validation, _simplest(candidates, affine=credit), NONLINEAR)


def _starts(validation: CrossValidation, order: Sequence[Candidate]) -> list[Candidate]:
    """The linear cells of one order that deserve a hidden layer."""
    best = _best(order)
    rivals = [each for each in order if each.score < best.score + 0.2]
    rivals = [each for each in rivals if each.cell.delays != best.cell.delays]
    return list(
        dict.fromkeys(
            [_integrating(validation, best, slack=RECIPE.log.integrator_credit), best, *rivals]
        )
    )


def _integrating(validation: CrossValidation, candidate: Candidate, slack: float) -> Candidate:
    """Make a linear cell blind to each state's level, where that loses less than `slack`."""
    for state in np.flatnonzero(candidate.cell.reads[: len(candidate.cell.radians)]).tolist():
        if (
            candidate.cell.reads == 0
        ).sum() < validation.spans.integrators and validation.budget.spent < NONLINEAR:
            blind = _lengthened(
                validation, [cell.integrating(state) for cell in candidate.cells], 0.0
            )
            candidate = blind if blind.score < candidate.score + slack else candidate
    return candidate


def _with_best_delays(validation: CrossValidation, candidate: Candidate, until: float) -> Candidate:
    """Move each dead time in shrinking steps. A longer one must earn its place."""

    def fitted(cell: Cell) -> tuple[float, Cell]:
        cell = validation.fit(
            cell, 0, validation.batch(cell.delays, even=True), 6, candidate.penalty
        )
        return validation.seen(0, cell) + 0.002 * math.sqrt(sum(cell.delays)), cell

    given = candidate.cell.delays
    if not any(given) or validation.budget.spent > until:
        return candidate
    score, cell = fitted(candidate.cell)
    for column in np.flatnonzero(given):
        step = math.ceil(given[column] / 4)
        while step and validation.budget.spent < until:
            for delay in (cell.delays[column] - step, cell.delays[column] + step):
                delays = (*cell.delays[:column], delay, *cell.delays[column + 1 :])
                possible = 0 <= delay <= validation.spans.delay
                if possible and (moved := fitted(replace(cell, delays=delays)))[0] < score:
                    score, cell = moved
                    break
            else:
                step //= 2
    if cell.delays == given:
        return candidate
    cells = [cell, *(replace(each, delays=cell.delays) for each in candidate.cells[1:])]
    return _best([candidate, validation.candidate(cells, RECIPE.log.steps, candidate.penalty)])


def _with_best_penalty(validation: CrossValidation, candidate: Candidate) -> Candidate:
    """The highest penalty that predicts about as well as any. Lower ones are tried first.

    An integrator adds up the error of every needless bend, so smoothness may cost it more.
    """
    candidates, slack = (
        [candidate],
        RECIPE.log.gain if candidate.cell.reads.all() else RECIPE.log.integrator_credit / 2,
    )
    for factor in (1 / 5, 5):
        path = [candidate]
        while len(path) < 4 and validation.budget.spent < PENALTIES:
            path.append(
                validation.candidate(path[-1].cells, RECIPE.log.steps, path[-1].penalty * factor)
            )
            if _best(path).score < min(each.score for each in path[-2:]) - slack:
                break
        candidates += path
        if _best(path).score < candidate.score - 2 * slack:
            break
    good = (each for each in candidates if each.score <= _best(candidates).score + slack)
    return max(good, key=lambda each: each.penalty)


def _restarted(validation: CrossValidation, candidate: Candidate) -> Candidate:
    """Draw the hidden layer anew a few times. Each member keeps the best fit to its own rows."""
    cells = list(candidate.cells)
    plain = _lengthened(validation, [cell.narrowed() for cell in cells], 0.0).cells
    for _ in range(3):
        if validation.budget.spent > RESTARTS:
            break
        fresh = [cell.widened(candidate.cell.width, validation.random) for cell in plain]
        for member, cell in enumerate(_lengthened(validation, fresh, candidate.penalty).cells):
            cells[member] = min(cells[member], cell, key=partial(validation.seen, member))
    return validation.judged(cells, candidate.penalty)


def polished(
    validation: CrossValidation, candidate: Candidate, members: int, width: int
) -> Candidate:
    """A cell for every member, fitted to large batches of long runs while that helps it."""
    cells = [
        candidate.cells[m % len(candidate.cells)].widened(width, validation.random)
        for m in range(members)
    ]
    scores = np.array([validation.seen(*each) for each in enumerate(cells)])
    rounds = [(2, validation.spans.horizon), *[(4, validation.spans.reach)] * 4]
    for turn, (size, horizon) in enumerate(rounds):
        before, segments = scores.mean(), validation.batch(candidate.cell.delays, size, horizon)
        for member, cell in enumerate(cells):
            fitted = validation.fit(
                cell,
                member,
                segments,
                RECIPE.log.steps if validation.budget.spent < 1 else 2,
                candidate.penalty,
            )
            # More rows and longer runs are the better guide, unless the fit has plainly gone wrong.
            if (score := validation.seen(member, fitted)) < scores[member] + RECIPE.log.setback:
                cells[member], scores[member] = fitted, score
        candidate = validation.judged(list(cells), candidate.penalty)
        if validation.budget.spent > 1 or (
            turn and (validation.budget.spent > POLISH or scores.mean() > before - 0.01)
        ):
            break
    return candidate


def _lengthened(
    validation: CrossValidation,
    cells: Sequence[Cell],
    penalty: float,
    steps: int = RECIPE.log.steps,
) -> Candidate:
    """Short runs first: they have fewer false minima."""
    for horizon in (validation.spans.horizon // 64, validation.spans.horizon // 8):
        if horizon >= 4:
            segments = validation.batch(cells[0].delays, horizon=horizon)
            cells = [
                validation.fit(cell, m, segments, steps, penalty) for m, cell in enumerate(cells)
            ]
    return validation.candidate(cells, steps, penalty)
