"""Choosing a cell for a log by held-out free runs: its order, dead times, integrators and bends.

Linear cells come first, since they cost little. A hidden layer then starts from the best of them.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from modelgrad.models.sensitivity import Cell
from modelgrad.models.subspace import Autoregression
from modelgrad.models.trials import Bench, Trial

# What a larger structure must gain, and what an exact integrator may lose, in the held-out error.
GAIN, INTEGRATOR_SLACK = 0.03, 0.1
# The first penalty on the hidden layer's squared weights, over the number of rows.
PENALTY = 3.0
STEPS = 15
# The shares of the budget at which the linear search and the scouting stop.
LINEAR_SHARE, SCOUTING_SHARE, PENALTY_SHARE = 0.15, 0.45, 0.6


def best(trials: Iterable[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.score)


def simplest(trials: Sequence[Trial], slack: float = GAIN) -> Trial:
    """The best, once each hidden number is charged `slack` and each integrator is credited."""

    def charged(trial: Trial) -> float:
        cell = trial.cells[0]
        return trial.score + slack * len(cell.stride) - INTEGRATOR_SLACK * (1 - cell.reads).sum()

    return min(trials, key=charged)


def linear_trials(
    bench: Bench, families: Sequence[Sequence[Autoregression]], latents: Sequence[int], scouts: int
) -> list[list[Trial]]:
    """Linear cells of rising order, until more hidden numbers stop helping.

    A family is the first guesses that share their dead times. Each order has a cell for each family.
    """
    orders: list[list[Trial]] = []
    for latent in latents:
        rivals = []
        for place, family in enumerate(families):
            starts = [guess.cell(latent) for guess in family]
            if orders:
                starts.append(_grown(orders[-1][place].cells[0], len(starts[0].stride), 0.2, bench))
            rivals.append(_with_best_delays(bench, _linear(bench, starts, scouts)))
        orders.append(rivals)
        leader = simplest(sum(orders, []))
        if not any(leader in order for order in orders[-2:]) or bench.spent > LINEAR_SHARE:
            break
    return orders


def integrating(bench: Bench, trial: Trial, slack: float) -> Trial:
    """Make a linear cell blind to each state's level, where that loses less than `slack`."""
    for state in np.flatnonzero(trial.cells[0].reads[: len(trial.cells[0].radians)]):
        slowest = abs(trial.cells[0].poles - 1).min()
        if slowest * bench.horizon < 2 and bench.spent < SCOUTING_SHARE:
            blind = _lengthened(bench, [cell.integrating(state) for cell in trial.cells], 0.0)
            trial = blind if blind.score < trial.score + slack else trial
    return trial


def scout(bench: Bench, orders: Sequence[Sequence[Trial]], width: int, largest: int) -> Trial:
    """The best cell with a hidden layer, and a core of at most `largest` numbers.

    A linear cell's error hides what its order lacks, so the orders are tried anew, from the lowest.
    """
    linear = simplest(sum(map(list, orders), []), 0.3)
    orders = [order for order in orders if best(order).score < linear.score + 0.5]
    trials: list[Trial] = []
    while not trials or bench.spent < SCOUTING_SHARE:
        order, rivals = orders.pop(0) if orders else [], []
        starts = [each for each in order if each.score < best(order).score + 0.2]
        starts = list({each.cells[0].delays: each for each in starts}.values())
        if starts and (blind := integrating(bench, best(starts), 0.5)) not in starts:
            starts.append(blind)
        for start in starts:
            cells = [cell.widened(width, bench.random) for cell in start.cells]
            rivals.append(_with_best_delays(bench, _lengthened(bench, cells, PENALTY)))
        leader = simplest(trials) if trials else None
        if leader and (core := len(leader.cells[0].stride) + 1) <= largest:
            cells = [_grown(cell, core, 0.5, bench) for cell in leader.cells]
            rivals.append(bench.trial(cells, STEPS, PENALTY))
        trials += rivals
        if simplest(trials) is leader and not any(linear in order for order in orders):
            break
    return _with_best_penalty(bench, simplest(trials))


def ensemble(bench: Bench, trial: Trial, members: int, width: int) -> Trial:
    """A cell for every member, each polished on large batches of long runs while that helps it."""
    recruits = [trial.cells[member % len(trial.cells)] for member in range(members)]
    cells = [cell.widened(width, bench.random) for cell in recruits]
    # A copy of another member's cell must be fitted at least once, to its own rows.
    scores = [
        bench.score([cell], False, m) + (m >= len(trial.cells)) * 0.1
        for m, cell in enumerate(cells)
    ]
    for size, horizon in _polish(bench):
        before, shots = sum(scores), bench.batch(cells[0].delays, size, horizon)
        for member, cell in enumerate(cells):
            fitted = bench.fit(cell, member, shots, STEPS, trial.penalty)
            if (score := bench.score([fitted], False, member)) < scores[member]:
                cells[member], scores[member] = fitted, score
        trial = Trial(cells, bench.score(cells), trial.penalty)
        bench.on_trial(bench, trial)
        if bench.spent > 0.85 or (horizon == bench.reach and sum(scores) > before - 0.01 * members):
            break
    return trial


def _polish(bench: Bench) -> Iterator[tuple[float, int]]:
    yield 2, bench.horizon
    for _ in range(4):
        yield 4, bench.reach


def _linear(bench: Bench, starts: Sequence[Cell], scouts: int) -> Trial:
    short, fitted = max(bench.horizon // 8, 4), []
    for start in starts:
        if not fitted or bench.spent < LINEAR_SHARE:
            fitted.append(bench.trial(bench.trial([start], 6, horizon=short).cells, 6).cells)
    return bench.trial([*min(fitted, key=lambda cells: bench.score(cells, False))] * scouts, 10)


def _grown(cell: Cell, core: int, pace: float, bench: Bench) -> Cell:
    while len(cell.stride) < core:
        cell = cell.grown(pace, bench.random)
    return cell


def _lengthened(bench: Bench, cells: Sequence[Cell], penalty: float) -> Trial:
    """Short runs first: they have fewer false minima."""
    cells = bench.trial(cells, STEPS, penalty, horizon=max(bench.horizon // 8, 4)).cells
    return bench.trial(cells, STEPS, penalty)


def _with_best_penalty(bench: Bench, trial: Trial) -> Trial:
    """Lower the penalty while the held-out error falls, and if it never does, raise it."""
    for factor in (1 / 5, 5):
        path = [trial]
        while best(path) in path[-2:] and len(path) < 5 and bench.spent < PENALTY_SHARE:
            path.append(bench.trial(path[-1].cells, STEPS, path[-1].penalty * factor))
        if best(path).score < trial.score - GAIN:
            return best(path)
    return trial


def _with_best_delays(bench: Bench, trial: Trial) -> Trial:
    """Move each dead time in shrinking steps. A longer one must earn its place."""

    def fitted(cell: Cell) -> tuple[float, Cell]:
        shots = Bench.batch(replace(bench, random=np.random.default_rng(seed)), cell.delays)
        cell = bench.fit(cell, 0, shots, 6, trial.penalty)
        return bench.score([cell], False) + 0.005 * math.sqrt(sum(cell.delays)), cell

    given, seed = trial.cells[0].delays, bench.random.integers(2**31)
    if not any(given):
        return trial
    score, cell = fitted(trial.cells[0])
    for column in np.flatnonzero(given):
        step = math.ceil(given[column] / 4)
        while step and bench.spent < SCOUTING_SHARE:
            for move in (-step, step):
                delays = list(cell.delays)
                delays[column] = int(np.clip(delays[column] + move, 0, 1.5 * given[column] + 1))
                if tuple(delays) != cell.delays:
                    moved = fitted(replace(cell, delays=tuple(delays)))
                    if moved[0] < score:
                        score, cell = moved
                        break
            else:
                step //= 2
    if cell.delays == given:
        return trial
    cells = [cell, *(replace(each, delays=cell.delays) for each in trial.cells[1:])]
    return best([trial, bench.trial(cells, STEPS, trial.penalty)])
