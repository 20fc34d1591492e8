"""The user's own reward, as an expression or a function, made to serve imagined rollouts."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from modelgrad.compute.capture import as_python
from modelgrad.controllers.expression import Columns, Formula, parse
from modelgrad.data.signals import Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.errors import InputError, suggest
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.outcomes import PerStep


class Reward:
    """Reads standard units, and gives the reward centred and near 1 in size: `unit` is its 1."""

    def __init__(self, given: str | Callable[..., Any], signals: Signals, smooth: bool) -> None:
        """If `smooth`, it must have a gradient in the data. It is tried on a made-up row now."""
        self.names, self._smooth = [*signals.states, *signals.actions, *signals.known], smooth
        if not (isinstance(given, str) or callable(given)):
            raise InputError(f"reward must be an expression or a function, not {given!r}.")
        adapt: Callable[..., Formula] = parse if isinstance(given, str) else _adapted
        self.formula, self._is_text = adapt(given, self.names), isinstance(given, str)
        self._tried(torch.ones(1, 2, len(self.names), requires_grad=True))
        self._scales: Float[Tensor, "centre_or_unit place"] | None = None

    def on(self, data: Trajectories) -> Float[np.ndarray, " row"]:
        """The reward of each row's step, in the user's units."""
        signals, rewards = data.signals, np.zeros(len(data.states))
        rows = np.hstack([data.states, data.actions, data.known])[data.step_rows]
        table = torch.tensor(rows[None], dtype=torch.float32, requires_grad=True)
        values, self.reads_states = self._tried(table), True
        self._require(values.isfinite()[0], rows, "is not a finite number")
        if self._smooth:
            slopes = torch.autograd.grad((values + 0 * table.sum(-1)).sum(), table)[0][0]
            self._require(slopes.isfinite().all(1), rows, "has no finite slope")
            self.reads_states = bool(slopes[:, : len(signals.states)].any())
            if not slopes[:, : len(signals.states) + len(signals.actions)].any():
                raise InputError(
                    "reward does not change smoothly with any state or action in the data, so it "
                    "has no gradient to follow. Use a smooth one, such as -abs(x - 1), or "
                    "method='cem'."
                )
        rewards[data.step_rows] = values[0].detach().numpy()
        return rewards

    def take(self, model: Ensemble) -> Self:
        """Follow the model's data and units, in place."""
        values, scaling = self.on(model.data)[model.data.step_rows], model.scaling
        self.centre, self.unit = float(values.mean()), float(values.std()) or 1.0
        parts = [
            np.stack([each.centre, each.unit])
            for each in (scaling.states, scaling.actions, scaling.known)
        ]
        scales = model.dynamics.change.new_tensor(np.hstack([*parts, [[self.centre], [self.unit]]]))
        self._scales = scales if self._scales is None else self._scales.copy_(scales)
        return self

    def __call__(self, *parts: Float[Tensor, "time row _"]) -> PerStep:
        """From the states, the actions and the known columns."""
        assert self._scales is not None
        centres, units = self._scales
        table = torch.addcmul(centres[:-1], torch.cat(parts, -1), units[:-1])
        values = self._of(table) if self._is_text else as_python(self._of, table)
        return (values[..., None] - centres[-1]) / units[-1]

    def _of(self, table: Float[Tensor, "time row column"]) -> Tensor:
        # Copies, so that a function may change its arguments in place.
        columns = (each.clone() for each in table.unbind(-1))
        return self.formula(dict(zip(self.names, columns, strict=True)))

    def _require(
        self, sound: Bool[Tensor, " row"], rows: Float[np.ndarray, "row column"], fault: str
    ) -> None:
        if not sound.all():
            row = zip(self.names, rows[int(sound.int().argmin())], strict=True)
            shown = ", ".join(f"{name} = {value:.4g}" for name, value in row)
            raise InputError(f"reward {fault} where {shown}, as in the data.")

    def _tried(self, table: Float[Tensor, "1 row column"]) -> Float[Tensor, "1 row"]:
        advice = f"It is given a PyTorch tensor for each of {', '.join(map(repr, self.names))}"
        try:
            values = self._of(table)
        except (TypeError, RuntimeError, LookupError, AttributeError) as error:
            raise InputError(f"The reward function failed with {error!r}. {advice}.") from error
        if not (isinstance(values, Tensor) and values.shape == table.shape[:2]):
            raise InputError(f"The reward function gave no reward for each row. {advice}.")
        return values.float()


def _adapted(function: Callable[..., Any], names: Sequence[str]) -> Formula:
    """A function takes the columns that its parameters name, or else one mapping of them all."""
    parameters = inspect.signature(function).parameters.values()
    wanted = [each.name for each in parameters if each.name in names]
    others = [each for each in parameters if each.name not in names and each.default is each.empty]
    if any(each.kind is each.VAR_KEYWORD for each in others):
        wanted = list(names)
    elif len(others) == 1 and not wanted:
        return function
    elif others:
        name = others[0].name
        raise InputError(f"reward takes {name!r}, which is no column. {suggest(name, names)}")

    def formula(columns: Columns) -> Tensor:
        return function(**{name: columns[name] for name in wanted})

    return formula
