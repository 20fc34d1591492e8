"""From a log to a controller, against a PID tuned on the true rig for the very same test.

    python benchmarks/rigs.py [--data FOLDER] [--seeds 0 1 2] [--rigs oven tanks levitator disk]

Three rigs are simulated here and logged for 3,000 noisy rows. The fourth is the unbalanced disk of
G. Beintema, TU Eindhoven: its public log, from FOLDER, and its authors' equations.

Each test runs on the rig with its gain at 80%, 100% and 130%. The error is the mean absolute
error. The offset is the mean error over the last fifth of a set point, at its worst, as a share of
the set points' range. The load test adds a constant to the actions while a set point is held, and
the delay test adds one step of delay; both give the mean absolute error over their last fifth, as
the same share.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.optimize import differential_evolution

import modelgrad as mg

ROWS, GAINS = 3000, np.array([0.8, 1.0, 1.3])
Batch = Float[np.ndarray, "copy column"]
# From the measurements and the set points to the actions.
Controller = Callable[[Batch, Batch], Batch]


@dataclass(frozen=True, kw_only=True)
class Rig:
    # The rate of change of the hidden state, of which the first columns are measured.
    slope: Callable[[Batch, Batch], Batch]
    rest: list[float]
    states: list[str]
    bounds: dict[str, tuple[float, float]]
    dt: float
    noise: float
    # One row for each stretch of `hold` steps, with a column for each of the first states.
    set_points: list[list[float]]
    hold: int
    load: float
    substeps: int = 1
    dead_time: int = 0
    limits: dict[str, tuple[None, float]] = field(default_factory=dict)
    # The gains of the PID that holds an unstable rig while it is logged.
    logging_pid: list[float] | None = None

    @property
    def track(self) -> list[str]:
        return self.states[: len(self.bounds)]

    @property
    def ends(self) -> Float[np.ndarray, "2 action"]:
        return np.array(list(self.bounds.values()), float).T


def oven(x: Batch, u: Batch) -> Batch:
    """A load that is warmed by an element, which must not overheat."""
    load, element = x.T
    radiated = 1.5e-9 * ((element + 273) ** 4 - 293**4)
    warming = (element - load) / 60 - (load - 20) / 120
    return np.stack([warming, (0.9 * u[:, 0] - (element - 20) - radiated) / 25], 1)


def tanks(x: Batch, u: Batch) -> Batch:
    """Four tanks. Each pump fills one lower tank, and the hidden tank above the other."""
    out = np.sqrt(x.clip(0)) * [0.11, 0.09, 0.11, 0.09]
    fed = u.clip(0) @ np.array([[0.075, 0, 0, 0.04], [0, 0.06, 0.05, 0]])
    return fed - out + np.pad(out[:, 2:], ((0, 0), (0, 2)))


def levitator(x: Batch, u: Batch) -> Batch:
    """A ball under a magnet with a lagging coil, in millimetres from its working height."""
    height, speed, current = x.T
    pull = (1 + current) * (20 / (20 - height.clip(-15, 15))) ** 2
    return np.stack([speed, 9810 * (pull - 1) - 2 * speed, (0.4 * u[:, 0] - current) / 0.004], 1)


def disk(x: Batch, u: Batch) -> Batch:
    angle, speed = x.T
    friction = 1.33283 * speed + 6.06273 * np.sign(speed)
    return np.stack([speed, -128.592 * np.sin(angle) - friction + 28.1362 * u[:, 0]], 1)


RIGS = {
    "oven": Rig(
        slope=oven,
        rest=[20, 20],
        states=["T", "element"],
        bounds={"heater": (0, 100)},
        limits={"element": (None, 75)},
        dt=2,
        dead_time=8,
        noise=0.1,
        set_points=[[40], [50], [35], [45], [30]],
        hold=250,
        load=-10,
    ),
    "tanks": Rig(
        slope=tanks,
        rest=[12, 12, 3, 3],
        states=["h1", "h2"],
        bounds={"pump1": (0, 8), "pump2": (0, 8)},
        dt=3,
        noise=0.05,
        set_points=[[12, 12], [15, 12], [15, 16], [11, 13], [13, 11]],
        hold=150,
        load=-0.5,
    ),
    "levitator": Rig(
        slope=levitator,
        rest=[0, 0, 0],
        states=["height"],
        bounds={"coil": (-3, 3)},
        dt=0.003,
        substeps=6,
        noise=0.01,
        set_points=[[1], [-1.5], [1.5], [0], [-1]],
        hold=100,
        load=0.2,
        logging_pid=[0.8, 0.015, 7, 0.9],
    ),
    "disk": Rig(
        slope=disk,
        rest=[0, 0],
        states=["th"],
        bounds={"u": (-3, 3)},
        dt=0.025,
        substeps=25,
        noise=0.001,
        set_points=[[0.3], [-0.4], [0.45], [0.0], [-0.25]],
        hold=60,
        load=0.5,
    ),
}


class Pid:
    """A loop for each action, with a filtered derivative of the measurement and anti-windup."""

    def __init__(self, rig: Rig, gains: Float[np.ndarray, "copy 4*action"]) -> None:
        self.p, self.i, self.d, self.filter = np.split(gains, 4, axis=1)
        self.ends, self.integral, self.smooth = rig.ends, 0.0, None

    def __call__(self, measured: Batch, set_points: Batch) -> Batch:
        now = measured[:, : set_points.shape[1]]
        change = self.filter * (now - (now if self.smooth is None else self.smooth))
        self.smooth = now if self.smooth is None else self.smooth + change
        error = set_points - now
        wanted = self.p * error + self.integral - self.d * change
        action = wanted.clip(*self.ends)
        self.integral = self.integral + self.i * error * ((wanted - action) * error <= 0)
        return action


def acting(agent: mg.Agent) -> Controller:
    memory = None

    def act(measured: Batch, set_points: Batch) -> Batch:
        nonlocal memory
        action, memory = agent.predict(np.hstack([measured, set_points]), memory)
        return action

    return act


def run(
    rig: Rig,
    controller: Controller,
    set_points: Float[np.ndarray, "time tracked"],
    gains: Float[np.ndarray, " copy"] = GAINS,
    loads: Float[np.ndarray, " time"] | None = None,
    delay: int = 0,
    seed: int = 0,
) -> tuple[Float[np.ndarray, "time copy _"], ...]:
    """The true states after each step, the measured ones before it, and the actions."""
    random, x = np.random.default_rng(seed), np.tile(np.array(rig.rest, float), (len(gains), 1))
    waiting = [np.zeros((len(x), len(rig.bounds)))] * (rig.dead_time + delay)
    rows, step = [], rig.dt / rig.substeps
    for now, wanted in enumerate(set_points):
        measured = x[:, : len(rig.states)] + random.normal(0, rig.noise, len(rig.states))
        waiting.append(controller(measured, np.tile(wanted, (len(x), 1))))
        applied = gains[:, None] * waiting[now] + (0 if loads is None else loads[now])
        for _ in range(rig.substeps):
            x = x + step * rig.slope(x + step / 2 * rig.slope(x, applied), applied)
        rows.append((x[:, : len(rig.states)], measured, waiting[-1]))
    return tuple(map(np.array, zip(*rows, strict=True)))


def make_log(rig: Rig, seed: int) -> pd.DataFrame:
    """Random steps of the actions or, under a PID with a little dither, of the set point."""
    random, (low, high) = np.random.default_rng(seed), rig.ends
    if rig.logging_pid:
        pid, reach = Pid(rig, np.array([rig.logging_pid])), 1.3 * np.abs(rig.set_points).max()
        low, high = np.array([[-reach], [reach]])

    def steps(low: float, high: float) -> Float[np.ndarray, " time"]:
        holds = random.integers(rig.hold // 25, rig.hold // 2, ROWS)
        return np.repeat(random.uniform(low, high, ROWS), holds)[:ROWS]

    def controller(measured: Batch, signal: Batch) -> Batch:
        if not rig.logging_pid:
            return signal
        return (pid(measured, signal) + random.normal(0, 0.03 * np.ptp(rig.ends))).clip(*rig.ends)

    signals = np.stack(list(map(steps, low, high, strict=True)), 1)
    _, measured, actions = run(rig, controller, signals, np.ones(1), seed=seed + 1)
    columns = [*rig.states, *rig.bounds]
    return pd.DataFrame(np.hstack([measured[:, 0], actions[:, 0]]), columns=columns)


def tracking(
    rig: Rig, controller: Controller, copies: int = 1
) -> dict[str, Float[np.ndarray, " copy"]]:
    wanted = np.repeat(rig.set_points, rig.hold, 0)
    states, _, actions = run(rig, controller, wanted, np.tile(GAINS, copies))
    errors = states[..., : len(rig.track)] - wanted[:, None]
    tails = errors.reshape(-1, rig.hold, *errors.shape[1:])[:, -rig.hold // 5 :]
    moves = np.diff(actions.reshape(tails.shape[0], rig.hold, *actions.shape[1:]), axis=1)
    over = [states[..., rig.states.index(name)] - high for name, (_, high) in rig.limits.items()]
    figures = {
        "error": abs(errors).mean((0, 2)).reshape(copies, -1).mean(1),
        "offset": abs(tails.mean(1)).max((0, 2)) / np.ptp(rig.set_points),
        "chatter": (abs(moves[:, -rig.hold // 5 :]) / np.ptp(rig.ends, axis=0)).mean((0, 1, 3)),
        "over limit": np.max(over, (0, 1)) if over else np.zeros(states.shape[1]),
    }
    return {name: each.reshape(copies, -1).max(1) for name, each in figures.items()}


def upset(rig: Rig, controller: Controller, load: float = 0, delay: int = 0) -> float:
    """What is left of the error long after the first set point, and a load, have been applied."""
    wanted = np.repeat(rig.set_points[:1], 3 * rig.hold, 0)
    loads = load * (np.arange(len(wanted)) >= rig.hold)
    states = run(rig, controller, wanted, np.ones(1), loads, delay)[0]
    errors = states[-len(wanted) // 5 :, 0, : len(rig.track)] - wanted[0]
    return abs(errors).mean() / np.ptp(rig.set_points)


def best_pid(rig: Rig) -> Float[np.ndarray, "1 4*action"]:
    """The gains with the least error in the test itself, among those that keep the limits."""

    def cost(exponents: Float[np.ndarray, "gain copy"]) -> Float[np.ndarray, " copy"]:
        gains = np.repeat(10**exponents.T, len(GAINS), 0)
        figures = tracking(rig, Pid(rig, gains), exponents.shape[1])
        return figures["error"] + 10 * figures["over limit"].clip(0)

    ranges = np.repeat([(-2, 2), (-4, 1), (-2, 3), (-2, 0)], len(rig.bounds), 0)
    options = {"maxiter": 40, "polish": False, "vectorized": True, "updating": "deferred"}
    return 10 ** differential_evolution(cost, ranges, seed=0, **options).x[None]


def examine(rig: Rig, new_controller: Callable[[], Controller]) -> dict[str, float]:
    figures = {name: each[0] for name, each in tracking(rig, new_controller()).items()}
    figures["load"] = upset(rig, new_controller(), load=rig.load)
    return figures | {"delay": upset(rig, new_controller(), delay=1)}


def read_log(name: str, folder: Path | None, seed: int) -> mg.Trajectories:
    if name == "disk" and folder:
        path = folder / "unbalanced_disk" / "training-val-test-data.csv"
        return mg.read(path, states=["th"], actions=["u"])
    rig = RIGS[name]
    return mg.read(make_log(rig, seed), states=rig.states, actions=list(rig.bounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, help="the folder that holds unbalanced_disk/")
    parser.add_argument("--rigs", nargs="+", choices=RIGS, default=list(RIGS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    for name in options.rigs:
        if name == "disk" and not options.data:
            print("disk: skipped, since it needs --data")
            continue
        rig = RIGS[name]
        gains = best_pid(rig)
        results = {"best PID": examine(rig, lambda rig=rig, gains=gains: Pid(rig, gains))}
        for seed in options.seeds:
            model = mg.fit(read_log(name, options.data, seed), seed=seed)
            began = time.process_time()
            agent = mg.control(
                model, track=rig.track, bounds=rig.bounds, limits=rig.limits, seed=seed
            )
            seconds = {"control (s)": time.process_time() - began}
            results[f"seed {seed}"] = examine(rig, lambda agent=agent: acting(agent)) | seconds
        print(name, pd.DataFrame(results).T.to_string(float_format="{:.4g}".format), sep="\n")


if __name__ == "__main__":
    main()
