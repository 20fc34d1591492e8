"""`train`: collect, fit and control, round after round."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from modelgrad.agent import Agent
from modelgrad.compute.runtime import Random, choose_device, learning
from modelgrad.data.collecting import Collector
from modelgrad.data.journal import Journal
from modelgrad.data.trajectories import Signals
from modelgrad.envs.interface import Environment, opened
from modelgrad.errors import InputError
from modelgrad.models.selection import FEWEST_STEPS, default_width
from modelgrad.progress import progress
from modelgrad.rounds import CemRounds, ModelRounds, ReinforceRounds, Rounds
from modelgrad.runs import RunFolder
from modelgrad.settings import TrainSettings
from modelgrad.storage import PathLike

DIRECT = {"cem": CemRounds, "reinforce": ReinforceRounds}
COPIES = 16


def train(
    env: Environment,
    *,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callback: Callable[[Agent], bool | None] | None = None,
    **options: Any,
) -> Agent:
    """Learn a controller in `steps` real steps. Options: see `TrainSettings`.

    With `out`, every step reaches that folder as it is taken, and `resume` goes on from there.
    `callback(agent)` is called after each round, and stops the training by returning True.
    """
    settings = TrainSettings.of(options)
    if settings.steps is None or settings.steps < FEWEST_STEPS:
        raise InputError(f"Give steps, the number of real steps to take: at least {FEWEST_STEPS}.")
    if resume and out is None:
        raise InputError("resume needs out, the folder of the run to go on with.")
    direct = settings.method in DIRECT
    with ExitStack() as stack:
        envs, interface = stack.enter_context(
            opened(env, settings.env_kwargs, COPIES if direct else 1)
        )
        signals = Signals.of(interface)
        folder = None if out is None else stack.enter_context(RunFolder(out))
        earlier = folder and folder.begin(signals, settings, resume, overwrite)
        journal = Journal(signals, folder and folder.journal)
        collector = Collector(envs, journal, settings.seed)
        width = settings.width or default_width(signals)
        random = Random(
            settings.seed + journal.steps,
            "cpu" if direct else choose_device(settings.device, width),
        )
        with learning():
            rounds: Rounds = DIRECT.get(settings.method, ModelRounds)(
                collector, settings, random, earlier
            )
        show = stack.enter_context(progress("Training", settings.steps, "steps"))
        agent, metrics = earlier, earlier.metrics if earlier else []
        while agent is None or agent.steps < settings.steps:
            started, finished = time.perf_counter(), len(collector.finished)
            with learning():
                record = rounds.run(max(settings.steps - journal.steps, 0))
                agent = rounds.agent()
            returns = [episode.total_reward for episode in collector.finished[finished:]]
            record |= {
                "stage": "round",
                "steps": journal.steps,
                "seconds": time.perf_counter() - started,
            }
            record["return"] = float(np.mean(returns)) if returns else None
            agent.metrics = metrics = [*metrics, record]
            show(
                journal.steps,
                model_error=record.get("model_error"),
                episode_return=record["return"],
            )
            if folder:
                folder.checkpoint(agent)
            if callback and callback(agent):
                break
        if folder:
            folder.write(agent)
        return agent
