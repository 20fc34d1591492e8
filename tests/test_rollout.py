import numpy as np
import pytest
import torch
from made_up import Slider, heater_log

import modelgrad as mg


@pytest.fixture(scope="module")
def heater():
    return mg.fit(heater_log(), width=4, members=2, updates=50)


def test_states_and_gradients_are_the_rigs(heater):
    first = torch.tensor([[30.0], [50.0], [40.0]], dtype=torch.float64, requires_grad=True)
    power = torch.full((3, 5, 1), 60.0, dtype=torch.float64, requires_grad=True)
    states, rewards = heater.rollout(first, power, torch.full((3, 5, 1), 20.0))
    assert (states.shape, rewards.shape, states.dtype) == ((2, 3, 5, 1), (2, 3, 5), torch.float64)
    expected = 50 + (first.detach() - 50) * 0.9 ** torch.arange(1, 6)
    np.testing.assert_allclose(states.detach()[..., 0], expected.expand(2, -1, -1), atol=0.1)

    states[:, 0, -1].mean().backward()
    np.testing.assert_allclose(power.grad[0, :, 0], 0.05 * 0.9 ** np.arange(5)[::-1], rtol=0.03)
    assert first.grad[:, 0].tolist() == pytest.approx([0.9**5, 0, 0], rel=0.03)
    assert all(each.grad is None for each in heater.ensemble.parameters())


def test_with_a_history_it_is_what_simulate_gives(heater):
    data = heater.data
    parts = data.states[:12], data.actions[:40], data.disturbances[:40]
    states = heater.rollout(*(each[None] for each in parts)).states
    np.testing.assert_allclose(states.mean(0)[0, :-1], heater.simulate(*parts)[12:], atol=1e-3)


def test_actions_can_be_optimised_through_the_rewards():
    model = mg.fit(mg.collect(Slider(), steps=300), kind="mlp", width=16, updates=500)
    plan = torch.zeros(1, 5, 1, requires_grad=True)
    optimizer = torch.optim.Adam([plan], 0.1)
    for _ in range(60):
        optimizer.zero_grad()
        states, rewards = model.rollout([[0.6]], plan.tanh())
        (-rewards.mean()).backward()
        optimizer.step()
    assert plan[0, 0] < -1 and abs(states[:, 0, -1]).max() < 0.1


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 1), (2, 5, 1)], "needs disturbances"),
        ([(2, 3), (2, 5, 1), (2, 5, 1)], r"first_states must have the shape.*'T'"),
        ([(2, 1), (5, 1), (2, 5, 1)], r"actions must have the shape \(batch, time, 1\)"),
        ([(3, 1), (2, 5, 1), (2, 5, 1)], "one size of batch"),
    ],
)
def test_a_wrong_shape_is_named(heater, shapes, message):
    with pytest.raises(mg.InputError, match=message):
        heater.rollout(*map(torch.zeros, shapes))
