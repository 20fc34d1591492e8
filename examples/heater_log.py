"""A simulated heater, and a log of it as a logger would save it.

python examples/heater_log.py    # writes heater.csv
"""

from collections import deque

import numpy as np
import pandas as pd


class Heater:
    """A block that a hidden element warms, read by a noisy sensor three rows late. A row is 2 s."""

    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)
        self.element = self.block = 21.0
        self.readings = deque([self.block] * 4, maxlen=4)

    def measure(self) -> float:
        return round(self.readings[0] + self.random.normal(0, 0.05), 2)

    def apply(self, power: float) -> None:
        self.element += (21 + 0.7 * power - self.element) / 8
        loss = (self.block - 21) * (0.2 + 0.002 * (self.block - 21))
        self.block += (self.element - self.block - loss) / 30
        self.readings.append(self.block)


def record(rows: int = 1500, seed: int = 0) -> pd.DataFrame:
    """Random steps of power, some short and some long."""
    rig, random, log = Heater(seed), np.random.default_rng(seed), []
    powers = np.repeat(random.integers(0, 101, rows), random.integers(5, 70, rows))
    for row, power in enumerate(powers[:rows]):
        log.append((2 * row, power, rig.measure()))
        rig.apply(power)
    return pd.DataFrame(log, columns=["Time (s)", "heater", "Temperature (degC)"])


if __name__ == "__main__":
    record().to_csv("heater.csv", index=False)
