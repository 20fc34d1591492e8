"""The part of `control` that makes a regulator for a rig, and tests it in closed loop."""

import logging

from modelgrad.analysis import closed_loop
from modelgrad.compute.runtime import Random
from modelgrad.controllers.policy import Policy
from modelgrad.models.ensemble import Ensemble
from modelgrad.progress import recording
from modelgrad.regulation.design import Design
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
    note(design.world.task.notes, logging.WARNING)
    if not design.world.limits.attainable:
        note(
            ["No operating point lies within the limits, so they may not be kept."], logging.WARNING
        )
    note(closed_loop.reach(design.world), logging.INFO)
    with recording(design.updates, metrics) as record:
        regulator, pid = design.learn(record)
    if pid:
        metrics.append(closed_loop.responses(design.world, regulator, pid))
        note(closed_loop.doubts(metrics[-1]), logging.WARNING)
    return regulator
