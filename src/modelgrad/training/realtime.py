"""Learning in a thread beside the acting, for an environment that runs on its own clock."""

import contextvars
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager

from modelgrad.data.collector import Actor, Collector

# The seconds after which the learner must let a waiting actor run Python. The default is 0.005.
TURN = 5e-5


class Stopped(Exception):
    """Ends the learner, after the acting has failed."""


class Pacer:
    """Steps the environment without a pause, by whichever actor the learner handed over last."""

    def __init__(self, collector: Collector, steps: int) -> None:
        self._collector, self._steps, self._seen = collector, steps, collector.journal.steps
        self._actor: Actor | None = None
        self._ready, self._stopped = threading.Event(), threading.Event()

    def collect(self, actor: Actor, steps: float) -> None:
        """For the learner: swap the actor, and wait for so many steps that it has not seen."""
        journal, self._actor = self._collector.journal, actor
        self._ready.set()
        while not self._stopped.wait(0.005):
            if journal.steps >= min(self._seen + steps, self._steps):
                self._seen = journal.steps
                return
        raise Stopped

    def run[Result](
        self, learn: Callable[[], Result], halting: AbstractContextManager[None]
    ) -> Result:
        """The environment stays in the caller's thread, which also gets Ctrl-C. `halting` is left
        at once on a failure, before the learner has ended."""
        with _responsive(), ThreadPoolExecutor(1) as pool:
            learner = pool.submit(contextvars.copy_context().run, learn)
            learner.add_done_callback(lambda _: self._ready.set())
            try:
                with halting:
                    self._ready.wait()
                    while (
                        self._actor
                        and not learner.done()
                        and self._collector.journal.steps < self._steps
                    ):
                        self._collector.run(self._actor, 1)
                    return learner.result()
            finally:
                self._stopped.set()


@contextmanager
def _responsive() -> Iterator[None]:
    """A full garbage collection would hold every thread while it visits PyTorch's objects."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(TURN)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval)
