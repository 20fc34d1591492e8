"""`control` on logs, judged on the rig that made the log."""

import copy
import json
import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from made_up import Slider, heater_log

import modelgrad as mg
from modelgrad.compute.runtime import Random
from modelgrad.controllers.world import imagine
from modelgrad.regulation.design import Design
from modelgrad.regulation.filters import advance, filtered
from modelgrad.regulation.task import read_task
from modelgrad.settings import ControlSettings

SMALL = {"width": 4, "members": 2}
QUICK = {"horizon": 30, "updates": 120, "width": 16}
BOUNDS = {"heater": (0, 100)}


@pytest.fixture(scope="module")
def model():
    return mg.fit(heater_log(), updates=50, **SMALL)


@pytest.fixture(scope="module")
def agent(model):
    limits, rates = {"T": (None, 55)}, {"heater": 20.1}
    return mg.control(model, track=["T"], bounds=BOUNDS, limits=limits, rates=rates, **QUICK)


def closed_loop(agent, set_points, gain=1.0, load=0.0, noise=0.0, state=None):
    """The temperatures and the actions on the rig of `heater_log`, at an ambient 20."""
    random, temperature, rows = np.random.default_rng(0), 30.0, []
    for set_point in set_points:
        seen = [temperature + noise * random.normal(), 20, *np.atleast_1d(set_point)]
        (heater,), state = agent.predict(seen, state)
        temperature += 0.1 * (20 + (gain * heater + load) / 2 - temperature)
        rows.append((temperature, heater))
    return np.array(rows).T


def notes(agent):
    return " ".join(each["text"] for each in agent.metrics if each["stage"] == "note")


@pytest.mark.parametrize(("gain", "load"), [(1, 0), (0.6, 0), (1.5, 0), (1, -25)])
def test_no_offset_is_left(agent, gain, load):
    temperatures, _ = closed_loop(agent, [45] * 150, gain, load)
    np.testing.assert_allclose(temperatures[-20:], 45, atol=0.02)


def test_a_limit_wins_over_a_set_point(agent):
    temperatures, _ = closed_loop(agent, [90] * 120, gain=1.2)
    assert 53 < temperatures[-1] <= temperatures.max() < 55
    assert "aims no higher than 54" in notes(agent)


def test_bounds_and_rates_hold_whatever_is_measured(agent):
    agent, state, actions = replace(agent, safeguards=None), None, [np.zeros((64, 1))]
    for seen in np.random.default_rng(0).normal(40, 300, (40, 64, 3)):
        action, state = agent.predict(seen, state)
        actions.append(action)
    assert (np.min(actions), np.max(actions)) == (0, 100)
    assert 20.09 < abs(np.diff(actions, axis=0)).max() <= 20.1


def test_a_long_stay_at_a_bound_winds_nothing_up(agent):
    briefly, long = (closed_loop(agent, [0] * rows + [40] * 40)[0][-40:] for rows in (80, 1000))
    np.testing.assert_allclose(long, briefly, atol=0.05)
    assert long[-1] == pytest.approx(40, abs=0.3)


@pytest.mark.parametrize("rows", [1, 30])
def test_taking_over_causes_no_bump(agent, rows):
    state = None
    for _ in range(rows):
        state = agent.follow([33, 20, 50], [26], state)
    assert agent.predict([33, 20, 50], state)[0] == pytest.approx(26, abs=0.01)


def test_a_saved_agent_acts_alike_and_reports_its_responses(agent, tmp_path):
    agent.save(tmp_path / "run")
    loaded = mg.load(tmp_path / "run")
    assert (closed_loop(loaded, [45] * 20) == closed_loop(agent, [45] * 20)).all()
    assert loaded.settings == json.loads(json.dumps(agent.settings, allow_nan=False))
    page = (tmp_path / "run" / "report.html").read_text()
    assert "One more step of delay" in page
    assert "aims no higher" in page


def test_the_predicted_response_is_the_real_one_and_beats_the_pid(agent):
    (record,) = (each for each in agent.metrics if each["stage"] == "responses")
    (set_point,), start = record["set_points"], record["controller"]["states"][0][0][0]
    ours, pid = (np.array(record[key]["states"])[:, 0] for key in ("controller", "pid"))
    assert abs(ours - set_point).mean() < 1.02 * abs(pid - set_point).mean()
    real = closed_loop(agent, [start] * 100 + [set_point] * ours.shape[1])[0][99:-1]
    np.testing.assert_allclose(ours[0], real, atol=0.1 * (set_point - start))


def test_the_gradient_is_that_of_the_score(model):
    design = Design(
        model.ensemble, ControlSettings(track=["T"], bounds={"heater": (-500, 500)}), Random(0)
    )
    world, regulator = design.world, design._blank([4])
    (scenario,) = world.scenarios(1, 16, 12, regulator.history, Random(0))

    def score():
        return world.objective(imagine(world, regulator, scenario, None), scenario)[0].mean()

    bias = regulator.linear.biases[0]
    (slope,), ends = torch.autograd.grad(score(), bias), []
    for shift in (0.01, -0.02):
        bias.data += shift
        ends.append(score().item())
    assert slope.item() == pytest.approx((ends[0] - ends[1]) / 0.02, rel=0.05)


def test_settle_slows_the_response(model, agent):
    slow = mg.control(model, track="T", bounds=BOUNDS, settle=30, **QUICK | {"horizon": 60})
    steps = [closed_loop(each, [35] * 100 + [45] * 45)[0][100:] for each in (agent, slow)]
    assert steps[1][7] == pytest.approx(45 - 10 * 0.02 ** (8 / 30), abs=1)
    assert steps[0][7] > steps[1][7] + 2
    assert steps[1][-1] == pytest.approx(45, abs=0.3)


def test_a_reward_finds_its_known_optimum_and_leaves_the_model_alone(model, caplog):
    before = copy.deepcopy(model.ensemble.state_dict())
    with caplog.at_level(logging.WARNING, "modelgrad"):
        agent = mg.control(model, reward="-(T - 50)**2 - 0.1 * heater**2", **QUICK)
    temperature, heater = closed_loop(agent, [()] * 80)[:, -1]
    # At rest T = 20 + heater / 2, so the least cost is 900 - 15**2 / 0.35.
    assert (temperature - 50) ** 2 + 0.1 * heater**2 == pytest.approx(900 - 225 / 0.35, rel=0.03)
    assert "guess from the log" in caplog.text
    assert "guess from the log" in notes(agent)
    torch.testing.assert_close(model.ensemble.state_dict(), before, rtol=0, atol=0)


def test_a_limit_wins_over_a_reward(model):
    agent = mg.control(model, reward=lambda T: T, limits={"T": (None, 50)}, **QUICK)
    temperatures, _ = closed_loop(agent, [()] * 80)
    assert 45 < temperatures[-1] <= temperatures.max() < 50
    assert agent.settings["reward"] == "<lambda>"


def test_a_reward_column_is_the_aim_when_nothing_else_is_given():
    data = heater_log()
    model = mg.fit(replace(data, rewards=-((data.states[:, 0] - 42) ** 2)), **SMALL)
    agent = mg.control(model, **QUICK)
    assert closed_loop(agent, [()] * 80)[0, -1] == pytest.approx(42, abs=3)


@pytest.mark.parametrize("method", ["cem", "reinforce"])
def test_methods_without_the_gradient_track_too(model, method):
    agent = mg.control(model, track=["T"], method=method, horizon=20, updates=5)
    assert closed_loop(agent, [45] * 150)[0, -1] == pytest.approx(45, abs=0.05)


def test_an_unstable_rig_that_no_pid_holds():
    """A ball on a beam whose tilt is the sum of the actions: three integrators in a row."""
    moves, pushes = np.array([[1, 0.1, 0], [0, 1, 0.2], [0, 0, 1]]), np.array([0, 0, 0.2])
    random, x, rows = np.random.default_rng(0), np.zeros(3), []
    for aim in random.uniform(-1, 1, 12).repeat(40):
        u = -np.dot([1, 1.5, 2.5], x - [aim, 0, 0]) + random.normal(0, 0.3)
        rows.append((*x + random.normal(0, 0.001, 3), u))
        x = moves @ x + pushes * u
    log = pd.DataFrame(rows, columns=["x", "v", "tilt", "u"])
    model = mg.fit(mg.read(log, states="x,v,tilt", actions="u"), updates=50, **SMALL)
    agent, x, state = mg.control(model, track=["x"], horizon=50, updates=20), np.zeros(3), None
    for _ in range(300):
        (u,), state = agent.predict([*x, 0.5], state)
        x = moves @ x + pushes * (u + 0.1)
    np.testing.assert_allclose(x, [0.5, 0, 0], atol=0.01)


def test_an_angle_may_be_given_on_either_side_of_its_wrap():
    data = heater_log()
    model = mg.fit(replace(data, signals=replace(data.signals, angles={"T": 360})), **SMALL)
    agent = mg.control(model, track=["T"], horizon=10, updates=1)
    actions, _ = agent.predict([[40, 20, 41], [400, 20, 41], [40, 20, -319]])
    np.testing.assert_allclose(actions, actions[[0, 0, 0]], atol=0.05)


def test_an_environment_takes_a_reward_or_a_set_point():
    model = mg.fit(mg.collect(Slider(), steps=200), kind="mlp", width=8, updates=300)
    rewarded = mg.control(model, reward="-(s0 - 0.5)**2", updates=600)
    tracking = mg.control(model, track=["s0"], horizon=20, updates=20)
    for agent, set_point, slack in ((rewarded, [], 0.1), (tracking, [0.5], 0.01)):
        x, state = -0.5, None
        for _ in range(80):
            (action,), state = agent.predict(np.float32([x, *set_point]), state)
            x += action / 5
        assert x == pytest.approx(0.5, abs=slack)


def test_one_glitch_sets_no_bound(model):
    glitched = model.ensemble.snapshot()
    glitched.data = replace(model.data, actions=model.data.actions.copy())
    glitched.data.actions[100] = 9999
    task = read_task(glitched, ControlSettings(track=["T"]))
    assert task.bounds[1, 0] == model.data.actions.max()
    assert task.safe == task.bounds[0]


def test_an_unusable_model_is_refused_with_the_experiment_to_run():
    data = heater_log()
    model = mg.fit(replace(data, actions=0 * data.actions + 50), updates=5, **SMALL)
    with pytest.raises(mg.InputError, match=r"unusable.*excite"):
        mg.control(model, track=["T"], updates=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"track": None}, "nothing to aim for"),
        ({"track": ["t"]}, "Did you mean 'T'"),
        ({"track": ["T", "T"]}, "twice"),
        ({"track": 3}, "list of states"),
        ({"method": "mpc", "reward": lambda T: T}, "as an expression"),
        ({"bounds": (0, 100)}, "dict by name"),
        ({"bounds": {"heatr": (0, 1)}}, "Did you mean 'heater'"),
        ({"bounds": {"heater": 5}}, "a pair"),
        ({"bounds": {"heater": (9, 1)}}, "low below high"),
        ({"bounds": {"heater": (0, np.inf)}}, "finite number"),
        ({"limits": {"T": (None, "60")}}, "'60', which is no schedule"),
        ({"limits": {"heater": (0, 1)}}, "limits cannot name 'heater'"),
        ({"rates": {"heater": 0}}, "above 0"),
        ({"weights": {"T": np.nan}}, "finite number"),
        ({"safe": {"heater": 500}}, "outside its bounds"),
        ({"settle": 0}, "from 1 to"),
        ({"track": None, "reward": "-T", "settle": 9}, "needs track"),
        ({"reward": 3}, "expression or a function"),
        ({"reward": "log(T - 45)"}, "not a finite number where T = 30"),
        ({"reward": "abs(T - 30) ** 0.5"}, "no finite slope where T = 30"),
        ({"reward": "T > 45"}, "no gradient"),
        ({"reward": "ambient"}, "no gradient"),
        ({"reward": lambda T, heatr: T}, "Did you mean 'heater'"),
        ({"reward": lambda T: np.abs(T)}, "PyTorch tensor"),
        ({"reward": lambda columns: columns["T"].sum()}, "no reward for each row"),
    ],
)
def test_bad_options_are_named(model, options, message):
    with pytest.raises(mg.InputError, match=message):
        mg.control(model, **{"track": ["T"]} | options)


def test_the_logs_filters_are_the_regulators():
    lags, signals = np.array([1.0, 1, 2, 4]), np.random.default_rng(0).normal(size=(200, 2))
    filters, speeds = torch.tensor(signals[:1]).repeat(1, 4), torch.tensor(1 / lags.repeat(2))
    for signal, expected in zip(signals, filtered(signals, lags), strict=True):
        gaps, filters = advance(torch.tensor(signal[None]), filters, speeds)
        np.testing.assert_allclose(gaps.view(4, 2), expected[1:], atol=1e-7)


@pytest.mark.parametrize("heaters", [1, 2])
def test_one_follow_far_from_the_set_point_costs_little(heaters):
    """Slow blocks with lagging sensors, which warm each other, on their way from 20 to 40."""

    def run(decide, rows):
        blocks, sensors, log = np.full(heaters, 20.0), np.full(heaters, 20.0), []
        for row in range(rows):
            log.append(np.r_[sensors, power := decide(row, sensors)])
            blocks = blocks + (20 + 0.45 * power + 0.15 * power[::-1] - blocks) / 50
            sensors = sensors + (blocks - sensors) / 6
        return np.array(log)

    random, names = np.random.default_rng(0), [f"{n}{i}" for n in "Tu" for i in range(heaters)]
    steps = random.uniform(0, 100, (50, heaters)).repeat(30, 0)
    log = pd.DataFrame(run(lambda row, _: steps[row], 1500), columns=names)
    log[names[:heaters]] += random.normal(0, 0.05, (1500, heaters))
    model = mg.fit(
        mg.read(log, states=names[:heaters], actions=names[heaters:]), updates=300, **SMALL
    )
    agent = mg.control(
        model, track=names[:heaters], bounds=dict.fromkeys(names[heaters:], (0, 100)), updates=200
    )

    def error(state):
        def decide(row, sensors):
            nonlocal state
            action, state = agent.predict([*sensors, *[40] * heaters], state)
            return action

        return abs(run(decide, 300)[:, :heaters] - 40).mean()

    assert error(agent.follow([20] * heaters + [40] * heaters, [0] * heaters, None)) < 1.25 * error(
        None
    )
