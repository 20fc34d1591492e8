"""Learn a model of a system from a little experience, and train a controller through it."""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium

from modelgrad.errors import InputError, SensorFault

if TYPE_CHECKING:
    from modelgrad.agent import Agent as Agent
    from modelgrad.comparison.running import compare as compare
    from modelgrad.controlling import control as control
    from modelgrad.data.collecting import collect as collect
    from modelgrad.data.excitation import excite as excite
    from modelgrad.data.tables.reading import read as read
    from modelgrad.data.tables.writing import write as write
    from modelgrad.data.trajectories import Trajectories as Trajectories
    from modelgrad.evaluation import evaluate as evaluate
    from modelgrad.fitting import fit as fit
    from modelgrad.loading import load as load
    from modelgrad.model import Model as Model
    from modelgrad.simulation import simulate as simulate
    from modelgrad.training.loop import train as train

# Each name is imported when first used, so that `modelgrad --help` does not wait for PyTorch.
_HOMES = {
    "Agent": "agent",
    "Model": "model",
    "Trajectories": "data.trajectories",
    "collect": "data.collecting",
    "compare": "comparison.running",
    "control": "controlling",
    "evaluate": "evaluation",
    "excite": "data.excitation",
    "fit": "fitting",
    "load": "loading",
    "read": "data.tables.reading",
    "simulate": "simulation",
    "train": "training.loop",
    "write": "data.tables.writing",
}
__all__ = ["InputError", "SensorFault", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'modelgrad' has no attribute {name!r}")
    return getattr(importlib.import_module(f"modelgrad.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


gymnasium.register(
    "modelgrad/PointMass-v0", "modelgrad.envs.point_mass:PointMass", max_episode_steps=50
)
