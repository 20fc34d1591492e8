"""The rows that `keep` chooses. Its text is parsed, and never run."""

import ast
import operator
import re
from functools import reduce
from typing import Any

import pandas as pd

from modelgrad.data.tables.numerals import numbers, texts
from modelgrad.data.tables.table import Table
from modelgrad.errors import InputError

OPERATORS: dict[type, Any] = {
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.And: operator.and_, ast.Or: operator.or_},
    **{ast.In: pd.Series.isin, ast.NotIn: lambda cells, values: ~cells.isin(values)},
}


def chosen(table: Table, keep: str, rows: pd.Index, short: dict[str, int]) -> pd.Series:
    """Whether each of these rows meets the condition. An empty cell continues the one before."""

    def value(node: ast.expr, as_text: bool) -> Any:
        if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            return ast.literal_eval(node)
        name = ast.unparse(node)
        name = ast.literal_eval(name[2:-1]) if name.startswith("_[") else name
        at = short[name] if name in short else table.header.column(None, name).position
        return (texts(table.columns[at]) if as_text else numbers(table, at)).reindex(rows).ffill()

    def holds(node: ast.expr) -> pd.Series:
        match node:
            case ast.BoolOp(word, parts):
                return reduce(OPERATORS[type(word)], map(holds, parts))
            case ast.UnaryOp(ast.Not(), part):
                return ~holds(part)
            case ast.Compare(first, signs, others):
                as_text = bool(re.search("['\"]", re.sub(r"_\[.*?['\"]\]", "", ast.unparse(node))))
                sides = [value(each, as_text) for each in (first, *others)]
                steps = zip(signs, sides, sides[1:], strict=False)
                return reduce(operator.and_, (OPERATORS[type(s)](a, b) for s, a, b in steps))
        return value(node, False).fillna(0) != 0

    try:
        quoted = re.sub("`(.*?)`", lambda name: f"_[{name[1]!r}]", keep.strip())
        return holds(ast.parse(quoted, mode="eval").body).reindex(rows)
    except InputError as error:
        raise InputError(f"keep={keep!r}: {error} Text to compare with goes in quotes.") from error
    except (SyntaxError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(
            f"keep={keep!r} is not a condition on columns, as this is: "
            "mode == 'auto' and 0 < `flow (l/s)` < 5."
        ) from error
