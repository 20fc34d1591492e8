"""Watches PyTorch run a function once, and writes down what it did as a program.

Flags and indices made along the way are held as float32. An operation that the kernels lack is
handed back to PyTorch, so any function of fixed shapes can be recorded.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from modelgrad.compute.replay.kernels import Op
from modelgrad.compute.replay.program import Buffer, Instruction, Program, View
from modelgrad.compute.runtime import Function

ADD, MUL, DIV, MUL_ADD, MAX, MIN = Op.ADD, Op.MUL, Op.DIV, Op.MUL_ADD, Op.MAX, Op.MIN

# PyTorch's elementwise operations as nested (operation, operands...). None means "not this case".
FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: (ADD, a, b) if alpha == 1 else (MUL_ADD, b, alpha, a),
    "sub": lambda a, b, alpha=1: (MUL_ADD, b, -alpha, a),
    "rsub": lambda a, b, alpha=1: (MUL_ADD, a, -alpha, b),
    "neg": lambda a: (MUL, a, -1),
    "mul": lambda a, b: (MUL, a, b),
    "div": lambda a, b, rounding_mode=None: None if rounding_mode else (DIV, a, b),
    "reciprocal": lambda a: (DIV, 1, a),
    "addcmul": lambda a, b, c, value=1: (MUL_ADD, b if value == 1 else (MUL, b, value), c, a),
    "lerp": lambda a, b, weight: (Op.LERP, a, b, weight),
    "pow": lambda a, power: {1: a, 2: (MUL, a, a), 3: (MUL, a, (MUL, a, a))}.get(power),
    "rsqrt": lambda a: (DIV, 1, (Op.SQRT, a)),
    "maximum": lambda a, b: (MAX, a, b),
    "minimum": lambda a, b: (MIN, a, b),
    "relu": lambda a: (MAX, a, 0),
    "threshold_backward": lambda grad, a, edge: (Op.WHERE, (Op.GREATER, a, edge), grad, 0),
    "clamp": lambda a, min=None, max=None: _bounded(a, min, max),
    "clamp_min": lambda a, min: (MAX, a, min),
    "clamp_max": lambda a, max: (MIN, a, max),
    "where": lambda condition, a, b: (Op.WHERE, condition, a, b),
    "masked_fill": lambda a, mask, value: (Op.WHERE, mask, value, a),
    "sgn": lambda a: (MUL_ADD, (Op.GREATER, 0, a), -1, (Op.GREATER, a, 0)),
    "tanh_backward": lambda grad, y: (MUL, grad, (MUL_ADD, (MUL, y, y), -1, 1)),
    "sigmoid_backward": lambda grad, y: (MUL, (MUL, grad, y), (MUL_ADD, y, -1, 1)),
    "silu_backward": lambda grad, a: (Op.SILU_BACKWARD, grad, a),
    **{
        name: partial(lambda op, a: (op, a), Op[name.upper()])
        for name in ("abs", "sqrt", "exp", "log", "sin", "cos", "erf", "tanh", "sigmoid", "silu")
    },
    "copy": lambda _, source, non_blocking=False: source,
    "fill": lambda _, value: value,
    **dict.fromkeys(("clone", "_to_copy", "scalar_tensor"), lambda a, **_: a),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros", "empty_like"), lambda *_, **__: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_, **__: 1),
    **dict.fromkeys(("full", "full_like", "new_full"), lambda *arguments, **_: arguments[-1]),
}
FLAG_FORMULAS: dict[str, Callable[..., Any]] = {
    "gt": lambda a, b: (Op.GREATER, a, b),
    "lt": lambda a, b: (Op.GREATER, b, a),
    "ge": lambda a, b: (Op.AT_LEAST, a, b),
    "le": lambda a, b: (Op.AT_LEAST, b, a),
    "eq": lambda a, b: (Op.EQUAL, a, b),
    "ne": lambda a, b: (Op.EQUAL, (Op.EQUAL, a, b), 0),
    "isnan": lambda a: (Op.EQUAL, (Op.EQUAL, a, a), 0),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda a: (Op.EQUAL, a, 0)),
    "bitwise_and": lambda a, b: (MUL, a, b),
    "bitwise_or": lambda a, b: (MAX, a, b),
    "logical_and": lambda a, b: (MUL, _truth(a), _truth(b)),
    "logical_or": lambda a, b: (MAX, _truth(a), _truth(b)),
}


def _truth(a: Tensor) -> Any:
    return a if a.dtype == torch.bool else FLAG_FORMULAS["ne"](a, 0)


def _bounded(a: Any, low: Any, high: Any) -> Any:
    raised = a if low is None else (MAX, a, low)
    return raised if high is None else (MIN, raised, high)


class Unrecordable(Exception):
    """The function reads a value back, or uses numbers that float32 cannot stand for."""


class Recorder(TorchDispatchMode):
    def __init__(self, rough: bool = False) -> None:
        """If `rough`, the factors of large products may be rounded to bfloat16."""
        super().__init__()
        self.program, self.rough = Program(), rough
        self.obstacle: Exception | None = None
        self._paused = False
        self._buffers: WeakKeyDictionary[Any, Buffer] = WeakKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else PyTorch imports its compiler here, which takes over a second

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.lift_fresh.default and not self._paused:
            # A tensor made from Python numbers must be fresh in each replay, since += changes it.
            source, result = result, result.clone()
            self._attempt(self._record, torch.ops.aten.clone.default, (source,), {}, result)
        elif not (func.is_view or self._paused):
            self._attempt(self._record, func, args, kwargs or {}, result)
        return result

    def call(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Run a function unwatched, and record only the call."""
        with self.paused():
            result = function(*tensors)
            self._attempt(self._hand_back, function, tensors, {}, result)
        return result

    def run(self, program: Callable[[], None], written: Sequence[Tensor]) -> None:
        """Run another program, here and in every replay. Its memory outlives this one."""
        program()
        with self.paused():
            views = list(map(self.view, written))
        self.program.emit(Instruction(lambda: program, views, [], kept=True))

    def made_any_of(self, other: Recorder) -> bool:
        """Whether another recording has read a tensor that, in a replay, is only scratch space."""
        shared = (self._buffers.get(storage) for storage in other._buffers)
        return any(buffer and buffer.memory is None for buffer in shared)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _attempt(self, method: Callable[..., None], *operation: Any) -> None:
        try:
            if not self.obstacle:
                method(*operation)
        except Exception as obstacle:  # also an operation whose arguments are not as expected
            self.obstacle = obstacle

    def view(self, tensor: Tensor, is_result: bool = False) -> View:
        """Where a tensor's numbers are. Memory that no operation made outlives the program."""
        storage = tensor.untyped_storage()
        buffer = self._buffers.get(storage)
        if buffer is None:
            if tensor.dtype not in (torch.float32, *(torch.bool, torch.int64) * is_result):
                raise Unrecordable(f"a tensor of {tensor.dtype}")
            buffer = self._buffers[storage] = Buffer(storage.nbytes() // tensor.element_size())
            if not is_result:
                buffer.memory = tensor.detach().as_strided((buffer.size,), (1,), 0)
        return View(buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = func.overloadpacket.__name__
        if name == "_unsafe_view" or torch.Tag.inplace_view in func.tags:
            return
        if name.endswith("_"):
            self.view(args[0])
        if isinstance(result, Tensor):
            out = self.view(result, is_result=True)
            formulas = {torch.float32: FORMULAS, torch.bool: FLAG_FORMULAS}.get(result.dtype, {})
            if result.numel() == 0:
                return
            if name.rstrip("_") in formulas and "out" not in kwargs:
                formula = formulas[name.rstrip("_")](*args, **kwargs)
                if formula is not None:
                    self._evaluate(formula, out, out)
                    return
            elif formulas is FORMULAS and self._structural(name, out, *args, **kwargs):
                return
        self._hand_back(func, args, kwargs, result)

    def _evaluate(self, formula: Any, like: View, out: View | None = None) -> View:
        if isinstance(formula, tuple):
            operands = [self._evaluate(operand, like) for operand in formula[1:]]
            out = out or self.program.scratch(like.shape)
            self.program.map(formula[0], out, operands)
            return out
        is_tensor = isinstance(formula, Tensor)
        view = self.view(formula) if is_tensor else self.program.constant(float(formula))
        if out:
            self.program.copy(out, view)
        return view

    def _structural(self, name: str, out: View, *args: Any, **kwargs: Any) -> bool:
        """Record an operation that moves or combines numbers, if the kernels can do it."""
        program, rank = self.program, len(out.shape)
        match name, args:
            case "mm" | "bmm", (a, b):
                program.matmul(out, self.view(a), self.view(b))
            case "addmm" | "baddbmm", (bias, a, b) if not kwargs:
                program.matmul(out, self.view(a), self.view(b), self.view(bias))
            case "cat" | "stack", (parts, *rest):
                axis, start = (rest or [0])[0] % rank, 0
                for part in parts:
                    part = part.unsqueeze(axis) if name == "stack" else part
                    if part.numel():
                        program.copy(out.narrow(axis, start, part.shape[axis]), self.view(part))
                        start += part.shape[axis]
            case "slice_backward", (grad, _, axis, start, _, 1):
                start, axis = slice(start, None).indices(out.shape[axis])[0], axis % rank
                program.copy(out, program.constant(0.0))
                program.copy(out.narrow(axis, start, grad.shape[axis]), self.view(grad))
            case "select_backward", (grad, _, axis, index):
                place = out.narrow(axis % rank, index % out.shape[axis], 1)
                program.copy(out, program.constant(0.0))
                program.copy(place, self.view(grad.unsqueeze(axis)))
            case "sum" | "mean", (source, *rest) if source.ndim:
                axes = {axis % source.ndim for axis in (rest or [[]])[0] or range(source.ndim)}
                kept = tuple(1 if axis in axes else n for axis, n in enumerate(source.shape))
                total = program.scratch(kept)
                program.copy(total, program.constant(0.0))
                program.copy(total.expand(tuple(source.shape)), self.view(source), Op.ACCUMULATE)
                share = math.prod(kept) / source.numel() if name == "mean" else 1.0
                total = program.scratch(out.shape)._replace(buffer=total.buffer)
                program.map(MUL, out, [total, program.constant(share)])
            case _:
                return False
        return True

    def _hand_back(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        results = tree_leaves(result)
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        masked = torch.Tag.dynamic_output_shape in getattr(func, "tags", ()) and (
            func.overloadpacket.__name__ != "index" or any(t.dtype == torch.bool for t in inputs)
        )
        if masked or not results or not all(isinstance(each, Tensor) for each in results):
            raise Unrecordable(f"{func} depends on the values in a tensor")
        operands = tree_map_only(Tensor, lambda t: _Operand(self.view(t), t.dtype), (args, kwargs))
        views = [self.view(each) for each in inputs]
        outputs = [self.view(each, is_result=True) for each in results]

        def link() -> Callable[[], None]:
            targets = [view.tensor() for view in outputs]

            def call() -> None:
                args, kwargs = tree_map_only(_Operand, _Operand.value, operands)
                for target, value in zip(targets, tree_leaves(func(*args, **kwargs)), strict=True):
                    target.copy_(value)

            return call

        self.program.emit(Instruction(link, outputs, views, kept=not hasattr(func, "tags")))


class _Operand:
    def __init__(self, view: View, dtype: torch.dtype) -> None:
        self.view, self.dtype = view, dtype

    def value(self) -> Tensor:
        return self.view.tensor().to(self.dtype)


def record(
    function: Function, inputs: Sequence[Tensor], recorder: Recorder
) -> tuple[list[Tensor], Program | None]:
    """Run the function. Return its results, and a program that writes them anew from `inputs`."""
    with recorder:
        returned = function(*inputs)
    results = [each.detach().clone(memory_format=torch.contiguous_format) for each in returned]
    try:
        for result, source in zip(results, returned, strict=True):
            recorder.program.copy(recorder.view(result), recorder.view(source))
    except Unrecordable:
        return results, None
    return results, None if recorder.obstacle else recorder.program
