"""Every reset and step as it happens, optionally written straight to a file."""

from pathlib import Path

import numpy as np
from jaxtyping import Float

from modelgrad.data.signals import Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.errors import InputError

RESET, STEP, TERMINATED = range(3)


class Journal:
    """Records of float64: episode, event, reward, action, and the state that followed.

    They all have one length, so a file that was cut off loses only the record being written.
    """

    def __init__(self, signals: Signals, path: Path | None = None) -> None:
        self.signals, self.path = signals, path
        self._first_state = 3 + len(signals.actions)
        width = self._first_state + len(signals.states)
        saved = np.fromfile(path, "<f8") if path and path.exists() else np.empty(0, "<f8")
        self._count = len(saved) // width
        self._records = saved[: self._count * width].reshape(-1, width)
        if not (np.isfinite(self._records).all() and np.isin(self._records[:, 1], range(3)).all()):
            raise InputError(f"{path} is damaged: it holds records that no run wrote.")
        self.episodes = int((self._records[:, 1] == RESET).sum())
        self.steps = self._count - self.episodes

    def reset(self, state: Float[np.ndarray, " state"]) -> int:
        """Begin an episode, and return its number."""
        self._append([self.episodes, RESET, 0], np.zeros(len(self.signals.actions)), state)
        self.episodes += 1
        return self.episodes - 1

    def step(
        self,
        episode: int,
        action: Float[np.ndarray, " action"],
        reward: float,
        state: Float[np.ndarray, " state"],
        terminated: bool,
    ) -> None:
        self._append([episode, TERMINATED if terminated else STEP, reward], action, state)
        self.steps += 1

    def _append(self, *parts: list[float] | np.ndarray) -> None:
        if self._count == len(self._records):
            self._records = np.pad(self._records, ((0, self._count + 256), (0, 0)))
        record = np.concatenate(parts, out=self._records[self._count])
        if self.path:
            try:
                with self.path.open("r+b" if self._count else "wb") as file:
                    file.seek(self._count * record.nbytes)
                    file.write(record.tobytes())
            except OSError as error:
                raise InputError(f"Cannot write {self.path}: {error.strerror}.") from error
        self._count += 1

    def places(self) -> list[int]:
        """For each episode's number, its place in `data`."""
        kept = np.bincount(self._records[: self._count, 0].astype(int)) > 1
        return (kept.cumsum() - 1).tolist()

    def data(self) -> Trajectories:
        """Everything so far, episode by episode. A reset that no step followed is left out."""
        records = self._records[: self._count]
        episodes = records[:, 0].astype(int)
        lengths = np.bincount(episodes)
        order = np.argsort(episodes, kind="stable")
        records, lengths = records[order[lengths[episodes[order]] > 1]], lengths[lengths > 1]
        last = lengths.cumsum() - 1
        # A row's action and reward are in the next record. The last row holds its action.
        following = np.arange(1, len(records) + 1)
        following[last] = last
        rewards = records[following, 2]
        rewards[last] = 0
        return Trajectories(
            self.signals,
            states=records[:, self._first_state :],
            actions=records[following, 3 : self._first_state],
            disturbances=np.empty((len(records), 0)),
            rewards=rewards,
            lengths=lengths,
            terminated=records[last, 1] == TERMINATED,
        )
