"""The model that `train` keeps fitted to its growing data, and replaces when it no longer suits."""

from collections.abc import Sequence
from dataclasses import replace

from modelgrad.compute.runtime import Random
from modelgrad.data.goals import Goals
from modelgrad.data.trajectories import Trajectories
from modelgrad.model import Model
from modelgrad.models.dynamics import Architecture
from modelgrad.models.fitting import Fitter
from modelgrad.models.selection import (
    architecture_for,
    grown,
    is_slim,
    new_fitter,
    predicts_better,
    telling_lags,
    with_lags,
)
from modelgrad.models.shrinkage import shrink
from modelgrad.recipe import RECIPE
from modelgrad.settings import TrainSettings


class Modeller:
    """If `careful`, it never grows, and is taken back toward least squares where that is better."""

    def __init__(
        self,
        settings: TrainSettings,
        random: Random,
        goals: Goals | None,
        careful: bool,
        earlier: Model | None,
    ) -> None:
        self.settings, self.random, self.goals, self.careful = settings, random, goals, careful
        self.fitter: Fitter | None = None
        if earlier:
            self.fitter = Fitter(earlier.ensemble.snapshot(), random, earlier.metrics, goals=goals)
        self._next_check = RECIPE.rounds.first_check

    def fit(self, data: Trajectories, effort: float, fresh: int) -> Fitter:
        """One round, for `fresh` new steps. A new model comes with a new fitter."""
        settings, updates = self.settings, effort * RECIPE.rounds.model_updates
        if self.fitter is None:
            sized = (
                replace(settings, width=RECIPE.model.slim) if self._can_be_slim(data) else settings
            )
            shape = architecture_for(data, settings.kind.replace("auto", "mlp"), sized)
            fitter = new_fitter(data, shape, self.random, self.goals)
        else:
            (fitter := self.fitter).take(data)
            if larger := self._larger(fitter):
                fitter = self._new(data, larger, RECIPE.model.refit)
        self._learn(fitter, updates, fresh)
        if settings.kind == "auto" and data.steps >= self._next_check:
            growth = RECIPE.caution.check_growth if settings.limits else RECIPE.rounds.check_growth
            self._next_check = growth * data.steps
            fitter = self._reconsidered(fitter, 2 * updates)
        self.fitter = fitter
        return fitter

    def _can_be_slim(self, data: Trajectories) -> bool:
        """Wider networks learn no more from a few steps of a small task, and take longer."""
        columns = len(data.signals.states) + len(data.signals.actions)
        in_one, in_all = RECIPE.model.few
        is_little = columns <= in_one and columns * data.steps < in_all
        settings = self.settings
        is_usual = settings.method == "gradient" and settings.critic and not settings.width
        return is_little and is_usual and not self.careful

    def _larger(self, fitter: Fitter) -> Architecture | None:
        model, width = fitter.model, RECIPE.model.width
        if is_slim(model, self.settings) and not self._can_be_slim(model.data):
            return replace(model.architecture, width=width, outcome_width=width)
        return None if self.careful else grown(fitter, self.settings)

    def _new(self, data: Trajectories, shape: Architecture, updates: float) -> Fitter:
        self._learn(fitter := new_fitter(data, shape, self.random, self.goals), updates)
        return fitter

    def _learn(self, fitter: Fitter, updates: float, fresh: int = 0) -> None:
        shape = fitter.model.architecture
        share = RECIPE.model.deep_effort if shape.is_deep or shape.rank else 1
        fitter.learn(round(share * updates), fresh=fresh)
        if self.careful:
            shrink(fitter.model, fitter.replay)

    def _reconsidered(self, fitter: Fitter, updates: float) -> Fitter:
        """Ask anew what the observation hides."""
        current, keen = fitter.model, bool(self.settings.limits)

        def rival(lags: Sequence[int]) -> Fitter:
            return self._new(current.data, with_lags(current, self.settings, lags), updates)

        if (lags := telling_lags(current)) and predicts_better(
            (other := rival(lags)).model, current, keen
        ):
            # A new network can beat an old one by being new, so history must beat a new one too.
            if keen or current.kind != "mlp" or predicts_better(other.model, rival(()).model):
                return other
        elif current.kind != "mlp" and (steps := current.data.steps) <= RECIPE.model.last_doubt:
            # With few steps, history also helps where nothing is hidden. Later it is only a burden.
            effort = RECIPE.model.refit if steps > RECIPE.model.plenty else updates
            plain = self._new(current.data, with_lags(current, self.settings, ()), effort)
            return fitter if predicts_better(current, plain.model, keen, held=True) else plain
        return fitter
