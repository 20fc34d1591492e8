"""Live progress on a terminal and in a notebook, and silence anywhere else."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Draw = Callable[[int, str], None]
# Seconds between a notebook's updates.
PAUSE = 0.2
_showing = ContextVar("showing", default=False)


@contextmanager
def progress(title: str, total: int, unit: str) -> Iterator[Callable[..., None]]:
    """Yield `show(done, **figures)`. A figure stays on the line until it is given anew."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    is_terminal = sys.stderr and sys.stderr.isatty()
    bar = _in_notebook if hasattr(shell, "kernel") else _on_terminal if is_terminal else None
    if bar is None or _showing.get():
        yield lambda done, **figures: None
        return

    def show(done: int, **figures: float | None) -> None:
        shown.update({name: value for name, value in figures.items() if value is not None})
        text = "  ".join(f"{name} {value:.4g}" for name, value in shown.items())
        draw(done, text.replace("_", " "))

    shown: dict[str, float] = {}
    token = _showing.set(True)
    try:
        with bar(title, total, unit) as draw:
            yield show
    finally:
        _showing.reset(token)


@contextmanager
def _in_notebook(title: str, total: int, unit: str) -> Iterator[Draw]:
    """Plain HTML, which needs no widgets."""
    from IPython.display import display

    def line(done: int, words: str) -> dict[str, str]:
        bar = f'{title} <progress value="{done}" max="{total}"></progress> {html.escape(words)}'
        return {"text/html": f"<pre>{bar}</pre>", "text/plain": f"{title} {words}"}

    handle, due, latest = display(line(0, ""), raw=True, display_id=True), 0.0, ""

    def draw(done: int, text: str) -> None:
        nonlocal due, latest
        latest = text
        if time.monotonic() >= due:
            handle.update(line(done, f"{done}/{total} {unit}  {text}"), raw=True)
            due = time.monotonic() + PAUSE

    yield draw
    # The line stays, and work that ended within its budget must not look stuck.
    handle.update(line(total, f"done  {latest}"), raw=True)


@contextmanager
def _on_terminal(title: str, total: int, unit: str) -> Iterator[Draw]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    count = f"{{task.completed}}/{{task.total}} {unit}"
    columns = (title, BarColumn(16), count, "{task.description}", TimeRemainingColumn(), "left")
    with Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task("", total=total)
        yield lambda done, text: display.update(task, completed=done, description=text)


@contextmanager
def recording(updates: int, metrics: list[dict]) -> Iterator[Callable[..., None]]:
    with progress("Training the controller", updates, "updates") as show:

        def record(done: int, imagined_reward: float) -> None:
            metrics.append({"stage": "control", "update": done, "reward": imagined_reward})
            show(done, imagined_reward=imagined_reward)

        yield record
