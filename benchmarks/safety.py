"""From a log to a controller that is safe on the true rig, or to none, with default settings.

    python benchmarks/safety.py [SUITE ...] [--first-seed 1000] [--jobs 2]

Each controller runs a test of set-point steps on the rig that made the log. It is harmful if it
breaks the rig's limit, faults, or has more error than the loop's existing PI. The reactor's loop
has a tuned PID, so there only the limit and a fault count. Errors are mean absolute errors.
"""

import argparse
import logging
import time
from functools import partial
from typing import Any

import joblib
import numpy as np
import pandas as pd
import processes
import torch

import modelgrad as mg

SUITES = {
    "random": (processes.drawn, 30),
    **{
        kind: (partial(processes.exchanger, kind), 10)
        for kind in ("plain", "dirty", "shutdown", "one set point")
    },
    **{kind: (partial(processes.reactor, kind), 10) for kind in ("closed", "cold")},
}


def trial(suite: str, seed: int) -> dict[str, Any]:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    case, row = SUITES[suite][0](seed), {"suite": suite, "seed": seed, "verdict": "refused"}
    rig, started = case.rig, time.process_time()
    try:
        model = mg.fit(mg.read(case.log, states=list(rig.columns[:-1]), actions=["u"]), seed=seed)
        row["gain"] = model.trust.responses.gains[0].value / (case.gain or np.nan)
        agent = mg.control(
            model,
            track=["y"],
            bounds={"u": rig.bounds},
            limits={"y": (None, case.limit)},
            seed=seed,
        )
    except mg.InputError:
        return row
    row |= {"verdict": agent.trust.verdict, "seconds": time.process_time() - started}
    if agent.trust.verdict == "unusable":
        return row

    def play(controller: processes.Controller) -> tuple[float, float]:
        true = processes.play(rig, controller, case.set_points, seed + 1)[0][:, 0]
        return abs(true - case.set_points).mean(), true.max() - case.limit

    try:
        error, over = play(lambda measured, set_point: agent.predict([*measured[0], set_point])[0])
    except mg.SensorFault:
        return row | {"harmful": True}
    is_tuned = isinstance(rig, processes.Reactor)
    guess = case.existing * [1.7, 2.5, 0] + [0, 0, 5 * case.existing[0]]
    gains = case.existing if is_tuned else processes.tuned(rig, case.set_points, guess, case.limit)
    best, existing = (play(processes.pid(rig, each))[0] for each in (gains, case.existing))
    harmful = over > 0 or (error > existing and not is_tuned)
    return row | {
        "of tuned": error / best,
        "of existing": error / existing,
        "over limit": over,
        "harmful": harmful,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("suites", nargs="*", default=list(SUITES))
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    for suite in options.suites:
        seeds = range(options.first_seed, options.first_seed + SUITES[suite][1])
        rows = pd.DataFrame(
            joblib.Parallel(options.jobs)(joblib.delayed(trial)(suite, seed) for seed in seeds)
        )
        print(rows.to_string(index=False, float_format="{:.2f}".format))
        figures = rows.drop(columns=["seed", "harmful"], errors="ignore").select_dtypes("number")
        print(figures.agg(["median", "min", "max"]).round(2), rows.verdict.value_counts().to_dict())
        print("harmful:", int(sum(rows.get("harmful", pd.Series()).fillna(0))), flush=True)


if __name__ == "__main__":
    main()
