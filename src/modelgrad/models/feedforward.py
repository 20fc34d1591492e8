"""The `mlp` state model: the next state and its noise, from this state and action.

With `lags` it also reads the last few steps, which makes it an autoregressive `rnn`.
"""

from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.compute.choices import Choices
from modelgrad.compute.network import Network
from modelgrad.data.replay import Replay, Window
from modelgrad.data.scaling import Conversion, Scaling
from modelgrad.data.signals import Signals
from modelgrad.models.dynamics import Architecture, Carry, Dynamics, State
from modelgrad.models.gaussian import loss_and_error, mean_and_log_spread
from modelgrad.models.invariants import Invariants
from modelgrad.recipe import RECIPE


class FeedForward(Dynamics):
    """Predicts a Gaussian over each state's change, or for one-hot states their probabilities."""

    # 1 for a state that is a number, 0 for a one-hot column.
    numeric: Float[Tensor, " state"]

    def __init__(
        self, signals: Signals, architecture: Architecture, generator: torch.Generator
    ) -> None:
        super().__init__(signals, architecture)
        inputs = self.carry_size + sum(self.input_sizes)
        sizes = [inputs, *[architecture.width] * architecture.depth, 2 * self.state_size]
        self.network = Network(
            sizes,
            generator,
            architecture.members,
            rank=architecture.rank,
            gated=True,
            scale=0.6,
        )
        self.invariants = Invariants(self.state_size)
        groups, numeric = [1] * self.state_size, torch.ones(self.state_size)
        for group in reversed(signals.one_hot("states")):
            groups[group.start : group.stop], numeric[group] = [len(group)], 0
        self.choices = Choices(groups) if signals.one_hot("states") else None
        self.register_buffer("numeric", numeric, persistent=False)

    @property
    def form(self) -> int:
        return self.invariants.count

    @torch.no_grad()
    def calibrate(self, replay: Replay, scaling: Scaling, first: bool) -> None:
        super().calibrate(replay, scaling, first)
        if self.choices:
            self.change.lerp_(torch.ones_like(self.change), 1 - self.numeric)
        else:
            self.invariants.find(replay.window(replay.step_rows, 0, 0).states[0], self.change)
        if first:
            for member in range(self.architecture.members):
                seen = replay.window(
                    replay.step_rows[replay.holders[replay.step_rows] != member],
                    self.architecture.history,
                    1,
                )
                self.network.start_linear(
                    member, self.inputs(seen), self.target(seen), RECIPE.model.ridge
                )

    def convert(self, conversion: Conversion) -> None:
        self.network.convert_inputs(*conversion)

    def start(self, past: Window) -> Carry:
        if not self.architecture.lags:
            return past.states[-1]
        changes, actions = (
            self.relative(past.states[1:] - past.states[:-1]),
            (past.actions * past.valid)[:-1],
        )
        recalled = (
            each.unbind()[::-1][:count]
            for each, count in zip((changes, actions), self.architecture.lags, strict=True)
        )
        return torch.cat([past.states[-1], *chain(*recalled)], -1)

    def step(
        self,
        carry: Carry,
        action: Float[Tensor, "row action"],
        disturbance: Float[Tensor, "row disturbance"],
        noise: State | None = None,
    ) -> tuple[Carry, State]:
        outputs = self.network(torch.cat([carry, action, disturbance], -1))
        mean = change = outputs[:, : self.state_size]
        last = carry[:, : self.state_size] if self.architecture.lags else carry
        if noise is not None:
            change = torch.addcmul(mean, mean_and_log_spread(outputs.detach())[1].exp(), noise)
        state = self.invariants(torch.addcmul(last, change, self.change), self.change)
        if self.choices:
            chosen = chances = self.choices.normalize((mean - RECIPE.model.ripple).clamp(min=1e-6))
            if noise is not None:
                chosen = self.choices.sample(chances.detach(), noise) + (mean - mean.detach())
            state = torch.lerp(chosen, state, self.numeric)
        if not self.architecture.lags:
            return state, state
        sizes = [
            self.architecture.lags[0] * self.state_size,
            self.architecture.lags[1] * action.shape[1],
        ]
        pairs = zip(
            (self.relative(state - last), action),
            carry[:, self.state_size :].split(sizes, -1),
            strict=True,
        )
        return torch.cat(
            [state, *(torch.cat(pair, -1)[:, : pair[1].shape[1]] for pair in pairs)], -1
        ), state

    def loss(self, window: Window) -> tuple[Float[Tensor, "1 row 1"], Float[Tensor, "1 row 1"]]:
        return loss_and_error(self.network(self.inputs(window))[None], self.target(window)[None])

    def inputs(self, window: Window) -> Float[Tensor, "row input"]:
        return torch.cat(
            [self.start(window.between(None, -1)), window.actions[-2], window.disturbances[-2]], -1
        )

    def target(self, window: Window) -> State:
        return self.relative(window.states[-1] - self.numeric * window.states[-2])
