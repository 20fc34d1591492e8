"""Long free runs of a model: predicting a whole log from its first rows and its inputs."""

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike

from modelgrad.data.replay import Window
from modelgrad.data.scaling import Scaling
from modelgrad.data.signals import Signals
from modelgrad.errors import InputError
from modelgrad.models.dynamics import BOUND
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.free_run import run_on


@torch.no_grad()
def simulate(
    model: Ensemble, first_states: ArrayLike, actions: ArrayLike, disturbances: ArrayLike | None
) -> Float[np.ndarray, "time state"]:
    dynamics, scaling, signals = model.dynamics, model.scaling, model.signals
    given, acted, disturbed = _checked(signals, first_states, actions, disturbances)
    shift, measured = _unwrapped(given, signals, scaling)
    architecture, last = dynamics.architecture, len(given) - 1
    state_rows, action_rows, disturbance_rows = (
        torch.from_numpy(scale.standardize(values).clip(-BOUND, BOUND))
        .to(dynamics.change.device)[:, None]
        .expand(-1, architecture.members, -1)
        for scale, values in [
            (scaling.states, measured - shift),
            (scaling.actions, acted),
            (scaling.disturbances, disturbed),
        ]
    )
    # Before the first given row, the inputs are taken to have stood still.
    wanted = torch.arange(last - architecture.history, last + 1, device=state_rows.device)
    past = [rows[wanted.clamp(min=0)] for rows in (state_rows, action_rows, disturbance_rows)]
    valid = (wanted >= 0).float()[:, None, None].expand(-1, architecture.members, 1)
    carry = dynamics.start(Window.of(past[0], past[1], past[2], valid))
    runs = run_on(dynamics, carry, torch.cat([action_rows, disturbance_rows], -1)[last:-1])[1]
    return np.vstack([given, scaling.states.restore(np.median(runs.cpu().numpy(), axis=1)) + shift])


def _unwrapped(
    given: Float[np.ndarray, "row state"], signals: Signals, scaling: Scaling
) -> tuple[Float[np.ndarray, " state"], Float[np.ndarray, "row state"]]:
    """Whole turns between the last given row and the data, and the rows without their wraps."""
    shift, states = np.zeros(given.shape[1]), given.copy()
    for name, period in signals.angles.items():
        column = signals.states.index(name)
        states[::-1, column] = np.unwrap(given[::-1, column], period=period)
        shift[column] = period * round((given[-1, column] - scaling.states.centre[column]) / period)
    return shift, states


def _checked(
    signals: Signals, first_states: ArrayLike, actions: ArrayLike, disturbances: ArrayLike | None
) -> tuple[Float[np.ndarray, "_ column"], ...]:
    given = _table("first_states", first_states, signals.states)
    acted = _table("actions", actions, signals.actions)
    if disturbances is None and signals.disturbances:
        raise InputError(f"This model needs disturbances: {', '.join(signals.disturbances)}.")
    if disturbances is None or not (signals.disturbances or np.size(disturbances)):
        disturbances = np.zeros((len(acted), 0))
    disturbed = _table("disturbances", disturbances, signals.disturbances)
    if not 1 <= len(given) <= len(acted):
        raise InputError(
            f"first_states has {len(given):,} rows, and actions has {len(acted):,}. Give at least "
            "one state, and an action for every row, those of the first states included."
        )
    if len(disturbed) != len(acted):
        raise InputError(
            f"disturbances has {len(disturbed):,} rows, but actions has {len(acted):,}."
        )
    return given, acted, disturbed


def _table(
    argument: str, values: ArrayLike, names: tuple[str, ...]
) -> Float[np.ndarray, "row column"]:
    """Rows of finite numbers. A flat list is the only column, or else a single row."""
    try:
        table = np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{argument} must be a table of numbers: {error}") from error
    shape = table.shape
    if table.ndim < 2:
        table = table.reshape((-1, 1) if len(names) == 1 else (1, -1))
    if table.ndim != 2 or table.shape[1] != len(names):
        raise InputError(
            f"{argument} must have the shape (rows, {len(names)}), for the columns "
            f"{list(names)}, not {shape}."
        )
    for row, column in np.argwhere(~np.isfinite(table))[:1]:
        raise InputError(
            f"{argument} holds {table[row, column]} in row {row} of {names[column]!r}."
        )
    return table
