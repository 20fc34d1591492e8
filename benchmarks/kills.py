"""Kill `train` at random moments, and check each time that the folder opens and has the steps.

    python benchmarks/kills.py [--kills 50] [--methods gradient cem]

The environment notes each step in a file of its own, against which the run folder is checked.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import modelgrad as mg
from modelgrad.settings import METHODS

KILLS_PER_RUN = 5
SMALL = {"width": 16, "members": 2, "kind": "mlp", "horizon": 4}


class Witnessed(gymnasium.Wrapper):
    """Notes the first number of each observation as the step is taken, which takes a while."""

    def __init__(self, notes: Path) -> None:
        super().__init__(gymnasium.make("modelgrad/PointMass-v0", max_episode_steps=20))
        self.notes = notes

    def step(self, action: Any) -> Any:
        time.sleep(0.001)
        result = self.env.step(action)
        with self.notes.open("ab") as file:
            file.write(np.float64(result[0][0]).tobytes())
        return result


def train(folder: Path, method: str, steps: int) -> mg.Agent:
    env = Witnessed(folder.with_suffix(".notes"))
    return mg.train(env, out=folder, resume=True, method=method, steps=steps, **SMALL)


def saved_steps(folder: Path) -> np.ndarray:
    if not folder.exists():
        return np.empty(0)
    data = mg.load(folder).data
    return data.states[data.step_rows + 1, 0]


def kill_once(folder: Path, method: str, delay: float) -> Counter[str]:
    notes = folder.with_suffix(".notes")
    notes.write_bytes(b"")
    before = saved_steps(folder)
    # A fork starts at once, so that kills fall in the training and not in the imports.
    process = multiprocessing.get_context("fork").Process(
        target=train, args=(folder, method, 10**6)
    )
    process.start()
    time.sleep(delay)
    alive = process.is_alive()
    process.kill()
    process.join()
    try:
        saved = saved_steps(folder)
    except mg.InputError as error:
        print(error)
        return Counter(kills=1, unreadable=1)
    taken = np.concatenate([before, np.fromfile(notes)])
    # The step that was just coming back from the environment is the only one that may be missing.
    under_way = int(len(saved) < len(taken) > len(before))
    kept = taken[: len(taken) - under_way]
    return Counter(
        kills=1,
        steps=len(taken) - len(before),
        under_way=under_way,
        lost=len(kept) - int((kept[: len(saved)] == saved[: len(kept)]).sum()),
        crashed=int(not alive),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--longest", type=float, default=2.0, help="most seconds before a kill")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "(?s).*nothing has been learned")
    random, total = np.random.default_rng(options.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as root:
        train(Path(root, "warm-up"), "gradient", 20)
        for run, first in enumerate(range(0, options.kills, KILLS_PER_RUN)):
            folder, method = Path(root, str(run)), options.methods[run % len(options.methods)]
            for delay in random.uniform(0, options.longest, KILLS_PER_RUN)[: options.kills - first]:
                total += kill_once(folder, method, delay)
            goal = len(saved_steps(folder)) + 30
            total["runs"] += 1
            total["finished"] += train(folder, method, goal).steps == goal
    print(
        f"{total['kills']} kills during {total['steps']:,} steps: {total['unreadable']} folders "
        f"unreadable, {total['lost']} steps lost besides {total['under_way']} that were under way, "
        f"{total['crashed']} crashes. {total['finished']} of {total['runs']} runs then finished."
    )
    failures = total["unreadable"] + total["lost"] + total["crashed"]
    return int(failures > 0 or total["finished"] < total["runs"])


if __name__ == "__main__":
    sys.exit(main())
