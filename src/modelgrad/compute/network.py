"""Dense networks, several at once: the members of an ensemble, or a population of policies."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import pad, silu


class Network(nn.Module):
    """SiLU layers beside a linear path. The rows of the input are split evenly among the members.

    `gain` scales the last layer's first weights, so that a new network is close to its linear path,
    and `scale` those of the others. With a `rank`, the linear path gives so many numbers, which
    the last layer reads along with the hidden units.
    With `reach`, the layers see each input level off at that size, so they never extrapolate far.
    If `gated`, the first layer is multiplied by a linear map of the input: products of states and
    actions are the commonest thing in physics, and plain layers need much data to imitate them.
    """

    def __init__(
        self,
        sizes: list[int],
        generator: torch.Generator,
        members: int = 1,
        gain: float = 0.1,
        linear_path: bool = True,
        reach: float | None = None,
        gated: bool = False,
        scale: float = 1.0,
        rank: int = 0,
    ) -> None:
        super().__init__()
        drawn = partial(_drawn, generator, members)
        self.reach, self.weights, self.biases = reach, nn.ParameterList(), nn.ParameterList()
        for layer, (inputs, outputs) in enumerate(pairwise(sizes), start=2):
            hidden = layer < len(sizes)
            self.weights.append(
                drawn(inputs + rank * (not hidden), outputs, scale if hidden else gain)
            )
            self.biases.append(drawn(1, outputs, 0.5 if hidden else 0.0))
        self.scale, self.rank, ends = scale, rank, rank or sizes[-1]
        self.linear = nn.Parameter(drawn(sizes[0], ends, 0.0)) if linear_path else None
        self.gate = nn.ParameterList()
        if gated:
            self.gate += [torch.full((members, 1, sizes[1]), 0.5), drawn(sizes[0], sizes[1], 0.5)]

    def forward(self, inputs: Float[Tensor, "*time row input"]) -> Float[Tensor, "*time row out"]:
        *layers, (weight, bias) = zip(
            self.weights.parameters(), self.biases.parameters(), strict=True
        )
        members, interleaved = len(weight), inputs.ndim == 3 and len(weight) > 1
        split = inputs.unflatten(1, (members, -1)).transpose(0, 1) if interleaved else inputs
        seen = split = split.reshape(members, -1, inputs.shape[-1])
        if self.reach:
            seen = (split * (1 / self.reach)).tanh() * self.reach
        hidden = seen
        for layer, (layer_weight, layer_bias) in enumerate(layers):
            hidden = silu(torch.baddbmm(layer_bias, hidden, layer_weight))
            if self.gate and layer == 0:
                hidden = hidden * torch.baddbmm(self.gate[0], seen, self.gate[1])
        direct: Tensor = bias
        if self.linear is not None and self.rank:
            hidden = torch.cat([torch.bmm(split, self.linear), hidden], -1)
        elif self.linear is not None:
            direct = torch.baddbmm(bias, split, self.linear)
        outputs = torch.baddbmm(direct, hidden, weight)
        if interleaved:
            outputs = outputs.unflatten(1, (len(inputs), -1)).transpose(0, 1)
        return outputs.reshape(*inputs.shape[:-1], -1)

    @torch.no_grad()
    def widen(self, width: int, generator: torch.Generator) -> None:
        """Add hidden units that nothing reads yet. The network must have no gate and no rank."""
        drawn = partial(_drawn, generator, len(self.weights[0]))
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            weight = pad(weight, (0, 0, 0, width - weight.shape[1])) if layer else weight
            if layer < len(self.weights) - 1:
                inputs, added = weight.shape[1], width - weight.shape[2]
                weight = torch.cat([weight, drawn(inputs, added, self.scale).to(weight)], -1)
                self.biases[layer] = torch.cat([bias, drawn(1, added, 0.5).to(bias)], -1)
            self.weights[layer] = weight

    @torch.no_grad()
    def start_linear(
        self,
        member: int,
        inputs: Float[Tensor, "row input"],
        targets: Float[Tensor, "row target"],
        strength: float,
    ) -> None:
        """Fit a member's linear path to these first outputs, or to their main directions."""
        assert self.linear is not None
        size = targets.shape[1]
        if not self.rank:
            self.linear[member, :, :size], self.biases[-1][member, :, :size] = ridge(
                inputs, targets, strength
            )
            return
        main = torch.linalg.svd(targets, full_matrices=False)[2][: self.rank]
        self.linear[member, :, : len(main)], bias = ridge(inputs, targets @ main.T, strength)
        self.weights[-1][member, : len(main), :size] = main
        self.biases[-1][member, :, :size] = bias @ main

    @torch.no_grad()
    def convert_inputs(self, gain: ArrayLike, shift: ArrayLike) -> None:
        """Take the first inputs as x, where it took gain * x + shift. Only `reach` notices."""
        gains, shifts = (self.weights[0].new_tensor(each) for each in (gain, shift))
        readers = [(self.weights[0], self.biases[0])]
        readers += [(self.gate[1], self.gate[0])] if self.gate else []
        readers += [] if self.linear is None else [(self.linear, self.biases[-1])]
        for weight, bias in readers:
            moved = shifts[None] @ weight[:, : len(gains)]
            bias += (
                moved @ self.weights[-1][:, : self.rank]
                if self.rank and weight is self.linear
                else moved
            )
            weight[:, : len(gains)] *= gains[:, None]

    @torch.no_grad()
    def convert_outputs(self, gain: ArrayLike, shift: ArrayLike) -> None:
        """Give the first outputs as gain * y + shift, where it gave y."""
        gains, shifts = (self.weights[0].new_tensor(each) for each in (gain, shift))
        for part in (self.weights[-1], self.biases[-1], None if self.rank else self.linear):
            if part is not None:
                part[..., : len(gains)] *= gains
        self.biases[-1][..., : len(gains)] += shifts


def _drawn(
    generator: torch.Generator, members: int, inputs: int, outputs: int, size: float
) -> Float[Tensor, "member input output"]:
    return torch.randn(members, inputs, outputs, generator=generator) * (size / math.sqrt(inputs))


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Let gradients pass through the module without being computed for its weights."""
    module.requires_grad_(False)
    try:
        yield
    finally:
        module.requires_grad_(True)


def ridge(
    inputs: Float[Tensor, "row input"], targets: Float[Tensor, "row target"], strength: float = 1e-6
) -> tuple[Float[Tensor, "input target"], Float[Tensor, " target"]]:
    """The weights and the bias of a least-squares fit, with a slight pull of the weights to 0."""
    x, y = inputs.double(), targets.double()
    centred = x - x.mean(0)
    gram = centred.T @ centred / len(x) + strength * torch.eye(x.shape[1], device=x.device)
    weights = torch.linalg.solve(gram, centred.T @ y / len(x))
    return weights.to(inputs.dtype), (y.mean(0) - x.mean(0) @ weights).to(inputs.dtype)
