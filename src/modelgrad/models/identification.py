"""Fitting a model to a log from a rig."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.compute.runtime import Random
from modelgrad.data.replay import Replay
from modelgrad.data.scaling import Scaling
from modelgrad.data.trajectories import Signals, Trajectories
from modelgrad.errors import InputError, suggest
from modelgrad.models import search
from modelgrad.models.accuracy import free_runs
from modelgrad.models.dynamics import Architecture
from modelgrad.models.model import Model, holders
from modelgrad.models.recurrent import Recurrent, radians
from modelgrad.models.refinement import Signs
from modelgrad.models.sensitivity import Cell
from modelgrad.models.shooting import spread_rows
from modelgrad.models.subspace import Autoregression, guess_delays
from modelgrad.models.trials import BATCH, Bench, Trial
from modelgrad.progress import progress
from modelgrad.settings import FitSettings

SHORTEST_HORIZON, LONGEST_HORIZON = 32, 2000
# An unstable rig is predicted for as long as an error takes to grow by e to this power.
GROWTH = 2.0
LAGS = (4, 10, 30)


def identify(data: Trajectories, settings: FitSettings, random: Random) -> Model:
    """Choose the model's structure by held-out free runs, and fit every member."""
    signals, scaling = data.signals, Scaling.of(data)
    signs = stated_signs(signals, settings.signs)
    turning = [
        state
        for state, name in enumerate(signals.states)
        if np.ptp(data.states[:, state]) > signals.angles.get(name, math.inf)
    ]
    angles = radians(signals, scaling, turning)
    replay = Replay(data, scaling, np.full(len(data.states), -1))
    longest, columns = (
        int(data.lengths.max()) - 1,
        len(signals.states + signals.actions + signals.disturbances),
    )
    most_lags = max(min(data.steps // (10 * columns), longest // 4, 200 // columns), 1)
    lags = sorted({min(each, most_lags) for each in LAGS})
    remembers = settings.kind in ("auto", "rnn")
    prompt = (0,) * (columns - len(signals.states))
    delays = prompt if settings.kind == "mlp" else guess_delays(replay, min(10, most_lags))
    if not remembers:
        delays = prompt
    families = [
        [Autoregression(replay, angles, d, n) for n in lags] for d in sorted({prompt, delays})
    ]
    radius = float(np.median([abs(g.poles).max() for g in families[0]]))
    room = max(min(data.steps // 8, longest, LONGEST_HORIZON), 1)
    horizon = min(max(round(3.0 / max(1 - radius, 1e-9)), SHORTEST_HORIZON) + max(delays), room)
    stretch = max(min(data.steps // 8, 2 * horizon), 1)
    reach = min(4 * horizon, longest)
    if radius > 1:
        reach = min(reach, max(round(GROWTH / math.log(radius)), 4))
        horizon = min(horizon, reach)
    history = min(max(horizon // 4, 10), 32, longest // 4) * remembers
    replay = Replay(data, scaling, holders(len(data.states), settings.members, stretch))
    metrics: list[dict] = []
    with progress("Fitting", 100, "%") as show:
        record = _recorder(metrics, show)
        bench = Bench(
            replay, history, horizon, reach, signs, random.numpy, settings.updates, record
        )
        size = len(signals.states)
        latents = [0] if settings.kind == "mlp" else range(0, 4 * size + 3, math.ceil(size / 2))
        long = data.steps >= BATCH
        orders = search.linear_trials(bench, families, latents, 1 if long else settings.members)
        linear = search.integrating(bench, search.simplest(sum(orders, [])), 0.05)
        width = settings.width or (24 if long else 12)
        bent = search.scout(bench, orders, width * 2 // 3 if long else width, size + latents[-1])
        if bent.score < linear.score - search.GAIN:
            chosen = search.ensemble(bench, bent, settings.members, width)
        else:
            chosen = search.ensemble(bench, linear, settings.members, 0)
    cell = chosen.cells[0]
    latent = len(cell.stride) - size
    kind = "rnn" if settings.kind == "auto" else settings.kind
    architecture = Architecture(
        kind,
        settings.members,
        width,
        stretch,
        history + max(cell.delays),
        latent,
        horizon,
        1,
        list(cell.delays),
        turning,
        int(np.median([_settling(each, reach) for each in chosen.cells])),
    )
    model = Model(data, architecture, random.weights)
    assert isinstance(model.dynamics, Recurrent)
    model.dynamics.calibrate(replay, scaling, False)
    for member, each in enumerate(chosen.cells):
        each.write(model.dynamics, member)
    model.dynamics.noise.copy_(_sensor_noise(model, replay))
    model.metrics = metrics
    return model


def stated_signs(signals: Signals, signs: Mapping[str, int] | None) -> Signs:
    """From {'heater->T': 1} to the places of the input and of the state."""
    pairs = {
        f"{source}->{state}": (column, place)
        for column, source in enumerate(signals.actions + signals.disturbances)
        for place, state in enumerate(signals.states)
    }
    if not isinstance(signs, Mapping | None):
        raise InputError(f"signs must be like {{{next(iter(pairs))!r}: 1}}, not {signs!r}.")
    stated = {}
    for name, sign in (signs or {}).items():
        key = name if name in pairs else "->".join(map(str.strip, str(name).split("->")))
        if key not in pairs:
            raise InputError(f"signs names {name!r}, which is no gain. {suggest(str(name), pairs)}")
        if sign not in (1, -1):
            raise InputError(f"The sign of {name!r} must be 1 or -1, not {sign!r}.")
        stated[pairs[key]] = int(sign)
    return stated


def _recorder(metrics: list[dict], show: Callable[..., None]) -> Callable[[Bench, Trial], None]:
    """Keep each trial that is the best so far as a point of the training curves."""

    def record(bench: Bench, trial: Trial) -> None:
        error = math.exp(2 * trial.score)
        if not metrics or error < metrics[-1]["state_held_out"]:
            point = {"stage": "fit", "update": bench.steps, "steps": bench.replay.data.steps}
            seen = math.exp(2 * bench.score(trial.cells, held_out=False))
            metrics.append(point | {"state_train": seen, "state_held_out": error})
        show(min(int(100 * bench.spent), 99), held_out=metrics[-1]["state_held_out"])

    return record


def _settling(cell: Cell, reach: int) -> int:
    """Rows until a cell's step responses, or an integrator's slopes, stay within 5% of their
    ends. Responses that take longer than `reach` are cut there."""
    size, inputs = len(cell.radians), len(cell.delays)
    arrived = np.repeat(np.eye(inputs + 1, inputs)[:, None] / 2, 2 * reach, 1)
    opening = np.zeros(inputs + 1, int)
    runs = cell.run(np.zeros((inputs + 1, 1, size)), arrived, opening, np.arange(2 * reach))[0]
    responses = runs[:-1] - runs[-1]
    responses = np.where(cell.reads[:size], responses, np.diff(responses, axis=1, prepend=0))
    away = abs(responses - responses[:, -1:]).max(0) > 0.05 * abs(responses).max((0, 1))
    return int(min(np.flatnonzero(away.any(1)).max(initial=0) + 2, reach) + max(cell.delays))


@torch.no_grad()
def _sensor_noise(model: Model, replay: Replay) -> Float[Tensor, " state"]:
    """Noise is at most the error of one step, and at most what a fourth difference leaves."""
    runs = free_runs(model, horizon=1)
    states = replay.window(spread_rows(replay, 3, 20_000), 3, 1).states
    rough = (states.diff(n=4, dim=0)[0].square().mean(0) / math.comb(8, 4)).sqrt()
    return torch.minimum(rough, rough.new_tensor(runs.error(runs.predicted)[0]))
