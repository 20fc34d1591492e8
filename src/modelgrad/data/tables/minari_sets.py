"""Minari data sets as trajectories."""

from dataclasses import replace
from typing import Any

import numpy as np

from modelgrad.data.signals import Signals
from modelgrad.data.tables.limits import check_shape
from modelgrad.data.trajectories import Trajectories
from modelgrad.envs.interface import WRAPPERS, Interface
from modelgrad.envs.spaces import check_spaces, flatten_actions, flatten_observations
from modelgrad.errors import InputError, import_extra

PREFIX = "minari:"


def is_minari(source: Any) -> bool:
    is_named = isinstance(source, str) and source.startswith(PREFIX)
    return is_named or hasattr(source, "iterate_episodes")


def read_minari(source: Any) -> Trajectories:
    """Read a data set, or the local one that "minari:ID" names."""
    dataset = _load(source.removeprefix(PREFIX)) if isinstance(source, str) else source
    name = f"The Minari data set {dataset.id!r}"
    observed, acted = dataset.observation_space, dataset.action_space
    check_spaces(observed, acted)
    signals = Signals.of(_interface(dataset))
    check_shape(name, dataset.total_steps, len(signals.states) + len(signals.actions))
    parts = []
    for episode in dataset.iterate_episodes():
        states = flatten_observations(observed, episode.observations)
        actions = flatten_actions(acted, episode.actions)
        part = Trajectories(
            signals,
            states,
            np.vstack([actions, actions[-1:]]),
            np.empty((len(states), 0)),
            np.append(episode.rewards, 0.0),
            np.array([len(states)]),
            np.array([episode.terminations[-1]], bool),
        )
        if not all(np.isfinite(array).all() for array in part.arrays().values()):
            raise InputError(f"{name} has a value that is not finite in episode {episode.id}.")
        parts.append(part)
    if not parts:
        raise InputError(f"{name} has no episodes.")
    return Trajectories.join(parts)


def _interface(dataset: Any) -> Interface:
    """It names the environment only if that can be made as it was, and with no foreign import."""
    bare = Interface(dataset.observation_space, dataset.action_space, dataset=dataset.id)
    if (spec := dataset.env_spec) is None or ":" in spec.id:
        return bare
    wrappers = tuple((each.entry_point, each.kwargs) for each in spec.additional_wrappers)
    if not all(WRAPPERS.fullmatch(name) and kwargs is not None for name, kwargs in wrappers):
        return bare
    # To `make`, -1 means no time limit.
    kwargs = {**spec.kwargs, "max_episode_steps": spec.max_episode_steps or -1}
    return replace(bare, id=spec.id, kwargs=kwargs, wrappers=wrappers)


def _load(name: str) -> Any:
    minari = import_extra("minari", "minari")
    try:
        return minari.load_dataset(name)
    except FileNotFoundError as error:
        raise InputError(
            f"There is no Minari data set {name!r} on this machine. "
            f"Fetch it with: minari download {name}"
        ) from error
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"Cannot read the Minari data set {name!r}: {error}") from error
