"""Actions that can only take certain levels, such as a relay's, and must stay a while at each."""

from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from modelgrad import options
from modelgrad.controllers.policy import Action
from modelgrad.data.trajectories import Trajectories
from modelgrad.errors import InputError
from modelgrad.settings import LONGEST_DWELL, ControlSettings

MOST_LEVELS = 32

Record = Float[Tensor, "row 2*action"]


class Levels(nn.Module):
    """Takes each switched action to its nearest level. An action with no levels passes as it is."""

    table: Float[Tensor, "level action"]
    switched: Float[Tensor, " action"]

    def __init__(self, levels: Sequence[Sequence[float]]) -> None:
        super().__init__()
        most = max(map(len, levels))
        table = [np.pad(each or [0], (0, most - max(len(each), 1)), "edge") for each in levels]
        self.register_buffer("table", torch.tensor(np.transpose(table)).float().contiguous())
        self.register_buffer("switched", torch.tensor([float(bool(each)) for each in levels]))

    def forward(self, values: Action) -> Action:
        nearest = self.table[0]
        for lower, upper in pairwise(self.table.unbind()):
            nearest = torch.where(values > (lower + upper) / 2, upper, nearest)
        return torch.where(self.switched > 0, nearest, values)


class Switches(Levels):
    """Switches so that the levels add up to the demand over time: sum-up rounding (Sager, 2005).

    Its record is what each action still owes to the demand, and the rows until it may switch.
    The gradient is that of the demand.
    """

    dwell: Float[Tensor, "on_or_off action"]

    def __init__(self, levels: Sequence[Sequence[float]], dwell: Sequence[Sequence[int]]) -> None:
        super().__init__(levels)
        self.register_buffer("dwell", torch.tensor(dwell).T.float().contiguous())

    def switch(self, demand: Action, last: Action, record: Record) -> tuple[Action, Record]:
        (debt, wait), wanted = record.chunk(2, -1), demand.detach()
        level = self(torch.where(wait > 0.5, last.detach(), wanted + debt))
        # Less than half a step can be owed, so that a demand for an end is met at once.
        slack = 0.49 * (self.table[-1] - self.table[-2])
        slack = torch.maximum(slack, 0.49 * (self.table[1] - self.table[0]))
        debt = debt + (wanted - level) / torch.maximum(*self.dwell.unbind())
        debt = torch.minimum(torch.maximum(debt, -slack), slack)
        return level + (demand - wanted), torch.cat([debt, self._wait(level, last, wait)], -1)

    def follow(self, applied: Action, last: Action, record: Record) -> Record:
        wait = self._wait(self(applied), last, record.chunk(2, -1)[1])
        return torch.cat([torch.zeros_like(wait), wait], -1)

    def _wait(self, level: Action, last: Action, wait: Action) -> Action:
        (on, off), before = self.dwell.unbind(), self(last.detach())
        return (torch.where(level > before, on, torch.where(level < before, off, wait)) - 1).relu()


def read_levels(
    data: Trajectories, settings: ControlSettings
) -> tuple[list[list[float]], list[str]]:
    """The levels of each action in rising order, and a note on each that is taken from the log."""
    names, notes = data.signals.actions, []
    bounds = {
        index: options.interval(label, pair)
        for label, index, pair in options.entries("bounds", settings.bounds, names)
    }
    given = {
        index: (label, values)
        for label, index, values in options.entries("levels", settings.levels, names)
    }
    levels: list[list[float]] = [[] for _ in names]
    for index, (name, logged) in enumerate(zip(names, data.actions[data.step_rows].T, strict=True)):
        if index in given:
            ends = bounds.get(index, data.signals.action_bounds[:, index])
            levels[index] = _checked(*given[index], *ends)
        elif not (index in bounds or data.signals.interface) and len(np.unique(logged)) == 2:
            low, high = levels[index] = np.unique(logged).tolist()
            notes.append(
                f"The log has {name} only at {low:g} and {high:g}, so it is taken for a switch. "
                "If it can lie between them, give its bounds."
            )
    for label, index, _ in options.entries("rates", settings.rates, names):
        if levels[index]:
            raise InputError(f"{label} cannot apply to a switch. Give it a dwell, or bounds alone.")
    return levels, notes


def read_dwell(names: Sequence[str], levels: list[list[float]], given: Any) -> list[list[int]]:
    dwell = [[1, 1] for _ in names]
    for label, index, rows in options.entries("dwell", given, names):
        pair = list(rows) if isinstance(rows, list | tuple) else [rows, rows]
        if len(pair) != 2 or not all(
            isinstance(n, Integral) and 0 < int(n) <= LONGEST_DWELL for n in pair
        ):
            raise InputError(
                f"{label} must be a whole number of rows from 1 to {LONGEST_DWELL:,}, or a pair of "
                f"them for on and off, not {rows!r}."
            )
        if not levels[index]:
            raise InputError(f"{label} is for a switch. Give its levels too.")
        dwell[index] = list(map(int, pair))
    return dwell


def _checked(label: str, values: Any, low: float, high: float) -> list[float]:
    is_list = isinstance(values, list | tuple | range | np.ndarray)
    levels = (
        sorted({options.finite(label, each) for each in values[: MOST_LEVELS + 1]})
        if is_list
        else []
    )
    if not 2 <= len(levels) <= MOST_LEVELS:
        raise InputError(f"{label} must be from 2 to {MOST_LEVELS} different numbers, as [0, 1].")
    if not low <= levels[0] < levels[-1] <= high:
        raise InputError(f"The {label}, {levels}, must lie within its bounds, {low:g} to {high:g}.")
    return levels
