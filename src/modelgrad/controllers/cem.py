"""The cross-entropy method: draw from a diagonal Gaussian, and refit it to the best draws."""

import copy
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from modelgrad.compute.capture import Captured
from modelgrad.compute.runtime import Random
from modelgrad.controllers.policy import Policy
from modelgrad.controllers.returns import total_reward
from modelgrad.controllers.world import Scenario, World, imagine
from modelgrad.recipe import RECIPE


def refit(
    draws: Float[Tensor, "draw size"], scores: Float[Tensor, " draw"]
) -> tuple[Float[Tensor, " size"], Float[Tensor, " size"]]:
    """The mean and the variance of the best draws. A NaN score ranks last."""
    elite = draws[ranking(scores)[: max(2, round(RECIPE.search.elite * len(draws)))]]
    mean = elite.mean(0)
    return mean, (elite - mean).square().mean(0)


def ranking(scores: Float[Tensor, " draw"]) -> Tensor:
    """The indices of the scores, best first."""
    return torch.where(scores.isnan(), -torch.inf, scores).argsort(descending=True, stable=True)


class WeightSearch:
    """Searches a policy's weights. `crowd` acts with every candidate at once, `copies` times over:
    its rows are split evenly among the candidates, and then again for each further copy."""

    def __init__(self, policy: Policy, random: Random, copies: int = 1) -> None:
        self.policy, self.random, self.copies = policy, random, copies
        self.crowd = copy.deepcopy(policy).requires_grad_(False)
        for weight in self.crowd.parameters():
            weight.data = weight.repeat(copies * RECIPE.search.population, 1, 1)
        self.mean = parameters_to_vector(policy.parameters()).detach()
        self.variance = torch.full_like(self.mean, RECIPE.search.first_spread**2)

    def draw(self) -> None:
        noise = self.random.normal(RECIPE.search.population, len(self.mean))
        self.draws = self.mean + self.variance.sqrt() * noise
        _assign(self.crowd, self.draws.repeat(self.copies, 1))

    def tell(self, scores: Float[Tensor, " candidate"], left: float) -> None:
        """Refit to the last draw's scores. `left` is the share of the search still to come."""
        self.mean, variance = refit(self.draws, scores)
        self.variance = variance + left * RECIPE.search.extra_spread**2
        _assign(self.policy, self.mean[None])


@torch.no_grad()
def _assign(module: nn.Module, weights: Float[Tensor, "member size"]) -> None:
    parts = weights.split([each[0].numel() for each in module.parameters()], dim=1)
    for parameter, part in zip(module.parameters(), parts, strict=True):
        parameter.copy_(part.view_as(parameter))


class ImaginedCem:
    """Scores each candidate by whole imagined episodes, all from the same starts."""

    STARTS = 4  # for each member

    def __init__(self, world: World, policy: Policy, horizon: int, random: Random) -> None:
        self.world, self.horizon, self.random = world, horizon, random
        self.members = world.model.architecture.members
        self.search = WeightSearch(policy.to(random.device), random, copies=self.members)

    def learn(self, updates: int, show: Callable[..., None]) -> None:
        scores, rows = Captured(self._scores), self.members * self.STARTS
        scenarios = self.world.scenarios(
            updates, rows, self.horizon, self.search.policy.history, self.random
        )
        for done, scenario in enumerate(scenarios, start=1):
            self.search.draw()
            (returns,) = scores(*scenario)
            self.search.tell(returns, left=1 - done / updates)
            show(done, imagined_reward=float(returns.nanmean()) / self.horizon)

    @torch.no_grad()
    def _scores(self, *parts: Float[Tensor, "time row _"]) -> list[Float[Tensor, " candidate"]]:
        shared = (part.unflatten(1, (self.members, 1, self.STARTS)) for part in parts)
        scenario = Scenario(
            *(
                each.expand(-1, -1, RECIPE.search.population, -1, -1).flatten(1, 3)
                for each in shared
            )
        )
        rollout = imagine(self.world, self.search.crowd, scenario, None)
        returns = total_reward(
            *self.world.objective(rollout, scenario), self.world.objective.forfeit
        )
        return [returns.view(self.members, RECIPE.search.population, self.STARTS).mean((0, 2))]
