"""Every reset and step as it happens, optionally written straight to a file."""

import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Float

from modelgrad import storage
from modelgrad.data.signals import Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.errors import InputError

RESET, STEP, TERMINATED = range(3)
# A file of format 1 has no heading, and its records have no checksum.
HEADING = b"mgsteps2"

Records = Float[np.ndarray, "record column"]


class Journal:
    """Records of float64: episode, event, reward, action, and the state that followed.

    In the file each ends in a checksum. They all have one length, so a file that was cut off loses
    only the record being written.
    """

    def __init__(self, signals: Signals, path: Path | None = None) -> None:
        self.signals, self.path = signals, path
        self._first_state = 3 + len(signals.actions)
        width = self._first_state + len(signals.states)
        saved = storage.read_bytes(path) if path and path.exists() else b""
        # Such a file must be written anew before it takes another record.
        self.outdated = bool(saved) and not saved.startswith(HEADING)
        try:
            self._records = (_unchecked if self.outdated else _checked)(saved, width)
        except ValueError as error:
            raise InputError(f"{path} is damaged: it holds records that no run wrote.") from error
        self._count = len(self._records)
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
            row = np.append(record, _checksum(record, self._count)).astype("<f8")
            with storage.writing(self.path), self.path.open("r+b" if self._count else "wb") as file:
                if self._count:
                    file.seek(len(HEADING) + self._count * row.nbytes)
                file.write(HEADING * (not self._count) + row.tobytes())
                file.truncate()
        self._count += 1

    def since(self, count: int) -> Iterator[tuple[int, int, float, np.ndarray, np.ndarray]]:
        """The episode, event, reward, action and state of each record after the first `count`."""
        for record in self._records[count : self._count]:
            action, state = np.split(record[3:], [self._first_state - 3])
            yield int(record[0]), int(record[1]), float(record[2]), action, state

    def places(self) -> list[int]:
        """For each episode's number, its place in `data`, or -1 if it has no step."""
        kept = np.bincount(self._records[: self._count, 0].astype(int)) > 1
        return np.where(kept, kept.cumsum() - 1, -1).tolist()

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


def _checksum(record: Float[np.ndarray, " column"], place: int) -> float:
    """Never 0, which is what a power cut leaves of a record that had not reached the disk."""
    return zlib.crc32(record.astype("<f8").tobytes(), place) + 1.0


def _rows(content: bytes, width: int) -> Records:
    return np.frombuffer(content, "<f8", len(content) // (8 * width) * width).reshape(-1, width)


def _checked(content: bytes, width: int) -> Records:
    rows = _rows(content[len(HEADING) :], width + 1)
    written = len(content.rstrip(b"\0")) - len(HEADING)
    for place, row in enumerate(rows):
        if row[-1] != _checksum(row[:-1], place):
            if row[-1] and written >= (place + 1) * row.nbytes:
                raise ValueError
            return rows[:place, :-1].copy()
    return rows[:, :-1].copy()


def _unchecked(content: bytes, width: int) -> Records:
    records = _rows(content, width)
    # Only the first record can be all zeros. Those of a power cut may begin in the record before.
    for blank in np.flatnonzero(~records[1:].any(1))[:1] + 1:
        records = records[: blank - (records[blank - 1, -1] == 0)]
    if not (np.isfinite(records).all() and np.isin(records[:, 1], range(3)).all()):
        raise ValueError
    return records.copy()
