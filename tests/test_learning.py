"""Whole runs that must end in a good controller."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from made_up import Slider
from scipy.optimize import lsq_linear
from tasks import Answer, observed

import modelgrad as mg
from modelgrad.controllers.gradient import Gradient
from modelgrad.data.scaling import Scaling
from modelgrad.models.free_run import free_runs
from modelgrad.training.exploring import nothing_found

POINT = "modelgrad/PointMass-v0"
ANSWERS = {
    "scalar": (spaces.Box(-1, 1, ()), [-0.5, 0.5]),
    "lopsided": (
        spaces.Box(np.array([0, -3]), np.array([10, -1]), dtype=float),
        [[2, -2], [7, -1.5]],
    ),
    "discrete": (spaces.Discrete(4, start=-1), [2, 0]),
    "multi-discrete": (spaces.MultiDiscrete([3, 2], start=[5, 0]), [[7, 0], [6, 1]]),
    "multi-binary": (spaces.MultiBinary(2), [[1, 0], [0, 1]]),
}
STEPS = {"gradient": 200, "mpc": 200, "cem": 6000, "reinforce": 6000}


def least_cost(start):
    """x_t = x_0 + 0.01 sum over k < t - 1 of (t - 1 - k) a_k, on each axis."""
    reach = 0.01 * np.maximum(np.subtract.outer(np.arange(50), np.arange(50)) - 1, 0)
    return sum(2 * lsq_linear(reach, np.full(50, 0.5 - x), (-1, 1)).cost for x in start[:2])


@pytest.mark.parametrize(("kind", "steps"), [("mlp", 500), ("rnn", 2000), ("open-loop", 2000)])
def test_the_plain_form_comes_close_to_the_exact_optimum(kind, steps):
    model = mg.fit(mg.collect(POINT, steps=steps), kind=kind)
    result = mg.evaluate(mg.control(model, critic=False, updates=600))
    optimum = np.mean([least_cost(x) for x in result.data.states[result.data.first_rows]])
    assert 1 <= -result.mean_return / optimum < 1.06


def test_the_pendulum_swings_up_and_the_model_keeps_to_the_circle():
    agent = mg.train("Pendulum-v1", steps=600)
    assert mg.evaluate(agent).mean_return > -200
    assert (agent.model.kind, agent.model.ensemble.dynamics.invariants.count) == ("mlp", 1)
    states = agent.scaling.states.restore(free_runs(agent.model.ensemble).members)
    np.testing.assert_allclose(np.hypot(states[..., 0], states[..., 1]), 1, atol=0.02)


def test_a_constant_reward_is_learned_from_the_ends_alone():
    assert mg.evaluate(mg.train("CartPole-v1", steps=600), episodes=5).mean_return > 400


@pytest.mark.parametrize("method", STEPS)
@pytest.mark.parametrize("space", ANSWERS)
def test_every_method_learns_with_every_action_space(method, space):
    agent = mg.train(Answer(*ANSWERS[space], length=4), method=method, steps=STEPS[method])
    assert mg.evaluate(agent, Answer(*ANSWERS[space]), episodes=10).mean_return > 0.7


@pytest.mark.parametrize("method", ["cem", "reinforce"])
def test_the_methods_without_a_gradient_learn_inside_a_model(method):
    agent = mg.control(mg.fit(mg.collect(POINT, steps=500)), method=method)
    assert mg.evaluate(agent).mean_return > -12  # the optimum is -10.4, and standing still -60


@pytest.mark.parametrize("ends", [False, True])
def test_episodes_of_one_step(ends):
    env = Answer(*ANSWERS["discrete"], ends=ends)
    assert mg.evaluate(mg.train(env, steps=200), env).mean_return == 1


def test_hidden_state_is_noticed_and_the_policy_remembers():
    env = observed(gymnasium.make(POINT, d=1), lambda state: state[:1], 1)
    agent = mg.train(env, steps=1300)
    assert agent.model.kind == "rnn"
    assert agent.predict(np.zeros(1))[1] is not None
    seeing = mg.evaluate(mg.train(POINT, steps=200, env_kwargs={"d": 1}))
    assert mg.evaluate(agent, env).mean_return > 1.5 * seeing.mean_return


def test_the_noise_is_learned():
    class Shaky(Slider):
        def step(self, action):
            self.x = self.x + self.np_random.normal(0, 0.05, 1).astype(np.float32)
            return super().step(action)

    model = mg.fit(mg.collect(Shaky(), steps=1500))
    zero = torch.zeros(4, 1)
    plain, shaken = (
        model.ensemble.dynamics.step(zero, zero, zero[:, :0], n)[1] for n in (None, zero + 1)
    )
    noise = (shaken - plain).mean().item() * model.scaling.states.unit[0]
    assert (model.kind, noise) == ("mlp", pytest.approx(0.05, rel=0.2))


def test_a_goal_is_found_without_shaping():
    data = mg.collect("MountainCarContinuous-v0", steps=100)
    assert nothing_found(data, Scaling.of(data), data.steps)
    assert (
        mg.evaluate(mg.train("MountainCarContinuous-v0", steps=2000), episodes=3).mean_return > 85
    )


def test_units_and_offsets_change_nothing():
    scale, offset = np.array([1e-4, 1e3, 7, 1]), np.array([0, 1e6, -1e6, 3])
    env = observed(gymnasium.make(POINT), lambda state: state * scale + offset, 4)
    disguised = mg.train(TransformReward(env, lambda reward: 1e-4 * reward + 5), steps=50)
    plain = mg.train(POINT, steps=50)
    states = plain.data.states
    actions = disguised.predict(states * scale + offset)[0]
    # Rounding moves the odd rollout to another start.
    assert np.median(abs(actions - plain.predict(states)[0])) < 0.02


def test_another_order_and_a_dead_channel_do_no_harm():
    env = observed(gymnasium.make("Pendulum-v1"), lambda state: np.r_[7, state[::-1]], 4)
    agent = mg.train(env, steps=800)
    assert mg.evaluate(agent, env).mean_return > -200
    assert agent.predict([7, 0.1, 0, 1])[0] == agent.predict([-900, 0.1, 0, 1])[0]


@pytest.mark.parametrize("method", STEPS)
def test_one_seed_gives_one_result_and_every_step_is_counted(method):
    steps, envs = 120 if STEPS[method] < 1000 else 1500, [Slider() for _ in range(3)]
    first, again, other = (
        mg.train(env, method=method, steps=steps, seed=seed)
        for env, seed in zip(envs, (1, 1, 2), strict=True)
    )
    assert [env.taken for env in envs] == [steps] * 3
    np.testing.assert_array_equal(first.data.actions, again.data.actions)
    torch.testing.assert_close(first.policy.state_dict(), again.policy.state_dict(), rtol=0, atol=0)
    assert not np.array_equal(first.data.actions, other.data.actions)


def test_the_callback_sees_each_round_and_can_stop():
    seen = []
    agent = mg.train(Slider(), steps=1000, callback=lambda a: seen.append(a) or a.steps >= 100)
    assert [each.steps for each in seen] == [50, 100]
    assert agent is seen[-1]
    assert seen[0].predict([0.5])[0] != agent.predict([0.5])[0]


def test_no_two_members_learn_from_the_same_rows():
    model = mg.fit(mg.collect(POINT, steps=300), updates=10)
    seen = {tuple(model.ensemble.holders() != member) for member in range(4)}
    assert len(seen) == 4
    assert not any(all(rows) for rows in seen)


def test_a_table_finds_the_shortest_way_along_the_cliff_and_resumes(tmp_path):
    options = {"env_kwargs": {"max_episode_steps": 100}, "out": tmp_path / "run", "resume": True}
    mg.train("CliffWalking-v1", steps=300, **options)
    agent = mg.train("CliffWalking-v1", steps=1500, **options)
    assert mg.evaluate(mg.load(tmp_path / "run"), episodes=1).mean_return == -13
    assert agent.model is None and agent.steps == 1500


def test_a_table_learns_the_odds_of_a_slippery_lake():
    agent = mg.train("FrozenLake-v1", steps=5000)
    assert mg.evaluate(agent, episodes=300).mean_return > 0.62


def test_an_action_that_is_six_steps_late_is_found():
    class Late(Slider):
        def reset(self, **arguments):
            self.pipe = [np.zeros(1, np.float32)] * 6
            return super().reset(**arguments)

        def step(self, action):
            self.pipe.append(action)
            return *super().step(self.pipe.pop(0))[:3], self.steps == 40, {}

    model = mg.fit(mg.collect(Late(), steps=600, exploration="uniform"), updates=600)
    assert model.architecture.lags[1] == 6
    states = model.simulate([[0.0]], [[1.0]] + [[0.0]] * 9)[:, 0]
    np.testing.assert_allclose(states, [0] * 7 + [0.2] * 3, atol=0.03)


def test_without_a_critic_the_horizon_follows_the_data(monkeypatch):
    horizons, learn = [], Gradient.learn
    monkeypatch.setattr(
        Gradient, "learn", lambda self, _: horizons.append(self.hyper.horizon) or learn(self, 1)
    )
    mg.train("Pendulum-v1", steps=150, critic=False)
    assert horizons == [50, 100, 150]
