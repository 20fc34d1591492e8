"""The model gradient: back-propagate imagined returns into the policy."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.compute.capture import Captured
from modelgrad.compute.network import frozen
from modelgrad.compute.optimizer import Adam, schedule
from modelgrad.compute.runtime import Random
from modelgrad.controllers.critic import Critic
from modelgrad.controllers.policy import Policy
from modelgrad.controllers.returns import lambda_returns, rewards_to_go, survival, total_reward
from modelgrad.controllers.world import Column, Scene, World, imagine

TRACE = 0.95
# The critic's rate, as a multiple of the policy's.
CRITIC_HASTE = 5.0
# A round that ends this far below its start, in typical rewards a step, has diverged.
COLLAPSE = 1.0
# The slope through a discrete action is only a guess, so this share of the gradient comes from the
# score function, which is noisy but right. Through discrete states, all of it does.
SCORE_SHARE = 0.2
# Brings a usual gradient under the norm at which Adam clips.
GENTLE = 1 / 8
UPDATES_PER_POINT = 20


@dataclass(frozen=True)
class Recipe:
    horizon: int = 16
    rows: int = 32
    rate: float = 3e-3
    # The weight of the head's entropy, in typical rewards.
    entropy: float = 0.03
    # Whether the policy acts at random in imagination.
    explore: bool = True


class Gradient:
    """With a critic, this maximises the lambda-return of short rollouts from replayed states.
    Without one it maximises the plain sum of rewards."""

    def __init__(
        self, world: World, policy: Policy, critic: Critic | None, recipe: Recipe, random: Random
    ) -> None:
        self.world, self.recipe, self.random = world, recipe, random
        self.policy, self.critic = policy.to(random.device), critic and critic.to(random.device)
        self._optimizer = Adam(policy.parameters())
        self._critic_optimizer = critic and Adam(critic.network.parameters())
        self._updates: dict[tuple, Captured] = {}
        # The share of the returns' variance that the critic missed at the end of the last round.
        self.critic_error: float | None = None

    def learn(self, updates: int, show: Callable[..., None] | None = None) -> None:
        """One round with a falling rate. If it diverges, the policy is put back as it was."""
        recipe, policy, random = self.recipe, self.policy, self.random
        update = self._updates.setdefault(self.world.form, Captured(self._ascend))
        members = self.world.model.architecture.members
        rows = math.ceil(recipe.rows / members) * members
        scenes = self.world.scenes(updates, rows, recipe.horizon, policy.history, random)
        before, first, done = self._optimizer.weights.clone(), math.nan, 0
        with frozen(self.world.model):
            for rates in schedule(recipe.rate, updates, random.device).split(UPDATES_PER_POINT):
                totals = torch.zeros(2, device=random.device)
                noises = random.normal(len(rates), recipe.horizon, rows, policy.head.size)
                for rate, noise, scene in zip(rates, noises, scenes, strict=False):
                    figures, rewards = update(*scene, noise, rate)
                    totals += figures
                    first = figures[0].item() if math.isnan(first) else first
                if self.critic:
                    self.critic.allow(torch.cat([rewards.flatten(), self.world.forfeit[None]]))
                reward, critic_error = (totals / len(rates)).tolist()
                done += len(rates)
                if show and math.isfinite(reward):
                    show(done, imagined_reward=reward)
        self.critic_error = critic_error if self.critic and math.isfinite(critic_error) else None
        if reward < first - COLLAPSE * (1 + abs(first)):
            self._optimizer.restore(before)

    def _ascend(
        self,
        past: Float[Tensor, "history row column"],
        script: Float[Tensor, "time row cue"],
        noise: Float[Tensor, "time row action"],
        rate: Float[Tensor, ""],
    ) -> tuple[Float[Tensor, "2"], Column]:
        """One update. Gives the mean reward of a step with the critic's error, and the rewards."""
        world, head, critic, scene = self.world, self.policy.head, self.critic, Scene(past, script)
        rollout = imagine(world, self.policy, scene, noise if self.recipe.explore else None)
        rewards, continues = world.score(rollout, scene)
        reached = survival(continues.detach())
        if critic:
            earned, discounts = world.discounted(rewards, continues, critic.discount)
            values = critic(rollout.carries[1:])
            returns = lambda_returns(earned, discounts, values, TRACE)
            objective = returns[0].mean()
        else:
            objective = total_reward(rewards, continues, world.forfeit).mean()

        if self.recipe.explore:
            if head.discrete:
                if critic:
                    advantages = returns - critic(rollout.carries[:-1])
                else:
                    advantages = _advantages(torch.lerp(world.forfeit, rewards, reached))
                chosen = head.log_probability(rollout.outputs, noise)
                scored = (reached * advantages.detach() * chosen).sum(0).mean()
                share = 1.0 if world.model.signals.one_hot_states else SCORE_SHARE
                objective = (1 - share) * objective + share * scored
            entropy = (reached * head.entropy(rollout.outputs)).sum(0).mean()
            objective = objective + self.recipe.entropy * entropy
        self._optimizer.descend(-objective * (GENTLE if critic else 1), rate)

        error = torch.zeros_like(rate)
        if critic and self._critic_optimizer:
            carries, targets = rollout.carries[:-1].detach(), returns.detach()
            error = critic.learn(
                self._critic_optimizer, carries, targets, reached, CRITIC_HASTE * rate
            )
        return torch.stack([torch.lerp(world.forfeit, rewards, reached).mean(), error]), rewards


def _advantages(rewards: Column) -> Column:
    """Without a critic: the rewards from each step on, less their mean over the rollouts."""
    to_go = rewards_to_go(rewards, torch.ones_like(rewards))
    return to_go - to_go.mean(1, keepdim=True)
