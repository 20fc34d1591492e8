"""The policy for rigs: a linear controller with integral action, and a network on top.

What a rig's owner relies on follows from its form, whatever the weights are. The action keeps its
bounds, rates, levels and dwell. The integrator rests only at zero error, and never pushes past a
bound. A set point that would break a limit is replaced by the nearest that does not.
"""

import copy
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.compute.network import Network
from modelgrad.controllers.heads import BoxHead, Outputs, Scalar
from modelgrad.controllers.policy import Action, Decision, Memory, Observation, Policy
from modelgrad.data.observation import ObservationLayout
from modelgrad.data.signals import Signals
from modelgrad.models.dynamics import BOUND
from modelgrad.regulation.filters import advance
from modelgrad.regulation.switches import Switches

Tracked = Float[Tensor, "row tracked"]
Features = Float[Tensor, "row feature"]
Preview = Float[Tensor, "row preview"]


class PlainHead(BoxHead):
    """A Gaussian of fixed spread around the outputs. The regulator itself applies the bounds."""

    SPREAD = 0.1

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.outputs = size

    def forward(self, outputs: Outputs, noise: Outputs | None = None) -> Outputs:
        return outputs if noise is None else outputs + self.SPREAD * noise

    def log_probability(self, outputs: Outputs, noise: Outputs) -> Scalar:
        return -((self(outputs, noise).detach() - outputs) / self.SPREAD).square().sum(-1, True) / 2


class Reading(NamedTuple):
    """What the regulator makes of one observation."""

    features: Features
    error: Tracked
    filters: Float[Tensor, "row filter"]


class Regulator(Policy):
    """Observes the states, the known columns, and a set point for each tracked state.

    Those and the last action pass down a chain of filters with these `lags`. The memory is a flag,
    the last action, the integrator, the filters and the switches' record. The flag is 0 at the
    start and 1 later, and up to 2 as far as the action is held where something else left it.
    """

    history = 3

    low: Float[Tensor, " action"]
    high: Float[Tensor, " action"]
    rate: Float[Tensor, " action"]
    safe: Float[Tensor, " action"]
    # The range of set points within which a step is worth a kick of the action.
    lowest: Float[Tensor, " tracked"]
    highest: Float[Tensor, " tracked"]
    # How far the set points may run ahead of their slowest filter, down and up.
    leap: Float[Tensor, "2 tracked"] | None
    # The period of each observed angle, and 0 for any other column.
    turn: Float[Tensor, " observation"]
    # A limit holds where states @ side <= edge. Moving the tracked states by e moves the left side
    # by e @ slope at rest, and `retreat` is the shortest such move that adds 1 to it.
    side: Float[Tensor, "state limit"]
    edge: Float[Tensor, " limit"]
    slope: Float[Tensor, "limit tracked 1"]
    retreat: Float[Tensor, "limit 1 tracked"]
    # How the known columns move each edge. From the states, those and a 1 to each headroom.
    slide: Float[Tensor, "known limit"] | None
    gauge: Float[Tensor, "measured+1 headroom"] | None
    # Brings each feature to a size near 1, and each output of the network to the action's size.
    sensitivity: Float[Tensor, " feature"]
    authority: Float[Tensor, " action"]
    integral_gain: Float[Tensor, "candidate tracked action"]
    # What a step keeps of the integrator: all of the part that errors steer, and less of the rest.
    retention: Float[Tensor, "action action"]
    # From the tracked states and a 1 to the action that holds them, and the integrator by then.
    resting: Float[Tensor, "tracked+1 2*action"] | None
    # These two follow from the shape.
    picker: Float[Tensor, "state tracked"]
    speeds: Float[Tensor, " filter"]

    def __init__(
        self,
        signals: Signals,
        generator: torch.Generator,
        track: list[str],
        bounds: list[list[float]],
        lags: list[float],
        hidden: list[int],
        limits: int = 0,
        rests: bool = False,
        leaps: bool = False,
        haste: float = 1.5,
        headrooms: int = 0,
        preview: int = 0,
        levels: list[list[float]] | None = None,
        dwell: list[list[int]] | None = None,
    ) -> None:
        super().__init__()
        self.shape = {"track": track, "bounds": bounds, "lags": lags, "hidden": hidden}
        self.shape |= {
            "limits": limits,
            "rests": rests,
            "leaps": leaps,
            "haste": haste,
            "headrooms": headrooms,
        }
        self.shape |= {"preview": preview, "levels": levels, "dwell": dwell}
        states, actions, tracked = len(signals.states), len(signals.actions), len(track)
        self.layout = ObservationLayout(signals, track, preview)
        self.switches = Switches(levels, dwell) if levels and dwell and any(levels) else None
        self.tracked = self.layout.tracked
        self.signal_size, self.wraps = len(self.layout.names) + actions, bool(signals.angles)
        self.parts = [1, actions, actions, len(lags) * self.signal_size]
        self.parts.append(2 * actions * bool(self.switches))
        self.memory_size, self.head = sum(self.parts), PlainHead(actions)

        features = (1 + len(lags)) * self.signal_size + 2 * tracked
        features += headrooms + self.layout.sizes[-1]
        self.linear = Network([features, actions], generator, gain=0.0, linear_path=False)
        sizes = [features, *hidden, actions + tracked]
        self.network = Network(sizes, generator, gain=0.0, linear_path=False)
        for name, value in {
            "low": -torch.ones(actions),
            "high": torch.ones(actions),
            "rate": torch.full((actions,), 2.0),
            "safe": torch.zeros(actions),
            "lowest": torch.full((tracked,), -10.0),
            "highest": torch.full((tracked,), 10.0),
            "turn": torch.zeros(len(self.layout.names)),
            "side": torch.zeros(states, limits),
            "edge": torch.zeros(limits),
            "slope": torch.zeros(limits, tracked, 1),
            "retreat": torch.zeros(limits, 1, tracked),
            "sensitivity": torch.ones(features),
            "authority": torch.ones(actions),
            "integral_gain": torch.zeros(1, tracked, actions),
            "retention": torch.eye(actions),
        }.items():
            self.register_buffer(name, value)
        self.register_buffer("resting", torch.zeros(tracked + 1, 2 * actions) if rests else None)
        self.register_buffer("leap", torch.full((2, tracked), BOUND) if leaps else None)
        for name, shape in {
            "slide": (len(signals.known), limits),
            "gauge": (states + len(signals.known) + 1, headrooms),
        }.items():
            self.register_buffer(name, torch.zeros(shape) if headrooms else None)
        # What each step keeps of the hold on an action that was taken over.
        self.release = lags[-1] / (4 + lags[-1])
        speeds = (1 / torch.tensor(lags).float()).repeat_interleave(self.signal_size)
        self.register_buffer("speeds", speeds, persistent=False)
        self.register_buffer("picker", torch.eye(states)[:, self.tracked], persistent=False)

    def safe_action(self) -> Float[Tensor, " action"]:
        return self.safe

    def relaxed(self) -> Regulator:
        """A copy whose switches can take any value between their levels."""
        other = copy.deepcopy(self)
        if other.switches:
            other.switches.switched.zero_()
            other.switches.dwell.fill_(1)
        return other

    def forward(self, observation: Observation, memory: Memory, noise: Action | None) -> Decision:
        flag, last, integral, filters, record = memory.split(self.parts, -1)
        started, hold = flag.clamp(max=1), (flag - 1).relu()
        # With no past, the rig is taken to be at rest. The action still sets out from the safe one.
        rest = torch.lerp(self._at_rest(observation), torch.cat([last, integral], -1), started)
        past, integral = rest.chunk(2, -1)
        past = torch.lerp(torch.clamp(past, self.low, self.high), past, started)
        reading = self.read(observation, past, filters, started)
        push, urge = self._respond(reading)
        wanted, last = push + integral, torch.lerp(self.safe, last, started)
        low, high = (torch.clamp(last + s * self.rate, self.low, self.high) for s in (-1, 1))
        action = torch.minimum(torch.maximum(self.head(wanted, noise), low), high)
        action = torch.lerp(action, torch.clamp(last, low, high), hold)
        if self.switches:
            action, record = self.switches.switch(action, last, record)
        # The integrator may carry the wanted action as far as a bound, and no further.
        urge = torch.minimum(torch.maximum(urge, -(wanted - low).relu()), (high - wanted).relu())
        integral = torch.addmm(urge, integral, self.retention)
        memory = torch.cat([1 + self.release * hold, action, integral, reading.filters, record], -1)
        return Decision(action, memory, wanted)

    def follow(self, observation: Observation, applied: Action, memory: Memory) -> Memory:
        """As if the set points were where the states are, so that the integrator takes up only the
        load. On taking over, the real set points come as a step, and the action eases into it."""
        flag, last, _, filters, record = memory.split(self.parts, -1)
        seen, started = self.layout.split(observation), flag.clamp(max=1)
        observation = self.layout.steady(seen.states, seen.known, seen.states @ self.picker)
        reading = self.read(observation, torch.lerp(applied, last, started), filters, started)
        integral = torch.clamp(applied, self.low, self.high) - self._respond(reading)[0]
        if self.switches:
            record = self.switches.follow(applied, torch.lerp(self.safe, last, started), record)
        held = 2 * torch.ones_like(flag)
        return torch.cat([held, applied, integral, reading.filters, record], -1)

    def _at_rest(self, observation: Observation) -> Tensor:
        if self.resting is None:
            return torch.cat([self.safe, 0 * self.safe])
        now = self.unwrapped(observation)[:, : len(self.picker)] @ self.picker
        return torch.addmm(self.resting[-1], now, self.resting[:-1])

    def unwrapped(self, observation: Observation) -> Observation:
        if not self.wraps:
            return observation
        turn = torch.cat([self.turn, self.turn.new_zeros(observation.shape[-1] - len(self.turn))])
        return observation + turn * (
            (observation < -turn / 2).float() - (observation > turn / 2).float()
        )

    def read(
        self,
        observation: Observation,
        last: Action,
        filters: Float[Tensor, "row filter"],
        started: Float[Tensor, "row 1"],
    ) -> Reading:
        """The features are the signals, the gaps, the error twice (for coarse and for fine work),
        the headroom to each limit, and the preview."""
        states, known, set_points, preview = self.layout.split(self.unwrapped(observation))
        error = aims = set_points
        headroom = states[:, :0]
        if self.gauge is not None:
            headroom = torch.addmm(self.gauge[-1], torch.cat([states, known], -1), self.gauge[:-1])
        if self.tracked:
            now = states @ self.picker
            preview = self._within_range(preview, set_points)
            if self.leap is not None:
                slowest = filters[:, -self.signal_size :].split(
                    [*self.layout.sizes[:3], self.head.size], -1
                )[2]
                behind = torch.lerp(now, slowest, started)
                set_points = torch.clamp(set_points, behind - self.leap[0], behind + self.leap[1])
            error = self._within_limits(set_points - now, states, known)
            aims, set_points = now + error, torch.clamp(set_points, self.lowest, self.highest)
        # The aims move with a limited state, so their gaps would be a hidden derivative of it.
        signals = torch.cat([states, known, set_points, last], -1)
        filters = torch.lerp(torch.cat([signals] * len(self.shape["lags"]), -1), filters, started)
        gaps, filters = advance(signals, filters, self.speeds)
        features = torch.cat([states, known, aims, last, gaps, error, error, headroom, preview], -1)
        return Reading(features, error, filters)

    def _within_limits(
        self, error: Tracked, states: Float[Tensor, "row state"], known: Float[Tensor, "row known"]
    ) -> Tracked:
        """Cut the error down to what can be made up before a limit is met."""
        if len(self.edge):
            edge = self.edge if self.slide is None else self.edge + known @ self.slide
            excesses = (states @ self.side - edge).split(1, -1)
            for excess, slope, retreat in zip(excesses, self.slope, self.retreat, strict=True):
                error = error - torch.addmm(excess, error, slope).relu() @ retreat
        return error

    def _within_range(self, preview: Preview, set_points: Tracked) -> Preview:
        """Coming set points are cut back as the present one is."""
        if not self.layout.preview:
            return preview
        stretches = preview.unflatten(-1, (len(self.layout.stretches), -1))
        known, coming = stretches.split(self.layout.sizes[1:3], -1)
        coming, now = (
            torch.clamp(each + set_points[:, None], self.lowest, self.highest)
            for each in (coming, 0)
        )
        return torch.cat([known, coming - now], -1).flatten(1)

    def _respond(self, reading: Reading) -> tuple[Action, Action]:
        """The action less the integrator, and the integrator's step.

        The network's inputs are bounded, so far from the data the linear part rules. It can speed
        up or slow down the integrator, but not stop it.
        """
        features = reading.features * self.sensitivity
        extra, haste = self.network(features.tanh()).split([self.head.size, len(self.tracked)], -1)
        push = (self.linear(features) + extra) * self.authority
        if not self.tracked:
            return push, torch.zeros_like(push)
        error = reading.error * (self.shape["haste"] * haste.tanh()).exp()
        error = error.view(len(self.integral_gain), -1, len(self.tracked))
        return push, torch.bmm(error, self.integral_gain).view_as(push)
