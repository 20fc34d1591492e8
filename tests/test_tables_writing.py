"""Written tables read back exactly, and Minari data sets come in whole."""

import json
from dataclasses import replace

import gymnasium
import numpy as np
import openpyxl
import pandas as pd
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import modelgrad as mg
from modelgrad.data.signals import Signals
from modelgrad.data.tables.reading import read
from modelgrad.data.tables.writing import WRITERS, write, write_table
from modelgrad.data.trajectories import Trajectories
from modelgrad.envs.interface import Interface
from modelgrad.errors import InputError

NAMES = ["=1+1", "</script>", "-x", "'=y", "a, b", "file", "reward", "# n"]


@pytest.fixture
def collected():
    random = np.random.default_rng(0)
    box = spaces.Box(-np.inf, 2.0, (2,))
    return Trajectories(
        Signals.of(Interface(box, spaces.Discrete(2), "Some-v0", {"g": 9.5})),
        states=random.normal(size=(8, 2)),
        actions=np.eye(2)[random.integers(2, size=8)],
        disturbances=np.empty((8, 0)),
        rewards=random.normal(size=8),
        lengths=np.array([2, 1, 5]),
        terminated=np.array([True, False, True]),
    )


def assert_same(data, expected):
    assert (data.signals, data.notes) == (expected.signals, ())
    data, expected = (replace(each, row_numbers=None) for each in (data, expected))
    assert data.arrays().keys() == expected.arrays().keys()
    for name, array in expected.arrays().items():
        assert_array_equal(getattr(data, name), array, strict=True)


@pytest.mark.parametrize("ending", WRITERS)
def test_collected_data_reads_back_exactly(tmp_path, collected, ending):
    write(collected, tmp_path / f"a{ending}")
    assert_same(read(tmp_path / f"a{ending}"), collected)


@pytest.mark.parametrize("ending", WRITERS)
def test_a_log_with_awkward_names_reads_back_exactly(tmp_path, ending):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(4, 9)), columns=[*NAMES, "Load"])
    options = {"disturbances": "d=Load", "dt": 1 / 610.35, "angles": {"file": 100}}
    data = read(frame, states=NAMES[:-1], actions=NAMES[-1:], **options)
    write(data, tmp_path / f"a{ending}")
    assert_same(read(tmp_path / f"a{ending}"), data)
    assert_same(read(tmp_path / f"a{ending}", **data.signals.reading), data)


def test_the_widest_spaces_read_back(tmp_path, collected):
    box = spaces.Box(-1.0, 1.0, (1024,))
    values = np.ones((8, 1024))
    data = replace(
        collected, signals=Signals.of(Interface(box, box)), states=values, actions=values
    )
    write(data, tmp_path / "a.csv")
    assert_same(read(tmp_path / "a.csv"), data)


def test_the_table_is_plain(tmp_path, collected):
    write(collected, tmp_path / "a.csv")
    frame = pd.read_csv(tmp_path / "a.csv")
    assert " ".join(frame) == "episode s0 s1 a0 a1 reward terminated modelgrad"
    assert frame["terminated"].tolist() == [0, 1, 0, 0, 0, 0, 0, 1]
    assert Signals.from_json(json.loads(frame["modelgrad"][0])) == collected.signals


def test_it_survives_a_spreadsheet(tmp_path, collected):
    write(collected, tmp_path / "a.csv")
    frame = pd.read_csv(tmp_path / "a.csv")
    frame.to_excel(tmp_path / "b.xlsx", index=False)
    frame.to_csv(tmp_path / "b.csv", sep=";", decimal=",", encoding="utf-8-sig", index=False)
    for data in (read(tmp_path / "b.xlsx"), read(tmp_path / "b.csv"), read(frame)):
        assert_allclose(data.states, collected.states, rtol=1e-14)
        assert_same(replace(data, states=collected.states, rewards=collected.rewards), collected)


def test_naming_columns_keeps_the_episodes(tmp_path, collected):
    write(collected, tmp_path / "a.csv")
    data = read(tmp_path / "a.csv", states="x=s1", actions=["a0"])
    assert_array_equal(data.states, collected.states[:, 1:])
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 1, 5], [True, False, True])
    assert (data.signals.states, data.signals.interface) == (("x",), None)


def test_tables_of_different_environments_are_not_joined(tmp_path, collected):
    other = replace(collected.signals.interface, id="Other-v0")
    write(collected, tmp_path / "a.csv")
    write(replace(collected, signals=Signals.of(other)), tmp_path / "b.csv")
    assert read([tmp_path / "a.csv"] * 2).lengths.tolist() == [2, 1, 5] * 2
    with pytest.raises(InputError, match="different environments"):
        read([tmp_path / "a.csv", tmp_path / "b.csv"])


def test_a_damaged_description_is_named(tmp_path):
    (tmp_path / "a.csv").write_text("s0,a0,modelgrad\n1,2,{oops\n3,4,\n")
    with pytest.raises(InputError, match=r"row 2, column 'modelgrad'.* is damaged"):
        read(tmp_path / "a.csv")


def test_no_text_becomes_a_formula(tmp_path):
    columns = {"=1+1": [-1.5, 2.0], "</script>": [1, 2], "note": ["@x", "ok"]}
    for name in ("a.csv", "a.xlsx"):
        write_table(columns, tmp_path / name)
        data = read(tmp_path / name, states="=1+1", actions="</script>")
        assert data.states.ravel().tolist() == [-1.5, 2]
    assert (tmp_path / "a.csv").read_text() == "'=1+1,</script>,note\n-1.5,1,'@x\n2.0,2,ok\n"
    cell = openpyxl.load_workbook(tmp_path / "a.xlsx").active["A1"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


def test_a_refused_table_leaves_the_old_file(tmp_path):
    (tmp_path / "a.xlsx").write_text("old")
    for columns, name, message in [
        ({"a": [1], "b": [1, 2]}, "a.xlsx", "one length"),
        ({"a": ["x" * 40_000]}, "a.xlsx", "characters in a cell"),
        ({"a": [1]}, "a.json", "must end in"),
    ]:
        with pytest.raises(InputError, match=message):
            write_table(columns, tmp_path / name, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episode = minari.data_collector.EpisodeBuffer(
        observations=np.arange(12, dtype=np.float32).reshape(3, 4) / 32,
        actions=np.array([1, 0]),
        rewards=[1.0, 2.0],
        terminations=[False, True],
        truncations=[False, False],
    )
    env = gymnasium.make("CartPole-v1")
    dataset = minari.create_dataset_from_buffers("cart/test-v0", [episode] * 2, env=env)
    for data in (read(dataset), read("minari:cart/test-v0")):
        assert_array_equal(data.states[:3], episode.observations)
        assert data.actions[data.step_rows].tolist() == [[0, 1], [1, 0]] * 2
        assert (data.returns.tolist(), data.terminated.tolist()) == ([3, 3], [True, True])
        assert data.signals.interface.id == "CartPole-v1"
    with pytest.raises(InputError, match="no Minari data set 'cart/other-v0'"):
        read("minari:cart/other-v0")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_agent_from_minari_is_tested_with_the_sets_wrappers_and_time_limit(
    tmp_path, monkeypatch
):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def recorded(name, wrapper):
        env = wrapper(gymnasium.make("Pendulum-v1", max_episode_steps=15))
        data = mg.collect(env, episodes=4)
        episodes = [
            minari.data_collector.EpisodeBuffer(
                observations=np.float32(data.states[first : first + 16]),
                actions=np.float32(data.actions[first : first + 15]),
                rewards=list(data.rewards[first : first + 15]),
                terminations=[False] * 15,
                truncations=[False] * 14 + [True],
            )
            for first in data.first_rows
        ]
        return read(minari.create_dataset_from_buffers(f"pendulum/{name}-v0", episodes, env=env))

    def rescaled(env):
        return gymnasium.wrappers.RescaleAction(env, 0.0, 1.0)

    model = mg.fit(recorded("rescaled", rescaled), kind="mlp", width=4, updates=5)
    mg.control(model, updates=2).save(tmp_path / "run")
    agent = mg.load(tmp_path / "run")
    truth = mg.evaluate(agent, rescaled(gymnasium.make("Pendulum-v1", max_episode_steps=15)))
    assert mg.evaluate(agent).returns == pytest.approx(truth.returns, rel=1e-4)
    assert agent.trust.verdict != "unusable" and "in the data set" in agent.trust.reasons[0]
    with pytest.raises(InputError, match=r"acts in Box\(0.0, 1.0.*takes Box\(-2.0"):
        mg.evaluate(agent, gymnasium.make("Pendulum-v1"))
    assert recorded("own", gymnasium.Wrapper).signals.env_id is None


@pytest.mark.parametrize("ending", WRITERS)
def test_only_what_was_written_here_is_replaced_unasked(collected, ending, tmp_path):
    mine, ours = tmp_path / f"log{ending}", tmp_path / f"data{ending}"
    for _ in range(2):
        write_table({"T": [1.0, 2.0], "u": [0.0, 1.0]}, mine)
        write(collected, ours)
    before = mine.read_bytes()
    for replace_it in (lambda: write(collected, mine), lambda: write_table({"u": [1, 2]}, mine)):
        with pytest.raises(InputError, match="did not write it"):
            replace_it()
    assert mine.read_bytes() == before
    write(collected, mine, overwrite=True)
    assert read(mine).steps == collected.steps
