"""Gymnasium's and Stable-Baselines3's vector environments, behind one way of stepping them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import vector
from gymnasium.vector import AutoresetMode


class Outcome(NamedTuple):
    observation: Any
    reward: Any
    terminated: bool
    truncated: bool
    success: Any


# By copy: the steps that were taken, and the first observation of each episode that then began.
Stepped = tuple[dict[int, Outcome], dict[int, Any]]


class Vector:
    """Copies that all step at once, and begin their next episodes by themselves."""

    def __init__(self, env: Any, observation_space: Any, action_space: Any) -> None:
        self.env, self.size = env, env.num_envs
        self.observation_space, self.action_space = observation_space, action_space
        self._batch = vector.utils.batch_space(observation_space, self.size)

    def reset(self, seed: int | None) -> list[Any]:
        """Copy i is reset with seed + i."""
        raise NotImplementedError

    def step(self, actions: np.ndarray) -> Stepped:
        raise NotImplementedError

    def close(self) -> None:
        self.env.close()

    def _each(self, observations: Any) -> list[Any]:
        return list(vector.utils.iterate(self._batch, observations))


class GymnasiumVector(Vector):
    def __init__(self, env: vector.VectorEnv) -> None:
        super().__init__(env, env.single_observation_space, env.single_action_space)
        # The metadata may be shared with other environments of the class, so it comes second.
        mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", mode))

    def reset(self, seed: int | None) -> list[Any]:
        self._resetting = np.zeros(self.size, bool)
        return self._each(self.env.reset(seed=seed)[0])

    def step(self, actions: np.ndarray) -> Stepped:
        batch, rewards, terminated, truncated, info = self.env.step(actions)
        seen, ended, steps, starts = self._each(batch), terminated | truncated, {}, {}
        for copy, observation in enumerate(seen):
            told = info
            if self._resetting[copy]:  # its action was ignored
                starts[copy] = observation
                continue
            if ended[copy] and self.mode is AutoresetMode.SAME_STEP:
                starts[copy] = observation
                observation, told = info["final_obs"][copy], info.get("final_info", {})
            ends = bool(terminated[copy]), bool(truncated[copy])
            steps[copy] = Outcome(observation, rewards[copy], *ends, _success(told, copy))
        if self.mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif self.mode is AutoresetMode.DISABLED and ended.any():
            fresh = self._each(self.env.reset(options={"reset_mask": ended})[0])
            starts = {copy: fresh[copy] for copy in np.flatnonzero(ended).tolist()}
        return steps, starts


def _success(info: Mapping[str, Any], copy: int) -> Any:
    told = "is_success" in info and ("_is_success" not in info or info["_is_success"][copy])
    return info["is_success"][copy] if told else None


class BaselinesVector(Vector):
    def __init__(self, env: Any) -> None:
        super().__init__(env, env.observation_space, env.action_space)

    def reset(self, seed: int | None) -> list[Any]:
        if seed is not None:
            self.env.seed(seed)
        return self._each(self.env.reset())

    def step(self, actions: np.ndarray) -> Stepped:
        batch, rewards, ended, infos = self.env.step(actions)
        steps, starts = {}, {}
        for copy, (observation, info) in enumerate(zip(self._each(batch), infos, strict=True)):
            cut = bool(ended[copy] and info.get("TimeLimit.truncated"))
            if ended[copy]:
                starts[copy], observation = observation, info["terminal_observation"]
            ends = bool(ended[copy]) and not cut, cut
            steps[copy] = Outcome(observation, rewards[copy], *ends, info.get("is_success"))
        return steps, starts


def as_vector(env: Any) -> Vector | None:
    if isinstance(env, vector.VectorEnv):
        return GymnasiumVector(env)
    return BaselinesVector(env) if hasattr(env, "step_wait") and hasattr(env, "num_envs") else None
