"""Supervised learning of a model, a round of updates at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from modelgrad.compute.capture import Captured
from modelgrad.compute.optimizer import Adam, schedule
from modelgrad.compute.runtime import Random
from modelgrad.data.goals import Goals, Relabelled
from modelgrad.data.replay import Window
from modelgrad.data.trajectories import Trajectories
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.outcomes import PerStep
from modelgrad.recipe import RECIPE

UPDATES_PER_POINT = 100


class Fitter:
    """Holds a model's optimisers and captured update, so that it can go on as the data grows."""

    def __init__(
        self,
        model: Ensemble,
        random: Random,
        metrics: Sequence[dict[str, Any]] = (),
        batch: int | None = None,
        rate: float | None = None,
        goals: Goals | None = None,
    ) -> None:
        """A model that has been fitted before comes with its `metrics`."""
        self.model, self.random, self.metrics = model.to(random.device), random, list(metrics)
        # A step of Adam moves a unit in proportion to the numbers that it reads.
        read = max(model.architecture.width, 2 * model.dynamics.state_size)
        wideness = read // RECIPE.model.width or (1 if model.architecture.identified else 0.5)
        usual = RECIPE.model.deep_batch if model.architecture.is_deep else RECIPE.model.batch
        self.batch, self.rate = batch or usual, rate or RECIPE.model.rate / wideness
        self.goals = goals
        self.updates = metrics[-1]["update"] if metrics else 0
        networks = {
            "state": model.dynamics,
            "reward": model.outcomes.reward_network,
            "end": model.outcomes.end_network,
        }
        self._optimizers = {
            n: Adam(net.parameters(), decay=RECIPE.model.weight_decay)
            for n, net in networks.items()
        }
        members = torch.arange(model.architecture.members, device=random.device)
        self._member = members.repeat_interleave(self.batch)[:, None].float()
        self._parts: list[str] = []
        self._form: tuple = ()
        self.take(model.data, first=not metrics)

    def take(self, data: Trajectories, first: bool = False) -> None:
        """Learn from this data from now on. It begins with the data so far."""
        model, old = self.model, self.model.scaling
        model.data, model.scaling = data, old.updated(data)
        if not first:
            model.dynamics.convert(old.states.from_units(model.scaling.states))
            model.outcomes.convert(old, model.scaling)
        self.replay = model.replay()
        if self.goals and self.goals.explain(data):
            self.replay = Relabelled(self.replay, model.scaling, self.goals, self.random.numpy)
        model.dynamics.calibrate(self.replay, model.scaling, first)
        model.outcomes.calibrate(self.replay)
        parts = ["state"] + ["reward"] * model.reward_varies + ["end"] * model.terminates
        if (form := (parts, model.outcomes.jumps, model.outcomes.is_sparse)) != self._form:
            self._form, self._parts, self._update = form, parts, Captured(self._descend, rough=True)

    def learn(self, updates: int, show: Callable[..., None] | None = None, fresh: int = 0) -> None:
        """One round with a falling rate, in which the last `fresh` steps get more than their share.

        A part whose error has run away by the end is put back as it was.
        """
        architecture, metrics, first = self.model.architecture, self.metrics, None
        before, done = {part: self._optimizers[part].weights.clone() for part in self._parts}, 0
        rates = schedule(self.rate, updates, self.random.device)
        rare = self._rare_rows() if fresh else np.zeros(0, int)
        for stage in rates.split(min(UPDATES_PER_POINT, math.ceil(updates / 3))):
            rows = self._rows(len(stage), fresh, rare)
            batches = self.replay.batches(rows, architecture.history, architecture.horizon)
            totals = torch.zeros(len(self._parts), 2, 2, device=self.random.device)
            for packed, rate in zip(batches, stage, strict=True):
                totals += self._update(packed, rate)[0]
                first = first or self._point(totals)
            self.updates, done = self.updates + len(stage), done + len(stage)
            metrics.append(last := self._point(totals))
            if show:
                show(done, loss=last["state_train"], held_out=last["state_held_out"])
        assert first
        for part, weights in before.items():
            was, error = first[f"{part}_train"], last[f"{part}_train"]
            if error is None or error > RECIPE.model.runaway * (1 + (was or 0)):
                self._optimizers[part].restore(weights)

    def error(self, rows: str) -> float:
        """The state model's of late, on the rows that are "train" or "held_out"."""
        errors = [each.get(f"state_{rows}") for each in self.metrics[-3:]]
        return float(np.mean([each for each in errors if each is not None] or [math.inf]))

    def _rows(
        self, updates: int, fresh: int, rare: Int[np.ndarray, " step"]
    ) -> Int[np.ndarray, "update row"]:
        steps, random = self.replay.step_rows, self.random.numpy
        shape = (updates, len(self._member))
        among = np.where(
            random.random(shape) < RECIPE.model.recent, fresh or len(steps), len(steps)
        )
        rows = steps[-1 - (random.random(shape) * among).astype(int)]
        if len(rare):
            lacking = RECIPE.model.rare - len(rare) / len(steps)
            rows = np.where(random.random(shape) < lacking, random.choice(rare, shape), rows)
        return rows

    def _rare_rows(self) -> Int[np.ndarray, " row"]:
        """The steps that earned a sparse reward, which a plain fit would lose. Replaying them more
        also widens that reward while they are few, which leads a policy there."""
        steps = self.replay.step_rows
        if not self.model.outcomes.is_sparse or isinstance(self.replay, Relabelled):
            return steps[:0]
        rewards = self.replay.window(steps, 0, 0).rewards.flatten()
        return steps[(rewards > rewards.median()).cpu().numpy()]

    def _descend(
        self, packed: Float[Tensor, "time row column"], rate: Float[Tensor, ""]
    ) -> list[Float[Tensor, "part trained_or_held_out error_or_count"]]:
        """One update. The held-out rows in the batch are not learned from, but are measured."""
        window, totals = self.replay.unpack(packed), []
        steps = window.between(self.model.architecture.history, -1)
        held_out = steps.valid * (steps.holder == self._member).float()
        for part in self._parts:
            loss, error = self._loss(part, window)
            shares = (steps.valid - held_out)[: len(loss)], held_out[: len(loss)]
            self._optimizers[part].descend((loss * shares[0]).mean(), rate)
            for share in shares:
                totals += [(error.detach() * share).sum(), share.sum()]
        return [torch.stack(totals).view(-1, 2, 2)]

    def _loss(self, part: str, window: Window) -> tuple[PerStep, PerStep]:
        dynamics, outcomes = self.model.dynamics, self.model.outcomes
        if part == "state":
            return dynamics.loss(window)
        start = self.model.architecture.history
        now, following = window.between(start, start + 1), window.states[start + 1 : start + 2]
        if part == "end":
            return outcomes.end_loss(now.ends, now.rewards, following)
        change = dynamics.relative(following - now.states)
        loss, error = outcomes.reward_loss(
            now.rewards, now.states, now.actions, now.disturbances, change
        )
        counted = now.rewarded * (1 - now.ends) if outcomes.jumps else now.rewarded
        return loss * counted, error * counted

    def _point(self, totals: Float[Tensor, "part 2 2"]) -> dict[str, Any]:
        """A point of the training curves."""
        point: dict[str, Any] = {"stage": "fit", "update": self.updates}
        for part, pairs in zip(self._parts, totals.tolist(), strict=True):
            for name, (error, count) in zip(("train", "held_out"), pairs, strict=True):
                point[f"{part}_{name}"] = error / count if count and math.isfinite(error) else None
        return point | {"steps": self.model.data.steps}
