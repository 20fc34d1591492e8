"""The time of each public call and command, on small and large inputs, and how it grows.

python benchmarks/interfaces.py [calls] [commands] [logs] [rounds]
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pandas as pd
from scipy.signal import lfilter

import modelgrad as mg


def timed(label: str, call: Callable[[], Any]) -> Any:
    started = time.perf_counter()
    result = call()
    print(f"{label}: {time.perf_counter() - started:.2f} s", flush=True)
    return result


def calls(folder: Path) -> None:
    from stable_baselines3 import PPO

    observation = np.ones(3, np.float32)
    actors = {
        "SB3's PPO": PPO("MlpPolicy", gymnasium.make("Pendulum-v1")),
        **{each: mg.train("Pendulum-v1", steps=100, method=each) for each in ("gradient", "mpc")},
    }
    for name, actor in actors.items():
        timer = timeit.Timer(lambda actor=actor: actor.predict(observation, deterministic=True))
        print(f"predict, {name}: {1e6 * np.median(timer.repeat(9, 200)) / 200:.0f} µs")
    for env, steps in (("Acrobot-v1", 500), ("Swimmer-v5", 50_000)):
        step_by_step(env, steps, folder / env)


def step_by_step(env: str, steps: int, folder: Path) -> None:
    print(f"{env}, {steps:,} steps")
    data = timed("  collect", lambda: mg.collect(env, steps=steps))
    model = timed("  fit", lambda: mg.fit(data))
    agent = timed("  control", lambda: mg.control(model))
    timed("  evaluate", lambda: mg.evaluate(agent))
    timed("  save", lambda: agent.save(folder))
    timed("  load", lambda: mg.load(folder))
    for ending in ("c", "onnx"):
        timed(f"  export {ending}", lambda ending=ending: agent.export(folder / f"policy.{ending}"))


def commands(folder: Path) -> None:
    """With caches of their own, so that the first command finds them empty."""
    caches = {"NUMBA_CACHE_DIR": str(folder / "numba"), "MPLCONFIGDIR": str(folder / "plots")}
    lines = [
        "train Pendulum-v1 --steps 600 --out cold",
        "train Pendulum-v1 --steps 600 --out warm",
        "--help",
        "collect modelgrad/PointMass-v0 --steps 500 --out point.csv",
        "fit point.csv --out point",
        "simulate point point.csv",
        "control point",
        "evaluate point",
        "export point policy.c",
        "excite --bounds u=0:1 --out signal.csv",
    ]
    for line in lines:
        command = [sys.executable, "-m", "modelgrad", *line.split()]
        options = {"cwd": folder, "env": os.environ | caches, "stdout": subprocess.DEVNULL}
        timed(line, lambda c=command, o=options: subprocess.run(c, check=True, **o))


def logs(folder: Path) -> None:
    for rows in (100_000, 1_000_000):
        for job in (write_log, use_log):  # each in a new process, so that peak memory is its own
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                pool.submit(job, rows, folder / f"{rows}.csv").result()


def write_log(rows: int, path: Path) -> None:
    """Four inputs in steps, and sixteen lagging, saturating, noisy sensors."""
    random = np.random.default_rng(0)
    inputs = random.uniform(-1, 1, (rows // 20, 4)).repeat(20, axis=0)
    drives = np.tanh(inputs @ random.normal(0, 0.5, (4, 16)))
    poles = random.uniform(0.7, 0.97, 16)
    states = [lfilter([0, 1 - p], [1, -p], u) for p, u in zip(poles, drives.T, strict=True)]
    table = np.hstack([np.transpose(states) + random.normal(0, 0.01, (rows, 16)), inputs])
    pd.DataFrame(table).add_prefix("c").to_csv(path, index=False, float_format="%.5f")


def use_log(rows: int, path: Path) -> None:
    print(f"A log of {rows:,} rows and 20 columns")
    names = [f"c{index}" for index in range(20)]
    data = timed("  read", lambda: mg.read(path, states=names[:16], actions=names[16:]))
    model = timed("  fit", lambda: mg.fit(data))
    timed("  simulate", lambda: model.simulate(data.states[:50], data.actions))
    timed("  save, with the report", lambda: model.save(path.with_suffix("")))
    report = (path.with_suffix("") / "report.html").stat().st_size / 1e6
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"  report {report:.1f} MB, peak memory {peak:.2f} GB", flush=True)


def rounds(folder: Path) -> None:
    agent = mg.train("Pendulum-v1", steps=30_000, out=folder / "long")
    full = [each for each in agent.metrics if each["steps"] > 4000][:-1]
    for part in (full[:10], full[-10:]):
        seconds = np.median([each["seconds"] for each in part])
        print(f"A round of train, at about {part[5]['steps']:,} steps: {seconds:.2f} s")


def main() -> None:
    parts = {each.__name__: each for each in (calls, commands, logs, rounds)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
