"""Settings of PyTorch, caches, processors and notebooks unlike those of the other tests."""

import gc
import os
import re
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from unittest.mock import MagicMock

import nbclient
import nbformat
import numpy as np
import pytest
import torch
from made_up import Slider, actions, heater_log, observations

import modelgrad as mg
from modelgrad.compute import capture
from modelgrad.compute.runtime import default_dtype

SMALL = {"width": 4, "members": 2}


class InCallersPrecision(Slider):
    def __init__(self):
        super().__init__()
        self.dtype = torch.get_default_dtype()

    def step(self, action):
        assert torch.get_default_dtype() == self.dtype
        return super().step(action)


def whole_job(folder):
    env = InCallersPrecision()
    mg.train(env, steps=30, out=folder / "env", **SMALL)
    trained = mg.train(env, steps=60, out=folder / "env", resume=True)
    returns = mg.evaluate(trained, env, episodes=2).returns
    model = mg.fit(heater_log(rows=150), updates=20, **SMALL)
    agent = mg.control(model, track=["T"], bounds={"heater": (0, 100)}, updates=3, horizon=10)
    agent.save(folder / "log")
    for ending in ("c", "onnx"):
        mg.load(folder / "env").export(folder / f"policy.{ending}", force=True)
    agent.export(folder / "rig.c", force=True)
    imagined = trained.model.as_env()
    imagined.reset(seed=0)
    planned = trained.model.rollout([[0.5]], [[[0.25]]]).states.detach().numpy()
    taken = actions(mg.load(folder / "log"), observations(agent, 1) * 3)
    assert all((folder / run / "report.html").exists() for run in ("env", "log"))
    return np.hstack([returns, imagined.step([1.0])[0], planned.ravel(), taken.ravel()])


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return whole_job(tmp_path_factory.mktemp("usual"))


@pytest.mark.parametrize("mode", [lambda: default_dtype(torch.float64), torch.inference_mode])
def test_the_callers_mode_changes_nothing_and_is_left_alone(mode, usual, tmp_path):
    with mode():
        before = torch.get_default_dtype(), torch.is_inference_mode_enabled()
        np.testing.assert_allclose(whole_job(tmp_path), usual, rtol=1e-5)
        assert (torch.get_default_dtype(), torch.is_inference_mode_enabled()) == before


KERNEL = """
import piece
from modelgrad.compute.jit import cached_jit

@cached_jit(piece)
def kernel():
    return piece.VALUE

print(kernel(), sum(kernel.stats.cache_hits.values()))
"""


def test_the_kernels_cache_follows_its_sources_and_may_be_damaged_or_absent(tmp_path):
    def run(**settings):
        variables = {**os.environ, "NUMBA_CACHE_DIR": "", **settings}
        command = [sys.executable, "-B", tmp_path / "kernel.py"]
        return subprocess.check_output(command, env=variables, text=True).strip()

    (tmp_path / "kernel.py").write_text(KERNEL)
    (tmp_path / "piece.py").write_text("VALUE = 1")
    (cache := tmp_path / "__pycache__").touch()  # no folder can be made here, even by root
    assert run(HOME=str(cache), XDG_CACHE_HOME=str(cache)) == "1 0"
    cache.unlink()
    assert run() == "1 0"
    for path in cache.iterdir():
        path.write_bytes(b"")
    assert [run(), run()] == ["1 0", "1 1"]
    (tmp_path / "piece.py").write_text("VALUE = 2")
    assert run() == "2 0"


FOR_ARM = """
from llvmlite import binding
from modelgrad.compute.capture import engine
from modelgrad.compute.replay.kernels import run

engine()
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine("cortex-a72")
module = binding.parse_assembly(run.inspect_llvm(run.signatures[0]))
module.triple, module.data_layout = machine.triple, str(machine.target_data)
for function in module.functions:
    if function.name.startswith("NRT_") and not function.is_declaration:
        function.linkage = "available_externally"  # Numba's own, already lowered for this computer
print(machine.emit_assembly(module))
"""


def test_the_kernels_compile_to_arms_vector_instructions(tmp_path):
    """`benchmarks/arm.sh` runs them. LLVM ends its process on what a target cannot do."""
    variables = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    assembly = subprocess.check_output([sys.executable, "-c", FOR_ARM], env=variables, text=True)
    assert re.search(r"fmla\s+v\d+\.4s", assembly)


def test_no_garbage_is_collected_while_a_cuda_graph_is_captured(monkeypatch):
    collecting = []

    @contextmanager
    def graph(*_, **__):
        collecting.append(gc.isenabled())
        yield
        collecting.append(gc.isenabled())

    monkeypatch.setattr(torch, "cuda", MagicMock(graph=graph, stream=nullcontext))
    capture._cuda_graph(lambda x: [x + 1], [torch.zeros(1)])
    assert [*collecting, gc.isenabled()] == [False, False, True]


def test_a_notebook_shows_progress_verdicts_and_plots(tmp_path):
    cells = [
        "import modelgrad as mg\nagent = mg.train('Pendulum-v1', steps=200, width=4)\nagent",
        "agent.model",
        "mg.evaluate(agent, episodes=2)",
        "mg.compare('CartPole-v1', methods=['cem'], seeds=1, steps=100, episodes=1)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, cwd=tmp_path)
    shown = [[output["data"]["text/html"] for output in cell.outputs] for cell in notebook.cells]
    assert '<progress value="200" max="200">' in shown[0][0] and "done" in shown[0][0]
    titles = ["trust the controller", "trust the model", "trust the controller", "Learning curves"]
    for (*_, result), title in zip(shown, titles, strict=True):
        assert title in result and "<svg" in result
