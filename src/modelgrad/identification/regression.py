"""Least squares on plain arrays."""

import numpy as np
import torch
from jaxtyping import Float

from modelgrad.compute.network import ridge

Matrix = Float[np.ndarray, "_ _"]


def regress(inputs: Matrix, targets: Matrix, strength: float = 1e-9) -> Matrix:
    """Least-squares weights, with the bias as their last row."""
    fitted = ridge(torch.from_numpy(inputs), torch.from_numpy(targets), strength)
    return np.vstack(fitted)


def with_one(inputs: Matrix) -> Matrix:
    return np.hstack([inputs, np.ones((len(inputs), 1))])
