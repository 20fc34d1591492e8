"""One member's cell as a flat vector, and its free runs with their derivative by every weight.

Gauss-Newton steps need that whole Jacobian, which autograd would find one row at a time. The kernel
here carries it forward through time instead. It is tested against `Recurrent` and autograd.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int

from modelgrad.compute import exponential
from modelgrad.compute.jit import cached_jit
from modelgrad.identification.regression import Matrix
from modelgrad.models.dynamics import BOUND
from modelgrad.models.recurrent import SHARP, Recurrent

# The hidden numbers start with a deviation of 1, and the hidden layer reads them up to this.
HIDDEN_SPAN = 4.0
# A load's stride.
LOAD_PACE = 0.03


@dataclass(frozen=True, eq=False)
class Cell:
    """A member of `Recurrent` with one hidden layer, or with none. The names are the same."""

    weights: Float[np.ndarray, " weight"]
    stride: Float[np.ndarray, " core"]
    reads: Float[np.ndarray, " core"]
    radians: Float[np.ndarray, "state angle"]
    span: Float[np.ndarray, "low_or_high feature"]
    delays: tuple[int, ...]
    width: int = 0
    # How many of the first hidden units are dry friction: a sharp tanh in place of the SiLU.
    frictions: int = 0
    # The hidden numbers that are unmeasured loads: only their own past and the observer move them.
    loads: tuple[int, ...] = ()
    # The rows that the regression read which it began as.
    lags: int = 1
    # The weights as they were when the cell last gained some. A penalty pulls toward them.
    home: Float[np.ndarray, " weight"] | None = None

    @cached_property
    def parts(self) -> tuple[Matrix, Matrix, Matrix, Matrix]:
        """Views of the weights: the gain (state, core), the linear path (core, feature), and the
        layers (feature, width) and (core, width). The last feature is 1, for the biases."""
        core, (states, angles), width = len(self.stride), self.radians.shape, self.width
        features = core + 2 * angles + len(self.delays) + 1
        ends = np.cumsum([states * core, core * features, features * width])
        gain, linear, first, last = np.split(self.weights, ends)
        return (
            gain.reshape(states, core),
            linear.reshape(core, features),
            first.reshape(features, width),
            last.reshape(core, width),
        )

    def widened(self, width: int, random: np.random.Generator) -> Self:
        """This cell with more hidden units, which nothing reads yet."""
        (gain, linear, first, last), added = self.parts, max(width - self.width, 0)
        fresh = random.normal(size=(len(first), added)) / math.sqrt(2.0 * (len(first) - 1))
        fresh[-1] = random.normal(size=added)
        layers = np.hstack([first, fresh]), np.pad(last, [(0, 0), (0, added)])
        weights = np.concatenate([gain, linear, *layers], axis=None)
        return replace(self, weights=weights, width=self.width + added, home=weights)

    def narrowed(self) -> Self:
        """This cell without its hidden layer."""
        weights = np.concatenate(self.parts[:2], axis=None)
        return replace(self, weights=weights, width=0, frictions=0, home=None)

    def rubbing(self) -> Self:
        """This cell with a unit for the sign of each state's speed, which nothing reads yet."""
        (gain, linear, first, last), count = self.parts, len(self.radians)
        speeds = linear[:count].T.copy()
        speeds[-1 - len(self.delays) : -1] = 0
        layers = np.hstack([speeds, first]), np.pad(last, [(0, 0), (count, 0)])
        weights = np.concatenate([gain, linear, *layers], axis=None)
        return replace(
            self, weights=weights, width=self.width + count, frictions=count, home=weights
        )

    def grown(self, pace: float, random: np.random.Generator) -> Self:
        """This cell with one more hidden number, which follows a random mix of the features at
        this pace, and which nothing reads yet."""
        core, (gain, linear, first, last) = len(self.stride), self.parts
        mix = random.normal(size=linear.shape[1]) / math.sqrt(linear.shape[1])
        linear = np.insert(np.vstack([linear, mix]), core, 0, 1)
        linear[core, core] = -1
        parts = np.insert(gain, core, 0, 1), linear, np.insert(first, core, 0, 0)
        weights = np.concatenate([*parts, np.insert(last, core, 0, 0)], axis=None)
        span = np.insert(self.span, core, [-HIDDEN_SPAN, HIDDEN_SPAN], 1)
        stride, reads = np.append(self.stride, pace), np.append(self.reads, 1)
        return replace(self, weights=weights, stride=stride, reads=reads, span=span, home=weights)

    def grown_to(self, core: int, pace: float, random: np.random.Generator) -> Self:
        if len(self.stride) >= core:
            return self
        return self.grown(pace, random).grown_to(core, pace, random)

    def unloaded(self) -> Self:
        """This cell without its loads."""
        (gain, linear, first, last), drop = self.parts, partial(np.delete, obj=list(self.loads))
        parts = drop(gain, axis=1), drop(drop(linear, axis=0), axis=1), drop(first, axis=0)
        weights = np.concatenate([*parts, drop(last, axis=0)], axis=None)
        kept: dict[str, Any] = {
            name: drop(getattr(self, name), axis=-1) for name in ("stride", "reads", "span")
        }
        return replace(self, weights=weights, loads=(), home=weights, **kept)

    def loaded(self, action: int, memory: float) -> Self:
        """This cell with a load that acts as this action does, and fades in `memory` rows."""
        core, cell = len(self.stride), self.grown(LOAD_PACE, np.random.default_rng(0))
        linear = cell.parts[1]
        linear[:, core] = linear[:, action - 1 - len(self.delays)]
        linear[core] = -np.eye(linear.shape[1])[core] / (memory * LOAD_PACE)
        cell.span[:, core] = 0
        return replace(cell, loads=(*self.loads, core))

    @cached_property
    def free(self) -> Bool[np.ndarray, " weight"]:
        """The weights that fitting may move."""
        mask = replace(self, weights=np.ones_like(self.weights))
        _, linear, first, last = mask.parts
        linear[self.loads, :], last[self.loads, :], first[:-1][~self.span.any(0)] = 0, 0, 0
        return mask.weights > 0

    def integrating(self, state: int) -> Self:
        """This cell, blind to the level of one state. Its hidden numbers first shed that level."""
        core, cell = len(self.stride), replace(self, weights=self.weights.copy(), home=None)
        gain, linear, first, last = cell.parts
        hidden, shear = np.setdiff1d(np.arange(len(self.radians), core), self.loads), np.eye(core)
        shear[hidden, state] = np.linalg.lstsq(
            linear[np.ix_(hidden, hidden)], linear[hidden, state]
        )[0]
        left, right = shear * self.stride / self.stride[:, None], 2 * np.eye(core) - shear
        gain[:], linear[:], last[:] = gain @ left.T, left @ linear, left @ last
        linear[:, :core], first[:core] = linear[:, :core] @ right, right.T @ first[:core]
        return replace(cell, reads=self.reads * (np.arange(core) != state))

    def affine(self) -> Self:
        """This cell, with inputs that act through the linear path alone."""
        inputs = np.arange(self.span.shape[1]) >= self.span.shape[1] - len(self.delays)
        return replace(self, span=np.where(inputs, 0.0, self.span))

    def hammerstein(self) -> Self:
        """This cell, with a hidden layer that reads the inputs alone, as a curved valve does."""
        return replace(self, span=self.span - self.affine().span)

    @property
    def observes_stably(self) -> bool:
        """Whether the observer's errors fade, by the linear path."""
        core, (gain, linear, _, _) = len(self.stride), self.parts
        moves = np.eye(core) + self.stride[:, None] * linear[:, :core] * self.reads
        pull = self.stride[:, None] * gain.T / self.stride[: len(gain)] @ np.eye(len(gain), core)
        return bool(abs(np.linalg.eigvals(np.nan_to_num(moves - pull @ moves))).max() < 1)

    @property
    def is_affine(self) -> bool:
        return not self.span[:, -len(self.delays) :].any()

    @torch.no_grad()
    def write(self, dynamics: Recurrent, member: int) -> None:
        """The first member sets the strides, and the others are converted to them."""
        for name in () if member else ("stride", "reads", "radians", "span"):
            getattr(dynamics, name).copy_(torch.from_numpy(getattr(self, name)))
        gain, linear, first, last = map(torch.from_numpy, self.parts)
        ratio = (torch.from_numpy(self.stride) / dynamics.stride)[:, None]
        gain, linear, last = gain * ratio.T / ratio[: len(gain)], linear * ratio, last * ratio
        network = dynamics.cell
        dynamics.gain[member] = gain
        dynamics.linear[member], network.biases[-1][member, 0] = linear.T[:-1], linear.T[-1]
        # Hidden units that this cell lacks keep their first weights, and nothing reads them.
        rubs, used = self.frictions, slice(self.width - self.frictions)
        network.weights[-1][member] = 0
        if self.width > rubs:
            network.weights[0][member, :, used] = first[:-1, rubs:]
            network.biases[0][member, 0, used] = first[-1, rubs:]
            network.weights[1][member, used] = last.T[rubs:]
        if rubs:
            dynamics.friction[0][member], dynamics.friction[1][member] = (
                first[:, :rubs],
                last.T[:rubs],
            )

    def run(
        self,
        measured: Float[np.ndarray, "run past state"],
        arrived: Float[np.ndarray, "run step input"],
        opening: Int[np.ndarray, " run"],
        times: Int[np.ndarray, " kept"],
        slopes: Float[np.ndarray, "run kept state weight"] | None = None,
    ) -> Float[np.ndarray, "run kept state"]:
        """Observe each run from its `opening` row, and predict at these times after the history.

        Time 0 is one step on, and a negative time is the observer's prediction within the history.
        `arrived` holds the inputs as they leave their dead times.
        If `slopes` is given, it receives the derivatives.
        """
        states = np.empty((len(measured), len(times), measured.shape[2]))
        slopes = np.empty((*states.shape, 0)) if slopes is None else slopes
        fixed = self.stride, self.reads, self.radians, self.span
        _run(*self.parts, *fixed, self.frictions, measured, arrived, opening, times, states, slopes)
        return states


@cached_jit(exponential, error_model="numpy", fastmath={"contract", "reassoc"})
def _run(
    gain: Matrix,
    linear: Matrix,
    first: Matrix,
    last: Matrix,
    stride: Any,
    reads: Any,
    radians: Matrix,
    span: Matrix,
    frictions: int,
    measured: Any,
    arrived: Any,
    opening: Any,
    times: Any,
    states: Any,
    slopes: Any,
) -> None:
    (size, angles), (core, count), width = radians.shape, linear.shape, first.shape[1]
    history, weights = measured.shape[1] - 1, slopes.shape[3]
    at_linear = gain.size
    at_first = at_linear + linear.size
    at_last = at_first + first.size
    x, features, surprise = np.zeros(core), np.ones(count), np.zeros(size)
    hidden, bend, through = np.zeros(width), np.zeros(width), np.zeros(width)
    within, by_feature = np.ones(count), np.zeros(count)
    # The core's derivative by the weights, before and after a step in turn. A pass over it costs
    # most, so one pass takes four rows, and does for the observer's pull and the step together.
    fours = (core + 3) // 4 * 4
    tangents, old = np.zeros((2, fours, weights)), 0
    # The derivative of one new number by the last core, before and after that pull.
    by_core, by_pulled = np.zeros(fours), np.zeros(core)
    for run in range(len(measured)):
        kept = 0
        tangents[old] = 0.0
        for i in range(core):
            x[i] = measured[run, opening[run], i] if i < size else 0.0
        for time in range(opening[run], history + times[-1] + 1):
            for i in range(core):
                features[i] = x[i] * reads[i]
            for a in range(angles):
                angle = 0.0
                for s in range(size):
                    angle += x[s] * radians[s, a]
                features[core + a], features[core + angles + a] = math.sin(angle), math.cos(angle)
            for k in range(arrived.shape[2]):
                features[core + 2 * angles + k] = arrived[run, time, k]
            for k in range(count - 1):
                within[k] = min(max(features[k], span[0, k]), span[1, k])
            for j in range(width):
                hidden[j] = 0.0
            for k in range(count):
                for j in range(width):
                    hidden[j] += within[k] * first[k, j]
            for j in range(frictions):
                hidden[j] = math.tanh(SHARP * hidden[j])
                bend[j] = SHARP * (1 - hidden[j] ** 2)
            for j in range(frictions, width):
                unit = hidden[np.uint64(j)]
                gate = 1 / (1 + np.float64(exponential.exp(np.float32(-unit))))
                bend[np.uint64(j)] = gate * (1 + unit * (1 - gate))
                hidden[np.uint64(j)] = gate * unit

            new, was_pulled = 1 - old, opening[run] < time <= history
            for i in range(core):
                moved = 0.0
                for k in range(count):
                    moved += linear[i, k] * features[k]
                for j in range(width):
                    moved += last[i, j] * hidden[j]
                x[i] = min(max(x[i] + stride[i] * moved, -BOUND), BOUND)
                if not weights:
                    continue
                if abs(x[i]) == BOUND:
                    for p in range(weights):
                        tangents[new, i, p] = 0.0
                    continue
                for j in range(width):
                    through[j] = stride[i] * last[i, j] * bend[j]
                for k in range(core + 2 * angles):
                    total = stride[i] * linear[i, k]
                    for j in range(width if within[k] == features[k] else 0):
                        total += through[j] * first[k, j]
                    by_feature[k] = total
                for k in range(core):
                    slope = by_feature[k] * reads[k]
                    for a in range(angles if k < size else 0):
                        sine, cosine = core + a, core + angles + a
                        turn = by_feature[sine] * features[cosine]
                        slope += (turn - by_feature[cosine] * features[sine]) * radians[k, a]
                    by_core[k] = by_pulled[k] = slope + (k == i)
                for s in range(size * was_pulled):
                    for k in range(core):
                        by_core[s] -= by_pulled[k] * stride[k] * gain[s, k] / stride[s]
                for k in range(0, core, 4):
                    c0, c1, c2, c3 = by_core[k], by_core[k + 1], by_core[k + 2], by_core[k + 3]
                    for p in range(weights):
                        total = c0 * tangents[old, k, p] + c1 * tangents[old, k + 1, p]
                        total += c2 * tangents[old, k + 2, p] + c3 * tangents[old, k + 3, p]
                        tangents[new, i, p] = tangents[new, i, p] + total if k else total
                for s in range(size * was_pulled):
                    for k in range(core):
                        tangents[new, i, s * core + k] += by_pulled[k] * stride[k] * surprise[s]
                # Unsigned places need no check for a negative index, so these loops vectorise.
                for k in range(count):
                    tangents[new, i, at_linear + i * count + k] += stride[i] * features[k]
                    feature, at = within[k], at_first + k * width
                    for j in range(width):
                        tangents[new, i, np.uint64(at + j)] += through[j] * feature
                for j in range(width):
                    tangents[new, i, np.uint64(at_last + i * width + j)] += stride[i] * hidden[j]
            old = new

            if time - history == times[kept]:
                for s in range(size):
                    states[run, kept, s] = x[s]
                    for p in range(weights):
                        slopes[run, kept, s, p] = tangents[old, s, p]
                kept += 1
            if time < history:
                for s in range(size):
                    surprise[s] = (measured[run, time + 1, s] - x[s]) / stride[s]
                for i in range(core):
                    for s in range(size):
                        x[i] += stride[i] * gain[s, i] * surprise[s]
