"""Shape checks that look only at arrays, since tests pass other bad values on purpose."""

import collections
import functools
import inspect
import types
import typing
from annotationlib import Format, get_annotations

from jaxtyping import AbstractArray, jaxtyped

# A loop passes the same shapes again and again, so each test checks a function only this often.
MOST_CHECKS = 20
checks = collections.Counter()


def is_array(hint):
    return isinstance(hint, type) and issubclass(hint, AbstractArray)


def fits(value, hint):
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return any(fits(value, part) for part in parts if value is None or part is not type(None))
    if origin is tuple and ... not in parts and isinstance(value, tuple):
        return all(map(fits, value, parts, strict=True))
    return isinstance(value, hint) if is_array(hint) else True


def checked(function):
    signature, hints = inspect.signature(function), function.__annotations__

    def check(name, value):
        if not fits(value, hints.get(name)):
            raise TypeError(f"{name} is no {hints[name]}")
        return value

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            if signature.parameters[name].kind is not inspect.Parameter.VAR_POSITIONAL:
                check(name, value)
        return check("return", function(*args, **kwargs))

    return wrapper


def sampled(target, typechecker):
    """`jaxtyped`, for the first calls of a function that states a shape."""
    if isinstance(target, type):
        return jaxtyped(target, typechecker=typechecker)
    if "jaxtyping" not in repr(get_annotations(target, format=Format.FORWARDREF)):
        return target
    # Not before the first call, since a method's annotations may name its own class.
    strict = functools.cache(lambda: jaxtyped(target, typechecker=typechecker))

    @functools.wraps(target)
    def wrapper(*args, **kwargs):
        checks[target] += 1
        return (strict() if checks[target] <= MOST_CHECKS else target)(*args, **kwargs)

    return wrapper
