"""Small tasks whose best play is known."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Answer(gymnasium.Env):
    """Shows (1, 0) or (0, 1), and pays for how close the action is to that question's answer."""

    observation_space = spaces.Box(0, 1, (2,))

    def __init__(self, action_space, answers, length=1, ends=False):
        self.action_space, self.answers = action_space, np.array(answers)
        self.length, self.ends = length, ends

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.ask(), {}

    def ask(self):
        self.question = self.np_random.integers(2)
        return np.eye(2, dtype=np.float32)[self.question]

    def step(self, action):
        assert action in self.action_space
        miss = np.abs(action - self.answers[self.question])
        if isinstance(self.action_space, spaces.Box):
            reward = 1 - np.mean(miss / (self.action_space.high - self.action_space.low)) * 4
        else:
            reward = np.mean(miss == 0)
        self.age += 1
        over = self.age == self.length
        return self.ask(), float(reward), over and self.ends, over and not self.ends, {}


class Treadmill(gymnasium.Env):
    """Pays 1 a step for five steps, which a time limit ends, or else the task itself."""

    observation_space, action_space = spaces.Box(0, 5, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, ends):
        self.ends = ends

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        over = self.age == 5
        return np.float32([self.age]), 1.0, over and self.ends, over and not self.ends, {}


def observed(env, change, size):
    """The environment seen through a function of its observations."""
    space = spaces.Box(-np.inf, np.inf, (size,), np.float64)
    return gymnasium.wrappers.TransformObservation(env, change, space)
