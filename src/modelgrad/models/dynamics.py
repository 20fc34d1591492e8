"""The one interface of every state model: start from a history, then step."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from modelgrad.data.replay import Replay, Window
from modelgrad.data.scaling import Conversion, Scaling
from modelgrad.data.signals import Signals

# A run that diverges stops here, in standard units, so that it never overflows.
BOUND = 1e4

Carry = Float[Tensor, "row carry"]
State = Float[Tensor, "row state"]


@dataclass(frozen=True)
class Architecture:
    kind: str
    members: int
    width: int
    # Rows in each stretch that a member holds out.
    stretch: int
    # Earlier rows that `start` reads, and hidden numbers that the carry holds after the state.
    history: int = 0
    latent: int = 0
    # Steps of free run that the model is trained on.
    horizon: int = 1
    # Hidden layers in the state model.
    depth: int = 2
    # Hidden units for the reward and the end, if not `width`.
    outcome_width: int = 0
    # The rank of the linear path beside the state model's layers, unless it is full.
    rank: int = 0
    # Whether the end's network can also tell what an end pays.
    last_rewards: bool = False
    # If any, the hidden numbers are simply so many past changes of state, and past actions.
    lags: Sequence[int] = ()
    # The rest is found in a log. The dead time, in rows, of each action and then each disturbance.
    delays: Sequence[int] = ()
    # The states that go right round, which the cell reads as a sine and a cosine.
    turning: Sequence[int] = ()
    # Rows that the rig takes to settle after a step, or if it is unstable, to run away.
    settling: int = 0
    # If only feedback held the rig: the rows in which, without it, a difference grows tenfold.
    runaway: int = 0
    # Units of dry friction, beside the hidden layer.
    frictions: int = 0
    # The deviation of each step that an unmeasured load adds to each part of the core.
    drift: Sequence[float] = ()
    # False if the log is predicted as well without its actions.
    actions_matter: bool = True
    # How many further models the log cannot rule out. With any, only member 0 holds rows out.
    rivals: int = 0

    @property
    def is_deep(self) -> bool:
        return self.depth > 2

    @property
    def identified(self) -> bool:
        """Whether the structure was found in a log, along with a linear fit to start from."""
        return bool(self.delays)


class Dynamics(nn.Module):
    """An ensemble in standard units. Rows are split evenly among the members.

    The carry is all that a member knows of the system, and begins with the predicted state.
    """

    # The typical size of one step's change in each state.
    change: Float[Tensor, " state"]

    def __init__(self, signals: Signals, architecture: Architecture) -> None:
        super().__init__()
        self.architecture, self.state_size = architecture, len(signals.states)
        self.input_sizes = [len(signals.actions), len(signals.disturbances)]
        self.carry_size = self.state_size + architecture.latent
        self.register_buffer("change", torch.ones(self.state_size))

    @property
    def form(self) -> int:
        """Changes whenever `step` comes to be made of other operations."""
        return 0

    def calibrate(self, replay: Replay, scaling: Scaling, first: bool) -> None:
        """Take scales from the data, in place. The `first` time, start from a linear fit."""
        now, then = replay.window(replay.step_rows, 0, 1).states
        self.change.copy_((then - now).square().mean(0).sqrt())

    def convert(self, conversion: Conversion) -> None:
        """Follow a change of the states' units, as far as the form allows."""

    def start(self, past: Window) -> Carry:
        """The carry at the last row of `past`, which has at least `history` rows before it."""
        raise NotImplementedError

    def step(
        self,
        carry: Carry,
        action: Float[Tensor, "row action"],
        disturbance: Float[Tensor, "row disturbance"],
        noise: State | None = None,
    ) -> tuple[Carry, State]:
        """The next carry and state: the expected one, or a draw given standard normal `noise`."""
        raise NotImplementedError

    def loss(
        self, window: Window
    ) -> tuple[Float[Tensor, "time row 1"], Float[Tensor, "time row 1"]]:
        """What to minimise, and the relative squared error, at each of `horizon` steps.

        The window holds `history` rows, the row to start from, and `horizon` rows more.
        """
        raise NotImplementedError

    def run(
        self,
        carry: Carry,
        actions: Float[Tensor, "time row action"],
        disturbances: Float[Tensor, "time row disturbance"],
        noise: State | None = None,
    ) -> tuple[Carry, Float[Tensor, "time row state"]]:
        """The last carry, and the state after each step: the one loop outside `imagine`."""
        states = []
        for action, disturbance in zip(actions, disturbances, strict=True):
            carry, state = self.step(carry, action, disturbance, noise)
            carry = carry.clamp(-BOUND, BOUND)
            states.append(carry[:, : self.state_size] if noise is None else state)
        return carry, torch.stack(states)

    def free_run(self, window: Window, start: int) -> Float[Tensor, "time row state"]:
        """Predict the states after row `start` from the actions and disturbances alone."""
        carry, future = self.start(window.between(None, start + 1)), window.between(start, -1)
        return self.run(carry, future.actions, future.disturbances)[1]

    def disagreement(
        self,
        carries: Float[Tensor, "time row carry"],
        actions: Float[Tensor, "time row action"],
        disturbances: Float[Tensor, "time row disturbance"],
    ) -> Float[Tensor, "time row 1"]:
        """The variance among the members of the relative change that each step would bring."""
        members = self.architecture.members
        carry, action, disturbance = (
            torch.cat([each.flatten(0, 1)] * members) for each in (carries, actions, disturbances)
        )
        states = self.step(carry, action, disturbance)[1].unflatten(
            0, (members, *actions.shape[:2])
        )
        return self.relative(states - states.mean(0)).square().mean((0, -1))[..., None]

    def relative(self, change: Float[Tensor, "*row state"]) -> Float[Tensor, "*row state"]:
        """A change of state in units of the typical one."""
        return change / self.change.clamp(min=1e-6)
