"""Gymnasium spaces to flat arrays and back, and to JSON and back.

A flat observation or action holds a Box's numbers as they are, and one one-hot group for each
discrete choice.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from jaxtyping import Float

from modelgrad.errors import InputError

MAX_FLAT_SIZE = 1024
CHOICES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def check_spaces(observation_space: Space, action_space: Space) -> None:
    """Refuse what cannot be learned, and say what to do about it."""
    for _, leaf in named_leaves(observation_space, ""):
        if not isinstance(leaf, (spaces.Box, *CHOICES)):
            raise InputError(
                f"The observation space {leaf} is not supported. Wrap the environment so that it "
                "gives Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
            )
        if isinstance(leaf, spaces.Box) and _is_image(leaf):
            raise InputError(
                f"The observation of shape {leaf.shape} is an image, which is not supported. Wrap "
                "the environment so that it gives a few numbers, such as positions and speeds."
            )
    if not isinstance(action_space, (spaces.Box, *CHOICES)):
        raise InputError(
            f"The action space {action_space} is not supported. Wrap the environment so that it "
            "takes Box, Discrete, MultiDiscrete or MultiBinary."
        )
    # Environments often write "no bound" as the largest float.
    if isinstance(action_space, spaces.Box) and np.abs(action_bounds(action_space)).max() > 1e30:
        raise InputError(
            f"The action space {action_space} is unbounded. Give it the finite bounds that the "
            "actuator has, for example with gymnasium.wrappers.TransformAction."
        )
    for role, space in (("observation", observation_space), ("action", action_space)):
        if (size := spaces.flatdim(space)) > MAX_FLAT_SIZE:
            raise InputError(
                f"The {role} space flattens to {size} numbers, and the limit is {MAX_FLAT_SIZE}. "
                "Wrap the environment so that it has fewer."
            )


def _is_image(box: spaces.Box) -> bool:
    return len(box.shape) >= 2 and spaces.flatdim(box) >= 256 and sorted(box.shape)[-2] >= 16


def named_leaves(space: Space, name: str) -> Iterator[tuple[str, Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from named_leaves(part, f"{name}[{key!r}]")
    else:
        yield name, space


def flat_vectors(size: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (size,), np.float64)


def column_names(space: Space, stem: str, size: int) -> tuple[str, ...]:
    """A name for each flat column: a Dict's keys where there are any, else the stem, numbered."""
    names = tuple(_keyed(space, "")) if isinstance(space, spaces.Dict) else ()
    # A key must not be taken for another column, or for an action.
    if names and len(set(names)) == size and not any(re.fullmatch(r"a\d+|", n) for n in names):
        return names
    return tuple(f"{stem}{index}" for index in range(size))


def _keyed(space: Space, name: str) -> Iterator[str]:
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            yield from _keyed(part, f"{name}_{key}" if name else str(key))
    elif (size := spaces.flatdim(space)) == 1:
        yield name
    else:
        yield from (f"{name}_{index}" for index in range(size))


def flatten_observations(space: Space, observations: Any) -> Float[np.ndarray, "batch state"]:
    """Flatten one observation, or a batch of them laid out as vector environments do."""
    if isinstance(space, spaces.Dict):
        return np.hstack([flatten_observations(space[key], observations[key]) for key in space])
    if isinstance(space, spaces.Tuple):
        parts = zip(space, observations, strict=True)
        return np.hstack([flatten_observations(*part) for part in parts])
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _one_hot(space, observations)
    return np.array(observations, dtype=np.float64).reshape(-1, spaces.flatdim(space))


def is_batch(space: Space, observations: Any) -> bool:
    """Whether these are many observations and not one."""
    if isinstance(space, spaces.Dict):
        key = next(iter(space))
        return is_batch(space[key], observations[key])
    if isinstance(space, spaces.Tuple):
        return is_batch(space[0], observations[0])
    shape = np.shape(observations)
    if space.shape not in (shape, shape[1:]):
        raise ValueError(f"its shape is {shape}, not {space.shape}")
    return shape != space.shape


def choice_sizes(space: Space) -> list[int]:
    """How many options each choice in a space has. A Box has no choices."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [2] * spaces.flatdim(space) if isinstance(space, spaces.MultiBinary) else []


def action_bounds(space: Space) -> Float[np.ndarray, "2 action"]:
    """The lowest and the highest value of each column of a flat action."""
    if isinstance(space, spaces.Box):
        return np.array([space.low.ravel(), space.high.ravel()], dtype=np.float64)
    return np.repeat([[0.0], [1.0]], sum(choice_sizes(space)), axis=1)


def flatten_actions(space: Space, actions: Any) -> Float[np.ndarray, "batch action"]:
    """Flatten one action or a batch of them."""
    if isinstance(space, spaces.Box):
        return flatten_observations(space, actions)
    return _one_hot(space, actions)


def unflatten_actions(space: Space, flat: Float[np.ndarray, "batch action"]) -> np.ndarray:
    """A batch of actions that the space contains, in its own shape and dtype."""
    shape = (len(flat), *(space.shape or ()))
    if isinstance(space, spaces.Box):
        values = flat if space.dtype.kind == "f" else flat.round()
        return np.minimum(np.maximum(values.reshape(shape), space.low), space.high).astype(
            space.dtype
        )
    groups = np.split(flat, np.cumsum(choice_sizes(space))[:-1], axis=1)
    chosen = np.stack([group.argmax(axis=1) for group in groups], axis=1).reshape(shape)
    return (chosen + getattr(space, "start", 0)).astype(space.dtype)


def _one_hot(space: Space, values: Any) -> Float[np.ndarray, "batch option"]:
    sizes = np.array(choice_sizes(space))
    chosen = (np.asarray(values, dtype=int) - getattr(space, "start", 0)).reshape(-1, len(sizes))
    if ((chosen < 0) | (chosen >= sizes)).any():
        raise ValueError(f"{values} lies outside {space}")
    flat = np.zeros((len(chosen), sizes.sum()))
    np.put_along_axis(flat, chosen + sizes.cumsum() - sizes, 1.0, axis=1)
    return flat


def space_to_json(space: Space) -> dict[str, Any]:
    """Describe a space in plain JSON. Bounds are text, since JSON has no infinity."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[key, space_to_json(space[key])] for key in space]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [space_to_json(part) for part in space]}
    if isinstance(space, spaces.Box):
        low, high = action_bounds(space).astype(str).tolist()
        shape, dtype = list(space.shape), str(space.dtype)
        return {"type": "Box", "low": low, "high": high, "shape": shape, "dtype": dtype}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        kind = "Discrete" if isinstance(space, spaces.Discrete) else "MultiDiscrete"
        start, dtype = space.start.tolist(), str(space.dtype)
        return {"type": kind, "n": sizes.tolist(), "start": start, "dtype": dtype}
    return {"type": "MultiBinary", "shape": list(space.shape or ())}


def space_from_json(saved: Mapping[str, Any]) -> Space:
    """The inverse of `space_to_json`."""
    match saved["type"]:
        case "Dict":
            return spaces.Dict([(key, space_from_json(part)) for key, part in saved["parts"]])
        case "Tuple":
            return spaces.Tuple(map(space_from_json, saved["parts"]))
        case "Box":
            dtype = np.dtype(saved["dtype"])
            low, high = np.array([saved["low"], saved["high"]], float).reshape(2, *saved["shape"])
            if dtype.kind in "iu":  # the widest integers round past their range as floats
                widest = np.nextafter(float(np.iinfo(dtype).max) + 1, 0)
                low, high = np.minimum(low, widest), np.minimum(high, widest)
            return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype.type)
        case "Discrete" | "MultiDiscrete":
            # An older Gymnasium's Discrete takes no dtype, and an older run has none.
            typed = {} if saved.get("dtype", "int64") == "int64" else {"dtype": saved["dtype"]}
            return getattr(spaces, saved["type"])(saved["n"], start=saved["start"], **typed)
        case "MultiBinary":
            shape = saved["shape"]
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    raise ValueError(f"unknown space {saved['type']!r}")
