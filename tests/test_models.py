import numpy as np
import pytest
import torch
from logged import lag, log, noise, rmse, steps

import modelgrad as mg
from modelgrad.compute.runtime import Random
from modelgrad.models.responses import settling_time
from modelgrad.models.selection import architecture_for, new_fitter
from modelgrad.settings import ModelSettings


def temperature(heater, outside):
    return 20 + lag(heater - 50, 0.9, 0.3) + lag(outside - 10, 0.9, 1.0)


@pytest.fixture(scope="module")
def room():
    heater, outside = 50 + 40 * steps(400, 0), 10 + 5 * steps(400, 1)
    data = log({"T": temperature(heater, outside)}, {"heater": heater}, {"outside": outside})
    return mg.fit(data, members=2, updates=200)


@pytest.fixture(scope="module")
def point_mass():
    return mg.collect("modelgrad/PointMass-v0", steps=300)


@pytest.mark.parametrize("given", [1, 7, 600])
def test_simulate_returns_the_given_rows_and_then_predicts(room, given):
    heater, outside = 50 + 40 * steps(600, 2), 10 + 5 * steps(600, 3)
    real = temperature(heater, outside)[:, None]
    predicted = room.simulate(real[:given], heater[:, None], outside[:, None])
    np.testing.assert_array_equal(predicted[:given], real[:given])
    np.testing.assert_allclose(predicted, real, atol=0.01)


def test_an_action_first_shows_in_the_next_row(room):
    predicted = room.simulate([20], [50, 50, 60, 50], [10] * 4)
    np.testing.assert_allclose(predicted[:, 0], [20, 20, 20, 20.3], atol=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([20], [50, 50]), "needs disturbances: outside"),
        (([20], [50, 50], [10]), "disturbances has 1 rows, but actions has 2"),
        (([20, 20, 20], [50, 50], [10, 10]), "first_states has 3 rows"),
        (([], [50], [10]), "at least one state"),
        (([[20, 1]], [50], [10]), r"first_states must have the shape \(rows, 1\)"),
        (([20], [50, np.nan], [10, 10]), "actions holds nan in row 1 of 'heater'"),
        (([20], ["hot"], [10]), "actions must be a table of numbers"),
    ],
)
def test_simulate_names_what_is_wrong(room, arguments, message):
    with pytest.raises(mg.InputError, match=message):
        room.simulate(*arguments)


@pytest.mark.parametrize("kind", ["mlp", "rnn", "open-loop"])
def test_every_kind_simulates_an_environment_and_stays_finite(point_mass, kind):
    model = mg.fit(point_mass, kind=kind, members=2, width=16, updates=30)
    states, actions = point_mass.states[:10], point_mass.actions[:10]
    assert rmse(model.simulate(states[:1], actions), states) < 0.1
    assert np.isfinite(model.simulate(states[:3], np.full((500, 2), 1e30))).all()
    assert model.linearize().B.shape == (model.ensemble.dynamics.carry_size, 2)


@pytest.mark.parametrize(("kind", "reads_history"), [("open-loop", False), ("rnn", True)])
def test_open_loop_reads_no_state_but_its_first(point_mass, kind, reads_history):
    model = new_fitter(
        point_mass, architecture_for(point_mass, kind, ModelSettings()), Random(0)
    ).model
    window = model.replay().window(np.full(4, 20), 4, 10)
    changed = window.states + 1
    changed[4] = window.states[4]
    runs = [model.dynamics.free_run(w, 4) for w in (window, window._replace(states=changed))]
    assert torch.equal(*runs) != reads_history


def test_rows_before_an_episode_do_not_reach_the_carry(point_mass):
    model = new_fitter(
        point_mass, architecture_for(point_mass, "rnn", ModelSettings()), Random(0)
    ).model
    past = model.replay().window(np.full(4, 2), 4, 0)
    garbled = past._replace(states=past.states + 9 * (1 - past.valid))
    assert torch.equal(model.dynamics.start(past), model.dynamics.start(garbled))


def test_linearize_is_in_the_users_units(room):
    a, b, c, d = room.linearize(states={"T": 25}, actions=[60])
    np.testing.assert_allclose(a, [[0.9]], atol=1e-3)
    np.testing.assert_allclose(b, [[0.03, 0.1]], atol=1e-3)
    assert (c.tolist(), d.tolist()) == ([[1]], [[0, 0]])


def test_linearize_holds_the_dead_time():
    inputs = steps(400, 0)
    data = log({"y": lag(inputs, delay=6) + noise(400, 0.005)}, {"u": inputs})
    a, b, c, _ = mg.fit(data, members=2, updates=300).linearize()
    pulse = [(c @ np.linalg.matrix_power(a, row) @ b).item() for row in range(9)]
    np.testing.assert_allclose(pulse, [0] * 6 + [0.4, 0.32, 0.256], atol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"states": {"t": 1}}, "Did you mean 'T'"),
        ({"actions": [1, 2]}, "one finite number for each"),
        ({"member": 2}, "from 0 to 1"),
    ],
)
def test_linearize_names_what_is_wrong(room, options, message):
    with pytest.raises(mg.InputError, match=message):
        room.linearize(**options)


def test_a_settling_time_is_the_first_row_that_stays_within_the_band():
    errors = np.array([[1, 0, 0], [0, 0, 0], [-0.2, 0, 0], [0.1, 0, np.nan]])
    assert settling_time(errors, 0.1).tolist() == [3, 0, 4]
