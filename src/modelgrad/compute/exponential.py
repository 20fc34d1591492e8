"""exp and tanh in float32 for the kernels. The C library's would keep loops from vectorising."""

import math
from typing import Any

import numba
import numpy as np

ONE, TWO, LOG2_E, LIMIT = map(np.float32, (1, 2, 1 / math.log(2), 126))
# Adding this rounds to a whole number, and leaves that number's biased exponent in the last bits.
ROUNDER = np.float32(1.5 * 2**23 + 127)
# (2^x - 1) / x at five Chebyshev points from -1/2 to 1/2, as a polynomial, highest power first.
SERIES = tuple(map(np.float32, (0.0013381302, 0.009666368, 0.05550381, 0.2402235, 0.6931472)))

inlined: Any = numba.njit(forceinline=True, error_model="numpy", fastmath={"contract"})


@inlined
def _parts(x: np.float32) -> tuple[np.float32, np.float32]:
    """(p, q) with exp(x) = p + p q."""
    x *= LOG2_E
    x = -LIMIT if x < -LIMIT else x
    x = LIMIT if x > LIMIT else x
    rounded = np.float32(x + ROUNDER)
    rest, series = x - (rounded - ROUNDER), SERIES[0]
    for coefficient in SERIES[1:]:
        series = series * rest + coefficient
    return np.int32(rounded.view(np.int32) << 23).view(np.float32), series * rest


@inlined
def exp(x: np.float32) -> np.float32:
    scale, series = _parts(x)
    return scale + scale * series


@inlined
def tanh(x: np.float32) -> np.float32:
    scale, series = _parts(TWO * x)
    grown = scale - ONE + scale * series
    return grown / (grown + TWO)
