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

from modelgrad.models.sensitivity import Cell
from modelgrad.models.subspace import Autoregression
from modelgrad.models.trials import MOST_WEIGHTS, Bench, Trial

# In the logarithm of the error: what a larger cell must gain, and what a simpler form may lose.
GAIN, AFFINE_CREDIT, INTEGRATOR_CREDIT, SETBACK = 0.03, 0.1, 0.7, 0.2
# The first penalty on the hidden layer's squared weights, over the number of rows.
PENALTY = 6.0
STEPS = 15
# The share of the budget by which each stage ends.
LINEAR, SCOUTING, PENALTIES, RESTARTS, POLISH = 0.15, 0.45, 0.55, 0.6, 0.85

Families = Sequence[Sequence[Autoregression]]


def choose_cells(
    bench: Bench, families: Families, latents: Sequence[int], members: int, width: int
) -> Trial:
    """A cell for each member, with one of these numbers of hidden numbers, and at most this wide.

    A family is the first guesses that share their dead times. On a long log, one member's stretches
    are enough to choose by, and the others join at the end with hidden units of their own.
    """
    orders = _linear_orders(bench, families, latents, members if bench.log_is_short else 1)
    linear = _integrating(bench, _simplest(chain(*orders)), slack=0.1)
    width = min(width, room_for_units(linear.cell))
    if width >= 2:
        narrow = width if bench.log_is_short else width * 2 // 3
        bent = _scouted(bench, orders, narrow, len(linear.cell.radians) + latents[-1])
        if bent.score < linear.score - GAIN:
            return _polished(bench, _restarted(bench, bent), members, width)
    return _polished(bench, linear, members, 0)


def room_for_units(cell: Cell) -> int:
    """How many more hidden units Gauss-Newton steps could fit."""
    return (MOST_WEIGHTS - len(cell.weights)) // sum(cell.parts[1].shape)


def shortest_history(bench: Bench, trial: Trial) -> int:
    """The fewest rows from which the observer predicts as well as from all."""
    longest, score = bench.spans.history, bench.held_out(trial.cells)
    for history in (0, longest // 4, longest // 2):
        if bench.held_out(trial.cells, history) < score + 0.005:
            return history
    return longest


def _best(trials: Iterable[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.score)


def _simplest(
    trials: Iterable[Trial], charge: float = GAIN, affine: float = AFFINE_CREDIT
) -> Trial:
    """The best, once size is charged for, and forms that carry over to new inputs are credited."""

    def charged(trial: Trial) -> float:
        cell = trial.cell
        credit = INTEGRATOR_CREDIT * (cell.reads == 0).sum() + affine * cell.is_affine
        return trial.score + charge * len(cell.reads) - credit

    return min(trials, key=charged)


def _linear_orders(
    bench: Bench, families: Families, latents: Sequence[int], scouts: int
) -> list[list[Trial]]:
    """A linear cell for each family at each order, until two orders in a row bring nothing."""
    orders: list[list[Trial]] = []
    for latent in latents:
        rivals = []
        for place, family in enumerate(families):
            starts = [guess.cell(latent) for guess in family]
            if orders:
                starts.append(_grown(bench, orders[-1][place].cell, len(starts[0].stride), 0.2))
            fitted = [_lengthened(bench, [start], 0.0, steps=6).cell for start in starts]
            cell = min(fitted, key=lambda each: bench.seen(0, each))
            rivals.append(_with_best_delays(bench, bench.trial([cell] * scouts, STEPS), LINEAR))
        orders.append(rivals)
        if _simplest(chain(*orders)) not in chain(*orders[-2:]) or bench.spent > LINEAR:
            break
    return orders


def _scouted(bench: Bench, orders: Sequence[Sequence[Trial]], width: int, largest: int) -> Trial:
    """The best cell with a hidden layer, and with a core of at most `largest` numbers.

    A linear cell's error hides what its order lacks, so the orders are tried anew, from the lowest.
    """
    lean = _simplest(chain(*orders), charge=0.3)
    untried = [order for order in orders if _best(order).score < lean.score + 1]
    trials: list[Trial] = []
    while not trials or bench.spent < SCOUTING:
        leader = _simplest(trials) if trials else None
        for start in _starts(bench, untried.pop(0)) if untried else []:
            # Where an integrator leads, a cell that reads the level could win only by rote.
            by_rote = trials and start.cell.reads.min() > _simplest(trials).cell.reads.min()
            if not trials or (bench.spent < SCOUTING and not by_rote):
                trials.append(_bent(bench, start, width, _simplest(trials) if trials else None))
        if leader and (core := len(leader.cell.stride) + 1) <= largest:
            cells = [_grown(bench, cell, core, 0.5) for cell in leader.cells]
            trials.append(bench.trial(cells, STEPS, PENALTY))
        if _simplest(trials) is leader and lean not in chain(*untried):
            break
    return _with_best_penalty(bench, _simplest(trials))


def _bent(bench: Bench, start: Trial, width: int, leader: Trial | None) -> Trial:
    """A linear cell with a hidden layer that reads the inputs, or one that does not.

    The leader's way comes first, and the other only if that makes a new leader.
    """
    trials = []
    for affine in (False, True) if leader and not leader.cell.is_affine else (True, False):
        cells = [(c.affine() if affine else c).widened(width, bench.random) for c in start.cells]
        trials.append(_lengthened(bench, cells, PENALTY))
        if leader and _simplest([leader, trials[0]]) is leader:
            break
    # An integrator adds up whatever error a new kind of input brings.
    credit = AFFINE_CREDIT if start.cell.reads.all() else 2 * INTEGRATOR_CREDIT
    return _with_best_delays(bench, _simplest(trials, affine=credit), SCOUTING)


def _starts(bench: Bench, order: Sequence[Trial]) -> list[Trial]:
    """The linear cells of one order that deserve a hidden layer."""
    best = _best(order)
    rivals = [each for each in order if each.score < best.score + 0.2]
    rivals = [each for each in rivals if each.cell.delays != best.cell.delays]
    return list(dict.fromkeys([_integrating(bench, best, slack=INTEGRATOR_CREDIT), best, *rivals]))


def _integrating(bench: Bench, trial: Trial, slack: float) -> Trial:
    """Make a linear cell blind to each state's level, where that loses less than `slack`."""
    for state in np.flatnonzero(trial.cell.reads[: len(trial.cell.radians)]).tolist():
        if (trial.cell.reads == 0).sum() < bench.spans.integrators and bench.spent < SCOUTING:
            blind = _lengthened(bench, [cell.integrating(state) for cell in trial.cells], 0.0)
            trial = blind if blind.score < trial.score + slack else trial
    return trial


def _with_best_delays(bench: Bench, trial: Trial, until: float) -> Trial:
    """Move each dead time in shrinking steps. A longer one must earn its place."""

    def fitted(cell: Cell) -> tuple[float, Cell]:
        cell = bench.fit(cell, 0, bench.batch(cell.delays, even=True), 6, trial.penalty)
        return bench.seen(0, cell) + 0.002 * math.sqrt(sum(cell.delays)), cell

    given = trial.cell.delays
    if not any(given) or bench.spent > until:
        return trial
    score, cell = fitted(trial.cell)
    for column in np.flatnonzero(given):
        step = math.ceil(given[column] / 4)
        while step and bench.spent < until:
            for delay in (cell.delays[column] - step, cell.delays[column] + step):
                delays = (*cell.delays[:column], delay, *cell.delays[column + 1 :])
                possible = 0 <= delay <= bench.spans.delay
                if possible and (moved := fitted(replace(cell, delays=delays)))[0] < score:
                    score, cell = moved
                    break
            else:
                step //= 2
    if cell.delays == given:
        return trial
    cells = [cell, *(replace(each, delays=cell.delays) for each in trial.cells[1:])]
    return _best([trial, bench.trial(cells, STEPS, trial.penalty)])


def _with_best_penalty(bench: Bench, trial: Trial) -> Trial:
    """The highest penalty that predicts about as well as any. Lower ones are tried first.

    An integrator adds up the error of every needless bend, so smoothness may cost it more.
    """
    trials, slack = [trial], GAIN if trial.cell.reads.all() else INTEGRATOR_CREDIT / 2
    for factor in (1 / 5, 5):
        path = [trial]
        while len(path) < 4 and bench.spent < PENALTIES:
            path.append(bench.trial(path[-1].cells, STEPS, path[-1].penalty * factor))
            if _best(path).score < min(each.score for each in path[-2:]) - slack:
                break
        trials += path
        if _best(path).score < trial.score - 2 * slack:
            break
    good = (each for each in trials if each.score <= _best(trials).score + slack)
    return max(good, key=lambda each: each.penalty)


def _restarted(bench: Bench, trial: Trial) -> Trial:
    """Draw the hidden layer anew a few times. Each member keeps the best fit to its own rows."""
    cells = list(trial.cells)
    plain = _lengthened(bench, [cell.narrowed() for cell in cells], 0.0).cells
    for _ in range(3):
        if bench.spent > RESTARTS:
            break
        fresh = [cell.widened(trial.cell.width, bench.random) for cell in plain]
        for member, cell in enumerate(_lengthened(bench, fresh, trial.penalty).cells):
            cells[member] = min(cells[member], cell, key=partial(bench.seen, member))
    return bench.judged(cells, trial.penalty)


def _polished(bench: Bench, trial: Trial, members: int, width: int) -> Trial:
    """A cell for every member, fitted to large batches of long runs while that helps it."""
    cells = [trial.cells[m % len(trial.cells)].widened(width, bench.random) for m in range(members)]
    scores = np.array([bench.seen(*each) for each in enumerate(cells)])
    rounds = [(2, bench.spans.horizon), *[(4, bench.spans.reach)] * 4]
    for turn, (size, horizon) in enumerate(rounds):
        before, shots = scores.mean(), bench.batch(trial.cell.delays, size, horizon)
        for member, cell in enumerate(cells):
            fitted = bench.fit(cell, member, shots, STEPS if bench.spent < 1 else 2, trial.penalty)
            # More rows and longer runs are the better guide, unless the fit has plainly gone wrong.
            if (score := bench.seen(member, fitted)) < scores[member] + SETBACK:
                cells[member], scores[member] = fitted, score
        trial = bench.judged(list(cells), trial.penalty)
        if bench.spent > 1 or (turn and (bench.spent > POLISH or scores.mean() > before - 0.01)):
            break
    return trial


def _lengthened(bench: Bench, cells: Sequence[Cell], penalty: float, steps: int = STEPS) -> Trial:
    """Short runs first: they have fewer false minima."""
    for horizon in (bench.spans.horizon // 64, bench.spans.horizon // 8):
        if horizon >= 4:
            shots = bench.batch(cells[0].delays, horizon=horizon)
            cells = [bench.fit(cell, m, shots, steps, penalty) for m, cell in enumerate(cells)]
    return bench.trial(cells, steps, penalty)


def _grown(bench: Bench, cell: Cell, core: int, pace: float) -> Cell:
    while len(cell.stride) < core:
        cell = cell.grown(pace, bench.random)
    return cell
