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
from modelgrad.controllers.returns import lambda_returns, survival, total_reward
from modelgrad.controllers.world import Scene, World, imagine

TRACE = 0.95
CRITIC_RATE = 1.0
SCORE = 0.0
FIRST = 0


@dataclass(frozen=True)
class Recipe:
    horizon: int = 16
    rows: int = 32
    rate: float = 5e-3
    # The weight of the head's entropy, against a return of typical size.
    entropy: float = 0.01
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

    def learn(self, updates: int, show: Callable[..., None] | None = None) -> float:
        """One round with a falling rate. Returns the mean reward of a step, as last imagined."""
        recipe, policy, random = self.recipe, self.policy, self.random
        update = self._updates.setdefault(self.world.form, Captured(self._ascend))
        rows = math.ceil(recipe.rows / (m := self.world.model.architecture.members)) * m
        scenes = self.world.scenes(updates, rows, recipe.horizon, policy.history, random)
        rates = schedule(recipe.rate, updates, random.device)
        with frozen(self.world.model):
            for done, (scene, rate) in enumerate(zip(scenes, rates, strict=True), start=1):
                noise = random.normal(recipe.horizon, rows, policy.head.size)
                (reward,) = update(*scene, noise, rate)
                if show and done % 20 == 0:
                    show(done, imagined_reward=float(reward))
        return float(reward)

    def _ascend(
        self,
        past: Float[Tensor, "history row column"],
        script: Float[Tensor, "time row cue"],
        noise: Float[Tensor, "time row action"],
        rate: Float[Tensor, ""],
    ) -> list[Float[Tensor, ""]]:
        world, head, recipe, scene = self.world, self.policy.head, self.recipe, Scene(past, script)
        rollout = imagine(world, self.policy, scene, noise if recipe.explore else None)
        rewards, continues = world.score(rollout, scene)
        reached = survival(continues.detach())
        if self.critic and self._critic_optimizer:
            earned, discounts = world.discounted(rewards, continues, self.critic.discount)
            values = self.critic(rollout.carries)
            returns = lambda_returns(earned, discounts, values[1:], TRACE)
            carries, targets = rollout.carries[:-1].detach(), returns.detach()
            objective = (reached * returns).mean() if not FIRST else returns[0].mean() / 4
            if head.discrete and SCORE:
                advantage = (returns - values[:-1]).detach()
                objective = (1 - SCORE) * objective + SCORE * 4 * (
                    reached * advantage * head.log_probability(rollout.outputs, noise)
                ).mean()
        else:
            objective = total_reward(rewards, continues, world.forfeit).mean()
        if recipe.explore:
            objective = (
                objective + recipe.entropy * (reached * head.entropy(rollout.outputs)).mean()
            )
        self._optimizer.descend(-objective, rate)
        if self.critic and self._critic_optimizer:
            self.critic.learn(self._critic_optimizer, carries, targets, reached, rate * CRITIC_RATE)
        return [(reached * rewards).mean()]
