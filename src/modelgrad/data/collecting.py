"""`collect`: random steps in a real environment."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from modelgrad.data.collector import collector_for
from modelgrad.data.exploration import RandomActor
from modelgrad.data.journal import Journal
from modelgrad.data.signals import Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.envs.interface import Environment, opened
from modelgrad.errors import InputError
from modelgrad.progress import progress
from modelgrad.settings import CollectSettings
from modelgrad.storage import PathLike, Throttled


def collect(
    env: Environment, *, out: PathLike | None = None, overwrite: bool = False, **options: Any
) -> Trajectories:
    """Act at random for `steps` steps or `episodes` episodes. Options: see `CollectSettings`.

    With `out`, that table is kept up to date, and holds the steps taken if collecting is cut short.
    """
    settings = CollectSettings.of(options)
    if (settings.steps is None) == (settings.episodes is None):
        raise InputError("Say how much to collect: give either steps or episodes.")
    if out and Path(out).exists() and not overwrite:
        raise InputError(f"{out} already exists. Choose another name, or overwrite it.")
    unit, total = ("steps", settings.steps) if settings.steps else ("episodes", settings.episodes)
    with opened(env, settings.env_kwargs) as (envs, interface):
        journal = Journal(Signals.of(interface))
        collector = collector_for(envs, journal, settings.seed)
        random = np.random.default_rng(settings.seed)
        actor = RandomActor(journal.signals, random, settings.exploration == "correlated")
        with progress("Collecting", total or 0, unit) as show, _kept(journal, out) as offer:
            while (left := (total or 0) - getattr(journal, unit)) > 0:
                collector.run(actor, **{unit: min(left, collector.size)})
                offer()
                show(getattr(journal, unit))
    return journal.data()


@contextmanager
def _kept(journal: Journal, out: PathLike | None) -> Iterator[Callable[[], None]]:
    """Write the table now and then, and at the end however that comes."""
    if out is None:
        yield lambda: None
        return
    from modelgrad.data.tables.writing import write

    saver = Throttled(lambda: write(journal.data(), out, overwrite=True))
    try:
        yield saver.offer
    finally:
        if journal.steps:
            saver.save()
