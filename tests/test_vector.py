"""Vector environments, and functions that make an environment."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from made_up import Slider, random_agent
from stable_baselines3.common.vec_env import DummyVecEnv

import modelgrad as mg

KINDS = [*AutoresetMode, "sb3"]


class Counted(gymnasium.Env):
    """Counts its steps. An episode of 3 to 8 of them terminates if their number is even."""

    observation_space = spaces.Dict(age=spaces.Box(0, 8, (1,)), length=spaces.Box(3, 8, (1,)))
    action_space, taken, closed = spaces.Box(-1, 2, (1,)), 0, False

    def seen(self):
        return {"age": np.float32([self.age]), "length": np.float32([self.length])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.length = 0, int(self.np_random.integers(3, 9))
        return self.seen(), {}

    def step(self, action):
        self.age, self.taken = self.age + 1, self.taken + 1
        over, even = self.age == self.length, self.length % 2 == 0
        info = {"is_success": even} if over else {}
        return self.seen(), float(action[0]), over and even, over and not even, info

    def close(self):
        self.closed = True


def vector(kind, make=Counted, size=3):
    if kind == "sb3":
        return DummyVecEnv([make] * size)
    return SyncVectorEnv([make] * size, autoreset_mode=kind)


def assert_true_steps(data):
    age, length = data.states.T
    np.testing.assert_array_equal(age, np.hstack([np.arange(rows) for rows in data.lengths]))
    last = data.last_rows
    np.testing.assert_array_equal(data.terminated, (age == length)[last] & (age[last] % 2 == 0))
    np.testing.assert_allclose(data.rewards[data.step_rows], data.actions[data.step_rows, 0])


@pytest.mark.parametrize("kind", KINDS)
def test_collect_keeps_every_copys_steps_and_no_other(kind):
    env = vector(kind)
    data = mg.collect(env, steps=100)
    assert 100 <= data.steps == sum(each.taken for each in env.envs) < 103
    assert_true_steps(data)
    whole = mg.collect(env, episodes=7)
    np.testing.assert_array_equal(whole.lengths - 1, whole.states[whole.first_rows, 1])
    assert len(whole.lengths) == 7 and not any(each.closed for each in env.envs)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("method", "steps"), [("gradient", 150), ("reinforce", 3000)])
def test_train_learns_from_them_and_resumes(kind, method, steps, tmp_path):
    env = vector(kind)
    mg.train(env, steps=steps // 2, method=method, width=8, out=tmp_path)
    agent = mg.train(env, steps=steps, out=tmp_path, resume=True)
    assert steps <= agent.steps == sum(each.taken for each in env.envs) < steps + 3
    assert_true_steps(agent.data)
    assert agent.predict({"age": [1], "length": [5]})[0] > 1.3


def test_each_candidate_of_cem_plays_its_own_episode():
    agent = mg.train(vector("sb3", size=5), steps=4000, method="cem")
    assert agent.predict({"age": [1], "length": [5]})[0] > 1.3


@pytest.mark.parametrize("kind", KINDS)
def test_evaluate_gives_what_one_environment_gives(kind):
    agent = mg.train(Counted(), steps=50, width=4, kind="rnn")
    alone, judged = mg.evaluate(agent, Counted(), episodes=7), agent.metrics[-1]["episodes"]
    together = mg.evaluate(agent, vector(kind), episodes=7)
    np.testing.assert_allclose(together.returns, alone.returns, atol=1e-4)
    assert [e[-1] for e in agent.metrics[-1]["episodes"]] == [e[-1] for e in judged]


def test_random_actions_hold_their_course_in_every_copy():
    actions = mg.collect(gymnasium.make_vec("Pendulum-v1", 4), steps=400).actions
    assert (np.diff(actions, axis=0) == 0).mean() > 0.5


def test_gymnasiums_native_vector_serves_too():
    data = mg.collect(gymnasium.make_vec("CartPole-v1", 4), steps=300)
    assert data.terminated.any() and data.rewards[data.step_rows].all()


def test_a_function_makes_one_environment_which_is_closed():
    made = []

    def make():
        made.append(Counted())
        return made[-1]

    assert mg.train(make, steps=40, method="cem").steps == 40
    assert [(each.taken, each.closed) for each in made] == [(40, True)]
    assert mg.collect(partial(vector, "sb3", Slider), steps=30).steps == 30
    with pytest.raises(mg.InputError, match="not a int"):
        mg.collect(lambda: 3, steps=30)
    with pytest.raises(mg.InputError, match="one environment"):
        mg.evaluate(random_agent("box"), vector("sb3"), video="film.gif")
