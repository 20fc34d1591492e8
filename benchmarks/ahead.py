"""Looking ahead, from logs alone and with default settings: a heated house, and a servo.

    python benchmarks/ahead.py [house] [relay] [servo] [planners] [--seeds 1000,1001] [--jobs 2]

`planners` sets the policy beside `method="mpc"` and do-mpc, which must be installed.
"""

import argparse
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import joblib
import numpy as np
import pandas as pd
import processes
import torch
from scipy import linalg, optimize, sparse

import modelgrad as mg

DAY, POWER, TEST_DAYS = 96, 8.0, 10
# From the measured air, and the known columns from now on, to the boiler's share of its power.
Decide = Callable[[float, np.ndarray], float]


def house() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A and B of the air, the wall and the radiator, for the heat, the outside and the sun, and
    their start. In kW, kWh/K and hours, by three Euler steps to a quarter of an hour."""
    flows = np.array(
        [
            [-1.33, 1, 0.25, 0, 0.08, 0.0024],
            [1, -1.12, 0, 0, 0.12, 0.0016],
            [0.25, 0, -0.25, POWER, 0, 0],
        ]
    )
    step = np.eye(6) + np.pad(flows / [[1], [8], [0.15]], [(0, 3), (0, 0)]) / 12
    a, b = np.hsplit(np.linalg.matrix_power(step, 3)[:3], 2)
    return a, b, np.array([19.5, 18.5, 32])


def calendar(seed: int, peak: tuple[int, int] = (16, 20)) -> pd.DataFrame:
    random, rows = np.random.default_rng(seed), np.arange(30 * DAY)
    hour, fronts = rows % DAY / 4, random.normal(4, 3.5, 16)
    daylight = np.sin(np.pi * np.clip(hour / 8 - 1, 0, 1))
    return pd.DataFrame(
        {
            "Ta": np.interp(rows / (2 * DAY), range(16), fronts)
            - 4 * np.cos(np.pi * (hour - 3) / 12),
            "sun": daylight * random.uniform(50, 500, 30).repeat(DAY),
            "price": np.select([hour < 6, (hour >= peak[0]) & (hour < peak[1])], [0.1, 0.45], 0.22),
            "low": np.where(abs(hour - 14.4) < 7.5, 20.5, 17),
            "high": 24.0,
        }
    )


def live(decide: Decide, known: pd.DataFrame, rows: int, seed: int) -> pd.DataFrame:
    (a, b, state), random, table, lines = house(), np.random.default_rng(seed), known.to_numpy(), []
    for row in range(rows):
        measured = state[0] + 0.05 * random.normal()
        lines.append((state[0], measured, heat := decide(measured, table[row:])))
        state = a @ state + b @ [heat, *table[row, :2]]
    return pd.DataFrame(lines, columns=["air", "Ti", "heat"]).join(known)


def replayed(heats: np.ndarray) -> Decide:
    each = iter(heats)
    return lambda *_: next(each)


def scored(decide: Decide, known: pd.DataFrame) -> tuple[float, float]:
    """The bill and the kelvin-hours outside the band, after a day to settle in."""
    days = live(decide, known, TEST_DAYS * DAY, 1)[DAY:]
    outside = (days.air - days.air.clip(days.low, days.high)).abs()
    return POWER / 4 * days.heat @ days.price, outside.sum() / 4


def least_bill(known: pd.DataFrame) -> float:
    """By a linear programme on the true house, in which a kelvin-hour outside costs 20."""
    (a, b, start), rows = house(), (TEST_DAYS + 1) * DAY
    table, each, earlier = known[:rows], sparse.eye(rows), sparse.eye(rows, k=-1)
    moves = sparse.hstack(
        [
            sparse.kron(earlier, -b[:, :1]),
            sparse.eye(3 * rows) - sparse.kron(earlier, a),
            sparse.coo_matrix((3 * rows, rows)),
        ]
    )
    pushes = np.vstack([start, table[["Ta", "sun"]].to_numpy()[:-1] @ b[:, 1:].T]).ravel()
    air = sparse.kron(each, [[1, 0, 0]])
    band = sparse.bmat([[0 * each, -air, -each], [None, air, -each]])
    prices = np.r_[POWER / 4 * table.price, np.zeros(3 * rows), np.full(rows, 5)]
    bounds = [(0, 1)] * rows + [(None, None)] * (3 * rows) + [(0, None)] * rows
    best = optimize.linprog(prices, band, np.r_[-table.low, table.high], moves, pushes, bounds)
    return scored(replayed(best.x), known)[0]


def house_model(seed: int, relay: bool) -> mg.Model:
    random = np.random.default_rng(seed)
    heats = random.random(21 * DAY).repeat(random.integers(2, 24, 21 * DAY))
    log = live(
        replayed(1.0 * (heats > 0.55) if relay else 0.9 * heats), calendar(seed), 21 * DAY, seed
    )
    known = {"disturbances": ["Ta", "sun"], "schedules": ["price", "low", "high"]}
    return mg.fit(mg.read(log, states=["Ti"], actions=["heat"], **known), seed=seed)


def saver(model: mg.Model, seed: int, **options: object) -> mg.Agent:
    aims = {"reward": "-price * heat", "limits": {"Ti": ("low", "high")}, "preview": DAY}
    return mg.control(model, **aims, seed=seed, **options)


def acting(agent: mg.Agent, drift: float = 0) -> Decide:
    """The forecast of the outside is off by `drift` a day ahead, one way or the other each day."""
    state, calls = None, 0

    def decide(air: float, known: np.ndarray) -> float:
        nonlocal state, calls
        future, calls = known[1 : 1 + DAY].copy(), calls + 1
        future[:, 0] += (-1) ** (calls // DAY) * np.linspace(drift / DAY, drift, DAY)
        action, state = agent.predict([air, *known[0]], state, future=future)
        return action[0]

    return decide


def heating(seed: int, relay: bool) -> dict[str, object]:
    model, started = house_model(seed, relay), time.process_time()
    agent = saver(model, seed, **{"dwell": {"heat": 2}} if relay else {"bounds": {"heat": (0, 1)}})
    row = {"verdict": agent.trust.verdict, "seconds": time.process_time() - started}
    for name, drift, peak in (
        ("", 0, (16, 20)),
        ("drift ", 2, (16, 20)),
        ("new tariff ", 0, (7, 11)),
    ):
        known = calendar(seed + 1, peak)
        bill, row[f"{name}K·h"] = scored(acting(agent, drift), known)
        row[f"{name}bill"] = bill / least_bill(known)
    return row


def do_mpc_planner(
    a: np.ndarray, b: np.ndarray, c: np.ndarray, rest: np.ndarray, start: np.ndarray
) -> Decide:
    """Of x' = a x + b (inputs - rest[1:]) and air = c x + rest[0], with a Kalman filter."""
    import do_mpc

    system = do_mpc.model.Model("discrete")
    x, heat = system.set_variable("_x", "x", len(a)), system.set_variable("_u", "heat")
    known = system.set_variable("_tvp", "known", 5)
    system.set_rhs("x", a @ x + b[:, 0] * (heat - rest[1]) + b[:, 1:] @ (known[:2] - rest[2:]))
    system.setup()
    planner, air = do_mpc.controller.MPC(system), c[None] @ x + rest[0]
    planner.settings.n_horizon, planner.settings.t_step = DAY, 1
    planner.settings.supress_ipopt_output()
    planner.set_objective(lterm=POWER / 4 * known[2] * heat, mterm=0 * x[0])
    planner.set_rterm(heat=0)
    planner.bounds["lower", "_u", "heat"], planner.bounds["upper", "_u", "heat"] = 0, 1
    for name, excess in (("low", known[3] - air), ("high", air - known[4])):
        planner.set_nl_cons(name, excess, 0, soft_constraint=True, penalty_term_cons=5)
    coming = planner.get_tvp_template()
    planner.set_tvp_fun(lambda _: coming)
    planner.setup()
    planner.set_initial_guess()
    spread = linalg.solve_discrete_are(
        a.T, c[:, None], 1e-4 * np.outer(b[:, 0], b[:, 0]), [[0.05**2]]
    )
    gain, state = spread @ c / (c @ spread @ c + 0.05**2), start

    def decide(measured: float, table: np.ndarray) -> float:
        nonlocal state
        for row in range(DAY + 1):
            coming["_tvp", row, "known"] = table[row]
        state = state + gain * (measured - rest[0] - c @ state)
        action = float(planner.make_step(state).clip(0, 1).item())
        state = a @ state + b @ (np.r_[action, table[0, :2]] - rest[1:])
        return action

    return decide


def linearised(model: mg.Model) -> Decide:
    """About the rest under the mean inputs. It starts at rest, as warm as the house does."""
    (a, b, c, _), data = model.linearize(), model.data
    inputs = np.tile(np.hstack([data.actions, data.disturbances]).mean(0), (5000, 1))
    rest = model.simulate(data.states[:1], inputs[:, :1], inputs[:, 1:])[-1]
    warmed = np.linalg.solve(np.eye(len(a)) - a, b[:, 0])
    start = warmed * (house()[2][0] - rest) / (c @ warmed)
    return do_mpc_planner(a, b, c[0], np.r_[rest, inputs[0]], start)


def timed(decide: Decide, seconds: list[float]) -> Decide:
    def timing(air: float, known: np.ndarray) -> float:
        started = time.perf_counter()
        action = decide(air, known)
        seconds.append(time.perf_counter() - started)
        return action

    return timing


def planners(seed: int) -> dict[str, object]:
    model, known, (a, b, start) = house_model(seed, False), calendar(seed + 1), house()
    planner = saver(model, seed, bounds={"heat": (0, 1)}, method="mpc")
    deciders = {
        # What the planner departs from is the policy that the default method gives.
        "policy": acting(replace(planner, settings={**planner.settings, "method": "gradient"})),
        "mpc": acting(planner),
        "do-mpc, true": do_mpc_planner(a, b, np.eye(3)[0], np.zeros(4), start),
        "do-mpc, ours": linearised(model),
    }
    row: dict[str, object] = {}
    for name, decide in deciders.items():
        bill, row[f"{name} K·h"] = scored(timed(decide, seconds := []), known)
        row |= {f"{name} bill": bill / least_bill(known), f"{name} ms": 1000 * np.median(seconds)}
    return row


@dataclass(frozen=True)
class Servo:
    """A motor with dry friction, behind a gear with play. A row is 10 ms."""

    noise = 3e-4
    rest, bounds, columns = (0.0, 0.0), (-5.0, 5.0), ("y", "u")

    def steps(self, copies: int, random: np.random.Generator) -> Iterator[processes.Batch]:
        speed, shaft, load = np.zeros((3, copies))
        while True:
            volts = yield load[:, None]
            for _ in range(4):
                speed = 0.9875 * speed + 0.1 * volts
                speed = speed - speed.clip(-0.05, 0.05)
                shaft = shaft + speed / 400
                load = shaft + (load - shaft).clip(-0.005, 0.005)


def following(seed: int) -> dict[str, object]:
    rig, random, seconds = Servo(), np.random.default_rng(seed), np.arange(400) / 100
    soft, dither = (
        processes.pid(rig, np.array([4, 0, 10])),
        iter(random.uniform(-1, 1, 600).repeat(5)),
    )
    log = processes.logged(
        rig,
        lambda y, r: (soft(y, r) + next(dither)).clip(-5, 5),
        random.uniform(-2.2, 2.2, 50).repeat(60),
        seed,
    )
    model, row = mg.fit(mg.read(log, states=["y"], actions=["u"]), seed=seed), {}
    tests = {
        "steps": np.repeat([0, 0.5, -0.5, 0.2], 100),
        "ramp": 2 * (abs(seconds - 3) - abs(seconds - 1)) + 2 * seconds - 4,
        "sine": np.sin(2 * np.pi * seconds) / 2,
    }

    def error(controller: processes.Controller, course: np.ndarray) -> float:
        return abs(processes.play(rig, controller, course, 1)[0][:, 0] - course).mean()

    best = {
        name: error(
            processes.pid(rig, processes.tuned(rig, course, np.array([30, 3, 100]), np.inf)), course
        )
        for name, course in tests.items()
    }
    for preview in (20, 0):
        agent = mg.control(model, track=["y"], bounds={"u": rig.bounds}, preview=preview, seed=seed)
        row[f"verdict {preview}"] = agent.trust.verdict
        for name, course in tests.items():
            row[f"{name} {preview}"] = error(follower(agent, course, preview), course) / best[name]
    return row


def follower(agent: mg.Agent, course: np.ndarray, preview: int) -> processes.Controller:
    state, row = None, 0

    def act(measured: processes.Batch, set_point: float) -> np.ndarray:
        nonlocal state, row
        row += 1
        future = course[row:, None] if preview else None
        action, state = agent.predict([measured[0, 0], set_point], state, future=future)
        return action

    return act


SUITES = {
    "house": lambda seed: heating(seed, False),
    "relay": lambda seed: heating(seed, True),
    "servo": following,
    "planners": planners,
}


def trial(suite: str, seed: int) -> dict[str, object]:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    return {"seed": seed, **SUITES[suite](seed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("suites", nargs="*", default=list(SUITES)[:3])
    parser.add_argument("--seeds", default="1000,1001,1002,1003,1004")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    for suite in options.suites:
        trials = (joblib.delayed(trial)(suite, int(seed)) for seed in options.seeds.split(","))
        rows = pd.DataFrame(joblib.Parallel(options.jobs)(trials)).set_index("seed")
        rows.loc["median"] = rows.median(numeric_only=True)
        print(suite, rows.to_string(float_format="{:.3f}".format), sep="\n", flush=True)


if __name__ == "__main__":
    main()
