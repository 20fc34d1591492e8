"""A regulator and a model as a linear loop: its poles, its frequency response and its margins."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Complex, Float
from scipy.linalg import schur

from modelgrad.analysis.linearization import jacobian
from modelgrad.controllers.policy import Memory, Observation
from modelgrad.models.dynamics import Carry, Dynamics
from modelgrad.regulation.regulator import Regulator

# In radians a row, up to the highest that sampling allows.
FREQUENCIES = np.geomspace(1e-4, np.pi, 240)


class Margins(NamedTuple):
    # The factor by which the gain may rise or fall, degrees of phase, and rows of delay.
    gain: float
    phase: float
    delay: float


class Loop(NamedTuple):
    """x' = A x + B u and u = K x, where x is the model's carry and then the regulator's memory."""

    A: Float[np.ndarray, "size size"]
    B: Float[np.ndarray, "size action"]
    K: Float[np.ndarray, "action size"]
    carry_size: int

    def growth(self, closed: bool) -> float:
        """By what share the quickest mode grows in a row: of the loop, or of the rig alone."""
        size = self.carry_size
        matrix = self.A + self.B @ self.K if closed else self.A[:size, :size]
        return float(abs(np.linalg.eigvals(matrix)).max() - 1)

    def response(self, action: int) -> Complex[np.ndarray, " frequency"]:
        """The loop gain, broken at this action with the others closed."""
        others = np.arange(len(self.K)) != action
        upper, basis = schur(self.A + self.B[:, others] @ self.K[others], "complex")
        z, pushed = np.exp(1j * FREQUENCIES), basis.conj().T @ self.B[:, action]
        states = np.zeros((len(upper), len(z)), complex)
        for row in reversed(range(len(upper))):
            states[row] = (pushed[row] + upper[row] @ states) / (z - upper[row, row])
        return -self.K[action] @ basis @ states


def loops(
    dynamics: Dynamics, regulator: Regulator, carry: Carry, observation: Observation, memory: Memory
) -> list[Loop]:
    """The loop at each row's point."""
    action, size = regulator(observation, memory, None).action, dynamics.carry_size
    disturbances = regulator.layout.split(observation).known[:, : dynamics.input_sizes[1]]
    count = action.shape[1]
    rigs = jacobian(lambda *inputs: dynamics.step(*inputs)[0], [carry, action, disturbances], size)
    laws = jacobian(
        lambda *inputs: torch.cat(regulator(*inputs, None)[:2], -1),
        [observation, memory],
        count + memory.shape[1],
    )
    # The regulator sees the first entries of the carry.
    seen = np.pad(
        laws[..., : dynamics.state_size], [(0, 0), (0, 0), (0, size - dynamics.state_size)]
    )
    laws = np.concatenate([seen, laws[..., observation.shape[1] :]], -1)
    a = np.concatenate(
        [np.pad(rigs[..., :size], [(0, 0), (0, 0), (0, memory.shape[1])]), laws[:, count:]], 1
    )
    b = np.pad(rigs[..., size : size + count], [(0, 0), (0, memory.shape[1]), (0, 0)])
    return [
        Loop(A, B, K, size)
        for A, B, K in zip(*map(np.nan_to_num, (a, b, laws[:, :count])), strict=True)
    ]


def margins(response: Complex[np.ndarray, " frequency"]) -> Margins:
    """Of a stable loop. Where no change would upset it, a margin is infinite."""
    course = np.stack(
        [np.log(abs(response) + 1e-300), np.unwrap(np.angle(response)), np.log(FREQUENCIES)]
    )
    _, angles, crossovers = _at_zeros(course[0], course)
    sizes, turns, _ = _at_zeros(np.sin(course[1]), course)
    gains, phases = np.exp(-sizes[np.cos(turns) < 0]), np.degrees(angles) % 360 - 180
    # The response is real at either end, where no crossing is found.
    ends = response[[0, -1]]
    gains = np.append(gains, 1 / abs(ends[ends.real < -abs(ends.imag)]))
    delays = np.radians(phases % 360) / np.exp(crossovers)
    return Margins(
        *(
            float(each.min(initial=np.inf))
            for each in (np.maximum(gains, 1 / gains), abs(phases), delays)
        )
    )


def _at_zeros(
    values: Float[np.ndarray, " frequency"], course: Float[np.ndarray, "figure frequency"]
) -> Float[np.ndarray, "figure zero"]:
    """The course, interpolated wherever the values change their sign."""
    (places,) = np.nonzero(np.diff(values > 0))
    shares = values[places] / (values[places] - values[places + 1])
    return course[:, places] + shares * np.diff(course)[:, places]
