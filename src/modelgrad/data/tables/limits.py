"""How large a table may be."""

from modelgrad.errors import InputError

MAX_BYTES = 2_000_000_000
MAX_COLUMNS = 4_096
MAX_ROWS = 20_000_000
MAX_CELLS = 200_000_000


def check_bytes(source: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{source} holds {size:,} bytes, and the limit is {MAX_BYTES:,}. "
            "Keep only the rows and columns that you need."
        )


def check_shape(source: str, rows: float, columns: int) -> None:
    for count, limit, unit in (
        (columns, MAX_COLUMNS, "columns"),
        (rows, MAX_ROWS, "rows"),
        (rows * columns, MAX_CELLS, "cells"),
    ):
        if count > limit:
            raise InputError(f"{source} has {count:,.0f} {unit}, and the limit is {limit:,}.")
