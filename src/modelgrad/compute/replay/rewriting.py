"""Rewrites of a program that suit a CPU: less traffic with memory, and shorter numbers."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, product
from operator import not_

from modelgrad.compute.replay.kernels import CHUNK, Op
from modelgrad.compute.replay.program import Buffer, Instruction, View
from modelgrad.compute.replay.simd import LANES, SPAN

# Shorter maps stay in the nearest cache without help.
WORTH_FUSING = 8 * CHUNK
# The least sides of a product, in rising order, that repay the rounding of its factors.
WORTH_PAIRING = 16, 128, 128

# One instruction, or several maps that are fused.
Step = list[Instruction]


def buffers(step: Step) -> set[Buffer]:
    return {view.buffer for each in step for view in (*each.outputs, *each.inputs)}


def hoisted(body: Sequence[Instruction], moving: Iterable[Buffer]) -> tuple[Step, Step]:
    """What a loop need do only once, such as turning its weights round, and the rest."""
    varying, count = set(moving), -1
    while count < (count := len(varying)):
        read: set[Buffer] = set()
        for _, outputs, inputs, _ in body:
            sources = {view.buffer for view in inputs}
            for out in (view.buffer for view in outputs):
                if out.memory is not None or out in read or not varying.isdisjoint(sources):
                    varying.add(out)
            read |= sources
    steady = [bool(each.outputs) and each.outputs[0].buffer not in varying for each in body]
    return list(compress(body, steady)), list(compress(body, map(not_, steady)))


def with_slopes(instructions: Iterable[Instruction]) -> list[Instruction]:
    """A SiLU whose gradient is needed leaves its slope behind, which spares a second exp."""
    rewritten: list[Instruction] = []
    silus: dict[Buffer, dict[View, int]] = defaultdict(dict)
    for instruction in instructions:
        op, outputs, inputs, _ = instruction
        if op is Op.SILU:
            silus[inputs[0].buffer][inputs[0]] = len(rewritten)
        elif op is Op.SILU_BACKWARD and inputs[1] in silus[inputs[1].buffer]:
            silu = rewritten[place := silus[inputs[1].buffer].pop(inputs[1])]
            slope = View(Buffer(outputs[0].shape[2]), 0, outputs[0].shape, (0, 0, 1))
            rewritten[place] = Instruction(Op.SILU_AND_SLOPE, [*silu.outputs, slope], silu.inputs)
            instruction = Instruction(Op.MUL, outputs, [inputs[0], slope])
        for view in outputs:
            silus.pop(view.buffer, None)
        rewritten.append(instruction)
    return rewritten


def paired(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """With each large product in bfloat16. A factor is rounded once until it is next written."""
    rounded: dict[Buffer, dict[View, View]] = defaultdict(dict)
    for instruction in instructions:
        if instruction.op is Op.MATMUL and _is_worth_pairing(*instruction.inputs[:2]):
            a, b, bias = instruction.inputs
            for factor in (a, _transposed(b)):
                if factor not in rounded[factor.buffer]:
                    rounded[factor.buffer][factor], pairing = _pairs_of(factor)
                    yield pairing
            a, b = rounded[a.buffer][a], _transposed(rounded[b.buffer][_transposed(b)])
            instruction = Instruction(Op.PAIRED_MATMUL, instruction.outputs, [a, b, bias])
        for view in instruction.outputs:
            rounded.pop(view.buffer, None)
        yield instruction


def _is_worth_pairing(a: View, b: View) -> bool:
    (_, rows, inner), columns = a.shape, b.shape[2]
    sides = zip(sorted((rows, inner, columns)), WORTH_PAIRING, strict=True)
    tiles = inner % 2 == columns % (SPAN * LANES) == 0 and 1 in a.strides[1:]
    return tiles and all(side >= least for side, least in sides)


def _pairs_of(view: View) -> tuple[View, Instruction]:
    """Neighbours along the last axis in one place, laid out as the view is."""
    (batches, rows, inner), (*outer, step) = view.shape, view.strides
    shape = batches, rows, inner // 2
    halves = [View(view.buffer, view.offset + k * step, shape, (*outer, 2 * step)) for k in (0, 1)]
    strides = rows * shape[2], *((shape[2], 1) if step == 1 else (1, rows))
    out = View(Buffer(math.prod(shape)), 0, shape, strides)
    views = [each if step == 1 else _transposed(each) for each in (out, *halves)]
    return out, Instruction(Op.PAIR, views[:1], views[1:])


def _transposed(view: View) -> View:
    (batches, rows, columns), (batch, row, column) = view.shape, view.strides
    return View(view.buffer, view.offset, (batches, columns, rows), (batch, column, row))


def fused(instructions: Iterable[Instruction], one: View) -> list[Step]:
    """Long maps that follow each other become one step, and what has no part in it goes first."""
    steps: list[Step] = []
    maps: Step = []
    for instruction in instructions:
        as_map = _as_long_map(instruction, one)
        if maps and as_map and all(_in_step(as_map, other) for other in maps):
            maps.append(as_map)
            continue
        if maps and (as_map or not _is_small(instruction) or _touches(instruction, maps)):
            steps.append(maps)
            maps = []
        if as_map:
            maps = [as_map]
        else:
            steps.append([instruction])
    return _with_short_buffers([*steps, maps] if maps else steps)


def _as_long_map(instruction: Instruction, one: View) -> Instruction | None:
    op, outputs, inputs, _ = instruction
    if not isinstance(op, Op) or outputs[0].shape[2] < WORTH_FUSING:
        return None
    out, source = outputs[0], inputs[0]
    if op is Op.COPY and out.shape[:2] == (1, 1) and out.strides[2] == source.strides[2] == 1:
        return Instruction(Op.MUL, outputs, [source, one.expand(out.shape)])
    return instruction if op > Op.MATMUL else None


def _is_small(instruction: Instruction) -> bool:
    return isinstance(instruction.op, Op) and math.prod(instruction.outputs[0].shape) <= CHUNK


def _shared(first: Instruction, second: Instruction) -> Iterator[tuple[View, View]]:
    """Each view that one writes, with each of the other's views of that buffer."""
    for writer, other in ((first, second), (second, first)):
        for out, view in product(writer.outputs, (*other.outputs, *other.inputs)):
            if view.buffer is out.buffer:
                yield out, view


def _touches(instruction: Instruction, maps: Step) -> bool:
    return any(pair for other in maps for pair in _shared(instruction, other))


def _in_step(first: Instruction, second: Instruction) -> bool:
    """Whether each chunk of one depends on no other chunk of the other."""
    return first.outputs[0].shape == second.outputs[0].shape and all(
        (a.offset, a.strides[2]) == (b.offset, b.strides[2]) for a, b in _shared(first, second)
    )


def _with_short_buffers(steps: Sequence[Step]) -> list[Step]:
    """What only one fused step uses needs room for one chunk."""

    def shortened(step: Step) -> Step:
        own = (each for each in buffers(step) if each.memory is None and uses[each] == 1)
        written = Counter(view.buffer for each in step for view in each.outputs)
        short = {each: Buffer(CHUNK) for each in own if written[each] == 1}

        def moved(views: Sequence[View]) -> list[View]:
            return [
                View(short[v.buffer], 0, v.shape, (0, 0, 0)) if v.buffer in short else v
                for v in views
            ]

        return [Instruction(op, moved(outputs), moved(inputs)) for op, outputs, inputs, _ in step]

    uses = Counter(buffer for step in steps for buffer in buffers(step))
    return [shortened(step) if len(step) > 1 else step for step in steps]
