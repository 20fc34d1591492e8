"""The part of `control` that makes a regulator for a rig, and tests it in closed loop."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from modelgrad.analysis import closed_loop, course, robustness
from modelgrad.analysis.robustness import LoopTest
from modelgrad.analysis.verdict import judge
from modelgrad.compute.runtime import Random
from modelgrad.controllers.policy import Policy
from modelgrad.models.ensemble import Ensemble
from modelgrad.progress import recording
from modelgrad.recipe import RECIPE
from modelgrad.regulation.design import Design
from modelgrad.regulation.regulator import Regulator
from modelgrad.results import Metrics
from modelgrad.settings import ControlSettings

log = logging.getLogger("modelgrad")


def learn_regulator(
    model: Ensemble, settings: ControlSettings, random: Random, metrics: Metrics
) -> Policy:
    def note(sentences: list[str], level: int) -> None:
        for text in sentences:
            metrics.append({"stage": "note", "text": text})
            log.log(level, text)

    design = Design(model, settings, random)
    world = design.world
    note(world.task.notes, logging.WARNING)
    if not world.limits.attainable:
        note(["No operating point lies within the limits."], logging.WARNING)
    with recording(design.updates, metrics) as record:
        regulator, pid = design.learn(record)
    regulator, test = _with_margins(design, regulator)
    test = _within_limits(design, regulator, test)
    note(closed_loop.reach(world), logging.INFO)
    metrics += [closed_loop.responses(world, regulator, pid)] if pid else []
    metrics += [_course(model, design, regulator, pid)] if world.task.looks_ahead else []
    metrics.append(
        robustness.verdict_record(world, test, judge(model, None), settings.method == "mpc")
    )
    return regulator


def _course(
    model: Ensemble, design: Design, regulator: Regulator, pid: Regulator | None
) -> dict[str, Any]:
    """Where nothing is tracked, the PID beside it holds a state at the limit that binds most."""
    world, length = design.world, course.course_length(design.world)
    ours = course.play(world, regulator, length)
    theirs = course.play(world, pid, length) if pid else None
    nearest = np.median(ours.headroom, (1, 2))
    if not pid and np.isfinite(nearest).any():
        end, state = divmod(int(nearest.argmin()), nearest.shape[1])
        holding = replace(
            design.settings, track=[model.signals.states[state]], reward=None, preview=0
        )
        other = Design(model, holding, design.random)
        theirs = course.play(other.world, other.pid(), length, along=end)
    return course.course_record(world, ours, theirs)


def _with_margins(design: Design, regulator: Regulator) -> tuple[Regulator, LoopTest]:
    """While margins are thin or limits are passed, train on against that. Keep the best."""
    tried, updates = [_tested(design, regulator)], 1 + design.updates // 3
    while tried[-1][1].shortfall > 1 and len(tried) < RECIPE.regulator.attempts:
        last = tried[-1][1]
        if last.unstable.any() or (last.thinness > 1 and not last.overshoots):
            design.soften()
        design.heed_limits(last.overshoots and not last.unstable.any(), last.straying)
        with recording(updates, []) as record:
            gentler = design.improve(tried[-1][0], updates, record)
        tried.append(_tested(design, gentler))
    return min(tried, key=lambda each: each[1].shortfall)


def _tested(design: Design, regulator: Regulator) -> tuple[Regulator, LoopTest]:
    """If it overshoots a limit, shorter leaps of the set points may be cure enough."""
    tried = [(regulator, robustness.run_tests(design.world, regulator))]
    while (
        regulator.leap is not None
        and tried[-1][1].overshoots
        and len(tried) <= RECIPE.regulator.attempts
    ):
        shorter = design.shorten_leaps(
            tried[-1][0], tried[-1][1].trespass[:, regulator.tracked] > 0
        )
        tried.append((shorter, robustness.run_tests(design.world, shorter)))
    return tried[0] if tried[-1][1].overshoots else tried[-1]


def _within_limits(design: Design, regulator: Regulator, test: LoopTest) -> LoopTest:
    """While a stable loop breaks a limit by a little, aim further inside it.

    An overshoot may shrink far less than the aim moves, so each retreat is longer than the last.
    """
    for attempt in range(2 * RECIPE.regulator.attempts):
        over = test.trespass
        if test.unstable.any() or test.overshoots or not over.any():
            break
        least = (over > 0) * design.world.plant.widths / 200
        design.retreat(regulator, 1.5 * over + 2**attempt * least)
        test = robustness.run_tests(design.world, regulator)
    return test
