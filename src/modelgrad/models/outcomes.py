"""What a step is worth: its reward, and the chance that it ends the episode."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from modelgrad.compute.network import Network
from modelgrad.data.replay import Replay
from modelgrad.data.signals import Signals
from modelgrad.models.dynamics import Architecture
from modelgrad.models.gaussian import loss_and_error
from modelgrad.recipe import RECIPE

PerStep = Float[Tensor, "time row 1"]


class Outcomes(nn.Module):
    """Two ensembles in standard units. Rows are split evenly among the members."""

    lowest: Float[Tensor, ""]
    highest: Float[Tensor, ""]

    def __init__(
        self, signals: Signals, architecture: Architecture, generator: torch.Generator
    ) -> None:
        super().__init__()
        states, members, width = len(signals.states), architecture.members, architecture.width
        inputs = 2 * states + len(signals.actions) + len(signals.disturbances)
        sizes = [inputs, width, width, 2]
        self.reward_network = Network(sizes, generator, members, gated=True, scale=0.6)
        self.end_network = Network([states, width, 1], generator, members, gain=1.0, scale=0.6)
        self.register_buffer("lowest", torch.zeros(()))
        self.register_buffer("highest", torch.zeros(()))

    def calibrate(self, replay: Replay) -> None:
        rewards = replay.window(replay.step_rows, 0, 0).rewards
        for bound, seen in zip((self.lowest, self.highest), rewards.aminmax(), strict=True):
            bound.copy_(seen + RECIPE.model.reward_headroom * (seen - rewards.median()))

    def reward(self, *step: Float[Tensor, "time row _"]) -> PerStep:
        """From the state, the action, the disturbance and the relative change of state."""
        return self.reward_network(self.reward_inputs(*step))[..., :1]

    def bounded(self, reward: PerStep) -> PerStep:
        """Held near the rewards seen, so that no policy is paid for leaving the data."""
        raised = torch.where(reward < self.lowest, self.lowest, reward)
        return torch.where(reward > self.highest, self.highest, raised)

    def end_chance(self, next_state: Float[Tensor, "time row state"]) -> PerStep:
        # Scaled so that a new network expects few ends, and can soon draw a sharp edge.
        return (3 * self.end_network(next_state) - 3).sigmoid()

    def reward_loss(
        self, real: PerStep, *step: Float[Tensor, "time row _"]
    ) -> tuple[PerStep, PerStep]:
        return loss_and_error(self.reward_network(self.reward_inputs(*step)), real)

    def end_loss(
        self, ends: PerStep, next_state: Float[Tensor, "time row state"]
    ) -> tuple[PerStep, PerStep]:
        """The cross-entropy, and the squared error."""
        chance = self.end_chance(next_state)
        return -(torch.lerp(1 - chance, chance, ends) + 1e-6).log(), (chance - ends).square()

    def reward_inputs(self, *step: Float[Tensor, "time row _"]) -> Float[Tensor, "time row input"]:
        return torch.cat([*step[:-1], RECIPE.model.change_weight * step[-1]], -1)
