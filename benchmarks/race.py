"""Seconds to the threshold: modelgrad against the fastest model-free peer on each task.

    pip install stable-baselines3 sbx-rl "gymnasium[mujoco]"
    python benchmarks/race.py

Each run is a new process on one core, one at a time. Imports and scoring are off the clock.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from typing import Any

from tasks import FIRST_SEED, TASKS, Stopwatch, Task, summary

PEER_SCORES_EVERY, PEER_SECONDS = 250, 600
# The settings are RL Baselines3 Zoo's where it has any, with CrossQ's critic narrowed to 256.
CROSSQ = {"policy_delay": 2, "policy_kwargs": {"net_arch": [256, 256]}}
CARTPOLE_PPO = {
    "n_steps": 32,
    "batch_size": 256,
    "gae_lambda": 0.8,
    "gamma": 0.98,
    "n_epochs": 20,
    "learning_rate": lambda left: 1e-3 * left,
    "clip_range": lambda left: 0.2 * left,
}
# The peer, its settings, its copies of the environment, and the steps that its schedules span.
PEERS: dict[str, tuple[str, dict[str, Any], int, int]] = {
    "pendulum": ("SBX CrossQ", CROSSQ, 1, 10**6),
    "cartpole": ("SB3 PPO", CARTPOLE_PPO, 8, 10**5),
    "inverted": ("SB3 PPO", {}, 1, 10**6),
    "reacher": ("SBX CrossQ", CROSSQ, 1, 10**6),
}


def run_modelgrad(task: Task, seed: int) -> Stopwatch:
    from modelgrad import train
    from modelgrad.compute.capture import engine

    engine()  # which loads the compiled kernels from the disk, as part of importing
    watch = Stopwatch(task)
    train(task.env, steps=task.budget, seed=seed, callback=lambda a: watch.score(a, a.steps))
    return watch


def run_peer(name: str, seed: int) -> Stopwatch:
    import torch._dynamo  # noqa: F401  (which Adam would import on the clock)
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env

    peer, settings, copies, steps = PEERS[name]
    if peer == "SBX CrossQ":
        import jax
        from sbx import CrossQ

    class Scoring(BaseCallback):
        due, over = PEER_SCORES_EVERY, False

        def _on_rollout_start(self) -> None:
            if (taken := self.model.num_timesteps) >= self.due:
                if peer == "SBX CrossQ":
                    jax.block_until_ready(self.model.policy.qf_state)
                self.over = watch.score(self.model, taken) or watch.seconds > PEER_SECONDS
                self.due = taken - taken % PEER_SCORES_EVERY + PEER_SCORES_EVERY

        def _on_step(self) -> bool:
            return not self.over

    watch = Stopwatch(TASKS[name])
    algorithm = CrossQ if peer == "SBX CrossQ" else PPO
    env = make_vec_env(TASKS[name].env, copies, seed=seed)
    algorithm("MlpPolicy", env, seed=seed, device="cpu", **settings).learn(steps, Scoring())
    return watch


def in_new_process(who: str, name: str, seed: int) -> tuple[float, float]:
    """Steps and seconds to the threshold. A peer that ran out of time counts the time it had."""
    alone = {**os.environ, "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, __file__, name, "--only", who, "--first-seed", str(seed)]
    output = subprocess.run(command, env=alone, check=True, stdout=subprocess.PIPE, text=True)
    if reached := json.loads(output.stdout.splitlines()[-1]):
        return reached["steps"], reached["seconds"]
    return math.inf, PEER_SECONDS if who == "peer" else math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(PEERS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--peer-seeds", type=int, help="fewer for the peers, which are slow")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--only", choices=("modelgrad", "peer"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        (name,), seed = options.tasks, options.first_seed
        watch = run_peer(name, seed) if options.only == "peer" else run_modelgrad(TASKS[name], seed)
        return print(json.dumps(watch.reached))

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    ratios = []
    for name in options.tasks:
        medians = []
        for who, count in (
            ("modelgrad", options.seeds),
            ("peer", options.peer_seeds or options.seeds),
        ):
            runs = [in_new_process(who, name, options.first_seed + i) for i in range(count)]
            steps, seconds = map(list, zip(*runs, strict=True))
            medians.append(statistics.median(seconds))
            label = PEERS[name][0] if who == "peer" else who
            print(f"{name}, {label}: {summary(steps, ',.0f')} steps, {summary(seconds, '.2f')} s")
        ratios.append(medians[1] / medians[0])
        print(f"{name}: {ratios[-1]:.1f} times sooner", flush=True)
    return print(f"Geometric mean: {math.prod(ratios) ** (1 / len(ratios)):.1f} times sooner")


if __name__ == "__main__":
    main()
