"""The time of one update, replayed and eager, beside the time that its arithmetic alone would take.

python benchmarks/updates.py [--device cuda]
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import torch
from gymnasium.spaces import Box
from torch.utils.flop_counter import FlopCounterMode

from modelgrad.compute.capture import Captured
from modelgrad.compute.network import Network
from modelgrad.compute.runtime import Random, learning
from modelgrad.controllers.critic import Critic
from modelgrad.controllers.gradient import Gradient, Hyperparameters
from modelgrad.controllers.objective import Return
from modelgrad.controllers.policy import NetworkPolicy
from modelgrad.controllers.world import World
from modelgrad.data.signals import Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.envs.interface import Interface
from modelgrad.models.dynamics import Architecture
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.feedforward import FeedForward
from modelgrad.models.fitting import Fitter
from modelgrad.recipe import RECIPE

# States, actions, members, hidden layers of the model, width, steps and rows.
SIZES = {"small": (3, 1, 4, 2, 64, 16, 32), "wide": (17, 6, 8, 3, 256, 5, 256)}


def learners(size: str, device: str) -> dict[str, Callable[[int], None]]:
    states, actions, members, layers, width, horizon, rows = SIZES[size]
    random, count = Random(0, device), 2000
    signals = Signals.of(Interface(Box(-9, 9, (states,)), Box(-1, 1, (actions,))))
    columns = [random.numpy.uniform(-1, 1, (count, n)) for n in (states, actions, 0)]
    rewards, lengths = random.numpy.normal(size=count), np.full(20, 100)
    data = Trajectories(signals, *columns, rewards, lengths, np.full(20, size == "wide"))
    dynamics = FeedForward(signals, Architecture("mlp", members, width, 25), random.weights)
    model = Ensemble(data, dynamics, random.weights)
    sizes = [states + actions, *[width] * layers, 2 * states]
    model.dynamics.network = Network(sizes, random.weights, members, gated=True)
    fitter = Fitter(model, random, batch=rows)
    policy = NetworkPolicy(signals, random.weights, [width, width])
    critic = Critic(random.weights, states, width, 0.99)
    gradient = Gradient(
        World(model, fitter.replay, Return(model)),
        policy,
        critic,
        Hyperparameters(horizon, rows, 3e-3, 0.02),
        random,
    )
    # A round of the policy ends with a few more updates, which only measure.
    return {
        "model": fitter.learn,
        "policy": lambda count: gradient.learn(count - 2 * RECIPE.policy.tests),
    }


def milliseconds(learn: Callable[[int], None], updates: int, threads: int = 1) -> float:
    torch.set_num_threads(threads)
    times = []
    with learning():
        for _ in range(4):
            started = time.perf_counter()
            learn(updates)  # it ends by reading its figures back, which waits for a GPU
            times.append(time.perf_counter() - started)
    return 1e3 * float(np.median(times[1:])) / updates


def peak_flops(device: str) -> float:
    """Of a large product, on one thread."""
    square = torch.ones(2, *[4096 if device == "cuda" else 256] * 2, device=device)
    product = Captured(lambda a, b: [a @ b])

    def multiply(times: int) -> None:
        [product(*square)[0] for _ in range(times)][-1].sum().item()

    return 2 * len(square[0]) ** 3 / milliseconds(multiply, 100) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    peak = peak_flops(device)
    print(f"A large matrix product runs at {peak / 1e9:.0f} GFLOP/s.")
    for size in SIZES:
        for part in ("model", "policy"):
            updates = 300 if size == "small" or device == "cuda" else 40
            with learning(eager=True):
                learn = learners(size, device)[part]
                eager = milliseconds(learn, 20)
                with FlopCounterMode(display=False) as counter:
                    learn(10)
            replayed = [
                f"{milliseconds(learners(size, device)[part], updates, threads):.2f}"
                for threads in ((1, 2) if device == "cpu" else (1,))
            ]
            print(
                f"{size} {part}: {' and on two threads '.join(replayed)} ms replayed, {eager:.2f} "
                f"eager, {1e3 * counter.get_total_flops() / 10 / peak:.2f} of arithmetic",
                flush=True,
            )


if __name__ == "__main__":
    main()
