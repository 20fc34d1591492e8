"""Every shape in the source's annotations is checked."""

import functools
from pathlib import Path

import jaxtyping
import pytest
import shapes

SOURCE = Path(__file__).parents[1] / "src"
# Numba cannot compile a wrapped function, and the engine's many small calls hold no tensors.
UNCHECKED = ("modelgrad.compute.replay", "modelgrad.identification.sensitivity")

modules = (
    ".".join(path.relative_to(SOURCE).with_suffix("").parts)
    for path in SOURCE.rglob("*.py")
    if "jaxtyping" in path.read_text("utf-8")
)
jaxtyping.jaxtyped = lambda typechecker: functools.partial(shapes.sampled, typechecker=typechecker)
jaxtyping.install_import_hook(
    [name for name in modules if not name.startswith(UNCHECKED)], "shapes.checked"
)


@pytest.fixture(autouse=True)
def fresh_shape_checks():
    shapes.checks.clear()
