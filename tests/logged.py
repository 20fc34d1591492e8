"""Small rigs whose true behaviour is known, and their logs."""

import numpy as np
import pandas as pd

import modelgrad as mg


def steps(rows, seed, longest=25):
    signal = mg.excite({"u": (-1, 1)}, rows=rows, hold=(2, longest), seed=seed)
    return signal["u"]


def lag(inputs, pole=0.8, gain=2.0, delay=0):
    """y' = pole y + (1 - pole) gain u, from rest."""
    states = np.zeros(len(inputs))
    for row in range(delay + 1, len(inputs)):
        states[row] = pole * states[row - 1] + (1 - pole) * gain * inputs[row - 1 - delay]
    return states


def noise(rows, size, seed=0):
    return size * np.random.default_rng(seed).normal(size=rows)


def log(states, actions, disturbances=None, **reading):
    """Each role is a dictionary of columns."""
    table = pd.DataFrame({**states, **actions, **(disturbances or {})})
    roles = {"states": [*states], "actions": [*actions], "disturbances": [*(disturbances or {})]}
    return mg.read(table, **roles, **reading)


def closed_loop(set_points, pole, gain, proportional, integral=0.0, bound=np.inf):
    """y' = pole y + gain u + a random load, under a PI controller that reads a noisy sensor."""
    rows = len(set_points)
    sensor, load = noise(rows, 0.01, 1), noise(rows, 0.01, 2)
    measured, actions, state, total = np.zeros(rows), np.zeros(rows), 0.0, 0.0
    for row in range(rows):
        measured[row] = state + sensor[row]
        error = set_points[row] - measured[row]
        wanted = proportional * error + total
        actions[row] = np.clip(wanted, -bound, bound)
        total += integral * error * (actions[row] == wanted)
        state = pole * state + gain * actions[row] + load[row]
    return log({"y": measured}, {"u": actions})


def rmse(predicted, real):
    return np.sqrt(np.mean((np.ravel(predicted) - np.ravel(real)) ** 2))
