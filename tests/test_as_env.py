import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from made_up import KINDS, Noise, Slider, heater_log

import modelgrad as mg

# The checker advises on the spaces, which are the user's.
pytestmark = pytest.mark.filterwarnings("ignore:.*(symmetric|infinity|unconventional|spec)")


@pytest.fixture(scope="module")
def heater():
    return mg.fit(heater_log(), width=8, updates=100)


@pytest.mark.parametrize("kind", KINDS)
def test_every_space_passes_the_checker(kind):
    cell = "rnn" if KINDS[kind][2] else "mlp"
    model = mg.fit(mg.collect(Noise(*KINDS[kind][:2]), steps=40), kind=cell, width=4, updates=5)
    env = model.as_env()
    check_env(env)
    assert (env.observation_space, env.action_space) == KINDS[kind][:2]


def test_it_moves_and_pays_as_the_real_environment_does():
    env = mg.fit(mg.collect(Slider(), steps=300), kind="mlp", width=16, updates=800).as_env()
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step([0])
    (x,), _ = env.reset(seed=0)
    for step in range(10):
        push = -np.sign(x) * 0.5
        (moved,), reward, terminated, truncated, _ = env.step([push])
        assert moved == pytest.approx(x + push / 5, abs=0.02)
        assert reward == pytest.approx(-(moved**2), abs=0.1)
        assert (terminated, truncated) == (False, step == 9)
        x = moved
    with pytest.raises(mg.InputError, match="does not fit"):
        env.step([np.nan])


def test_a_pole_that_is_pushed_one_way_falls():
    env = mg.fit(mg.collect("CartPole-v1", steps=500), kind="mlp", updates=600).as_env(max_steps=99)
    env.reset(seed=0)
    outcomes = [env.step(1)[1:3] for _ in range(15)]
    assert outcomes[:5] == [(1, False)] * 5 and (1, True) in outcomes


def test_a_log_replays_its_disturbance_and_earns_nothing(heater):
    env, ambient = heater.as_env(max_steps=30), heater.data.disturbances[:, 0].astype(np.float32)
    check_env(env)
    first, _ = env.reset(seed=4)
    steps = [env.step([50.0]) for _ in range(30)]
    row = np.flatnonzero(ambient == first[1])[0]
    np.testing.assert_array_equal([step[0][1] for step in steps], ambient[row + 1 : row + 31])
    assert steps[0][0][0] == pytest.approx(0.9 * first[0] + 0.1 * (first[1] + 25), abs=0.5)
    assert [step[1:4] for step in steps] == [(0, False, False)] * 29 + [(0, False, True)]


def test_a_given_reward_sees_the_step_in_the_user_s_units(heater):
    env = heater.as_env(lambda before, action, after: after[0] - before[0] + action[0])
    before, _ = env.reset(seed=0)
    after, reward, *_ = env.step([50.0])
    assert reward == pytest.approx(after[0] - before[0] + 50)
    for options in ({"reward": "T"}, {"max_steps": 0}):
        with pytest.raises(mg.InputError, match=next(iter(options))):
            heater.as_env(**options)


def test_reset_starts_where_its_options_say():
    model = mg.fit(heater_log(), width=4, members=2, updates=50)
    env = model.as_env()
    assert env.reset(options={"row": 7})[0][0] == pytest.approx(model.data.states[7, 0])
    (temperature, ambient), _ = env.reset(options={"state": [55.0], "member": 1})
    assert temperature == 55
    assert env.step([0.0])[0][0] == pytest.approx(0.9 * 55 + 0.1 * ambient, abs=0.2)
    for options, message in [
        ({"stat": 1}, "'state'"),
        ({"member": 2}, "0 to 1"),
        ({"state": [1, 2]}, "fit"),
    ]:
        with pytest.raises(mg.InputError, match=message):
            env.reset(options=options)
