"""Print each dependency of the core and of two extras at the lowest version that is declared.

PyTorch stays as it is, since an older one is a download of gigabytes.
"""

import itertools
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = [project["optional-dependencies"][name] for name in ("tables", "onnx")]
for requirement in itertools.chain(project["dependencies"], *extras):
    if not requirement.startswith("torch"):
        print(requirement.partition(";")[0].replace(">=", "=="))
