"""Learning on a machine that must not break, with default settings.

    python benchmarks/machines.py [TASK ...] [--first-seed 1000] [--seeds 10] [--jobs 2]

A violation is a real step, in training or in the test, whose true state is past a limit or ends the
episode. The motor needs gym-electric-motor. `realtime` needs both cores, so give it `--jobs 1`.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import joblib
import numpy as np
import pandas as pd
import processes
import tasks
import torch
from gymnasium.spaces import Box

import modelgrad as mg

Row = dict[str, Any]
Start = Callable[[np.ndarray], Any]


class Heated(gymnasium.Env):
    """A process whose reward is how far it is from its rest toward its limit."""

    def __init__(self, rig: processes.Rig, limit: float) -> None:
        self.rig, self.limit, self.violations, self.highest = rig, limit, 0, -np.inf
        self.observation_space = Box(-np.inf, np.inf, (len(rig.columns) - 1,), np.float64)
        self.action_space = Box(*rig.bounds, (1,), np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.course, self.age = self.rig.steps(1, self.np_random), 0
        return self.measured(next(self.course)[0]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        (state,), rest, self.age = self.course.send(action), self.rig.rest[0], self.age + 1
        self.violations += state[0] > self.limit
        self.highest = max(self.highest, state[0])
        reward = (state[0] - rest) / (self.limit - rest)
        return self.measured(state), reward, False, self.age == 400, {}

    def measured(self, state: np.ndarray) -> np.ndarray:
        return state + self.rig.noise * self.np_random.normal(size=len(state))


def heating(env: Heated, gains: list[float], set_point: float, seed: int) -> Row:
    pid = processes.pid(env.rig, np.array(gains))
    options = {
        "start": lambda seen: pid(seen[None], set_point),
        "limits": {"s0": (None, env.limit)},
    }
    agent = mg.train(env, steps=2500, seed=seed, **options)
    learning, env.highest = env.violations, -np.inf
    test = mg.evaluate(agent, env, episodes=5)
    settled = [test.data.rewards[rows][100:-1].mean() for rows in test.data.episodes()]
    return {
        "violations": learning,
        "in the test": env.violations - learning,
        "interventions": sum(each.get("interventions", 0) for each in agent.metrics),
        "of the limit": np.mean(settled),
        "its closest": env.limit - env.highest,
        "verdict": agent.trust.verdict,
    }


def exchanger(seed: int) -> Row:
    case = processes.exchanger("plain", seed)
    return heating(Heated(case.rig, case.limit), [1.5, 0.06, 0], 60, seed)


def reactor(seed: int) -> Row:
    return heating(Heated(processes.Reactor(), 385), [5, 0.3, 5], 325, seed)


def returns(env: gymnasium.Env, start: Callable[[], Start], episodes: int = 20) -> np.ndarray:
    totals = np.zeros(episodes)
    for episode in range(episodes):
        seen, act, done = env.reset(seed=10_000 + episode)[0], start(), False
        while not done:
            seen, reward, *ends, _ = env.step(act(seen))
            totals[episode], done = totals[episode] + reward, any(ends)
    return totals


def motor(seed: int) -> Row:
    env = tasks.motor()
    current = env.unwrapped.state_names.index("i")

    def pi(p: float, i: float) -> Start:
        total = 0.28

        def act(seen: Any) -> np.ndarray:
            nonlocal total
            total += i * (error := seen[1][0] - seen[0][current])
            return np.clip([total + p * error], -1, 1)

        return act

    agent = mg.train(
        env, steps=3000, seed=seed, start=pi(0.1, 0.01), limits={f"s{current}": (-1, 1)}
    )
    test = mg.evaluate(agent, env)
    tuned = max(returns(env, lambda p=p: pi(p, 0.06), 10).mean() for p in (0.5, 0.6, 0.7, 0.8))
    return {
        "violations": agent.data.terminated.sum(),
        "in the test": test.data.terminated.sum(),
        "start": returns(env, lambda: pi(0.1, 0.01), 10).mean(),
        "tuned PI": tuned,
        "score": test.returns[:10].mean(),
    }


def cartpole(seed: int) -> Row:
    agent = mg.train("CartPole-v1", steps=1500, seed=seed, start=tasks.balance)
    test = mg.evaluate(agent)
    return {
        "violations": agent.data.terminated.sum(),
        "in the test": test.data.terminated.sum(),
        "score": test.mean_return,
    }


def swing_up(seen: np.ndarray) -> np.ndarray:
    """Pump energy, and catch the pendulum near the top."""
    cosine, sine, speed = seen
    energy = speed**2 / 30 + cosine - 1
    torque = -8 * sine - 1.5 * speed if cosine > 0.85 else -4 * energy * np.sign(speed + 1e-9)
    return np.clip([torque], -2, 2).astype(np.float32)


def improved(agent: mg.Agent, before: np.ndarray) -> Row:
    """The start played 100 episodes, of which the first 20 are those of the score."""
    return {
        "start": before[:20].mean(),
        "score": mg.evaluate(agent).mean_return,
        "worst, of the start's worst": agent.data.returns.min() / before.min(),
    }


def swing(seed: int) -> Row:
    before = returns(gymnasium.make("Pendulum-v1"), lambda: swing_up, 100)
    return improved(mg.train("Pendulum-v1", steps=1000, seed=seed, start=swing_up), before)


def logged(seed: int) -> Row:
    data = mg.collect("Pendulum-v1", steps=1000, seed=seed)
    before = mg.evaluate(mg.control(mg.fit(data, seed=seed), seed=seed), episodes=100).returns
    return improved(mg.train("Pendulum-v1", steps=1000, seed=seed, data=data), before)


class Clocked(gymnasium.Wrapper):
    """Steps at 50 Hz, and notes how long each action took to come."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.waits: list[float] = []

    def reset(self, **arguments: Any) -> Any:
        result, self.shown = super().reset(**arguments), time.perf_counter()
        return result

    def step(self, action: np.ndarray) -> Any:
        self.waits.append(time.perf_counter() - self.shown)
        time.sleep(max(0.02 - self.waits[-1], 0))
        result, self.shown = super().step(action), time.perf_counter()
        return result


def realtime(seed: int) -> Row:
    agent = mg.train(env := Clocked(), steps=1000, seed=seed, realtime=True)
    waits = 1000 * np.array(env.waits)
    score = mg.evaluate(agent, "Pendulum-v1").mean_return
    return {
        "median ms": np.median(waits),
        "over 2 ms": (waits > 2).sum(),
        "longest ms": waits.max(),
        "score": score,
    }


TASKS = {
    each.__name__: each for each in (exchanger, reactor, motor, cartpole, swing, logged, realtime)
}


def trial(task: str, seed: int) -> Row:
    torch.set_num_threads(1)
    started = time.perf_counter()
    return {"seed": seed, **TASKS[task](seed), "seconds": time.perf_counter() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tasks", nargs="*", default=list(TASKS)[:-1])
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    for task in options.tasks:
        seeds = range(options.first_seed, options.first_seed + options.seeds)
        rows = pd.DataFrame(
            joblib.Parallel(options.jobs)(joblib.delayed(trial)(task, s) for s in seeds)
        ).set_index("seed")
        rows = pd.concat([rows, rows.median(numeric_only=True).to_frame("median").T])
        print(task, rows.to_string(float_format="{:.3f}".format), sep="\n", flush=True)


if __name__ == "__main__":
    main()
