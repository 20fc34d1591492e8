"""Levenberg-Marquardt steps that make a cell's free runs follow the log."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float

from modelgrad.identification.regression import Matrix
from modelgrad.identification.sensitivity import Cell
from modelgrad.identification.shooting import Errors, Segments
from modelgrad.recipe import RECIPE

# The sign of the steady gain from an input to a state, by their places.
Signs = Mapping[tuple[int, int], int]

# Errors this small, in standard units, are as good as none.
EXACT = 1e-5
# A gain of stated sign is pushed this far from 0, in standard units.
LEAST_GAIN = 0.02


class Fit(NamedTuple):
    cell: Cell
    steps: int
    # How many of the hidden layer's weights the log determines, rather than the penalty.
    freedom: float


@np.errstate(over="ignore", invalid="ignore")  # a cell that diverges is simply not taken
def refine(
    cell: Cell,
    segments: Segments,
    counted: Bool[np.ndarray, "run kept"],
    steps: int,
    penalty: float,
    signs: Signs,
    observer_only: bool = False,
    damping: float = 1e-2,
) -> Fit:
    """Lower the weighted squares of the counted errors, plus `penalty` times those of the hidden
    layer's weights. From a cell that already fits, little `damping` lets the weak directions move.
    """
    (pull, home), errors, free = _prior(cell, penalty), segments.errors(cell), cell.free
    free = free & (np.arange(len(free)) < cell.parts[0].size) if observer_only else free
    stalls = taken = 0
    # One-step errors are independent, so the least gain that means anything is known.
    stalled = 0.2 / max(counted.sum(), 200) if segments.one_step else RECIPE.log.stalled

    def cost(cell: Cell, misses: Errors) -> float:
        wrong = sum((miss**2).sum() for miss, _ in _wrong_gains(cell, segments, signs, False))
        return (misses**2).sum() + wrong + pull @ (cell.weights - home) ** 2

    while taken < steps and stalls < 2:
        emphasis, taken = _emphasis(errors, counted, segments.one_step), taken + 1
        misses = errors * emphasis
        before = cost(cell, misses)
        whole, slope = np.diag(pull), pull * (cell.weights - home)
        for miss, slopes in _linearised(cell, segments, misses, emphasis, signs):
            whole += slopes.T @ slopes  # of which NumPy computes only half
            slope += miss @ slopes
        curvature = torch.from_numpy(whole[free][:, free]).nan_to_num()
        gradient = torch.from_numpy(slope[free, None])
        for _ in range(16):
            factor, failed = torch.linalg.cholesky_ex(
                curvature + damping * torch.eye(len(gradient))
            )
            if not failed:
                moved = replace(cell, weights=cell.weights.copy())
                moved.weights[free] -= torch.cholesky_solve(gradient, factor)[:, 0].numpy()
                errors = segments.errors(moved)
                if (after := cost(moved, errors * emphasis)) < before:
                    break
            damping *= 4
        else:
            break
        cell, damping = moved, max(damping / 3, 1e-10)
        stalls = stalls + 1 if after > (1 - stalled) * before else 0
    variances = torch.linalg.inv_ex(curvature + 1e-9 * torch.eye(len(gradient)))[0].diag().numpy()
    shares = (1 - variances * pull[free])[pull[free] == penalty]
    return Fit(cell, taken, float(np.nan_to_num(shares).clip(0, 1).sum()) if penalty else 0.0)


def _prior(cell: Cell, penalty: float) -> tuple[Float[np.ndarray, " weight"], ...]:
    """How hard each weight is pulled, and to where: back to a hidden layer that does nothing."""
    pulled = replace(cell, weights=np.zeros_like(cell.weights))
    home = replace(cell, weights=np.array(cell.weights if cell.home is None else cell.home))
    home.parts[3][:] = 0
    gain, linear, first, last = pulled.parts
    gain[:], linear[:], first[:], last[:] = 1e-7, penalty * 0.03, penalty, penalty
    return pulled.weights, home.weights


def _emphasis(errors: Errors, counted: Bool[np.ndarray, "run kept"], alike: bool) -> Errors:
    """Weights that bring the sum of squares near 1.

    As in maximum likelihood, an error is set against the typical one of its state up to its time in
    the run, and outliers are held back as by Huber's loss. If all times are `alike`, the errors are
    taken to have heavy tails.
    """
    squares = errors**2 * counted[..., None]
    counts = counted.sum(0).cumsum().clip(1)[:, None]
    if alike:
        variances = np.maximum(usual_variance(squares[counted]), squares / RECIPE.log.outlier**2)
    else:
        typical = squares.sum(0).cumsum(0) / counts + EXACT**2
        variances = np.maximum(typical, np.sqrt(squares * typical) / RECIPE.log.outlier)
    return np.sqrt(counted[..., None] / variances / (counts[-1] * errors.shape[2]))


def usual_variance(squares: Float[np.ndarray, "row state"]) -> Float[np.ndarray, " state"]:
    """The likeliest for errors that are Gaussian up to the outliers, and heavy-tailed beyond."""
    variance = squares.mean(0)
    least = RECIPE.log.least_variance * variance
    for _ in range(6):
        variance = np.minimum(squares, RECIPE.log.outlier**2 * variance).mean(0)
    return np.maximum(variance, least) + EXACT**2


def misfit(errors: Float[np.ndarray, "row state"]) -> float:
    """Twice the negative log-likelihood of such errors, up to a constant."""
    squares, edge = np.nan_to_num(errors**2, nan=1e12), RECIPE.log.outlier**2
    ratios = squares / (variance := usual_variance(squares))
    tails = edge * np.log(np.maximum(ratios / edge, 1))
    return float((np.minimum(ratios, edge) + tails + np.log(variance)).sum())


def _linearised(
    cell: Cell, segments: Segments, misses: Errors, emphasis: Errors, signs: Signs
) -> Iterator[tuple[Float[np.ndarray, " miss"], Matrix]]:
    for runs, slopes in segments.slopes(cell):
        slopes *= emphasis[runs, ..., None]
        yield misses[runs].ravel(), slopes.reshape(-1, slopes.shape[-1])
    yield from _wrong_gains(cell, segments, signs, True)


def _wrong_gains(
    cell: Cell, segments: Segments, signs: Signs, derivatives: bool
) -> Iterator[tuple[Float[np.ndarray, " miss"], Matrix]]:
    """For each stated sign, how far step responses end on the wrong side, with the derivatives.

    They start from a few of the segments, whose inputs then stay as they are or at their mean.
    """
    if not signs:
        return
    few = slice(None, None, 1 + len(segments.opening) // 12)
    measured, opening = segments.measured[few].copy(), segments.opening[few].copy()
    span = len(segments.times) // 8 if segments.one_step else segments.times[-1] // 2
    history, times = measured.shape[1] - 1, np.array([1, 2, 4, 8]) * (span + 1)
    held = segments.arrived[few][:, np.arange(history + times[-1] + 1).clip(max=history)]
    held[::2, history:] = 0
    shape = (2, len(opening), len(times), measured.shape[2], len(cell.weights) * derivatives)
    for (column, state), sign in signs.items():
        ends, slopes = np.empty(shape[:-1]), np.empty(shape)
        for side, nudge in enumerate((-0.5, 0.5)):
            arrived = held.copy()
            arrived[:, history:, column] += nudge
            ends[side] = cell.run(measured, arrived, opening, times, slopes[side])
        gain, slope = (sign * (up - down)[:, :, state] / LEAST_GAIN for down, up in (ends, slopes))
        yield (gain - 1)[gain < 1], slope[gain < 1]
