"""What is remembered of an environment, and making one from its id."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import gymnasium

from modelgrad.envs.spaces import check_spaces, space_from_json, space_to_json
from modelgrad.errors import InputError, suggest

Environment = str | gymnasium.Env


@dataclass(frozen=True)
class Interface:
    """An environment's spaces. Its id and arguments serve only to make it again for a test."""

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    id: str | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": space_to_json(self.observation_space),
            "action_space": space_to_json(self.action_space),
            "id": self.id,
            "kwargs": dict(self.kwargs),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        return cls(
            space_from_json(saved["observation_space"]),
            space_from_json(saved["action_space"]),
            saved["id"],
            saved["kwargs"],
        )


@contextmanager
def opened(
    env: Environment, kwargs: Mapping[str, Any] | None = None, copies: int = 1
) -> Iterator[tuple[list[gymnasium.Env], Interface]]:
    """Copies of an environment given by id, closed afterwards; or the user's one object, as it is.

    An object may be a robot, so it is never copied or closed.
    """
    kwargs = dict(kwargs or {})
    if not isinstance(env, str | gymnasium.Env):
        raise InputError(f"env must be an id or one gymnasium.Env, not a {type(env).__name__}.")
    if kwargs and not isinstance(env, str):
        raise InputError("env_kwargs needs an environment id, not an environment object.")
    name = env if isinstance(env, str) else None
    envs = [_make(env, kwargs) for _ in range(copies)] if isinstance(env, str) else [env]
    try:
        check_spaces(envs[0].observation_space, envs[0].action_space)
        yield envs, Interface(envs[0].observation_space, envs[0].action_space, name, kwargs)
    finally:
        for made in envs if name else ():
            made.close()


def _make(name: str, kwargs: dict[str, Any]) -> gymnasium.Env:
    try:
        # The collector checks what it receives, with clearer messages than Gymnasium's checker.
        return gymnasium.make(name, **{"disable_env_checker": True, **kwargs})
    except gymnasium.error.UnregisteredEnv as error:
        raise InputError(
            f"Unknown environment {name!r}. {suggest(name, gymnasium.registry)} "
            "For one of your own, write module:Name-v0."
        ) from error
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        raise InputError(f"Cannot make the environment {name!r}: {error}") from error
