"""`simulate`: the test of a model on a log that it has not seen."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from modelgrad.data.signals import ROLES
from modelgrad.data.tables.description import own_column, signal_names
from modelgrad.data.tables.reading import read
from modelgrad.data.tables.writing import write_table
from modelgrad.data.trajectories import Trajectories
from modelgrad.errors import InputError
from modelgrad.model import Model
from modelgrad.storage import PathLike


@dataclass(frozen=True, eq=False)
class Simulation:
    data: Trajectories
    predicted: Float[np.ndarray, "row state"]
    # The rows that the model was given. They do not count toward the error.
    given: Bool[np.ndarray, " row"]

    def __repr__(self) -> str:
        spreads = self.data.states[~self.given].std(0)
        lines = (
            f"  {name}: {error:.4g} (its deviation in the log is {spread:.4g})"
            for (name, error), spread in zip(self.rmse.items(), spreads, strict=True)
        )
        return "\n".join([f"RMSE of the free run, over {(~self.given).sum():,} rows:", *lines])

    @property
    def rmse(self) -> dict[str, float]:
        """The root mean square error of each state, in its own units."""
        squares = (self.predicted - self.data.states)[~self.given] ** 2
        return dict(zip(self.data.signals.states, np.sqrt(squares.mean(0)).tolist(), strict=True))

    def write(self, path: PathLike, overwrite: bool = False) -> None:
        """A table with each state beside its prediction, then the inputs."""
        data, signals = self.data, self.data.signals
        episodes = np.repeat(np.arange(len(data.lengths)), data.lengths)
        columns: dict[str, np.ndarray] = {own_column("episode", signals): episodes}
        if signals.dt:
            rows = np.arange(len(episodes)) - data.first_rows[episodes]
            columns[own_column("time", signals)] = (rows * signals.dt).round(12)
        for index, name in enumerate(signals.states):
            columns[name] = data.states[:, index]
            title = f"{name}_predicted"
            while title in signal_names(signals):
                title += "_"
            columns[title] = self.predicted[:, index]
        inputs = np.hstack([data.actions, data.disturbances]).T
        columns |= zip((*signals.actions, *signals.disturbances), inputs, strict=True)
        write_table(
            {**columns, own_column("given", signals): self.given.astype(int)}, path, overwrite
        )


def simulate(model: Model, source: Any, *, start: int | None = None, **reading: Any) -> Simulation:
    """Run each episode of a log freely, from its first `start` rows and its actions.

    `source` is trajectories, or what `read` takes. It is read as the model's own log was, but for
    the arguments of `read` that are given here.
    """
    if not isinstance(model, Model):
        raise InputError(f"simulate takes what fit returns, not a {type(model).__name__}.")
    start = model.architecture.history + 1 if start is None else start
    if not isinstance(start, Integral) or start < 1:
        raise InputError(f"start must be a whole number of at least 1, not {start!r}.")
    is_read = isinstance(source, Trajectories)
    data = (
        source if is_read else read(source, **{**model.signals.reading, "schedules": (), **reading})
    )
    _check_fit(model, data)
    if data.lengths.max() <= start:
        raise InputError(
            f"There is nothing to predict: the model is given {start} rows, and the longest "
            f"episode has {data.lengths.max()}."
        )
    predicted, given = data.states.astype(float), np.ones(len(data.states), bool)
    for rows in data.episodes():
        if rows.stop - rows.start > start:
            disturbances = data.disturbances[rows] if data.signals.disturbances else None
            first = data.states[rows][:start]
            predicted[rows] = model.simulate(first, data.actions[rows], disturbances)
            given[rows][start:] = False
    return Simulation(data, predicted, given)


def _check_fit(model: Model, data: Trajectories) -> None:
    own, theirs = model.signals, data.signals
    for role in ROLES:
        wanted, found = list(getattr(own, role)), list(getattr(theirs, role))
        if wanted != found:
            raise InputError(
                f"The model's {role} are {wanted}, but this log's are {found}. "
                "Give its columns the model's names, in that order, as NAME=COLUMN."
            )
    if own.dt and theirs.dt and not np.isclose(own.dt, theirs.dt, rtol=0.01, atol=0):
        raise InputError(
            f"The model steps by {own.dt:g} s, but this log's rows are {theirs.dt:g} s apart."
        )
