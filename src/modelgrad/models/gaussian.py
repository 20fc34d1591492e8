"""Predicting a mean together with the noise around it."""

from jaxtyping import Float
from torch import Tensor

from modelgrad.recipe import RECIPE

Values = Float[Tensor, "*row value"]


def mean_and_log_spread(outputs: Float[Tensor, "*row output"]) -> tuple[Values, Values]:
    mean, spread = outputs.chunk(2, -1)
    low, high = RECIPE.model.log_spread
    return mean, low + (high - low) * (spread + 0.5).sigmoid()


def spread_output(log_spread: Values) -> Values:
    """The output that gives this."""
    low, high = RECIPE.model.log_spread
    return ((log_spread - low) / (high - low)).logit(0.01) - 0.5


def loss_and_error(
    outputs: Float[Tensor, "*row output"], target: Values, beta: float = 0.5
) -> tuple[Float[Tensor, "*row 1"], Float[Tensor, "*row 1"]]:
    """The beta-NLL of Seitzer et al. (2022), and the squared error.

    At 1/2 it spends precision where precision is possible, without giving up on what is hard to
    predict. At 1 the mean is that of least squares, which gives up on nothing.
    """
    mean, log_spread = mean_and_log_spread(outputs)
    error = (mean - target).square()
    loss = (error * (-2 * log_spread).exp() / 2 + log_spread) * (
        2 * beta * log_spread.detach()
    ).exp()
    return loss.mean(-1, keepdim=True), error.mean(-1, keepdim=True)
