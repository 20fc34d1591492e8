"""The time of each feature on a small and a large input, from Python and from the command line.

python benchmarks/interfaces.py [small] [large] [actions] [million]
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
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pandas as pd
import torch
from scipy.signal import lfilter
from tasks import balance

import modelgrad as mg


def timed(label: str, call: Callable[[], Any], command: str | None = None) -> Any:
    """The command does the same in a new process, and also saves the run with its report."""
    started = time.perf_counter()
    result = call()
    line = f"{label}: {time.perf_counter() - started:.2f} s"
    if command:
        variables = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
        started, words = time.perf_counter(), [sys.executable, "-m", "modelgrad", *command.split()]
        subprocess.run(words, check=True, env=variables, stdout=subprocess.DEVNULL)
        line += f", as a command {time.perf_counter() - started:.1f} s"
    print(line, flush=True)
    return result


def write_log(rows: int, sensors: int, inputs: int) -> dict[str, Any]:
    """Inputs in steps, and lagging, saturating, noisy sensors with a few spikes, by the date."""
    random = np.random.default_rng(rows)
    actions = random.uniform(-1, 1, (rows // 20, inputs)).repeat(20, axis=0)
    drives = np.tanh(actions @ random.normal(0, 0.5, (inputs, sensors)))
    poles = random.uniform(0.7, 0.97, sensors)
    states = np.transpose(
        [lfilter([0, 1 - p], [1, -p], u) for p, u in zip(poles, drives.T, strict=True)]
    )
    states += random.normal(0, 0.003, states.shape)
    states[random.integers(rows, size=5), 0] = 9
    names = [f"y{n}" for n in range(sensors)], [f"u{n}" for n in range(inputs)]
    stamps = pd.date_range("2026-01-01", periods=rows, freq="s", name="time")
    table = pd.DataFrame(np.hstack([states, actions]), stamps, [*names[0], *names[1]])
    table.to_csv("log.csv", float_format="%.5f")
    return {"states": names[0], "actions": names[1], "time": "time"}


def from_a_log(rows: int, sensors: int, inputs: int, preview: int) -> None:
    roles = write_log(rows, sensors, inputs)
    flags = f"--states {','.join(roles['states'])} --actions {','.join(roles['actions'])}"
    data = timed("read", lambda: mg.read("log.csv", **roles))
    model = timed("fit", lambda: mg.fit(data), f"fit log.csv {flags} --time time --out rig")
    timed("simulate", lambda: mg.simulate(model, "log.csv"), "simulate rig log.csv")
    plan = torch.zeros(1, 10 * preview, inputs, requires_grad=True)
    timed("rollout", lambda: model.rollout(data.states[:1], plan)[0].sum().backward())
    control = partial(mg.control, model, track=["y0"])
    agent = timed("control", control, "control rig --track y0")
    for ending in ("c", "fmu", "onnx"):
        export = partial(agent.export, f"called.{ending}", force=True)
        timed(f"export {ending}", export, f"export rig command.{ending} --force")
    print(f"predict: {microseconds(agent, np.append(data.states[0], 0)):.0f} µs")
    command = f"control rig --track y0 --preview {preview}"
    timed("control with a preview", partial(control, preview=preview), command)


def in_an_environment(steps: int, table: str) -> None:
    vector = gymnasium.make_vec("Acrobot-v1", 8, "sync")
    data = timed("collect from 8 copies", lambda: mg.collect(vector, steps=20 * steps))
    mg.write(data, "earlier.csv")
    timed(
        "train for 100 steps with data",
        lambda: mg.train("Acrobot-v1", steps=100, data=data),
        "train Acrobot-v1 --steps 100 --data earlier.csv --out warm",
    )
    timed(
        "train with a start and limits",
        lambda: mg.train("CartPole-v1", steps=steps, start=balance, limits={"s0": (-2, 2)}),
        f"train CartPole-v1 --steps {steps} --start tasks:balance --limits s0=-2:2 --out careful",
    )
    timed(
        "train a table",
        lambda: mg.train(table, steps=10 * steps),
        f"train {table} --steps {10 * steps} --out table",
    )


def small() -> None:
    from_a_log(2000, 1, 1, 10)
    in_an_environment(200, "FrozenLake-v1")


def large() -> None:
    from_a_log(100_000, 16, 4, 100)
    in_an_environment(1000, "Taxi-v4")


def microseconds(actor: Any, observation: np.ndarray) -> float:
    timer = timeit.Timer(lambda: actor.predict(observation, None, deterministic=True))
    return 1e6 * float(np.median(timer.repeat(9, 200))) / 200


def actions() -> None:
    from stable_baselines3 import PPO

    actors = {
        "SB3's PPO": PPO("MlpPolicy", gymnasium.make("Pendulum-v1")),
        **{each: mg.train("Pendulum-v1", steps=100, method=each) for each in ("gradient", "mpc")},
    }
    for name, actor in actors.items():
        print(f"predict, {name}: {microseconds(actor, np.ones(3, np.float32)):.0f} µs")


def million() -> None:
    roles = write_log(1_000_000, 16, 4)
    data = timed("read", lambda: mg.read("log.csv", **roles))
    model = timed("fit", lambda: mg.fit(data))
    timed("simulate", lambda: model.simulate(data.states[:50], data.actions))
    timed("save, with the report", lambda: model.save("rig"))
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


def main() -> None:
    parts = {each.__name__: each for each in (small, large, actions, million)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    names = parser.parse_args().parts
    mg.train("Pendulum-v1", steps=20)  # which loads the code and the kernels
    for name in names:
        print(name.title())
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            parts[name]()


if __name__ == "__main__":
    main()
