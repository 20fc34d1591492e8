"""The `rnn` and `open-loop` state models: a cell whose carry holds what the state does not show."""

import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.compute.network import Network
from modelgrad.data.replay import Replay, Window
from modelgrad.data.scaling import Scaling
from modelgrad.data.trajectories import Signals
from modelgrad.models.dynamics import Architecture, Carry, Dynamics, State, ridge


class Recurrent(Dynamics):
    """An encoder reads the hidden part of the first carry from a history. A cell then moves it.

    `open-loop` is the same cell with the state masked out of its input: after the start, it knows
    the state only through the hidden part.
    """

    # 1 for each part of the carry that the cell reads.
    reads: Float[Tensor, " carry"]
    # The typical size of the cell's output, and of the error in one step.
    stride: Float[Tensor, " carry"]
    noise: Float[Tensor, " state"]

    def __init__(
        self, signals: Signals, architecture: Architecture, generator: torch.Generator
    ) -> None:
        super().__init__(signals, architecture)
        driving = len(signals.actions) + len(signals.disturbances)
        past = self.state_size + architecture.history * (self.state_size + driving)
        hidden, members = [architecture.width] * 2, architecture.members
        self.encoder = Network([past, *hidden, architecture.latent], generator, members, gain=1.0)
        sizes = [self.carry_size + driving, *hidden, self.carry_size]
        self.cell = Network(sizes, generator, members)
        reads = torch.ones(self.carry_size)
        reads[: self.state_size] = architecture.kind != "open-loop"
        self.register_buffer("reads", reads, persistent=False)
        self.register_buffer("stride", torch.full((self.carry_size,), 0.3))
        self.register_buffer("noise", torch.zeros(self.state_size))

    @torch.no_grad()
    def calibrate(self, replay: Replay, scaling: Scaling, first: bool) -> None:
        super().calibrate(replay, scaling, first)
        size = self.state_size
        self.stride[:size] = self.change if self.architecture.kind == "rnn" else 1

    def start(self, past: Window) -> Carry:
        past = past.between(-self.architecture.history - 1, None)
        earlier = past.between(None, -1)
        rows = [self.relative(past.states.diff(dim=0)), earlier.actions, earlier.disturbances]
        history = (torch.cat(rows, -1) * earlier.valid).transpose(0, 1).flatten(1)
        state = past.states[-1]
        return torch.cat([state, self.encoder(torch.cat([state, history], -1))], -1)

    def step(
        self,
        carry: Carry,
        action: Float[Tensor, "row action"],
        disturbance: Float[Tensor, "row disturbance"],
        noise: State | None = None,
    ) -> tuple[Carry, State]:
        carry = carry * self.reads
        moved = self.cell(torch.cat([carry, action, disturbance], -1))
        carry = torch.addcmul(carry, moved, self.stride)
        state = carry[:, : self.state_size]
        return carry, state if noise is None else torch.addcmul(state, noise, self.noise)

    def loss(
        self, window: Window
    ) -> tuple[Float[Tensor, "time row 1"], Float[Tensor, "time row 1"]]:
        start = self.architecture.history
        miss = self.relative(self.free_run(window, start) - window.states[start + 1 :])
        steps = torch.arange(1, len(miss) + 1, device=miss.device)[:, None, None]
        error = miss.square().mean(-1, keepdim=True) / steps
        return (error + 1e-3).sqrt(), error
