"""A regulator's memory: a chain of ever slower first-order filters.

The gaps between neighbouring filters are a signal's recent past, and vanish at rest.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

Filters = Float[Tensor, "row filter"]


def advance(
    signals: Float[Tensor, "row signal"], filters: Filters, speeds: Float[Tensor, " filter"]
) -> tuple[Filters, Filters]:
    """The gaps now, and the filters a step on. Each stage holds all the signals side by side."""
    gaps = torch.cat([signals, filters[:, : -signals.shape[1]]], -1) - filters
    return gaps, torch.addcmul(filters, gaps, speeds)


def transition(lags: Float[np.ndarray, " lag"]) -> Float[np.ndarray, "stage stage"]:
    """A step of one signal and its gaps, if it holds still. Its change adds to the first two."""
    basis = torch.eye(1 + len(lags), dtype=torch.float64)
    signal = basis[:, :1]
    gaps, filters = advance(signal, basis[:, 1:], torch.from_numpy(1 / lags))
    later = advance(signal, filters, torch.from_numpy(1 / lags))[0]
    now, then = (torch.cat([signal, each], -1).numpy() for each in (gaps, later))
    return np.linalg.solve(now, then).T


def filtered(
    signals: Float[np.ndarray, "time signal"], lags: Float[np.ndarray, " lag"]
) -> Float[np.ndarray, "time stage signal"]:
    """The signals and their gaps over one episode, as a regulator would see them."""
    from scipy.signal import oaconvolve  # slow to import, and acting does not need it

    step, response = transition(lags)[1:, 1:], [np.eye(len(lags))[0]]
    for _ in range(min(len(signals), round(10 * lags.sum()))):
        response.append(step @ response[-1])
    changes = np.diff(signals, axis=0, prepend=signals[:1])[:, None]
    gaps = oaconvolve(changes, np.array(response)[..., None], axes=0)[: len(signals)]
    return np.concatenate([signals[:, None], gaps], 1)
