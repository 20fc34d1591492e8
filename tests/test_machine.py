"""Learning on a machine: earlier data, a start controller, limits, a reward, and real time."""

import os
import pty
import runpy
import select
import threading
import time
import tty
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from gymnasium import spaces
from made_up import Slider

import modelgrad as mg
from modelgrad.cli.commands import main
from modelgrad.controllers.fences import Fences
from modelgrad.controllers.shield import Shield
from modelgrad.data.collector import Episode
from modelgrad.runs.folder import RunFolder
from modelgrad.training.actor_critic import ActorCritic

LIMITS = {"s0": (None, 70)}


class Boiler(gymnasium.Env):
    """Rests at 20 + 0.8 u, and its heat arrives three steps late. It pays for warmth."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(0, 100, (1,), np.float64)

    def __init__(self, first=60.0, fails_at=None, error=RuntimeError):
        self.first, self.fails_at, self.error = first, fails_at, error
        self.actions, self.temperatures = [], []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature, self.pipe, self.age = self.first, [50.0] * 3, 0
        return np.array([self.temperature]), {}

    def step(self, action):
        self.actions.append(float(action[0]))
        if len(self.actions) == self.fails_at:
            raise self.error
        self.pipe.append(action[0])
        self.temperature += (20 + 0.8 * self.pipe.pop(0) - self.temperature) / 10
        self.temperatures.append(self.temperature)
        self.age += 1
        seen = np.array([self.temperature + 0.02 * self.np_random.normal()])
        return seen, self.temperature - 60, False, self.age == 150, {}


def proportional(observation):
    return 50 + 1.5 * (60 - observation)


def rounds(agent):
    return [each for each in agent.metrics if each["stage"] == "round"]


@pytest.fixture(scope="module")
def careful(tmp_path_factory):
    out, rig = tmp_path_factory.mktemp("careful") / "run", Boiler()
    return mg.train(rig, steps=1400, start=proportional, limits=LIMITS, out=out), rig, out


def test_the_limit_is_neared_and_never_passed_while_learning_or_after(careful):
    agent, rig, _ = careful
    assert len(rig.actions) == 1400 and max(rig.temperatures) < 70
    np.testing.assert_allclose(rig.actions[:50], 50, atol=2.5)
    test = Boiler()
    mg.evaluate(agent, test, episodes=2)
    assert 68.5 < np.median(test.temperatures) <= max(test.temperatures) < 70
    assert agent.trust.verdict == "good" and "came within" in str(agent.trust)


def test_the_report_counts_interventions_and_shows_the_closest_approach(careful):
    agent, _, out = careful
    page = (out / "report.html").read_text()
    interventions = sum(each["interventions"] for each in rounds(agent))
    assert interventions > 0 and f">{interventions:,}<" in page and "Closest approach" in page


def test_a_test_that_passes_a_limit_makes_it_unusable(careful):
    agent = mg.load(careful[2])
    assert mg.evaluate(agent, Boiler(first=75), episodes=1).trust.verdict == "unusable"
    assert "past its limit of 70" in agent.trust.reasons[0]


def test_with_no_start_the_safe_action_stands_in():
    mg.train(rig := Boiler(), steps=600, limits={"s0": (None, 63)}, safe={"a0": 45})
    # The safe action alone would rest at 56.
    assert 59 < max(rig.temperatures[-100:]) <= max(rig.temperatures) < 63
    assert abs(rig.actions[0] - 45) < 2


def test_a_start_that_cannot_be_bettered_is_never_left():
    def balance(seen):
        return int(seen @ [0.02, 0.1, 1, 0.25] > 0)

    agent = mg.train("CartPole-v1", steps=600, start=balance)
    taken = agent.data.step_rows
    assert agent.data.actions[taken].argmax(1).tolist() == list(
        map(balance, agent.data.states[taken])
    )
    assert mg.evaluate(agent, episodes=5).mean_return > 450


def test_a_regulator_from_a_log_can_be_the_start_and_its_log_the_data():
    random, rig = np.random.default_rng(0), Boiler()
    rig.reset(seed=0)
    powers = random.uniform(30, 65, 40).repeat(15)
    log = pd.DataFrame({"T": [60, *(rig.step([each])[0][0] for each in powers[:-1])], "u": powers})
    data = mg.read(log, states="T", actions="u")
    model = mg.fit(data, members=2, updates=60, width=4)
    start = mg.control(
        model, reward="-(T - 62)**2", bounds={"u": (0, 100)}, updates=100, horizon=40
    )
    agent = mg.train(rig := Boiler(), steps=150, data=data, start=start, limits=LIMITS)
    assert (agent.steps, agent.model.data.steps) == (150, 749)
    assert np.mean(rig.temperatures[30:50]) == pytest.approx(62, abs=0.7)
    # The log has no rewards, so it must not teach that its steps paid nothing.
    states, rewards = agent.model.rollout(*(torch.tensor(each) for each in ([[63.0]], [[[54.0]]])))
    assert rewards.mean().item() == pytest.approx(states.mean().item() - 60, abs=0.5)


def test_earlier_data_spares_the_random_steps_and_is_kept_for_resuming(tmp_path):
    data = mg.collect(Slider(), steps=300)
    agent = mg.train(rig := Slider(), steps=60, data=data, out=tmp_path / "run")
    best = mg.evaluate(agent, Slider()).mean_return
    assert rig.taken == agent.steps == 60
    assert agent.data.rewards[agent.data.step_rows].mean() > data.rewards[data.step_rows].mean() / 2
    agent = mg.train(rig, steps=120, out=tmp_path / "run", resume=True)
    assert (rig.taken, agent.model.data.steps) == (120, 420)
    assert mg.evaluate(agent, Slider()).mean_return > 1.3 * best
    assert mg.train(Slider(), steps=20, data=tmp_path / "run").model.data.steps == 440


@pytest.mark.parametrize("reward", ["-(s0 - 2)**2", lambda s0: -((s0 - 2) ** 2)])
def test_a_reward_of_ones_own_replaces_the_environments(reward):
    agent, place = mg.train(Slider(), steps=300, reward=reward), 0.0
    for _ in range(30):
        place += agent.predict([place])[0][0] / 5
    assert place == pytest.approx(2, abs=0.25)


def test_resuming_needs_the_start_again_and_earns_its_say_anew(tmp_path):
    options = {"out": tmp_path / "run", "resume": True}
    mg.train(Boiler(), steps=300, start=proportional, limits=LIMITS, **options)
    with pytest.raises(mg.InputError, match=r"trained with start.*Give that again"):
        mg.train(rig := Boiler(), steps=400, **options)
    assert not rig.actions
    agent = mg.train(rig, steps=400, start=proportional, **options)
    assert len(rig.actions) == 100 and agent.settings["limits"] == {"s0": [None, 70]}
    np.testing.assert_allclose(rig.actions[:50], 50, atol=2.5)


@pytest.mark.parametrize("realtime", [False, True])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_the_safe_action_is_the_last_after_a_failure_and_no_step_is_lost(error, realtime, tmp_path):
    rig = Boiler(fails_at=70, error=error)
    with pytest.raises(error):
        mg.train(rig, steps=200, safe={"a0": 7}, realtime=realtime, out=tmp_path / "run")
    assert rig.actions[69:] == [rig.actions[69], 7]
    assert RunFolder(tmp_path / "run").read().steps == 70


def test_the_safe_action_follows_a_failure_of_the_learning():
    with pytest.raises(ZeroDivisionError):
        mg.train(rig := Boiler(), steps=200, safe={"a0": 7}, callback=lambda _: 1 / 0)
    assert rig.actions[50:] == [7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": lambda _: 1 / 0}, "start controller raised ZeroDivisionError"),
        ({"start": lambda _: [1, 2]}, r"gave \[1, 2\], which does not fit"),
        ({"start": lambda _: np.nan}, "not finite"),
        ({"start": 3}, "function of the observation"),
        ({"start": "nowhere:pid"}, "neither a run nor module:name"),
        ({"start": proportional, "method": "cem"}, "no effect on the method"),
        ({"limits": {"T": (0, 1)}}, "limits cannot name 'T'"),
        ({"limits": {"s0": (None, 55)}}, "first state is outside the limits: s0 is 60"),
        ({"reward": "-T"}, "names 'T', which is no column"),
        ({"reward": lambda s0: s0.sum()}, "no reward for each row"),
        ({"data": lambda: mg.collect("Pendulum-v1", steps=30)}, "does not fit the spaces"),
        ({"data": lambda: mg.collect(Slider(), steps=30)}, "its actions go from"),
    ],
)
def test_bad_input_is_named_before_any_action(options, message, tmp_path):
    options = {name: value() if name == "data" else value for name, value in options.items()}
    with pytest.raises(mg.InputError, match=message):
        mg.train(rig := Boiler(), steps=100, safe={"a0": 0}, out=tmp_path / "run", **options)
    assert not rig.actions and not (tmp_path / "run").exists()


def test_the_command_line_takes_them_all(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_rig.py").write_text("def idle(observation):\n    return [0.0]\n")
    mg.collect("Pendulum-v1", steps=100, out="earlier.csv")
    words = "train Pendulum-v1 --steps 60 --out run --data earlier.csv --start my_rig:idle"
    words += " --limits s2=-8.5:8.5 --reward s0 --safe a0=0 --realtime"
    result = CliRunner().invoke(main, words.split())
    assert result.exit_code == 0, result.output
    agent = mg.load("run")
    assert agent.model.data.steps == 160 and abs(agent.data.actions).max() < 0.2


class Device(threading.Thread):
    """The firmware of a heater, on the far end of a pseudo-terminal. It waits for nobody."""

    def __init__(self):
        super().__init__(daemon=True)
        self.end, other = pty.openpty()
        tty.setraw(other)
        self.port, self.done, self.log = os.ttyname(other), threading.Event(), []

    def run(self):
        temperature, power, received = 35.0, 0.0, b""
        while not self.done.wait(0.01):
            while select.select([self.end], [], [], 0)[0]:
                received += os.read(self.end, 100)
            *lines, received = received.split(b"\n")
            power = float(lines[-1]) if lines else power
            temperature += (20 + 0.6 * power - temperature) / 15
            self.log.append((temperature, power))
            os.write(self.end, b"%.2f\n" % temperature)


def test_the_serial_example_learns_in_real_time_on_a_device_with_its_own_clock(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "serial_rig.py"))
    (device := Device()).start()
    agent = example["main"](device.port, 1000, tmp_path / "run")
    time.sleep(0.1)
    device.done.set()
    temperatures, powers = np.array(device.log).T
    assert agent.steps == 1000 and temperatures.max() < 60 and powers[-1] == 0
    assert len(rounds(agent)) > 1 and rounds(agent)[-1]["steps"] == 1000
    assert agent.predict([35, 50], None)[0] > agent.predict([55, 40], None)[0] + 20


def test_in_real_time_steps_go_on_while_it_learns():
    rig, during = Boiler(), []
    step = rig.step
    rig.step = lambda action: (time.sleep(0.002), step(action))[1]

    def wait_for_a_step(_):
        before = len(rig.actions)
        while before == len(rig.actions) < 300:
            time.sleep(0.001)
        during.append(len(rig.actions))

    agent = mg.train(rig, steps=300, realtime=True, callback=wait_for_a_step)
    assert during[0] > rounds(agent)[0]["steps"] and len(rig.actions) == agent.steps == 300


def test_a_policy_that_would_earn_less_than_the_start_is_not_kept(monkeypatch):
    def spoil(self, updates):
        self.policy.network.biases[-1].data -= 5

    monkeypatch.setattr(ActorCritic, "learn", spoil)
    agent = mg.train(Boiler(), steps=300, start=proportional, kind="rnn")
    assert agent.predict([60.0], None)[0] == pytest.approx(50, abs=8)


def test_a_policy_that_would_pass_a_limit_alone_is_not_handed_over(monkeypatch):
    def spoil(self, updates):
        self.policy.network.biases[-1].data += 5

    monkeypatch.setattr(ActorCritic, "learn", spoil)
    agent = mg.train(Boiler(), steps=400, start=proportional, limits=LIMITS)
    mg.evaluate(agent, test := Boiler(), episodes=1)
    assert 55 < max(test.temperatures) < 70


@pytest.mark.parametrize(("surprise", "intervenes"), [(0, False), (1, True)])
def test_the_shield_expects_more_of_what_the_model_just_missed(careful, surprise, intervenes):
    agent, size = careful[0], torch.tensor([0.01])
    model, fences = agent.model.ensemble, Fences(1, 1)
    fences.ends[:] = torch.from_numpy(model.scaling.states.standardize(np.array([[0.0], [70]])))
    shield = Shield(model, agent.policy, lambda carry: 0 * carry[:, :1], fences, True, 0.01, size)
    episode = Episode(0, np.array([60.0 + surprise]))
    episode.recent.extend([np.array([60.0, 50])] * 20)
    assert shield(episode, np.zeros(1), np.zeros(1))[1] == intervenes
