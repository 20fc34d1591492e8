"""A loop through time, which a CPU records for one step only."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from modelgrad.compute.capture import RECORDER, engine
from modelgrad.compute.runtime import EAGER, Function

# Outside a recording, fewer steps are done before one of them has been recorded.
WORTH_RECORDING = 40


def scan(
    step: Function, carries: Sequence[Tensor], inputs: Sequence[Tensor], weights: Iterable[Tensor]
) -> Sequence[Tensor]:
    """`step` takes the carries and one row of each input, and gives the next carries, then any
    outputs. The result is each of those over time, and the carries begin with the given ones.

    The step must change nothing in place. Gradients reach the carries and the `weights` alone.
    """
    recorder = RECORDER.get()
    pays = recorder or len(inputs[0]) >= WORTH_RECORDING
    if pays and inputs[0].is_cpu and not EAGER.get() and (module := engine()):
        from modelgrad.compute.replay.loops import Loop

        learned = [each for each in weights if each.requires_grad and torch.is_grad_enabled()]
        with suppress(module.Unrecordable):
            with recorder.paused() if recorder else nullcontext():
                loop = Loop(step, carries, inputs, learned, recorder)
            for slot, value in zip(loop.inputs, inputs, strict=True):
                slot.copy_(value)
            return _Scan.apply(loop, recorder, *carries, *learned)
    series: list[Sequence[Tensor]] = []
    now = carries
    for rows in zip(*inputs, strict=True):
        series.append(step(*now, *rows))
        now = series[-1][: len(carries)]
    columns = enumerate(zip(*series, strict=True))
    return [torch.stack([*carries[place : place + 1], *column]) for place, column in columns]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Any, recorder: Any, *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.loop, ctx.carries = loop, len(operands) - len(loop.totals)
        ctx.run = recorder.run if recorder else lambda program, _: program()
        for result, first in zip(loop.results, operands[: ctx.carries], strict=False):
            result[0].copy_(first)
        ctx.run(loop.forward, loop.results)
        return tuple(each.detach() for each in loop.results)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        loop = ctx.loop
        for slot, slope in zip(loop.slopes, slopes, strict=True):
            slot.copy_(slope)
        for total in loop.totals:
            total.zero_()
        ctx.run(loop.backward, [*loop.slopes, *loop.totals])
        return None, None, *(each[0] for each in loop.slopes[: ctx.carries]), *loop.totals
