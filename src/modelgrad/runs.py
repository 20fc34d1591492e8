"""A run is one folder: JSON, safetensors, the steps as they were taken, metrics and a report."""

import json
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from modelgrad import storage
from modelgrad.agent import Agent
from modelgrad.controllers.critic import Critic
from modelgrad.controllers.policy import NetworkPolicy
from modelgrad.controllers.rig.regulator import Regulator
from modelgrad.data.scaling import Scaling
from modelgrad.data.trajectories import Signals, Trajectories
from modelgrad.errors import InputError
from modelgrad.models.dynamics import Architecture
from modelgrad.models.model import Model
from modelgrad.settings import TrainSettings
from modelgrad.storage import PathLike

FORMAT = 1
POLICIES = {each.__name__: each for each in (NetworkPolicy, Regulator)}


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.journal = self.path / "steps.bin"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def claim(self, overwrite: bool) -> None:
        if self.path.exists() and any(self.path.iterdir()) and not overwrite:
            raise InputError(f"{self.path} already exists. Choose another folder, or overwrite it.")
        self.path.mkdir(parents=True, exist_ok=True)
        self.journal.unlink(missing_ok=True)

    def begin(
        self, signals: Signals, settings: TrainSettings, resume: bool, overwrite: bool
    ) -> Agent | None:
        """Make the folder ready for `train`, and return the last checkpoint if it is resumed."""
        if resume and (self.path / "run.json").exists():
            loaded = load(self.path)
            return loaded if isinstance(loaded, Agent) else None
        if not resume:
            self.claim(overwrite)
        return None

    def checkpoint(self, made: Agent | Model) -> None:
        model = made.model if isinstance(made, Agent) else made
        content: dict[str, Any] = {"format": FORMAT, "signals": made.data.signals.to_json()}
        content["notes"] = made.data.notes
        groups = {"data": made.data.arrays(), "scaling": made.scaling.arrays()}
        metrics = []
        if model:
            content["model"] = {
                "architecture": vars(model.architecture),
                "settings": model.settings,
            }
            groups["model"], metrics = _weights(model), model.metrics
        if isinstance(made, Agent):
            content["agent"] = {
                "settings": made.settings,
                "policy": {"type": type(made.policy).__name__, **made.policy.shape},
                "critic": made.critic and made.critic.shape,
            }
            groups["policy"], metrics = _weights(made.policy), metrics + made.metrics
            groups["critic"] = _weights(made.critic) if made.critic else {}
        arrays = {
            f"{group}.{name}": a for group, part in groups.items() for name, a in part.items()
        }
        storage.write_arrays(self.path / "arrays.safetensors", arrays)
        storage.write_text(
            self.path / "metrics.jsonl", "".join(json.dumps(m) + "\n" for m in metrics)
        )
        storage.write_json(self.path / "run.json", content)

    def write(self, made: Agent | Model) -> None:
        """A checkpoint, and the report."""
        from modelgrad.report import write_report

        self.checkpoint(made)
        agent = made if isinstance(made, Agent) else None
        model = made.model if isinstance(made, Agent) else made
        policy, metrics = (agent.policy, agent.metrics) if agent else (None, [])
        write_report(self.path / "report.html", made.data, model, policy, made.settings, metrics)


def save(made: Agent | Model, path: PathLike, overwrite: bool = False) -> None:
    with RunFolder(path) as folder:
        folder.claim(overwrite)
        folder.write(made)


def load(path: PathLike) -> Agent | Model:
    """Open a run folder: its agent if it has one, and otherwise its model."""
    path = Path(path)
    content, arrays = (
        storage.read_json(path / "run.json"),
        storage.read_arrays(path / "arrays.safetensors"),
    )
    metrics = [json.loads(line) for line in (path / "metrics.jsonl").read_text().splitlines()]

    def group(prefix: str) -> dict[str, Any]:
        return {
            n.removeprefix(f"{prefix}."): a for n, a in arrays.items() if n.startswith(f"{prefix}.")
        }

    def filled(module: Any, prefix: str) -> Any:
        module.load_state_dict({name: torch.tensor(a) for name, a in group(prefix).items()})
        return module

    signals, generator = Signals.from_json(content["signals"]), torch.Generator()
    data = Trajectories(
        signals, **{"rewards": None, **group("data")}, notes=tuple(content["notes"])
    )
    scaling, model = Scaling.from_arrays(group("scaling")), None
    if "model" in content:
        model = filled(
            Model(data, Architecture(**content["model"]["architecture"]), generator), "model"
        )
        model.scaling, model.settings = scaling, content["model"]["settings"]
        model.metrics = [each for each in metrics if each["stage"] == "fit"]
    if "agent" not in content:
        assert model
        return model
    saved = content["agent"]
    policy = filled(
        POLICIES[saved["policy"].pop("type")](signals, generator, **saved["policy"]), "policy"
    )
    critic = saved["critic"] and filled(Critic(generator, **saved["critic"]), "critic")
    metrics = [each for each in metrics if each["stage"] != "fit"]
    return Agent(policy, scaling, data, model, critic, saved["settings"], metrics)


def _weights(module: nn.Module) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().numpy() for name, tensor in module.state_dict().items()}
