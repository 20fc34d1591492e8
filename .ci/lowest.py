"""Print each dependency of the core and of ONNX at the lowest version that the project declares.

PyTorch stays as it is, since an older one is a download of gigabytes.
"""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["onnx"]:
    if not requirement.startswith("torch"):
        print(requirement.replace(">=", "=="))
