import errno
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from made_up import KINDS, Noise, Slider, actions, observations

import modelgrad as mg
from modelgrad.runs.folder import RunFolder

SAVED = Path(__file__).parent / "saved_runs"
SMALL = {"width": 8, "members": 2, "kind": "mlp", "horizon": 2}
POINT_MASS = "modelgrad/PointMass-v0"

pytestmark = pytest.mark.filterwarnings("ignore:.*nothing has been learned")


@pytest.fixture(autouse=True)
def quick_report(monkeypatch):
    monkeypatch.setattr("modelgrad.report.write_report", lambda path, *_: path.write_text("page"))


def begins(data, start):
    return np.array_equal(data.states[: len(start.states)], start.states)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("method", ["gradient", "mpc", "cem", "reinforce"])
def test_a_run_goes_on_after_each_interruption(method, tmp_path):
    """The first comes before any round has ended, and the second after one."""
    with pytest.raises(RuntimeError, match="slider broke"):
        mg.train(Slider(fails_at=13), steps=100, method=method, seed=3, out=tmp_path, **SMALL)
    with pytest.warns(UserWarning, match="13 steps, but nothing has been learned"):
        first = mg.load(tmp_path)
    assert first.predict([0.5])[0] == 0
    with pytest.raises(mg.InputError, match="Resume"):
        first.export(tmp_path / "policy.c")

    with pytest.raises(KeyboardInterrupt):
        mg.train(Slider(fails_at=64, error=KeyboardInterrupt), out=tmp_path, resume=True)
    second = mg.load(tmp_path)
    assert second.trained and second.steps == 77 and begins(second.data, first.data)

    agent = mg.train(env := Slider(), out=tmp_path, resume=True)
    assert (env.taken, agent.steps, agent.method, agent.settings["seed"]) == (23, 100, method, 3)
    assert (
        begins(agent.data, second.data) and agent.metrics[: len(second.metrics)] == second.metrics
    )
    seen = observations(agent, 2)
    np.testing.assert_array_equal(actions(mg.load(tmp_path), seen), actions(agent, seen))


def test_copies_of_an_environment_resume_with_their_arguments(tmp_path):
    options = {"method": "reinforce", "env_kwargs": {"max_episode_steps": 7}}
    mg.train(POINT_MASS, steps=75, out=tmp_path, **options)
    agent = mg.train(POINT_MASS, steps=300, out=tmp_path, resume=True)
    assert agent.steps == mg.load(tmp_path).steps == 300 and agent.data.lengths.max() == 8


def test_steps_that_were_taken_but_not_learned_from_are_learned_from(tmp_path):
    with pytest.raises(RuntimeError):
        mg.train(Slider(fails_at=70), steps=200, out=tmp_path, **SMALL)
    stopped = mg.load(tmp_path)
    assert (stopped.steps, stopped.model.data.steps) == (70, 50)
    stopped.save(tmp_path / "copy")
    assert mg.load(tmp_path / "copy").model.data.steps == 50
    for _ in range(2):
        agent = mg.train(Slider(fails_at=0), steps=70, out=tmp_path, resume=True)
        assert agent.model.data.steps == 70 and len(agent.metrics) == 2


def test_a_saved_agent_resumes_with_all_its_data(tmp_path):
    first = mg.train("CartPole-v1", steps=60, **SMALL)
    assert first.data.terminated.any()
    first.save(tmp_path)
    agent = mg.train("CartPole-v1", steps=80, out=tmp_path, resume=True)
    assert agent.steps == mg.load(tmp_path).steps == 80
    for name, array in first.data.arrays().items():
        np.testing.assert_array_equal(agent.data.arrays()[name][: len(array)], array)
    agent.save(tmp_path)
    assert (tmp_path / "steps.bin").exists()


def test_a_saved_model_gives_its_data_and_is_kept(tmp_path):
    model = mg.fit(mg.collect(Slider(), steps=40), kind="mlp", width=8, updates=20)
    model.save(tmp_path)
    agent = mg.train(env := Slider(), steps=60, method="cem", out=tmp_path, resume=True)
    assert env.taken == 20 and begins(agent.data, model.data)
    assert isinstance(mg.load(tmp_path / "earlier-1"), mg.Model)


def test_a_full_disk_stops_the_run_and_it_goes_on_later(tmp_path, monkeypatch):
    env, opening = Slider(), Path.open

    def full(path, mode="r", *rest, **named):
        if env.taken > 60 and mode not in ("r", "rb"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return opening(path, mode, *rest, **named)

    with monkeypatch.context() as patch, pytest.raises(mg.InputError, match="No space left"):
        patch.setattr(Path, "open", full)
        mg.train(env, steps=100, method="cem", out=tmp_path)
    assert (env.taken, mg.load(tmp_path).steps) == (61, 60)
    assert mg.train(Slider(), out=tmp_path, resume=True).steps == 100


def test_a_cut_off_journal_loses_nothing_and_a_damaged_one_is_named(tmp_path):
    mg.train(Slider(), steps=50, method="cem", out=tmp_path)
    journal = tmp_path / "steps.bin"
    journal.write_bytes(journal.read_bytes()[:501])
    assert mg.load(tmp_path).steps == 50
    mg.train(env := Slider(), steps=60, out=tmp_path, resume=True)
    assert env.taken == 10
    journal.write_bytes(journal.read_bytes() + b"\xff" * 200)
    with pytest.raises(mg.InputError, match=r"steps\.bin is damaged.*60 steps"):
        mg.load(tmp_path)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("lost", [0, 8, 20])
def test_the_zeros_that_a_power_cut_leaves_are_no_steps(version, lost, tmp_path):
    run = shutil.copytree(SAVED / f"format-{version}/environment", tmp_path / "run")
    before, content = mg.load(run).data, (run / "steps.bin").read_bytes()
    (run / "steps.bin").write_bytes(content[: len(content) - lost] + bytes(4096))
    np.testing.assert_equal(mg.load(run).data.arrays(), before.arrays())
    with pytest.raises(RuntimeError, match="slider broke"):
        mg.train(Slider(fails_at=7), steps=50, out=run, resume=True)
    after = mg.load(run).data
    assert after.steps == 37 and begins(after, before) and after.states.all()


def test_a_changed_step_is_noticed(tmp_path):
    with pytest.raises(RuntimeError):
        mg.train(Slider(fails_at=13), steps=50, out=tmp_path)
    content = bytearray((tmp_path / "steps.bin").read_bytes())
    content[-16] ^= 1  # the last state's least digit
    (tmp_path / "steps.bin").write_bytes(content)
    with pytest.raises(mg.InputError, match=r"steps\.bin is damaged"):
        mg.load(tmp_path)


@pytest.mark.parametrize("refusals", [3, 20, np.inf])
def test_a_reader_that_blocks_a_rename_does_not_end_training(refusals, tmp_path, monkeypatch):
    """Windows refuses to replace a file that is open."""
    replace, tries = os.replace, itertools.count()

    def refusing(source, target):
        if Path(target).name == "run.json" and Path(target).exists() and next(tries) < refusals:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)
    monkeypatch.setattr("modelgrad.storage.PAUSES", (0,) * 7)
    monkeypatch.setattr("modelgrad.storage.Throttled.SHARE", np.inf)
    with warnings.catch_warnings(record=True, action="always") as warned:
        agent = mg.train(Slider(), steps=600, method="reinforce", out=tmp_path)
        loaded = mg.load(tmp_path)
    assert agent.steps == loaded.steps == 600 and loaded.trained == (refusals < np.inf)
    assert loaded.trained != any("holds run.json open" in str(each.message) for each in warned)


def test_what_does_not_match_is_refused_and_changes_nothing(tmp_path):
    mg.train(POINT_MASS, steps=30, method="cem", out=tmp_path)
    gymnasium.register("Renamed-v0", gymnasium.spec(POINT_MASS).entry_point)
    before = files(tmp_path)
    for message, env, options in [
        ("method='cem'", POINT_MASS, {"resume": True, "method": "gradient"}),
        ("width=None", POINT_MASS, {"resume": True, "width": 16}),
        ("observation space", Noise(*KINDS["box"][:2]), {"resume": True}),
        ("not on 'Renamed-v0'", "Renamed-v0", {"resume": True}),
        ("no overwrite", POINT_MASS, {"resume": True, "overwrite": True}),
        ("already exists", POINT_MASS, {}),
        ("Unknown environment", "Nothing-v0", {"overwrite": True}),
        ("slider broke", Slider(0, mg.InputError), {"overwrite": True}),
    ]:
        with pytest.raises(mg.InputError, match=message):
            mg.train(env, steps=60, out=tmp_path, **options)
        assert files(tmp_path) == before
    mg.train(Slider(), steps=25, method="cem", out=tmp_path, overwrite=True)
    assert mg.load(tmp_path).steps == 25 and len(files(tmp_path)) == len(before)


def test_resume_starts_afresh_only_where_there_is_nothing(tmp_path):
    with pytest.raises(RuntimeError):
        mg.train(Slider(fails_at=0), steps=20, out=tmp_path / "new")
    assert not list(tmp_path.iterdir())
    assert mg.train(Slider(), steps=20, method="cem", out=tmp_path / "new", resume=True).steps == 20
    with pytest.raises(mg.InputError, match="already exists"):
        mg.train(Slider(), steps=20, out=tmp_path, resume=True)


def test_a_run_has_one_writer_and_any_number_of_readers(tmp_path):
    probe = "import sys, filelock; filelock.FileLock(sys.argv[1]).acquire(blocking=False)"

    def intrude(agent):
        assert mg.load(tmp_path).steps == agent.steps
        for options in ({"resume": True}, {"overwrite": True}):
            with pytest.raises(mg.InputError, match="in use"):
                mg.train(Slider(), steps=99, out=tmp_path, **options)
        other = subprocess.run(
            [sys.executable, "-c", probe, tmp_path / ".lock"], capture_output=True
        )
        assert b"Timeout" in other.stderr
        return True

    assert mg.train(Slider(), steps=99, method="cem", out=tmp_path, callback=intrude).steps == 40


def test_checkpoints_wait_for_their_cost_but_the_last_is_always_made(tmp_path, monkeypatch):
    monkeypatch.setattr("modelgrad.storage.Throttled.SHARE", 1e-12)
    commit, saved = RunFolder.commit, []

    def counted(folder, agent, **options):
        saved.append(len(agent.metrics))
        commit(folder, agent, **options)

    monkeypatch.setattr(RunFolder, "commit", counted)
    rounds = len(mg.train(Slider(), steps=600, method="reinforce", out=tmp_path).metrics)
    assert rounds > 3 and saved == [0, 1, rounds]


def test_arguments_that_json_cannot_hold_do_not_stop_a_run(tmp_path):
    gymnasium.register("Slider-v0", Slider)
    mg.train("Slider-v0", steps=20, method="cem", env_kwargs={"error": OSError}, out=tmp_path)
    with pytest.raises(mg.InputError, match="names no environment"):
        mg.evaluate(mg.load(tmp_path))


def test_train_leaves_threads_and_random_state_alone(tmp_path):
    def found():
        legacy = np.random.get_state()[1].tolist()  # noqa: NPY002
        return torch.get_num_threads(), torch.get_rng_state().tolist(), legacy, random.getstate()

    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        before, during = found(), []
        mg.train(
            Slider(), steps=30, out=tmp_path, callback=lambda _: during.append(found()), **SMALL
        )
        assert [*during, found()] == [before, before]
    finally:
        torch.set_num_threads(threads)


def test_tensorboard_gets_each_round(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    mg.train(Slider(), steps=200, method="reinforce", out=tmp_path, tensorboard=tmp_path / "board")
    rounds = list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    logged = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("train/return")
    assert [each.step for each in logged] == [each["steps"] for each in rounds]
    assert [each.value for each in logged] == pytest.approx([each["return"] for each in rounds])


def test_kills_at_random_moments_lose_nothing():
    script = Path(__file__).parents[1] / "benchmarks" / "kills.py"
    options = ["--kills", "5", "--methods", "gradient", "--longest", "0.8"]
    result = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "5 kills" in result.stdout and "during 0 steps" not in result.stdout
