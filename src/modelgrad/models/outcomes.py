"""What a step is worth: its reward, and the chance that it ends the episode."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from modelgrad.compute.network import Network
from modelgrad.data.replay import Replay
from modelgrad.data.scaling import Scaling
from modelgrad.data.signals import Signals
from modelgrad.models.dynamics import Architecture
from modelgrad.models.gaussian import loss_and_error
from modelgrad.recipe import RECIPE

PerStep = Float[Tensor, "time row 1"]


class Outcomes(nn.Module):
    """Two ensembles in standard units. Rows are split evenly among the members."""

    lowest: Float[Tensor, ""]
    highest: Float[Tensor, ""]
    # The size of the last rewards, if they would drown the others and so are learned apart; or 0.
    jump: Float[Tensor, ""] | None

    def __init__(
        self, signals: Signals, architecture: Architecture, generator: torch.Generator
    ) -> None:
        super().__init__()
        states, members = len(signals.states), architecture.members
        width = architecture.outcome_width or architecture.width
        inputs = 2 * states + len(signals.actions) + len(signals.disturbances)
        sizes = [inputs, width, width, 2]
        self.reward_network = Network(sizes, generator, members, gated=True, scale=0.6)
        sizes = [states, width, 1 + architecture.last_rewards]
        self.end_network = Network(sizes, generator, members, gain=1.0, scale=0.6)
        self.register_buffer("lowest", torch.zeros(()))
        self.register_buffer("highest", torch.zeros(()))
        self.register_buffer("jump", torch.zeros(()) if architecture.last_rewards else None)
        self.register_load_state_dict_post_hook(Outcomes._note_jump)
        self.jumps = self.is_sparse = False

    def _note_jump(self, *_: object) -> None:
        # Known on the host, so that other tasks spend nothing on it.
        self.jumps = bool(self.jump)

    def calibrate(self, replay: Replay) -> None:
        steps = replay.window(replay.step_rows, 0, 0)
        rewards, last = steps.rewards, steps.rewards[steps.ends > 0].abs()
        for bound, seen in zip((self.lowest, self.highest), rewards.aminmax(), strict=True):
            bound.copy_(seen + RECIPE.model.reward_headroom * (seen - rewards.median()))
        # Where many rewards are one value, the others must not be taken for noise.
        self.is_sparse = replay.flatness > RECIPE.model.sparse
        if self.jump is not None and len(last):
            self.jump.copy_(last.max() * (last.max() > RECIPE.model.jump))
            self._note_jump()

    def convert(self, old: Scaling, new: Scaling) -> None:
        for network in (self.reward_network, self.end_network):
            network.convert_inputs(*old.states.from_units(new.states))
        if old.rewards.unit[0]:
            self.reward_network.convert_outputs(*new.rewards.from_units(old.rewards))

    def reward(self, *step: Float[Tensor, "time row _"]) -> PerStep:
        """From the state, the action, the disturbance and the relative change of state."""
        return self.reward_network(self.reward_inputs(*step))[..., :1]

    def bounded(self, reward: PerStep) -> PerStep:
        """Held near the rewards seen, so that no policy is paid for leaving the data."""
        raised = torch.where(reward < self.lowest, self.lowest, reward)
        return torch.where(reward > self.highest, self.highest, raised)

    def end_chance(self, next_state: Float[Tensor, "time row state"]) -> PerStep:
        # Scaled so that a new network expects few ends, and can soon draw a sharp edge.
        return (3 * self.end_network(next_state)[..., :1] - 3).sigmoid()

    def last_reward(self, next_state: Float[Tensor, "time row state"]) -> PerStep:
        assert self.jump is not None
        return self.end_network(next_state)[..., 1:] * self.jump

    def reward_loss(
        self, real: PerStep, *step: Float[Tensor, "time row _"]
    ) -> tuple[PerStep, PerStep]:
        return loss_and_error(
            self.reward_network(self.reward_inputs(*step)),
            real,
            1.0 if self.is_sparse else 0.5,
        )

    def end_loss(
        self, ends: PerStep, rewards: PerStep, next_state: Float[Tensor, "time row state"]
    ) -> tuple[PerStep, PerStep]:
        """The cross-entropy, and the squared error."""
        chance = self.end_chance(next_state)
        loss = -(torch.lerp(1 - chance, chance, ends) + 1e-6).log()
        if self.jumps and self.jump is not None:
            missed = (self.last_reward(next_state) - rewards) / self.jump
            loss = loss + RECIPE.model.last_weight * ends * missed.square()
        return loss, (chance - ends).square()

    def reward_inputs(self, *step: Float[Tensor, "time row _"]) -> Float[Tensor, "time row input"]:
        return torch.cat([*step[:-1], RECIPE.model.change_weight * step[-1]], -1)
