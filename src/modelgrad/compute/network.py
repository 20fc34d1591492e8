"""Dense networks, several at once: the members of an ensemble, or a population of policies."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import silu


class Network(nn.Module):
    """SiLU layers beside a linear path. The rows of the input are split evenly among the members.

    `gain` scales the last layer's first weights, so that a new network is close to its linear path.
    """

    def __init__(
        self,
        sizes: list[int],
        generator: torch.Generator,
        members: int = 1,
        gain: float = 0.1,
        linear_path: bool = True,
    ) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for layer, (inputs, outputs) in enumerate(pairwise(sizes), start=2):
            hidden = layer < len(sizes)
            weight = torch.randn(members, inputs, outputs, generator=generator) / math.sqrt(inputs)
            bias = torch.randn(members, 1, outputs, generator=generator)
            self.weights.append(weight * (1.0 if hidden else gain))
            self.biases.append(bias * (0.5 if hidden else 0.0))
        linear = torch.zeros(members, sizes[0], sizes[-1])
        self.linear = nn.Parameter(linear) if linear_path else None

    def forward(self, inputs: Float[Tensor, "*time row input"]) -> Float[Tensor, "*time row out"]:
        *hidden_layers, (weight, bias) = zip(
            self.weights.parameters(), self.biases.parameters(), strict=True
        )
        members, interleaved = len(weight), inputs.ndim == 3 and len(weight) > 1
        split = inputs.unflatten(1, (members, -1)).transpose(0, 1) if interleaved else inputs
        hidden = split = split.reshape(members, -1, inputs.shape[-1])
        for hidden_weight, hidden_bias in hidden_layers:
            hidden = silu(torch.baddbmm(hidden_bias, hidden, hidden_weight))
        if self.linear is not None:
            bias = torch.baddbmm(bias, split, self.linear)
        outputs = torch.baddbmm(bias, hidden, weight)
        if interleaved:
            outputs = outputs.unflatten(1, (len(inputs), -1)).transpose(0, 1)
        return outputs.reshape(*inputs.shape[:-1], -1)


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Let gradients pass through the module without being computed for its weights."""
    module.requires_grad_(False)
    try:
        yield
    finally:
        module.requires_grad_(True)
