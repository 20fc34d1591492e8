"""How far the plain method's cost on the point mass is above the exact optimum."""

import argparse

import numpy as np
from scipy.optimize import lsq_linear
from tasks import FIRST_SEED, summary

import modelgrad as mg

ENV, STEPS, TARGET, ALPHAS = "modelgrad/PointMass-v0", 50, 0.5, 0.1 * 0.1
CASES = {"mlp": 500, "rnn": 5000, "open-loop": 5000}


def least_cost(start: np.ndarray) -> float:
    """On each axis x_t is x_0 plus a weighted sum of the actions: bounded least squares."""
    reach = ALPHAS * np.maximum(np.subtract.outer(np.arange(STEPS), np.arange(STEPS)) - 1, 0)
    return sum(2 * lsq_linear(reach, np.full(STEPS, TARGET - x), (-1, 1)).cost for x in start[:2])


def excess(agent: mg.Agent) -> float:
    result = mg.evaluate(agent)
    optimum = np.mean([least_cost(start) for start in result.data.states[result.data.first_rows]])
    return float(-result.mean_return / optimum - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    options = parser.parse_args()
    for kind in options.kinds:
        excesses = []
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            model = mg.fit(mg.collect(ENV, steps=CASES[kind], seed=seed), kind=kind, seed=seed)
            excesses.append(excess(mg.control(model, critic=False, seed=seed)))
        print(f"{kind}, {CASES[kind]:,} steps: {summary(excesses, '.1%')} above it", flush=True)


if __name__ == "__main__":
    main()
