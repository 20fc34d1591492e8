"""Bad readings and the safe action, in closed loop with the rig that made the log."""

import json
from pathlib import Path

import logged
import numpy as np
import pytest
from gymnasium import spaces
from made_up import LOPSIDED, THREE, Noise, Slider
from test_export import InC, InOnnx

import modelgrad as mg

SMALL = {"width": 4, "members": 2, "updates": 50}
QUICK = {"horizon": 40, "updates": 20, "width": 8}
HEATER = {"track": ["y"], "bounds": {"u": (0, 100)}}


class Heater:
    """Rests at 20 + 0.8 u + load, with a lag of 12 rows after 2 of dead time."""

    def __init__(self, power=50.0, noise=0.1, grain=0.1):
        self.y, self.pipe, self.load = 20 + 0.8 * power, [power] * 2, 0
        self.noise, self.grain, self.random = noise, grain, np.random.default_rng(0)

    def read(self):
        value = self.y + self.noise * self.random.normal()
        return round(value / self.grain) * self.grain if self.grain else value

    def step(self, power):
        self.pipe.append(power)
        self.y += (20 + 0.8 * self.pipe.pop(0) + self.load - self.y) / 12


class Drive(Heater):
    """An angle, whose speed lags the voltage, and stays 0 against dry friction."""

    def __init__(self, noise=0.0, grain=0.001):
        super().__init__(0, noise, grain)
        self.y = self.speed = 0.0

    def step(self, volts):
        speed = 0.8 * self.speed + 0.004 * volts
        self.speed = np.sign(speed) * max(abs(speed) - 0.002, 0)
        self.y += self.speed


def fitted(rig, inputs):
    readings = []
    for each in inputs:
        readings.append(rig.read())
        rig.step(each)
    return mg.fit(logged.log({"y": readings}, {"u": inputs}), **SMALL)


@pytest.fixture(scope="module")
def model():
    """The log stays between 56 and 64."""
    return fitted(Heater(), 50 + 5 * logged.steps(600, 0, 40))


@pytest.fixture(scope="module")
def agent(model):
    return mg.control(model, **HEATER, **QUICK)


@pytest.fixture(scope="module")
def drive():
    model = fitted(Drive(), 5 * logged.steps(600, 0))
    return mg.control(model, track=["y"], bounds={"u": (-5, 5)}, **QUICK)


class InPython:
    def __init__(self, agent):
        self.agent, self.state = agent, None

    def __call__(self, observation):
        try:
            (action, self.state), self.status = self.agent.predict(observation, self.state), 0
        except mg.SensorFault as fault:
            action, self.state, self.status, self.fault = fault.action, fault.state, 1, fault
        return action


def run(controller, rig, set_points, sensor=lambda row, readings: readings[-1], load=0):
    """Row by row: the true state, the action, and whether there is a fault."""
    readings, rows = [], []
    for row, set_point in enumerate(set_points):
        rig.load = load * (row > 100)
        readings.append(rig.read())
        (action,) = controller(np.array([sensor(row, readings), set_point]))
        if isinstance(controller, InOnnx):
            controller.status = controller.state["state"][0, 0] == 5
        rows.append((rig.y, action, controller.status))
        rig.step(float(action))
    return np.array(rows).T


def stuck_from(first):
    return lambda row, readings: readings[min(row, first)]


def reading(value, rows):
    return lambda row, readings: value if row in rows else readings[-1]


SENSORS = [(0.1, 0.1), (0.1, 0), (0, 0), (0, 0.1), (0.1, 0.25), (0.1, 1), (0, 1)]


@pytest.mark.parametrize(("noise", "grain"), SENSORS)
def test_a_healthy_heater_never_trips(agent, noise, grain):
    """From cold, at rest on and off the sensor's grid, at both bounds, and under loads."""
    course = np.repeat([0, 60, 55, 60.3, 200, 0, 62], 300)
    assert not run(InPython(agent), Heater(0, noise, grain), course)[2].any()
    for load in (-60, -40, -10, 45):
        assert not run(InPython(agent), Heater(50, noise, grain), [60] * 400, load=load)[2].any()
    assert not run(InPython(agent), Heater(100, noise, grain), [200] * 200)[2].any()


@pytest.mark.parametrize("grain", [0, 0.001, 0.02])
def test_a_drive_that_friction_holds_never_trips(drive, grain):
    course = np.repeat([0, 0.003, 1, -1, -0.99], 300)
    assert not run(InPython(drive), Drive(grain=grain), course)[2].any()


@pytest.mark.parametrize("value", [65535, -273, 0, 85])
def test_a_wild_reading_leaves_the_rig_where_it_is(agent, value):
    states, actions, faults = run(InPython(agent), Heater(), [60] * 200, reading(value, [150]))
    assert actions[150] == pytest.approx(actions[149]) and not faults.any()
    assert abs(states[150:] - 60).max() < 0.5


@pytest.mark.parametrize("value", [65535, -273, 0])
@pytest.mark.parametrize("noise", [0.1, 0])
def test_a_dead_sensor_stays_a_fault_until_it_is_mended(agent, value, noise):
    dead = [row for row in range(100, 300) if row % 20 != 19]
    _, actions, faults = run(InPython(agent), Heater(50, noise), [60] * 330, reading(value, dead))
    assert faults[104:303].all() and not actions[104:303].any()
    assert actions[:104].max() == actions[:100].max() and not faults[310:].any()


def test_a_noisy_sensor_that_sticks_is_found_before_anything_moves(agent):
    controller = InPython(agent)
    states, actions, faults = run(controller, Heater(), [60] * 250 + [65] * 50, stuck_from(200))
    assert faults[245:].all() and not actions[245:].any() and states[200:].max() < 62
    assert "'y' jumped to or stuck at" in str(controller.fault)


@pytest.mark.parametrize(("power", "first"), [(0, 0), (50, 150), (50, 203)])
def test_a_clean_sensor_that_sticks_is_found_once_the_action_must_show(agent, power, first):
    """From the start, while the controller is calm, and in the middle of a move."""
    course = [60] * 200 + [75] * 100
    _, actions, faults = run(InPython(agent), Heater(power, 0, 0), course, stuck_from(first))
    by = 225 if first else 25
    assert faults[by:].all() and not actions[by:].any() and not faults[:first].any()


def test_a_drive_whose_encoder_sticks_is_stopped(drive):
    assert run(InPython(drive), Drive(), [0] * 50 + [2] * 100, stuck_from(0))[2][90:].all()


def test_c_onnx_and_a_saved_run_guard_as_python_does(agent, tmp_path):
    def sensor(row, readings):
        wild = {60: 65535, 70: 85, **dict.fromkeys(range(100, 120), -273)}
        return wild.get(row, readings[250] if 250 < row < 320 else readings[-1])

    agent.save(tmp_path / "run")
    loaded = mg.load(tmp_path / "run")
    others = (
        InPython(loaded),
        InC(loaded, tmp_path / "policy.c"),
        InOnnx(loaded, tmp_path / "p.onnx"),
    )
    _, actions, faults = run(InPython(agent), Heater(grain=0), [60] * 350, sensor)
    assert np.flatnonzero(np.diff(faults)).size == 4
    for other in others:
        _, their_actions, their_faults = run(other, Heater(grain=0), [60] * 350, sensor)
        np.testing.assert_array_equal(their_faults, faults)
        np.testing.assert_allclose(their_actions, actions, atol=0.01)
    assert f"// Verdict: {agent.trust.verdict}\n" in others[1].header
    described = others[2].session.get_modelmeta().custom_metadata_map
    assert json.loads(described["verdict"]) == agent.trust.verdict


def test_valid_replaces_the_range_and_watch_the_other_checks(model):
    agent = mg.control(model, valid={"y": (0, 500.1)}, watch=False, **HEATER, **QUICK)
    for value, bad in {-0.01: True, 0: False, 500.1: False, 500.2: True}.items():
        controller = InPython(agent)
        assert run(controller, Heater(), [1e6] * 99, reading(value, range(9, 99)))[2].any() == bad
    assert "'y' reads 500.2, and `valid` is 0 to 500.1" in str(controller.fault)


def test_export_asks_for_a_safe_action_that_guessed_bounds_keep_on(model, tmp_path):
    with pytest.raises(mg.InputError, match=r"u would stay on at 45.*safe"):
        mg.control(model, track=["y"], **QUICK).export(tmp_path / "policy.c")
    assert not list(tmp_path.iterdir())
    assert "stay on" not in mg.control(model, track=["y"], safe={"u": 46}, **QUICK).objection


@pytest.mark.parametrize(
    ("space", "safe", "expected"),
    [
        (LOPSIDED, None, [0, -1]),
        (LOPSIDED, {"a1": -2.5}, [0, -2.5]),
        (spaces.Discrete(4, start=-1), None, 0),
        (spaces.MultiDiscrete([2, 3], start=[0, 5]), {"a0": 1}, [1, 5]),
    ],
)
def test_the_safe_action_is_nearest_0_unless_given(space, safe, expected, tmp_path):
    mg.train(Noise(THREE, space), steps=30, safe=safe, method="cem", out=tmp_path)
    assert mg.load(tmp_path).predict([np.nan, 1, 1e5])[0].tolist() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"safe": {"a0": 2}}, "from -1 to 1, not 2"),
        ({"safe": {"u": 0}}, "'a0'"),
        ({"valid": {"s0": (1, 0)}}, "low below high"),
        ({"valid": (0, 1)}, "dict by name"),
    ],
)
def test_a_mistake_is_refused_before_any_step(options, message):
    with pytest.raises(mg.InputError, match=message):
        mg.train(Slider(fails_at=0), steps=50, **options)


def test_an_environment_is_believed_within_and_around_its_space():
    model = mg.fit(mg.collect(Slider(), steps=60), kind="mlp", **SMALL)
    agent = mg.control(model, updates=5, safe={"a0": 0.25})
    assert agent.policy.layout.native and agent.policy.memory_size == 0
    assert 0.25 not in [agent.predict([x])[0] for x in [-9, 9, -20] + [3] * 100]
    assert agent.predict([65535])[0] == 0.25
    assert mg.control(model, updates=5, valid={"s0": (-2, 2)}).predict([3])[0] == 0


def test_a_run_of_format_1_acts_as_it_did_after_it_is_saved_again(tmp_path):
    mg.load(Path(__file__).parent / "saved_runs/format-1/log").save(tmp_path)
    controller = InPython(mg.load(tmp_path))
    fresh = controller([40, 20, 45])
    assert controller([65535, 20, 45]) == 0 != fresh
    assert [(controller([np.nan, 20, 45]), controller.status)[1] for _ in range(5)][3:] == [0, 1]
    assert controller([40, 20, 45]) == fresh
