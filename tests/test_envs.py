"""The point mass, the spaces, and collecting."""

import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import Noise, Slider
from tasks import Treadmill, observed

import modelgrad as mg
from modelgrad.data.scaling import Scale
from modelgrad.envs import spaces as flat

POINT = "modelgrad/PointMass-v0"
shapes = st.sampled_from([(), (1,), (3,), (2, 2)])
boxes = st.builds(
    lambda low, size, shape, dtype: spaces.Box(low, low + size, shape, dtype),
    st.integers(-5, 5),
    st.integers(1, 9),
    shapes,
    st.sampled_from([np.float32, np.float64, np.int32]),
)
action_spaces = (
    boxes
    | st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3))
    | st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)]))
    | st.builds(spaces.MultiDiscrete, st.just([[2, 3], [1, 4]]), start=st.just([[0, -1], [7, 2]]))
)
observation_spaces = st.recursive(
    action_spaces,
    lambda inner: (
        st.builds(spaces.Tuple, st.lists(inner, min_size=1, max_size=3))
        | st.builds(spaces.Dict, z=inner, a=inner)
    ),
    max_leaves=4,
)


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("options", [{}, {"d": 3, "friction": 0.1, "sparse": True}])
def test_the_point_mass_passes_check_env(options):
    check_env(gymnasium.make(POINT, **options).unwrapped)


def test_the_point_mass_moves_by_the_old_velocity_and_pays_for_the_old_position():
    env = gymnasium.make(POINT, d=1, alpha_v=0.5, alpha_x=0.2, friction=0.1, target=2.0)
    (x, v), _ = env.reset(seed=0)
    steps = [env.step(np.float32([a]))[:2] for a in (1, -1, 0)]
    assert v == 0
    np.testing.assert_allclose(
        [s for s, _ in steps], [[x, 0.5], [x + 0.1, -0.05], [x + 0.09, -0.045]], atol=1e-6
    )
    np.testing.assert_allclose([r for _, r in steps], -((np.array([x, x, x + 0.1]) - 2) ** 2), 1e-6)


@pytest.mark.parametrize(("position", "reward"), [(0.59, 1), (0.61, 0)])
def test_the_sparse_point_mass_pays_near_the_target(position, reward):
    env = gymnasium.make(POINT, d=1, sparse=True).unwrapped
    env.position = np.array([position])
    assert env.step(np.zeros(1))[1] == reward


@settings(max_examples=60, derandomize=True, deadline=None)
@given(observation_spaces)
def test_observations_flatten_as_gymnasium_does_and_spaces_survive_json(space):
    space.seed(0)
    sample = space.sample()
    np.testing.assert_array_equal(
        flat.flatten_observations(space, sample)[0], spaces.flatten(space, sample)
    )
    loaded = flat.space_from_json(json.loads(json.dumps(flat.space_to_json(space))))
    np.testing.assert_array_equal(
        flat.flatten_observations(loaded, sample)[0], spaces.flatten(space, sample)
    )
    assert sample in loaded


@settings(max_examples=60, derandomize=True, deadline=None)
@given(action_spaces)
def test_actions_come_back_from_flat_and_random_ones_lie_in_the_space(space):
    space.seed(0)
    sample = space.sample()
    np.testing.assert_array_equal(
        flat.unflatten_actions(space, flat.flatten_actions(space, sample))[0], sample
    )
    assert mg.collect(Noise(space, space), steps=12).steps == 12


@pytest.mark.parametrize("ends", [False, True])
def test_the_last_state_is_kept_and_a_time_limit_is_no_termination(ends):
    data = mg.collect(Treadmill(ends), steps=7)
    assert data.states[:, 0].tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2]
    assert (data.lengths.tolist(), data.returns.tolist()) == ([6, 3], [5, 2])
    assert data.terminated.tolist() == [ends, False]


def test_correlated_noise_is_as_wide_as_uniform_and_holds_its_course():
    uniform, correlated = (
        mg.collect("Pendulum-v1", episodes=20, exploration=each).actions[:, 0]
        for each in ("uniform", "correlated")
    )
    assert uniform.std() == pytest.approx(4 / 12**0.5, rel=0.05)
    assert correlated.std() == pytest.approx(4 / 12**0.5, rel=0.1)
    assert abs(np.corrcoef(uniform[1:], uniform[:-1])[0, 1]) < 0.05
    assert np.corrcoef(correlated[1:], correlated[:-1])[0, 1] > 0.7


def test_collect_keeps_the_steps_before_a_breakdown(tmp_path):
    env = Slider(fails_at=30)
    with pytest.raises(RuntimeError):
        mg.collect(env, steps=100, out=tmp_path / "steps.csv")
    assert mg.read(tmp_path / "steps.csv").steps == env.taken > 25
    with pytest.raises(mg.InputError, match="already exists"):
        mg.collect(env, steps=100, out=tmp_path / "steps.csv")


BOX = spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Pendulm-v1", {}, "Did you mean 'Pendulum-v1'"),
        ("no_such_module:Env-v0", {}, "no_such_module"),
        (POINT, {"env_kwargs": {"friction": 2}}, "friction must lie between 0 and 1"),
        (POINT, {"env_kwargs": {"mass": 2}}, "mass"),
        (POINT, {"steps": -5}, "steps must be a whole number"),
        (POINT, {"method": "gradiant"}, "Did you mean 'gradient'"),
        (POINT, {"sead": 1}, "Did you mean 'seed'"),
        (Noise(spaces.Box(0, 255, (64, 64, 3), np.uint8), BOX), {}, "is an image"),
        (Noise(spaces.Text(5), BOX), {}, "Text.* is not supported"),
        (Noise(BOX, spaces.Box(-np.inf, np.inf, (1,))), {}, "unbounded"),
        (Noise(BOX, spaces.Dict(a=BOX)), {}, "action space Dict"),
        (observed(Slider(), lambda x: x * np.nan, 1), {}, r"NaN in its observation \(column s0\)"),
        (observed(Slider(), lambda x: x, 2), {}, "does not fit its space"),
        (
            gymnasium.wrappers.TransformReward(Slider(), lambda r: np.nan),
            {},
            "reward nan at step 1",
        ),
    ],
)
def test_bad_input_names_its_cause(env, options, message):
    with pytest.raises(mg.InputError, match=message):
        mg.train(env, **{"steps": 50, **options})


def test_a_constant_column_stays_constant_however_long_the_data():
    assert Scale.of(np.full((1_000_000, 2), 0.1)).unit.tolist() == [0, 0]


@pytest.mark.parametrize(
    "other", [Noise(spaces.Box(0, 1, (3,)), spaces.Discrete(2)), Noise(BOX, spaces.Box(0, 1, (2,)))]
)
def test_evaluate_refuses_an_environment_with_other_spaces(other):
    agent = mg.train(Noise(BOX, spaces.Discrete(2)), method="cem", steps=20)
    with pytest.raises(mg.InputError, match=r"reads 1 numbers \(s0\) and gives Discrete\(2\)"):
        mg.evaluate(agent, other)


def test_a_regulator_is_tested_in_an_environment_that_gives_its_set_point():
    agent = mg.control(
        mg.fit(mg.collect(Slider(), steps=200), updates=300), track=["s0"], updates=5
    )
    result = mg.evaluate(agent, observed(Slider(), lambda x: np.r_[x, 0.3], 2), episodes=2)
    np.testing.assert_allclose(result.data.states[result.data.last_rows, 0], 0.3, atol=0.05)


def test_a_dicts_columns_are_named_by_its_keys(tmp_path):
    observed = spaces.Dict(level=BOX, arm=spaces.Dict(joints=spaces.Box(0, 1, (2,))))
    agent = mg.train(Noise(observed, BOX), steps=50, width=4, out=tmp_path, valid={"level": (0, 1)})
    assert agent.data.signals.states == ("level", "arm_joints_0", "arm_joints_1")
    assert "<h3>arm_joints_1" in (tmp_path / "report.html").read_text()
    assert mg.collect(Noise(spaces.Dict(a0=BOX), BOX), steps=1).signals.states == ("s0",)
