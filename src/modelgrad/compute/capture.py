"""Runs a function of fixed shapes many times, without PyTorch's cost for each small operation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from modelgrad.compute.replay.program import Program
from modelgrad.compute.replay.recorder import Recorder, Unrecordable

Function = Callable[..., Sequence[Tensor]]


class Captured:
    """The first call runs `function` as it is. Later calls with the same shapes replay that run:
    as a CUDA graph on a GPU, and through the compiled kernels on a CPU.

    Only tensors may change between calls, and those that the function closes over only in place.
    The results are overwritten by the next call. A function that cannot be replayed just runs.
    """

    def __init__(self, function: Function) -> None:
        self.function = function
        self._replays: dict[tuple, tuple[list[Tensor], Callable[[], Sequence[Tensor]]]] = {}

    def __reduce__(self) -> tuple[type, tuple[Function]]:
        """A copy records anew, since a replay is tied to the memory of the original."""
        return Captured, (self.function,)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        shapes = tuple(each.shape for each in inputs)
        if shapes in self._replays:
            slots, replay = self._replays[shapes]
            for slot, value in zip(slots, inputs, strict=True):
                slot.copy_(value)
            return replay()
        slots = [each.clone(memory_format=torch.contiguous_format) for each in inputs]
        capture = _cuda_graph if slots[0].is_cuda else _cpu_program
        results, replay = capture(self.function, slots)
        self._replays[shapes] = slots, replay
        return results


def record(function: Function, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Program | None]:
    """Run the function. Return its results, and a program that writes them anew from `inputs`."""
    with Recorder() as recorder:
        returned = function(*inputs)
    results = [each.detach().clone(memory_format=torch.contiguous_format) for each in returned]
    try:
        for result, source in zip(results, returned, strict=True):
            recorder.program.copy(recorder.view(result), recorder.view(source))
    except Unrecordable:
        return results, None
    return results, None if recorder.obstacle else recorder.program


def _cpu_program(
    function: Function, inputs: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Callable[[], Sequence[Tensor]]]:
    results, program = record(function, inputs)
    if program is None:
        return results, lambda: [each.detach() for each in function(*inputs)]
    calls = program.link()

    # The calls hold bare addresses, so the program that owns the memory must live as long.
    def replay(_owner: Program = program) -> Sequence[Tensor]:
        for call in calls:
            call()
        return results

    return results, replay


def _cuda_graph(
    function: Function, inputs: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Callable[[], Sequence[Tensor]]]:
    # The first run warms up cuBLAS and autograd on the stream that is then captured.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with _tensor_cores():
        with torch.cuda.stream(stream):
            first = [each.detach() for each in function(*inputs)]
        with torch.cuda.graph(graph, stream=stream):
            results = [each.detach() for each in function(*inputs)]

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return results

    return first, replay


@contextmanager
def _tensor_cores() -> Iterator[None]:
    """Products in TF32, whose rounding is far below any model's error."""
    matmul = torch.backends.cuda.matmul
    precision, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = precision
