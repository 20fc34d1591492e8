"""Real steps to each task's threshold, and whether the agent that `train` returns still meets it.

python benchmarks/learning.py pendulum cartpole --seeds 10
"""

import argparse
import json
import math

from tasks import FIRST_SEED, TASKS, Stopwatch, summary

import modelgrad as mg


def run(name: str, seed: int, every: int | None, steady: bool) -> Stopwatch:
    """Score every round until the threshold is met, or else each `every` steps; and the last."""
    task = TASKS[name]
    watch = Stopwatch(task)

    def after_round(agent: mg.Agent) -> None:
        last = watch.curve[-1]["steps"] if watch.curve else 0
        due = agent.steps // every > last // every if every else not watch.reached
        if due or agent.steps >= (2 / 3 if steady else 1) * task.budget:
            watch.score(agent, agent.steps)

    mg.train(task.env, steps=task.budget, seed=seed, callback=after_round, **task.options)
    return watch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--every", type=int, help="score each time this many steps have passed")
    parser.add_argument("--steady", action="store_true", help="score each round in the last third")
    parser.add_argument("--curves", type=argparse.FileType("a"), help="a JSON Lines file to add to")
    options = parser.parse_args()
    for name in options.tasks:
        task, steps, finals, seconds, dips = TASKS[name], [], [], [], []
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            watch = run(name, seed, options.every, options.steady)
            steps.append(watch.reached["steps"] if watch.reached else math.inf)
            finals.append(watch.curve[-1]["score"])
            seconds.append(watch.curve[-1]["seconds"])
            late = [each["score"] for each in watch.curve if each["steps"] >= 2 / 3 * task.budget]
            dips.append(min(late) / (max(late) or 1))
            if options.curves:
                line = json.dumps({"task": name, "seed": seed, "curve": watch.curve})
                print(line, file=options.curves, flush=True)
        solved = sum(final >= task.threshold for final in finals)
        print(
            f"{name}: {summary(steps, ',.0f')} steps to {task.threshold} (target {task.target:,}). "
            f"After {task.budget:,} steps and {summary(seconds, '.0f')} s, {solved} of "
            f"{len(finals)} meet it, scoring {summary(finals, '.5g')}.",
            flush=True,
        )
        if options.steady:
            print(f"The worst late round scores {summary(dips, '.0%')} of the best.", flush=True)


if __name__ == "__main__":
    main()
