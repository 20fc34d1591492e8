import os
import re
import shutil
from dataclasses import replace

import gymnasium
import matplotlib
import numpy as np
import pytest
import torch
from gymnasium import spaces

import modelgrad as mg
from modelgrad.analysis.verdict import judge
from modelgrad.data.signals import Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.report import drawing, overview, paths, predictions, returns, write_report
from modelgrad.report.content import MOST_PLOTS, Figure, Mark, Plot
from modelgrad.report.overview import diagnosis
from modelgrad.results import evidence_of
from modelgrad.wording import number

NAMES = ("</script><b>", r"$\frac$ */", "_x", "温度 =1+1", '" onload="alert(1)')
NOTE = "<img src=x> was left out."


def run_of(agent, metrics=None):
    return evidence_of(agent if metrics is None else replace(agent, metrics=metrics))


def write(run, folder):
    write_report(folder / "report.html", run)
    return (folder / "report.html").read_text(encoding="utf-8")


def marks(plot):
    return {mark.label: mark for mark in plot.marks}


def findings(run):
    return {part: badge.text for part, badge, _ in diagnosis(run).table.rows}


def changed(run, part, value):
    """The run with every weight of one part of its model set to a value."""
    model = run.model.snapshot()
    with torch.no_grad():
        for weights in model.get_submodule(part).parameters():
            weights.fill_(value)
    return replace(run, model=model, trust=judge(model, None))


class Ramp(gymnasium.Env):
    """Every state climbs by 1 in a step, from 1000."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, states=1, length=1000):
        self.observation_space, self.length = spaces.Box(0, 1e6, (states,)), length

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), float(action[0]), self.time == self.length, False, {}

    def observe(self):
        return np.full(self.observation_space.shape, 1000 + self.time, np.float32)


@pytest.fixture(scope="module")
def point_mass():
    kwargs = {"d": 3, "target": [0.2, -0.3, 0.9]}
    return run_of(mg.train("modelgrad/PointMass-v0", steps=500, env_kwargs=kwargs))


@pytest.fixture(scope="module")
def log():
    """Three lags of one action, and a state that never moves."""
    actions = np.random.default_rng(0).normal(size=(30, 1)).repeat(10, 0)
    states = np.full((300, 4), 5.0)
    for row in range(299):
        states[row + 1, :3] = [0.5, 0.8, 0.9] * states[row, :3] + actions[row]
    signals, lengths = Signals(NAMES[:4], NAMES[4:]), np.array([300])
    data = Trajectories(
        signals, states, actions, states[:, :0], None, lengths, lengths < 0, (NOTE,)
    )
    model = mg.fit(data, updates=30)
    return evidence_of(model)


def test_a_ramp_is_drawn_in_its_own_units_with_known_baselines():
    model = mg.fit(mg.collect(Ramp(), steps=200), kind="mlp", updates=20)
    run = evidence_of(model)

    real = np.asarray(marks(predictions.trajectories(run).figures[0].plots[0])["Real"].y)
    rises = np.diff(real)
    assert rises[np.isfinite(rises)] == pytest.approx(1, abs=1e-3)
    assert 1000 <= np.nanmin(real) < np.nanmax(real) <= 1200.01

    errors = marks(predictions.errors(run).figures[0].plots[0])
    held = errors["Hold the last value"]
    assert held.y == pytest.approx(100 * held.x / np.arange(201).std(), rel=1e-3)
    assert errors["Linear model"].y.max() < 0.1


def test_returns_are_those_of_the_records(point_mass):
    records = [
        {"stage": "round", "steps": 50, "return": None},
        {"stage": "round", "steps": 120, "return": -30.0, "real": [-3.0], "imagined": [-1.0]},
        {"stage": "round", "steps": 200, "return": float("nan")},
        {"stage": "test", "real": [-9.0, -7.0], "imagined": [-6.0, float("nan")]},
    ]
    section = returns.returns(replace(point_mass, metrics=records))
    curve, rewards, training, test = (marks(figure.plots[0]) for figure in section.figures)

    def points(mark):
        return list(zip(mark.x, mark.y, strict=True))

    assert points(curve["In training"]) == [(120, -30)]
    assert points(curve["Test"]) == [(500, -8)]
    assert points(training["Stretches"]) == [(-3, -1)]
    assert points(test["Episodes"]) == [(-9, -6)]
    assert rewards["In training"].y[0] == pytest.approx(point_mass.data.returns[0] / 50)


def test_paths_show_the_first_two_axes_and_the_target(point_mass):
    record = {"stage": "test", "paths": [[[1, 2, 3, 0, 0, 0], [4, 5, 6, 0, 0, 0]]]}
    collected, tested = paths.paths(replace(point_mass, metrics=[record])).figures[0].plots
    target, path = marks(collected)["Target"], marks(tested)["Tested"]
    assert (*target.x, *target.y) == (0.2, -0.3)
    assert (*path.x[:2], *path.y[:2]) == (1, 4, 2, 5)


@pytest.mark.parametrize(
    ("part", "name"), [("dynamics", "State model"), ("outcomes.reward_network", "Reward model")]
)
def test_the_diagnosis_names_the_part_that_was_spoiled(point_mass, part, name):
    assert findings(point_mass)[name] == "Sound"
    assert findings(changed(point_mass, part, 0.3))[name] == "Weak"


@pytest.mark.parametrize(
    ("imagined", "finding", "advice"),
    [(-1001, "Sound", "No part"), (-10, "Weak", "promises more"), (-5000, "Weak", "expects less")],
)
def test_the_diagnosis_compares_imagined_with_real(point_mass, imagined, finding, advice):
    run = replace(point_mass, metrics=[{"stage": "test", "real": [-1000], "imagined": [imagined]}])
    assert findings(run)["Imagined return"] == finding
    assert advice in " ".join(diagnosis(run).text)


def test_the_diagnosis_finds_a_termination_model_that_misses_the_ends():
    run = run_of(mg.train(Ramp(length=4), steps=150))
    assert findings(run)["Termination model"] == "Sound"
    assert findings(changed(run, "outcomes.end_network", 0))["Termination model"] == "Weak"


def test_the_page_opens_with_the_verdict_and_leaves_out_what_does_not_apply(log, tmp_path):
    titles = re.findall(r"<h2>(.*?)</h2>", page := write(log, tmp_path))
    assert titles[0].startswith("How far to trust the model")
    assert log.trust.verdict.capitalize() in titles[0]
    assert not {"Return", "Paths in the plane", "If the return falls short"} & set(titles)
    assert "Predicted reward" not in page


def test_notes_come_from_the_data_and_the_metrics(log):
    run = replace(log, metrics=[{"stage": "note", "text": "Later."}])
    assert overview.notes(run).text == [NOTE, "Later."]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("env", "method"),
    [("FrozenLake-v1", "gradient"), (Ramp(length=1), "gradient"), ("CartPole-v1", "cem")],
    ids=["one-hot states", "one-step episodes", "no model"],
)
def test_the_shortest_runs_have_a_report(env, method, tmp_path):
    page = write(run_of(mg.train(env, steps=20, method=method, kind="mlp")), tmp_path)
    assert "<dt>Real steps</dt><dd>20</dd>" in page
    assert ("Predicted against real" in page) == (method == "gradient")
    assert not re.search(r"\bnan\b", page)


def test_a_model_that_diverged_has_a_report_that_says_so(point_mass, tmp_path):
    run = changed(changed(point_mass, "dynamics", np.nan), "outcomes", np.nan)
    assert findings(run)["State model"] == findings(run)["Reward model"] == "Weak"
    assert not re.search(r"\bnan\b", write(run, tmp_path))


def test_many_states_are_capped_and_the_page_says_so():
    model = mg.fit(mg.collect(Ramp(states=300), steps=40), kind="mlp", width=8, updates=1)
    (figure,) = predictions.trajectories(evidence_of(model)).figures
    assert len(figure.plots) == MOST_PLOTS
    assert f"{MOST_PLOTS} worst predicted of 300 states" in figure.caption


def test_a_million_points_make_a_small_plot_that_keeps_its_gap():
    y = np.random.default_rng(0).normal(size=10**6)
    y[500_001] = np.nan
    svg = drawing.svg(Plot("", "", [Mark("line", np.arange(len(y)), y)]), "name")
    assert len(svg) < 50_000
    assert max(re.findall(r'd="([^"]*)"', svg), key=len).count("M") == 2


def test_matplotlib_settings_are_neither_read_nor_changed(log, tmp_path):
    plain = write(log, tmp_path)
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        before = matplotlib.rcParams.copy()
        assert write(log, tmp_path) == plain
        assert before == matplotlib.rcParams.copy()


def test_figures_can_be_written_as_a_picture(tmp_path):
    figure = Figure("", [Plot(NAMES[1], "x", [Mark("line", [0, 1], [0, 1], "_x")])])
    drawing.write_picture(tmp_path / "two.png", figure, figure)
    drawing.write_picture(tmp_path / "one.svg", figure)
    assert (tmp_path / "two.png").read_bytes().startswith(b"\x89PNG")
    assert {NAMES[1], "_x"} <= set(re.findall(">(.*)</text>", (tmp_path / "one.svg").read_text()))


@pytest.mark.parametrize(
    ("value", "text"),
    [(-12345.6, "-12,346"), (0.012345, "0.0123"), (-0.0, "0"), (None, "none"), (np.nan, "none")],
)
def test_numbers(value, text):
    assert number(value) == text


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if executable is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("Chromium is not on PATH.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=executable, args=flags)


# Whether a plot has ticks, and dots or a line of data with some extent. Grid lines are thinner.
IS_DRAWN = """svg => svg.getBoundingClientRect().width > 250 && svg.querySelector('text') !== null
    && (svg.querySelectorAll('g[clip-path] > use').length > 10
        || [...svg.querySelectorAll('path[clip-path]')].some(path =>
            path.getBBox().width > 0 && parseFloat(getComputedStyle(path).strokeWidth) > 0.9))"""


@pytest.mark.parametrize(("name", "texts"), [("point_mass", ()), ("log", (*NAMES, NOTE))])
def test_the_page_in_a_browser(browser, name, texts, tmp_path, request):
    html = write(request.getfixturevalue(name), tmp_path)
    address, requests, faults = (tmp_path / "report.html").as_uri(), [], []
    page = browser.new_page(viewport={"width": 1280, "height": 800}, offline=True)
    page.on("request", lambda made: requests.append(made.url))
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(address)

    assert (requests, faults) == ([address], [])
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        drawn = page.locator("svg").evaluate_all(f"plots => plots.map({IS_DRAWN})")
        assert drawn == [True] * max(html.count("<h3>"), 6)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert [text for text in texts if text not in page.inner_text("body")] == []
    assert page.locator("script, b, img, [onload]").count() == 0
