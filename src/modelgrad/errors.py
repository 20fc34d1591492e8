"""The error that bad input raises, and the wording that its messages share."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """Something that the user gave is wrong. The message names the file, row, column or option."""


class SensorFault(InputError):
    """Too many bad observations in a row. Apply `action`, the safe one, and go on with `state`."""

    def __init__(self, message: str, action: object = None, state: object = None) -> None:
        super().__init__(message)
        self.action, self.state = action, state


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names closest to a misspelt one."""
    names = {str(each).casefold(): str(each) for each in known}
    close = difflib.get_close_matches(name.casefold(), names, cutoff=0.5)
    if close:
        return f"Did you mean {' or '.join(repr(names[each]) for each in close)}?"
    shown = [repr(each) for each in names.values()]
    return f"Choose from {', '.join(shown[:20])}{', ...' if len(shown) > 20 else '.'}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module}. Install modelgrad's '{extra}' extra: pip install '.[{extra}]'"
        ) from error
