"""Small environments, and agents with random weights, for tests of what surrounds the learning."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import modelgrad as mg
from modelgrad.controllers.policy import NetworkPolicy
from modelgrad.data.scaling import Scaling
from modelgrad.data.signals import Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.deployment.safeguards import Safeguards, for_network
from modelgrad.regulation.regulator import Regulator
from modelgrad.settings import GuardSettings

THREE = spaces.Box(np.float32([-1, 0, 1e5]), np.float32([1, 50, 1e5 + 4]))
LOPSIDED = spaces.Box(np.float32([0, -3]), np.float32([10, -1]))
MIXED = spaces.Dict(z=spaces.Discrete(3, start=2), a=spaces.Tuple([THREE, spaces.MultiBinary(2)]))
# The observation space, the action space, and the rows of history.
KINDS = {
    "box": (THREE, LOPSIDED, 0),
    "history": (THREE, LOPSIDED, 3),
    "matrix": (spaces.Box(-1, 1, (2, 2)), spaces.Box(0.1, 0.7, (2, 1), np.float64), 0),
    "scalar": (spaces.Box(-1, 1, ()), spaces.Box(-1, 1, ()), 0),
    "whole": (THREE, spaces.Box(-5, 20, (2,), np.int64), 0),
    "discrete": (spaces.Discrete(6, start=1), spaces.Discrete(4, start=-1), 0),
    "multi-discrete": (MIXED, spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 5], [-2, 1]]), 2),
    "multi-binary": (THREE, spaces.MultiBinary(3), 1),
}
EVERY_KIND = [*KINDS, "regulator"]


class Noise(gymnasium.Env):
    """Gives random observations, and accepts only actions in its space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        self.steps += 1
        return self.observation_space.sample(), 1.0, False, self.steps == 10, {}


class Slider(gymnasium.Env):
    """x moves by a fifth of the action. It counts its steps, and can break down at one of them."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, fails_at=None, error=RuntimeError):
        self.fails_at, self.error, self.taken = fails_at, error, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = self.np_random.uniform(-1, 1, 1).astype(np.float32), 0
        return self.x, {}

    def step(self, action):
        if self.taken == self.fails_at:
            raise self.error("the slider broke")
        self.x, self.steps, self.taken = self.x + action / 5, self.steps + 1, self.taken + 1
        return self.x, -float(self.x[0] ** 2), False, self.steps == 10, {}


def heater_log(names=("T", "ambient", "heater"), rows=300):
    """T goes a tenth of the way to ambient + heater / 2 in each step."""
    random = np.random.default_rng(0)
    heater = random.uniform(0, 100, rows // 10).repeat(10)
    ambient, temperature = 20 + 3 * np.sin(np.arange(rows) / 15), np.full(rows, 30.0)
    for t in range(rows - 1):
        temperature[t + 1] = 0.9 * temperature[t] + 0.1 * (ambient[t] + heater[t] / 2)
    return Trajectories(
        Signals(states=names[:1], disturbances=names[1:2], actions=names[2:], dt=0.5),
        states=temperature[:, None],
        actions=heater[:, None],
        disturbances=ambient[:, None],
        rewards=None,
        lengths=np.array([rows]),
        terminated=np.array([False]),
    )


def random_agent(kind, **log):
    """A regulator's heater runs from 0.1 to 90, and is safe at 10."""
    generator = torch.Generator().manual_seed(0)
    if kind == "regulator":
        data = heater_log(**log)
        scaling = Scaling.of(data)
        shape = {"bounds": [[0.1, 90.0]], "lags": [2.0, 8.0], "hidden": [16], "limits": 1}
        policy = Regulator(data.signals, generator, track=list(data.signals.states), **shape)
        for name, value in {"low": 0.1, "high": 90.0, "safe": 10.0}.items():
            getattr(policy, name).fill_(scaling.actions.standardize(np.array([value])).item())
        for name, value in {"integral_gain": 0.1, "side": 1, "edge": 2, "retreat": 1}.items():
            getattr(policy, name).fill_(value)
        policy.slope.fill_(1)
    else:
        *both_spaces, history = KINDS[kind]
        data = mg.collect(Noise(*both_spaces), steps=40)
        scaling, policy = (
            Scaling.of(data),
            NetworkPolicy(data.signals, generator, [16, 16], history),
        )
    size = 0.03 if kind == "regulator" else 0.25
    for weight in policy.parameters():
        weight.data += size * torch.randn(weight.shape, generator=generator)
    settings = {"method": "gradient", "seed": 0, "safe": {data.signals.actions[0]: 10}}
    valid = np.array([[-1e3, -np.inf], [1e3, np.inf]])
    guard = Safeguards(valid) if kind == "regulator" else for_network(data, GuardSettings())
    return mg.Agent(policy, scaling, data, None, None, settings, safeguards=guard)


def observations(agent, count):
    if interface := agent.data.signals.interface:
        interface.observation_space.seed(1)
        return [interface.observation_space.sample() for _ in range(count)]
    return list(np.random.default_rng(1).uniform(20, 60, (count, 3)).astype(np.float32))


def actions(agent, seen, state=None):
    """What the agent does with these observations, one after another."""
    taken = []
    for observation in seen:
        action, state = agent.predict(observation, state)
        taken.append(action)
    return np.array(taken)


def model_run(model):
    """What the first member predicts of the data's first steps."""
    window = model.ensemble.replay().window(np.zeros(model.architecture.members, int), 50, 5)
    with torch.no_grad():
        return model.ensemble.dynamics.free_run(window, 50)[:, 0].numpy()
