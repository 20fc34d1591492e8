"""A point that accelerates toward a target: a task whose exact optimum is known."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from jaxtyping import Float

from modelgrad.errors import InputError

GOAL_RADIUS = 0.1


class PointMass(gymnasium.Env[np.ndarray, np.ndarray]):
    """Observes (x, v) and takes an acceleration a in [-1, 1]^d.

    v' = (1 - friction) v + alpha_v a, and x' = x + alpha_x v. The reward is -|x - target|^2, or,
    if `sparse`, 1 within 0.1 of the target. Both right-hand sides read the old x and v.
    """

    def __init__(
        self,
        d: int = 2,
        alpha_v: float = 0.1,
        alpha_x: float = 0.1,
        target: float | Sequence[float] = 0.5,
        friction: float = 0.0,
        sparse: bool = False,
    ) -> None:
        if not isinstance(d, int) or d < 1:
            raise InputError(f"d must be a whole number of at least 1, not {d!r}.")
        if not (alpha_v > 0 and alpha_x > 0):
            raise InputError(f"alpha_v and alpha_x must be above 0, not {alpha_v} and {alpha_x}.")
        if not 0 <= friction <= 1:
            raise InputError(f"friction must lie between 0 and 1, not {friction}.")
        if np.shape(target) not in ((), (d,)):
            raise InputError(f"target must be one number or {d} numbers, not {target!r}.")
        self.d, self.alpha_v, self.alpha_x = d, alpha_v, alpha_x
        self.friction, self.sparse = friction, sparse
        self.target = np.full(d, target, dtype=np.float64)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2 * d,), np.float32)
        self.action_space = gymnasium.spaces.Box(-1.0, 1.0, (d,), np.float32)
        self.position, self.velocity = np.zeros(d), np.zeros(d)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Float[np.ndarray, " state"], dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.velocity = self.np_random.uniform(-1, 1, self.d), np.zeros(self.d)
        return self._observe(), {}

    def step(
        self, action: Float[np.ndarray, " d"]
    ) -> tuple[Float[np.ndarray, " state"], float, bool, bool, dict[str, Any]]:
        distance = float(np.linalg.norm(self.position - self.target))
        reward = float(distance <= GOAL_RADIUS) if self.sparse else -(distance**2)
        self.position = self.position + self.alpha_x * self.velocity
        self.velocity = (1 - self.friction) * self.velocity + self.alpha_v * np.clip(action, -1, 1)
        return self._observe(), reward, False, False, {}

    def _observe(self) -> Float[np.ndarray, " state"]:
        return np.concatenate([self.position, self.velocity], dtype=np.float32)
