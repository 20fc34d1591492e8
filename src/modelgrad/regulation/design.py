"""From a model and a task to a regulator: tune a linear start, then learn."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Bool, Float

from modelgrad.compute.network import ridge
from modelgrad.compute.runtime import Random
from modelgrad.controllers.gradient import Gradient, Hyperparameters
from modelgrad.controllers.methods import SMALL_LAYERS, Learner, new_learner
from modelgrad.controllers.world import imagine
from modelgrad.models.ensemble import Ensemble
from modelgrad.recipe import RECIPE
from modelgrad.regulation.linear import (
    Chain,
    FeatureIndex,
    Gains,
    leading,
    linear_quadratic,
    logged_chain,
)
from modelgrad.regulation.plant import Plant, characterize
from modelgrad.regulation.regulator import Regulator
from modelgrad.regulation.task import read_task
from modelgrad.regulation.tuning import LinearTuner, install
from modelgrad.regulation.world import RigWorld
from modelgrad.settings import ControlSettings


def rig_world(
    model: Ensemble, settings: ControlSettings, random: Random, rivals: bool = True
) -> RigWorld:
    task, replay = read_task(model, settings), model.replay()
    plant = characterize(model, replay, task, random)
    return RigWorld(model.plausible() if rivals else model, replay, task, plant)


class Design:
    def __init__(self, model: Ensemble, settings: ControlSettings, random: Random) -> None:
        self.world = rig_world(model, settings, random)
        task, plant = self.world.task, self.world.plant
        # A planner starts from the policy that the gradient finds.
        settings = replace(settings, method=settings.method.replace("mpc", "gradient"))
        self.settings, self.random = settings, random
        # REINFORCE does not differentiate the memory, so it would misread a hand-over.
        self.world.sampler.hands_over = settings.method != "reinforce"
        shortest, longest = RECIPE.regulator.horizon
        natural = min(
            max(RECIPE.regulator.paces * plant.pace, shortest) + settings.preview, longest
        )
        asked = max(round(task.settle or 0), settings.preview, *np.sum(task.dwell, 1).tolist())
        self.horizon = settings.horizon or max(natural, 2 * min(asked, longest))
        steps = RECIPE.regulator.steps[settings.method] * (
            RECIPE.ahead.effort if task.looks_ahead else 1
        )
        self.updates = settings.updates or steps // max(self.horizon, shortest)

    def learn(self, show: Callable[..., None]) -> tuple[Regulator, Regulator | None]:
        """The regulator and, where states are tracked, the PID tuned on the same model."""
        world, settings, bare = self.world, self.settings, self._blank(hidden=[])
        tuner = LinearTuner(world, bare, self.horizon, self.random)
        places, chain = tuner.places, logged_chain(world.model, tuner.places)
        pid = tuner.tuned_pid() if world.task.tracked else places.zeros()
        start = tuner.best([pid, *linear_quadratic(chain, world.model, places, world.plant)])
        if world.task.tracked and settings.preview:
            start = tuner.best([start, *leading(start, places)])

        blank = self._blank(
            SMALL_LAYERS.get(settings.method, [settings.width or RECIPE.regulator.width] * 2)
        )
        sizes = _feature_sizes(places, world.plant, chain, pid)
        authority = RECIPE.regulator.authority[settings.method] * world.plant.ranges
        _fill(blank, sensitivity=1 / sizes, authority=authority)
        regulator = self.improve(self._governed(install(blank, [start])), self.updates, show)
        return regulator, install(bare, [pid]) if world.task.tracked else None

    def pid(self) -> Regulator:
        """The PID alone."""
        bare = self._blank(hidden=[])
        return install(bare, [LinearTuner(self.world, bare, self.horizon, self.random).tuned_pid()])

    def improve(self, start: Regulator, updates: int, show: Callable[..., None]) -> Regulator:
        learned = copy.deepcopy(start)
        self._learner(learned).learn(updates, show)
        # Learning can go astray, and then the start is the better controller.
        regulator = self._better(start, learned)
        self._set_resting_integrator(regulator)
        return regulator

    def retreat(self, regulator: Regulator, amounts: Float[np.ndarray, "2 state"]) -> None:
        """Make a trained regulator aim further inside its limits."""
        self.world.limits.retreat(amounts)
        _fill(regulator, **self.world.limits.guards()._asdict())

    def shorten_leaps(self, regulator: Regulator, ways: Bool[np.ndarray, "2 tracked"]) -> Regulator:
        shorter, spans = copy.deepcopy(regulator), self.world.plant.spans[regulator.tracked]
        leap = shorter.get_buffer("leap")
        cut = leap.minimum(leap.new_tensor(spans)) / RECIPE.regulator.shortening
        leap.copy_(torch.where(leap.new_tensor(ways) > 0, cut, leap))
        return shorter

    def heed_limits(self, overshoots: bool, straying: float) -> None:
        """Raise the price of passing the fixed limits, and that of those that move."""
        self.world.costs.trespass *= RECIPE.regulator.softening**overshoots
        self.world.costs.outside *= min(1.5 * straying, 5) if straying > 1 else 1

    def soften(self) -> None:
        """From now on, train for a rig that differs more from its model, and move less."""
        self.world.sampler.doubt *= RECIPE.regulator.softening
        self.world.costs.move *= RECIPE.regulator.softening**2

    def _governed(self, regulator: Regulator) -> Regulator:
        """A large step can send an unstable rig past saving, where a series of small ones does not.
        So each way, take the leap with which the regulator does best on steps of full size."""
        if regulator.leap is None:
            return regulator
        references, spans = self.world.sampler.references, self.world.plant.spans[regulator.tracked]
        stride, references.stride = references.stride, 1.0
        for way in (0, 1):
            tried = [copy.deepcopy(regulator) for _ in RECIPE.regulator.leaps]
            for each, share in zip(tried, RECIPE.regulator.leaps, strict=True):
                each.get_buffer("leap")[way] = torch.from_numpy(share * spans)
            regulator = self._better(*tried)
        references.stride = stride
        # What learning adds will allow more.
        regulator.get_buffer("leap").mul_(RECIPE.regulator.shortening**2)
        return regulator

    @torch.no_grad()
    def _set_resting_integrator(self, regulator: Regulator) -> None:
        """So that a fresh start at a set point disturbs nothing."""
        plant, allowed, tracked = self.world.plant, self.world.limits.allowed, regulator.tracked
        if plant.settles and tracked and regulator.resting is not None:
            states, actions = (
                regulator.low.new_tensor(each[allowed]) for each in (plant.states, plant.actions)
            )
            held = states.new_tensor(self.world.sampler.forecaster.table[plant.rows[allowed]])
            seen = regulator.layout.steady(states, held, states[:, tracked])
            memory = regulator.recall(seen[None], actions[None], torch.ones_like(seen[None, :, :1]))
            weights, bias = ridge(states[:, tracked], memory.split(regulator.parts, -1)[2])
            regulator.resting[:, actions.shape[1] :] = torch.vstack([weights, bias])

    def _learner(self, regulator: Regulator) -> Learner:
        settings = replace(self.settings, horizon=self.horizon)
        if settings.method == "gradient":
            hyper = Hyperparameters(
                self.horizon,
                RECIPE.regulator.rows,
                settings.learning_rate or RECIPE.regulator.learning_rate,
            )
            return Gradient(self.world, regulator, None, hyper, self.random)
        return new_learner(self.world, regulator, None, settings, self.random)

    @torch.no_grad()
    def _better(self, *regulators: Regulator) -> Regulator:
        world, rows = self.world, 64 * self.world.model.architecture.members
        (scenario,) = world.scenarios(1, rows, self.horizon, Regulator.history, self.random)
        rollouts = (imagine(world, each, scenario, None) for each in regulators)
        scores = torch.stack([world.objective(rollout, scenario)[0].mean() for rollout in rollouts])
        return regulators[int(scores.nan_to_num(-torch.inf).argmax())]

    def _blank(self, hidden: list[int]) -> Regulator:
        """A regulator that keeps the task's bounds, rates and limits, and has no gains yet."""
        task, plant, guards = self.world.task, self.world.plant, self.world.limits.guards()
        signals, scaling = self.world.model.signals, self.world.model.scaling
        slowest = max(plant.pace / 2, (task.settle or 0) / 4, 4)
        regulator = Regulator(
            signals,
            self.random.weights,
            track=[signals.states[index] for index in task.tracked],
            bounds=task.bounds.T.tolist(),
            lags=[1.0, *(2.0**power for power in range(round(math.log2(slowest)) + 1))],
            hidden=hidden,
            limits=len(guards.edge),
            rests=True,
            leaps=bool(task.tracked) and not plant.settles,
            haste=RECIPE.regulator.haste,
            headrooms=guards.gauge.shape[1],
            preview=task.layout.preview,
            levels=task.levels,
            dwell=task.dwell,
        )
        if switches := regulator.switches:
            switches.table.copy_(
                torch.from_numpy(scaling.actions.standardize(switches.table.numpy()))
            )
        # Rounding to float32, here and in the user's units, must not carry a move past its rate.
        slack = 1e-6 * (abs(task.bounds).max(0) + abs(scaling.actions.centre))
        rates = np.minimum(task.rates, 2 * np.ptp(task.bounds, axis=0))
        # An angle that stays within half a turn of its mean may be given on any side of its wrap.
        turns = scaling.states.gain * [signals.angles.get(name, 0) for name in signals.states]
        turns *= turns / 2 > abs(plant.covered).max(0)
        steered = plant.final_gain[:, task.tracked]
        idle = np.eye(len(rates)) - steered @ np.linalg.pinv(steered)
        _fill(
            regulator,
            low=plant.bounds[0],
            high=plant.bounds[1],
            rate=np.maximum(rates - slack, rates / 2) * scaling.actions.gain,
            safe=scaling.actions.standardize(task.safe),
            turn=regulator.layout.spread(turns, np.zeros(len(signals.known))),
            retention=np.eye(len(rates)) - idle / (2 * slowest),
            resting=np.pad(
                plant.at_rest(task.tracked)[:, len(signals.states) :], [(0, 0), (0, len(rates))]
            ),
            **guards._asdict(),
        )
        return regulator.to(self.random.device)


def _feature_sizes(
    places: FeatureIndex, plant: Plant, chain: Chain, pid: Gains
) -> Float[np.ndarray, " feature"]:
    """The size at which each feature begins to matter, so that one rate suits all the weights."""
    sizes, lags = np.ones(places.size), np.append(1, places.lags)[:, None]
    measured = np.hstack([places.states, places.known])
    sizes[measured] = 2 * chain[..., : measured.shape[1]].std(0).clip(1e-3)
    # What is known may move more than it did in the log, and its past matters little.
    sizes[places.known] = sizes[places.known].clip(RECIPE.ahead.known_size)
    sizes[places.headroom] = RECIPE.ahead.headroom_size
    # Noise that filled a feature would reach every hidden unit, and so the action.
    sizes[places.states] = np.maximum(sizes[places.states], 50 * plant.noise / lags**0.5)
    # The band is the error at which the PID calls for half of an action's range.
    spans, keenness = plant.spans[places.tracked], abs(pid.direct[places.error]) / plant.ranges
    band = np.minimum(spans, 1 / keenness.max(1).clip(1e-9)) / 2
    sizes[places.error] = band
    sizes[places.fine_error] = np.maximum(band / 5, 10 * plant.noise[places.tracked])
    # A brief action does little to a slow rig, and much feedback of it would only oscillate.
    brevity = np.maximum(plant.pace / 4 / lags, 1)
    sizes[places.set_points], sizes[places.last] = brevity * band, brevity * plant.ranges / 4
    sizes[places.set_points[0]], sizes[places.last[0]] = spans / 2, brevity[0] * plant.ranges
    distances = np.array(places.distances)[:, None]
    sizes[places.preview] = RECIPE.ahead.known_size
    sizes[places.preview[:, places.known.shape[1] :]] = (
        RECIPE.ahead.reference_size * band * distances / plant.pace
    )
    return sizes


def _fill(regulator: Regulator, **buffers: np.ndarray) -> None:
    for name, values in buffers.items():
        if (buffer := getattr(regulator, name)) is not None:
            buffer.copy_(torch.tensor(values))
