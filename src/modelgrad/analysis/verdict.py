"""A plain verdict on how far a model can be trusted."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from modelgrad.analysis.gains import StepResponses, step_responses
from modelgrad.data.signals import ROLES
from modelgrad.identification.informativity import dependent_actions, twin_actions
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.free_run import FreeRuns, free_runs
from modelgrad.recipe import RECIPE

# A prediction holds while its error stays under this share of the state's spread.
TOLERANCE = 0.25
# It must hold this many steps, and for a log half the settling time, unless fewer were tried.
SHORTEST_HOLD = 10
# A log that is shorter than this many settling times shows its steady gains only by extension.
FEWEST_SETTLINGS = 4
# A correlation of the errors counts if it passes these standard errors, and this size.
SIGNIFICANT, SIZEABLE = 4.5, 0.1
# The share of an unstable rig's runs that may be left out.
RUNAWAYS = 0.1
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
    runs, is_log = free_runs(model), model.signals.interface is None
    runs = _without_runaways(runs) if model.architecture.runaway else runs
    holds, tried = _holding(model, runs)
    wanted = model.architecture.runaway // 2 or is_log * model.settling // 2
    needed = min(max(SHORTEST_HOLD, wanted), tried)
    holding = f"On held-out data, predictions hold for {holds} of the {tried} steps tried."
    doubts, facts = [], [holding]
    # Any free run of an unstable rig soon diverges, so a few steps may show it too.
    if not (_beats_holding(runs, needed) or _beats_holding(runs, min(needed, 3))):
        holds, facts = 0, []
        doubts = [
            "On held-out data it predicts no better than holding the last value, so nothing there "
            "confirms what the actions do."
        ]
    elif holds < needed:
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


def _without_runaways(runs: FreeRuns) -> FreeRuns:
    """Where an unstable rig got away from its controller, no model can follow it."""
    misses = np.where(runs.counted, abs(runs.predicted - runs.real).max(2), 0)
    return replace(
        runs, counted=runs.counted & (misses <= np.quantile(misses, 1 - RUNAWAYS, 1, keepdims=True))
    )


def _beats_holding(runs: FreeRuns, steps: int) -> bool:
    """Its own first prediction may be held too, or merely smoothing the noise would pass."""
    held = (runs.first[None], runs.predicted[:1])[: 1 + (steps > 1)]
    ours, *theirs = ((runs.error(each)[:steps] ** 2).mean() for each in (runs.predicted, *held))
    return bool(ours < 0.95 * min(theirs))


def _holding(model: Ensemble, runs: FreeRuns) -> tuple[int, int]:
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
    if not model.architecture.actions_matter:
        yield "No action has an effect that stands out from the noise and the drift in the log."


def _doubts(model: Ensemble, responses: StepResponses) -> Iterator[str]:
    signals, steps = model.signals, model.data.steps
    for gain in responses.against_signs[:MOST_NAMED]:
        yield f"The gain {gain.name} could not be given its stated sign: the log says otherwise."
    uncertain = [g for g in responses.gains if g.uncertain and g.source in signals.actions]
    # An unstable rig has no steady gains.
    uncertain = [] if model.architecture.runaway else uncertain
    uncertain.sort(key=lambda gain: abs(gain.value) / gain.margin)
    for gain in uncertain[:MOST_NAMED]:
        advice = f" If you know its sign, state it: signs={{{gain.name!r}: 1}} or -1."
        yield (
            f"The gain from {gain.source} to {gain.state} is uncertain: {gain.value:.2g} ± "
            f"{gain.margin:.2g} across refits." + advice * (not gain.stated)
        )
    if len(uncertain) > MOST_NAMED:
        yield f"So are {len(uncertain) - MOST_NAMED} more gains."
    for state, source in correlated_errors(model)[:MOST_NAMED]:
        if source in signals.actions:
            yield (
                f"The errors in {state} follow earlier moves of {source}, so the model misses part "
                "of what it does."
            )
    for name, unit in zip(signals.states, model.scaling.states.unit, strict=True):
        if not unit:
            yield f"{name} never moves, so the model takes it for a constant."
    settles = any(g.settles for g in responses.gains) and not model.architecture.runaway
    if settles and steps < FEWEST_SETTLINGS * model.settling:
        yield (
            f"The log has {steps:,} steps and the rig takes about {model.settling:,} to settle, so "
            "its steady gains are extrapolated. A longer log would pin them down."
        )


def correlated_errors(model: Ensemble) -> list[tuple[str, str]]:
    """The residual tests that fail: a state, and the column whose past its errors follow."""
    if not model.rivals:
        return []
    signals, rows = model.signals, min(model.data.steps, 2 * RECIPE.log.batch)
    failed = model.residuals.abs().amax(0) > max(SIGNIFICANT, SIZEABLE * rows**0.5)
    return [
        (
            signals.states[state],
            (signals.states[state], *signals.actions, *signals.disturbances)[source],
        )
        for state, source in failed.nonzero().tolist()
    ]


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
