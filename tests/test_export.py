import ctypes
import json
import platform
import re
import subprocess

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from made_up import EVERY_KIND, Slider, actions, observations, random_agent

import modelgrad as mg

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-Wdouble-promotion", "-Wshadow"]


def numbers(value):
    """An observation or an action as one row of float32."""
    if isinstance(value, dict | tuple):
        return np.hstack(
            [numbers(v) for v in (value.values() if isinstance(value, dict) else value)]
        )
    return np.array(value, np.float32).ravel()


class InC:
    def __init__(self, agent, source, name="policy", level="-O2"):
        agent.export(source)
        built = source.with_name("built.so")
        subprocess.run(
            ["cc", *STRICT, *level.split(), "-shared", "-fPIC", source, "-o", built, "-lm"],
            check=True,
        )
        self.library, self.name = ctypes.CDLL(str(built)), name
        self.header = source.with_suffix(".h").read_text(encoding="utf-8")
        self.size = int(re.search(r"_ACTION_SIZE (\d+)", self.header)[1])
        self.state = np.full(int(re.search(r"values\[(\d+)\]", self.header)[1]), np.nan, np.float32)
        self.call("reset")

    def call(self, function, *arrays):
        pointers = [each.ctypes.data_as(ctypes.c_void_p) for each in (self.state, *arrays)]
        return getattr(self.library, f"{self.name}_{function}")(*pointers)

    def __call__(self, observation):
        action = np.empty(self.size, np.float32)
        self.status = self.call("step", numbers(observation), action)
        return action


class InOnnx:
    def __init__(self, agent, path):
        agent.export(path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.shapes = {each.name: each.shape[1:] for each in self.session.get_inputs()}
        self.state = {
            n: np.zeros((1, *s), np.float32) for n, s in self.shapes.items() if n != "obs"
        }

    def __call__(self, observation):
        obs = numbers(observation).reshape(1, *self.shapes["obs"])
        action, *state = self.session.run(None, {"obs": obs, **self.state})
        self.state = dict(zip(self.state, state, strict=True))
        return action[0]


def tolerance(agent):
    interface = agent.data.signals.interface
    if interface and isinstance(space := interface.action_space, spaces.Box):
        return 1e-4 * (space.high - space.low).min()
    return 0 if interface else 1e-4 * 90


def assert_follows_predict(agent, exported):
    """Over a sequence with glitches, a dead sensor and a recovery, where NaN can be observed."""
    seen, state = observations(agent, 60), None
    if isinstance(seen[0], np.ndarray):
        for step in (0, 10, 11, *range(30, 38)):
            seen[step].flat[-1] = np.inf if step % 2 else np.nan
    for observation in seen:
        try:
            (expected, state), status = agent.predict(observation, state), 0
        except mg.SensorFault as fault:
            expected, state, status = fault.action, fault.state, 1
        action = exported(observation)
        np.testing.assert_allclose(numbers(action), numbers(expected), 0, tolerance(agent))
        assert getattr(exported, "status", status) == status
    return action, expected


def assert_same_closed_loop(agent, exported):
    state = None

    def predict(observation):
        nonlocal state
        action, state = agent.predict(observation, state)
        return action

    loops = []
    for controller in (predict, exported):
        temperature, powers = 20.0, []
        for step in range(1500):
            powers.append(float(controller(np.array([temperature, 20, 35 + step // 500 * 8]))[0]))
            temperature += 0.1 * (20 + powers[-1] / 2 - temperature)
        assert temperature == pytest.approx(51, abs=0.01)
        loops.append(powers)
    np.testing.assert_allclose(*loops, 0, tolerance(agent))


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_c_matches_predict(kind, tmp_path):
    agent = random_agent(kind)
    in_c = InC(agent, tmp_path / "policy.c")
    assert_follows_predict(agent, in_c)

    in_c.call("reset")
    seen, state = observations(agent, 6), None
    for observation, applied in zip(seen, actions(agent, seen[::-1]), strict=True):
        in_c.call("follow", numbers(observation), numbers(applied))
        state = agent.follow(observation, applied, state)
    expected = numbers(agent.predict(seen[0], state)[0])
    np.testing.assert_allclose(in_c(seen[0]), expected, 0, tolerance(agent))


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_onnx_matches_predict(kind, tmp_path, capfd):
    agent = random_agent(kind)
    in_onnx = InOnnx(agent, tmp_path / "policy.onnx")
    assert capfd.readouterr() == ("", "")
    action, expected = assert_follows_predict(agent, in_onnx)
    assert np.shape(action) == np.shape(expected)
    assert (action.dtype.kind == "f") == (expected.dtype.kind == "f")

    session, remembers = in_onnx.session, agent.policy.memory_size > 0
    assert list(in_onnx.shapes) == ["obs", "state"][: 1 + remembers]
    assert [each.name for each in session.get_outputs()] == ["action", "next_state"][
        : 1 + remembers
    ]
    seen = observations(agent, 7)
    batch = {name: np.zeros((7, *shape), np.float32) for name, shape in in_onnx.shapes.items()}
    batch["obs"].flat = np.hstack([numbers(each) for each in seen])
    expected = [agent.predict(each, None)[0] for each in seen]
    np.testing.assert_allclose(session.run(["action"], batch)[0], expected, 0, tolerance(agent))
    assert b".py" not in (tmp_path / "policy.onnx").read_bytes()

    if kind == "regulator":
        described = session.get_modelmeta().custom_metadata_map
        assert json.loads(described["obs"]) == ["T", "ambient", "T set point"]
        in_onnx.state["state"][:] = 0
        assert_same_closed_loop(agent, in_onnx)


@pytest.mark.parametrize("level", ["-O0", "-Os", "-O3"])
def test_c_holds_a_closed_loop_and_goes_safe_on_a_dead_sensor(level, tmp_path):
    agent = random_agent("regulator")
    in_c = InC(agent, tmp_path / "policy.c", level=level)
    assert_same_closed_loop(agent, in_c)
    seen = [(round(float(in_c([np.nan, 20, 51])[0])), in_c.status) for _ in range(7)]
    assert seen == [(62, 0)] * 4 + [(10, 1)] * 3


def test_a_value_outside_a_discrete_observation_is_a_bad_one(tmp_path):
    in_c = InC(random_agent("discrete"), tmp_path / "policy.c")
    assert [in_c(value)[0] for value in (0, 7, 2.5, np.nan, -1)] == [0] * 5
    assert in_c.status == 1


def test_the_files_say_what_they_need_and_hold_names_as_text(tmp_path):
    names = ("T */ °C ??/", "/* \\", "a\n#error b")
    header = InC(random_agent("regulator", names=names), tmp_path / "policy.c").header
    assert "// obs[0]: 'T */ °C ??/', valid from -1000 to 1000\n" in header
    assert "// obs[2]: 'T */ °C ??/ set point'\n" in header
    assert "// action[0]: 'a\\n#error b', from 0.1 to 90, safe at 10\n" in header
    assert "Sample time: 0.5 s" in header
    assert "int policy_step(policy_state *state, const float *obs, float *action);" in header
    source = (tmp_path / "policy.c").read_text()
    assert re.findall(r"#include (.*)", header + source) == ['"policy.h"', "<math.h>"]
    assert int(re.search(r"(\d+) of scratch", header)[1]) < 600
    careless = subprocess.run(
        ["cc", "-ffast-math", "-E", tmp_path / "policy.c"], capture_output=True
    )
    assert careless.returncode and b"dead sensor" in careless.stderr


@pytest.mark.parametrize(
    ("stem", "name"),
    [("my-rig v1.2", "my_rig_v1_2"), ("2", "policy_2"), ("int", "int"), ("制御", "policy")],
)
def test_an_odd_file_name_gives_a_sound_identifier(stem, name, tmp_path):
    assert InC(random_agent("box"), tmp_path / f"{stem}.c", name, "-O0")([0, 1, 1e5]).shape == (2,)


def test_bad_targets_are_refused(tmp_path):
    agent = random_agent("box")
    (tmp_path / "main.h").write_text("mine")
    for name, message in {"a.pt": "fmu or .onnx", 'a".c': "include", "main.c": "main.h"}.items():
        with pytest.raises(mg.InputError, match=message):
            agent.export(tmp_path / name)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("main.h", "mine")]


@pytest.mark.parametrize("name", ["mine.c", "mine.onnx", "mine.fmu"])
def test_only_an_earlier_export_is_replaced_unasked(name, tmp_path):
    agent, path = random_agent("box"), tmp_path / name
    path.write_text("mine")
    with pytest.raises(mg.InputError, match=f"{name} already exists"):
        agent.export(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]
    agent.export(path, overwrite=True)
    first = path.read_bytes()
    random_agent("scalar").export(path)
    assert b"mine" != first != path.read_bytes()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Only x86 has the 80-bit registers.")
def test_whole_actions_stay_whole_in_wide_registers(tmp_path):
    agent = random_agent("whole")
    in_c = InC(agent, tmp_path / "policy.c", level="-O2 -mfpmath=387 -fexcess-precision=fast")
    assert_follows_predict(agent, in_c)


def test_mpc_says_what_to_export_instead_and_that_works(tmp_path):
    model = mg.fit(mg.collect(Slider(), steps=60), kind="mlp", width=8, updates=50)
    agent = mg.control(model, method="mpc", horizon=2, updates=5)
    assert agent.predict(np.zeros(1))[0] in Slider.action_space
    with pytest.raises(mg.InputError, match=r"control\(agent.model\)"):
        agent.export(tmp_path / "policy.c")
    instead = mg.control(agent.model, updates=5)
    assert_follows_predict(instead, InC(instead, tmp_path / "policy.c"))
