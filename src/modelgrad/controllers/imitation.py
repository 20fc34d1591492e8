"""Learning what another controller does, from the actions that it chose in the data."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from modelgrad.compute.capture import Captured
from modelgrad.compute.choices import Choices
from modelgrad.compute.network import Network
from modelgrad.compute.optimizer import Adam, schedule
from modelgrad.compute.runtime import Random
from modelgrad.controllers.policy import Action, Decision, Policy
from modelgrad.data.replay import Replay, Window
from modelgrad.models.dynamics import Dynamics
from modelgrad.models.ensemble import Ensemble
from modelgrad.recipe import RECIPE

Rows = Int[np.ndarray, " step"]
Labels = Float[Tensor, "step action"]


class Surrogate(nn.Module):
    """Stands in for the start controller in imagination, where the real one cannot be asked: it
    may have a memory of its own. Each member has a network, which reads that member's carry."""

    def __init__(self, model: Ensemble, random: Random) -> None:
        super().__init__()
        dynamics, groups = model.dynamics, model.signals.one_hot("actions")
        sizes = [dynamics.carry_size, RECIPE.model.width, len(model.signals.actions)]
        self.network = Network(sizes, random.weights, dynamics.architecture.members, scale=0.6)
        self.choices = Choices(list(map(len, groups))) if groups else None

    def forward(
        self, carries: Float[Tensor, "*time row carry"]
    ) -> Float[Tensor, "*time row action"]:
        outputs = self.network(carries)
        return 2 * self.choices.best(outputs) - 1 if self.choices else outputs.clamp(-1, 1)


class Imitation:
    """Fits a network's first outputs to labels, a round at a time."""

    def __init__(
        self,
        network: nn.Module,
        loss: Callable[[Window, Action], Tensor],
        history: int,
        random: Random,
    ) -> None:
        self._optimizer, self._loss = Adam(network.parameters()), loss
        self._history, self._random, self._update = history, random, Captured(self._descend)

    def learn(self, replay: Replay, rows: Rows, labels: Labels, members: int = 1) -> None:
        recipe, self._replay = RECIPE.caution, replay
        count = -(-recipe.imitation_rows // members) * members
        picks = self._random.numpy.integers(len(rows), size=(recipe.imitation_updates, count))
        rates = schedule(recipe.imitation_rate, len(picks), self._random.device)
        batches = replay.batches(rows[picks], self._history, 0)
        for packed, wanted, rate in zip(batches, labels[picks], rates, strict=True):
            self._update(packed, wanted, rate)

    def _descend(self, packed: Tensor, wanted: Action, rate: Float[Tensor, ""]) -> list[Tensor]:
        loss = self._loss(self._replay.unpack(packed), wanted).mean()
        self._optimizer.descend(loss, rate)
        return [loss]


def surrogate_imitation(surrogate: Surrogate, dynamics: Dynamics, random: Random) -> Imitation:
    def loss(past: Window, wanted: Action) -> Action:
        outputs = surrogate.network(dynamics.start(past).detach())
        if surrogate.choices:
            return _logistic(wanted * outputs)
        # To ask for more than a bound is no error.
        missed = outputs - wanted
        return _size(torch.where((wanted.abs() > 0.999) & (missed * wanted > 0), 0.0, missed))

    return Imitation(surrogate, loss, dynamics.architecture.history, random)


def policy_imitation(student: Policy, random: Random) -> Imitation:
    def loss(past: Window, wanted: Action) -> Action:
        action, _, outputs = decided(student, past)
        if student.head.discrete:
            return _logistic(wanted * outputs)
        return _size(action - wanted.clamp(-0.97, 0.97))

    return Imitation(student, loss, student.history, random)


def imitate(policy: Policy, replay: Replay, rows: Rows, labels: Labels, random: Random) -> None:
    """Make a policy act as the labels say. A copy learns, since an optimiser takes over the
    memory of the weights that it is given."""
    imitation = policy_imitation(student := copy.deepcopy(policy), random)
    for _ in range(2):
        imitation.learn(replay, rows, labels)
    policy.load_state_dict(student.state_dict())


def decided(policy: Policy, past: Window, noise: Action | None = None) -> Decision:
    """What a policy decides at the last of these rows."""
    earlier = past.between(-1 - policy.history, -1)
    return policy(
        past.states[-1], policy.recall(earlier.states, earlier.actions, earlier.valid), noise
    )


def _size(errors: Action) -> Action:
    return (errors.square() + 1e-4).sqrt()


def _logistic(margins: Action) -> Action:
    return -(margins.sigmoid() + 1e-6).log()
