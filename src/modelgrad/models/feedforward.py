"""The `mlp` state model: the next state and its noise, from this state and action alone."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from modelgrad.compute.choices import Choices
from modelgrad.compute.network import Network
from modelgrad.data.replay import Replay, Window
from modelgrad.data.scaling import Scaling
from modelgrad.data.trajectories import Signals
from modelgrad.envs.spaces import observation_groups
from modelgrad.models.dynamics import Architecture, Carry, Dynamics, State, ridge

# The range of the predicted noise's logarithm, relative to a typical change.
QUIETEST, LOUDEST = -5.0, 1.0
BETA = 1.0


class FeedForward(Dynamics):
    """Predicts a Gaussian over each state's change, or for one-hot states their probabilities."""

    # 1 for a state that is a number, 0 for a one-hot column.
    numeric: Float[Tensor, " state"]

    def __init__(
        self, signals: Signals, architecture: Architecture, generator: torch.Generator
    ) -> None:
        super().__init__(signals, architecture)
        inputs = self.state_size + len(signals.actions) + len(signals.disturbances)
        sizes = [inputs, architecture.width, architecture.width, 2 * self.state_size]
        self.network = Network(sizes, generator, architecture.members)
        groups = (
            observation_groups(signals.interface.observation_space) if signals.interface else []
        )
        sizes, numeric = [1] * self.state_size, torch.ones(self.state_size)
        for group in reversed(groups):
            sizes[group.start : group.stop], numeric[group] = [len(group)], 0
        self.choices = Choices(sizes) if groups else None
        self.register_buffer("numeric", numeric, persistent=False)

    @torch.no_grad()
    def calibrate(self, replay: Replay, scaling: Scaling, first: bool) -> None:
        super().calibrate(replay, scaling, first)
        self.change.lerp_(torch.ones_like(self.change), 1 - self.numeric)
        if first and self.network.linear is not None:
            for member in range(self.architecture.members):
                rows = replay.step_rows[replay.holders[replay.step_rows] != member]
                now = replay.window(rows if len(rows) else replay.step_rows, 0, 1)
                inputs = torch.cat([now.states[0], now.actions[0], now.disturbances[0]], -1)
                weights, bias = ridge(inputs, self._target(now), 1e-3)
                self.network.linear[member, :, : self.state_size] = weights
                self.network.biases[-1][member, :, : self.state_size] = bias

    def start(self, past: Window) -> Carry:
        return past.states[-1]

    def step(
        self,
        carry: Carry,
        action: Float[Tensor, "row action"],
        disturbance: Float[Tensor, "row disturbance"],
        noise: State | None = None,
    ) -> tuple[Carry, State]:
        mean, log_spread = self._predict(carry, action, disturbance)
        change = mean if noise is None else torch.addcmul(mean, log_spread.detach().exp(), noise)
        state = torch.addcmul(carry, change, self.change)
        if self.choices:
            chosen = chances = self.choices.normalize((mean - 0.02).clamp(min=1e-6))
            if noise is not None:
                chosen = self.choices.sample(chances.detach(), noise) + (mean - mean.detach())
            state = torch.lerp(chosen, state, self.numeric)
        return state, state

    def loss(self, window: Window) -> tuple[Float[Tensor, "1 row 1"], Float[Tensor, "1 row 1"]]:
        """The beta-NLL of Seitzer et al. (2022): it spends precision where precision is possible,
        without giving up on the steps that are hard to predict."""
        mean, log_spread = self._predict(
            window.states[0], window.actions[0], window.disturbances[0]
        )
        error = (mean - self._target(window)).square()
        likelihood = error * (-2 * log_spread).exp() / 2 + log_spread
        loss = likelihood * (BETA * log_spread.detach()).exp()
        return loss.mean(-1, keepdim=True)[None], error.mean(-1, keepdim=True)[None]

    def _predict(self, *inputs: Float[Tensor, "row _"]) -> tuple[State, State]:
        mean, spread = self.network(torch.cat(inputs, -1)).split(self.state_size, -1)
        return mean, QUIETEST + (LOUDEST - QUIETEST) * (spread + 1).sigmoid()

    def _target(self, window: Window) -> State:
        return self.relative(window.states[1] - self.numeric * window.states[0])
