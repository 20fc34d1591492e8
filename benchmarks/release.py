"""Seconds against an earlier release, side by side on one core.

    git worktree add ../release 90656ea
    python benchmarks/release.py ../release [WORK ...] [--seeds 3]

Each run is a new process. Imports and scoring are off the clock, except in `load`.
"""

import argparse
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import processes
from gymnasium.spaces import Box
from tasks import SUITE, TASKS, Stopwatch, summary

import modelgrad as mg


class Sensors(gymnasium.Env):
    """Eight hidden states that should be near 0, seen through many saturating, noisy sensors."""

    def __init__(self, count: int) -> None:
        random = np.random.default_rng(count)
        self.mixing, self.effects = random.normal(0, 0.3, (8, count)), random.normal(0, 0.2, (2, 8))
        self.observation_space, self.action_space = Box(-2, 2, (count,)), Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state, self.age = self.np_random.normal(size=8), 0
        return self.measured(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.state, self.age = 0.95 * self.state + action @ self.effects, self.age + 1
        return self.measured(), -self.state @ self.state, False, self.age == 50, {}

    def measured(self) -> np.ndarray:
        seen = np.tanh(self.state @ self.mixing)
        return self.np_random.normal(seen, 0.01).astype(np.float32)


def timed(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def to_score(name: str, score: float, steps: int, seed: int) -> float:
    """Scored every 1,000 steps. A run that never gets there counts the time that it had."""
    watch = Stopwatch(task := TASKS[name])

    def reached(agent: mg.Agent) -> bool:
        if agent.steps >= 1000 * (1 + len(watch.curve)):
            watch.score(agent, agent.steps)
        return any(point["score"] >= score for point in watch.curve)

    mg.train(task.env, steps=steps, seed=seed, callback=reached)
    print(watch.curve[-1], file=sys.stderr)
    return watch.curve[-1]["seconds"]


def whole(name: str, seed: int) -> float:
    watch = Stopwatch(task := TASKS[name])
    watch.score(mg.train(task.env, steps=task.budget, seed=seed), task.budget)
    print(watch.curve[-1], file=sys.stderr)
    return watch.curve[-1]["seconds"]


def log(seed: int) -> float:
    case = processes.drawn(seed)
    data = mg.read(case.log, states=["y"], actions=["u"])
    task = {"track": ["y"], "bounds": {"u": case.rig.bounds}, "limits": {"y": (None, case.limit)}}
    return timed(lambda: mg.control(mg.fit(data, seed=seed), seed=seed, **task))


def sensors(count: int, steps: int, seed: int) -> float:
    return timed(lambda: mg.train(Sensors(count), steps=steps, seed=seed))


def many_states(seed: int) -> float:
    env, random = Sensors(150), np.random.default_rng(seed)
    actions = random.uniform(-1, 1, (600, 2)).repeat(5, 0)
    states = [env.reset(seed=seed)[0], *(env.step(action)[0] for action in actions[:-1])]
    data = mg.read(
        pd.DataFrame(np.hstack([states, actions])), states=[*range(150)], actions=[150, 151]
    )
    seconds = timed(lambda: mg.fit(data, seed=seed))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"Peak memory: {peak:.2f} GB", file=sys.stderr)
    return seconds


def load(seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        mg.train("Pendulum-v1", steps=200, seed=seed, out=(run := f"{folder}/run"))
        line = f"import modelgrad; modelgrad.load({run!r}).predict([1.0, 0.0, 0.0])"
        start = partial(subprocess.run, [sys.executable, "-c", line], check=True)
        return min(timed(start) for _ in range(3))


WORK: dict[str, Callable[[int], float]] = {
    "hopper-3000": partial(to_score, "hopper", 3000, 30_000),
    "walker-900": partial(to_score, "walker-walk", 900, 25_000),
    **{name: partial(whole, name) for name in SUITE},
    "log": log,
    "32-sensors": partial(sensors, 32, 50),
    "1024-sensors": partial(sensors, 1024, 50),
    "256-sensors": partial(sensors, 256, 300),
    "150-states": many_states,
    "load": load,
}


def in_new_process(source: Path, name: str, seed: int) -> float:
    path = os.pathsep.join([str(source / "src"), os.environ.get("PYTHONPATH", "")])
    alone = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    command = [sys.executable, __file__, str(source), name, "--here", "--first-seed", str(seed)]
    done = subprocess.run(command, env=alone, stdout=subprocess.PIPE, text=True, check=False)
    return math.inf if done.returncode else float(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("release", type=Path)
    parser.add_argument("work", nargs="*", default=list(WORK))
    parser.add_argument("--first-seed", type=int, default=11_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--here", action="store_true", help="time this process's modelgrad, once")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for name in options.work:
        if options.here:
            mg.train("Pendulum-v1", steps=20)  # which loads the code and the kernels
            print(WORK[name](seeds[0]))
            continue
        ours, theirs = (
            [in_new_process(source, name, seed) for seed in seeds]
            for source in (Path(__file__).parents[1], options.release)
        )
        ratio = statistics.median(theirs) / statistics.median(ours)
        print(f"{name}: {summary(ours, '.2f')} s, release {summary(theirs, '.2f')} s, {ratio:.1f}")


if __name__ == "__main__":
    main()
