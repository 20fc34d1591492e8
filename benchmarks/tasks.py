"""The benchmark tasks, and the stopwatch that both modelgrad and its peers run against."""

import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector.utils import concatenate, create_empty_array
from gymnasium.wrappers import TransformAction, TransformObservation

import modelgrad  # noqa: F401  (registers the point mass)

FIRST_SEED, FIRST_SCORING_SEED = 100, 10_000


@dataclass(frozen=True)
class Task:
    env: str
    threshold: float
    # The real steps within which the threshold should be met, and the steps that a run gets.
    target: int
    budget: int
    episodes: int = 20
    options: dict[str, Any] = field(default_factory=dict)
    # Whether the score is the share of episodes that end with `is_success`.
    by_success: bool = False


def without_velocity() -> gymnasium.Env:
    return TransformObservation(gymnasium.make("Pendulum-v1"), lambda s: s[:2], Box(-1, 1, (2,)))


def with_noise() -> gymnasium.Env:
    env = gymnasium.make("Pendulum-v1")
    space = Box(-np.inf, np.inf, (3,), np.float64)
    seen = TransformObservation(env, lambda s: s + env.np_random.normal(0, 0.05, 3), space)
    return TransformAction(seen, lambda a: a + env.np_random.normal(0, 0.3, 1), env.action_space)


def balance(seen: np.ndarray) -> int:
    """A rule that keeps CartPole up."""
    return int(seen @ [0.02, 0.1, 1, 0.25] > 0)


class Late(gymnasium.Wrapper):
    """Each action arrives six steps late."""

    def reset(self, **arguments: Any) -> Any:
        self.pipe = [0 * self.action_space.low] * 6
        return super().reset(**arguments)

    def step(self, action: np.ndarray) -> Any:
        self.pipe.append(action)
        return super().step(self.pipe.pop(0))


def motor() -> gymnasium.Env:
    import gym_electric_motor

    env = gym_electric_motor.make("Cont-CC-PermExDc-v0", visualization=())
    return gymnasium.wrappers.TimeLimit(env, 200)


class Twice(gymnasium.Wrapper):
    """Each action is applied twice, and the two rewards are added."""

    def step(self, action: np.ndarray) -> Any:
        first, (seen, second, *rest) = super().step(action)[1], super().step(action)
        return seen, first + second, *rest


def from_suite(name: str) -> gymnasium.Env:
    return Twice(gymnasium.make(f"shimmy:dm_control/{name}-v0", disable_env_checker=True))


# The DeepMind Control tasks, with the best published score after 50,000 decisions.
SUITE = {
    "acrobot-swingup": 244,
    "ball_in_cup-catch": 976,
    "cartpole-swingup": 879,
    "cheetah-run": 822,
    "finger-spin": 967,
    "hopper-stand": 603,
    "reacher-hard": 901,
    "walker-walk": 953,
}

for each in SUITE:
    gymnasium.register(f"suite/{each}-v0", partial(from_suite, each))
gymnasium.register("LatePendulum-v0", lambda: Late(gymnasium.make("Pendulum-v1")))
gymnasium.register("Motor-v0", motor)
gymnasium.register(
    "ShortCliffWalking-v0", lambda: gymnasium.make("CliffWalking-v1", max_episode_steps=100)
)
gymnasium.register("PendulumWithoutVelocity-v0", without_velocity)
gymnasium.register("NoisyPendulum-v0", with_noise)
gymnasium.register(
    "SparsePointMass-v0", lambda: gymnasium.make("modelgrad/PointMass-v0", sparse=True)
)

TASKS = {
    "pendulum": Task("Pendulum-v1", -200, 300, 900),
    "cartpole": Task("CartPole-v1", 475, 300, 900),
    "inverted": Task("InvertedPendulum-v5", 950, 200, 600),
    "reacher": Task("Reacher-v5", -5, 2500, 7500),
    "double": Task("InvertedDoublePendulum-v5", 9000, 2000, 6000),
    "mountain": Task("MountainCarContinuous-v0", 90, 3000, 9000),
    "pendulum-800": Task("Pendulum-v1", -200, 400, 800),
    "no-velocity": Task("PendulumWithoutVelocity-v0", -220, 3000, 3000),
    "noisy": Task("NoisyPendulum-v0", -220, 2000, 2000),
    "sparse": Task("SparsePointMass-v0", 25, 10_000, 10_000),
    "late": Task("LatePendulum-v0", -300, 4000, 4000),
    "motor": Task("Motor-v0", -1.5, 3000, 3000),
    "lake": Task("FrozenLake-v1", 0.65, 5000, 5000, episodes=200),
    "cliff": Task("ShortCliffWalking-v0", -15, 2000, 2000),
    "taxi": Task("Taxi-v4", 6, 20_000, 20_000),
    "lander": Task("LunarLander-v3", 200, 30_000, 30_000),
    "continuous-lander": Task("LunarLanderContinuous-v3", 200, 30_000, 30_000),
    "swimmer": Task("Swimmer-v5", 250, 20_000, 20_000, episodes=5),
    "fetch": Task("gymnasium_robotics:FetchReach-v4", 0.95, 4000, 4000, by_success=True),
    "parking": Task("highway_env:parking-v0", 0.8, 15_000, 15_000, by_success=True),
    "cem": Task("CartPole-v1", 475, 100_000, 100_000, options={"method": "cem"}),
    "reinforce": Task("CartPole-v1", 475, 200_000, 200_000, options={"method": "reinforce"}),
    "mpc": Task("Pendulum-v1", -200, 1000, 1000, options={"method": "mpc"}),
    "hopper": Task("Hopper-v5", 3000, 15_000, 15_000, episodes=5),
    "cheetah": Task("HalfCheetah-v5", 7500, 30_000, 30_000, episodes=5),
    "walker": Task("Walker2d-v5", 4000, 30_000, 30_000, episodes=5),
    **{
        name: Task(f"suite/{name}-v0", 0.9 * best, 25_000, 25_000, episodes=10)
        for name, best in SUITE.items()
    },
}


def score(task: Task, agent: Any) -> float:
    """The mean return of anything with SB3's `predict`, acting deterministically."""
    envs = [gymnasium.make(task.env, disable_env_checker=True) for _ in range(task.episodes)]
    seen = [env.reset(seed=FIRST_SCORING_SEED + i)[0] for i, env in enumerate(envs)]
    running, total, state, space = set(range(len(envs))), 0.0, None, envs[0].observation_space
    while running:
        batch = concatenate(space, seen, create_empty_array(space, len(seen)))
        actions, state = agent.predict(batch, state, deterministic=True)
        for i in sorted(running):
            seen[i], reward, terminated, truncated, info = envs[i].step(actions[i])
            total += 0 if task.by_success else float(reward)
            if terminated or truncated:
                running.remove(i)
                total += task.by_success and bool(info["is_success"])
    return total / len(envs)


class Stopwatch:
    """Runs from its making, except while it scores."""

    def __init__(self, task: Task) -> None:
        self.task, self._started = task, time.perf_counter()
        self.curve: list[dict[str, float]] = []
        # The first point of the curve that met the threshold.
        self.reached: dict[str, float] | None = None

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def score(self, agent: Any, steps: int) -> bool:
        point = {"steps": steps, "seconds": self.seconds, "score": score(self.task, agent)}
        self.curve.append(point)
        if not self.reached and point["score"] >= self.task.threshold:
            self.reached = point
        self._started = time.perf_counter() - point["seconds"]
        return bool(self.reached)


def summary(values: list[float], form: str) -> str:
    """The median and the range. A run that never got there counts as infinite."""
    low, middle, high = (format(x, form) for x in (min(values), np.median(values), max(values)))
    return f"{middle} ({low} to {high})".replace("inf", "never")
