"""Runs a list of float32 instructions: strided copies and sums, matrix products, and maps.

An instruction is five rows of four integers. The first is the operation and three sizes. The others
are the outputs and then the inputs, each an address and three strides in bytes.
"""

import math
from enum import IntEnum, auto
from typing import Any

import numba
import numpy as np
from jaxtyping import Int

from modelgrad.compute import exponential
from modelgrad.compute.exponential import exp, tanh
from modelgrad.compute.jit import cached_jit
from modelgrad.compute.replay import simd
from modelgrad.compute.replay.simd import (
    HAS_PAIRS,
    LANES,
    SPAN,
    copy_four,
    fetch_and_add,
    floats_at,
    matrix_tile,
    transpose_tile,
)

# A map works through this many numbers at a time, so one short buffer can stand for any scalar.
CHUNK = 1024
# A matrix product of this many multiplications is shared between threads, in blocks of rows.
WORTH_SHARING, PIECE = 2**21, 32
ZERO, ONE = np.float32(0), np.float32(1)

# No kernel allocates, and counting references to each instruction would double a short one's time.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "fastmath": {"contract"}}
SUMMING: dict[str, Any] = {**OPTIONS, "fastmath": {"reassoc"}}
compiled: Any = cached_jit(simd, exponential, nogil=True, **OPTIONS)
helper: Any = numba.njit(**OPTIONS)
inlined: Any = numba.njit(forceinline=True, **OPTIONS)
_wide_tile, _narrow_tile = matrix_tile(4, SPAN), matrix_tile(8, 1)
_paired_tile = matrix_tile(4, SPAN, HAS_PAIRS)

Code = Int[np.ndarray, "instruction 5 4"]
# For each instruction of each time, the pieces taken and the pieces done. The last row says which
# is posted: its index plus 1, or -1 at the end. With no rows at all, nothing is shared.
Board = Int[np.ndarray, "instruction+1 2"]
TAKEN, DONE = 0, 1


class Op(IntEnum):
    COPY = auto()
    ACCUMULATE = auto()
    # Two numbers as bfloat16, in the place of one.
    PAIR = auto()
    # The next so many instructions are maps of one length, to be taken together a chunk at a time.
    FUSED = auto()
    PAIRED_MATMUL = auto()
    MATMUL = auto()
    # The rest are maps over contiguous numbers.
    ADD = auto()
    MUL = auto()
    DIV = auto()
    MUL_ADD = auto()
    LERP = auto()
    MAX = auto()
    MIN = auto()
    GREATER = auto()
    AT_LEAST = auto()
    EQUAL = auto()
    WHERE = auto()
    ABS = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    SIN = auto()
    COS = auto()
    ERF = auto()
    TANH = auto()
    SIGMOID = auto()
    SILU = auto()
    SILU_BACKWARD = auto()
    # It has a second output, in the place of the first input.
    SILU_AND_SLOPE = auto()


@compiled
def run(program: Code, paces: Code, times: int, board: Board) -> None:
    """So many times, each with its addresses `paces` further on."""
    for time in range(times):
        _run_once(program, board, time * len(program))
        if times > 1:
            _advance(program, paces, 1 if time + 1 < times else 1 - times)


@inlined
def _advance(program: Code, paces: Code, times: int) -> None:
    for index in range(len(program)):
        for operand in range(1, 5):
            program[index, operand, 0] += times * paces[index, operand, 0]


@inlined
def _run_once(program: Code, board: Board, done: int) -> None:
    index = np.int64(0)
    while index < len(program):
        instruction = program[index]
        if instruction[0, 0] > Op.MATMUL.value:
            _maps(program, index, index + 1)
        elif instruction[0, 0] < Op.PAIR.value:
            _move(instruction)
        elif instruction[0, 0] == Op.PAIR.value:
            _pair(instruction)
        elif instruction[0, 0] == Op.FUSED.value:
            _maps(program, index + 1, index + 1 + instruction[0, 1])
            index += instruction[0, 1]
        elif len(board) and _work(instruction) >= WORTH_SHARING:
            _count(board[-1], 0, done + index + 1 - board[-1, 0])
            pieces = _take_pieces(instruction, board[done + index])
            while _count(board[done + index], DONE, 0) < pieces:
                pass
        else:
            for batch in range(instruction[0, 1]):
                _matmul(instruction, batch, np.int64(0), instruction[0, 2])
        index += 1


@compiled
def assist(program: Code, board: Board) -> None:
    """In another thread, take pieces of the matrix products that `run` posts, until told to end.

    `run` waits only for pieces already taken, so an assistant that gets no core costs it little.
    """
    helped = posted = np.int64(0)
    while posted >= 0:
        if posted > helped:
            _take_pieces(program[(posted - 1) % len(program)], board[posted - 1])
            helped = posted
        posted = _count(board[-1], 0, 0)


@inlined
def _count(counters: Int[np.ndarray, " 2"], which: int, more: int) -> int:
    """Add to a counter that threads share, and return what it held."""
    return fetch_and_add(np.int64(counters.ctypes.data) + 8 * which, more)


@inlined
def _work(instruction: Int[np.ndarray, "5 4"]) -> int:
    return instruction[0, 1] * instruction[0, 2] * instruction[0, 3] * instruction[4, 3]


@helper
def _take_pieces(instruction: Int[np.ndarray, "5 4"], counters: Int[np.ndarray, " 2"]) -> int:
    """Compute blocks of rows until none is left to take. Returns how many there are in all."""
    rows = instruction[0, 2]
    blocks = (rows + PIECE - 1) // PIECE
    piece = _count(counters, TAKEN, 1)
    while piece < instruction[0, 1] * blocks:
        first = piece % blocks * PIECE
        _matmul(instruction, piece // blocks, first, min(first + PIECE, rows))
        _count(counters, DONE, 1)
        piece = _count(counters, TAKEN, 1)
    return instruction[0, 1] * blocks


@inlined
def _corner(instruction: Any, operand: int, batch: int, row: int, column: int) -> Any:
    at = instruction[operand]
    return at[0] + batch * at[1] + row * at[2] + column * at[3], at[2], at[3]


@numba.njit(**SUMMING)
def _move(instruction: Int[np.ndarray, "5 4"]) -> None:
    copy, length = instruction[0, 0] == Op.COPY.value, instruction[0, 3]
    out_step, step = instruction[1, 3] // 4, instruction[2, 3] // 4
    rows = instruction[0, 2]
    crossed = out_step == 1 and instruction[2, 2] == 4 and rows % LANES + length % LANES == 0
    # The compiler's loops take longer to set up than a short row takes.
    is_narrow = copy and out_step == step == 1 and 4 <= length < 32
    for batch in range(instruction[0, 1]):
        if copy and crossed:
            for row in range(0, rows, LANES):
                for column in range(0, length, LANES):
                    target = _corner(instruction, 1, batch, row, column)
                    origin = _corner(instruction, 2, batch, row, column)
                    transpose_tile(target[0], target[1], origin[0], origin[2])
            continue
        if is_narrow:
            for row in range(rows):
                to = _corner(instruction, 1, batch, row, 0)[0]
                start = _corner(instruction, 2, batch, row, 0)[0]
                for column in range(0, length, 4):
                    offset = 4 * min(column, length - 4)
                    copy_four(to + offset, start + offset)
            continue
        for row in range(rows):
            out = floats_at(_corner(instruction, 1, batch, row, 0)[0])
            source = floats_at(_corner(instruction, 2, batch, row, 0)[0])
            # The common strides get loops of their own, which the compiler then vectorises.
            if copy and out_step == 1 and step == 1:
                for i in range(length):
                    out[i] = source[i]
            elif copy and out_step == 1 and step == 0:
                value = source[0]
                for i in range(length):
                    out[i] = value
            elif copy:
                for i in range(length):
                    out[i * out_step] = source[i * step]
            elif out_step == 1 and step == 1:
                for i in range(length):
                    out[i] += source[i]
            elif out_step == 0:
                total = ZERO
                for i in range(length):
                    total += source[i * step]
                out[0] += total
            else:
                for i in range(length):
                    out[i * out_step] += source[i * step]


@inlined
def _paired(first: np.float32, second: np.float32) -> np.float32:
    low, high = np.float32(first).view(np.uint32), np.float32(second).view(np.uint32)
    return np.uint32(np.uint32(low + 0x8000) >> 16 | (high + 0x8000) & 0xFFFF0000).view(np.float32)


@helper
def _pair(instruction: Int[np.ndarray, "5 4"]) -> None:
    """Of neighbours in a row, or else of two rows."""
    length, along = instruction[0, 3], instruction[2, 3] == 8
    for batch in range(instruction[0, 1]):
        for row in range(instruction[0, 2]):
            out = floats_at(_corner(instruction, 1, batch, row, 0)[0])
            first = floats_at(_corner(instruction, 2, batch, row, 0)[0])
            second = floats_at(_corner(instruction, 3, batch, row, 0)[0])
            if along:
                for i in range(length):
                    out[i] = _paired(first[2 * i], first[2 * i + 1])
            else:
                for i in range(length):
                    out[i] = _paired(first[i], second[i])


@helper
def _matmul(instruction: Int[np.ndarray, "5 4"], batch: int, first: int, stop: int) -> None:
    # The inner size rides in the bias's column stride, which is otherwise always one float.
    inner, columns, column = instruction[4, 3], instruction[0, 3], 0
    while column < columns:
        wide = columns - column >= SPAN * LANES
        for row in range(first, stop, 4 if wide else 8):
            extent = stop - row, inner, columns - column
            out = _corner(instruction, 1, batch, row, column)
            a = _corner(instruction, 2, batch, row, 0)
            b = _corner(instruction, 3, batch, 0, column)
            address, stride, _ = _corner(instruction, 4, batch, row, 0)
            if instruction[0, 0] == Op.PAIRED_MATMUL.value:
                _paired_tile(extent, out, a, b, (address + 4 * column, stride, stride))
            elif wide:
                _wide_tile(extent, out, a, b, (address + 4 * column, stride, stride))
            else:
                _narrow_tile(extent, out, a, b, (address + 4 * column, stride, stride))
        column += SPAN * LANES if wide else LANES


@inlined
def _silu_and_slope(x: np.float32) -> tuple[np.float32, np.float32]:
    gate = ONE / (ONE + exp(-x))
    return x * gate, gate + x * gate * (ONE - gate)


@helper
def _maps(program: Code, first: int, stop: int) -> None:
    for start in range(0, program[first, 0, 3], CHUNK):
        for index in range(first, stop):
            _map(program[index], start)


@inlined
def _map(instruction: Int[np.ndarray, "5 4"], start: int) -> None:
    op, size = instruction[0, 0], min(CHUNK, instruction[0, 3] - start)
    out = floats_at(instruction[1, 0] + start * instruction[1, 3])
    a = floats_at(instruction[2, 0] + start * instruction[2, 3])
    b = floats_at(instruction[3, 0] + start * instruction[3, 3])
    c = floats_at(instruction[4, 0] + start * instruction[4, 3])
    if op == Op.ADD.value:
        for i in range(size):
            out[i] = a[i] + b[i]
    elif op == Op.MUL.value:
        for i in range(size):
            out[i] = a[i] * b[i]
    elif op == Op.DIV.value:
        for i in range(size):
            out[i] = a[i] / b[i]
    elif op == Op.MUL_ADD.value:
        for i in range(size):
            out[i] = a[i] * b[i] + c[i]
    elif op == Op.LERP.value:
        for i in range(size):
            out[i] = a[i] + c[i] * (b[i] - a[i])
    elif op == Op.MAX.value:  # like PyTorch, MAX and MIN pass a NaN on
        for i in range(size):
            out[i] = a[i] if (a[i] > b[i]) | (a[i] != a[i]) else b[i]
    elif op == Op.MIN.value:
        for i in range(size):
            out[i] = a[i] if (a[i] < b[i]) | (a[i] != a[i]) else b[i]
    elif op == Op.GREATER.value:
        for i in range(size):
            out[i] = ONE if a[i] > b[i] else ZERO
    elif op == Op.AT_LEAST.value:
        for i in range(size):
            out[i] = ONE if a[i] >= b[i] else ZERO
    elif op == Op.EQUAL.value:
        for i in range(size):
            out[i] = ONE if a[i] == b[i] else ZERO
    elif op == Op.WHERE.value:
        for i in range(size):
            yes, no = b[i], c[i]
            out[i] = yes if a[i] != ZERO else no
    elif op == Op.ABS.value:
        for i in range(size):
            out[i] = abs(a[i])
    elif op == Op.SQRT.value:
        for i in range(size):
            out[i] = math.sqrt(a[i])
    elif op == Op.EXP.value:
        for i in range(size):
            out[i] = exp(a[i])
    elif op == Op.LOG.value:
        for i in range(size):
            out[i] = math.log(a[i])
    elif op == Op.SIN.value:
        for i in range(size):
            out[i] = math.sin(a[i])
    elif op == Op.COS.value:
        for i in range(size):
            out[i] = math.cos(a[i])
    elif op == Op.ERF.value:
        for i in range(size):
            out[i] = math.erf(a[i])
    elif op == Op.TANH.value:
        for i in range(size):
            out[i] = tanh(a[i])
    elif op == Op.SIGMOID.value:
        for i in range(size):
            out[i] = ONE / (ONE + exp(-a[i]))
    elif op == Op.SILU.value:
        for i in range(size):
            out[i] = a[i] / (ONE + exp(-a[i]))
    elif op == Op.SILU_BACKWARD.value:
        for i in range(size):
            out[i] = a[i] * _silu_and_slope(b[i])[1]
    elif op == Op.SILU_AND_SLOPE.value:
        for i in range(size):
            out[i], a[i] = _silu_and_slope(b[i])
