"""Acting near a start controller, and only where there is a way back inside the limits.

This is model-predictive shielding (Bastani, 2021), with every member of an ensemble for the model.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from modelgrad.compute.capture import Captured
from modelgrad.controllers.fences import Fences
from modelgrad.controllers.imitation import decided
from modelgrad.controllers.policy import Action, Policy
from modelgrad.data.collector import Episode
from modelgrad.data.replay import Window
from modelgrad.models.dynamics import Carry
from modelgrad.models.ensemble import Ensemble
from modelgrad.recipe import RECIPE

Flat = Float[np.ndarray, " action"]


class Shield:
    """One round's way of acting, in standard units. The `backup` is what would take over."""

    def __init__(
        self,
        model: Ensemble,
        policy: Policy,
        backup: Callable[[Carry], Action],
        fences: Fences,
        has_limits: bool,
        say: float,
        usual_error: Float[Tensor, " state"],
    ) -> None:
        self.model, self.policy, self.backup, self.say = model, policy, backup, say
        self.fences, self.has_limits = fences, has_limits
        self._chance_error = RECIPE.caution.chance_error * usual_error
        self._history, size = max(policy.history, model.architecture.history), policy.head.size
        self._decide = Captured(self._forward)
        past = torch.zeros(self._history + 2, 1, model.dynamics.state_size + size + 1)
        self._inputs = [past, torch.zeros(1, size), torch.zeros(1, size)]
        # Recorded now, so that no environment waits for it.
        self._decide(*self._inputs)

    def __call__(self, episode: Episode, advised: Flat, noise: Flat) -> tuple[Flat, bool]:
        """The policy's action as far as it has a say, or one nearer the advised as safety demands.
        The flag says that it did."""
        past = episode.past(self._history + 1, self.model.scaling)
        for slot, values in zip(self._inputs, (past, advised, noise), strict=True):
            slot.numpy()[:] = values
        actions, excesses = (each.numpy() for each in self._decide(*self._inputs))
        is_safe = excesses <= 0
        action = actions[is_safe.argmax()].copy() if is_safe.any() else advised
        return action, self.has_limits and not is_safe[0]

    @torch.no_grad()
    def _forward(
        self, rows: Float[Tensor, "time 1 column"], advised: Action, noise: Action
    ) -> Sequence[Tensor]:
        past, head = Window.of_past(rows, self.model.dynamics.state_size), self.policy.head
        mean, _, outputs = decided(self.policy, past)
        action = head(outputs, noise)
        if not head.discrete:
            most = RECIPE.caution.dither * self.say
            dither = torch.minimum((action - mean).abs(), most * noise.abs()) * (
                2 * (noise > 0).float() - 1
            )
            action = (advised + (mean - advised).clamp(-self.say, self.say) + dither).clamp(-1, 1)
        if not self.has_limits:  # then all that counts is whether this state is new
            return action, self.fences.novelty(past.states[-1:]).view(1)
        shares = (1.0,) if head.discrete else RECIPE.caution.concessions
        actions = torch.cat([torch.lerp(advised, action, share) for share in shares])
        # The way back may be new, but not the states that this action makes certain.
        course, certain = self._course(past, actions), 1 + self._history // 2
        # The further a course leads, the more it may be off.
        stretched = torch.lerp(past.states[-1], course, RECIPE.caution.stretch)
        excess = self.fences.trespass(stretched).sum(0) + self.fences.novelty(course[:certain]).sum(
            0
        )
        return actions, excess.view(-1, len(actions)).sum(0)

    def _course(
        self, past: Window, actions: Float[Tensor, "option action"]
    ) -> Float[Tensor, "time row state"]:
        """What each member expects, if the backup takes over after each of these actions."""
        dynamics, members = self.model.dynamics, self.model.architecture.members
        carry = dynamics.start(past.repeated(members * len(actions)))
        action, states = actions.repeat(members, 1), []
        drift = pad(self._drift(past), (0, dynamics.architecture.latent))
        for _ in range(RECIPE.caution.look_ahead + self._history):
            carry, state = dynamics.step(carry, action, action[:, :0])
            carry, state = carry + drift, state + drift[:, : dynamics.state_size]
            action = (
                self.backup(carry)
                if self.policy.head.discrete
                else self.fences.weakened(self.backup(carry))
            )
            states.append(state)
        return torch.stack(states)

    def _drift(self, past: Window) -> Float[Tensor, "1 state"]:
        """What the model missed of the last step, beyond chance. It may well go on missing that:
        a runaway shows in this way some steps before it is too late."""
        dynamics, before = self.model.dynamics, past.between(None, -1)
        each = before.repeated(self.model.architecture.members)
        predicted = dynamics.step(dynamics.start(each), each.actions[-1], each.disturbances[-1])[1]
        missed = (past.states[-1] - predicted.mean(0)) * before.valid[-1]
        return missed - missed.clamp(-self._chance_error, self._chance_error)
