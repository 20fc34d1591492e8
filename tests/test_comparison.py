import os
import subprocess
import sys
from itertools import count
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

import modelgrad as mg
from modelgrad.comparison import running as comparison
from modelgrad.comparison.scores import Comparison, Run, estimate
from modelgrad.settings import CompareSettings, TrainSettings

POINT = "modelgrad/PointMass-v0"
SMALL = {"methods": ["cem", "reinforce"], "seeds": 2, "steps": 1200, "episodes": 2, "jobs": 2}

FRAGILE = """
import os
import gymnasium
from modelgrad.envs.point_mass import PointMass

class Fragile(PointMass):
    "Breaks on its 60th step. A run of 20 steps, with one test episode, stays short of that."

    def __init__(self, hard):
        super().__init__()
        self.hard, self.steps = hard, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 60:
            if self.hard:
                os._exit(1)
            raise RuntimeError("the <belt> snapped")
        return super().step(action)

gymnasium.register("Fragile-v0", Fragile, max_episode_steps=50)
"""
ONE_BREAKS = {"methods": ["cem", "reinforce"], "steps": {"cem": 2000, "reinforce": 20}}


@pytest.fixture
def fragile():
    """Registered as a user's script would: the workers cannot import it."""
    exec(FRAGILE, {"__name__": "__main__"})
    yield "Fragile-v0"
    del gymnasium.registry["Fragile-v0"]


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    mean, low, high = estimate(np.array([-1000.0, 1, 2, 3, 4, 5, 6, 1000]))
    assert mean == 3.5
    assert low < mean < high
    assert estimate(np.array([7.0])) == (7, 7, 7)
    assert estimate(np.full(5, 7.0)) == (7, 7, 7)


def test_the_interval_has_the_width_that_theory_gives():
    # For normal scores, the variance of the interquartile mean is 1.195 / n.
    _, low, high = estimate(np.random.default_rng(0).normal(size=(10, 200)))
    assert (high - low).mean() == pytest.approx(2 * 1.96 * np.sqrt(1.195 / 200), rel=0.1)


def test_a_curve_holds_each_score_until_the_next_and_leaves_out_failures():
    runs = [
        Run("cem", 0, [10, 30], [1.0, 4.0], [0.0, 8.0]),
        Run("cem", 1, [20, 30], [2.0, 3.0], [2.0, 4.0]),
        Run("cem", 2, [10], [1.0], [-99.0], error="broke"),
    ]
    result = Comparison("Any-v0", CompareSettings(seeds=3), runs)
    points, scores = result.curve("cem", "steps")
    assert (points.tolist(), scores.mean.tolist()) == ([20, 30], [1, 6])
    points, scores = result.curve("cem", "seconds")
    assert (points.tolist(), scores.mean.tolist()) == ([2, 3, 4], [1, 2, 6])
    assert result.table()[1] == ["cem", "2 of 3", "30", "3.5", "6", "4 to 8"]


def test_scoring_is_off_the_clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)

    def train(env, callback, steps, **_):
        for done in count(100):
            clock.now += 1
            callback(SimpleNamespace(steps=done))
            if done == steps:
                return

    def evaluate(agent, env, **_):
        clock.now += 1000
        return SimpleNamespace(mean_return=agent.steps)

    for name, fake in {"time": clock, "train": train, "evaluate": evaluate}.items():
        monkeypatch.setattr(comparison, name, fake)
    monkeypatch.setattr(comparison, "_warm_up", lambda: None)
    _, run = comparison.Plan(POINT, TrainSettings(steps=120), 1, None).carry_out()
    assert (run.steps, run.seconds) == ([100, 115, 120], [1, 16, 21])


def test_compare_scores_what_train_returns_and_repeats_only_what_is_new(tmp_path):
    first = mg.compare(POINT, out=tmp_path, **SMALL)
    assert [(run.method, run.seed, run.steps[-1]) for run in first.runs] == [
        (method, seed, 1200) for seed in (0, 1) for method in ("cem", "reinforce")
    ]
    alone = mg.train(POINT, method="reinforce", steps=1200, seed=1)
    assert first.runs[3].scores[-1] == mg.evaluate(alone, episodes=2).mean_return
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(cell in page for row in first.table() for cell in row)

    # A repeated run would not take the very same seconds.
    next(tmp_path.glob("scores/cem-0-*")).write_text("{")
    more = mg.compare(POINT, out=tmp_path, **{**SMALL, "seeds": 3, "jobs": 1})
    assert more.runs[1:4] == first.runs[1:] and len(more.runs) == 6
    assert more.runs[0] != first.runs[0] and more.runs[0].scores == first.runs[0].scores

    other = mg.compare(POINT, out=tmp_path, env_kwargs={"target": 0.0}, **SMALL)
    assert all(a.scores != b.scores for a, b in zip(first.runs, other.runs, strict=True))
    assert len(list(tmp_path.glob("scores/*"))) == 10


@pytest.mark.parametrize(("hard", "said"), [(False, "the <belt> snapped"), (True, "process")])
def test_a_failed_run_is_reported_and_the_others_go_on(fragile, tmp_path, hard, said):
    options = {"seeds": 1, "episodes": 1, "jobs": 2, "env_kwargs": {"hard": hard}}
    result = mg.compare(fragile, out=tmp_path, **ONE_BREAKS, **options)
    [failure] = result.failures
    assert failure.method == "cem" and said in failure.error and said in repr(result)
    assert list(result.finished) == ["reinforce"]
    assert [path.name.split("-")[0] for path in tmp_path.glob("scores/*")] == ["reinforce"]
    page = (tmp_path / "report.html").read_text("utf-8")
    assert said.replace("<", "&lt;").replace(">", "&gt;") in page


@pytest.mark.parametrize(
    ("env", "options", "said"),
    [
        (gymnasium.make(POINT), {}, "needs an environment id"),
        ("Pendulm-v1", {}, "Pendulum-v1"),
        (POINT, {"methods": ["gradent"]}, "Did you mean 'gradient'"),
        (POINT, {"methods": []}, "at least one"),
        (POINT, {"methods": "cem", "steps": {"mpc": 100}}, "'mpc', which is not among"),
        (POINT, {"steps": 5}, "at least 20"),
        (POINT, {"steps": "many"}, "steps must be a whole number"),
        (POINT, {"seeds": 0}, "seeds must be"),
    ],
)
def test_bad_input_is_refused_before_any_run(tmp_path, env, options, said):
    with pytest.raises(mg.InputError, match=said):
        mg.compare(env, out=tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(mg.InputError, match="holds no comparison"):
        mg.compare(POINT, out=tmp_path, **SMALL)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


ON_RAY = """
import os, subprocess, sys
import ray

cluster = ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=2**27)
os.environ["RAY_ADDRESS"] = cluster.address_info["gcs_address"]
assert os.environ["RAY_ADDRESS"].startswith("127.0.0.1:")
flags = "--methods cem,reinforce --steps cem=2000,reinforce=20 --seeds 1 --episodes 1"
command = "-m modelgrad compare fragile:Fragile-v0 --env-kwargs hard=true --out out --ray " + flags
sys.exit(subprocess.run([sys.executable, *command.split()]).returncode)
"""


def test_compare_runs_on_a_real_ray(tmp_path, fragile):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    # Without this file, Ray asks the cloud's metadata service where it is, statistics on or off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0")
    private = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        # On every system, this keeps Ray on the loopback address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    done = subprocess.run(
        [sys.executable, "-c", ON_RAY],
        cwd=tmp_path,
        env=os.environ | private,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "Failed: cem, seed 0. Its process failed: The worker died" in done.stdout
    agent = mg.train(fragile, env_kwargs={"hard": True}, method="reinforce", steps=20)
    assert f"{mg.evaluate(agent, episodes=1).mean_return:.5g}" in done.stdout


def test_ray_without_a_cluster_says_how_to_start_one(monkeypatch):
    def init(*_, **__):
        raise ConnectionError

    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=bool, init=init))
    with pytest.raises(mg.InputError, match="ray start --head"):
        mg.compare(POINT, ray=True, **SMALL)
