"""Levenberg-Marquardt steps that make a cell's free runs follow the log."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Bool, Float

from modelgrad.models.sensitivity import Cell, Matrix
from modelgrad.models.shooting import Errors, Shots

# The sign of the steady gain from an input to a state, by their places.
Signs = Mapping[tuple[int, int], int]

# An error beyond this many typical ones counts in proportion, not by its square.
OUTLIER = 3.0
# Errors this small, in standard units, are as good as none.
EXACT = 1e-5
# A step that gains less than this share of the cost is the last.
STALLED = 1e-3
# A gain of stated sign is held at least this far from 0, in standard units.
LEAST_GAIN = 0.01


def refine(
    cell: Cell,
    shots: Shots,
    counted: Bool[np.ndarray, "run kept"],
    steps: int,
    penalty: float = 0.0,
    signs: Signs | None = None,
) -> tuple[Cell, int]:
    """Lower the mean square of the weighted errors, plus `penalty` times the hidden layer's
    squared weights. Returns the cell, and the number of steps that it took."""
    pulled = replace(cell, weights=np.zeros_like(cell.weights))
    gain, linear, first, last = pulled.parts
    gain[:], linear[:], first[:], last[:] = 1e-7, penalty * 0.0, penalty * 0.1, penalty
    pull, damping, stalls, taken = pulled.weights, 1e-2, 0, 0
    while taken < steps and stalls < 2:
        taken += 1
        errors, slopes = shots.errors(cell, derivatives=True)
        emphasis = _emphasis(errors, counted)
        slopes *= emphasis[..., None]
        misses, slopes = (errors * emphasis).ravel(), slopes.reshape(-1, len(pull))
        if signs:
            wrong, wrong_slopes = wrong_gains(cell, shots, signs, derivatives=True)
            misses, slopes = np.append(misses, wrong), np.vstack([slopes, wrong_slopes])
        cost = misses @ misses + pull @ cell.weights**2
        jacobian = torch.from_numpy(slopes)
        curvature = jacobian.T @ jacobian
        gradient = jacobian.T @ torch.from_numpy(misses) + torch.from_numpy(pull * cell.weights)
        for _ in range(12):
            damped = curvature + torch.from_numpy(np.diag(pull + damping))
            factor, failed = torch.linalg.cholesky_ex(damped)
            if not failed:
                step = torch.cholesky_solve(gradient[:, None], factor)[:, 0].numpy()
                trial = replace(cell, weights=cell.weights - step)
                reached = ((shots.errors(trial)[0] * emphasis) ** 2).sum() + pull @ trial.weights**2
                if signs:
                    reached += (wrong_gains(trial, shots, signs)[0] ** 2).sum()
                if reached < cost:
                    break
            damping *= 4
        else:
            break
        cell, damping = trial, max(damping / 3, 1e-10)
        stalls = stalls + 1 if reached > (1 - STALLED) * cost else 0
    return cell, taken


def _emphasis(errors: Errors, counted: Bool[np.ndarray, "run kept"]) -> Errors:
    """Weights that bring the sum of squares near 1. Each state and each time ahead is judged by
    its own typical error, as in maximum likelihood, and outliers are held back as by Huber."""
    squares = errors**2 * counted[..., None]
    counts = counted.sum(0).cumsum().clip(1)[:, None]
    typical = squares.sum(0).cumsum(0) / counts + EXACT**2
    typical = typical**0.5 * typical[-1] ** (1 - 0.5)
    weights = counted[..., None] / np.maximum(typical, np.sqrt(squares * typical) / OUTLIER)
    return np.sqrt(weights / (counts[-1] * errors.shape[2]))


def wrong_gains(
    cell: Cell, shots: Shots, signs: Signs, derivatives: bool = False
) -> tuple[Float[np.ndarray, " miss"], Matrix]:
    """How far step responses end on the wrong side of their stated signs, and the derivatives.

    They start from a few of the shots, whose inputs are then held.
    """
    few = slice(None, None, 1 + len(shots.opening) // 8)
    measured, opening = shots.measured[few].copy(), shots.opening[few].copy()
    history, horizon = measured.shape[1] - 1, shots.times[-1] + 1
    # An unstable response has no end, and shows its sign early.
    times = np.array([1, 4 if abs(cell.poles).max(initial=0) < 1 else 2]) * horizon
    held = shots.arrived[few][:, np.arange(history + times[-1] + 1).clip(max=history)]
    misses, slopes = [], []
    for (column, state), sign in signs.items():
        ends = []
        for nudge in (0.25, -0.25):
            arrived = held.copy()
            arrived[:, history:, column] += nudge
            ends.append(cell.run(measured, arrived, opening, times, derivatives))
        gain, slope = (2 * sign * (up - down)[:, :, state] for up, down in zip(*ends, strict=True))
        wrong = gain < 2 * LEAST_GAIN
        misses.append((gain - 2 * LEAST_GAIN)[wrong])
        slopes.append(slope[wrong])
    return np.concatenate(misses) / LEAST_GAIN, np.vstack(slopes) / LEAST_GAIN
