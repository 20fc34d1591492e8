"""Flags made from settings: the type of a setting says how its value is written."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import click

from modelgrad.errors import InputError
from modelgrad.settings import Limit, Range, Settings

type Command = Callable[..., Any]

# NAME=VALUE, where the name may hold "=" or commas, and so may the value, as in "heater=0,100".
PAIR = re.compile(r"\s*(.+?)\s*=([^=,]*(?:(?:,[-+.\d\s]+)+|,[^=,]*)?)(?:,|$)")
# A comma that is not within brackets, as the one in "Flow (l, total)" is.
OUTER_COMMA = re.compile(r",(?![^()\[\]]*[)\]])")


class Columns:
    """The type of a list of columns. It is passed on as typed: only the header can split it."""


def flags(settings: type[Settings]) -> Callable[[Command], Command]:
    """Give a command one flag for each setting, with its own before those that it shares."""
    ordered = sorted(fields(settings), key=lambda each: each.name not in settings.__annotations__)

    def decorate(command: Command) -> Command:
        for each in reversed(ordered):
            help, choices = each.metadata["help"], each.metadata["choices"]
            command = flag(each.name, each.type, help, each.default, choices)(command)
        return command

    return decorate


def flag(
    name: str, kind: Any, help: str, default: Any = None, choices: Sequence[str] = ()
) -> Callable[[Command], Command]:
    """A flag whose value is None unless it is given, so that the call's own default holds."""
    spelling = "--" + name.replace("_", "-")
    kinds = get_args(kind) if isinstance(kind, UnionType) else (kind,)
    kinds = tuple(each for each in kinds if each is not NoneType)
    if bool in kinds:
        negation = "" if default is False else f"/--no-{spelling[2:]}"
        return click.option(spelling + negation, is_flag=True, default=None, help=help)
    form, parse = _syntax(kinds)
    form = "|".join(choices) or form

    def convert(context: click.Context, option: click.Option, texts: Sequence[str]) -> Any:
        try:
            return parse(texts) if texts else None
        except (ValueError, RecursionError) as error:
            given = " ".join(map(repr, texts))
            raise InputError(f"{spelling} takes {form}, not {given}.") from error

    if default is not None:
        help += f"  [default: {','.join(default) if isinstance(default, tuple) else default}]"
    return click.option(spelling, multiple=True, metavar=form, callback=convert, help=help)


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _syntax(kinds: Sequence[Any]) -> tuple[str, Callable[[Sequence[str]], Any]]:
    """How a flag is written, and what turns its texts, one for each use, into the value."""
    within = {get_origin(each): get_args(each) for each in kinds}
    if Columns in kinds:
        return "A,B", list
    if Sequence in within:
        return "A,B", _names
    if Mapping not in within:
        form, parse = VALUES.get(kinds[0], ("VALUE", _literal))
        return form, lambda texts: parse(texts[-1])
    if (inner := within[Mapping][1]) not in VALUES:
        return "KEY=VALUE", _keywords
    form, parse = VALUES[inner]
    if inner not in kinds:
        return f"NAME={form}", lambda texts: _pairs(texts, parse)
    return (
        f"[NAME=]{form}",
        lambda texts: _pairs(texts, parse) if "=" in "".join(texts) else parse(texts[-1]),
    )


def _names(texts: Sequence[str]) -> list[str]:
    return [name.strip() for text in texts for name in OUTER_COMMA.split(text)]


def _pairs(texts: Sequence[str], parse: Callable[[str], Any]) -> dict[str, Any]:
    if not all(texts) or any(PAIR.sub("", text) for text in texts):
        raise ValueError
    return {name: parse(value) for text in texts for name, value in PAIR.findall(text)}


def _keywords(texts: Sequence[str]) -> dict[str, Any]:
    """From JSON objects, and from "d=3,target=[0,1,0]"."""
    keywords = {}
    for text in map(str.strip, texts):
        if text.startswith("{"):
            keywords.update(json.loads(text))
            continue
        for pair in re.split(r",\s*(?=\w+\s*=)", text):
            name, value = map(str.strip, pair.split("=", 1))
            keywords[name] = _literal(value)
    return keywords


def _literal(text: str) -> Any:
    """JSON or Python, since the text "False" would count as true. A bare word is a string."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    if text.startswith(("[", "{", "(")):
        raise ValueError
    return text


def _range(text: str) -> Range:
    low, high = (float(end) if end.strip() else None for end in re.split("[:,]", text))
    return low, high


def _limit(text: str) -> Limit:
    def end(word: str) -> float | str | None:
        with suppress(ValueError):
            return float(word)
        return word.strip() or None

    low, high = map(end, re.split("[:,]", text))
    return low, high


def _numbers(text: str) -> list[float]:
    return list(map(float, re.split("[:,]", text)))


def _span(text: str) -> int | tuple[int, ...]:
    ends = tuple(map(int, re.split("[:,]", text)))
    return ends if len(ends) > 1 else ends[0]


def _whole(text: str) -> int:
    """A bare + or - stands for a sign."""
    return {"+": 1, "-": -1}.get(text.strip()) or int(text)


VALUES: dict[Any, tuple[str, Callable[[str], Any]]] = {
    str: ("TEXT", str),
    int: ("INTEGER", _whole),
    float: ("NUMBER", float),
    Range: ("LOW:HIGH", _range),
    Limit: ("LOW:HIGH", _limit),
    Sequence[float]: ("A:B[:C...]", _numbers),
    int | tuple[int, int]: ("ROWS[:ROWS]", _span),
    tuple[int, int]: ("SHORTEST[:LONGEST]", _span),
}
