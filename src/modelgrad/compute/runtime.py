"""Where the work runs, and where its randomness comes from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from modelgrad.errors import InputError

# From tensors to tensors: what is captured, or repeated through time.
type Function = Callable[..., Sequence[Tensor]]

# With no layer this wide, a CPU finishes an update before a GPU has worked through its kernels.
GPU_WIDTH = 192
MOST_THREADS = 4

_allowed_threads = ContextVar("allowed_threads", default=1)
EAGER = ContextVar("eager", default=False)


def choose_device(name: str, width: int) -> torch.device:
    if name == "auto":
        name = "cuda" if width >= GPU_WIDTH and torch.cuda.is_available() else "cpu"
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device is 'cuda', but PyTorch finds no GPU here. Use 'cpu' or 'auto'.")
    return torch.device(name)


@contextmanager
def learning(eager: bool = False) -> Iterator[None]:
    """Gradients on, float32 and one thread, whatever the caller has set; restored afterwards.

    The operations left to PyTorch are too small to share out, and a fixed count keeps sums exact.
    If `eager`, nothing that is first called meanwhile is replayed.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    token = _allowed_threads.set(max(threads, _allowed_threads.get()))
    was_eager = EAGER.set(eager or EAGER.get())
    try:
        with torch.inference_mode(False), torch.enable_grad(), default_dtype(torch.float32):
            yield
    finally:
        EAGER.reset(was_eager)
        _allowed_threads.reset(token)
        torch.set_num_threads(threads)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    if before != dtype:
        torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        if before != dtype:
            torch.set_default_dtype(before)


def spare_threads() -> int:
    """How many threads may help with learning: as many more as the caller allows PyTorch."""
    return min(_allowed_threads.get(), MOST_THREADS) - 1


class Random:
    """Private random streams, so that no global state is read or changed."""

    def __init__(self, seed: int, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self.numpy = np.random.default_rng(seed)
        # First weights are drawn on the CPU, so one seed starts alike on every device.
        self.weights = torch.Generator().manual_seed(self.seed())
        self._noise = torch.Generator(device).manual_seed(self.seed())

    def seed(self) -> int:
        return int(self.numpy.integers(2**31))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._noise, device=self.device)
