"""A film of one episode, made while it is played."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium

from modelgrad.envs.interface import Environment, opened
from modelgrad.errors import InputError, import_extra
from modelgrad.storage import PathLike, replacing

MODE = "rgb_array"


def rendering(env: Environment, kwargs: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The arguments with which this environment gives pictures."""
    with opened(env, kwargs) as (envs, _):
        if not isinstance(envs, list):
            raise InputError("video needs one environment, not a vector of them.")
        (made,) = envs
        if made.render_mode == MODE:
            return kwargs
        if MODE not in made.metadata.get("render_modes", ()):
            raise InputError(f"video needs pictures, but this environment cannot render {MODE!r}.")
    if not isinstance(env, str):
        raise InputError(f"video needs pictures. Make the environment with render_mode={MODE!r}.")
    return {**(kwargs or {}), "render_mode": MODE}


@contextmanager
def filming(env: gymnasium.Env, path: PathLike) -> Iterator[gymnasium.Env]:
    """Yield the environment behind a camera. Its first episode goes to `path`, frame by frame."""
    rate = env.metadata.get("render_fps") or 30
    formats: dict[str, dict[str, Any]] = {
        # H.264 needs even sides, and ffmpeg is not to warn of it.
        ".mp4": {"fps": rate, "macro_block_size": 2, "ffmpeg_log_level": "error"},
        ".gif": {"duration": 1000 / rate, "loop": 0},
    }
    if (ending := Path(path).suffix.lower()) not in formats:
        raise InputError(f"Cannot write {path}: a video's name ends in {' or '.join(formats)}.")
    import_extra("imageio_ffmpeg", "video")
    imageio = import_extra("imageio.v2", "video")
    with replacing(path) as scratch, imageio.get_writer(scratch, **formats[ending]) as writer:
        yield _Camera(env, writer)


class _Camera(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, writer: Any) -> None:
        super().__init__(env)
        self._writer, self._episodes = writer, 0

    def reset(self, **arguments: Any) -> Any:
        self._episodes += 1
        return self._filmed(self.env.reset(**arguments))

    def step(self, action: Any) -> Any:
        return self._filmed(self.env.step(action))

    def _filmed(self, outcome: Any) -> Any:
        if self._episodes == 1:
            try:
                self._writer.append_data(self.env.render())
            except Exception as error:  # a missing screen or library shows in many ways
                raise InputError(f"The environment cannot render here: {error}") from error
        return outcome
