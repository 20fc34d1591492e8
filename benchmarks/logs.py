"""Free-run error of `fit` on six public logs, with default settings.

    python benchmarks/logs.py FOLDER [--logs tanks,disk] [--seeds 0,1,2]

FOLDER holds the logs as their authors published them:

    cascaded_tanks/dataBenchmark.csv             M. Schoukens, P. Mattsson, T. Wigren, J.-P. Noël
    silverbox/SNLS80mV.csv                       T. Wigren, J. Schoukens
    unbalanced_disk/training-val-test-data.csv   G. Beintema
    emps/DATA_EMPS.mat, DATA_EMPS_PULSES.mat     A. Janot, M. Gautier, M. Brunot
    building_heating/demo_data.csv               C. Zagoni
    aeropendulum/dados_14_drone.csv and 14_drone_seq_20260529_195254.csv    H. Ayala

A model is fitted to the training part alone. It then simulates the test part from its inputs and
its first few outputs, and the root-mean-square error of the rest is reported.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import modelgrad as mg


class Benchmark(NamedTuple):
    # Each part is a table of the input, the output and any disturbances.
    parts: Callable[[Path], tuple[np.ndarray, np.ndarray]]
    given: int
    unit: str
    per_file_unit: float
    # Whether an output may depend on the input of its own row, which so moves up one.
    is_early: bool = True


def columns(path: Path, action: str, state: str) -> np.ndarray:
    data = mg.read(path, states=[state], actions=[action])
    return np.hstack([data.actions, data.states])


def tanks(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    path = folder / "cascaded_tanks/dataBenchmark.csv"
    return columns(path, "uEst", "yEst"), columns(path, "uVal", "yVal")


def silverbox(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    rows = columns(folder / "silverbox/SNLS80mV.csv", "V1", "V2")
    return rows[40650:105712], rows[105712:127400]


def disk(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    rows = columns(folder / "unbalanced_disk/training-val-test-data.csv", "u", "th")
    return rows[:28000], rows[28000:]


def emps(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    training, test = (folder / "emps" / name for name in ("DATA_EMPS.mat", "DATA_EMPS_PULSES.mat"))
    return columns(training, "vir", "qm"), columns(test, "vir", "qm")


def building(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    rows = pd.read_csv(folder / "building_heating/demo_data.csv")[["Ph", "Ti", "Ta"]].to_numpy()
    return rows[:600], rows[600:]


def aeropendulum(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    names = "dados_14_drone.csv", "14_drone_seq_20260529_195254.csv"
    training, test = (
        columns(folder / "aeropendulum" / name, "u_pct", "angulo_deg") for name in names
    )
    return training, test


BENCHMARKS = {
    "tanks": Benchmark(tanks, 50, "V", 1),
    "silverbox": Benchmark(silverbox, 50, "mV", 1000),
    "disk": Benchmark(disk, 50, "rad", 1),
    "emps": Benchmark(emps, 20, "mm", 1000),
    "building": Benchmark(building, 50, "K", 1, False),
    "aeropendulum": Benchmark(aeropendulum, 50, "degrees", 1, False),
}


def as_log(rows: np.ndarray, is_early: bool) -> mg.Trajectories:
    table = pd.DataFrame(rows)
    if is_early:
        table[0] = np.append(rows[1:, 0], rows[-1, 0])
    return mg.read(table, states=[1], actions=[0], disturbances=list(table.columns[2:]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Free-run error of fit on six public logs.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--logs", default=",".join(BENCHMARKS))
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--arrays", type=Path, help="a folder to save the parts in, for the peer")
    arguments = parser.parse_args()
    print("| Log | Median RMSE | Each seed | Median CPU seconds |\n|---|---|---|---|")
    for name in arguments.logs.split(","):
        parts, given, unit, per_file_unit, is_early = BENCHMARKS[name]
        training, test = (as_log(part, is_early) for part in parts(arguments.folder))
        if arguments.arrays:
            arrays = [np.hstack([each.actions, each.states]) for each in (training, test)]
            np.savez(arguments.arrays / name, *arrays, given, per_file_unit)
        errors, seconds = [], []
        for seed in map(int, arguments.seeds.split(",")):
            started = time.process_time()
            model = mg.fit(training, seed=seed)
            seconds.append(time.process_time() - started)
            disturbances = test.disturbances if test.disturbances.size else None
            run = model.simulate(test.states[:given], test.actions, disturbances)
            misses = (run - test.states)[given:]
            errors.append(per_file_unit * np.sqrt(np.mean(misses**2)))
        median, each = np.median(errors), ", ".join(f"{error:.3g}" for error in errors)
        print(f"| {name} | {median:.3g} {unit} | {each} | {np.median(seconds):.0f} |", flush=True)


if __name__ == "__main__":
    main()
