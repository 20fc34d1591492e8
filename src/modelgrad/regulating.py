"""The part of `control` that makes a regulator for a rig, and tests it in closed loop."""

import logging

from modelgrad.analysis import closed_loop, robustness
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
    metrics.append(robustness.verdict_record(world, test, judge(model, None)))
    return regulator


def _with_margins(design: Design, regulator: Regulator) -> tuple[Regulator, LoopTest]:
    """While the margins are thin, train on for a gentler controller. Keep the one with the most."""
    tried, updates = (
        [(regulator, robustness.run_tests(design.world, regulator))],
        1 + design.updates // 3,
    )
    while tried[-1][1].shortfall > 1 and len(tried) < RECIPE.regulator.attempts:
        last = tried[-1][1]
        if last.unstable.any() or not last.overshoots:
            design.soften()
        else:
            design.heed_limits()
        with recording(updates, []) as record:
            gentler = design.improve(tried[-1][0], updates, record)
        tried.append((gentler, robustness.run_tests(design.world, gentler)))
    return min(tried, key=lambda each: each[1].shortfall)


def _within_limits(design: Design, regulator: Regulator, test: LoopTest) -> LoopTest:
    """While a stable loop breaks a limit by a little, aim further inside it."""
    for _ in range(RECIPE.regulator.attempts):
        over = test.trespass
        if test.unstable.any() or test.overshoots or not over.any():
            break
        design.retreat(regulator, 1.5 * over + (over > 0) * design.world.plant.widths / 200)
        test = robustness.run_tests(design.world, regulator)
    return test
