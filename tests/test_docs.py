"""The manual's examples run, page by page and in order, each page in a folder of its own.

The folder holds two logs, `rig.csv` and `rig2.csv`, with the columns of `write_log`.
A block that cannot run here, such as an install, has the line `<!-- not run -->` above it.
A block inside an HTML comment runs unseen, which is a way to make the files that a page needs.
"""

import inspect
import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from test_cli import write_log

import modelgrad as mg
from modelgrad import settings
from modelgrad.cli.commands import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- *not run[^>]*-->\s*)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SHELLS = ("sh", "shell", "bash")


def examples(text):
    """The language and the code of each block to run, padded to keep its line numbers."""
    return [
        (block[2], "\n" * text.count("\n", 0, block.start(3)) + block[3])
        for block in BLOCK.finditer(text)
        if not block[1] and block[2] in ("python", *SHELLS)
    ]


def test_blocks_are_found_and_the_marker_is_heeded():
    page = "```sh\na\n```\n<!-- not run: a robot -->\n\n```python\nb\n```\n```text\nc\n```\n"
    found = examples(page + "<!--\n```python\nd\n```\n-->")
    assert [(language, code.strip()) for language, code in found] == [("sh", "a"), ("python", "d")]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    write_log("rig.csv", seed=0)
    write_log("rig2.csv", seed=1)
    # Pages take this import as read.
    names = {"__name__": "__main__", "mg": mg}
    for language, code in examples(page.read_text("utf-8")):
        if language == "python":
            exec(compile(code, page, "exec"), names)
        else:
            subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True, timeout=600)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_pictures_exist(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text("utf-8")))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [each for each in targets if not (page.parent / each).exists()] == []


def test_the_reference_names_every_call_command_and_setting():
    text = (ROOT / "docs/reference.md").read_text("utf-8")
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text)).replace("-", "_")))
    quoted |= {word.lstrip("_") for word in quoted}
    wanted = set(mg.__all__)
    for _, group in inspect.getmembers(settings, inspect.isclass):
        if issubclass(group, settings.Settings):
            wanted |= {each.name for each in fields(group)}
    for command in main.commands.values():
        wanted |= {each.name for each in command.params if each.param_type_name == "option"}
    assert wanted - quoted == set()
    assert [name for name in main.commands if f"`modelgrad {name} " not in text] == []
