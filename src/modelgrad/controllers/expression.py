"""A reward written as arithmetic over the columns. The text is parsed, and never run as Python."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from modelgrad.errors import InputError, suggest

MAX_LENGTH, MAX_DEPTH = 2000, 100

Columns = Mapping[str, Tensor]
Formula = Callable[[Columns], Tensor]


def _root(value: Tensor) -> Tensor:
    """A square root whose slope at 0 is finite, since a distance is often 0 at the optimum."""
    return (value + 1e-30).sqrt()


# Each function, with the fewest and the most arguments that it takes.
FUNCTIONS: dict[str, tuple[Callable[..., Tensor], int, float]] = {
    **{name: (getattr(torch, name), 1, 1) for name in ("abs", "exp", "log", "sin", "cos", "tanh")},
    "sqrt": (_root, 1, 1),
    "min": (lambda *values: reduce(torch.minimum, values), 2, math.inf),
    "max": (lambda *values: reduce(torch.maximum, values), 2, math.inf),
    "clip": (lambda value, low, high: value.maximum(low).minimum(high), 3, 3),
}
CONSTANTS = {"pi": math.pi}
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def parse(text: str, names: Sequence[str]) -> Formula:
    """The function of these columns that the text describes. Quotes make any text a name."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"reward has {len(text):,} characters, and the limit is {MAX_LENGTH:,}.")
    text = re.sub(r"[\r\n]", " ", text).strip()
    try:
        tree = ast.parse(text, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(
            f"reward {text!r} is not an expression: {getattr(error, 'msg', error)}. Put a "
            "column's name in quotes if it has spaces or signs."
        ) from error
    return _Translator(text, names).formula(tree.body, 1)


class _Translator:
    def __init__(self, text: str, names: Sequence[str]) -> None:
        self.text, self.names = text, names

    def formula(self, node: ast.expr, depth: int) -> Formula:
        if depth > MAX_DEPTH:
            raise InputError(f"reward is nested more than {MAX_DEPTH} operations deep.")

        def applied(function: Callable[..., Tensor], *arguments: ast.expr) -> Formula:
            parts = [self.formula(each, depth + 1) for each in arguments]
            return lambda columns: function(*(part(columns) for part in parts))

        match node:
            case ast.Constant(value=str(name)):
                return self._named(name)
            case ast.Name():  # as typed, since Python would turn a micro sign into a Greek mu
                return self._named(self._source(node))
            case ast.Constant(value=int(number) | float(number)):
                return self._number(number)
            case ast.BinOp(base, ast.Pow(), ast.Constant(value=2 | 3 as power)):
                return applied(lambda value: value**power, base)
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return applied(OPERATORS[type(op)], left, right)
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                return applied(OPERATORS[type(op)], operand)
            case ast.Compare(left, ops, others) if all(type(op) in OPERATORS for op in ops):
                return applied(lambda *values: _compared(ops, values), left, *others)
            case ast.IfExp(test, body, orelse):
                return applied(lambda flag, a, b: torch.where(flag != 0, a, b), test, body, orelse)
            case ast.Call(ast.Name(name), arguments, []):
                return applied(self._function(name, len(arguments)), *arguments)
        hint = "Write a power with **." if "^" in self._source(node) else self._grammar()
        raise InputError(f"reward cannot use {self._source(node)!r}. {hint}")

    def _source(self, node: ast.expr) -> str:
        return ast.get_source_segment(self.text, node) or self.text

    def _named(self, name: str) -> Formula:
        if name in self.names:
            return operator.itemgetter(name)
        if name in CONSTANTS:
            return self._number(CONSTANTS[name])
        raise InputError(f"reward names {name!r}, which is no column. {suggest(name, self.names)}")

    def _number(self, number: float) -> Formula:
        if number > torch.finfo(torch.float32).max:
            raise InputError("reward holds a number that is too large: the limit is 3.4e38.")
        return lambda columns: torch.full_like(columns[self.names[0]], float(number))

    def _function(self, name: str, count: int) -> Callable[..., Tensor]:
        if name not in FUNCTIONS:
            raise InputError(f"reward calls {name!r}, which is unknown. {suggest(name, FUNCTIONS)}")
        function, fewest, most = FUNCTIONS[name]
        if not fewest <= count <= most:
            wanted = fewest if fewest == most else f"{fewest} or more"
            raise InputError(f"reward gives {name} {count} arguments, and it takes {wanted}.")
        return function

    def _grammar(self) -> str:
        return (
            "It may hold columns, numbers, + - * / **, < <= > >=, 'a if test else b' and "
            f"the functions {', '.join(FUNCTIONS)}."
        )


def _compared(ops: Sequence[ast.cmpop], values: Sequence[Tensor]) -> Tensor:
    """1 where every comparison of a chain holds, and else 0."""
    flags = (OPERATORS[type(op)](*pair) for op, pair in zip(ops, pairwise(values), strict=True))
    return reduce(operator.and_, flags).float()
