"""How near an environment's real steps came to the limits, and how often the start took over."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from modelgrad import options
from modelgrad.analysis.evidence import Record
from modelgrad.data.trajectories import Trajectories
from modelgrad.wording import count, number

# Below this say, real steps show the start controller more than the policy.
HELD_CLOSE = 0.1


def headroom(data: Trajectories, settings: Mapping[str, Any]) -> Float[np.ndarray, "row 2 state"]:
    """The distance to each limit. It is negative beyond one, and infinite where there is none."""
    limits = options.ranges("limits", settings.get("limits"), data.signals.states)
    return (data.states[:, None] - limits) * [[1], [-1]]


def approaches(
    data: Trajectories, settings: Mapping[str, Any]
) -> list[tuple[str, float, float, int]]:
    """For each limit: its state, its value, the closest value, and the steps beyond it."""
    rooms, found = headroom(data, settings), []
    for end, state in np.argwhere(np.isfinite(rooms).any(0)):
        room = rooms[:, end, state]
        closest = float(data.states[room.argmin(), state])
        limit = closest + (2 * end - 1) * float(room.min())
        found.append((data.signals.states[state], limit, closest, int((room < 0).sum())))
    return found


def care_findings(
    data: Trajectories, metrics: Sequence[Record], settings: Mapping[str, Any], test: Record | None
) -> tuple[list[str], list[str], list[str]]:
    """Sentences: those that make a controller unusable, those that call for caution, and others."""
    flaws, doubts, facts = found = list[str](), list[str](), list[str]()
    rounds = [each for each in metrics if "interventions" in each]
    where = "In the test" if test else "In training"
    for name, limit, closest, beyond in (
        test.get("approaches", ()) if test else approaches(data, settings)
    ):
        if beyond:
            kind, what = (
                flaws if test else doubts,
                f"was past its limit of {limit:.6g} in {count(beyond, 'step')}",
            )
            kind.append(f"{where}, {name} {what}, at up to {closest:.6g}.")
        else:
            gap = number(abs(limit - closest))
            facts.append(f"{where}, {name} came within {gap} of its limit of {limit:.6g}.")
    if rounds and not test:
        # The agent acts alone, so what counts is whether it needed help over a whole episode.
        recent = data.steps - min(data.lengths.max(), data.steps / 2)
        if helped := sum(each["interventions"] for each in rounds if each["steps"] > recent):
            doubts.append(
                f"It was overruled in {count(helped, 'late step')} of training, and now acts alone."
            )
        elif rounds[-1]["say"] < HELD_CLOSE:
            doubts.append(
                "The start controller chose nearly all the steps, so none shows this one alone."
            )
    return found
