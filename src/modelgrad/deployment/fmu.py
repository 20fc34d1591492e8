"""A controller as an FMI 2.0 co-simulation FMU, around the exported C."""

import hashlib
import io
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from modelgrad import storage
from modelgrad.deployment.c_source import BANNER, identifier, render, sources
from modelgrad.deployment.guard import ABSURD
from modelgrad.deployment.standalone import Standalone

DESCRIPTION = "modelDescription.xml"
# FMI's name for each system, and its ending for a shared library.
SYSTEMS = {"Linux": ("linux", ".so"), "Darwin": ("darwin", ".dylib"), "Windows": ("win", ".dll")}


def write_fmu(controller: Standalone, path: Path, overwrite: bool) -> None:
    if not overwrite:
        storage.check_ours(path, _is_export)
    name, guarded = identifier(path.stem), controller.guarded
    # Hosts build the sources of several FMUs together, so each has names of its own.
    header, code = sources(controller, f"{name}_policy", "policy.h")
    inputs = controller.inputs + controller.future
    *names, fault, period = _unique([*inputs, *controller.outputs, "fault", "sample_time"])
    content = {
        "banner": BANNER,
        "name": name,
        "guid": hashlib.sha256((header + code).encode()).hexdigest()[:32],
        "inputs": dict(zip(names, _usual_inputs(controller), strict=False)),
        "outputs": dict(zip(names[len(inputs) :], guarded.safe.tolist(), strict=True)),
        "fault": fault,
        "period": period,
        "dt": float(guarded.signals.dt or 1),
        "verdict": _printable(repr(controller.trust)),
    }
    texts = {"policy.h": header, "policy.c": code, "fmu.c": render("fmu.c.jinja", content)}
    files = {f"sources/{file}": text.encode() for file, text in texts.items()}
    files[DESCRIPTION] = render("fmu.xml.jinja", content).encode()
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for file, data in (files | _binary(name, texts)).items():
            # With no date, one controller always gives the same sources.
            archive.writestr(zipfile.ZipInfo(file), data, zipfile.ZIP_DEFLATED)
    storage.write_bytes(path, packed.getvalue())


def _is_export(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return b'generationTool="modelgrad"' in archive.read(DESCRIPTION)


def _usual_inputs(controller: Standalone) -> Iterator[float]:
    centre, place = controller.guarded.centre, 0
    for column in controller.guarded.layout.columns:
        yield float(column.levels[0] if column.levels else centre[place])
        place += column.width
    # A coming value that is not connected counts as unknown.
    yield from [2 * ABSURD] * len(controller.future)


def _printable(text: str) -> str:
    """XML has no way to write most control characters."""
    return "".join(each if each.isprintable() else " " for each in text)


def _unique(names: Sequence[str]) -> list[str]:
    taken: list[str] = []
    for name in map(_printable, names):
        while name in taken:
            name += "_"
        taken.append(name)
    return taken


def _binary(name: str, texts: Mapping[str, str]) -> dict[str, bytes]:
    """The shared library for this computer, if it has a compiler that makes one."""
    found = os.environ.get("CC") or next(filter(shutil.which, ("cc", "gcc", "clang")), None)
    problem = "no C compiler was found"
    if found and platform.system() in SYSTEMS:
        system, ending = SYSTEMS[platform.system()]
        flags = ["-std=c99", "-O2", "-shared", "-fPIC", "-o", f"built{ending}"]
        with tempfile.TemporaryDirectory() as folder:
            for file, text in texts.items():
                Path(folder, file).write_text(text, "utf-8")
            try:
                command = [*shlex.split(found, posix=os.name == "posix"), *flags, "fmu.c", "-lm"]
                subprocess.run(command, cwd=folder, check=True, capture_output=True)
                place = f"binaries/{system}{64 if sys.maxsize > 2**32 else 32}/{name}{ending}"
                return {place: Path(folder, f"built{ending}").read_bytes()}
            except (OSError, subprocess.CalledProcessError) as error:
                problem = f"{found} failed ({getattr(error, 'stderr', error)!r:.300})"
    warnings.warn(f"The FMU holds its sources but no binary, since {problem}.", stacklevel=5)
    return {}
