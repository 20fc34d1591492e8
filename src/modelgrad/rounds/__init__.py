"""One round of `train` for each method: take some real steps, then learn from them."""

from typing import Any, Protocol

from modelgrad.agent import Agent


class Rounds(Protocol):
    def run(self, steps_left: int) -> dict[str, Any]:
        """Take at most this many steps, and learn. Returns figures for the metrics."""

    def agent(self) -> Agent:
        """What has been learned so far, as a copy that later rounds leave alone."""
