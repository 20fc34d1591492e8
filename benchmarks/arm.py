"""Open runs that were made on x86, act, train and fit. `arm.sh` runs this on an emulated ARM."""

import json
import platform
import tempfile
from pathlib import Path

import numpy as np
import torch
from made_up import actions, heater_log, model_run

import modelgrad as mg
from modelgrad.compute.capture import engine

print(f"{platform.machine()}, PyTorch {torch.__version__}", flush=True)
assert engine(), "The replay engine fails here."

for file in sorted(Path("tests/saved_runs").glob("*/expected.json")):
    for name, expected in json.loads(file.read_text()).items():
        agent = mg.load(file.parent / name)
        taken = actions(agent, expected["observations"])
        np.testing.assert_allclose(taken, expected["actions"], 1e-4, 1e-4)
        np.testing.assert_allclose(model_run(agent.model), expected["states"], 1e-4, 1e-4)
        print(f"{file.parent / name} acts and simulates as it did", flush=True)

with tempfile.TemporaryDirectory() as folder:
    mg.train("Pendulum-v1", steps=300, out=folder)
    result = mg.evaluate(mg.load(folder))
    print(result, flush=True)
    assert result.mean_return > -300, "The pendulum did not swing up."

model = mg.fit(heater_log(), width=4, members=2, updates=50)
print(model.trust)
assert model.trust.verdict == "good"
