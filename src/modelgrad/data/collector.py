"""The one place where a real environment is stepped."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from jaxtyping import Float, Int

from modelgrad.data.journal import Journal
from modelgrad.data.scaling import Scaling
from modelgrad.envs.spaces import flatten_actions, flatten_observations, unflatten_actions
from modelgrad.envs.vector import Outcome, Vector
from modelgrad.errors import InputError
from modelgrad.recipe import RECIPE

# Flat actions for flat states, given the number of the episode that each state is from.
Actor = Callable[
    [Float[np.ndarray, "env state"], Int[np.ndarray, " env"]], Float[np.ndarray, "env action"]
]

# No model or policy of an environment looks further back, even from the last step.
RECALLED = 1 + max(RECIPE.model.longest_lag, RECIPE.model.history)


@dataclass
class Episode:
    number: int
    state: Float[np.ndarray, " state"]
    rewards: list[float] = field(default_factory=list)
    # The latest `is_success` in the environment's info, if it reports that.
    success: bool | None = None
    # What the actor knows it by. None while a vector's copy only waits for the others.
    ticket: int | None = None
    # The state as the environment gave it, and each of the last steps' state and flat action.
    observation: Any = None
    recent: deque[np.ndarray] = field(default_factory=lambda: deque(maxlen=RECALLED))

    def past(self, rows: int, scaling: Scaling) -> Float[np.ndarray, "time 1 column"]:
        """So many rows and the present one, in standard units: the state, the action, and 1 if a
        step of this episode leads on from there."""
        size = len(self.state)
        steps = list(self.recent)[::-1][:rows][::-1]
        past = np.zeros((rows + 1, size + len(scaling.actions.unit) + 1), np.float32)
        past[:, :size] = scaling.states.standardize(steps[0][:size] if steps else self.state)
        past[-1, :size] = scaling.states.standardize(self.state)
        if steps:
            taken, known = np.array(steps), past[rows - len(steps) : -1]
            known[:, :size] = scaling.states.standardize(taken[:, :size])
            known[:, size:-1], known[:, -1] = scaling.actions.standardize(taken[:, size:]), 1
        return past[:, None]

    @property
    def total_reward(self) -> float:
        return sum(self.rewards)


class Collector:
    """Steps environments side by side. An episode that one call leaves open goes on in the next.

    `reset_seed` gives the seed for an episode's reset. By default only each copy's first is seeded.
    The environments run within `context`.
    """

    def __init__(
        self,
        envs: Sequence[gymnasium.Env] | Vector,
        journal: Journal,
        seed: int,
        reset_seed: Callable[[int], int] | None = None,
        context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.envs: Any = envs
        self.journal, self.reset_seed, self.context = journal, reset_seed, context
        self.size = envs.size if isinstance(envs, Vector) else len(envs)
        assert journal.signals.interface
        self.interface = journal.signals.interface
        self.running: dict[int, Episode] = {}
        self.finished: list[Episode] = []
        # A resumed run must not meet its first start states again.
        seeds = np.random.default_rng([seed, journal.episodes]).integers(2**31, size=self.size)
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
        while self.journal.steps < last_step:
            for copy in range(self.size):
                if copy not in self.running and self.journal.episodes < last_episode:
                    with self.context():
                        observation = self.envs[copy].reset(seed=self._seed(copy))[0]
                    self._begin(copy, observation, self.journal.episodes)
            if not self.running:
                return
            copies = list(self.running)[: int(min(last_step - self.journal.steps, self.size))]
            for copy, action, flat in zip(copies, *self._decide(actor, copies), strict=True):
                if isinstance(self.interface.action_space, gymnasium.spaces.Box):
                    action = np.asarray(action)  # a row of scalar actions is no array until now
                with self.context():
                    seen, reward, terminated, truncated, info = self.envs[copy].step(action)
                outcome = Outcome(seen, reward, terminated, truncated, info.get("is_success"))
                self._take(copy, flat, outcome, longest)

    def halt(self, safe: Float[np.ndarray, " value"]) -> None:
        """Apply this action to every environment, even one whose episode has just ended."""
        space = self.interface.action_space
        flat = flatten_actions(space, safe)
        for copy, env in enumerate(self.envs):
            (action,) = unflatten_actions(space, flat)
            with self.context():
                seen, reward, terminated, truncated, _ = env.step(
                    np.asarray(action) if space.shape else action
                )
            if copy in self.running:
                self._take(
                    copy, flat[0], Outcome(seen, reward, terminated, truncated, None), math.inf
                )

    def _seed(self, copy: int) -> int | None:
        seed = self._first_seeds.pop(copy, None)
        return self.reset_seed(self.journal.episodes) if self.reset_seed else seed

    def _begin(self, copy: int, observation: Any, ticket: int | None) -> None:
        state = self._checked(observation)
        self.running[copy] = Episode(
            self.journal.reset(state), state, ticket=ticket, observation=observation
        )

    def _decide(self, actor: Actor, copies: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The actions for these copies: as the environment takes them, and flat."""
        space, episodes = self.interface.action_space, [self.running[copy] for copy in copies]
        chosen = actor(
            np.array([e.state for e in episodes]), np.array([e.ticket for e in episodes])
        )
        if not np.isfinite(chosen).all():
            raise FloatingPointError("The policy gave an action that is not finite.")
        actions = unflatten_actions(space, chosen)
        return actions, flatten_actions(space, actions)

    def _take(self, copy: int, flat: np.ndarray, outcome: Outcome, longest: float) -> None:
        episode = self.running[copy]
        episode.recent.append(np.concatenate([episode.state, flat]))
        episode.observation = outcome.observation
        episode.state, numbers = (
            self._checked(outcome.observation),
            np.asarray(outcome.reward, float),
        )
        if numbers.size != 1 or not math.isfinite(reward := numbers.item()):
            raise InputError(
                f"The environment gave the reward {outcome.reward} at step "
                f"{self.journal.steps + 1}. A reward must be one finite number."
            )
        self.journal.step(episode.number, flat, reward, episode.state, bool(outcome.terminated))
        episode.rewards.append(reward)
        if outcome.success is not None:
            episode.success = bool(outcome.success)
        if outcome.terminated or outcome.truncated or len(episode.rewards) >= longest:
            del self.running[copy]
            self.finished += [episode] * (episode.ticket is not None)

    def _checked(self, observation: Any) -> Float[np.ndarray, " state"]:
        space, names = self.interface.observation_space, self.journal.signals.states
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


class VectorCollector(Collector):
    """All the copies step at once, so `run` may take up to `size - 1` steps more than asked.

    A number of episodes is played in waves, with one for each copy, or short ones would crowd out
    long ones. A copy that waits for the others gets the `idle` action.
    """

    def __init__(self, *arguments: Any, idle: np.ndarray, keep_idle: bool, **named: Any) -> None:
        super().__init__(*arguments, **named)
        space, self.keep_idle = self.interface.action_space, keep_idle
        self._idle = unflatten_actions(space, flatten_actions(space, idle)).repeat(self.size, 0)
        # The numbers of the episodes that were spent waiting.
        self.idled: list[int] = []
        self._flowing = False

    def run(
        self,
        actor: Actor,
        steps: float = math.inf,
        episodes: float = math.inf,
        longest: float = math.inf,
    ) -> None:
        last_step, begun = self.journal.steps + steps, 0
        while self.journal.steps < last_step:
            if episodes == math.inf and not self._flowing:
                self._flowing = True
                self._start(dict(enumerate(self._reset())))
            elif episodes < math.inf and not self._acting():
                if begun == episodes:
                    return
                self._flowing, wanted = False, int(min(episodes - begun, self.size))
                firsts = dict(enumerate(self._reset()))
                for copy in range(wanted):
                    self._begin(copy, firsts.pop(copy), len(self.finished) + copy)
                self._start(firsts)
                begun += wanted
            self._advance(actor, longest)

    def halt(self, safe: Float[np.ndarray, " value"]) -> None:
        for episode in self.running.values():
            episode.ticket = None
        self._advance(lambda states, _: states, math.inf)

    def _acting(self) -> list[int]:
        return [copy for copy, episode in self.running.items() if episode.ticket is not None]

    def _reset(self) -> list[Any]:
        self.running.clear()
        with self.context():
            return self.envs.reset(self._seed(0))

    def _start(self, firsts: dict[int, Any]) -> None:
        for copy, observation in firsts.items():
            if self._flowing:  # an actor keeps an episode in the row of its ticket modulo the size
                self._begin(copy, observation, self.journal.episodes * self.size + copy)
            elif self.keep_idle:
                self.idled.append(self.journal.episodes)
                self._begin(copy, observation, None)

    def _advance(self, actor: Actor, longest: float) -> None:
        actions, acting = self._idle.copy(), self._acting()
        if acting:
            actions[acting] = self._decide(actor, acting)[0]
        flat = flatten_actions(self.interface.action_space, actions)
        with self.context():
            outcomes, firsts = self.envs.step(actions)
        for copy in list(self.running):
            outcome = outcomes[copy]
            self._take(copy, flat[copy], outcome, longest)
            if not (copy in self.running or outcome.terminated or outcome.truncated):
                firsts[copy] = outcome.observation  # it was cut, and the copy goes on
        self._start(firsts)


def collector_for(
    envs: Sequence[gymnasium.Env] | Vector,
    journal: Journal,
    seed: int,
    safe: Float[np.ndarray, " value"] | None = None,
    keep_idle: bool = False,
    **options: Any,
) -> Collector:
    if not isinstance(envs, Vector):
        return Collector(envs, journal, seed, **options)
    idle = journal.signals.off if safe is None else safe
    return VectorCollector(envs, journal, seed, idle=idle, keep_idle=keep_idle, **options)
