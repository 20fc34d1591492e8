"""A policy as it is deployed: in the user's units, within its bounds, and safe on a dead sensor.

`predict`, ONNX and C all run this one module.
"""

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from modelgrad.controllers.policy import Observation, Policy
from modelgrad.data.scaling import Scale, Scaling
from modelgrad.data.signals import Column

# This many bad observations in a row are a fault.
FAULT_AFTER = 5
# No measurement is this large. Instruments report an overload as 9.9e37.
ABSURD = 1e30
# Adding this to a float32 leaves no room for a fraction.
ROUNDER = 1.5 * 2**23

Values = Float[Tensor, "row value"]
State = Float[Tensor, "row state"]


def constant(values: np.ndarray) -> nn.Buffer:
    return nn.Buffer(torch.tensor(values, dtype=torch.float32))


class Guarded(nn.Module):
    """Takes observations less their `centre`, which the caller subtracts at its own precision.

    The state is the count of bad observations in a row and, if the policy has a memory, the last
    action less the safe one, and that memory. Zeros mean a fresh start. A bad observation leaves
    the memory as it is and repeats the last action; a fault clears both.
    """

    def __init__(self, policy: Policy, scaling: Scaling) -> None:
        super().__init__()
        self.policy, self.layout, self.signals = policy, policy.layout, policy.layout.signals
        scale = self.layout.scale(scaling)
        self.centre, self.gain = scale.centre, constant(scale.gain)
        bounds = getattr(policy, "shape", {}).get("bounds")
        self.actions = ActionUnits(self.signals.columns("actions"), scaling.actions, bounds)
        with torch.no_grad():
            self.safe = constant(self.actions.exact(policy.safe_action()))
        remembers = policy.memory_size > 0
        self.parts = [1, len(self.safe) * remembers, policy.memory_size]
        self.state_size = sum(self.parts)

    def forward(
        self, centred: Observation, state: State, noise: Tensor | None = None
    ) -> tuple[Values, State]:
        """The action to apply, and the next state."""
        observation, good = self._read(centred)
        action, memory, _ = self.policy(observation, self._memory(state), noise)
        good = good & _sound(action)
        return self._settle(good, self.actions.restore(action), memory, state)

    def follow(self, centred: Observation, applied: Values, state: State) -> State:
        """The next state, when something else chose the action."""
        observation, good = self._read(centred)
        memory = self.policy.follow(
            observation, self.actions.standardize(applied), self._memory(state)
        )
        return self._settle(good & _sound(applied), applied, memory, state)[1]

    def _memory(self, state: State) -> Tensor:
        return state.split(self.parts, -1)[2]

    def _read(self, centred: Observation) -> tuple[Observation, Bool[Tensor, "row 1"]]:
        good = _sound(centred)
        return torch.where(good, centred * self.gain, 0.0), good

    def _settle(
        self, good: Bool[Tensor, "row 1"], action: Values, memory: Tensor, state: State
    ) -> tuple[Values, State]:
        """Accept the action and the memory where they are good, and fall back elsewhere."""
        if self.policy.memory_size:
            good = good & _sound(memory)
        misses = torch.where(good, 0.0, (state[:, :1] + 1).clamp(max=FAULT_AFTER))
        if not self.policy.memory_size:
            return torch.where(good, action, self.safe), misses
        earlier = torch.where(misses < FAULT_AFTER, state[:, 1:], 0.0)
        kept = torch.where(good, torch.cat([action - self.safe, memory], -1), earlier)
        held = self.actions.bounded(earlier[:, : len(self.safe)] + self.safe)
        return torch.where(good, action, held), torch.cat([misses, kept], -1)


class ActionUnits(nn.Module):
    """Between standard units and what the user applies: numbers, or the value of each choice."""

    def __init__(
        self, columns: list[Column], scale: Scale, bounds: list[list[float]] | None
    ) -> None:
        super().__init__()
        self.scale, self.whole = scale, all(each.whole for each in columns)
        self.choices = OneHot(columns) if any(each.levels for each in columns) else None
        self.centre, self.unit, self.gain = map(constant, (scale.centre, scale.unit, scale.gain))
        low, high = np.array(bounds or [[each.low, each.high] for each in columns], float).T
        self.range = low, high
        self.low, self.high = constant(_toward(low, high)), constant(_toward(high, low))

    def restore(self, action: Float[Tensor, "row action"]) -> Values:
        flat = torch.addcmul(self.centre, action, self.unit)
        if self.choices:
            return self.choices.values(flat)
        return self.bounded(flat + ROUNDER - ROUNDER if self.whole else flat)

    def standardize(self, values: Values) -> Float[Tensor, "row action"]:
        return ((self.choices(values) if self.choices else values) - self.centre) * self.gain

    def bounded(self, values: Values) -> Values:
        return torch.minimum(torch.maximum(values, self.low), self.high)

    def exact(self, action: Float[Tensor, " action"]) -> Float[np.ndarray, " value"]:
        """One action, free of the rounding that would turn "off" into a millionth of full power."""
        if self.choices or self.whole:
            return self.restore(action[None])[0].numpy()
        size = np.maximum(self.scale.unit * action.abs().numpy(), 1 / ABSURD)
        digit = 10 ** np.ceil(np.log10(size) - 6)
        values = (self.scale.restore(action.numpy()) / digit).round() * digit
        return values.clip(self.low.numpy(), self.high.numpy()) + 0.0  # no negative zero


class OneHot(nn.Module):
    """Spreads each discrete value over one-hot columns, and passes numbers on as they are."""

    def __init__(self, columns: list[Column]) -> None:
        super().__init__()
        groups = [each.levels or (np.nan,) for each in columns]
        option = np.concatenate(groups)
        self.spread = constant(np.eye(len(groups)).repeat(list(map(len, groups)), axis=1))
        self.option, self.discrete = constant(np.nan_to_num(option)), constant(~np.isnan(option))

    def forward(self, values: Values) -> Float[Tensor, "row column"]:
        """A value that is none of its options gives NaN."""
        spread = values @ self.spread
        chosen = (spread == self.option).float()
        matches = (chosen @ self.spread.T) @ self.spread
        return torch.where(self.discrete > 0, chosen / matches, spread)

    def values(self, chosen: Float[Tensor, "row column"]) -> Values:
        return (chosen * self.option) @ self.spread.T


def _sound(values: Float[Tensor, "row column"]) -> Bool[Tensor, "row 1"]:
    """Whether a row is free of NaN, infinity and absurd numbers."""
    return (values.abs() < ABSURD).float().sum(-1, True) > values.shape[1] - 0.5


def _toward(bound: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The float32 nearest to a bound that does not lie beyond it."""
    near, inward = bound.astype(np.float32), other.astype(np.float32)
    beyond = np.where(other > bound, near < bound, near > bound)
    return np.where(beyond, np.nextafter(near, inward), near)
