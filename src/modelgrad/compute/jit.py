"""Numba's compiler, with a cache on disk that can only ever save time."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

import numba


def cached_jit(*built_from: ModuleType, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Like `numba.njit(cache=True)`, which fails with no folder to write in or a damaged file, and
    sees a change only in the function's own file. This also sees those in `built_from`."""

    def decorate(function: Callable[..., Any]) -> Any:
        kernel = numba.njit(**options)(function)
        with suppress(Exception):  # no folder, no source, or Numba's private parts have moved
            sources = "".join(map(inspect.getsource, built_from))
            kernel._cache = _cache_for(function, hashlib.sha256(sources.encode()).hexdigest())
        return kernel

    return decorate


def _cache_for(function: Callable[..., Any], version: str) -> Any:
    from numba.core.caching import FunctionCache

    class Forgiving(FunctionCache):
        def _index_key(self, *arguments: Any) -> Any:
            return super()._index_key(*arguments), version

        def load_overload(self, *arguments: Any) -> Any:
            try:
                return super().load_overload(*arguments)
            except Exception:  # a damaged pickle can fail in any way
                with suppress(OSError):
                    self.flush()
                return None

        def save_overload(self, *arguments: Any) -> None:
            with suppress(Exception):
                super().save_overload(*arguments)

    return Forgiving(function)
