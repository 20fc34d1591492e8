"""The `rnn` and `open-loop` state models: a cell whose carry holds what the state does not show."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from modelgrad.compute.network import Network, ridge
from modelgrad.data.replay import Replay, Window
from modelgrad.data.scaling import Scaling
from modelgrad.data.signals import Signals
from modelgrad.models.dynamics import BOUND, Architecture, Carry, Dynamics, State

# Dry friction is a tanh this steep, of a speed whose typical size is 1.
SHARP = 10.0

Core = Float[Tensor, "row core"]


class Recurrent(Dynamics):
    """A state-space model with its own observer.

    The carry is the core (the state without its sensor noise, then the hidden numbers), followed
    by the inputs that are still on their way through a dead time. `start` runs the cell along the
    history, and corrects the core by each measured state. `open-loop` has no history, so it reads
    one state, and from then on only the actions.
    """

    # 0 for a state whose level moves nothing, such as the position of a free carriage.
    reads: Float[Tensor, " core"]
    # The typical change of the core in one step, which is the unit of the cell's output.
    stride: Float[Tensor, " core"]
    # The range within which the hidden layer reads each feature. Beyond, the cell goes on linearly.
    span: Float[Tensor, "low_or_high feature"]
    # The deviation of each sensor's noise.
    noise: Float[Tensor, " state"]
    # From the state to the radians of each angle that turns.
    radians: Float[Tensor, "state angle"]
    # From new inputs and waiting ones to those that arrive now and those that still wait.
    conveyor: Float[Tensor, "place place"]

    def __init__(
        self, signals: Signals, architecture: Architecture, generator: torch.Generator
    ) -> None:
        super().__init__(signals, architecture)
        states, members = self.state_size, architecture.members
        self.core_size = core = states + architecture.latent
        self.carry_size = core + sum(architecture.delays)
        self.input_size = sum(self.input_sizes)
        features = core + 2 * len(architecture.turning) + self.input_size
        hidden = [architecture.width] * architecture.depth
        self.cell = Network([features, *hidden, core], generator, members, linear_path=False)
        # The two layers of each unit of dry friction. The first has a last row for its bias.
        shapes = (features + 1, architecture.frictions), (architecture.frictions, core)
        self.friction = nn.ParameterList(
            torch.zeros(members, *each) for each in shapes if all(each)
        )
        self.linear = nn.Parameter(torch.zeros(members, features, core))
        # How far a surprise in each state moves each part of the core, in strides.
        self.gain = nn.Parameter(torch.eye(states, core).repeat(members, 1, 1))
        self.register_buffer("reads", torch.ones(core))
        self.register_buffer("stride", torch.ones(core))
        self.register_buffer("span", torch.tensor([[-BOUND], [BOUND]]).repeat(1, features))
        self.register_buffer("noise", torch.zeros(states))
        self.register_buffer("radians", torch.zeros(states, len(architecture.turning)))
        self.register_buffer("conveyor", _conveyor(architecture.delays), persistent=False)

    @torch.no_grad()
    def calibrate(self, replay: Replay, scaling: Scaling, first: bool) -> None:
        super().calibrate(replay, scaling, first)
        if not self.architecture.identified:
            self.stride[: self.state_size] = self.change.clamp(min=1e-6)
            if first:
                self._start_linear(replay)

    def start(self, past: Window) -> Carry:
        rows = past.between(-self.architecture.history - 1, None)
        inputs = rows.inputs
        waiting = inputs[0, :, :0]
        for column, delay in enumerate(self.architecture.delays):
            waiting = torch.cat([waiting, inputs[0, :, column, None].expand(-1, delay)], -1)
        blank = rows.states.new_zeros(*rows.states.shape[:2], self.architecture.latent)
        openings = torch.cat([rows.states, blank], -1)
        # The observer waits until the inputs that reach the cell are known.
        core, lead = openings[0], max(self.architecture.delays, default=0)
        for time in range(len(inputs) - 1):
            arrived, waiting = self._convey(inputs[time], waiting)
            if time < lead:
                core = openings[time + 1]
            else:
                corrected = self._correct(self._move(core, arrived), rows.states[time + 1])
                core = torch.where(rows.valid[time] > 0, corrected, openings[time + 1])
        return torch.cat([core, waiting], -1)

    def step(
        self,
        carry: Carry,
        action: Float[Tensor, "row action"],
        disturbance: Float[Tensor, "row disturbance"],
        noise: State | None = None,
    ) -> tuple[Carry, State]:
        inputs = torch.cat([action, disturbance], -1) if disturbance.shape[-1] else action
        if self.carry_size == self.core_size:
            carry = self._move(carry, inputs)
        else:
            core, waiting = carry.split([self.core_size, self.carry_size - self.core_size], -1)
            arrived, waiting = self._convey(inputs, waiting)
            carry = torch.cat([self._move(core, arrived), waiting], -1)
        state = carry[:, : self.state_size]
        return carry, state if noise is None else torch.addcmul(state, noise, self.noise)

    def loss(
        self, window: Window
    ) -> tuple[Float[Tensor, "time row 1"], Float[Tensor, "time row 1"]]:
        """Errors add up like a random walk, so each is divided by its number of steps."""
        start = self.architecture.history
        miss = self.relative(self.free_run(window, start) - window.states[start + 1 :])
        steps = torch.ones_like(miss[:, :1, :1]).cumsum(0)
        error = miss.square().mean(-1, keepdim=True) / steps
        return (error + 1e-4).sqrt(), error

    def _move(self, core: Core, inputs: Float[Tensor, "row input"]) -> Core:
        features = [core * self.reads, inputs]
        if self.architecture.turning:
            angles = core[:, : self.state_size] @ self.radians
            features[1:1] = angles.sin(), angles.cos()
        read = torch.cat(features, -1)
        bends = self.architecture.depth or self.architecture.frictions
        within = _within(read, *self.span) if bends else read
        moved = self.cell(within) + _by_member(read, self.linear)
        if self.friction:
            within = torch.cat([within, torch.ones_like(within[:, :1])], -1)
            speeds = _by_member(within, self.friction[0])
            moved = moved + _by_member((SHARP * speeds).tanh(), self.friction[1])
        return torch.addcmul(core, moved, self.stride).clamp(-BOUND, BOUND)

    def _correct(self, core: Core, measured: State) -> Core:
        surprise = (measured - core[:, : self.state_size]) / self.stride[: self.state_size]
        return torch.addcmul(core, _by_member(surprise, self.gain), self.stride)

    def _convey(
        self, inputs: Float[Tensor, "row input"], waiting: Float[Tensor, "row waiting"]
    ) -> Sequence[Float[Tensor, "row _"]]:
        if not waiting.shape[-1]:
            return inputs, waiting
        moved = torch.cat([inputs, waiting], -1) @ self.conveyor
        return moved.split([self.input_size, waiting.shape[-1]], -1)

    def _start_linear(self, replay: Replay) -> None:
        """Begin as the least-squares model. With a history, the first hidden numbers begin as the
        state's last change, which stands in for a velocity that is not measured."""
        size, core, linear = self.state_size, self.core_size, self.linear
        recalled = min(size, core - size) if self.architecture.history else 0
        linear[:, size:core, size:] = -torch.eye(core - size)
        self.gain[:, :recalled, size : size + recalled] = torch.eye(recalled)
        for member in range(self.architecture.members):
            rows = replay.step_rows[replay.holders[replay.step_rows] != member]
            window = replay.window(rows if len(rows) else replay.step_rows, 1, 1)
            last, coming = self.relative(window.states.diff(dim=0))
            hidden = nn.functional.pad(last[:, :recalled], (0, core - size - recalled))
            features = [window.states[1], hidden, window.actions[1], window.disturbances[1]]
            targets = torch.cat([coming, coming[:, :recalled]], -1)
            weights, bias = ridge(torch.cat(features, -1), targets, 1e-3)
            linear[member, :, : size + recalled] += weights
            self.cell.biases[-1][member, :, : size + recalled] = bias


def radians(
    signals: Signals, scaling: Scaling, turning: Sequence[int]
) -> Float[np.ndarray, "state angle"]:
    """The matrix that takes a state in standard units to the radians of these angles."""
    periods = np.array([signals.angles[signals.states[state]] for state in turning])
    return np.diag(scaling.states.unit)[:, list(turning)] * 2 * math.pi / periods


def _within(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.where(values > high, high, torch.where(values < low, low, values))


def _by_member(
    rows: Float[Tensor, "row input"], weights: Float[Tensor, "member input out"]
) -> Float[Tensor, "row out"]:
    return torch.bmm(rows.unflatten(0, (len(weights), -1)), weights).flatten(0, 1)


def _conveyor(delays: Sequence[int]) -> Float[Tensor, "place place"]:
    """Each input passes through a place for each row of its delay, and then out."""
    conveyor, free = torch.zeros(2 * [len(delays) + sum(delays)]), len(delays)
    for column, delay in enumerate(delays):
        places = list(range(free, free + delay))
        conveyor[[column, *places], [*places, column]] = 1
        free += delay
    return conveyor
