"""Supervised learning of a model, a round of updates at a time."""

import math
from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from modelgrad.compute.capture import Captured
from modelgrad.compute.optimizer import Adam, schedule
from modelgrad.compute.runtime import Random
from modelgrad.data.replay import Window
from modelgrad.data.trajectories import Trajectories
from modelgrad.models.model import Model
from modelgrad.models.outcomes import Column

BATCH = 32  # rows for each member
RATE = 1e-2
DECAY = 0.01
RECENT = 0.25
RARE = 0.06
# Each point of the training curves is the mean over a tenth of a round, or this many updates.
UPDATES_PER_POINT = 100


class Fitter:
    """Holds a model's optimisers and captured updates, so that it can go on as the data grows."""

    def __init__(
        self, model: Model, random: Random, batch: int | None = None, rate: float | None = None
    ):
        self.model, self.random = model.to(random.device), random
        self.batch, self.rate, self.updates = batch or BATCH, rate or RATE, 0
        networks = {
            "state": model.dynamics,
            "reward": model.outcomes.reward_network,
            "end": model.outcomes.end_network,
        }
        self._optimizers = {n: Adam(net.parameters(), decay=DECAY) for n, net in networks.items()}
        members = torch.arange(model.architecture.members, device=random.device)
        self._member = members.repeat_interleave(self.batch)[:, None].float()
        self._losses = {
            "state": self._state_loss,
            "reward": self._reward_loss,
            "end": self._end_loss,
        }
        self._parts: list[str] = []
        self.take(model.data, first=not model.metrics)

    def take(self, data: Trajectories, first: bool = False) -> None:
        """Learn from this data from now on. It begins with the data so far."""
        model = self.model
        model.data, model.scaling = data, model.scaling.updated(data)
        self.replay = model.replay()
        model.dynamics.calibrate(self.replay, model.scaling, first)
        model.outcomes.calibrate(self.replay)
        wanted = {"state": True, "reward": model.reward_varies, "end": model.terminates}
        parts = [name for name in wanted if wanted[name]]
        if parts != self._parts:
            self._parts, self._update = parts, Captured(self._descend)

    def learn(self, updates: int, show: Callable[..., None] | None = None, fresh: int = 0) -> None:
        """One round with a falling rate. The last `fresh` steps get more than their share."""
        architecture = self.model.architecture
        rates = schedule(self.rate, updates, self.random.device)
        stride = min(UPDATES_PER_POINT, math.ceil(updates / 10))
        for first in range(0, updates, stride):
            rows = self._rows(min(stride, updates - first), fresh)
            batches = self.replay.batches(rows, architecture.history, architecture.horizon)
            totals = torch.zeros(len(self._parts), 2, 2, device=self.random.device)
            for packed, rate in zip(batches, rates[first : first + stride], strict=True):
                totals += self._update(packed, rate)[0]
            self.updates += len(rows)
            point = self._point(totals)
            self.model.metrics.append(point)
            if show:
                show(first + len(rows), loss=point["state_train"], held_out=point["state_held_out"])

    def _rows(self, updates: int, fresh: int) -> Int[np.ndarray, "update row"]:
        steps, random = self.replay.step_rows, self.random.numpy
        shape = (updates, len(self._member))
        rows, draw = steps[random.integers(len(steps), size=shape)], random.random(shape)
        if fresh:
            recent = steps[-1 - random.integers(min(fresh, len(steps)), size=shape)]
            rows = np.where(draw < RECENT, recent, rows)
        if len(rare := self.replay.rare_rows):
            rows = np.where(draw > 1 - RARE, rare[random.integers(len(rare), size=shape)], rows)
        return rows

    def _descend(
        self, packed: Float[Tensor, "time row column"], rate: Float[Tensor, ""]
    ) -> list[Float[Tensor, "part trained_or_held_out error_or_count"]]:
        window, totals = self.replay.unpack(packed), []
        steps = window.between(self.model.architecture.history, -1)
        held_out = steps.valid * (steps.holder == self._member).float()
        trained = steps.valid - held_out
        for part in self._parts:
            loss, error = self._losses[part](window)
            shares = trained[: len(loss)], held_out[: len(loss)]
            self._optimizers[part].descend((loss * shares[0]).mean(), rate)
            totals += [total for s in shares for total in ((error.detach() * s).sum(), s.sum())]
        return [torch.stack(totals).view(-1, 2, 2)]

    def _state_loss(self, window: Window) -> tuple[Column, Column]:
        return self.model.dynamics.loss(window)

    def _reward_loss(self, window: Window) -> tuple[Column, Column]:
        start = self.model.architecture.history
        step = window.between(start, start + 1)
        states = window.states[start : start + 2]
        error = (
            self.model.rewards(states, step.actions, step.disturbances) - step.rewards
        ).square()
        return (error + HUBER).sqrt(), error

    def _end_loss(self, window: Window) -> tuple[Column, Column]:
        start = self.model.architecture.history
        chance = self.model.outcomes.end_chance(window.states[start + 1 : start + 2])
        ends = window.ends[start : start + 1]
        return -(torch.lerp(1 - chance, chance, ends) + 1e-6).log(), (chance - ends).square()

    def _point(self, totals: Float[Tensor, "part 2 2"]) -> dict:
        point: dict = {"stage": "fit", "update": self.updates, "steps": self.model.data.steps}
        for part, pairs in zip(self._parts, totals.tolist(), strict=True):
            for name, (error, count) in zip(("train", "held_out"), pairs, strict=True):
                point[f"{part}_{name}"] = error / count if count and math.isfinite(error) else None
        return point


HUBER = 0.01
