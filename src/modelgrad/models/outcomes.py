"""What a step is worth: its reward, and the chance that it ends the episode."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from modelgrad.compute.network import Network
from modelgrad.data.replay import Replay
from modelgrad.data.trajectories import Signals
from modelgrad.models.dynamics import Architecture

Column = Float[Tensor, "time row 1"]


class Outcomes(nn.Module):
    """Two ensembles in standard units. Rows are split evenly among the members."""

    # The range that predicted rewards are held to, so that no policy is paid for leaving the data.
    lowest: Float[Tensor, ""]
    highest: Float[Tensor, ""]

    def __init__(
        self, signals: Signals, architecture: Architecture, generator: torch.Generator
    ) -> None:
        super().__init__()
        states, members = len(signals.states), architecture.members
        inputs = 2 * states + len(signals.actions) + len(signals.disturbances)
        hidden = [architecture.width] * 2
        self.reward_network = Network([inputs, *hidden, 1], generator, members)
        self.end_network = Network([states, architecture.width, 1], generator, members, gain=1.0)
        self.register_buffer("lowest", torch.zeros(()))
        self.register_buffer("highest", torch.zeros(()))

    def calibrate(self, replay: Replay) -> None:
        low, high = replay.window(replay.step_rows, 0, 0).rewards.aminmax()
        self.lowest.copy_(low - (high - low))
        self.highest.copy_(high + 0.1 * (high - low))

    def reward(self, *step: Float[Tensor, "time row _"]) -> Column:
        """From the state, the action, the disturbance and the relative change of state."""
        return self.reward_network(torch.cat(step, -1))

    def bounded(self, reward: Column) -> Column:
        return torch.where(reward > self.highest, self.highest, reward)

    def end_chance(self, next_state: Float[Tensor, "time row state"]) -> Column:
        return (3 * self.end_network(next_state) - 3).sigmoid()
