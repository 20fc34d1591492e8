"""What is remembered of an environment, and making one from its id."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import gymnasium

from modelgrad.envs.spaces import check_spaces, space_from_json, space_to_json
from modelgrad.envs.vector import Vector, as_vector
from modelgrad.errors import InputError, suggest

# An id, an environment, a vector of them, or a function that makes one of those two.
Environment = str | gymnasium.Env | gymnasium.vector.VectorEnv | Callable[..., Any]
Wrappers = Sequence[tuple[str, Mapping[str, Any]]]
# A run may name only Gymnasium's own wrappers, and none that draws or writes files.
WRAPPERS = re.compile(r"gymnasium\.wrappers\.(common|(stateful|transform)_[a-z]+):([A-Z]\w+)")


@dataclass(frozen=True)
class Interface:
    """An environment's spaces. Its id and arguments serve only to make it again for a test."""

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    id: str | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    # Each wrapper's entry point and arguments, the innermost first.
    wrappers: Wrappers = ()
    # The data set that the steps came from, if they were not taken here.
    dataset: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": space_to_json(self.observation_space),
            "action_space": space_to_json(self.action_space),
            "id": self.id,
            "kwargs": dict(self.kwargs),
            "wrappers": list(self.wrappers),
            "dataset": self.dataset,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        return cls(
            space_from_json(saved["observation_space"]),
            space_from_json(saved["action_space"]),
            saved["id"],
            saved["kwargs"],
            tuple((name, kwargs) for name, kwargs in saved.get("wrappers", ())),
            saved.get("dataset"),
        )


@contextmanager
def opened(
    env: Environment,
    kwargs: Mapping[str, Any] | None = None,
    copies: int = 1,
    wrappers: Wrappers = (),
) -> Iterator[tuple[list[gymnasium.Env] | Vector, Interface]]:
    """Copies of an environment given by id, or the one that a function makes, closed afterwards;
    or the user's object, as it is. That may be a robot, so it is never copied or closed."""
    kwargs, name = dict(kwargs or {}), env if isinstance(env, str) else None
    with ExitStack() as stack:
        envs: list[Any] = [env]
        if name is not None:
            envs = [stack.enter_context(_make(name, kwargs, wrappers)) for _ in range(copies)]
        elif callable(env) and not isinstance(env, gymnasium.Env):
            envs, kwargs = [env(**kwargs)], {}
            stack.callback(getattr(envs[0], "close", lambda: None))
        elif kwargs:
            raise InputError("env_kwargs needs an environment id, not an environment object.")
        vector = as_vector(envs[0])
        if not (vector or isinstance(envs[0], gymnasium.Env)):
            raise InputError(
                "env must be an id, a gymnasium.Env, a vector environment, or a function that "
                f"makes one, not a {type(envs[0]).__name__}."
            )
        spaces = (vector or envs[0]).observation_space, (vector or envs[0]).action_space
        check_spaces(*spaces)
        yield vector or envs, Interface(*spaces, name, kwargs)


def _make(name: str, kwargs: dict[str, Any], wrappers: Wrappers) -> gymnasium.Env:
    try:
        # The collector checks what it receives, with clearer messages than Gymnasium's checker.
        env = gymnasium.make(name, **{"disable_env_checker": True, **kwargs})
        for entry_point, arguments in wrappers:
            if not (known := WRAPPERS.fullmatch(entry_point)):
                raise ValueError(f"a run may not ask for the wrapper {entry_point!r}")
            env = getattr(gymnasium.wrappers, known[3])(env, **arguments)
        return env
    except gymnasium.error.UnregisteredEnv as error:
        raise InputError(
            f"Unknown environment {name!r}. {suggest(name, gymnasium.registry)} "
            "For one of your own, write module:Name-v0."
        ) from error
    except (gymnasium.error.Error, AttributeError, ImportError, TypeError, ValueError) as error:
        raise InputError(f"Cannot make the environment {name!r}: {error}") from error
