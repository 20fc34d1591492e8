"""The settings of learning, and the changes to a user's objective."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from made_up import Slider

import modelgrad as mg
from modelgrad.controllers.shaping import Curiosity, Hazard
from modelgrad.controllers.world import Rollout, promising_rows
from modelgrad.report import overview
from modelgrad.results import evidence_of


@pytest.fixture(scope="module")
def sparse():
    data = mg.collect("modelgrad/PointMass-v0", steps=3000, env_kwargs={"sparse": True, "d": 1})
    return mg.fit(data, updates=100, kind="mlp")


def rollout(*states):
    seen = torch.tensor([states, states])
    return Rollout(seen, seen, torch.zeros(1, len(states), 1), seen[:1], seen[0, :, :0])


def test_the_hazard_begins_at_the_edge_of_the_data_and_grows_with_the_models_error(sparse):
    def continues(model):
        hazard, ones = Hazard(model.dynamics), torch.ones(1, 3, 1)
        hazard.take(model.replay(), 0.0)
        return hazard(ones, ones, rollout([0.0, 0], [5.0, 5], [20.0, 20]))[1].ravel()

    fitted, spoilt = sparse.ensemble, sparse.ensemble.snapshot()
    spoilt.dynamics.network.biases[-1].data += 1
    assert 1 == continues(fitted)[0] > continues(fitted)[1] > continues(fitted)[2]
    assert 1 - continues(spoilt)[1] > 5 * (1 - continues(fitted)[1])


def test_rollouts_start_ahead_of_a_rare_reward(sparse):
    rewards = np.zeros(len(sparse.data.states))
    rewards[peak := sparse.data.step_rows[1510]] = 1
    rows = promising_rows(replace(sparse.data, rewards=rewards))
    assert rows.max() == peak and 5 <= peak - np.median(rows) <= 8
    assert not len(promising_rows(replace(sparse.data, rewards=0 * rewards)))


def test_curiosity_pays_more_far_from_the_data(sparse):
    zeros = torch.zeros(1, 2, 1)
    rewards, continues = Curiosity(sparse.ensemble.dynamics)(
        zeros, zeros, rollout([0.0, 0], [30.0, 30])
    )
    assert rewards.ravel().tolist() == pytest.approx([-1, 1], abs=1e-3) and continues.all()


@pytest.mark.parametrize(
    ("env", "names"),
    [("CartPole-v1", ["Hazard"]), ("MountainCarContinuous-v0", ["Hazard", "Curiosity"])],
)
def test_the_report_names_the_shaping_and_the_plain_method_has_none(env, names):
    shaped, plain = (mg.train(env, steps=100, width=8, critic=each) for each in (True, False))
    assert [row[0] for row in overview.shaping(evidence_of(shaped)).table.rows] == names
    assert overview.shaping(evidence_of(plain)) is None


def test_mpc_plans_on_what_its_critic_learned(sparse):
    planner = mg.control(sparse, method="mpc", discount=0.9, updates=2).controller
    assert planner.world.objective.active == ["Hazard"]
    assert planner.discount == planner.critic.discount == 0.9


def test_width_changes_no_other_setting_and_the_recipe_is_saved(tmp_path):
    mg.train(Slider(), steps=20, width=72, out=tmp_path)
    agent = mg.load(tmp_path)
    assert [agent.settings[n] for n in ("learning_rate", "entropy")] == [
        3e-3,
        0.022,
    ]
    assert agent.critic.discount == 0.98
    assert agent.recipe["policy"]["rollouts"] == [[16, 32, 0.95], [8, 64, 0.85]]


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
    assert abs(usual.predict([0.8])[0]) > 0.5 and abs(slow.predict([0.8])[0]) < 0.1
    spreads = [a.policy.head.spread(a.policy.network(torch.zeros(1, 1))) for a in (usual, vague)]
    assert spreads[1] > spreads[0] + 0.1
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
