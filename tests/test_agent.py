import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector.utils import concatenate, create_empty_array
from made_up import EVERY_KIND, KINDS, Noise, actions, observations, random_agent

import modelgrad as mg
from modelgrad.controllers.acting import PolicyActor
from modelgrad.envs.spaces import flatten_observations, unflatten_actions

GOOD, DEAD = np.array([40.0, 20, 45]), np.array([np.nan, 20, 45])


@pytest.mark.parametrize("kind", KINDS)
def test_predict_gives_the_actions_that_training_would_take(kind):
    agent, (observed, acted, _) = random_agent(kind), KINDS[kind]
    actor, state = PolicyActor(agent.policy, agent.scaling), None
    for observation in observations(agent, 20):
        action, state = agent.predict(observation, state)
        assert action in acted
        flat = actor(flatten_observations(observed, observation), np.array([0]))
        np.testing.assert_allclose(action, unflatten_actions(acted, flat)[0], atol=1e-4)
        assert (state is None) == (agent.policy.memory_size == 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_acts_as_its_rows_do_and_draws_stay_in_the_space(kind):
    agent, (observed, acted, _) = random_agent(kind), KINDS[kind]
    seen = observations(agent, 12)
    batch = concatenate(observed, seen, create_empty_array(observed, 12))
    likeliest, drawn = agent.predict(batch)[0], agent.predict(batch, deterministic=False)[0]
    np.testing.assert_allclose(likeliest, [agent.predict(o, None)[0] for o in seen], atol=1e-5)
    assert not np.array_equal(likeliest, drawn)
    assert all(np.asarray(each) in acted for each in drawn)


def test_frozen_lake_can_look_up_a_discrete_action():
    env = gymnasium.make("FrozenLake-v1")
    agent = mg.train(env, method="reinforce", steps=30)
    action, _ = agent.predict(env.reset(seed=0)[0])
    assert env.step(action)[0] in env.observation_space


@pytest.mark.parametrize("kind", ["box", "history", "discrete", "multi-binary"])
def test_sb3_evaluates_an_agent(kind):
    from stable_baselines3.common.evaluation import evaluate_policy

    env = Noise(*KINDS[kind][:2])
    assert evaluate_policy(random_agent(kind), env, 3, warn=False) == (10, 0)


def test_episode_start_resets_only_its_rows():
    agent = random_agent("history")
    first, second = np.array(observations(agent, 4)).reshape(2, 2, 3)
    state = agent.predict(first)[1]
    mixed = agent.predict(second, state, episode_start=np.array([True, False]))[0]
    fresh, carried = agent.predict(second, None)[0], agent.predict(second, state)[0]
    assert not np.allclose(fresh, carried)
    np.testing.assert_array_equal(mixed, [fresh[0], carried[1]])


def test_an_agent_from_a_log_keeps_exactly_to_its_bounds():
    agent = random_agent("regulator")
    for set_point, bound in ((-500, 0.1), (50, 90)):
        taken = actions(agent, [[20, 20, set_point]] * 60)
        assert taken.shape == (60, 1) and taken.min() >= 0.1 and taken.max() <= 90
        assert taken[-1] == pytest.approx(bound, abs=1e-4)


def test_taking_over_after_follow_causes_no_bump():
    agent, state = random_agent("regulator"), None
    for _ in range(30):
        state = agent.follow(GOOD, [63.0], state)
    assert agent.predict(GOOD, state)[0] == pytest.approx(63, abs=0.01)
    assert abs(agent.predict(GOOD, None)[0] - 63) > 5


@pytest.mark.parametrize("kind", ["history", "multi-discrete", "multi-binary"])
def test_following_its_own_actions_gives_its_own_state(kind):
    agent, own, followed = random_agent(kind), None, None
    for observation in observations(agent, 5):
        action, own = agent.predict(observation, own)
        followed = agent.follow(observation, action, followed)
    np.testing.assert_allclose(followed, own, atol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 9.9e37])
def test_a_glitch_repeats_the_last_action_and_leaves_no_trace(bad):
    agent = random_agent("regulator")
    clean = actions(agent, [GOOD] * 6)
    glitched = actions(agent, [GOOD] * 3 + [[40, bad, 45]] * 4 + [GOOD] * 3)
    np.testing.assert_allclose(glitched[3:7], [clean[2]] * 4, rtol=1e-6)
    np.testing.assert_array_equal(glitched[7:], clean[3:])


def test_a_dead_sensor_raises_with_the_safe_action_and_recovery_starts_afresh():
    agent, state = random_agent("regulator"), None
    for observation in [GOOD] * 5 + [DEAD] * 4:
        state = agent.predict(observation, state)[1]
    with pytest.raises(mg.SensorFault, match=r"5 observations in a row.*'T'") as fault:
        agent.predict(DEAD, state)
    assert fault.value.action.tolist() == [10]
    assert agent.predict(DEAD, None)[0] == 10  # another rig's first glitch is no fault
    state = fault.value.state
    for observation in ([GOOD] + [DEAD] * 19) * 2 + [GOOD] * 4:
        with pytest.raises(mg.SensorFault) as fault:
            agent.predict(observation, state)
        assert fault.value.action.tolist() == [10]
        state = fault.value.state
    assert agent.predict(GOOD, state)[0] == agent.predict(GOOD, None)[0] != 10


@pytest.mark.parametrize("kind", ["history", "regulator"])
def test_calls_that_leave_out_the_state_go_on_from_each_other(kind):
    agent = random_agent(kind)
    seen = observations(agent, 8)
    expected = actions(random_agent(kind), seen)
    np.testing.assert_array_equal([agent.predict(each)[0] for each in seen], expected)
    again = [agent.predict(seen[0], None)[0], *(agent.predict(each)[0] for each in seen[1:])]
    np.testing.assert_array_equal(again, expected)
    np.testing.assert_array_equal(agent.predict(seen[0], episode_start=[True])[0], expected[0])

    state = agent.follow(seen[0], expected[3], None)
    state = agent.follow(seen[1], expected[4], state)
    agent.follow(seen[1], expected[4])
    np.testing.assert_array_equal(agent.predict(seen[2])[0], agent.predict(seen[2], state)[0])


@pytest.mark.parametrize("kind", ["box", "regulator"])
def test_a_dead_sensor_raises_though_no_state_is_passed(kind):
    agent, safe = random_agent(kind), {"box": [0, -1], "regulator": [10]}[kind]
    for observation in [DEAD] * 4 + observations(agent, 1) + [DEAD] * 4:
        action = agent.predict(observation, None)[0]
    assert action.tolist() == safe
    for _ in range(2):
        with pytest.raises(mg.SensorFault):
            agent.predict(DEAD, None)


def test_follow_takes_nothing_bad_into_the_state():
    agent = random_agent("regulator")
    state = agent.follow(GOOD, 30)
    for observation, applied in ((DEAD, 30), (GOOD, np.nan)):
        np.testing.assert_array_equal(
            agent.follow(observation, applied, state)[:, 1:], state[:, 1:]
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda agent: agent.predict([1, 2]), r"\['T', 'ambient', 'T set point'\]"),
        (lambda agent: agent.predict(["a", "b", "c"]), "does not fit"),
        (lambda agent: agent.predict(np.zeros((0, 3))), "empty"),
        (lambda agent: agent.predict(GOOD, np.zeros(2)), "state must be"),
        (lambda agent: agent.predict(GOOD, agent.predict(GOOD)[1] * np.nan), "state is not finite"),
        (lambda agent: agent.follow(GOOD, [1, 2]), "applied"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(mg.InputError, match=message):
        call(random_agent("regulator"))


def test_threads_do_not_disturb_each_other():
    agent = random_agent("history")
    streams = np.array(observations(agent, 1200)).reshape(4, 300, 3)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seen: actions(agent, seen), streams))
    np.testing.assert_array_equal(together, [actions(agent, seen) for seen in streams])


def test_a_first_call_in_inference_mode_spoils_no_later_one():
    agent = random_agent("regulator")
    with torch.inference_mode():
        first = actions(agent, [GOOD] * 3)
    np.testing.assert_array_equal(actions(agent, [GOOD] * 3), first)


@pytest.mark.parametrize("kind", EVERY_KIND[-2:])
def test_an_agent_that_has_acted_can_go_to_another_process(kind):
    agent = random_agent(kind)
    seen = observations(agent, 5)
    taken = actions(agent, seen)
    for other in (copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))):
        np.testing.assert_array_equal(actions(other, seen), taken)
