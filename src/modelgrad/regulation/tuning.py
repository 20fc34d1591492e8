"""Trying many linear controllers in a rig's world at once, to find where learning should start."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.compute.capture import Captured
from modelgrad.compute.runtime import Random
from modelgrad.controllers.cem import refit
from modelgrad.controllers.world import Scenario, imagine
from modelgrad.recipe import RECIPE
from modelgrad.regulation.linear import PID_SIZE, FeatureIndex, Gains, pid
from modelgrad.regulation.regulator import Regulator
from modelgrad.regulation.world import RigWorld

CANDIDATES, SCENARIOS = 32, 32


@torch.no_grad()
def install(regulator: Regulator, candidates: Sequence[Gains]) -> Regulator:
    """A copy with these linear parts. With several, its rows are split evenly among them."""
    made = copy.deepcopy(regulator)
    direct, integral = (
        regulator.low.new_tensor(np.array(each)) for each in zip(*candidates, strict=True)
    )
    made.linear.weights[0].data = direct / made.sensitivity[:, None] / made.authority
    made.integral_gain = integral
    return made


class LinearTuner:
    """Scores linear controllers, all by the same scenarios."""

    def __init__(self, world: RigWorld, regulator: Regulator, horizon: int, random: Random) -> None:
        self.world, self.regulator, self.random = world, regulator, random
        self.places, self.members = FeatureIndex(regulator), world.model.architecture.members
        rows = max(1, SCENARIOS // self.members) * self.members
        (scenario,) = world.scenarios(1, rows, horizon, regulator.history, random)
        shared = (part.unflatten(1, (self.members, 1, -1)) for part in scenario)
        self.scenario = [each.expand(-1, -1, CANDIDATES, -1, -1).flatten(1, 3) for each in shared]
        self.crowd = self._crowd([self.places.zeros()])
        self._play = Captured(self._rewards)

    def scores(self, candidates: Sequence[Gains]) -> Float[Tensor, " candidate"]:
        self.crowd.load_state_dict(self._crowd(candidates).state_dict())
        return self._play(*self.scenario)[0][: len(candidates)].nan_to_num(-torch.inf).cpu()

    def best(self, candidates: Sequence[Gains]) -> Gains:
        return candidates[int(self.scores(candidates).argmax())]

    def tuned_pid(self) -> Gains:
        """The best PID that the cross-entropy method finds."""
        size = PID_SIZE * len(self.places.tracked)
        best = mean = torch.zeros(size)
        variance = torch.full((size,), 1.5**2)
        for left in np.linspace(1, 0, RECIPE.regulator.generations):
            draws = mean + variance.sqrt() * self.random.normal(CANDIDATES, size).cpu()
            draws[0] = best
            scores = self.scores([self._pid(each) for each in draws])
            best, (mean, variance) = draws[scores.argmax()], refit(draws, scores)
            variance = variance + 0.1 * left
        return self._pid(best)

    def _pid(self, numbers: Float[Tensor, " size"]) -> Gains:
        return pid(numbers.view(PID_SIZE, -1).numpy(), self.places, self.world.plant)

    def _crowd(self, candidates: Sequence[Gains]) -> Regulator:
        padded = [*candidates, *[candidates[0]] * (CANDIDATES - len(candidates))]
        crowd = install(self.regulator, padded * self.members)
        crowd.linear.biases[0].data = crowd.linear.biases[0].repeat(CANDIDATES * self.members, 1, 1)
        return crowd

    @torch.no_grad()
    def _rewards(self, *parts: Tensor) -> list[Float[Tensor, " candidate"]]:
        scenario = Scenario(*parts)
        rewards = self.world.objective(imagine(self.world, self.crowd, scenario, None), scenario)[0]
        return [rewards.mean(0).view(self.members, CANDIDATES, -1).mean((0, 2))]
