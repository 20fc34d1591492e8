"""A learned model as a Gymnasium environment, for any other library to train in."""

import copy
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Float
from torch import Tensor

from modelgrad.analysis.rollout import past_of
from modelgrad.compute.capture import Captured
from modelgrad.compute.runtime import default_dtype, learning
from modelgrad.envs.spaces import (
    flat_vectors,
    flatten_actions,
    flatten_observations,
    unflatten_actions,
)
from modelgrad.errors import InputError, suggest
from modelgrad.models.ensemble import Ensemble

RewardFunction = Callable[[Any, Any, Any], float]
# A log's episodes are cut to this many steps by default.
LOG_STEPS = 200
# A log's observations may stray this many times their logged range beyond it.
MARGIN = 10
OPTIONS = ("member", "row", "state")


class ModelEnv(gymnasium.Env):
    """Each episode starts from a row of the data, and follows one member of the ensemble.

    For a log, an observation is the states and then the disturbances, which are replayed from that
    row on, and actions keep to their logged range.
    """

    def __init__(
        self, model: Ensemble, reward: RewardFunction | None, max_steps: int | None
    ) -> None:
        if not (reward is None or callable(reward)):
            raise InputError(
                "reward must be a function of (observation, action, next observation)."
            )
        if not (max_steps is None or (isinstance(max_steps, Integral) and max_steps > 0)):
            raise InputError(f"max_steps must be a whole number above 0, not {max_steps!r}.")
        self.model, self.reward, self._replay = model, reward, model.replay()
        data, longest = model.data, int(model.data.lengths.max()) - 1
        if interface := data.signals.interface:
            self.observation_space = copy.deepcopy(interface.observation_space)
            self.action_space = copy.deepcopy(interface.action_space)
            self.max_steps, self._starts = max_steps or longest, data.first_rows
        else:
            self.observation_space = _box(np.hstack([data.states, data.disturbances]), MARGIN)
            self.action_space = _box(data.actions, 0)
            self.max_steps, rows = max_steps or min(LOG_STEPS, max(longest // 2, 1)), data.step_rows
            # Where the log is long enough, a start has its history behind it and its episode ahead.
            ahead = np.minimum(self._replay.last_rows[rows] - rows, self.max_steps)
            behind = np.minimum(rows - self._replay.first_rows[rows], model.architecture.history)
            room = ahead + behind
            self._starts = rows[room == room.max()]
        self._advance, self._row = Captured(self._predict), -1

    @learning()
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """`options` may fix the `member`, the `row` of the data to start at, or the `state`."""
        super().reset(seed=seed)
        model, shape, options = self.model, self.model.architecture, options or {}
        for name in options.keys() - OPTIONS:
            raise InputError(f"reset has no option {name!r}. {suggest(str(name), OPTIONS)}")
        row, member = self.np_random.choice(self._starts), self.np_random.integers(shape.members)
        row = _index("row", options.get("row", row), len(model.data.states))
        self._member = _index("member", options.get("member", member), shape.members)
        past = self._replay.window(np.full(shape.members, row), shape.history, 0)
        self._flat = model.data.states[row]
        if "state" in options:
            self._flat = self._flat_state(options["state"])
            state = torch.from_numpy(model.scaling.states.standardize(self._flat))
            now = past.between(-1, None)
            past = past_of(model, state.expand_as(now.states), now.actions, now.disturbances)
        with torch.no_grad():
            self._carry, self._state = model.dynamics.start(past), past.states[-1]
        self._row, self._steps = row, 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._row < 0:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        model, scaling, before = self.model, self.model.scaling, self._observation()
        rows = [
            scaling.actions.standardize(self._flat_action(action)),
            scaling.disturbances.standardize(model.data.disturbances[self._row]),
            self.np_random.standard_normal(self._state.shape[1], np.float32),
        ]
        inputs = (torch.from_numpy(row).expand(len(self._carry), -1) for row in rows)
        with torch.inference_mode(False), default_dtype(torch.float32):
            carry, state, outcomes = self._advance(self._carry, self._state, *inputs)
        flat = scaling.states.restore(state[self._member].numpy())
        reward, end_chance = outcomes[self._member].tolist()
        if not np.isfinite([*flat, reward]).all():
            return before, 0.0, False, True, {"diverged": True}
        self._carry, self._state, self._flat = carry.clone(), state.clone(), flat
        self._row, self._steps = (
            min(self._row + 1, self._replay.last_rows[self._row]),
            self._steps + 1,
        )
        after = self._observation()
        reward = (
            self.reward(before, action, after)
            if self.reward
            else scaling.rewards.restore(np.array([reward])).item()
        )
        terminated = model.terminates and end_chance > 0.5
        return after, float(reward), terminated, self._steps >= self.max_steps, {}

    @torch.no_grad()
    def _predict(
        self, carry: Tensor, state: Tensor, action: Tensor, disturbance: Tensor, noise: Tensor
    ) -> Sequence[Tensor]:
        model = self.model
        carry, (following,) = model.dynamics.run(carry, action[None], disturbance[None], noise)
        reward = model.rewards(torch.stack([state, following]), action[None], disturbance[None])
        outcomes = [model.outcomes.bounded(reward), model.outcomes.end_chance(following[None])]
        return carry, following, torch.cat(outcomes, -1)[0]

    def _flat_state(self, state: Any) -> Float[np.ndarray, " state"]:
        signals = self.model.signals
        space = self.observation_space if signals.interface else flat_vectors(len(signals.states))
        try:
            (flat,) = flatten_observations(space, state)
            if not np.isfinite(flat).all():
                raise ValueError("it is not finite")
        except (ValueError, TypeError, LookupError) as error:
            raise InputError(f"The state {state!r} does not fit the space {space}.") from error
        return flat

    def _flat_action(self, action: Any) -> Float[np.ndarray, " action"]:
        space = self.action_space
        try:
            (flat,) = flatten_actions(
                space, unflatten_actions(space, flatten_actions(space, action))
            )
            if not np.isfinite(flat).all():
                raise ValueError("it is not finite")
        except (ValueError, TypeError) as error:
            raise InputError(f"The action {action!r} does not fit the space {space}.") from error
        return flat

    def _observation(self) -> Any:
        flat = np.hstack([self._flat, self.model.data.disturbances[self._row]])
        return _nearest(self.observation_space, flat)


def _index(name: str, value: Any, size: int) -> int:
    if not (isinstance(value, Integral) and 0 <= int(value) < size):
        raise InputError(f"{name} must be a whole number from 0 to {size - 1}, not {value!r}.")
    return int(value)


def _box(rows: Float[np.ndarray, "row column"], margin: float) -> spaces.Box:
    low, high = rows.min(0), rows.max(0)
    reach = margin * np.where(high > low, high - low, 1)
    return spaces.Box((low - reach).astype(np.float32), (high + reach).astype(np.float32))


def _nearest(space: gymnasium.Space, flat: Float[np.ndarray, " column"]) -> Any:
    """The observation in the space that is closest to a predicted one."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = list(space.values() if isinstance(space, spaces.Dict) else space)
        pieces = np.split(flat, np.cumsum([spaces.flatdim(part) for part in parts])[:-1])
        values = tuple(map(_nearest, parts, pieces, strict=True))
        return dict(zip(space, values, strict=True)) if isinstance(space, spaces.Dict) else values
    if isinstance(space, spaces.MultiBinary):
        return (flat > 0.5).astype(space.dtype).reshape(space.shape)
    nearest = unflatten_actions(space, flat[None])
    return nearest[0] if isinstance(space, spaces.Discrete) else nearest[0, ...]
