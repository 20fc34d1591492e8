"""A policy as it is deployed: in the user's units, within its bounds, and safe on a dead sensor.

`predict`, ONNX and C all run this one module.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from modelgrad.controllers.policy import Observation, Policy
from modelgrad.data.scaling import Scale, Scaling
from modelgrad.data.signals import Column
from modelgrad.deployment.safeguards import Safeguards
from modelgrad.deployment.watch import Flag, Record, Watch, constant
from modelgrad.regulation.regulator import Regulator
from modelgrad.regulation.switches import Levels

# This many bad observations in a row are a fault, and this many good ones end it.
FAULT_AFTER, RESTART_AFTER = 5, 5
# No measurement is this large. Instruments report an overload as 9.9e37.
ABSURD = 1e30
# Adding this to a float32 leaves no room for a fraction.
ROUNDER = 1.5 * 2**23
# No forecast is followed further from the present than this many deviations.
FARTHEST = 20.0
MOST_NAMED = 8

Values = Float[Tensor, "row value"]
State = Float[Tensor, "row state"]


class Parts(NamedTuple):
    """The state, of which a policy with no memory has only the first. Zeros mean a fresh start."""

    # Bad observations in a row, which stay at `FAULT_AFTER` for as long as a fault lasts.
    misses: Tensor
    # The last action less the safe one.
    last: Tensor
    memory: Tensor
    # The good observations that a fault still waits for.
    awaited: Tensor
    watched: Tensor


class Screened(NamedTuple):
    """An observation in standard units, which are 0 if it is bad, and what was found in it."""

    observation: Observation
    good: Flag
    # Bad observations in a row, should this one be bad.
    misses: Tensor
    # Whether it is within its range, and what the watch then needs.
    valid: Flag
    disturbances: Tensor
    set_points: Tensor
    record: Record | None


class Guarded(nn.Module):
    """Takes observations less their `centre`, which the caller subtracts at its own precision.
    With a preview, the coming rows follow, in which a bad value stands for the one before it.

    A bad observation leaves the memory as it is and repeats the last action; a fault clears both.
    With no `safeguards`, as in a run of format 1, only what is no number is bad, and one good
    observation ends a fault.
    """

    def __init__(self, policy: Policy, scaling: Scaling, safeguards: Safeguards | None) -> None:
        super().__init__()
        self.policy, self.layout, self.signals = policy, policy.layout, policy.layout.signals
        scale = self.layout.scale(scaling)
        self.centre, self.gain = self._with_future(scale.centre), constant(scale.gain)
        self.actions = ActionUnits(
            self.signals.columns("actions"), scaling.actions, getattr(policy, "shape", {})
        )
        if safeguards is None or (safe := safeguards.safe) is None:
            with torch.no_grad():
                safe = self.actions.exact(policy.safe_action())
        self.safe = constant(safe.clip(self.actions.low.numpy(), self.actions.high.numpy()))

        self.valid = np.repeat([[-np.inf], [np.inf]], len(scale.centre), 1)
        if safeguards:
            self.valid[:, : safeguards.valid.shape[1]] = safeguards.valid
        # A reading at the very end of its range is within it, however it is rounded.
        slack = 3e-7 * (abs(self.valid) + abs(scale.centre)) + 1 / ABSURD
        ends = (self.valid + slack * [[-1], [1]] - scale.centre).clip(-ABSURD, ABSURD)
        self.lowest, self.highest = map(constant, ends)
        motion = safeguards and safeguards.motion
        self.watch = Watch(motion, scaling, safe, self.layout.tracked) if motion else None
        if isinstance(regulator := getattr(policy, "guide", policy), Regulator):
            offered = torch.stack([regulator.lowest, regulator.highest]).cpu().numpy()
            self.offered = constant(offered * scaling.states.unit[self.layout.tracked])

        remembers = policy.memory_size > 0
        self.restart_after = RESTART_AFTER if safeguards and remembers else 1
        self.parts = [1, len(safe) * remembers, policy.memory_size, int(self.restart_after > 1)]
        self.parts.append(self.watch.size if self.watch else 0)
        self.state_size = sum(self.parts)

    def forward(
        self, centred: Observation, state: State, noise: Tensor | None = None
    ) -> tuple[Values, State]:
        """The action to apply, and the next state."""
        old = self.split(state)
        seen = self._screen(centred, old)
        action, memory, _ = self.policy(seen.observation, old.memory, noise)
        seen = seen._replace(good=seen.good & _sound(action))
        return self._settle(seen, self.actions.restore(action), memory, old, None)

    def follow(self, centred: Observation, applied: Values, state: State) -> State:
        """The next state, when something else chose the action."""
        old = self.split(state)
        seen = self._screen(centred, old)
        memory = self.policy.follow(seen.observation, self.actions.standardize(applied), old.memory)
        known = _sound(applied)
        return self._settle(seen._replace(good=seen.good & known), applied, memory, old, known)[1]

    def described(self) -> Iterator[str]:
        """Sentences for the user, who should check them before connecting a rig."""
        safe = zip(self.signals.action_names, self.safe.tolist(), strict=True)
        yield f"On a sensor fault it applies {', '.join(f'{n} = {v:.6g}' for n, v in safe)}."
        columns = zip(self.layout.names, *self.valid, strict=True)
        ranges = [f"{n} from {a:.4g} to {b:.4g}" for n, a, b in columns if max(a, -b) > -np.inf]
        if ranges:
            listed = ", ".join(ranges[:MOST_NAMED]) + ", ..." * (len(ranges) > MOST_NAMED)
            yield f"It believes {listed}{', unless a reading jumps or sticks' * bool(self.watch)}."

    def split(self, state: State) -> Parts:
        return Parts(*state.split(self.parts, -1))

    def _with_future(self, row: Float[np.ndarray, " column"]) -> Float[np.ndarray, " value"]:
        return np.append(row, np.tile(row[self.layout.sizes[0] :], self.layout.preview))

    def _preview(self, now: Observation, future: Values) -> Float[Tensor, "row preview"]:
        first = self.layout.sizes[0]
        future = future.unflatten(-1, (self.layout.preview, -1))
        good = ((self.lowest[first:] < future) & (future < self.highest[first:])).float()
        changes = torch.where(good > 0, (future - now[:, None, first:]) * self.gain[first:], 0.0)
        # Each pass doubles how far a good value is carried on.
        for power in range((self.layout.preview - 1).bit_length()):
            earlier, was_good = (
                torch.cat([torch.zeros_like(each[:, : 2**power]), each[:, : -(2**power)]], 1)
                for each in (changes, good)
            )
            changes, good = torch.where(good > 0, changes, earlier), torch.maximum(good, was_good)
        changes = changes.clamp(-FARTHEST, FARTHEST)
        return torch.cat(
            [changes[:, start:end].mean(1) for start, end in self.layout.stretches], -1
        )

    def _screen(self, inputs: Values, old: Parts) -> Screened:
        centred, future = inputs[:, : len(self.gain)], inputs[:, len(self.gain) :]
        good = valid = _all((self.lowest < centred) & (centred < self.highest))
        misses, record = (old.misses + 1).clamp(max=FAULT_AFTER), None
        readings, known, set_points = torch.where(valid, centred, 0.0).split(
            self.layout.sizes[:3], -1
        )
        disturbances = known[:, : len(self.signals.disturbances)]
        if self.watch:
            record, faulted = self.watch.split(old.watched), old.awaited > 0
            bad, stuck, record = self.watch.check(readings, valid, old.misses, faulted, record)
            # A sensor that is found stuck has been bad for many rows already.
            good, misses = valid & _all(~bad), torch.where(_all(~stuck), misses, FAULT_AFTER)
        observation = centred * self.gain
        if self.layout.preview:
            observation = torch.cat([observation, self._preview(centred, future)], -1)
        observation = torch.where(good, observation, 0.0)
        return Screened(observation, good, misses, valid, disturbances, set_points, record)

    def _settle(
        self, seen: Screened, action: Values, memory: Tensor, old: Parts, followed: Flag | None
    ) -> tuple[Values, State]:
        """Accept the action and the memory where they are good, and fall back elsewhere."""
        if not self.policy.memory_size:
            return torch.where(seen.good, action, self.safe), seen.misses * ~seen.good
        good, extras = seen.good & _sound(memory), []
        if self.restart_after > 1:
            wait = self.restart_after * (seen.misses >= FAULT_AFTER).float()
            extras.append(torch.where(good, (old.awaited - 1).relu(), wait))
            good = good & (extras[0] == 0)
        misses = seen.misses * ~good
        earlier = torch.where(misses < FAULT_AFTER, torch.cat([old.last, old.memory], -1), 0.0)
        kept = torch.where(good, torch.cat([action - self.safe, memory], -1), earlier)
        held = self.actions.bounded(earlier[:, : len(self.safe)] + self.safe)
        action = torch.where(good if followed is None else followed, action, held)
        if self.watch and seen.record:
            # The rig is expected to go only as far as a set point is not cut back.
            set_points = torch.clamp(seen.set_points, *self.offered) if followed is None else None
            extras += self.watch.expect(
                action, seen.disturbances, set_points, seen.valid, seen.record
            )
        return action, torch.cat([misses, kept, *extras], -1)


class ActionUnits(nn.Module):
    """Between standard units and what the user applies: numbers, or the value of each choice."""

    def __init__(self, columns: list[Column], scale: Scale, shape: Mapping[str, Any]) -> None:
        """A regulator's `shape` has its bounds and levels."""
        super().__init__()
        bounds, levels = shape.get("bounds"), shape.get("levels") or []
        self.levels = Levels(levels) if any(levels) else None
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
        values = torch.minimum(torch.maximum(values, self.low), self.high)
        return self.levels(values) if self.levels else values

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


def _sound(values: Float[Tensor, "row column"]) -> Flag:
    """Whether a row is free of NaN, infinity and absurd numbers."""
    return _all(values.abs() < ABSURD)


def _all(flags: Bool[Tensor, "row column"]) -> Flag:
    return flags.float().sum(-1, True) > flags.shape[1] - 0.5


def _toward(bound: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The float32 nearest to a bound that does not lie beyond it."""
    near, inward = bound.astype(np.float32), other.astype(np.float32)
    beyond = np.where(other > bound, near < bound, near > bound)
    return np.where(beyond, np.nextafter(near, inward), near)
