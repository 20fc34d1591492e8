import errno
import inspect
import json
import os
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiDiscrete
from made_up import EVERY_KIND, THREE, Noise, Slider, actions, model_run, observations, random_agent

import modelgrad as mg
from modelgrad import runs
from modelgrad.runs.contents import FORMAT
from modelgrad.runs.folder import RunFolder

SAVED = Path(__file__).parent / "saved_runs"


@pytest.fixture(autouse=True)
def quick_report(monkeypatch):
    monkeypatch.setattr("modelgrad.report.write_report", lambda path, *_: path.write_text("page"))


@pytest.fixture(scope="module")
def model():
    return mg.fit(mg.collect(Slider(), steps=60), kind="mlp", width=8, updates=50)


@pytest.fixture(scope="module")
def agent(model):
    return mg.control(model, updates=5)


@pytest.fixture
def run(agent, tmp_path):
    agent.save(tmp_path / "run")
    return tmp_path / "run"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def acts_alike(first, second):
    seen = observations(first, 8)
    return np.array_equal(actions(first, seen), actions(second, seen))


def edit(run, change):
    description = json.loads((run / "run.json").read_text())
    change(description)
    (run / "run.json").write_text(json.dumps(description))


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_loaded_agent_acts_exactly_as_the_saved_one(kind, tmp_path):
    agent = random_agent(kind)
    agent.save(tmp_path)
    assert acts_alike(agent, mg.load(tmp_path))


def test_everything_comes_back(agent, model, run, tmp_path):
    loaded = mg.load(run)
    assert (loaded.settings, loaded.metrics) == (agent.settings, agent.metrics)
    np.testing.assert_equal(loaded.data.arrays(), agent.data.arrays())
    model.save(tmp_path / "model")
    for other in (loaded.model, mg.load(tmp_path / "model")):
        assert (other.settings, other.metrics) == (model.settings, model.metrics)
        np.testing.assert_array_equal(model_run(other), model_run(model))
    lines = (run / "metrics.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == model.metrics + agent.metrics


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_every_format_stays_readable(version):
    root = SAVED / f"format-{version}"
    for name, expected in json.loads((root / "expected.json").read_text()).items():
        agent = mg.load(root / name)
        taken = actions(agent, expected["observations"])
        np.testing.assert_allclose(taken, expected["actions"], 1e-4, 1e-4)
        np.testing.assert_allclose(model_run(agent.model), expected["states"], 1e-4, 1e-4)


def test_what_is_no_run_is_named(tmp_path):
    (tmp_path / "file").touch()
    for name, message in {
        "none": "does not exist",
        "file": "not a folder",
        ".": "no run.json",
    }.items():
        with pytest.raises(mg.InputError, match=message):
            mg.load(tmp_path / name)


@pytest.mark.parametrize("name", ["run.json", "*.safetensors"])
@pytest.mark.parametrize(
    "harm",
    [lambda b: b"", lambda b: b[:-9], lambda b: b[:-40] + b"\xff" + b[-39:], lambda b: b"[]"],
)
def test_a_damaged_file_is_named(run, name, harm):
    (path,) = run.glob(name)
    path.write_bytes(harm(path.read_bytes()))
    with pytest.raises(mg.InputError, match=f"{path.name} is damaged"):
        mg.load(run)
    path.unlink()
    with pytest.raises(mg.InputError, match=path.name):
        mg.load(run)


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.pop("agent"),
        lambda d: d.pop("model"),
        lambda d: d.update(sha256="../elsewhere"),
        lambda d: d.update(format="1"),
        lambda d: d["signals"]["states"].append("another"),
        lambda d: d["signals"]["interface"].update(
            observation_space={"type": "Discrete", "n": 3, "start": 0}
        ),
        lambda d: d["model"]["architecture"].update(width=9),
        lambda d: d["agent"]["policy"].update(type="os.system"),
        lambda d: d["agent"]["settings"].update(method=None),
        lambda d: d["agent"].update(critic=None),
    ],
)
def test_a_description_that_does_not_fit_is_refused(run, change):
    edit(run, change)
    with pytest.raises(mg.InputError, match=r"run\.json is damaged"):
        mg.load(run)


def test_a_newer_format_asks_for_an_upgrade(run):
    edit(run, lambda description: description.update(format=FORMAT + 1))
    with pytest.raises(mg.InputError, match="newer modelgrad"):
        mg.load(run)


def test_a_module_that_the_folder_names_is_not_imported(run, tmp_path, monkeypatch):
    (tmp_path / "named_by_the_run.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    edit(run, lambda d: d["signals"]["interface"].update(id="named_by_the_run:Rig-v0"))
    with pytest.raises(mg.InputError, match="imports a module"):
        mg.evaluate(mg.load(run))
    assert "named_by_the_run" not in sys.modules


def test_nothing_is_overwritten_unasked(agent, run, tmp_path):
    before = files(run)
    for target, message in {
        run: "exists",
        tmp_path: "exists",
        run / "run.json": "is a file",
    }.items():
        with pytest.raises(mg.InputError, match=message):
            agent.save(target)
    assert files(run) == before and list(tmp_path.iterdir()) == [run]


def test_overwrite_removes_only_what_a_run_owns(run):
    mine = {"notes.txt": b"mine", "arrays-mine.safetensors": b"mine", "policy.c": b"mine"}
    for name, content in {**mine, "steps.bin": b"old", ".partial-1-run.json": b"old"}.items():
        (run / name).write_bytes(content)
    (other := random_agent("box")).save(run, overwrite=True)
    assert acts_alike(other, mg.load(run))
    assert mine.items() <= files(run).items() and b"old" not in files(run).values()
    assert len(list(run.glob("*.safetensors"))) == 2


@pytest.mark.parametrize("failing_write", range(3))
def test_a_full_disk_leaves_one_whole_run(agent, run, tmp_path, monkeypatch, failing_write):
    other, writes = random_agent("box"), iter(range(99))

    def fsync(handle):
        if stat.S_ISREG(os.fstat(handle).st_mode) and next(writes) >= failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    for target in (run, tmp_path / "new"):
        with pytest.raises(mg.InputError, match="No space left"):
            other.save(target, overwrite=True)
    assert acts_alike(other if failing_write == 2 else agent, mg.load(run))
    assert list(tmp_path.iterdir()) == [run] and not list(run.glob(".partial*"))


def test_a_failed_report_loses_nothing(agent, tmp_path, monkeypatch):
    monkeypatch.setattr("modelgrad.report.write_report", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="saved, but its report failed"):
        agent.save(tmp_path)
    assert acts_alike(agent, mg.load(tmp_path))


def test_diverged_weights_are_not_saved(tmp_path):
    agent = random_agent("box")
    agent.policy.network.weights[0].data[0, 0, 0] = np.nan
    with pytest.raises(mg.InputError, match="diverged"):
        agent.save(tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_reader_follows_a_writer_to_its_next_checkpoint(run, monkeypatch):
    other, checkpoint = random_agent("box"), RunFolder._checkpoint

    def overtaken(folder, description):
        monkeypatch.setattr(RunFolder, "_checkpoint", checkpoint)
        other.save(run, overwrite=True)
        return checkpoint(folder, description)

    monkeypatch.setattr(RunFolder, "_checkpoint", overtaken)
    assert acts_alike(other, mg.load(run))


def test_an_agent_goes_back_to_the_folder_it_came_from(run, tmp_path):
    loaded = mg.load(run)
    loaded.metrics.append({"stage": "test", "real": [1.0]})
    loaded.save(run)
    assert mg.load(run).metrics[-1]["real"] == [1.0] and not list(run.glob("earlier*"))
    with pytest.raises(mg.InputError, match="exists"):
        loaded.save(shutil.copytree(run, tmp_path / "copy"))


def test_update_adds_a_controller_and_keeps_a_different_earlier_one(agent, model, tmp_path):
    model.save(tmp_path)
    assert runs.update(tmp_path, agent) is None
    second = mg.control(mg.load(tmp_path).model, updates=5, seed=1)
    assert runs.update(tmp_path, second) == tmp_path / "earlier-1"
    assert acts_alike(second, mg.load(tmp_path)) and not acts_alike(agent, second)
    assert acts_alike(agent, mg.load(tmp_path / "earlier-1"))
    with pytest.raises(mg.InputError, match="other data"):
        runs.update(tmp_path, random_agent("box"))


def test_the_folder_is_flushed_after_each_rename_and_before_the_old_arrays_go(run, monkeypatch):
    (old,), seen, before = run.glob("*.safetensors"), [], (run / "run.json").read_bytes()

    def fsync(handle):
        if stat.S_ISDIR(os.fstat(handle).st_mode):
            seen.append(((run / "run.json").read_bytes() != before, old.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    random_agent("box").save(run, overwrite=True)
    assert seen[:3] == [(False, True), (True, True), (True, False)]


@pytest.mark.parametrize(("kind", "sizes"), [(Discrete, 3), (MultiDiscrete, [2, 3])])
def test_a_discrete_space_keeps_its_dtype(kind, sizes, tmp_path):
    if "dtype" not in inspect.signature(kind).parameters:
        pytest.skip("This Gymnasium's Discrete has one dtype.")
    space = kind(sizes, dtype=np.int32)
    mg.train(Noise(THREE, space), steps=20, method="cem", out=tmp_path)
    action, _ = mg.load(tmp_path).predict([0, 1, 1e5])
    assert action.dtype == space.dtype and action in space
