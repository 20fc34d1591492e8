"""The rollout, the returns and each method's core, against answers worked out another way."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tasks import Answer, Treadmill

import modelgrad as mg
from modelgrad.analysis.forecast import imagined_returns
from modelgrad.compute.optimizer import Adam
from modelgrad.compute.runtime import Random
from modelgrad.controllers import cem
from modelgrad.controllers.critic import Critic
from modelgrad.controllers.gradient import Gradient, Hyperparameters
from modelgrad.controllers.heads import BoxHead, ChoiceHead
from modelgrad.controllers.objective import Return
from modelgrad.controllers.policy import NetworkPolicy
from modelgrad.controllers.reinforce import surrogate
from modelgrad.controllers.returns import lambda_returns, total_reward
from modelgrad.controllers.world import Scenario, World, imagine
from modelgrad.data.signals import Signals
from modelgrad.envs.interface import Interface
from modelgrad.models.fitting import Fitter

POINT = "modelgrad/PointMass-v0"


@pytest.fixture(scope="module")
def data():
    return mg.collect(POINT, steps=300)


def test_lambda_returns_worked_by_hand():
    rewards, discounts, values = torch.tensor([[1.0, 2, 3], [0.5, 0.5, 0.25], [10, 20, 40]])
    # 3 + 40 / 4 = 13; 2 + (20 + 13) / 4 = 10.25; 1 + (10 + 10.25) / 4 = 6.0625
    assert lambda_returns(rewards, discounts, values, 0.5).tolist() == [6.0625, 10.25, 13]
    assert lambda_returns(rewards, discounts, values, 0.0).tolist() == [6, 12, 13]


def test_no_reward_counts_after_an_imagined_end():
    rewards, continues = torch.tensor([[1.0, 2, 4, 100], [1, 0.5, 0, 1]])
    assert total_reward(rewards, continues, torch.tensor(0.0)) == 1 + 2 + 4 / 2
    assert lambda_returns(rewards, continues, torch.full((4,), 99.0), 1.0)[0] == 5


@pytest.mark.parametrize(("ends", "expected"), [(False, 12), (True, 5)])
def test_imagination_goes_on_past_a_time_limit_and_stops_at_an_end(ends, expected):
    model = mg.fit(mg.collect(Treadmill(ends), steps=200), updates=400)
    policy = NetworkPolicy(model.signals, torch.Generator(), [4])
    imagined = imagined_returns(
        model.ensemble, policy, model.ensemble.replay(), np.array([0]), 12, explore=False
    )
    assert imagined == pytest.approx([expected], abs=0.1)


@pytest.mark.parametrize("kind", ["mlp", "rnn", "open-loop"])
def test_the_rollouts_gradient_matches_finite_differences(data, kind):
    model, random = mg.fit(data, kind=kind, updates=50), Random(0)
    model.ensemble.double()
    policy = NetworkPolicy(model.signals, random.weights, [8], model.architecture.history).double()
    world = World(model.ensemble, model.ensemble.replay(), Return(model.ensemble))
    past, inputs = next(world.scenarios(1, 8, 6, policy.history, random))
    scenario, noise = Scenario(past.double(), 0 * inputs.double()), random.normal(6, 8, 2).double()

    def imagined():
        rollout = imagine(world, policy, scenario, noise)
        return total_reward(*world.objective(rollout, scenario), world.objective.forfeit).mean()

    for weight in policy.parameters():
        (gradient,) = torch.autograd.grad(imagined(), weight)
        direction = random.normal(*weight.shape).double()
        weight.data += 1e-6 * direction
        above = imagined()
        weight.data -= 2e-6 * direction
        slope = (above - imagined()).item() / 2e-6
        assert abs(slope) > 1e-6
        assert (gradient * direction).sum().item() == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize("method", ["gradient", "mpc", "cem", "reinforce"])
def test_control_leaves_the_model_as_it_was(data, method):
    model = mg.fit(data, updates=50)
    before = {name: weight.clone() for name, weight in model.ensemble.state_dict().items()}
    agent = mg.control(model, method=method, updates=5)
    torch.testing.assert_close(agent.model.ensemble.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("baseline", [False, True])
def test_reinforce_averages_to_the_exact_gradient(baseline):
    """Two steps of two actions, where the second state is the first action; pairs of episodes."""
    logits = torch.tensor([[0.3, -0.2], [1.0, 0.0], [-0.5, 0.4]], requires_grad=True)
    head, pay = ChoiceHead([2]), torch.tensor([[1.0, 0], [0, 3], [2, -1]])

    def episode(first, second):
        states, actions = [0, 1 + first], torch.tensor([first, second])
        noise = (20.0 * actions - 10)[:, None].expand(2, 2)  # far enough out to force each action
        chance = logits.softmax(1)[states, actions].prod()
        return chance, head.log_probability(logits[states], noise)[:, 0], pay[states, actions]

    episodes = [episode(*actions) for actions in itertools.product((0, 1), repeat=2)]
    expected = sum(chance * rewards.sum() for chance, _, rewards in episodes)
    averaged = sum(
        (a[0] * b[0]).detach()
        * surrogate(torch.stack([a[1], b[1]], 1), torch.stack([a[2], b[2]], 1), baseline)
        for a, b in itertools.product(episodes, repeat=2)
    )
    exact, estimate = (
        torch.autograd.grad(x, logits, retain_graph=True) for x in (expected, averaged)
    )
    torch.testing.assert_close(estimate, exact)


def test_the_gaussians_score_is_that_of_the_normal_distribution():
    head, outputs = BoxHead(1), torch.tensor([0.3, -1.0], requires_grad=True)
    mean, log_spread = head._gaussian(outputs)
    normal = torch.distributions.Normal(mean, log_spread.exp())
    theirs = normal.log_prob((mean + 0.7 * log_spread.exp()).detach())
    ours = head.log_probability(outputs, torch.tensor([0.7]))
    torch.testing.assert_close(*(torch.autograd.grad(x, outputs) for x in (ours, theirs)))


def test_a_linear_softmax_policy_learns_two_answers_from_reward_alone():
    random, questions = Random(0), torch.eye(2).repeat(8, 1)
    signals = Signals.of(Interface(Answer.observation_space, spaces.Discrete(2)))
    policy = NetworkPolicy(signals, random.weights, hidden=[])
    optimizer = Adam(policy.parameters())
    for _ in range(100):
        noise = random.normal(16, 2)
        action, _, outputs = policy(questions, questions[:, :0], noise)
        reward = (action.argmax(1) == questions.argmax(1)).float()
        chosen = policy.head.log_probability(outputs, noise)
        optimizer.descend(-surrogate(chosen.T, reward[None], baseline=False), 0.1)
    assert (policy.network(torch.eye(2)).softmax(1).diag() > 0.95).all()


def test_cem_finds_a_known_optimum_beside_a_region_of_nan():
    random, best = Random(0), torch.tensor([1.0, -2.0, 0.5])
    mean, variance = torch.zeros(3), torch.full((3,), 4.0)
    for _ in range(30):
        draws = mean + variance.sqrt() * random.normal(200, 3)
        scores = -(draws - best).square().sum(1) - 100
        mean, variance = cem.refit(draws, scores.masked_fill(draws[:, 0] < -1, torch.nan))
    torch.testing.assert_close(mean, best, atol=0.02, rtol=0)


def test_a_nan_score_ranks_last():
    assert cem.ranking(torch.tensor([torch.nan, -1e30, -5.0])).tolist() == [2, 1, 0]


def test_a_critic_cannot_promise_more_than_the_rewards_allow():
    critic = Critic(torch.Generator(), 1, 8, discount=0.9)
    critic.slow.biases[-1].data += 1e6
    critic.allow(torch.tensor([-1.0, 2.0, torch.nan]))
    assert critic(torch.zeros(1, 1, 1)).item() == pytest.approx(20)


def test_a_model_that_explodes_gives_no_nan_to_the_policy(data):
    model = mg.fit(data, updates=50)
    model.ensemble.dynamics.network.linear.data *= 1e6
    agent = mg.control(model, updates=30)
    assert np.isfinite(agent.predict(data.states)[0]).all()


def test_a_diverging_fit_is_rolled_back(data):
    model = mg.fit(data, updates=50)
    before = model.ensemble.dynamics.network.linear.clone()
    Fitter(model.ensemble, Random(0), model.metrics, rate=1e3).learn(30)
    assert torch.equal(model.ensemble.dynamics.network.linear, before)


def test_a_diverging_policy_is_rolled_back(data):
    agent = mg.control(mg.fit(data, updates=500), critic=False, updates=100)
    before = agent.policy.network.weights[0].clone()
    world = World(agent.model.ensemble, agent.model.ensemble.replay(), Return(agent.model.ensemble))
    Gradient(world, agent.policy, None, Hyperparameters(50, 32, 1e3, None), Random(0)).learn(40)
    assert torch.equal(agent.policy.network.weights[0], before)


def test_a_wrong_shape_fails_in_the_tests():
    with pytest.raises(TypeError, match="next_values"):
        lambda_returns(torch.ones(3, 2), torch.ones(3, 2), torch.ones(3, 1), 0.5)
