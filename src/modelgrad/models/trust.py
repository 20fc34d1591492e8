"""A plain verdict on how far a model can be trusted."""

from dataclasses import dataclass

import numpy as np

from modelgrad.models.accuracy import free_runs
from modelgrad.models.model import Model

# A prediction holds while its error stays under this share of the state's spread.
TOLERANCE = 0.25


@dataclass(frozen=True)
class Trust:
    # "good", "caution" or "unusable".
    verdict: str
    # Sentences for the user, the weightiest first.
    reasons: tuple[str, ...]
    # For how many steps a held-out free run holds, out of how many were tried.
    holds_for: int
    tried_for: int


def judge(model: Model) -> Trust:
    runs = free_runs(model)
    error = np.sqrt((runs.error(runs.predicted) ** 2).mean(1))
    holds = int(np.argmin(np.append(error <= TOLERANCE, False)))
    reason = f"On held-out data, predictions hold for {holds} of the {len(error)} steps tried."
    return Trust(
        "good" if holds >= min(10, len(error)) else "caution", (reason,), holds, len(error)
    )
