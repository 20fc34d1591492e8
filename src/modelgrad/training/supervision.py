"""Who acts while learning with care: a start controller, and the policy as far as it has earned."""

import copy
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from modelgrad import options
from modelgrad.compute.runtime import Random
from modelgrad.controllers.fences import OUTWARD, Fences, ReservedWorld, WaryWorld, past_limits
from modelgrad.controllers.imitation import (
    Surrogate,
    policy_imitation,
    surrogate_imitation,
)
from modelgrad.controllers.objective import Return
from modelgrad.controllers.policy import NetworkPolicy, Policy
from modelgrad.controllers.shaping import LimitPenalty, MovePenalty, TrustRegion
from modelgrad.controllers.shield import Shield
from modelgrad.controllers.world import World
from modelgrad.data.collector import Actor, Collector
from modelgrad.data.replay import Replay
from modelgrad.data.scaling import Scale
from modelgrad.data.trajectories import Trajectories
from modelgrad.deployment.safeguards import safe_action
from modelgrad.envs.spaces import flatten_actions
from modelgrad.errors import InputError
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.free_run import free_runs, run_on
from modelgrad.recipe import RECIPE
from modelgrad.settings import TrainSettings
from modelgrad.training.given import Start
from modelgrad.training.vetting import earns_less, nears_limits


class Supervisor:
    """With no start controller, the safe action stands in for one."""

    def __init__(
        self,
        collector: Collector,
        settings: TrainSettings,
        start: Start | None,
        random: Random,
        metrics: Sequence[Mapping[str, Any]],
    ) -> None:
        signals, self.collector, self.random = collector.journal.signals, collector, random
        self.start, self.limits = start, options.ranges("limits", settings.limits, signals.states)
        (self._safe,) = flatten_actions(signals.action_space, safe_action(signals, settings.safe))
        self._scale, self._discrete = (
            Scale.between(*signals.action_bounds),
            bool(signals.one_hot("actions")),
        )
        self._exploration, self._noise = settings.exploration, np.zeros(len(signals.actions))
        # The actor may run in a thread of its own.
        self._chance = np.random.default_rng(random.seed())
        # How far an action may differ from the start's or, for choices, how often. A resumed run
        # earns it again, as the machine may have changed, but its policy keeps what it had.
        self.say = RECIPE.caution.first_say
        self._earned = next((each["say"] for each in metrics[::-1] if "say" in each), 0)
        self._fences = Fences(len(signals.states), len(signals.actions)).to(random.device)
        self._has_limits = bool(settings.limits)
        self._caution, self._was_beyond, self._rejections = 1.0, False, 0
        self._errors = [np.zeros(len(signals.states))]
        # For each step since now: what the start advised, and whether it had to take over.
        self._first_step = collector.journal.steps
        self._advice: list[np.ndarray] = []
        self._interventions: list[bool] = []
        self._reviewed = 0
        # The shield and the review of its round ask about the same model.
        self._usual_error = lru_cache(maxsize=1)(_usual_error)

    def actor(self, model: Ensemble | None, policy: Policy | None) -> Actor:
        shield = None
        if model and policy and self._advice:
            backup = copy.deepcopy(self._surrogate).cpu()
            fences = copy.deepcopy(self._fences)
            self._place(fences, model, RECIPE.caution.margins[0], 1)
            usual = torch.from_numpy(self._usual_error(model)).float()
            shield = Shield(model, policy, backup, fences.cpu(), self._has_limits, self.say, usual)
        say, kept = (
            self.say * self._has_aim(model),
            RECIPE.caution.persistence * (not self._discrete),
        )

        def act(
            states: Float[np.ndarray, "1 state"], _: Int[np.ndarray, "1"]
        ) -> Float[np.ndarray, "1 action"]:
            (episode,) = self.collector.running.values()
            if not self._advice:
                self._check_first(episode.state)
            advised = (
                self.start(episode.observation, not episode.rewards) if self.start else self._safe
            )
            self._noise = kept * self._noise + (1 - kept**2) ** 0.5 * self._chance.standard_normal(
                len(advised)
            )
            action, intervened = self._scale.standardize(advised), False
            if (past_limits(episode.state, self.limits) > 0).any():
                intervened = True
            elif shield and (self._chance.random() < say if self._discrete else say):
                noise = self._noise * (1 if self._discrete else self._exploration)
                action, intervened = shield(episode, action, noise)
            elif not self._discrete:
                action = action + RECIPE.caution.dither * say * self._exploration * self._noise
            self._advice.append(advised)
            self._interventions.append(intervened)
            return self._scale.restore(action)[None]

        return act

    def review(self, model: Ensemble | None, data: Trajectories, steps: int) -> dict[str, Any]:
        """Give more say or less, by how the steps went that the model has not seen. `steps` of the
        data are this run's."""
        count, recipe = steps - self._first_step, RECIPE.caution
        self._rows = data.step_rows[len(data.step_rows) - count :]
        rows, taken_over = self._rows[self._reviewed :], self._interventions[self._reviewed : count]
        figures: dict[str, Any] = {"say": self.say, "interventions": sum(taken_over)}
        self._reviewed = count
        if not len(rows):
            return figures | {"say": self._earned}
        beyond = bool((past_limits(data.states[rows + 1], self.limits) > 0).any())
        ended = np.isin(rows + 1, data.last_rows[data.terminated]).any()
        expected = model is None or self._went_as_expected(model, data, rows)
        room = abs(data.states[rows + 1][:, None] - self.limits).min((0, 1))
        matters = (self._errors[-1] > recipe.least_margin * room).any()
        if beyond and not self._was_beyond:
            self._caution *= recipe.widening
        self._was_beyond = beyond
        if beyond or (ended and not expected):
            self.say = max(self.say / recipe.growth**2, recipe.first_say)
        elif not expected and (matters or not self._has_limits):
            self.say = max(self.say / recipe.growth, recipe.first_say)
        elif expected and np.mean(taken_over) < 0.5 and self._has_aim(model):
            departures = data.actions[rows] - self._advice[count - len(rows) : count]
            self.say = min(recipe.growth * self.say, max(self.say, self._tested(departures)), 2.0)
        return figures

    def world(self, model: Ensemble, replay: Replay, objective: Return) -> World:
        """For a new model, with prices that keep its policy near the start and within limits."""
        self._surrogate = Surrogate(model, self.random).to(self.random.device)
        self._imitation = surrogate_imitation(self._surrogate, model.dynamics, self.random)
        # A policy that only ever imitates the start.
        self._student: NetworkPolicy | None = None
        self._region = TrustRegion(self._surrogate, model.dynamics.change)
        objective.shaping += [LimitPenalty(self._fences)] if self._has_limits else []
        if self._discrete:
            return World(model, replay, objective)
        objective.shaping += [self._region, MovePenalty()]
        if self._has_limits:
            return ReservedWorld(model, replay, objective, self._fences)
        return WaryWorld(model, replay, objective)

    def prepare(
        self, model: Ensemble, replay: Replay, policy: NetworkPolicy, is_new: bool, is_last: bool
    ) -> bool:
        """Before the policy learns. False if it has nothing to learn but to imitate the start."""
        if len(self._rows):
            labels = torch.from_numpy(
                self._scale.standardize(np.array(self._advice[: len(self._rows)]))
            ).to(self.random.device)
            self._imitation.learn(replay, self._rows, labels, model.architecture.members)
            if self._student is None:
                self._student = copy.deepcopy(policy)
                # From outputs that saturate, no gradient would lead back.
                self._student.network.convert_outputs(*np.zeros((2, policy.head.size)))
                self._lessons = policy_imitation(self._student, self.random)
                self._lessons.learn(replay, self._rows, labels)
            self._student.change.copy_(policy.change)
            self._lessons.learn(replay, self._rows, labels)
            if is_new or not self._has_aim(model):
                policy.load_state_dict(self._student.state_dict())
        self._earned = max(self._earned, self.say)
        self._region.say.fill_(self._earned if len(self._rows) else 2.0)
        # The agent that is handed over goes hardly further than the real steps have.
        self._place(
            self._fences,
            model,
            RECIPE.caution.margins[1 + is_last],
            RECIPE.caution.reach,
            RECIPE.caution.last_approach if is_last else 1,
        )
        return self._has_aim(model)

    def vet(self, model: Ensemble, replay: Replay, policy: NetworkPolicy) -> None:
        """After the policy has learned. If it would earn less than the start, it begins again."""
        if self._student and self.start and earns_less(model, replay, policy, self._student):
            policy.load_state_dict(self._student.state_dict())

    def sends_back(self, model: Ensemble, replay: Replay, policy: NetworkPolicy) -> bool:
        """Whether the last policy, which acts alone, must learn on with a wider margin, since in
        the model it nears a limit from a first state. In the end the start's copy replaces it."""
        if not (self._has_limits and self._student):
            return False
        recipe = RECIPE.caution
        inner = self.limits - OUTWARD * recipe.clearance * self._recent_error
        if not nears_limits(model, replay, policy, self._student, inner):
            return False
        self._rejections += 1
        if self._rejections > recipe.rejections:
            policy.load_state_dict(self._student.state_dict())
            return False
        margin = recipe.margins[-1] * recipe.last_widening**self._rejections
        self._place(self._fences, model, margin, recipe.reach, recipe.last_approach)
        return True

    @property
    def _recent_error(self) -> Float[np.ndarray, " state"]:
        """That of the worse rounds, since a calm one says little about a rush toward a limit."""
        return np.quantile(self._errors[-5:], 0.8, axis=0)

    def _tested(self, departures: Float[np.ndarray, "step action"]) -> float:
        """The say that these departures from the start's actions vouch for. What was not used has
        not been tested, and where limits are at stake, a moment's use tests little."""
        if self._discrete:
            return 2.0
        recipe, sizes = RECIPE.caution, departures * self._scale.gain
        held = sliding_window_view(
            sizes, min(recipe.held if self._has_limits else 1, len(sizes)), 0
        )
        used = abs(held.mean(-1)).max(), abs(sizes).max()
        return float(np.multiply(recipe.vouched, used).max())

    def _has_aim(self, model: Ensemble | None) -> bool:
        """While every step pays the same and none has failed, the start cannot be bettered."""
        return model is None or model.reward_varies or model.terminates

    def _check_first(self, state: Float[np.ndarray, " state"]) -> None:
        names = self.collector.journal.signals.states
        for end, index in np.argwhere(past_limits(state, self.limits) > 0):
            raise InputError(
                f"The first state is outside the limits: {names[index]} is {state[index]:g}, and "
                f"its limit is {self.limits[end, index]:g}. No action was applied."
            )

    @torch.no_grad()
    def _went_as_expected(
        self, model: Ensemble, data: Trajectories, rows: Int[np.ndarray, " step"]
    ) -> bool:
        """Also notes the model's error over the steps in which an action cannot yet be undone."""
        history, members = model.architecture.history, model.architecture.members
        window = Replay(data, model.scaling, np.full(len(data.states), -1)).window(
            rows, history, 2 + history // 2
        )
        steps = window.between(history, -1)
        carry = model.dynamics.start(window.between(None, history + 1).repeated(members))
        predicted = (
            run_on(model.dynamics, carry, steps.repeated(members).inputs)[1]
            .unflatten(1, (members, -1))
            .mean(1)
        )
        errors = (
            ((predicted - window.states[history + 1 :]) * steps.valid)
            .square()
            .mean(1)
            .sqrt()
            .numpy()
        )
        self._errors.append(errors[-1] * model.scaling.states.unit)
        changes = (
            (window.states[history + 1] - window.states[history]).square().mean(0).sqrt().numpy()
        )
        usual = self._usual_error(model)
        tolerated = np.maximum(RECIPE.caution.surprise * usual, RECIPE.caution.explained * changes)
        return bool((errors[0] <= tolerated + 1e-6).all())

    def _place(
        self, fences: Fences, model: Ensemble, errors: float, reach: float, approach: float = 1
    ) -> None:
        recipe, recent = RECIPE.caution, self._errors[-5:]
        # Errors that grow as the frontier moves out show a system that curves away from its model.
        ways = abs(self.limits - model.data.states[0]).min(0)
        tolerated = np.maximum(
            recipe.surprise * np.min(self._errors[1:] or recent, 0), recipe.slight * ways
        )
        reach *= np.clip(tolerated / (np.max(recent[-2:], 0) + 1e-12), recipe.least_reach, 1).min()
        # Where the start stays in charge for long, it shows that the ground is safe after all.
        steps, intervened = (
            np.arange(len(self._rows)),
            np.array(self._interventions[: len(self._rows)], bool),
        )
        lasted = steps - np.maximum.accumulate(np.where(intervened, -1, steps))
        escapes = self._rows[intervened & (lasted <= recipe.look_ahead), None] + np.arange(
            recipe.escape
        )
        margin = errors * self._caution * self._recent_error
        fences.place(
            model, self.limits, margin, reach, approach, escapes[escapes < len(model.data.states)]
        )


def _usual_error(model: Ensemble) -> Float[np.ndarray, " state"]:
    """Of one held-out step, in standard units."""
    runs = free_runs(model, horizon=1)
    return runs.error(runs.predicted)[0]
