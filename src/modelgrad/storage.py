"""Files that are written whole or not at all."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from modelgrad.errors import InputError

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path with the same ending, and move it onto `path` if all goes well."""
    path = Path(path)
    scratch = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_bytes(path: PathLike, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: PathLike, content: Any) -> None:
    """NumPy arrays and numbers are written as lists and plain numbers."""
    write_text(path, json.dumps(content, indent=1, default=lambda value: value.tolist()))


def write_arrays(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    contiguous = {name: np.array(array, order="C") for name, array in arrays.items()}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(contiguous))


def read_bytes(path: PathLike) -> bytes:
    with _reading(path):
        return Path(path).read_bytes()


def read_json(path: PathLike) -> Any:
    with _reading(path):
        return json.loads(Path(path).read_bytes())


def read_arrays(path: PathLike) -> dict[str, np.ndarray]:
    with _reading(path):
        return safetensors.numpy.load(Path(path).read_bytes())


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged or cut off: {error}") from error
