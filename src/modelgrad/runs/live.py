"""A run folder while `train` writes to it: starting, going on from earlier, and checkpoints."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modelgrad import storage
from modelgrad.compute.runtime import learning
from modelgrad.controllers.policy import NetworkPolicy
from modelgrad.data.journal import Journal
from modelgrad.data.scaling import Scale, Scaling
from modelgrad.data.signals import Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.deployment.safeguards import for_network
from modelgrad.envs.interface import Environment
from modelgrad.envs.spaces import flatten_actions
from modelgrad.errors import InputError
from modelgrad.results import ControlResult, Result
from modelgrad.runs.folder import RunFolder
from modelgrad.settings import TrainSettings
from modelgrad.storage import PathLike, Throttled

# What the saved networks were built for.
FIXED = ("method", "kind", "members", "width", "critic")


class LiveRun(RunFolder):
    def __init__(self, path: PathLike) -> None:
        super().__init__(path)
        self._saved: Result | None = None
        # The saved agent, if `train` made it; and the last round's, if no checkpoint has it yet.
        self._resumed: ControlResult | None = None
        self._unsaved: ControlResult | None = None
        self._checkpoints = Throttled(self._try_to_catch_up)
        self._undo: Callable[[], None] | None = None

    def __exit__(self, *raised: object) -> None:
        try:
            if self._undo:
                self._undo()
            with suppress(InputError):  # the error that ended the run matters more
                self._catch_up()
        finally:
            super().__exit__(*raised)

    @learning()
    def recall(self, env: Environment, given: Mapping[str, Any]) -> dict[str, Any]:
        """Open the run to be resumed, if there is one. Its settings fill in those not given."""
        self._saved = saved = self.open() if self.holds_run else None
        if not (isinstance(saved, ControlResult) and "steps" in saved.settings):
            return dict(given)
        self._resumed, earlier = saved, saved.settings
        for name in FIXED:
            if name in given and given[name] != earlier.get(name):
                raise InputError(
                    f"{self.path} was trained with {name}={earlier.get(name)!r}, and cannot go on "
                    f"with {given[name]!r}. Leave {name} out, or choose another folder."
                )
        names = {each.name for each in fields(TrainSettings)} - {"device"}
        names -= set() if isinstance(env, str) else {"env_kwargs"}
        return {name: earlier[name] for name in names & earlier.keys()} | dict(given)

    @learning()
    def begin(
        self, signals: Signals, settings: TrainSettings, overwrite: bool, given: list[str]
    ) -> tuple[Journal, ControlResult | None]:
        """The journal that the steps go to, and the agent to go on from, if there is one.

        `given` names what the user brought, which resuming needs again.
        """
        if self._saved is None:
            return self._start(
                _untrained(Journal(signals).data(), settings, given), overwrite
            ), None
        for name in self._resumed.settings.get("given", ()) if self._resumed else ():
            if name not in given:
                raise InputError(
                    f"{self.path} was trained with {name}, which it cannot hold. Give that again."
                )
        self._check_environment(self._saved.data.signals, signals)
        journal = self._whole_journal(signals, self._saved.data)
        if self._resumed:
            agent = replace(self._resumed, settings={**vars(settings), "given": given})
        else:
            self.set_aside(self._saved)
            agent = _untrained(journal.data(), settings, given)
        self.commit(agent)
        return journal, agent if agent.trained else None

    @property
    def has_model(self) -> bool:
        return bool(self._resumed and self._resumed.model)

    def earlier_data(self) -> Trajectories | None:
        """The data that the run was given. Its model was fitted to that, and then its own steps."""
        saved = self._resumed
        if not (saved and saved.model and "data" in saved.settings.get("given", ())):
            return None
        own = next(each["steps"] for each in saved.metrics[::-1] if each["stage"] == "round")
        data = saved.model.data.first_episodes(saved.model.data.steps - own)
        return (
            data
            if data.rewarded is not None
            else replace(data, rewarded=np.ones(len(data.states), bool))
        )

    def offer(self, agent: ControlResult) -> None:
        """Make a checkpoint of a round, unless the last one was too recent for what it cost."""
        self._unsaved = agent
        self._checkpoints.offer()

    @learning()
    def finish(self, agent: ControlResult) -> None:
        if not self._try_to_catch_up():
            warnings.warn(
                f"{self.path} has every step, but not the last weights: another program holds "
                f"{self.description.name} open. Close it, and save the agent there or resume.",
                stacklevel=4,
            )
        self.report(agent)
        agent.home = self.path.resolve()

    def _try_to_catch_up(self) -> bool:
        """A reader may cost a checkpoint, but not the run."""
        with suppress(storage.InUse):
            self._catch_up()
        return self._unsaved is None

    def _catch_up(self) -> None:
        if self._unsaved:
            self.commit(self._unsaved)
            self._unsaved = None

    def _start(self, agent: ControlResult, overwrite: bool) -> Journal:
        """Until its first step has worked, a new run leaves no trace and harms no old one."""
        existed, replacing = self.path.exists(), self.holds_run
        if replacing and not overwrite:
            raise InputError(
                f"{self.path} already exists. Resume it, overwrite it, or choose another folder."
            )
        if replacing:
            self.lock()
            path = storage.scratch_for(self.journal)
            path.unlink(missing_ok=True)
            self._undo = lambda: path.unlink(missing_ok=True)
        else:
            self.create(agent, overwrite)
            path, self._undo = self.journal, lambda: self.discard(folder_too=not existed)

        def started() -> None:
            if replacing:
                self.commit(agent, anew=True)
                journal.path = storage.move(path, self.journal)
            self._undo = None

        journal = _NewJournal(agent.data.signals, path, started)
        return journal

    def _whole_journal(self, signals: Signals, data: Trajectories) -> Journal:
        """The journal, written again if it is outdated, or lacks steps as after `save`."""
        journal = Journal(signals, self.journal)
        if journal.steps >= data.steps and not journal.outdated:
            return journal
        assert data.rewards is not None
        with storage.replacing(self.journal) as scratch:
            scratch.unlink(missing_ok=True)
            journal = Journal(signals, scratch)
            for rows, ended in zip(data.episodes(), data.terminated, strict=True):
                episode = journal.reset(data.states[rows.start])
                for row in range(rows.start, rows.stop - 1):
                    step = data.actions[row], data.rewards[row], data.states[row + 1]
                    journal.step(episode, *step, ended and row == rows.stop - 2)
        journal.path = self.journal
        return journal

    def _check_environment(self, saved: Signals, signals: Signals) -> None:
        old, new = saved.interface, signals.interface
        assert new
        if old is None:
            raise InputError(f"{self.path} was made from a log, so train cannot go on with it.")
        for role, part in (("observation_space", "states"), ("action_space", "actions")):
            before, now = getattr(old, role), getattr(new, role)
            if (before.shape, saved.columns(part)) != (now.shape, signals.columns(part)):
                raise InputError(
                    f"{self.path} has the {role.replace('_', ' ')} {before}, and this environment "
                    f"has {now}. Resume with the same environment, or choose another folder."
                )
        if old.id and new.id and old.id.split(":")[-1] != new.id.split(":")[-1]:
            raise InputError(f"{self.path} is a run on {old.id!r}, not on {new.id!r}.")


class _NewJournal(Journal):
    def __init__(self, signals: Signals, path: Path, started: Callable[[], None]) -> None:
        super().__init__(signals, path)
        self._started = started

    def step(self, *step: Any, **named: Any) -> None:
        super().step(*step, **named)
        if self.steps == 1:
            self._started()


def _untrained(data: Trajectories, settings: TrainSettings, given: list[str]) -> ControlResult:
    """What a folder holds until the first round ends. It only ever gives the safe action."""
    signals = data.signals
    policy = NetworkPolicy(signals, torch.Generator(), hidden=[])
    states, nothing, rewards = (Scale(*np.zeros((2, n))) for n in (len(signals.states), 0, 1))
    guard = for_network(data, settings)
    (safe,) = flatten_actions(signals.action_space, guard.safe)
    scaling = Scaling(states, Scale(safe, 0 * safe), nothing, rewards)
    return ControlResult(
        policy,
        scaling,
        data,
        None,
        None,
        {**vars(settings), "given": given},
        trained=False,
        safeguards=guard,
    )
