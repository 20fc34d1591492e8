"""One recorded step, repeated: recording then costs the same however long a rollout is."""

from collections.abc import Sequence

import torch
from torch import Tensor

from modelgrad.compute.replay.kernels import Op
from modelgrad.compute.replay.linking import link_loop
from modelgrad.compute.replay.recorder import Recorder, Unrecordable
from modelgrad.compute.runtime import Function


class Loop:
    """`forward` fills the `results` from their first rows and the `inputs`. `backward` then carries
    the `slopes` of the results back to those first rows, and adds to the `totals` of the weights.

    The first results are the carries, which have one row more than there are steps.
    """

    def __init__(
        self,
        step: Function,
        carries: Sequence[Tensor],
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        outer: Recorder | None,
    ) -> None:
        steps, count, recorder = len(inputs[0]), len(carries), Recorder()
        self.results = [each.new_zeros(steps + 1, *each.shape) for each in carries]
        self.inputs = [each.new_zeros(each.shape) for each in inputs]
        now = [each[0].requires_grad_(bool(weights)) for each in self.results]
        with recorder:
            made = step(*now, *(each[0] for each in self.inputs))
        self.results += [each.new_zeros(steps, *each.shape) for each in made[count:]]
        self.slopes = [torch.zeros_like(each) for each in self.results if weights]
        self.totals = [torch.zeros_like(each) for each in weights]

        def write(target: Tensor, source: Tensor | None, op: Op) -> None:
            if source is not None and source.numel():
                recorder.program.copy(recorder.view(target), recorder.view(source), op)

        for place, (result, value) in enumerate(zip(self.results, made, strict=True)):
            write(result[int(place < count)], value, Op.COPY)
        turn = len(recorder.program.instructions)
        if weights:
            slopes = [each[int(place < count)] for place, each in enumerate(self.slopes)]
            with recorder:
                # Given slopes for its outputs, `grad` would take a second to import SymPy.
                total = torch.stack([(a * b).sum() for a, b in zip(made, slopes, strict=True)])
                found = torch.autograd.grad(total.sum(), [*now, *weights], allow_unused=True)
            targets = [*(each[0] for each in self.slopes[:count]), *self.totals]
            for target, slope in zip(targets, found, strict=True):
                write(target, slope, Op.ACCUMULATE)
        if recorder.obstacle or not all(
            isinstance(each.op, Op) for each in recorder.program.instructions
        ):
            raise Unrecordable("a step that needs PyTorch")
        if outer and outer.made_any_of(recorder):
            raise Unrecordable("a step that reads what only the outer program holds")
        series = (*self.results, *self.inputs, *self.slopes)
        paces = {recorder.view(each).buffer: each[0].numel() for each in series}
        self.forward, self.backward = link_loop(
            recorder.program, turn, paces, steps, bool(outer and outer.rough)
        )
