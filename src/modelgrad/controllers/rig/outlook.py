"""What the model expects of a regulator: its reach, and its step responses beside a PID's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from modelgrad.controllers.rig.linear import Layout
from modelgrad.controllers.rig.regulator import Regulator
from modelgrad.controllers.rig.rig_world import RigWorld
from modelgrad.controllers.rig.task import usual_range
from modelgrad.controllers.world import imagine

# Each case has a gain, and steps of extra delay.
CASES = {
    "As modelled": (1.0, 0),
    "Gain 70%": (0.7, 0),
    "Gain 130%": (1.3, 0),
    "One more step of delay": (1.0, 1),
}
# A step response has not settled if this share of the step is left in its last fifth.
UNSETTLED = 0.1


def reach(world: RigWorld) -> list[str]:
    """Sentences on the set points that can be held, and on the limits' margins."""
    survey, task, scale = world.survey, world.task, world.model.scaling.states
    names, allowed, notes = world.model.signals.states, world.allowed_points, []
    for end, state in zip(*np.nonzero(np.isfinite(world.aims)), strict=True):
        aim = world.aims[end, state] * scale.unit[state] + scale.centre[state]
        notes.append(
            f"To keep {names[state]} {('above', 'below')[end]} {task.limits[end, state]:g}, the "
            f"controller aims no {('lower', 'higher')[end]} than {aim:.4g}."
        )
    if not allowed.any():
        return [*notes, "No operating point was found within the limits, so they may not be kept."]
    source = "the model can hold within the bounds" if survey.settles else "the log covers"
    held = scale.restore(usual_range(survey.states[allowed]))
    for state in task.tracked:
        low, high = held[:, state]
        notes.append(f"Set points of {names[state]} that {source}: about {low:.4g} to {high:.4g}.")
    if len(task.tracked) > 1:
        notes.append("Not every combination of those set points can be held at once.")
    return notes


@torch.no_grad()
def responses(world: RigWorld, regulator: Regulator, pid: Regulator, steps: int) -> dict[str, Any]:
    """A record of one step of the set points in each case: the ensemble's mean, in user units."""
    model, survey, tracked = world.model, world.survey, world.task.tracked
    allowed, members = world.allowed_points, model.architecture.members
    points = np.flatnonzero(allowed if allowed.any() else ~allowed)
    points = points[survey.states[points, tracked[0]].argsort()]
    first, second = points[len(points) // 4], points[3 * len(points) // 4]
    set_points = np.tile(survey.states[second, tracked], (steps, 1))
    gains, late = np.tile(list(CASES.values()), (members, 1)).T[..., None]
    before = max(Regulator.history, model.architecture.history)
    scene = world.author.step_test(first, set_points, gains, late, before)

    def played(policy: Regulator) -> dict[str, list]:
        rollout = imagine(world, policy, scene, None)
        states = rollout.observations[:-1, :, : len(model.signals.states)]
        states, actions = (
            each.unflatten(1, (members, -1)).mean(1).nan_to_num().permute(1, 2, 0).cpu().numpy()
            for each in (states, rollout.actions)
        )
        return {
            "states": _listed(model.scaling.states.restore(states.mT).mT[:, shown]),
            "actions": _listed(model.scaling.actions.restore(actions.mT).mT),
        }

    limited = np.flatnonzero(np.isfinite(world.task.limits).any(0)).tolist()
    shown = [*tracked, *(state for state in limited if state not in tracked)]
    return {
        "stage": "responses",
        "cases": list(CASES),
        "states": [model.signals.states[state] for state in shown],
        "set_points": _listed(model.scaling.states.restore(survey.states[second])[tracked]),
        "limits": [
            [end for end in ends if np.isfinite(end)]
            for ends in world.task.limits.T[shown].tolist()
        ],
        "controller": played(regulator),
        "pid": played(pid),
        "pid_gains": _listed(_pid_gains(world, pid)),
    }


def doubts(record: Mapping[str, Any]) -> list[str]:
    """A warning if, in some case, the predicted response does not settle."""
    set_points = np.array(record["set_points"])[:, None]
    errors = abs(np.array(record["controller"]["states"])[:, : len(set_points)] - set_points)
    left = errors[..., -max(1, errors.shape[-1] // 5) :].mean(-1).sum(-1)
    failed = np.array(record["cases"])[left > UNSETTLED * errors[..., 0].sum(-1)]
    if not len(failed):
        return []
    return [
        f"In the model, a step of the set point has not settled after {errors.shape[-1]} rows "
        f"({', '.join(failed).lower()}). See the report's step responses before you use this "
        "controller."
    ]


def _pid_gains(world: RigWorld, pid: Regulator) -> Float[np.ndarray, "tracked action 3"]:
    """The proportional, integral and derivative gains, in the user's units and in rows."""
    layout, scaling = Layout(pid), world.model.scaling
    direct = (pid.linear.weights[0][0] * pid.sensitivity[:, None] * pid.authority).cpu().numpy()
    derivative = -np.tensordot(layout.lags, direct[layout.states[1:, layout.tracked]], 1)
    gains = np.stack([direct[layout.error], pid.integral_gain[0].cpu().numpy(), derivative], -1)
    return gains * np.outer(scaling.states.gain[layout.tracked], scaling.actions.unit)[..., None]


def _listed(values: np.ndarray) -> list:
    """With no more digits than float32 has, to keep the run's metrics short."""
    return values.astype(np.float32).astype(str).astype(float).tolist()
