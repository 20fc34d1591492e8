"""`train`: collect, fit and control, round after round."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from modelgrad.agent import Agent
from modelgrad.compute.runtime import Random, choose_device, default_dtype, learning
from modelgrad.controllers.methods import resolved
from modelgrad.controllers.table import is_tabular
from modelgrad.data.collector import Collector, VectorCollector, collector_for
from modelgrad.data.journal import Journal
from modelgrad.data.signals import Signals
from modelgrad.deployment.safeguards import check_settings, for_network, safe_action
from modelgrad.envs.interface import Environment, opened
from modelgrad.envs.vector import Vector
from modelgrad.errors import InputError, import_extra
from modelgrad.models.selection import FEWEST_STEPS, widest_layer
from modelgrad.progress import progress
from modelgrad.runs.live import LiveRun
from modelgrad.settings import TrainSettings
from modelgrad.storage import PathLike, writing
from modelgrad.training.given import Given
from modelgrad.training.model_based import ModelRounds
from modelgrad.training.model_free import CemRounds, DirectRounds, ReinforceRounds
from modelgrad.training.realtime import Pacer
from modelgrad.training.supervision import Supervisor
from modelgrad.training.tabular import TableRounds

Rounds = ModelRounds | DirectRounds | TableRounds
DIRECT = {"cem": CemRounds, "reinforce": ReinforceRounds}
COPIES = 16


def train(
    env: Environment,
    *,
    data: Any = None,
    start: Any = None,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callback: Callable[[Agent], bool | None] | None = None,
    tensorboard: PathLike | None = None,
    **options: Any,
) -> Agent:
    """Learn a controller in `steps` real steps. Options: see `TrainSettings`.

    `data` is earlier experience: what `collect` or `read` returns, a Minari set, or a run.
    `start` is a controller known to be safe: a function of the observation, anything with
    `predict`, a run, or "module:name".
    With `out`, every step reaches that folder as it is taken. `resume` goes on from there until
    there are `steps` in all, with the earlier settings where none are given.
    `callback(agent)` is called after each round, and stops the training by returning True.
    `tensorboard` is a folder for TensorBoard's logs.
    """
    if resume and (out is None or overwrite):
        raise InputError("resume needs out, the folder of the run to go on with, and no overwrite.")
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function, not {callback!r}.")
    with ExitStack() as stack:
        run = None if out is None else stack.enter_context(LiveRun(out))
        settings = TrainSettings.of(run.recall(env, options) if run and resume else options)
        if settings.steps is None or settings.steps < FEWEST_STEPS:
            raise InputError(
                f"Give steps, the number of real steps to take: at least {FEWEST_STEPS}."
            )
        direct = settings.method in DIRECT
        envs, interface = stack.enter_context(
            opened(env, settings.env_kwargs, COPIES if direct else 1)
        )
        signals = Signals.of(interface)
        check_settings(signals, settings)
        given = Given.of(signals, settings, data, start, envs)
        if run and not given.data:
            given = given._replace(data=run.earlier_data())
        for_machine = bool(given.start or settings.limits or settings.realtime)
        if for_machine and isinstance(envs, Vector):
            raise InputError(
                "start, limits and realtime are for one machine, not a vector of them."
            )
        is_plain = not (for_machine or given.names or (run and run.has_model))
        is_default = (settings.method, settings.kind) == ("gradient", "auto")
        tabular = is_plain and is_default and is_tabular(signals)
        steps, settings = settings.steps, settings if tabular else resolved(settings, signals)
        width = widest_layer(signals, settings)
        device = "cpu" if direct else choose_device(settings.device, width)
        journal, saved = (
            run.begin(signals, settings, overwrite, given.names)
            if run
            else (Journal(signals), None)
        )
        agent = Agent.of(saved) if saved else None
        log = _tensorboard(tensorboard, stack) if tensorboard else lambda record: None
        # The user's environment keeps the user's precision.
        context = partial(default_dtype, torch.get_default_dtype())
        safe = safe_action(signals, settings.safe)
        collector = collector_for(envs, journal, settings.seed, safe, True, context=context)
        random = Random(settings.seed + journal.steps, device)
        pacer = Pacer(collector, steps) if settings.realtime else None
        with learning(settings.eager):
            rounds = _rounds(collector, settings, random, agent, given, pacer, tabular)
        show = stack.enter_context(progress("Training", steps, "steps"))

        def after_round(agent: Agent, record: dict[str, Any]) -> bool:
            agent.settings["given"] = given.names
            agent.safeguards = for_network(agent.data, settings)
            if run:
                run.offer(agent)
            log(record)
            show(agent.steps, model_error=record.get("model_error"), **{"return": record["return"]})
            return bool(callback and callback(agent))

        learn = partial(_learn, rounds, collector, agent, settings, after_round)
        halting = _halting(collector, safe if settings.safe else None)
        if pacer:
            agent = pacer.run(learn, halting)
        else:
            with halting:
                agent = learn()
        if run:
            run.finish(agent)
        return agent


def _rounds(
    collector: Collector,
    settings: TrainSettings,
    random: Random,
    agent: Agent | None,
    given: Given,
    pacer: Pacer | None,
    tabular: bool,
) -> Rounds:
    if settings.method in DIRECT:
        return DIRECT[settings.method](collector, settings, random, agent)
    if tabular:
        return TableRounds(collector, settings, random)
    supervisor = None
    if given.start or settings.limits:
        metrics = agent.metrics if agent else []
        supervisor = Supervisor(collector, settings, given.start, random, metrics)
    collect = pacer.collect if pacer else collector.run
    return ModelRounds(collector, settings, random, agent, given, supervisor, collect)


def _learn(
    rounds: Rounds,
    collector: Collector,
    agent: Agent | None,
    settings: TrainSettings,
    after_round: Callable[[Agent, dict[str, Any]], bool],
) -> Agent:
    journal, metrics, steps = collector.journal, agent.metrics if agent else [], settings.steps or 0
    # A resumed run may have all its steps, and still have the last ones to learn from.
    while agent is None or _learned_steps(agent) < max(steps, journal.steps):
        with learning(settings.eager):
            record = _round(rounds, collector, max(steps - journal.steps, 0))
        agent = rounds.agent()
        if not any(each.get("steps") for each in metrics):  # later steps are judged against these
            lengths = agent.data.lengths - 1
            lengths[record.get("idle", [])] = 0
            record["lengths"] = lengths.tolist()
        agent.metrics = metrics = [*metrics, record]
        if after_round(agent, record):
            break
    return agent


@contextmanager
def _halting(collector: Collector, safe: np.ndarray | None) -> Iterator[None]:
    """After any failure, and Ctrl-C, leave the machine with the safe action."""
    steps = collector.journal.steps
    try:
        yield
    except BaseException as failure:
        if safe is not None and (
            collector.journal.steps > steps or not isinstance(failure, InputError)
        ):
            try:
                collector.halt(safe)
            except Exception as error:  # the first failure matters more
                failure.add_note(f"Applying the safe action then failed too, with {error!r}.")
        raise


def _round(rounds: Rounds, collector: Collector, steps_left: int) -> dict[str, Any]:
    """Run one round, and return its line for the metrics."""
    started, finished = time.perf_counter(), len(collector.finished)
    figures = rounds.run(steps_left)
    episodes, places = collector.finished[finished:], collector.journal.places()
    returns = [each.total_reward for each in episodes]
    if successes := [[places[e.number], e.success] for e in episodes if e.success is not None]:
        figures["successes"] = successes
    if isinstance(collector, VectorCollector) and collector.idled:
        figures["idle"] = [places[n] for n in collector.idled if places[n] >= 0]
        collector.idled.clear()
    return figures | {
        "stage": "round",
        "steps": rounds.agent().steps,
        "seconds": time.perf_counter() - started,
        "return": float(np.mean(returns)) if returns else None,
    }


def _learned_steps(agent: Agent) -> int:
    return next((each["steps"] for each in agent.metrics[::-1] if each["stage"] == "round"), 0)


def _tensorboard(folder: PathLike, stack: ExitStack) -> Callable[[dict[str, Any]], None]:
    """A function that logs each figure of a round against the real steps."""
    board = import_extra("torch.utils.tensorboard", "tensorboard")
    with writing(folder):
        writer = stack.enter_context(board.SummaryWriter(str(folder)))

    def log(record: dict[str, Any]) -> None:
        for name, value in record.items():
            if isinstance(value, float):
                writer.add_scalar(f"train/{name}", value, record["steps"])
        writer.flush()

    return log
