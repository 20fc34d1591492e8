"""Files that are written whole or not at all."""

import errno
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from modelgrad.errors import InputError

PathLike = str | os.PathLike[str]
# Seconds between tries to replace a file.
PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8)


class InUse(InputError):
    """Another program keeps a file from being replaced."""


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


def scratch_for(path: Path) -> Path:
    """A hidden neighbour with the same ending."""
    return path.with_name(f".partial-{os.getpid()}-{path.name}")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path with the same ending, and move it onto `path` if all goes well."""
    path = Path(path)
    scratch = scratch_for(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            move(scratch, path)
        finally:
            scratch.unlink(missing_ok=True)


def move(source: Path, target: Path) -> Path:
    """Replace a file for good. Windows refuses that while a reader has it open, so this waits."""
    for pause in (*PAUSES, None):
        try:
            source.replace(target)
            break
        except PermissionError as error:
            if pause is None:
                raise InUse(f"Cannot write {target}: {error.strerror}. Is it open?") from error
            time.sleep(pause)
    flush_folder(target.parent)
    return target


def flush_folder(folder: Path) -> None:
    """Put its names on the disk, so that a power cut cannot undo a rename."""
    try:
        handle = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows opens no folder
        return
    try:
        os.fsync(handle)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(handle)


def check_ours(path: Path, is_ours: Callable[[Path], bool]) -> None:
    """Refuse to replace a file that is the user's own work."""
    try:
        foreign = path.exists() and not is_ours(path)
    except Exception:  # what cannot be read as ours is not ours
        foreign = True
    if foreign:
        raise InputError(
            f"{path} already exists, and modelgrad did not write it. Choose another name, or "
            "replace it with overwrite=True."
        )


def write_bytes(path: PathLike, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: PathLike, content: Any) -> None:
    write_text(path, to_json(content, indent=1))


def read_bytes(path: PathLike) -> bytes:
    with reading(path):
        return Path(path).read_bytes()


def read_json(path: PathLike) -> Any:
    content = read_bytes(path)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged or cut off: {error}") from error


def to_json(content: Any, indent: int | None = None) -> str:
    """NumPy arrays and numbers become lists and plain numbers."""
    return json.dumps(content, indent=indent, default=_plain)


def to_safetensors(arrays: Mapping[str, np.ndarray]) -> bytes:
    return safetensors.numpy.save({name: np.asarray(a, order="C") for name, a in arrays.items()})


def _plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}")
    return value.tolist()


class Throttled:
    """Saves when offered the chance, unless the last save was too recent for what it cost."""

    # The share of the time that saving may take.
    SHARE = 0.03

    def __init__(self, save: Callable[[], object]) -> None:
        self.save, self._due = save, 0.0

    def offer(self) -> None:
        if (started := time.monotonic()) >= self._due:
            self.save()
            self._due = started + (time.monotonic() - started) / self.SHARE
