"""What the model expects of a regulator: its reach, and its step responses beside a PID's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from modelgrad.analysis.verdict import Verdict
from modelgrad.controllers.world import imagine
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.responses import settling_time
from modelgrad.regulation.linear import FeatureIndex
from modelgrad.regulation.regulator import Regulator
from modelgrad.regulation.world import RigWorld

# Each case has a gain, and steps of extra delay.
CASES = {
    "As modelled": (1.0, 0),
    "Gain 70%": (0.7, 0),
    "Gain 130%": (1.3, 0),
    "One more step of delay": (1.0, 1),
}
# A response has settled once it stays within this share of the step.
SETTLED = 0.05
# It is followed for this many times the rig's pace, within these numbers of rows.
PACES, SHORTEST, LONGEST = 5, 50, 2000


def reach(world: RigWorld) -> list[str]:
    """Sentences on the set points that can be held, and on the limits' margins."""
    plant, task, scale = world.plant, world.task, world.model.scaling.states
    names, limits, notes = world.model.signals.states, world.limits, []
    for end, state in zip(*np.nonzero(np.isfinite(limits.aims) & ~task.moving), strict=True):
        aim = limits.aims[end, state] * scale.unit[state] + scale.centre[state]
        notes.append(
            f"To keep {names[state]} {('above', 'below')[end]} {task.limits[end, state]:g}, the "
            f"controller aims no {('lower', 'higher')[end]} than {aim:.4g}."
        )
    if not limits.attainable:
        return notes
    for state, ends in zip(task.tracked, limits.offered.T, strict=True):
        (low, high), cuts = (
            each * scale.unit[state] + scale.centre[state]
            for each in (ends, plant.vouched[:, state])
        )
        notes.append(
            f"Set points of {names[state]} can be held from about {low:.4g} to {high:.4g}. Any "
            f"outside {cuts[0]:.4g} to {cuts[1]:.4g} is cut back: the data cannot vouch for it."
        )
    if len(task.tracked) > 1:
        notes.append("Not every combination of those set points can be held at once.")
    return notes


def hold_time(world: RigWorld) -> int:
    """The rows for which a step is followed."""
    wanted = max(PACES * world.plant.pace, SHORTEST, round(2 * (world.task.settle or 0)))
    return min(wanted, LONGEST)


@torch.no_grad()
def responses(world: RigWorld, regulator: Regulator, pid: Regulator) -> dict[str, Any]:
    """A record of one step of the set points in each case: the ensemble's mean, in user units."""
    model, plant, tracked = world.model, world.plant, world.task.tracked
    points, members = np.flatnonzero(world.limits.allowed), model.architecture.members
    points = points[plant.states[points, tracked[0]].argsort()]
    first, second = points[len(points) // 4], points[3 * len(points) // 4]
    steps = hold_time(world)
    # The first set point is held for a while, so that the step begins from rest.
    # Drawn toward the middle, the set points stay within reach of a rig that differs.
    ends = 0.6 * plant.states[[first, second]] + 0.4 * plant.states[points].mean(0)
    gains, late = np.tile(list(CASES.values()), (members, 1)).T[..., None]
    set_points = np.repeat(ends[:, None, tracked], [steps, steps + 1], 0).repeat(len(gains), 1)
    scenario = world.sampler.step_test(
        set_points, world.history, np.random.default_rng(0), 0, gains, late
    )

    def played(policy: Regulator) -> dict[str, list]:
        rollout = imagine(world, policy, scenario, None)
        states = rollout.observations[steps + 1 : -1, :, : len(model.signals.states)]
        states, actions = (
            each.unflatten(1, (members, -1)).mean(1).nan_to_num().permute(1, 2, 0).cpu().numpy()
            for each in (states, rollout.actions[steps + 1 :])
        )
        return {
            "states": listed(model.scaling.states.restore(states.mT).mT[:, shown]),
            "actions": listed(model.scaling.actions.restore(actions.mT).mT),
        }

    limited = np.flatnonzero(np.isfinite(world.task.limits).any(0)).tolist()
    shown = [*tracked, *(state for state in limited if state not in tracked)]
    return {
        "stage": "responses",
        "cases": list(CASES),
        "states": [model.signals.states[state] for state in shown],
        "set_points": listed(model.scaling.states.restore(ends[1])[tracked]),
        "limits": [
            [end for end in pair if np.isfinite(end)]
            for pair in np.where(world.task.moving, np.inf, world.task.limits).T[shown].tolist()
        ],
        "controller": played(regulator),
        "pid": played(pid),
        "pid_gains": listed(_pid_gains(world, pid)),
    }


def step_figures(record: Mapping[str, Any], key: str) -> Iterator[tuple[float, float, int | None]]:
    """In each case, the first tracked state's mean error and overshoot, and the rows to settle."""
    for states in record[key]["states"]:
        errors = np.array(states[: len(record["set_points"])]).T - record["set_points"]
        rows = int(settling_time(errors, SETTLED * abs(errors[0]).max()).max())
        overshoot = max(0, -(errors[:, 0] / (errors[0, 0] or 1)).min())
        yield abs(errors[:, 0]).mean(), overshoot, rows if rows < len(errors) else None


def _pid_gains(world: RigWorld, pid: Regulator) -> Float[np.ndarray, "tracked action 4"]:
    """The gains P, I and D, and the gain on the set point itself, in user units and in rows."""
    places, scaling = FeatureIndex(pid), world.model.scaling
    direct = (pid.linear.weights[0][0] * pid.sensitivity[:, None] * pid.authority).cpu().numpy()
    derivative = -np.tensordot(places.lags, direct[places.states[1:, places.tracked]], 1)
    integral = pid.integral_gain[0].cpu().numpy()
    gains = np.stack([direct[places.error], integral, derivative, direct[places.set_points[0]]], -1)
    return gains * np.outer(scaling.states.gain[places.tracked], scaling.actions.unit)[..., None]


def listed(values: np.ndarray) -> list:
    """With no more digits than float32 has, to keep the run's metrics short."""
    return values.astype(np.float32).astype(str).astype(float).tolist()


def regulator_verdict(
    policy: Regulator, model: Ensemble | None, metrics: Sequence[Mapping[str, Any]]
) -> Verdict:
    """The verdict of the closed-loop tests that `control` ran."""
    for record in (each for each in reversed(metrics) if each["stage"] == "verdict"):
        return Verdict(record["verdict"], tuple(record["reasons"]), experiment=record["experiment"])
    return Verdict(
        "caution", ("It has not been tested in closed loop. Fit and control again for that.",)
    )
