"""What ONNX and C both hold: a guarded policy that reads plain float32, and its description."""

from torch import nn

from modelgrad.analysis.verdict import Verdict
from modelgrad.controllers.policy import Observation
from modelgrad.deployment.guard import Guarded, OneHot, State, Values
from modelgrad.deployment.watch import constant


class Standalone(nn.Module):
    """An observation is its numbers side by side, with a discrete part as its value, and then
    the numbers of each coming row."""

    def __init__(self, guarded: Guarded, trust: Verdict) -> None:
        super().__init__()
        self.guarded, self.trust, columns = guarded, trust, guarded.layout.columns
        self.choices = OneHot(columns) if any(each.levels for each in columns) else None
        # In two parts, so that a large offset costs no precision.
        self.centre = constant(guarded.centre)
        self.remainder = constant(guarded.centre - self.centre.numpy())
        self.inputs = [each.name for each in columns]
        coming = range(1, 1 + guarded.layout.preview)
        self.future = [f"{name} +{row}" for row in coming for name in guarded.layout.previewed]
        self.outputs = [each.name for each in guarded.signals.columns("actions")]

    def forward(self, obs: Values, state: State) -> tuple[Values, State]:
        return self.guarded(self._centred(obs), state)

    def follow(self, obs: Values, applied: Values, state: State) -> State:
        return self.guarded.follow(self._centred(obs), applied, state)

    def _centred(self, obs: Values) -> Observation:
        return (self.choices(obs) if self.choices else obs) - self.centre - self.remainder
