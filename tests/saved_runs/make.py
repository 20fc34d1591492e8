"""Write the small runs by which the tests check that the current format stays readable.

    python tests/saved_runs/make.py

Run it when `FORMAT` has gone up. The runs of a released format are never written again.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

import modelgrad as mg
from modelgrad.runs.contents import FORMAT

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from made_up import Slider, actions, heater_log, model_run, observations  # noqa: E402

root, small = HERE / f"format-{FORMAT}", {"width": 4, "members": 2}
shutil.rmtree(root, ignore_errors=True)
mg.train(Slider(), steps=30, kind="mlp", out=root / "environment", **small)
model = mg.fit(heater_log(rows=150), updates=50, **small)
mg.control(model, track=["T"], bounds={"heater": (0, 100)}, updates=10).save(root / "log")

expected = {}
for folder in sorted(root.iterdir()):
    for unread in ("report.html", "metrics.jsonl", ".lock"):
        (folder / unread).unlink(missing_ok=True)
    agent = mg.load(folder)
    seen = np.array(observations(agent, 5))
    expected[folder.name] = {
        "observations": seen.tolist(),
        "actions": actions(agent, seen).tolist(),
        "states": model_run(agent.model).tolist(),
    }
(root / "expected.json").write_text(json.dumps(expected) + "\n")
