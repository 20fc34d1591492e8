"""The verdict on a regulator: its closed loop with every model that the data cannot rule out."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Complex, Float
from scipy.signal import detrend

from modelgrad.analysis.closed_loop import hold_time
from modelgrad.analysis.course import course_length, play
from modelgrad.analysis.margins import FREQUENCIES, Margins, loops, margins
from modelgrad.analysis.verdict import Trust
from modelgrad.controllers.world import Rollout, imagine
from modelgrad.identification.informativity import under_feedback
from modelgrad.models.dynamics import BOUND
from modelgrad.recipe import RECIPE
from modelgrad.regulation.regulator import Regulator
from modelgrad.regulation.world import RigWorld
from modelgrad.wording import number

# What a good loop has on every model.
ENOUGH = Margins(gain=1.4, phase=20.0, delay=1.0)
# Steps between these places in the range of set points, of which the ends are drawn in a little.
STEPS = np.array([[0.02, 0.98], [0.98, 0.02], [0.02, 0.5], [0.98, 0.75], [0.5, 0.25], [0.9, 0.98]])
# A loop swings if it still moves by this share of the range after a step, its trend aside.
SWING = 0.05
# It is sluggish if it ends this share of the range from its set point.
LEFT = 0.15
# A limit may jump, so it can be passed by this share of a state's range before that counts.
STRAYS = 0.02
# A mode grows if it does so by this share in a row.
GROWS = 1e-3
# The rig alone must also grow by this share at its own pace. Sticking looks like slow growth.
RUNS_AWAY = 0.2
EXPERIMENT = (
    "Log the rig again with larger and more frequent steps, over the range that you need, and fit "
    "again. `modelgrad excite` writes such a signal, which can be added to a controller's output."
)


@dataclass(frozen=True)
class LoopTest:
    """In standard units. Each row is a model with a step of the set points."""

    set_points: Float[np.ndarray, "row tracked"]
    # Whether the loop swung or ran away, and each state's extremes, noise and load included.
    unstable: Bool[np.ndarray, " row"]
    extremes: Float[np.ndarray, "2 state"]
    # How far those lie past the limits.
    trespass: Float[np.ndarray, "2 state"]
    # Whether that is too far for a wider margin to be the cure.
    overshoots: bool
    # How far a state passes a limit that moves: at worst and on average, as shares of its range.
    strayed: Float[np.ndarray, "worst_or_mean state"]
    # Whether too much of the step was left at the end, although no action was at a bound.
    sluggish: Bool[np.ndarray, " row"]
    # Where the rig runs away by itself.
    rig_unstable: Bool[np.ndarray, " row"]
    # For the rows that are stable, and each action that is off its bounds.
    responses: Complex[np.ndarray, "loop frequency"]
    margins: Float[np.ndarray, "loop 3"]

    @property
    def worst(self) -> Margins:
        return Margins(*self.margins.min(0, initial=np.inf).tolist())

    @property
    def straying(self) -> float:
        """Above 1 if limits that move are passed by too much."""
        return float(self.strayed[1].max() / RECIPE.regulator.strays)

    @property
    def thinness(self) -> float:
        """Above 1 if the margins are too thin."""
        worst = np.maximum(np.subtract(self.worst, [1, 0, 0]), 1e-3)
        return float((np.subtract(ENOUGH, [1, 0, 0]) / worst).max())

    @property
    def shortfall(self) -> float:
        """Below 1 if the loop is good enough, and the more above it the worse the loop is."""
        if self.unstable.any():
            return 1000 + self.unstable.mean()
        if self.overshoots:
            return 999 + math.tanh(self.trespass.max() / 10)
        return min(max(self.thinness, self.straying), 998)


@torch.no_grad()
def run_tests(world: RigWorld, regulator: Regulator) -> LoopTest:
    """Play each step on each model, once as modelled, and once with noise, a load, and actions that
    do more beyond their logged range.

    A switch never rests, so stability is that of its mean, while the limits see its ripple too.
    """
    switching, regulator = regulator, regulator.relaxed()
    model, plant, tracked = world.model, world.plant, world.task.tracked
    (low, high), members, steps = world.limits.offered, model.architecture.members, hold_time(world)
    places = np.tile(STEPS.T, 2 * members)[..., None]
    course = np.repeat(low + places * (high - low), [steps // 2, 2 * steps], 0)
    noisy = np.arange(course.shape[1]) // len(STEPS) % 2 == 1
    scenario = world.sampler.step_test(
        course,
        world.history,
        np.random.default_rng(0),
        noisy[:, None],
        beyond=RECIPE.regulator.unlogged * noisy[:, None],
    )
    rollout = imagine(world, regulator, scenario, None)
    carries = rollout.carries[..., : model.dynamics.carry_size]
    linear = loops(
        model.dynamics,
        regulator,
        carries[-1, ~noisy],
        rollout.observations[-1, ~noisy],
        rollout.memory[~noisy],
    )

    def states_of(rollout: Rollout) -> Float[np.ndarray, "time row state"]:
        return (
            rollout.carries[steps // 2 :, :, : len(plant.noise)]
            .nan_to_num(BOUND)
            .double()
            .cpu()
            .numpy()
        )

    states = states_of(rollout)
    focus, tail = tracked or slice(None), states[-steps // 2 :, ~noisy]
    swings = np.ptp(detrend(tail, 0), axis=0) > SWING * np.maximum(plant.spans, plant.widths)
    far = abs(tail[-1] - plant.vouched.mean(0)) > np.ptp(plant.vouched, axis=0) / 2 + plant.widths
    unstable = (swings | far)[:, focus].any(1)
    steady = [each for each, bad in zip(linear, unstable, strict=True) if not bad]
    # A loop that rests in the test and yet grows when linearised is held by friction or a bound.
    steady = [each for each in steady if each.growth(closed=True) < GROWS]
    responses = [
        each.response(action)
        for each in steady
        for action in np.flatnonzero(each.K.any(1)).tolist()
    ]
    if switching.switches:
        states = states_of(imagine(world, switching, scenario, None))
    visited, strayed = states.reshape(-1, states.shape[-1]), np.zeros((2, states.shape[-1]))
    if world.task.looks_ahead:
        along = play(world, switching, course_length(world))
        beyond = np.where(world.task.moving[:, None, None], -along.headroom, 0).clip(0).sum(0)
        visited = np.vstack([visited, *along.states])
        strayed = np.stack([beyond.max((0, 1)), beyond.mean((0, 1))]) / plant.widths
    extremes = np.stack([visited.min(0), visited.max(0)])
    trespass = ((extremes - world.limits.given) * [[-1], [1]]).clip(0) * ~world.task.moving
    left = abs(tail[-1][:, tracked] - course[-1, ~noisy])
    return LoopTest(
        course[-1, ~noisy],
        unstable,
        extremes,
        trespass,
        bool((trespass > RECIPE.regulator.retreat * plant.spans).any()),
        strayed,
        (left > LEFT * (high - low)).any(1) & [each.K.any(1).all() for each in linear],
        np.array(
            [
                each.growth(closed=False) > max(GROWS, RUNS_AWAY / max(plant.pace, 10))
                for each in linear
            ]
        ),
        np.reshape(np.array(responses, complex), (-1, len(FREQUENCIES))),
        np.reshape(list(map(margins, responses)), (-1, 3)),
    )


def verdict_record(
    world: RigWorld, test: LoopTest, trust: Trust, plans: bool = False
) -> dict[str, Any]:
    """A line for the agent's metrics: the verdict, and what the report shows of the test."""
    names, scale, worst = world.model.signals.states, world.model.scaling.states, test.worst
    models = f"the {world.model.architecture.members} models that the data cannot rule out"
    doubts: list[str] = []
    facts: list[str] = []
    flaws = []
    if test.unstable.any():
        flaws.append(
            f"The loop swings or runs away in {test.unstable.sum()} of {len(test.unstable)} tests "
            f"on {models}{_where(world, test, test.unstable)}."
        )
    for end, state in zip(*np.nonzero(test.trespass), strict=True):
        reached, limit = scale.restore(test.extremes)[end, state], world.task.limits[end, state]
        flaws.append(f"{names[state]} reaches {reached:.4g}, past {limit:g}, on one of {models}.")
    for state in np.flatnonzero(test.strayed[0] > 0):
        most, usual = test.strayed[:, state]
        found = flaws if usual > STRAYS else doubts if most > STRAYS else facts
        found.append(
            f"Through stretches of the log, {names[state]} passes a moving limit by up to "
            f"{most * world.plant.widths[state] * scale.unit[state]:.2g}, on one of {models}."
        )
    if not flaws:
        limits = "fixed limits" if test.strayed.any() else "limits"
        facts.insert(0, f"The loop is stable and within its {limits} on all of {models}.")
    if not flaws and len(test.margins):
        gain, phase, delay = (number(each) if each < 1e6 else "any" for each in worst)
        facts.append(f"Its least margins: gain {gain} times, phase {phase}°, delay {delay} rows.")
    if test.thinness > 1:
        doubts.append("Its margins are thin. Try small steps first, and stop if the loop rings.")
    if test.sluggish.any():
        doubts.append(f"It is slow to reach its set point{_where(world, test, test.sluggish)}.")
    if plans:
        doubts.append(
            "These tests are of the policy that the planner departs from. Try small steps first."
        )
    doubts += trust.reasons[: trust.verdict != "good"]
    is_unstable = test.rig_unstable.mean() > 0.1
    # Rivals share the model's form, so they say little where that form has not been borne out.
    if not flaws and (
        (is_unstable and trust.holds_for < trust.needed) or (doubts and _ran_away(world))
    ):
        flaws = ["The rig can run away, which leaves no room for doubt.", *doubts]
    if is_unstable:
        facts.append(
            f"The rig is unstable{_where(world, test, test.rig_unstable)}: no constant action "
            "holds it there, not even the safe one."
        )
    gains = 20 * np.log10(abs(test.responses) + 1e-12)
    phases = np.degrees(np.unwrap(np.angle(test.responses)))
    tightest = np.argsort(test.margins[:, 1])
    shown = tightest[[0, len(tightest) // 2]] if len(tightest) else tightest
    summary: list[Any] = [np.median(test.margins.clip(max=1e6), 0), worst] if len(shown) else []
    return {
        "stage": "verdict",
        "verdict": "unusable" if flaws else "caution" if doubts else "good",
        "reasons": [*(flaws or doubts[:1]), *facts],
        "experiment": EXPERIMENT if flaws else "",
        "margins": np.minimum(summary, 1e6).round(3).tolist(),
        "bode": np.round([gains[shown], phases[shown]], 2).tolist(),
    }


def _ran_away(world: RigWorld) -> bool:
    """Whether, under feedback, the log has brief excursions far past a limit."""
    model, plant = world.model, world.plant
    logged = model.scaling.states.standardize(model.data.states)
    ends = np.stack(
        [
            np.minimum(world.limits.given[0], plant.covered[0]),
            np.maximum(world.limits.given[1], plant.covered[1]),
        ]
    )
    beyond = abs(logged - logged.clip(*ends)) > RECIPE.regulator.retreat * plant.spans
    return bool(beyond.any()) and under_feedback(model.data, model.scaling)


def _where(world: RigWorld, test: LoopTest, rows: Bool[np.ndarray, " row"]) -> str:
    if not world.task.tracked:
        return ""
    state, scale = world.task.tracked[0], world.model.scaling.states
    places = test.set_points[rows, 0] * scale.unit[state] + scale.centre[state]
    span = " to ".join(dict.fromkeys(f"{each:.4g}" for each in (places.min(), places.max())))
    return f", with {world.model.signals.states[state]} at {span}"
