"""What the user already has, made ready for `train`: a safe controller, data and a reward."""

import copy
import inspect
import pkgutil
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from jaxtyping import Float

from modelgrad.agent import Agent
from modelgrad.compute.runtime import learning
from modelgrad.controllers.reward import Reward
from modelgrad.data.goals import Goals
from modelgrad.data.signals import ROLES, Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.envs.spaces import flatten_actions, unflatten_actions
from modelgrad.errors import InputError
from modelgrad.models.selection import FEWEST_STEPS
from modelgrad.options import ranges
from modelgrad.results import ControlResult, FitResult
from modelgrad.runs.folder import RunFolder
from modelgrad.settings import BY_GRADIENT, METHODS, TrainSettings


class Start:
    """The user's controller. It is asked once at every step, also while the policy has its way."""

    def __init__(self, given: Any, signals: Signals) -> None:
        controller = _named(given) if isinstance(given, str | Path) else given
        self._space, self._state = signals.action_space, None
        self._predicts = hasattr(controller, "predict")
        self._call = controller.predict if self._predicts else controller
        if not callable(self._call) or isinstance(controller, type):
            raise InputError(
                f"start must be a function of the observation, or have predict, not {given!r}."
            )
        self._takes = inspect.signature(self._call).parameters.keys() if self._predicts else set()

    def __call__(self, observation: Any, is_first: bool) -> Float[np.ndarray, " action"]:
        offered = {"state": None if is_first else self._state, "deterministic": True}
        try:
            action = self._call(
                copy.deepcopy(observation), **{n: v for n, v in offered.items() if n in self._takes}
            )
        except Exception as error:  # the user's code can fail in any way
            raise InputError(
                f"The start controller raised {error!r} on {observation!r}."
            ) from error
        if self._predicts and isinstance(action, tuple) and len(action) == 2:
            action, self._state = action
        try:
            values = np.asarray(action, float).reshape(1, *self._space.shape or ())
            if not np.isfinite(values).all():
                raise ValueError("it is not finite")
            if not isinstance(self._space, spaces.Box) and (values % 1).any():
                raise ValueError("it is not whole")
            flat = flatten_actions(self._space, values)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"The start controller gave {action!r}, which does not fit {self._space}: {error}."
            ) from error
        return flatten_actions(self._space, unflatten_actions(self._space, flat))[0]


def _named(name: str | Path) -> Any:
    if Path(name).is_dir():
        if not isinstance(result := RunFolder(name).read(), ControlResult):
            raise InputError(
                f"start needs a controller, and {name} holds only a model. Run control on it."
            )
        return Agent.of(result)
    try:
        return pkgutil.resolve_name(str(name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"start {str(name)!r} is neither a run nor module:name: {error}."
        ) from error


def earlier_data(given: Any, signals: Signals) -> Trajectories:
    """As if the environment had given it. A log's columns take the spaces' places in order."""
    if isinstance(given, str | Path) and Path(given).is_dir():
        given = RunFolder(given).read()
    if isinstance(given, ControlResult | FitResult):
        given = (given.model or given).data if isinstance(given, ControlResult) else given.data
    if not isinstance(data := given, Trajectories):
        from modelgrad.data.tables.reading import read

        data = read(given)
    actions, own = data.actions, data.signals
    if not own.interface:
        from modelgrad.identification.screening import screen

        data = screen(data)[0] if data.steps >= FEWEST_STEPS else data
        actions = data.actions
    states = np.hstack([data.states, data.known])[:, : max(len(signals.states), len(own.states))]
    try:
        if not own.interface and actions.shape[1] == len(signals.action_names):
            actions = flatten_actions(signals.action_space, actions)
        if own.interface and any(own.one_hot(role) != signals.one_hot(role) for role in ROLES[:2]):
            raise ValueError("its discrete parts differ")
        if (states.shape[1], actions.shape[1]) != (len(signals.states), len(signals.actions)):
            raise ValueError(f"it has {list(own.states + own.known)} and {list(own.actions)}")
        (low, high), taken = signals.action_bounds, actions[data.step_rows]
        if (abs(taken - taken.clip(low, high)) > (high - low) / 200).any():
            raise ValueError(f"its actions go from {taken.min(0)} to {taken.max(0)}")
    except ValueError as error:
        assert signals.interface
        raise InputError(
            f"data does not fit the spaces {signals.interface.observation_space} and "
            f"{signals.action_space}: {error}."
        ) from error
    known = (
        np.full(len(states), data.rewards is not None) if data.rewarded is None else data.rewarded
    )
    rewards = np.zeros(len(states)) if data.rewards is None else data.rewards
    return Trajectories(
        signals,
        states,
        actions,
        states[:, :0],
        rewards,
        data.lengths,
        data.terminated,
        rewarded=known,
    )


class Given(NamedTuple):
    data: Trajectories | None = None
    reward: Reward | None = None
    start: Start | None = None
    # The environment's own rule for its rewards, if it has goals.
    goals: Goals | None = None

    @classmethod
    @learning()
    def of(
        cls, signals: Signals, settings: TrainSettings, data: Any, start: Any, envs: Any
    ) -> Given:
        """Each is checked now, before any action is applied."""
        ranges("limits", settings.limits, signals.states)
        for name, given, methods in (("data", data, BY_GRADIENT), ("start", start, METHODS[:1])):
            if given is not None and settings.method not in methods:
                raise InputError(
                    f"{name} has no effect on the method {settings.method!r}. Leave it out."
                )
        return cls(
            None if data is None else earlier_data(data, signals),
            None if settings.reward is None else Reward(settings.reward, signals, smooth=True),
            None if start is None else Start(start, signals),
            Goals.of(envs[0]) if isinstance(envs, list) and settings.reward is None else None,
        )

    @property
    def names(self) -> list[str]:
        return [name for name in ("data", "reward", "start") if getattr(self, name)]

    @property
    def is_enough_to_begin(self) -> bool:
        """Whether a controller can be learned before the first real step."""
        return bool(self.data and (self.reward or len(self.data.rewarded_rows)))

    def around(self, real: Trajectories) -> Trajectories:
        """What to learn from: the earlier data and the real steps, with the user's reward."""
        if self.data:
            real = Trajectories.join(
                [self.data, replace(real, rewarded=np.ones(len(real.states), bool))]
            )
        return replace(real, rewards=self.reward.on(real), rewarded=None) if self.reward else real
