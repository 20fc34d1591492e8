"""A heater behind a serial port, as a Gymnasium environment, and a first careful run on it.

    python examples/serial_rig.py /dev/ttyACM0

The device keeps the time. Every sample it sends its temperature as a line, such as "41.25". A line
that it receives sets the heater's power in percent. Give its firmware a watchdog that switches the
heater off when no line has come for a few samples.
"""

import sys
from typing import Any

import gymnasium
import numpy as np
import serial

import modelgrad as mg


class SerialHeater(gymnasium.Env):
    """The observation is the temperature and its set point, which is new in each episode."""

    observation_space = gymnasium.spaces.Box(0, 150, (2,), np.float64)
    action_space = gymnasium.spaces.Box(0, 100, (1,), np.float64)

    def __init__(self, port: str, samples: int = 100, timeout: float = 5) -> None:
        self.port, self.samples = serial.Serial(port, 115_200, timeout=timeout), samples
        self.temperature: float | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        """The rig goes on from where it is."""
        super().reset(seed=seed)
        if self.temperature is None:
            self.port.reset_input_buffer()
            self.port.readline()  # it may be the end of a line
            self.temperature = self._next_sample()
        self.set_point, self.age = self.np_random.uniform(35, 55), 0
        return np.array([self.temperature, self.set_point]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.port.write(b"%.2f\n" % action[0])
        self.temperature, self.age = self._next_sample(), self.age + 1
        seen, error = (
            np.array([self.temperature, self.set_point]),
            self.temperature - self.set_point,
        )
        return seen, -abs(error), False, self.age == self.samples, {}

    def close(self) -> None:
        if self.port.is_open:
            self.port.write(b"0\n")
            self.port.close()

    def _next_sample(self) -> float:
        """The newest, if several have piled up."""
        line = self.port.readline()
        while line and self.port.in_waiting:
            line = self.port.readline()
        if not line.endswith(b"\n"):
            raise TimeoutError(f"{self.port.name} has stopped sending samples.")
        return float(line)


def cautious(observation: np.ndarray) -> list[float]:
    """The proportional controller that the rig has today."""
    temperature, set_point = observation
    return [25 + 2 * (set_point - temperature)]


def main(port: str, steps: int = 1500, out: str = "runs/heater") -> mg.Agent:
    with SerialHeater(port) as rig:
        care = {"start": cautious, "limits": {"s0": (None, 60)}, "safe": {"a0": 0}}
        return mg.train(rig, steps=steps, realtime=True, out=out, resume=True, **care)


if __name__ == "__main__":
    print(main(sys.argv[1]).trust)
