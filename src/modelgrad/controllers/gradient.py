"""The model gradient: back-propagate imagined returns into the policy."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.compute.capture import Captured
from modelgrad.compute.network import frozen
from modelgrad.compute.optimizer import Adam, schedule
from modelgrad.compute.runtime import Random
from modelgrad.controllers.critic import Critic
from modelgrad.controllers.policy import Policy
from modelgrad.controllers.relay import Relay
from modelgrad.controllers.returns import (
    lambda_returns,
    payments,
    rewards_to_go,
    survival,
)
from modelgrad.controllers.world import Rollout, Scenario, World, imagine
from modelgrad.models.outcomes import PerStep
from modelgrad.recipe import RECIPE

UPDATES_PER_POINT = 20


class Hyperparameters(NamedTuple):
    horizon: int
    rows: int
    rate: float
    # The weight of the head's entropy. With None, the policy does not act at random in imagination.
    entropy: float | None = None
    # For the plain sum. A critic has its own.
    discount: float | None = None
    trace: float = RECIPE.policy.rollouts[0][2]
    critic_rate: float = RECIPE.policy.critic_rate[0]


class Gradient:
    """With a critic, this maximises the lambda-return of short rollouts from replayed states.
    Without one it maximises the plain sum of rewards."""

    def __init__(
        self,
        world: World,
        policy: Policy,
        critic: Critic | None,
        hyper: Hyperparameters,
        random: Random,
    ) -> None:
        self.world, self.hyper, self.random = world, hyper, random
        self.policy, self.critic = policy.to(random.device), critic and critic.to(random.device)
        self._optimizer = Adam(policy.parameters())
        self._critic_optimizer = Adam(critic.network.parameters()) if critic else None
        self.entropy = torch.tensor(hyper.entropy or 0.0, device=random.device)
        members = world.model.architecture.members
        self._rows = math.ceil(hyper.rows / members) * members
        self.relay = Relay(world, policy, self._rows)
        self._updates: dict[tuple, Captured] = {}
        # The share of the returns' variance that the critic missed at the end of the last round.
        self.critic_error: float | None = None

    def learn(self, updates: int, show: Callable[..., None] | None = None) -> None:
        """One round with a falling rate. If it made the policy worse, it is undone."""
        update = self._updates.setdefault(self.world.form, Captured(self._ascend, rough=True))
        self.relay.drop()
        before, done = self._optimizer.weights.clone(), 0
        batches = self._batches(updates + RECIPE.policy.tests)
        rates = schedule(self.hyper.rate, updates, self.random.device)
        with frozen(self.world.model):
            for stage in rates.split(UPDATES_PER_POINT):
                totals = torch.zeros(3, device=self.random.device)
                for rate, batch in zip(stage, batches, strict=False):
                    figures, rewards = update(*batch, rate)
                    totals += figures
                if self.critic:
                    self.critic.allow(
                        torch.cat([rewards.flatten(), self.world.objective.forfeit[None]])
                    )
                _, reward, critic_error = (totals / len(stage)).tolist()
                done += len(stage)
                if show and math.isfinite(reward):
                    show(done, imagined_reward=reward)
            self._undo_if_worse(update, list(batches), before)
        self.critic_error = critic_error if self.critic and math.isfinite(critic_error) else None

    def _batches(self, count: int) -> Iterator[tuple[Tensor, ...]]:
        horizon, rows = self.hyper.horizon, self._rows
        for scenario in self.world.scenarios(
            count, rows, horizon, self.policy.history, self.random
        ):
            noise = self.random.normal(horizon + 1, rows, self.policy.head.size)
            yield *scenario, noise

    def _undo_if_worse(
        self, update: Captured, tests: list[tuple[Tensor, ...]], before: Float[Tensor, " weight"]
    ) -> None:
        """An update at the rate 0 only measures."""

        def measured(batch: tuple[Tensor, ...]) -> float:
            self.relay.drop()
            return update(*batch, after.new_zeros(()))[0][0].item()

        after, returns = self._optimizer.weights.clone(), []
        for weights in (before, after):
            self._optimizer.weights.copy_(weights)
            returns.append(list(map(measured, tests)))
        gains = np.diff(np.nan_to_num(returns, nan=-1e30), axis=0)
        if gains.mean() < -max(RECIPE.policy.setback, gains.std()):
            self._optimizer.restore(before)

    def _ascend(
        self,
        past: Float[Tensor, "history row column"],
        exogenous: Float[Tensor, "time row exogenous"],
        noise: Float[Tensor, "time+1 row action"],
        rate: Float[Tensor, ""],
    ) -> tuple[Float[Tensor, "3"], PerStep]:
        """One update. Gives the mean return and reward with the critic's error, and each reward."""
        world, critic, scenario = self.world, self.critic, Scenario(past, exogenous)
        start, draws, noise = world.start(self.policy, scenario), noise[-1, :, :1], noise[:-1]
        start = self.relay.start(start, draws) if critic else start
        rollout = imagine(
            world, self.policy, scenario, None if self.hyper.entropy is None else noise, start=start
        )
        rewards, continues = world.objective(rollout, scenario)
        reached = survival(continues.detach())
        if critic is None or self._critic_optimizer is None:
            paid = payments(rewards, continues, world.objective.forfeit)
            if discount := self.hyper.discount:
                paid = paid * survival(torch.full_like(paid, discount))
            totals = paid.sum(0)
            objective = self._explored(totals, lambda: _advantages(paid), rollout, noise, reached)
            self._optimizer.descend(-objective, rate)
            return torch.stack([totals.mean(), paid.mean(), 0 * rate]), rewards

        paid = torch.lerp(world.objective.forfeit, rewards, reached)
        values, carries = critic(rollout.carries[1:]), rollout.carries[:-1].detach()
        earned, discounts = world.objective.discounted(rewards, continues, critic.discount)
        returns = lambda_returns(earned, discounts, values, self.hyper.trace)
        objective = self._explored(
            returns[0],
            lambda: returns - torch.cat([critic(carries[:1]), values[:-1]]),
            rollout,
            noise,
            reached,
        )
        self._optimizer.descend(-RECIPE.policy.loss_scale * objective, rate)
        error = critic.learn(
            self._critic_optimizer,
            carries,
            returns.detach(),
            reached,
            self.hyper.critic_rate * rate,
        )
        self.relay.keep(rollout, reached[-1] * continues[-1])
        return torch.stack([returns[0].mean(), paid.mean(), error]), rewards

    def _explored(
        self,
        returns: Float[Tensor, "row 1"],
        advantages: Callable[[], PerStep],
        rollout: Rollout,
        noise: Float[Tensor, "time row action"],
        reached: PerStep,
    ) -> Float[Tensor, ""]:
        """The mean return, with the terms that acting at random brings."""
        head, objective = self.policy.head, returns.mean()
        if self.hyper.entropy is None:
            return objective
        if head.discrete:
            chosen = head.log_probability(rollout.outputs, noise)
            scored = (reached * advantages().detach() * chosen).sum(0).mean()
            share = 1.0 if self.world.model.signals.one_hot("states") else RECIPE.policy.score_share
            objective = (1 - share) * objective + share * scored
        entropy = (reached * head.entropy(rollout.outputs)).sum(0).mean()
        return objective + self.entropy * entropy


def _advantages(rewards: PerStep) -> PerStep:
    """Without a critic: the rewards from each step on, less their mean over the rollouts."""
    to_go = rewards_to_go(rewards, torch.ones_like(rewards))
    return to_go - to_go.mean(1, keepdim=True)
