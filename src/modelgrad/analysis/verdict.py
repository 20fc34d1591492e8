"""A plain verdict on how far a model can be trusted."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from modelgrad.analysis.gains import StepResponses, step_responses
from modelgrad.data.signals import ROLES
from modelgrad.identification.informativity import dependent_actions, twin_actions
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.free_run import free_runs

# A prediction holds while its error stays under this share of the state's spread.
TOLERANCE = 0.25
# It must hold this many steps, and for a log half the settling time, unless fewer were tried.
SHORTEST_HOLD = 10
# A log that is shorter than this many settling times shows its steady gains only by extension.
FEWEST_SETTLINGS = 4
MOST_NAMED = 4


@dataclass(frozen=True, repr=False)
class Verdict:
    # "good", "caution" or "unusable".
    verdict: str
    # Sentences for the user, the weightiest first.
    reasons: tuple[str, ...]
    # What to do next, if the verdict is unusable.
    experiment: str = field(default="", kw_only=True)

    def __repr__(self) -> str:
        return " ".join([f"{self.verdict.capitalize()}.", *self.reasons, self.experiment]).strip()


@dataclass(frozen=True, repr=False)
class Trust(Verdict):
    # For how many steps a held-out free run holds, out of how many were tried, and must.
    holds_for: int
    tried_for: int
    needed: int
    # For a log: its step responses and gains, and each column's lowest and highest value.
    responses: StepResponses | None = None
    covered: dict[str, tuple[float, float]] | None = None


def judge(model: Ensemble, signs: Mapping[str, int] | None) -> Trust:
    holds, tried = _holding(model)
    is_log = model.signals.interface is None
    needed = min(max(SHORTEST_HOLD, is_log * model.settling // 2), tried)
    holding = f"On held-out data, predictions hold for {holds} of the {tried} steps tried."
    doubts, facts = [], [holding]
    if holds < needed:
        doubts, facts = [f"{holding} A controller needs about {needed}."], []
    if not is_log:
        return Trust("caution" if doubts else "good", (*doubts, *facts), holds, tried, needed)

    responses, covered = step_responses(model, signs), _covered(model)
    flaws = list(_flaws(model))
    doubts += [] if flaws else _doubts(model, responses)
    verdict = "unusable" if flaws else "caution" if doubts else "good"
    experiment = _experiment(model, covered) if flaws else ""
    reasons = (*flaws, *doubts, *facts)
    return Trust(verdict, reasons, holds, tried, needed, responses, covered, experiment=experiment)


def _holding(model: Ensemble) -> tuple[int, int]:
    runs = free_runs(model)
    # However many turns an angle makes, its spread is that within one.
    periods = np.array([model.signals.angles.get(name, np.inf) for name in model.signals.states])
    errors = runs.error(runs.predicted) * np.maximum(
        model.scaling.states.unit * 12**0.5 / periods, 1
    )
    holding = np.sqrt((errors**2).mean(1)) <= TOLERANCE
    return int(np.argmin(np.append(holding, False))), len(holding)


def _flaws(model: Ensemble) -> Iterator[str]:
    """Why the log cannot tell what an action does."""
    data, twins = model.data, twin_actions(model.data)
    dependent = dependent_actions(data, model.scaling)
    for name, unit in zip(data.signals.actions, model.scaling.actions.unit, strict=True):
        if not unit:
            yield f"{name} never moves, so the log cannot tell what it does."
        elif name in twins:
            yield f"{name} moves only in step with other inputs, which hides what it does."
        elif name in dependent:
            yield (
                f"{name} has no variation of its own: it follows from the past states, as under a "
                "controller with a fixed set point. The log cannot tell what it does."
            )


def _doubts(model: Ensemble, responses: StepResponses) -> Iterator[str]:
    signals, steps = model.signals, model.data.steps
    for gain in responses.against_signs[:MOST_NAMED]:
        yield f"The gain {gain.name} could not be given its stated sign: the log says otherwise."
    uncertain = [g for g in responses.gains if g.uncertain and g.source in signals.actions]
    uncertain.sort(key=lambda gain: abs(gain.value) / gain.margin)
    for gain in uncertain[:MOST_NAMED]:
        advice = f" If you know its sign, state it: signs={{{gain.name!r}: 1}} or -1."
        yield (
            f"The gain from {gain.source} to {gain.state} is uncertain: {gain.value:.2g} ± "
            f"{gain.margin:.2g} across refits." + advice * (not gain.stated)
        )
    if len(uncertain) > MOST_NAMED:
        yield f"So are {len(uncertain) - MOST_NAMED} more gains."
    for name, unit in zip(signals.states, model.scaling.states.unit, strict=True):
        if not unit:
            yield f"{name} never moves, so the model takes it for a constant."
    if steps < FEWEST_SETTLINGS * model.settling and any(g.settles for g in responses.gains):
        yield (
            f"The log has {steps:,} steps and the rig takes about {model.settling:,} to settle, so "
            "its steady gains are extrapolated. A longer log would pin them down."
        )


def _covered(model: Ensemble) -> dict[str, tuple[float, float]]:
    data = model.data
    covered: dict[str, tuple[float, float]] = {}
    for role in ROLES:
        columns = getattr(data, role)[data.step_rows if role == "actions" else slice(None)]
        ranges = zip(columns.min(0).tolist(), columns.max(0).tolist(), strict=True)
        covered |= dict(zip(getattr(data.signals, role), ranges, strict=True))
    return covered


def _experiment(model: Ensemble, covered: dict[str, tuple[float, float]]) -> str:
    ranges = {name: covered[name] for name in model.signals.actions}
    bounds = ",".join(
        f"{name}={low:.4g}:{high:.4g}" if low < high else f"{name}=LOW:HIGH"
        for name, (low, high) in ranges.items()
    )
    return (
        "Log the rig while each action steps on its own, and fit again. This writes such a signal, "
        f"within bounds that you should check: modelgrad excite --bounds {shlex.quote(bounds)} "
        "--out signal.csv. If the rig must stay in closed loop, add the signal to the "
        "controller's output, or move the set point."
    )
