"""A controller as one ONNX file."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from gymnasium import spaces
from torch import Tensor, nn

from modelgrad import storage
from modelgrad.deployment.standalone import Standalone
from modelgrad.errors import import_extra

OPSET = 18


class Graph(nn.Module):
    """Takes and gives batches in the shapes that `predict` does. Whole actions are int64."""

    def __init__(self, controller: Standalone) -> None:
        super().__init__()
        self.controller = controller

    def forward(
        self, obs: Tensor, state: Tensor | None = None, future: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        obs, space = obs.flatten(1), self.controller.guarded.signals.action_space
        obs = obs if future is None else torch.cat([obs, future.flatten(1)], -1)
        # With no memory, the state is only the count of bad observations, and changes no action.
        given = torch.zeros_like(obs[:, :1]) if state is None else state
        action, following = self.controller(obs, given)
        action = action.reshape(-1, *space.shape or ())
        action = action if space.dtype and space.dtype.kind == "f" else action.long()
        return (action,) if state is None else (action, following)


def write_onnx(controller: Standalone, path: Path, overwrite: bool) -> None:
    import_extra("onnxscript", "onnx")
    if not overwrite:
        storage.check_ours(path, _is_export)
    guarded, space = controller.guarded, controller.guarded.layout.space
    shape = isinstance(space, spaces.Box) and space.shape
    # An example of one row would fix the size of the batch.
    inputs = {"obs": torch.zeros(2, *shape or [len(controller.inputs)])}
    if guarded.policy.memory_size:
        inputs["state"] = torch.zeros(2, guarded.state_size)
    if controller.future:
        inputs["future"] = torch.zeros(2, guarded.layout.preview, len(guarded.layout.previewed))
    with _quiet(), torch.no_grad():
        program = torch.onnx.export(
            Graph(controller).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["action", "next_state"][: len(inputs)],
            dynamic_shapes=[{0: "batch"}] * len(inputs),
            opset_version=OPSET,
            verbose=False,
        )
    assert program
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this computer
    described = {
        "obs": controller.inputs,
        "future": guarded.layout.previewed if controller.future else (),
        "action": controller.outputs,
        "dt": guarded.signals.dt,
        "safe": guarded.safe.tolist(),
        "verdict": controller.trust.verdict,
        "reasons": controller.trust.reasons,
    }
    for key, value in described.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    storage.write_bytes(path, model.SerializeToString())


def _is_export(path: Path) -> bool:
    model = import_extra("onnx", "onnx").load(path, load_external_data=False)
    return {"obs", "action", "dt"} <= {each.key for each in model.metadata_props}


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own deprecations, and of packages that are not needed here."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)
