"""A guarded policy for Python callers: Gymnasium's values in and out, in microseconds."""

import threading
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Float

from modelgrad.compute.capture import Captured
from modelgrad.compute.runtime import default_dtype, learning
from modelgrad.deployment.guard import ABSURD, FAULT_AFTER, Guarded
from modelgrad.envs.spaces import flatten_observations, is_batch
from modelgrad.errors import InputError, SensorFault
from modelgrad.wording import count

State = Float[np.ndarray, "row state"]
# Each size of batch has a recording of its own. This many are kept.
RECORDINGS = 16
# Stands for a `state` that was left out.
OWN: Any = Ellipsis


class Call:
    """One method of a guarded policy, recorded for a number of rows, with its inputs as arrays."""

    def __init__(
        self, method: Callable[..., Any], rows: int, sizes: list[int], eager: bool
    ) -> None:
        self._captured = Captured(lambda row: [torch.cat(method(*row.split(sizes, -1)), -1)])
        with learning(eager), torch.no_grad():
            self._packed = torch.zeros(rows, sum(sizes))
            # Recording rounds differently from replaying, so no caller gets the first result.
            self._captured(self._packed)
        # `extra` is the noise of a draw, or the action that is followed.
        self.centred, self.state, self.extra = (t.numpy() for t in self._packed.split(sizes, -1))

    def run(self) -> Float[np.ndarray, "row result"]:
        if torch.get_default_dtype() is torch.float32:
            return self._captured(self._packed)[0].numpy().copy()
        with default_dtype(torch.float32):  # for a call that is not replayed
            return self.run()


class Predictor:
    def __init__(self, guarded: Guarded, seed: int, eager: bool) -> None:
        self._eager = eager
        self.guarded, self._random = guarded, np.random.default_rng(seed)
        self._values, self._remembers = len(guarded.safe), guarded.policy.memory_size > 0
        space = guarded.signals.action_space
        self._shape, self._dtype = space.shape or (), space.dtype
        self._discrete = isinstance(space, spaces.Discrete)
        self._call = lru_cache(RECORDINGS)(self._record)
        # For each size of batch, the state of the calls that pass none.
        self._own: dict[int, State] = {}
        # A recording works in buffers of its own, so two threads must take turns.
        self._turn = threading.Lock()

    def predict(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool, future: Any
    ) -> tuple[Any, State | None]:
        flat, batched = self._flatten(observation)
        with self._turn:
            call = self._call("decide" if deterministic else "draw", len(flat))
            self._fill(call, flat, state, episode_start, future)
            if not deterministic:
                call.extra[:] = self._random.standard_normal(call.extra.shape)
            result = call.run()
            following = self._keep(result[:, self._values :], state)
        misses = result[:, self._values]
        actions = result[:, : self._values].reshape(len(flat), *self._shape)
        if self._dtype == np.float64:  # float32 may have no number between close bounds
            low, high = (bound.reshape(self._shape) for bound in self.guarded.actions.range)
            actions = np.minimum(np.maximum(actions, low), high)
        actions = actions.astype(self._dtype)
        action = actions if batched else actions[0] if self._discrete else actions[0, ...]
        if np.count_nonzero(misses):
            self._check(flat, state, misses, action, following)
        return action, following

    def follow(self, observation: Any, applied: Any, state: Any) -> State | None:
        flat, _ = self._flatten(observation)
        try:
            values = np.asarray(applied, float).reshape(len(flat), self._values)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"applied must hold {self._values} numbers for each observation, not {applied!r}."
            ) from error
        if not self._remembers:
            return None
        with self._turn:
            call = self._call("follow", len(flat))
            self._fill(call, flat, state, None, None)
            call.extra[:] = values
            return self._keep(call.run(), state)

    def _record(self, name: str, rows: int) -> Call:
        guarded = self.guarded
        method, extra = {
            "decide": (lambda seen, state, _: guarded(seen, state), 0),
            "draw": (guarded.forward, guarded.policy.head.size),
            "follow": (lambda seen, state, used: [guarded.follow(seen, used, state)], self._values),
        }[name]
        sizes = [len(guarded.centre), guarded.state_size, extra]
        return Call(method, rows, sizes, self._eager)

    def _flatten(self, observation: Any) -> tuple[Float[np.ndarray, "row observation"], bool]:
        layout = self.guarded.layout
        space = layout.space
        try:
            batched, flat = is_batch(space, observation), flatten_observations(space, observation)
            if not len(flat):
                raise ValueError("the batch is empty")
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise InputError(
                f"The observation does not fit this agent: {error}. "
                f"It takes {space if layout.native else list(layout.names)}."
            ) from error
        return flat, batched

    def _coming(self, future: Any, rows: int) -> Float[np.ndarray, "row value"]:
        """The future as the guard takes it, with NaN where it is missing."""
        layout = self.guarded.layout
        if not layout.preview:
            raise InputError("This agent looks at no future. Give control a preview for that.")
        coming = np.full((rows, layout.preview, len(layout.previewed)), np.nan)
        try:
            if hasattr(future, "columns") and set(layout.previewed) <= set(future.columns):
                future = future[list(layout.previewed)]
            given = np.asarray([] if future is None else future, float)
            if given.shape != (0,):
                if given.ndim < 2 or given.shape[-1] != len(layout.previewed):
                    raise ValueError(f"it has the shape {given.shape}")
                coming[:, : given.shape[-2]] = given[..., : layout.preview, :]
        except (ValueError, TypeError) as error:
            raise InputError(
                f"future must have a row for each coming sample, with the columns "
                f"{list(layout.previewed)}, but {error}."
            ) from error
        return coming.reshape(rows, -1).clip(-2 * ABSURD, 2 * ABSURD)

    def _fill(
        self, call: Call, flat: np.ndarray, state: Any, episode_start: Any, future: Any
    ) -> None:
        if future is not None or self.guarded.layout.preview:
            flat = np.hstack([flat, self._coming(future, len(flat))])
        call.centred[:] = flat - self.guarded.centre
        try:
            if state is None or state is OWN or not self._remembers:
                call.state[:] = self._own.get(len(flat), 0)
            else:
                call.state[:] = np.asarray(state).reshape(call.state.shape)
            if state is None:  # the count goes on, so that a dead sensor raises all the same
                call.state[:, 1:] = 0
            elif episode_start is not None:
                call.state[np.asarray(episode_start, bool).reshape(-1)] = 0
        except (ValueError, TypeError, IndexError) as error:
            raise InputError(
                f"For {len(flat)} observations, state must be what the last call returned, of "
                f"shape {call.state.shape}, and episode_start must hold {len(flat)} flags."
            ) from error

    def _keep(self, following: State, given: Any) -> State | None:
        if given is None or given is OWN or not self._remembers:
            self._own[len(following)] = following.copy()
        return following if self._remembers else None

    def _check(
        self, flat: np.ndarray, given: Any, misses: np.ndarray, action: Any, state: State | None
    ) -> None:
        """Raise if a step that went wrong was more than a glitch."""
        if given is not None and given is not OWN and not np.isfinite(given).all():
            raise InputError("state is not finite. Pass what the last call returned, or None.")
        if misses.max() >= FAULT_AFTER:
            row = misses.argmax()
            cause = "; ".join(self._causes(flat[row], None if state is None else state[row]))
            raise SensorFault(
                f"At least {FAULT_AFTER} observations in a row were unusable"
                f"{cause and f' ({cause})'}. Check the sensor. This error's `action` is the safe "
                f"action, which holds until {count(self.guarded.restart_after, 'good observation')}"
                " in a row.",
                action,
                state,
            )

    def _causes(self, flat: np.ndarray, state: np.ndarray | None) -> Iterator[str]:
        guarded = self.guarded
        for name, value, low, high in zip(guarded.layout.names, flat, *guarded.valid, strict=True):
            if not abs(value) < ABSURD:
                yield f"no valid number for {name!r}"
            elif not low <= value <= high:
                yield f"{name!r} reads {value:g}, and `valid` is {low:.4g} to {high:.4g}"
        if guarded.watch and state is not None:
            record = guarded.watch.split(guarded.split(torch.from_numpy(state[None])).watched)
            for index in record.accused[0].nonzero()[:, 0].tolist():
                value = record.suspect[0, index].item() + guarded.centre[index]
                yield f"{guarded.layout.names[index]!r} jumped to or stuck at {value:.6g}"
