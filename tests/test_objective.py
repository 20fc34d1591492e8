"""The settings of learning, and the changes to a user's objective."""

import numpy as np
import pytest
import torch
from made_up import Slider

import modelgrad as mg
from modelgrad.controllers.shaping import Curiosity, GoalPull, Hazard
from modelgrad.controllers.world import Rollout
from modelgrad.report import overview
from modelgrad.results import evidence_of


@pytest.fixture(scope="module")
def sparse():
    data = mg.collect("modelgrad/PointMass-v0", steps=3000, env_kwargs={"sparse": True, "d": 1})
    return mg.fit(data, updates=100, kind="mlp")


def rollout(*states):
    seen = torch.tensor([states, states])
    return Rollout(seen, seen, torch.zeros(1, len(states), 1), seen[:1])


def test_the_goal_pulls_and_outlasts_an_end_by_the_discount(sparse):
    pull, zeros = GoalPull(sparse.ensemble.dynamics, 0.995), torch.zeros(1, 2, 1)
    pull.take(sparse.ensemble.replay(), 0.0)
    places = rollout(*sparse.scaling.states.standardize(np.array([[0.5, 0], [-3, 0]])).tolist())
    going_on, ended = (pull(zeros, zeros + continues, places)[0] for continues in (1, 0))
    assert pull.active and going_on[0, 0] > 0 > going_on[0, 1]
    torch.testing.assert_close(ended, 201 * going_on)


def test_the_hazard_grows_away_from_the_data_where_only_survival_pays(sparse):
    hazard, ones = Hazard(), torch.ones(1, 2, 1)
    hazard.take(sparse.ensemble.replay(), -1.0)
    assert not hazard.active
    hazard.take(mg.fit(mg.collect("CartPole-v1", steps=100), updates=3).ensemble.replay(), -1.0)
    continues = hazard(ones, ones, rollout([0.0, 0], [10.0, 10]))[1]
    assert hazard.active and continues.ravel().tolist() == pytest.approx([1, 1 / 1.6])


def test_curiosity_pays_more_far_from_the_data(sparse):
    zeros = torch.zeros(1, 2, 1)
    rewards, continues = Curiosity(sparse.ensemble.dynamics)(
        zeros, zeros, rollout([0.0, 0], [30.0, 30])
    )
    assert rewards.ravel().tolist() == pytest.approx([-1, 1], abs=1e-3) and continues.all()


@pytest.mark.parametrize(
    ("env", "name"), [("CartPole-v1", "Hazard"), ("MountainCarContinuous-v0", "Curiosity")]
)
def test_the_report_names_the_shaping_and_the_plain_method_has_none(env, name):
    shaped, plain = (mg.train(env, steps=100, width=8, critic=each) for each in (True, False))
    assert [row[0] for row in overview.shaping(evidence_of(shaped)).table.rows] == [name]
    assert overview.shaping(evidence_of(plain)) is None


def test_mpc_plans_on_what_its_critic_learned(sparse):
    planner = mg.control(sparse, method="mpc", discount=0.9, updates=2).controller
    assert planner.world.objective.active == ["GoalPull"]
    assert (
        planner.discount
        == planner.critic.discount
        == planner.world.objective.shaping[0].discount
        == 0.9
    )


def test_width_changes_no_other_setting_and_the_recipe_is_saved(tmp_path):
    mg.train(Slider(), steps=20, width=72, out=tmp_path)
    agent = mg.load(tmp_path)
    assert [agent.settings[n] for n in ("discount", "learning_rate", "entropy")] == [
        0.98,
        3e-3,
        0.022,
    ]
    assert agent.critic.discount == 0.98 and agent.recipe["policy"]["trace"] == 0.95


class Savings(Slider):
    """Spending pays 1 now, and saving pays 3 a step later."""

    def step(self, action):
        reward, self.x, self.steps = 3 * self.x[0] - action[0], action.copy(), self.steps + 1
        return self.x, float(reward), False, self.steps == 10, {}


@pytest.mark.parametrize("critic", [True, False])
@pytest.mark.parametrize(("discount", "sign"), [(0.1, -1), (0.9, 1)])
def test_the_discount_decides_whether_waiting_pays(critic, discount, sign):
    model = mg.fit(mg.collect(Savings(), steps=200), kind="mlp", width=8, updates=400)
    agent = mg.control(model, discount=discount, critic=critic, updates=300)
    assert sign * agent.predict([0.0])[0] > 0.5


def test_the_rate_the_entropy_and_the_exploration_take_effect():
    usual, slow, vague, calm = (
        mg.train(Slider(), steps=100, width=8, **given)
        for given in ({}, {"learning_rate": 1e-8}, {"entropy": 10}, {"exploration": 0.1})
    )
    push = [abs(each.predict([0.8])[0]) for each in (usual, slow, vague)]
    assert push[0] > 0.5 and push[1] < 0.1 and push[2] < push[0] - 0.1
    assert abs(calm.data.actions[:50]).max() <= 0.1 < 0.8 < abs(usual.data.actions[:50]).max()
    assert calm.data.actions[-30:].std() < usual.data.actions[-30:].std()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"discount": 1}, "from 0.01 to 0.9999"),
        ({"learning_rate": float("nan")}, "learning_rate must be a number"),
        ({"exploration": "high"}, "exploration must be a number"),
        ({"method": "cem", "entropy": 0.1}, "no effect on the method 'cem'"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises(mg.InputError, match=message):
        mg.train(Slider(), steps=50, **options)
