"""REINFORCE (Williams, 1992): make the actions of good episodes likelier."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.compute.capture import Captured
from modelgrad.compute.optimizer import Adam, schedule
from modelgrad.compute.runtime import Random
from modelgrad.controllers.policy import Policy
from modelgrad.controllers.returns import payments, rewards_to_go
from modelgrad.controllers.world import Scenario, World, imagine
from modelgrad.recipe import RECIPE
from modelgrad.settings import ControllerSettings

Series = Float[Tensor, "time *group episode"]


def surrogate(log_probabilities: Series, rewards: Series, baseline: bool) -> Float[Tensor, ""]:
    """A number whose gradient is an unbiased estimate of the expected return's.

    Plain, it is R times the sum of log pi. With `baseline`, an action is credited with the rewards
    from then on, less what the group's other episodes earned from then on.
    """
    to_go = rewards_to_go(rewards, torch.ones_like(rewards))
    credit = to_go[:1]
    if baseline:
        credit = to_go - (to_go.sum(-1, keepdim=True) - to_go) / (to_go.shape[-1] - 1)
    return (credit.detach() * log_probabilities).sum(0).mean()


class ImaginedReinforce:
    """Each group of imagined episodes shares a start and a member."""

    STARTS = 2  # for each member

    def __init__(
        self,
        world: World,
        policy: Policy,
        horizon: int,
        settings: ControllerSettings,
        random: Random,
    ) -> None:
        self.world, self.policy, self.random = world, policy.to(random.device), random
        self.horizon, self.baseline = horizon, settings.baseline
        self.rate = settings.learning_rate or RECIPE.search.reinforce_rate
        self._optimizer = Adam(policy.parameters())

    def learn(self, updates: int, show: Callable[..., None]) -> None:
        update, random = Captured(self._ascend), self.random
        rows = self.world.model.architecture.members * self.STARTS
        scenarios = self.world.scenarios(updates, rows, self.horizon, self.policy.history, random)
        rates = schedule(self.rate, updates, random.device)
        for done, (scenario, rate) in enumerate(zip(scenarios, rates, strict=True), start=1):
            noise = random.normal(self.horizon, rows * RECIPE.search.group, self.policy.head.size)
            (reward,) = update(
                *(part.repeat_interleave(RECIPE.search.group, 1) for part in scenario), noise, rate
            )
            show(done, imagined_reward=float(reward))

    def _ascend(
        self,
        past: Float[Tensor, "history row column"],
        exogenous: Float[Tensor, "time row exogenous"],
        noise: Float[Tensor, "time row action"],
        rate: Float[Tensor, ""],
    ) -> list[Float[Tensor, ""]]:
        scenario = Scenario(past, exogenous)
        rollout = imagine(self.world, self.policy, scenario, noise, through_model=False)
        with torch.no_grad():
            rewards = payments(
                *self.world.objective(rollout, scenario), self.world.objective.forfeit
            )
        chosen = self.policy.head.log_probability(rollout.outputs, noise)
        chosen, rewards = (
            each.view(self.horizon, -1, RECIPE.search.group) for each in (chosen, rewards)
        )
        self._optimizer.descend(-surrogate(chosen, rewards, self.baseline), rate)
        return [rewards.mean()]
