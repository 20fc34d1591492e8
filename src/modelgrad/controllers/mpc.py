"""Model-predictive control: plan with the cross-entropy method at every step."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.controllers.cem import ranking, refit
from modelgrad.controllers.critic import Critic
from modelgrad.controllers.policy import Action, Decision, Memory, Observation, Policy
from modelgrad.controllers.returns import lambda_returns
from modelgrad.controllers.world import Scenario, World, imagine
from modelgrad.recipe import RECIPE

Plan = Float[Tensor, "time output"]
Scores = Float[Tensor, "member candidate"]
Plans = Float[Tensor, "candidate time output"]


def search(
    score: Callable[[Plans], Scores],
    mean: Plan,
    best: Plan,
    draws: Float[Tensor, "iteration candidate time output"],
) -> Plan:
    """The best plan found, from a first guess. The member that gains least counts as much as all
    together, so that a change must suit them all."""
    first_spread, spread = draws.square().mean((0, 1)).sqrt() + 1e-9, torch.ones_like(mean)
    first = mean
    for each in draws:
        plans = torch.cat([first[None], best[None], mean + spread * each])
        earned = score(plans)
        gains = earned - earned[:, :1]
        scores = gains.mean(0) + gains.amin(0)
        best = plans[ranking(scores)[:1]][0]
        mean, variance = (part.view_as(best) for part in refit(plans.flatten(1), scores))
        spread = variance.sqrt() / first_spread
    return best


class Playback(Policy):
    """Plays back a plan: `imagine` hands it each step's outputs in the place of noise."""

    memory_size = history = 0

    def __init__(self, guide: Policy) -> None:
        super().__init__()
        self.head = guide.head

    def forward(self, observation: Observation, memory: Memory, noise: Action | None) -> Decision:
        assert noise is not None
        return Decision(self.head(noise), memory, noise)

    def follow(self, observation: Observation, applied: Action, memory: Memory) -> Memory:
        return memory


class Planner(Policy):
    """Searches sequences of actions in the model, and applies the first of the best.

    The search starts from the rest of the last plan and from what the `guide` policy would do. Its
    draws are fixed, so the same history always gives the same action. The memory is the last plan
    and the last few rows.
    """

    draws: Float[Tensor, "iteration candidate time output"]

    def __init__(
        self,
        world: World,
        guide: Policy,
        critic: Critic | None,
        horizon: int | None,
        discount: float | None,
    ) -> None:
        super().__init__()
        self.world, self.guide, self.critic, self.head = world, guide, critic, guide.head
        self.layout, self.discount = guide.layout, discount or RECIPE.search.plan_discount
        self.horizon = horizon or (
            RECIPE.search.plan_horizon if critic else 3 * RECIPE.search.plan_horizon
        )
        self.history = max(guide.history, world.model.architecture.history)
        self._playback, self._members = Playback(guide), world.model.architecture.members
        self._row_size = world.model.dynamics.state_size + self.head.size + 1
        self._parts = [self.horizon * self.head.outputs, self.history * self._row_size]
        self.memory_size = sum(self._parts)
        shape = (RECIPE.search.iterations, RECIPE.search.plans - 2, self.horizon, self.head.outputs)
        self.register_buffer(
            "draws", torch.randn(shape, generator=torch.Generator().manual_seed(0))
        )

    @torch.no_grad()
    def forward(self, observation: Observation, memory: Memory, noise: Action | None) -> Decision:
        plans = torch.stack([self._plan(*row) for row in zip(observation, memory, strict=True)])
        action = self.head(plans[:, 0], noise)
        memory = torch.cat([plans.flatten(1), memory[:, self._parts[0] :]], -1)
        return Decision(action, self.follow(observation, action, memory), plans[:, 0])

    def follow(self, observation: Observation, applied: Action, memory: Memory) -> Memory:
        plan, rows = memory.split(self._parts, -1)
        rows = torch.cat([rows, observation, applied, torch.ones_like(applied[:, :1])], -1)
        size = self.head.outputs
        return torch.cat([plan[:, size:], plan[:, -size:], rows[:, self._row_size :]], -1)

    def _plan(
        self, state: Float[Tensor, " state"], memory: Float[Tensor, " memory"]
    ) -> Float[Tensor, "time output"]:
        last_plan, rows = memory.split(self._parts)
        now = torch.cat([state, state.new_zeros(self.head.size + 1)])
        rows = torch.cat([rows, now]).view(-1, 1, self._row_size)
        # A packed row also has four numbers, such as its reward, that no start reads.
        past = torch.cat([rows[..., :-1], rows.new_zeros(len(rows), 1, 4), rows[..., -1:]], -1)
        guided = imagine(self.world, self.guide, self._scenario(past, 1), None).outputs.mean(1)
        scenario = self._scenario(past, RECIPE.search.plans)

        def score(plans: Plans) -> Scores:
            """Leaving the guide has a price, or the search would go wherever the model errs."""
            departure = (self.head(plans) - self.head(guided)).square().mean(-1).sum(-1)
            return self._scores(scenario, plans) - RECIPE.search.departure * departure

        return search(
            score, guided, last_plan.view_as(guided), RECIPE.search.plan_spread * self.draws
        )

    def _scenario(self, past: Float[Tensor, "history 1 column"], candidates: int) -> Scenario:
        rows = self._members * candidates
        quiet = past.new_zeros(self.horizon, rows, self.world.model.dynamics.state_size)
        return Scenario(past.expand(-1, rows, -1), quiet)

    def _scores(self, scenario: Scenario, plans: Plans) -> Scores:
        """Every member plays every plan."""
        outputs = torch.cat([plans.transpose(0, 1)] * self._members, 1)
        rollout = imagine(self.world, self._playback, scenario, outputs)
        rewards, continues = self.world.objective(rollout, scenario)
        earned, discounts = self.world.objective.discounted(rewards, continues, self.discount)
        last = rollout.carries[-1:]
        values = (self.critic(last) if self.critic else 0 * last[..., :1]).expand_as(rewards)
        return lambda_returns(earned, discounts, values, 1.0)[0].view(self._members, -1)
