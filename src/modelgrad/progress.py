"""Live progress on a terminal, and silence anywhere else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(title: str, total: int, unit: str) -> Iterator[Callable[..., None]]:
    """Yield `show(done, **figures)`. A figure stays on the line until it is given anew."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda done, **figures: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    count = f"{{task.completed}}/{{task.total}} {unit}"
    columns = (title, BarColumn(16), count, "{task.description}", TimeRemainingColumn(), "left")
    with Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task, shown = display.add_task("", total=total), {}

        def show(done: int, **figures: float | None) -> None:
            shown.update({name: value for name, value in figures.items() if value is not None})
            text = "  ".join(f"{name} {value:.4g}" for name, value in shown.items())
            display.update(task, completed=done, description=text.replace("_", " "))

        yield show


@contextmanager
def recording(updates: int, metrics: list[dict]) -> Iterator[Callable[..., None]]:
    with progress("Training the controller", updates, "updates") as show:

        def record(done: int, imagined_reward: float) -> None:
            metrics.append({"stage": "control", "update": done, "reward": imagined_reward})
            show(done, imagined_reward=imagined_reward)

        yield record
