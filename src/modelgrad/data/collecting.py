"""The one place where a real environment is stepped."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from jaxtyping import Float, Int

from modelgrad.data.exploration import RandomActor
from modelgrad.data.journal import Journal
from modelgrad.data.signals import Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.envs.interface import Environment, opened
from modelgrad.envs.spaces import flatten_actions, flatten_observations, unflatten_actions
from modelgrad.errors import InputError
from modelgrad.progress import progress
from modelgrad.settings import CollectSettings
from modelgrad.storage import PathLike, Throttled

# Flat actions for flat states, given the number of the episode that each state is from.
Actor = Callable[
    [Float[np.ndarray, "env state"], Int[np.ndarray, " env"]], Float[np.ndarray, "env action"]
]


@dataclass
class Episode:
    number: int
    state: Float[np.ndarray, " state"]
    rewards: list[float] = field(default_factory=list)
    # The latest `is_success` in the environment's info, if it reports that.
    success: bool | None = None

    @property
    def total_reward(self) -> float:
        return sum(self.rewards)


class Collector:
    """Steps environments side by side. An episode that one call leaves open goes on in the next.

    `reset_seed` gives the seed for an episode's reset. By default only each copy's first is seeded.
    """

    def __init__(
        self,
        envs: Sequence[gymnasium.Env],
        journal: Journal,
        seed: int,
        reset_seed: Callable[[int], int] | None = None,
    ) -> None:
        self.envs, self.journal, self.reset_seed = envs, journal, reset_seed
        self.running: dict[int, Episode] = {}
        self.finished: list[Episode] = []
        # A resumed run must not meet its first start states again.
        seeds = np.random.default_rng([seed, journal.episodes]).integers(2**31, size=len(envs))
        self._first_seeds = dict(enumerate(seeds.tolist()))

    def run(
        self,
        actor: Actor,
        steps: float = math.inf,
        episodes: float = math.inf,
        longest: float = math.inf,
    ) -> None:
        """Take `steps` steps or finish `episodes` new episodes, cutting each at `longest` steps."""
        last_step, last_episode = self.journal.steps + steps, self.journal.episodes + episodes
        space = self.envs[0].action_space
        while self.journal.steps < last_step:
            for copy in range(len(self.envs)):
                if copy not in self.running and self.journal.episodes < last_episode:
                    self.running[copy] = self._reset(copy)
            if not self.running:
                return
            copies = list(self.running)[: int(min(last_step - self.journal.steps, len(self.envs)))]
            states = np.array([self.running[copy].state for copy in copies])
            chosen = actor(states, np.array([self.running[copy].number for copy in copies]))
            if not np.isfinite(chosen).all():
                raise FloatingPointError("The policy gave an action that is not finite.")
            actions = unflatten_actions(space, chosen)
            for each in zip(copies, actions, flatten_actions(space, actions), strict=True):
                self._step(*each, longest)

    def _reset(self, copy: int) -> Episode:
        seed = self._first_seeds.pop(copy, None)
        if self.reset_seed:
            seed = self.reset_seed(self.journal.episodes)
        state = self._checked(self.envs[copy].reset(seed=seed)[0])
        return Episode(self.journal.reset(state), state)

    def _step(self, copy: int, action: Any, flat: np.ndarray, longest: float) -> None:
        env, episode = self.envs[copy], self.running[copy]
        if isinstance(env.action_space, gymnasium.spaces.Box):
            action = np.asarray(action)  # a row of scalar actions is no array until now
        observation, given, terminated, truncated, info = env.step(action)
        episode.state, numbers = self._checked(observation), np.asarray(given, float)
        if numbers.size != 1 or not math.isfinite(reward := numbers.item()):
            raise InputError(
                f"The environment gave the reward {given} at step {self.journal.steps + 1}. "
                "A reward must be one finite number."
            )
        self.journal.step(episode.number, flat, reward, episode.state, bool(terminated))
        episode.rewards.append(reward)
        if (success := info.get("is_success")) is not None:
            episode.success = bool(success)
        if terminated or truncated or len(episode.rewards) >= longest:
            self.finished.append(self.running.pop(copy))

    def _checked(self, observation: Any) -> Float[np.ndarray, " state"]:
        space, names = self.envs[0].observation_space, self.journal.signals.states
        try:
            state = flatten_observations(space, observation).reshape(len(names))
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise InputError(
                f"At step {self.journal.steps + 1} the environment gave the observation "
                f"{observation!r}, which does not fit its space {space}."
            ) from error
        if not np.isfinite(state).all():
            column = int(np.argmin(np.isfinite(state)))
            raise InputError(
                f"The environment gave {'NaN' if np.isnan(state[column]) else 'infinity'} in its "
                f"observation (column {names[column]}) at step {self.journal.steps + 1}."
            )
        return state


def collect(
    env: Environment, *, out: PathLike | None = None, overwrite: bool = False, **options: Any
) -> Trajectories:
    """Act at random for `steps` steps or `episodes` episodes. Options: see `CollectSettings`.

    With `out`, that table is kept up to date, and holds the steps taken if collecting is cut short.
    """
    settings = CollectSettings.of(options)
    if (settings.steps is None) == (settings.episodes is None):
        raise InputError("Say how much to collect: give either steps or episodes.")
    if out and Path(out).exists() and not overwrite:
        raise InputError(f"{out} already exists. Choose another name, or overwrite it.")
    unit, total = ("steps", settings.steps) if settings.steps else ("episodes", settings.episodes)
    with opened(env, settings.env_kwargs) as (envs, interface):
        journal = Journal(Signals.of(interface))
        collector = Collector(envs, journal, settings.seed)
        random = np.random.default_rng(settings.seed)
        actor = RandomActor(journal.signals, random, settings.exploration == "correlated")
        with progress("Collecting", total or 0, unit) as show, _kept(journal, out) as offer:
            for done in range(total or 0):
                collector.run(actor, **{unit: 1})
                offer()
                show(done + 1)
    return journal.data()


@contextmanager
def _kept(journal: Journal, out: PathLike | None) -> Iterator[Callable[[], None]]:
    """Write the table now and then, and at the end however that comes."""
    if out is None:
        yield lambda: None
        return
    from modelgrad.data.tables.writing import write

    saver = Throttled(lambda: write(journal.data(), out))
    try:
        yield saver.offer
    finally:
        if journal.steps:
            saver.save()
