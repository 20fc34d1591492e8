"""A recorded function, boiled down to few statements over little memory.

What depends on no input is worked out now, a result that is used once becomes part of its user's
expression, and the results that remain share one scratch array.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from modelgrad.compute.replay.kernels import Op
from modelgrad.compute.replay.linking import link
from modelgrad.compute.replay.program import Buffer, Instruction, View
from modelgrad.compute.replay.recorder import Recorder, record


class Formula(NamedTuple):
    op: Op
    operands: Sequence["Formula | View"]


class Statement(NamedTuple):
    """For each index of the three loops in `out.shape`, `out` takes the formula's value."""

    out: View
    formula: Formula


class Routine(NamedTuple):
    statements: list[Statement]
    # The array, and the offset in it, of each buffer that varies. Any other holds constants.
    places: dict[Buffer, tuple[str, int]]
    scratch_size: int


def lower(
    function: Callable[..., Sequence[Tensor]], inputs: dict[str, int], outputs: Sequence[str]
) -> Routine:
    """Record a function of one row of each input. An output may take an input's name."""
    arguments = [torch.zeros(1, size) for size in inputs.values()]
    with torch.no_grad():
        results, program = record(function, arguments, Recorder())
    if program is None:
        raise NotImplementedError("This policy's operations depend on the values that it reads.")
    instructions = program.needed()
    buffers = {view.buffer for each in instructions for view in (*each.outputs, *each.inputs)}
    tensors = zip([*arguments, *results], [*inputs, *outputs], strict=True)
    names = {tensor.data_ptr(): name for tensor, name in tensors}
    places = {
        buffer: (names[buffer.memory.data_ptr()], 0)
        for buffer in buffers
        if buffer.memory is not None and buffer.memory.data_ptr() in names
    }
    # With memory of its own for every buffer, one run leaves each constant in place.
    for buffer in buffers:
        if buffer.memory is None:
            buffer.memory = torch.zeros(buffer.size)
    link(program)()
    statements = _fuse(_varying(instructions, set(places)), set(places))
    return Routine(statements, places, _allocate(statements, places))


def views(formula: Formula | View) -> list[View]:
    if isinstance(formula, View):
        return [formula]
    return [view for operand in formula.operands for view in views(operand)]


def _varying(instructions: list[Instruction], varying: set[Buffer]) -> list[Statement]:
    """The instructions that write to a buffer which depends on the inputs, or is overwritten."""
    read: set[Buffer] = set()
    for _, outputs, inputs, _ in instructions:
        sources = {view.buffer for view in inputs}
        read |= sources
        varying.update(v.buffer for v in outputs if sources & varying or v.buffer in read)
    statements = []
    for op, outputs, inputs, _ in instructions:
        if any(view.buffer in varying for view in outputs):
            if not isinstance(op, Op):
                raise NotImplementedError("This policy uses an operation that has no C form.")
            statements.append(Statement(outputs[0], Formula(op, inputs)))
    return statements


def _fuse(statements: list[Statement], outside: set[Buffer]) -> list[Statement]:
    writes = Counter(each.out.buffer for each in statements)
    last_write = {each.out.buffer: index for index, each in enumerate(statements)}
    readers: dict[Buffer, list[tuple[View, Statement]]] = {buffer: [] for buffer in writes}
    for each in statements:
        for view in views(each.formula):
            readers.get(view.buffer, []).append((view, each))
    # A buffer that only repeats one number, and a formula that its one reader takes in.
    repeats: dict[Buffer, View] = {}
    absorbed: dict[Buffer, Formula] = {}

    def resolve(view: View) -> Formula | View:
        if view.buffer in repeats:
            return repeats[view.buffer]._replace(shape=view.shape)
        return absorbed.get(view.buffer, view)

    fused = []
    for index, (out, (op, operands)) in enumerate(statements):
        formula = Formula(op, [resolve(view) for view in operands if isinstance(view, View)])
        buffer, source = out.buffer, formula.operands[0]
        # Outputs are written last and may overwrite an input, so nothing moves into those copies.
        movable = (
            writes[buffer] == 1
            and _is_whole(out)
            and buffer not in outside
            and all(reader.out.buffer not in outside for _, reader in readers[buffer])
            and all(last_write.get(view.buffer, -1) < index for view in views(formula))
        )
        if movable and op is Op.COPY and isinstance(source, View) and not any(source.strides):
            repeats[buffer] = source
        elif movable and op not in (Op.MATMUL, Op.ACCUMULATE) and _is_read_once(readers[buffer]):
            absorbed[buffer] = formula
        else:
            fused.append(Statement(out, formula))
    return fused


def _is_whole(view: View) -> bool:
    """Whether the innermost loop alone goes through the whole buffer, in order."""
    size = view.buffer.size
    return view.shape == (1, 1, size) and (size == 1 or view.strides[2] == 1)


def _is_read_once(readers: list[tuple[View, Statement]]) -> bool:
    return len(readers) == 1 and _is_whole(readers[0][0]) and readers[0][1].formula.op != Op.MATMUL


def _allocate(statements: list[Statement], places: dict[Buffer, tuple[str, int]]) -> int:
    """Give each result the lowest free stretch of `w`, and return the size that this takes."""
    last_use = {
        view.buffer: index
        for index, (out, formula) in enumerate(statements)
        for view in (out, *views(formula))
    }
    live: dict[Buffer, int] = {}
    size = 0
    for index, (out, _) in enumerate(statements):
        if out.buffer not in places:
            live = {buffer: start for buffer, start in live.items() if last_use[buffer] >= index}
            offset = 0
            for buffer in sorted(live, key=live.__getitem__):
                if offset + out.buffer.size > live[buffer]:
                    offset = live[buffer] + buffer.size
            live[out.buffer], places[out.buffer] = offset, ("w", offset)
            size = max(size, offset + out.buffer.size)
    return size
