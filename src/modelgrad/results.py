"""What learning leaves behind, as plain records. Reports and run folders are made from these."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from modelgrad.analysis.closed_loop import regulator_verdict
from modelgrad.analysis.episodes import episode_verdict
from modelgrad.analysis.evidence import Evidence
from modelgrad.analysis.verdict import Trust, Verdict, judge
from modelgrad.compute.runtime import learning
from modelgrad.controllers.critic import Critic
from modelgrad.controllers.policy import Policy
from modelgrad.data.scaling import Scaling
from modelgrad.data.trajectories import Trajectories
from modelgrad.deployment.guard import Guarded
from modelgrad.deployment.safeguards import Safeguards
from modelgrad.models.ensemble import Ensemble
from modelgrad.recipe import RECIPE
from modelgrad.regulation.regulator import Regulator

Metrics = list[dict[str, Any]]


@dataclass(eq=False, repr=False)
class FitResult:
    ensemble: Ensemble
    # The settings that made it, and its errors as fitting went on.
    settings: dict[str, Any] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=list)
    recipe: dict[str, Any] = field(default_factory=RECIPE.to_json)
    # The folder that it was loaded from or trained in, to which it may be saved unasked.
    home: Path | None = None

    @property
    def data(self) -> Trajectories:
        return self.ensemble.data

    @property
    def scaling(self) -> Scaling:
        return self.ensemble.scaling

    @cached_property
    def trust(self) -> Trust:
        """The verdict on how far this model can be trusted, with its reasons."""
        with learning(self.settings.get("eager", False)):
            return judge(self.ensemble, self.settings.get("signs"))


@dataclass(eq=False, repr=False)
class ControlResult:
    policy: Policy
    scaling: Scaling
    data: Trajectories
    model: FitResult | None
    critic: Critic | None
    # The settings that made it, and a record of each round of learning and each real test.
    settings: dict[str, Any]
    metrics: Metrics = field(default_factory=list)
    # False for a run that was stopped before its first round of learning ended.
    trained: bool = True
    recipe: dict[str, Any] = field(default_factory=RECIPE.to_json)
    home: Path | None = None
    # None for a controller that was saved in format 1.
    safeguards: Safeguards | None = None

    @property
    def steps(self) -> int:
        """The real steps in its data."""
        return self.data.steps

    @cached_property
    def trust(self) -> Verdict:
        """The verdict on this controller, with its reasons, and what to do next."""
        if not self.trained:
            reason = "This run has not learned a controller yet."
            return Verdict("unusable", (reason,), experiment="Resume it first.")
        if isinstance(self.policy, Regulator):
            with learning(self.settings.get("eager", False)):
                ensemble = self.model.ensemble if self.model else None
                return regulator_verdict(self.policy, ensemble, self.metrics)
        trained = self.model is not None and "steps" in self.model.settings
        return episode_verdict(self.data, self.metrics, self.settings, trained)

    def add_test(self, record: dict[str, Any]) -> None:
        self.metrics = [*self.metrics, record]
        vars(self).pop("trust", None)


Result = ControlResult | FitResult


def parts(result: Result) -> tuple[ControlResult | None, FitResult | None]:
    return (result, result.model) if isinstance(result, ControlResult) else (None, result)


@learning()
def evidence_of(result: Result) -> Evidence:
    agent, model = parts(result)
    metrics = [record for each in (model, agent) if each for record in each.metrics]
    fitted = (model.ensemble, model.trust, model.settings) if model else ()
    run = Evidence(result.data, result.settings, metrics, agent.policy if agent else None, *fitted)
    if not agent:
        return run
    guarding = tuple(Guarded(agent.policy, agent.scaling, agent.safeguards).described())
    return replace(run, verdict=agent.trust, guarding=guarding)
