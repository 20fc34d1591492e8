"""Runs a function of fixed shapes many times, without PyTorch's cost for each small operation."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from modelgrad.compute.runtime import EAGER, Function, learning

Rerun = Callable[[], Sequence[Tensor]]

# While a function is first run: what `as_python` hands its calls to.
_handler: ContextVar[Callable[..., Tensor] | None] = ContextVar("handler", default=None)
# And on a CPU, what records it.
RECORDER: ContextVar[Any] = ContextVar("recorder", default=None)


class Captured:
    """The first call runs `function` as it is. Later calls with the same shapes replay that run:
    as a CUDA graph on a GPU, and through the compiled kernels on a CPU.

    Only tensors may change between calls, and those that the function closes over only in place.
    The results are overwritten by the next call. A function that cannot be replayed just runs.
    If `rough`, as an update may be, a CPU may round the factors of large products to bfloat16.
    """

    def __init__(self, function: Function, rough: bool = False) -> None:
        self.function, self.rough = function, rough
        self._replays: dict[tuple, tuple[list[Tensor], Rerun]] = {}

    def __reduce__(self) -> tuple[type, tuple[Function, bool]]:
        """A copy records anew, since a replay is tied to the memory of the original."""
        return Captured, (self.function, self.rough)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        shapes = tuple(each.shape for each in inputs)
        if shapes in self._replays:
            slots, replay = self._replays[shapes]
            for slot, value in zip(slots, inputs, strict=True):
                slot.copy_(value)
            return replay()
        slots = [each.clone(memory_format=torch.contiguous_format) for each in inputs]
        on_cpu = partial(_cpu_program, rough=self.rough)
        capture = _eager if EAGER.get() else _cuda_graph if slots[0].is_cuda else on_cpu
        results, replay = capture(self.function, slots)
        self._replays[shapes] = slots, replay
        return results


def as_python(function: Callable[[Tensor], Tensor], argument: Tensor) -> Tensor:
    """Call a user's function so that every replay calls it again, and its gradient too.

    No recording can be trusted with it: it may branch, keep a count, or go through NumPy.
    """
    return _PythonCall.apply(function, argument)


class _PythonCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[[Tensor], Tensor], argument: Tensor) -> Tensor:
        def call(argument: Tensor) -> Tensor:
            with torch.enable_grad():
                ctx.argument = argument.detach().clone().requires_grad_()
                ctx.value = function(ctx.argument).float()
            return ctx.value.detach().clone()

        ctx.handler = _handler.get() or (lambda call, *tensors: call(*tensors))
        return ctx.handler(call, argument)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[None, Tensor]:
        def call(slope: Tensor) -> Tensor:
            if not ctx.value.requires_grad:
                return torch.zeros_like(ctx.argument)
            return torch.autograd.grad(ctx.value, ctx.argument, slope, materialize_grads=True)[
                0
            ].clone()

        return None, ctx.handler(call, *slopes)


@cache
def engine() -> ModuleType | None:
    """The recorder's module, if a trial shows that it works with this PyTorch, Numba and CPU."""

    def trial(a: Tensor) -> list[Tensor]:
        a = a.detach().requires_grad_()
        return [*torch.autograd.grad((a @ a).tanh().sum(), a)]

    try:
        from modelgrad.compute.replay import linking, recorder

        with learning():
            a = torch.zeros(70, 70)
            (result,), program = recorder.record(trial, [a], recorder.Recorder())
            a += torch.arange(70.0).sin() / 9
            linking.link(program)()  # type: ignore[arg-type]
            if not result.allclose(trial(a)[0], rtol=1e-3, atol=1e-3):
                raise ArithmeticError("its results are wrong")
    except Exception as error:  # private parts that have moved can fail in any way
        message = "Running as plain PyTorch, which is slower: the replay engine failed with %.200r."
        logging.getLogger("modelgrad").warning(message, error)
        return None
    return recorder


def _eager(function: Function, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Rerun]:
    rerun = partial(_detached, function, inputs)
    return rerun(), rerun


def _detached(function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [each.detach() for each in function(*inputs)]


@contextmanager
def _setting(variable: ContextVar, value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _cpu_program(
    function: Function, inputs: Sequence[Tensor], rough: bool
) -> tuple[Sequence[Tensor], Rerun]:
    if not (module := engine()):
        return _eager(function, inputs)
    recorder = module.Recorder(rough)
    with _setting(_handler, recorder.call), _setting(RECORDER, recorder):
        results, program = module.record(function, inputs, recorder)
    if program is None:
        return results, partial(_detached, function, inputs)
    from modelgrad.compute.replay.linking import link

    run = link(program, rough)
    return results, lambda: run() or results


def _cuda_graph(function: Function, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Rerun]:
    # The first run warms up cuBLAS and autograd on the stream that is then captured.
    stream, graph, python_calls = torch.cuda.Stream(), torch.cuda.CUDAGraph(), []

    def noted(call: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        python_calls.append(call)
        return call(*tensors)

    stream.wait_stream(torch.cuda.current_stream())
    with _tensor_cores():
        with torch.cuda.stream(stream), _setting(_handler, noted):
            first = _detached(function, inputs)
        if python_calls:  # a graph cannot hold them
            torch.cuda.current_stream().wait_stream(stream)
            return first, partial(_detached, function, inputs)
        with _no_collection(), torch.cuda.graph(graph, stream=stream):
            results = _detached(function, inputs)

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return results

    return first, replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold an older graph, and freeing one aborts a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def _tensor_cores() -> Iterator[None]:
    """Products in TF32, whose rounding is far below any model's error."""
    matmul = torch.backends.cuda.matmul
    precision, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = precision
