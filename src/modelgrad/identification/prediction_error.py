"""The prediction-error method: the cell, with its observer, that best predicts each next row.

Under feedback the action answers an unmeasured load, and a fit to free runs takes that for the
rig's doing. This method does not, if its model has such a load (Forssell and Ljung, 1999). Its
errors are independent where the model is right, so the Bayesian information criterion can choose.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import compress
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from modelgrad.data.replay import Replay
from modelgrad.identification.budget import Budget, room_for_units
from modelgrad.identification.levenberg_marquardt import EXACT, misfit
from modelgrad.identification.sensitivity import Cell
from modelgrad.identification.shooting import Segments
from modelgrad.identification.subspace import Guesses, longest_delay
from modelgrad.identification.validation import Spans
from modelgrad.recipe import RECIPE


class Scored(NamedTuple):
    cell: Cell
    # Twice the negative log-likelihood, with a charge for each free weight.
    criterion: float
    penalty: float


class PredictionError:
    def __init__(
        self, replay: Replay, spans: Spans, budget: Budget, random: np.random.Generator
    ) -> None:
        self.replay, self.spans, self.budget, self.random = replay, spans, budget, random
        inputs = replay.window(replay.step_rows, 0, 0).inputs[0].T
        # An input that another can stand in for fits at any dead time, and would hide that doubt.
        alike = inputs.corrcoef().view(len(inputs), -1).abs() > RECIPE.log.twins
        self._is_distinct = (alike.sum(1) <= 1).tolist()
        self.segments = cache(partial(one_step_segments, replay, spans))

    def search(self, families: Guesses, latents: Sequence[int], width: int) -> Scored:
        """Order and dead times first, then the hidden layer's form, then what can be spared."""
        orders = self._linear_orders(families, latents)
        best = _best(orders)
        if (width := min(width, room_for_units(best.cell))) >= 2:
            best = self._with_hidden_layer(orders[: orders.index(best) + 1], width)
        best = self._with_integrators(best)
        for simpler in (Cell.unloaded, Cell.narrowed):
            best = _best([best, self.fit(simpler(best.cell), best.penalty)])
        return self._slowest_plausible(self._with_best_delays(best))

    def fit(
        self,
        cell: Cell,
        penalty: float = 0.0,
        steps: int = RECIPE.log.long_steps,
        segments: Segments | None = None,
    ) -> Scored:
        segments = segments or self.segments(cell.delays)
        fit = self.budget.refine(cell, segments, segments.valid, steps, penalty, damping=1e-4)
        # An observer whose errors grow can fit the noise, and too surely.
        overfits = not cell.width and not fit.cell.observes_stably
        if overfits and cell.loads:
            return self.fit(fit.cell.unloaded(), penalty, steps, segments)
        cell, errors = fit.cell, segments.errors(fit.cell)[segments.valid]
        states, order = errors.shape[1], len(cell.reads) - len(cell.loads)
        weights = order * (2 * states + len(cell.delays)) + states * len(cell.loads)
        weights += fit.freedom - (cell.reads == 0).sum()
        # No real rig is of finite order, so a long log must not be charged less for its size.
        charge = max(math.log(len(errors)), RECIPE.log.least_charge * len(errors))
        charge *= weights * (3 if overfits else 1)
        charge += RECIPE.log.bend_evidence * bool(cell.width)
        return Scored(cell, misfit(errors) + charge, penalty)

    def actions_matter(self, best: Scored) -> bool:
        """Free runs can follow a drift by chance. One-step errors cannot be fooled so."""
        segments = self.segments(best.cell.delays)
        kept = np.arange(len(best.cell.delays)) >= len(self.replay.data.signals.actions)
        without = self.fit(
            best.cell, best.penalty, segments=replace(segments, arrived=segments.arrived * kept)
        )
        return bool(without.criterion > best.criterion + RECIPE.log.delay_evidence)

    def _linear_orders(self, families: Guesses, latents: Sequence[int]) -> list[Scored]:
        """The best linear cell of each order, until two orders in a row bring nothing."""
        orders: list[Scored] = []
        for latent in latents:
            starts = [_loaded(guess.cell(latent)) for family in families for guess in family]
            if orders:
                last = orders[-1].cell
                starts.append(
                    last.grown_to(len(last.radians) + latent + len(last.loads), 0.2, self.random)
                )
            start = _best(self.fit(cell, steps=8) for cell in starts).cell
            orders.append(self._with_best_delays(self.fit(start)))
            if orders.index(_best(orders)) < len(orders) - 2 or self.budget.spent > 0.4:
                break
        return orders

    def _with_hidden_layer(self, orders: Sequence[Scored], width: int) -> Scored:
        """A linear cell spends order on a curve, so the lower orders are tried too."""
        best, penalty, is_curved = orders[-1], RECIPE.log.penalty, True
        # On a short log fits are cheap, so each order from the lowest gets all the steps it needs.
        is_short = self.replay.data.steps < RECIPE.log.batch
        for linear in orders if is_short else reversed(orders):
            # A hidden layer that reads an integrator's level learns where the log happened to be.
            cell = self._with_integrators(linear).cell
            forms = [cell.hammerstein().widened(3, self.random)]
            if len(cell.reads) > len(cell.radians) + len(cell.loads):  # a speed is a hidden number
                # Friction is hard to get going, so it starts from both, where they differ.
                forms += [cell.rubbing()] + [linear.cell.rubbing()] * (cell is not linear.cell)
            if is_curved or linear is orders[-1]:
                forms += [
                    cell.affine().widened(width // 2, self.random),
                    cell.widened(width, self.random),
                ]
            # However little of the budget is left, the highest order has its turn.
            affordable = (each for each in forms if linear is orders[-1] or self.budget.spent < 1)
            found = _best([linear, *(self.fit(each, penalty) for each in affordable)])
            if is_short and found.cell.width > 3 and self.budget.spent < 1:
                # An unfinished fit would lose to a higher order, whose spare numbers fit anything.
                found = _best([found, self.fit(found.cell, penalty / 20, RECIPE.log.longest_steps)])
            if is_short and best.cell.width and found.criterion > best.criterion:
                break
            best, is_curved = _best([best, found]), found.cell.width > 3
        if not best.cell.width or self.budget.spent > 1:
            return best
        grown = best.cell.grown_to(len(best.cell.stride) + 1, 0.3, self.random)
        best = _best([best, self.fit(grown, penalty)])
        return _best([best, self.fit(best.cell, penalty / 20)])

    def _with_integrators(self, best: Scored) -> Scored:
        for state in np.flatnonzero(best.cell.reads[: len(best.cell.radians)]).tolist():
            if self.budget.spent < 1:
                best = _best([best, self.fit(best.cell.integrating(state), best.penalty)])
        return best

    def _delayed(self, start: Scored, column: int, step: int) -> Scored:
        delays = list(start.cell.delays)
        delays[column] += step
        if not 0 <= delays[column] <= longest_delay(self.replay.data) or self.budget.spent > 1:
            return start._replace(criterion=math.inf)
        return self.fit(replace(start.cell, delays=tuple(delays)), start.penalty, 15)

    def _with_best_delays(self, best: Scored) -> Scored:
        for column, delay in enumerate(best.cell.delays):
            step = max(delay // 3, 4) * self._is_distinct[column]
            while step:
                moved = _best(self._delayed(best, column, each) for each in (step, -step))
                best, step = (
                    (moved, step) if moved.criterion < best.criterion else (best, step // 2)
                )
        return best

    def _slowest_plausible(self, best: Scored) -> Scored:
        """Where the log cannot tell dead time from lag, dead time gives the safer controller."""
        bar = best.criterion + RECIPE.log.plausible
        actions = range(len(self.replay.data.signals.actions))
        for column in compress(actions, self._is_distinct):
            for _ in range(4):
                later = self._delayed(best, column, 1 + best.cell.delays[column] // 8)
                if later.criterion > bar:
                    break
                best = later
        return best


def _best(fits: Iterable[Scored]) -> Scored:
    return min(fits, key=lambda each: each.criterion)


def _loaded(cell: Cell) -> Cell:
    for column in range(min(len(cell.radians), len(cell.delays))):
        cell = cell.loaded(column, RECIPE.log.load_memory)
    return cell


def one_step_segments(replay: Replay, spans: Spans, delays: tuple[int, ...]) -> Segments:
    return Segments.observed(replay, delays, spans.warm_up, 2 * RECIPE.log.batch)


def residual_correlations(cell: Cell, segments: Segments) -> Float[np.ndarray, "lag state source"]:
    """Of one-step errors with their own past, then with past changes of each input.

    They are in standard errors, so under a right model few pass 2 and hardly any pass 4.
    """
    counted = segments.valid[..., None]
    errors = np.nan_to_num(segments.errors(cell)) * counted
    changes = np.diff(segments.arrived[:, :-1], axis=1, prepend=segments.arrived[:, :1])
    sources = np.repeat(changes[:, -errors.shape[1] :, None], errors.shape[2], 2)
    sources = np.concatenate([errors[..., None], sources], -1)
    scores = np.zeros((RECIPE.log.residual_lags, *sources.shape[2:]))
    for lag in range(1, min(len(scores) + 1, errors.shape[1])):
        products = errors[:, lag:, :, None] * sources[:, :-lag]
        scores[lag - 1] = products.sum((0, 1)) / np.sqrt((products**2).sum((0, 1)) + EXACT**2)
    return scores
