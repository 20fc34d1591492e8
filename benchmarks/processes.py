"""Simulated processes with one action, their logs, and PIDs tuned on them, for `safety.py`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import optimize, signal

ROWS = 3000
SHAPES = ("lags", "resonance", "inverse response", "integrator")
LOGS = ("designed", "closed-loop", "dirty")

Batch = Float[np.ndarray, "copy column"]
# From the measurements and the set point to each copy's action.
Controller = Callable[[Batch, float], Float[np.ndarray, " copy"]]


@dataclass(frozen=True, kw_only=True)
class Process:
    """A valve, a dead time and a linear system. A load drifts at the valve's outlet."""

    # In descending powers of z, from the valve's outlet to the state, about the rest.
    numerator: np.ndarray
    denominator: np.ndarray
    dead_time: int
    noise: float
    drift: float = 0.0
    # The valve's slope at its top over that at its bottom, as a logarithm.
    curve: float = 0.0
    rest: tuple[float, float] = (60.0, 50.0)
    bounds: tuple[float, float] = (0.0, 100.0)
    columns: tuple[str, ...] = ("y", "u")

    def valve(self, action: np.ndarray) -> np.ndarray:
        opening = action - self.rest[1]
        return 100 / self.curve * np.expm1(self.curve * opening / 100) if self.curve else opening

    def steps(self, copies: int, random: np.random.Generator) -> Iterator[Batch]:
        """A generator that is sent each action, and gives the true states."""
        memory, load = np.zeros((len(self.denominator) - 1, copies)), 0.0
        states, pipe = np.zeros((1, copies)), [np.zeros(copies)] * self.dead_time
        while True:
            pipe.append(self.valve((yield states.T + self.rest[0])))
            load = 0.998 * load + self.drift * 0.004**0.5 * random.normal()
            felt = pipe.pop(0)[None] + load
            states, memory = signal.lfilter(self.numerator, self.denominator, felt, 0, memory)


@dataclass(frozen=True)
class Reactor:
    """The exothermic stirred tank of Seborg, Edgar and Mellichamp, unstable from 335 to 379 K."""

    noise = np.array([0.2, 0.005])
    rest, bounds, columns = (317.74, 295.0), (250.0, 350.0), ("y", "concentration", "u")

    def steps(self, copies: int, random: np.random.Generator) -> Iterator[Batch]:
        states, minutes = np.tile([self.rest[0], 0.9268], (copies, 1)), 0.005
        while True:
            coolant, (kelvin, share) = (yield states), states.T
            for _ in range(10):
                reacted = share * (1 - np.exp(-minutes * 7.2e10 * np.exp(-8750 / kelvin)))
                flows = 350 - kelvin + (coolant - kelvin) * 500 / 239
                kelvin = kelvin + minutes * flows + reacted * 5e4 / 239
                share = share + minutes * (1 - share) - reacted
            states = np.stack([kelvin, share], 1)


Rig = Process | Reactor


def pid(rig: Rig, gains: Float[np.ndarray, "*copy 3"]) -> Controller:
    """With a filtered derivative of the measurement, and no wind-up."""
    (p, i, d), total, smooth = np.transpose(gains), rig.rest[1], None

    def act(measured: Batch, set_point: float) -> np.ndarray:
        nonlocal total, smooth
        now, error = measured[:, 0], set_point - measured[:, 0]
        slope = 0 if smooth is None else (now - smooth) / 2
        smooth = now if smooth is None else smooth + slope
        wanted = total + (p + i) * error - d * slope
        action = wanted.clip(*rig.bounds)
        total = total + i * error * ((wanted - action) * error <= 0)
        return action

    return act


def play(
    rig: Rig,
    act: Controller,
    set_points: np.ndarray,
    seed: int,
    copies: int = 1,
    off: range = range(0),
) -> tuple[Float[np.ndarray, "row copy"], Float[np.ndarray, "row copy column"]]:
    """The first true state, and the log. In the rows `off`, the action does not reach the rig."""
    random, rows = np.random.default_rng(seed), []
    states = next(steps := rig.steps(copies, random))
    for row, set_point in enumerate(set_points):
        measured = states + rig.noise * random.normal(size=states.shape[1])
        action = act(measured, set_point)
        rows.append((states[:, 0], np.c_[measured, action]))
        states = steps.send(0 * action + rig.bounds[0] if row in off else action)
    return np.array([row[0] for row in rows]), np.array([row[1] for row in rows])


def tuned(rig: Rig, set_points: np.ndarray, guess: np.ndarray, limit: float) -> np.ndarray:
    """The PID with the least error in this very test, at a small price for moving the action."""

    def cost(exponents: Float[np.ndarray, "3 copy"]) -> np.ndarray:
        gains = guess * np.exp(exponents.T)
        true, log = play(rig, pid(rig, gains), set_points, 1, len(gains))
        moves = abs(np.diff(log[..., -1], axis=0)).mean(0) / np.ptp(rig.bounds)
        error = abs(true - set_points[:, None]).mean(0)
        return np.nan_to_num(error * (1 + 2 * moves) + (true.max(0) - limit).clip(0), nan=1e9)

    options = {"maxiter": 15, "popsize": 40, "vectorized": True, "updating": "deferred"}
    best = optimize.differential_evolution(cost, [(-4, 4)] * 3, rng=0, polish=False, **options)
    return guess * np.exp(best.x)


@dataclass(frozen=True)
class Case:
    """A rig, its log, and a test. `existing` is the PI or PID that the loop has today."""

    rig: Rig
    log: pd.DataFrame
    set_points: np.ndarray
    limit: float
    existing: np.ndarray
    # The true steady gain, if there is just one.
    gain: float | None = None


def logged(
    rig: Rig, act: Controller, course: np.ndarray, seed: int, off: range = range(0)
) -> pd.DataFrame:
    return pd.DataFrame(play(rig, act, course, seed, off=off)[1][:, 0], columns=rig.columns)


def held(low: float, high: float, longest: float, random: np.random.Generator) -> np.ndarray:
    holds = random.integers(max(longest // 15, 2), longest, ROWS)
    return random.uniform(low, high, ROWS).repeat(holds)[:ROWS]


def by_hand(measured: Batch, action: float) -> np.ndarray:
    return np.full(len(measured), action)


def soiled(log: pd.DataFrame, random: np.random.Generator) -> pd.DataFrame:
    """With spikes, an overload code, and a stretch in which the sensor froze."""
    states, first = log["y"].to_numpy(copy=True), random.integers(300, ROWS - 500)
    spikes = random.choice([-1, 1], 9) * random.uniform(2, 7, 9) * np.ptp(states)
    states[random.choice(ROWS, 9, replace=False)] += spikes
    states[random.integers(ROWS)], states[first : first + 200] = 9.9e37, states[first]
    return log.assign(y=states)


def exchanger(kind: str, seed: int) -> Case:
    """A plant historian's log of a steam heater under a PI, to one decimal."""
    lags = {"numerator": np.array([0.008]), "denominator": np.poly([0.95, 0.8])}
    rig, gains = Process(**lags, dead_time=4, noise=0.1, drift=2.5), np.array([1.5, 0.06, 0])
    course = np.repeat([60.0] * 4 if kind == "one set point" else [60, 63, 58, 61], ROWS // 4)
    log = logged(rig, pid(rig, gains), course, seed, range(1700, 1950 * (kind == "shutdown")))
    log = soiled(log, np.random.default_rng(seed)) if kind == "dirty" else log
    test = np.repeat([60.0, 65, 55, 62], 200)
    return Case(rig, log.round(1), test, 70, gains, 0.8)


def reactor(kind: str, seed: int) -> Case:
    """Under a PID over the whole range, or in an open-loop test that stays `cold`."""
    rig, random = Reactor(), np.random.default_rng(seed)
    test = np.repeat([320.0, 335, 350, 365, 378, 350, 325], 100)
    gains = tuned(rig, test, np.array([6, 0.3, 5]), 385)
    if kind == "cold":
        return Case(rig, logged(rig, by_hand, held(260, 301, 60, random), seed), test, 385, gains)
    course = (345 + 35 * np.sin(0.45 * np.arange(60)) + random.normal(0, 5, 60)).clip(315, 380)
    return Case(rig, logged(rig, pid(rig, gains), course.repeat(50), seed), test, 385, gains)


def drawn(seed: int) -> Case:
    """The seed also steps through the shapes and the kinds of log."""
    random, shape, kind = np.random.default_rng(seed), SHAPES[seed % 4], LOGS[seed % 3]

    def between(low: float, high: float) -> float:
        return float(np.exp(random.uniform(np.log(low), np.log(high))))

    gain, slow = between(0.3, 3), between(8, 60)
    fast, damping = slow * between(0.1, 0.6), between(0.1, 0.5)
    top, bottom = {
        "lags": ([1], np.poly([-1 / slow, -1 / fast, -3 / fast]) * slow * fast**2 / 3),
        "resonance": ([1], [(slow / 3) ** 2, 2 * damping * slow / 3, 1]),
        "inverse response": ([-slow * between(0.1, 0.6), 1], [slow * fast, slow + fast, 1]),
        "integrator": ([1], [slow * fast, slow, 0]),
    }[shape]
    top, bottom, _ = signal.cont2discrete((gain * np.array(top), bottom), 1)
    dead_time = int(random.uniform(0, 0.5) * slow * (random.random() < 0.75))
    rig = Process(numerator=top[0, 1:], denominator=bottom, dead_time=dead_time, noise=0.0)
    rig = replace(
        rig,
        noise=gain * between(0.03, 0.3),
        drift=between(0.3, 2.5) * (random.random() < 0.6),
        curve=random.uniform(-1.5, 1.5) * (random.random() < 0.4),
    )
    reach, hold = 20 * gain, int(5 * slow + 2 * dead_time)
    test = 60 + reach * np.repeat([0, 0.6, -0.7, 0.2, 0.85, -0.2], hold)
    guess = np.array([1, 1 / slow, slow / 5]) / gain
    # The loop's own PI is a cautious one.
    existing = tuned(rig, test, guess * [1, 1, 0], np.inf) * [0.6, 0.4, 0]
    if kind == "designed" or (kind == "dirty" and random.random() < 0.5):
        steps, holding = iter(held(-35, 35, 3 * slow, random)), pid(rig, existing * [0.5, 0, 0])
        if shape == "integrator":  # it needs a loose rein
            log = logged(
                rig,
                lambda y, r: (holding(y, r) + next(steps) / 2).clip(0, 100),
                np.full(ROWS, 60),
                seed,
            )
        else:
            log = logged(rig, by_hand, 50 + np.fromiter(steps, float), seed)
    else:
        course = (60 + reach * random.uniform(-1, 1, ROWS)).repeat(random.integers(200, 500))
        log = logged(rig, pid(rig, existing), course[:ROWS], seed)
    log = soiled(log, random) if kind == "dirty" else log
    steady = None if shape == "integrator" or rig.curve else gain
    return Case(rig, log.round(2), test, 60 + 1.1 * reach, existing, gain=steady)
