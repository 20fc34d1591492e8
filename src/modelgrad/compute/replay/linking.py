"""From a recorded program to a function that runs it on the CPU."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from modelgrad.compute.replay import kernels
from modelgrad.compute.replay.kernels import Code, Op
from modelgrad.compute.replay.program import Buffer, Instruction, Program
from modelgrad.compute.replay.rewriting import Step, buffers, fused, hoisted, paired, with_slopes
from modelgrad.compute.replay.simd import HAS_PAIRS
from modelgrad.compute.runtime import spare_threads

# Multiplications that make up for starting a thread.
WORK_PER_THREAD = 2**27
# Divides the parts of a loop. Nothing is moved across it.
_BORDER = Instruction(lambda: lambda: None, [], [], kept=True)


def link(program: Program, rough: bool = False) -> Callable[[], None]:
    """If `rough`, the factors of large products may be rounded to bfloat16."""
    steps = fused(_rewritten(program, rough), program.constant(1.0))
    _allocate(steps)
    calls: list[Callable[[], None]] = []
    for native, group in groupby(steps, lambda step: isinstance(step[0].op, Op)):
        if native:
            calls.append(_runner(_encode(group)))
        else:
            calls.extend(each.op() for (each,) in group if callable(each.op))
    return _in_turn(calls, steps)


def link_loop(
    program: Program, turn: int, paces: Mapping[Buffer, int], times: int, rough: bool
) -> list[Callable[[], None]]:
    """The instructions before the `turn` run for each time in order, and the others in reverse.

    Each buffer in `paces` moves on by so many numbers from one time to the next.
    """
    program.instructions.insert(turn, _BORDER)
    once, each_time = hoisted(_rewritten(program, rough), paces)
    steps = fused([*once, _BORDER, *each_time], program.constant(1.0))
    first, second = (index for index, step in enumerate(steps) if step[0] is _BORDER)
    parts = steps[:first], steps[first + 1 : second], steps[second + 1 :]
    before, onward, back = ({b for step in part for b in buffers(step)} for part in parts)
    paces = dict(paces)
    for buffer in (before & (onward | back)) | (onward & back):
        if buffer.memory is None:
            if buffer not in before:  # the way back needs each time's own
                paces[buffer] = buffer.size
            buffer.memory = torch.empty(
                buffer.size * (1 if buffer in before else times), dtype=torch.float32
            )
    _allocate(steps)

    def repeating(part: Sequence[Step], first: int, way: int) -> Callable[[], None]:
        now, later = _encode(part), _encode(part, paces)
        return _runner(now + first * (later - now), way * (later - now), times)

    forward = _runner(_encode(parts[0])), repeating(parts[1], 0, 1)
    return [_in_turn(forward, steps), _in_turn([repeating(parts[2], times - 1, -1)], steps)]


def _rewritten(program: Program, rough: bool) -> list[Instruction]:
    needed = with_slopes(program.needed())
    return list(paired(needed)) if rough and HAS_PAIRS else needed


def _in_turn(calls: Sequence[Callable[[], None]], steps: Sequence[Step]) -> Callable[[], None]:
    # The calls hold bare addresses, so the steps that own the memory must live as long.
    def run(_owners: Sequence[Step] = steps) -> None:
        for call in calls:
            call()

    return run


def _runner(code: Code, paces: Code | None = None, times: int = 1) -> Callable[[], None]:
    products = code[np.isin(code[:, 0, 0], (Op.MATMUL, Op.PAIRED_MATMUL))]
    work = products[:, 0, 1:].prod(1) * products[:, 4, 3]
    shared = times * work[work >= kernels.WORTH_SHARING].sum()
    alone = partial(kernels.run, code, code if paces is None else paces, times)
    if not (assistants := min(spare_threads(), shared // WORK_PER_THREAD)):
        return partial(alone, np.zeros((0, 2), np.int64))

    def run() -> None:
        board = np.zeros((times * len(code) + 1, 2), np.int64)
        try:
            for _ in range(assistants):
                threading.Thread(target=kernels.assist, args=(code, board), daemon=True).start()
            alone(board)
        finally:
            board[-1] = -1

    return run


def _allocate(steps: Sequence[Step]) -> None:
    """Hand memory on as soon as a buffer is done with, so that the program stays in the cache."""
    used = list(map(buffers, steps))
    last_use = {b: index for index, needed in enumerate(used) for b in needed if b.memory is None}
    free: dict[int, list[Tensor | None]] = defaultdict(list)
    for index, needed in enumerate(used):
        for buffer in needed:
            if buffer.memory is None:
                spare = free[buffer.size]
                buffer.memory = (
                    spare.pop() if spare else torch.empty(buffer.size, dtype=torch.float32)
                )
        for buffer in needed:
            if last_use.get(buffer) == index:
                del last_use[buffer]
                free[buffer.size].append(buffer.memory)


def _encode(steps: Iterable[Step], shifts: Mapping[Buffer, int] | None = None) -> Code:
    numbers: list[int] = []
    for step in steps:
        if len(step) > 1:
            numbers += (Op.FUSED, len(step), *[0] * 18)
        for op, outputs, inputs, _ in step:
            numbers += (int(op), *outputs[0].shape)  # type: ignore[arg-type]
            for buffer, offset, _, (batch, row, column) in (*outputs, *inputs):
                assert buffer.memory is not None
                offset += shifts.get(buffer, 0) if shifts else 0
                numbers += (buffer.memory.data_ptr() + 4 * offset, 4 * batch, 4 * row, 4 * column)
            numbers += (0, 0, 0, 0) * (4 - len(outputs) - len(inputs))
            if op is Op.MATMUL or op is Op.PAIRED_MATMUL:
                numbers[-1] = inputs[0].shape[2]
    return np.array(numbers, np.int64).reshape(-1, 5, 4)
