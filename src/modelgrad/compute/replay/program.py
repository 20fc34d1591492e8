"""A program under construction: instructions over strided views."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from modelgrad.compute.replay.kernels import CHUNK, Op
from modelgrad.compute.replay.simd import LANES

Sizes = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Buffer:
    """Float32 memory: a tensor's that outlives the program, or else scratch space."""

    size: int
    memory: Tensor | None = None
    # Rearranged copies of this buffer, good until it is next written.
    copies: dict[tuple, View] = field(default_factory=dict)


class View(NamedTuple):
    buffer: Buffer
    offset: int
    shape: Sizes
    strides: Sizes

    def tensor(self) -> Tensor:
        assert self.buffer.memory is not None
        start = self.buffer.memory.storage_offset() + self.offset
        return self.buffer.memory.as_strided(self.shape, self.strides, int(start))

    def expand(self, shape: Sizes) -> View:
        if shape == self.shape:
            return self
        return View(self.buffer, self.offset, shape, _broadcast(self.shape, self.strides, shape))

    def narrow(self, axis: int, start: int, length: int) -> View:
        shape = tuple(length if each == axis else size for each, size in enumerate(self.shape))
        return View(self.buffer, self.offset + start * self.strides[axis], shape, self.strides)


class Instruction(NamedTuple):
    """An operation of the kernels, or a function that makes a call back into PyTorch."""

    op: Op | Callable[[], Callable[[], None]]
    outputs: Sequence[View]
    inputs: Sequence[View]
    # Whether it runs even if nothing reads its outputs, as a call whose gradient is needed must.
    kept: bool = False


class Program:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._constants: dict[float, Buffer] = {}

    def emit(self, instruction: Instruction) -> None:
        for view in instruction.outputs:
            view.buffer.copies.clear()
        self.instructions.append(instruction)

    def constant(self, value: float) -> View:
        if value not in self._constants:
            memory = torch.from_numpy(np.full(CHUNK, value, np.float32))
            self._constants[value] = Buffer(CHUNK, memory)
        return View(self._constants[value], 0, (), ())

    def scratch(self, shape: Sizes, strides: Sizes | None = None) -> View:
        return View(Buffer(math.prod(shape)), 0, shape, strides or _row_major(shape))

    def copy(self, out: View, source: View, op: Op = Op.COPY) -> None:
        """Copy, or with ACCUMULATE add, where a stride of 0 in `out` sums over that axis."""
        if not math.prod(out.shape):
            return
        source = source.expand(out.shape)
        shape, out_strides, strides = _loops(out.shape, out.strides, source.strides)
        out = View(out.buffer, out.offset, shape[-3:], out_strides[-3:])
        source = View(source.buffer, source.offset, shape[-3:], strides[-3:])
        if len(shape) == 3:
            self.emit(Instruction(op, [out], [source]))
            return
        for index in np.ndindex(shape[:-3]):
            target = out._replace(offset=out.offset + int(np.dot(index, out_strides[:-3])))
            origin = source._replace(offset=source.offset + int(np.dot(index, strides[:-3])))
            self.emit(Instruction(op, [target], [origin]))

    def arranged(self, view: View, shape: Sizes, strides: Sizes) -> View:
        """The view broadcast to `shape` and laid out with these gapless strides."""
        view = view.expand(shape)
        if view.strides == strides or _same_layout(shape, view.strides, strides):
            return view
        key = (view.offset, shape, view.strides, strides)
        if key not in view.buffer.copies:
            view.buffer.copies[key] = self.scratch(shape, strides)
            self.copy(view.buffer.copies[key], view)
        return view.buffer.copies[key]

    def map(self, op: Op, out: View, inputs: Sequence[View]) -> None:
        # Overlapping buffers would keep the kernel's loop from running vectorised.
        if not _gapless(out.shape, out.strides) or any(v.buffer is out.buffer for v in inputs):
            result = self.scratch(out.shape)
            self.map(op, result, inputs)
            self.copy(out, result)
            return
        shape = (1, 1, math.prod(out.shape))
        flat = [View(out.buffer, out.offset, shape, (0, 0, 1))]
        for view in inputs:
            if view.shape and any(view.strides):
                view, step = self.arranged(view, out.shape, out.strides), 1
            elif view.buffer in self._constants.values():
                step = 0
            else:
                view, step = self.arranged(view._replace(shape=(), strides=()), (CHUNK,), (1,)), 0
            flat.append(View(view.buffer, view.offset, shape, (0, 0, step)))
        self.emit(Instruction(op, flat[:1], flat[1:]))

    def matmul(self, out: View, a: View, b: View, bias: View | None = None) -> None:
        if bias is None:
            bias = self.arranged(self.constant(0.0), out.shape[-1:], (1,))
        bias = bias.expand(out.shape)
        if math.prod(b.shape) == 1:
            self.map(Op.MUL_ADD, out, [a, b._replace(shape=(), strides=()), bias])
            return
        b, bias = (
            view
            if view.strides[-1] == 1
            else self.arranged(view, view.shape, _row_major(view.shape))
            for view in (b, bias)
        )
        out, a, b, bias = (view.expand((1, *view.shape)[-3:]) for view in (out, a, b, bias))
        self.emit(Instruction(Op.MATMUL, [out], [a, b, bias]))

    def needed(self) -> list[Instruction]:
        """The instructions whose results reach memory that outlives the program."""
        read: set[Buffer] = set()
        kept = []
        for instruction in reversed(self.instructions):
            written = [view.buffer for view in instruction.outputs]
            if instruction.kept or any(b.memory is not None or b in read for b in written):
                read.update([each.buffer for each in instruction.inputs])
                kept.append(instruction)
        return kept[::-1]


_remembered = lru_cache(maxsize=4096)


@_remembered
def _row_major(shape: Sizes) -> Sizes:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@_remembered
def _broadcast(shape: Sizes, strides: Sizes, target: Sizes) -> Sizes:
    kept = (stride * (size != 1) for size, stride in zip(shape, strides, strict=True))
    return (*(0,) * (len(target) - len(shape)), *kept)


@_remembered
def _same_layout(shape: Sizes, first: Sizes, second: Sizes) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


@_remembered
def _gapless(shape: Sizes, strides: Sizes) -> bool:
    sizes, steps, _ = _loops(shape, strides, strides)
    return sizes[-1] == math.prod(shape) and (steps[-1] == 1 or sizes[-1] == 1)


@_remembered
def _loops(shape: Sizes, out_strides: Sizes, strides: Sizes) -> tuple[Sizes, ...]:
    """Sizes and both strides of at least three nested loops, as few and as long as can be."""
    axes = sorted(zip(shape, out_strides, strides, strict=True), key=lambda a: (a[1] or a[2], a[2]))
    loops: list[tuple[int, int, int]] = []  # innermost first
    for size, out_stride, stride in (axis for axis in axes if axis[0] != 1):
        length, out_step, step = loops[-1] if loops else (0, -1, -1)
        if length and (out_stride, stride) == (length * out_step, length * step):
            loops[-1] = (length * size, out_step, step)
        else:
            loops.append((size, out_stride, stride))
    loops.sort(key=lambda loop: loop[0] < LANES or max(loop[1:]) > 1)
    if loops and loops[0][0] < LANES:
        loops.sort(reverse=True)
    loops += [(1, 0, 0)] * (3 - len(loops))
    return tuple(zip(*reversed(loops), strict=True))
