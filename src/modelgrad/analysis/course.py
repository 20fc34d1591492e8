"""A regulator that looks ahead, played through stretches of the log's known columns."""

from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float

from modelgrad.analysis.closed_loop import listed
from modelgrad.controllers.world import imagine
from modelgrad.models.dynamics import BOUND
from modelgrad.regulation.regulator import Regulator
from modelgrad.regulation.world import RigWorld

# Each model plays this many stretches. One is three previews or paces long, within these rows.
STRETCHES, SHORTEST, LONGEST = 4, 200, 900


class Course(NamedTuple):
    """In standard units, after a lead in which the start is forgotten."""

    states: Float[np.ndarray, "time row state"]
    actions: Float[np.ndarray, "time row action"]
    known: Float[np.ndarray, "time row known"]
    set_points: Float[np.ndarray, "time row tracked"]
    limits: Float[np.ndarray, "2 time row state"]

    @property
    def headroom(self) -> Float[np.ndarray, "2 time row state"]:
        """Negative beyond a limit."""
        return np.stack([self.states - self.limits[0], self.limits[1] - self.states])


def course_length(world: RigWorld) -> int:
    return int(np.clip(3 * max(world.task.layout.preview, world.plant.pace), SHORTEST, LONGEST))


@torch.no_grad()
def play(world: RigWorld, regulator: Regulator, length: int, along: int | None = None) -> Course:
    """With noise and loads. The set points move, or keep `along` the lower or the upper limit."""
    sampler, task, members = world.sampler, world.task, world.model.architecture.members
    random, steps, rows = np.random.default_rng(0), 4 * length // 3, world.replay.step_rows
    starts = np.tile(rows[:: len(rows) // STRETCHES][:STRETCHES], members)
    known = sampler.forecaster.logged(starts, steps + 1 + task.layout.preview)
    shifts = np.stack([known[:steps] @ each for each in world.limits.slide])
    if along is None:
        middle = np.tile(world.limits.offered.mean(0), (STRETCHES, 1))
        set_points = np.tile(
            sampler.references.moving(middle, np.arange(steps + 0.0), random), (members, 1)
        )
    else:
        set_points = (world.limits.aims[along] + shifts[along])[..., task.tracked]
    scenario = sampler.step_test(set_points, world.history, random, noisy=1, known=known)
    rollout = imagine(world, regulator, scenario, None)
    states, actions = (
        each.nan_to_num(BOUND).cpu().numpy()[-length:]
        for each in (rollout.carries[:-1, :, : len(world.plant.noise)], rollout.actions)
    )
    limits = world.limits.given[:, None, None] + shifts
    # Each set point is shown from the step after its own.
    shown = np.concatenate([set_points[:1], set_points[:-1]])
    return Course(states, actions, known[:steps][-length:], shown[-length:], limits[:, -length:])


def course_record(world: RigWorld, ours: Course, pid: Course | None) -> dict[str, Any]:
    """A line for the agent's metrics: the first stretch on the first model, in the user's units."""
    signals, scaling, task = world.model.signals, world.model.scaling, world.task
    shown = [
        *dict.fromkeys([*task.tracked, *np.flatnonzero(np.isfinite(task.limits).any(0)).tolist()])
    ] or [0]
    units = scaling.states.unit

    def played(course: Course) -> dict[str, Any]:
        parts = (torch.from_numpy(each).float() for each in course[:3])
        reward = (
            task.reward
            and float(task.reward(*(each.to(world.costs.picker) for each in parts)).mean())
            * task.reward.unit
            + task.reward.centre
        )
        errors = abs(course.states[..., task.tracked] - ours.set_points) * units[task.tracked]
        return {
            "states": listed(scaling.states.restore(course.states[:, 0]).T[shown]),
            "actions": listed(scaling.actions.restore(course.actions[:, 0]).T),
            "reward": reward,
            "error": float(errors[..., 0].mean()) if task.tracked else None,
            "outside": float(((-course.headroom).clip(0) * units).sum((0, 3)).mean()),
        }

    limits = scaling.states.restore(ours.limits[:, :, 0]).transpose(2, 0, 1)[shown]
    return {
        "stage": "course",
        "states": [signals.states[state] for state in shown],
        "limits": [[listed(end) for end in ends if np.isfinite(end).all()] for ends in limits],
        "set_points": listed(
            (ours.set_points[:, 0] * units[task.tracked] + scaling.states.centre[task.tracked]).T
        ),
        "known": listed(scaling.known.restore(ours.known[:, 0]).T),
        "controller": played(ours),
        "pid": pid and played(pid),
    }
