import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from logged import closed_loop, lag, log, noise, rmse, steps

import modelgrad as mg
from modelgrad.analysis.accuracy import reward_pairs
from modelgrad.data.replay import Replay
from modelgrad.data.scaling import Scaling
from modelgrad.identification.informativity import under_feedback
from modelgrad.identification.levenberg_marquardt import usual_variance
from modelgrad.identification.sensitivity import Cell
from modelgrad.identification.shooting import Segments
from modelgrad.identification.subspace import Autoregression
from modelgrad.models.dynamics import Architecture
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.recurrent import Recurrent

QUICK = {"members": 2, "updates": 500}


def test_the_kernel_agrees_with_the_cell_and_with_autograd():
    random, delays = np.random.default_rng(0), (2, 0)
    columns = dict(zip("abuw", random.normal(size=(4, 40)), strict=True))
    data = log({n: columns[n] for n in "ab"}, {"u": columns["u"]}, {"w": columns["w"]})
    span, radians = np.array([[-0.8] * 7, [0.9] * 7]), np.array([[1.3], [0.0]])
    cell = Cell(
        np.zeros(30), np.array([0.3, 0.2, 0.5]), np.array([0.0, 1, 1]), radians, span, delays
    )
    cell = cell.widened(4, random).rubbing()
    cell.weights[:] = 0.4 * random.normal(size=len(cell.weights))
    cell.parts[2][:, :2] /= 10
    shape = Architecture("rnn", 1, 4, 10, 5, 1, depth=1, delays=delays, turning=[0], frictions=2)
    generator = torch.Generator()
    model = mg.Model(Ensemble(data, Recurrent(data.signals, shape, generator), generator))
    cell.write(model.ensemble.dynamics, 0)
    # The first two rows lack some of their history.
    replay, rows = Replay(data, model.scaling, np.zeros(40, int)), np.array([0, 2, 20])

    segments, window = Segments.at(replay, rows, delays, 3, 6, 6), replay.window(rows, 5, 6)
    errors = (model.ensemble.dynamics.free_run(window, 5) - window.states[6:]).transpose(0, 1)
    np.testing.assert_allclose(segments.errors(cell), errors.detach(), atol=1e-5)

    mix = random.normal(size=errors.shape)
    (errors * torch.tensor(mix)).sum().backward()
    dynamics, layers = model.ensemble.dynamics, model.ensemble.dynamics.cell
    first = torch.cat([layers.weights[0].grad[0], layers.biases[0].grad[0]])
    expected = [
        dynamics.gain.grad[0],
        torch.cat([dynamics.linear.grad[0], layers.biases[1].grad[0]]).T,
        torch.hstack([dynamics.friction[0].grad[0], first]),
        torch.cat([dynamics.friction[1].grad[0], layers.weights[1].grad[0]]).T,
    ]
    ((_, slopes),) = segments.slopes(cell)
    gradient = np.einsum("rts,rtsw->w", mix, slopes)
    np.testing.assert_allclose(gradient, np.concatenate(expected, axis=None), atol=5e-4)


def test_dead_time_sensor_noise_and_settling_time_are_found():
    inputs = steps(800, 0)
    data = log({"y": lag(inputs, delay=12) + noise(800, 0.03)}, {"u": inputs})
    model = mg.fit(data, **QUICK)
    assert model.kind == "rnn"
    assert model.architecture.delays == [12]
    assert model.ensemble.dynamics.noise * model.scaling.states.unit[0] == pytest.approx(
        0.03, rel=0.25
    )
    assert model.settling == pytest.approx(12 + np.log(0.05) / np.log(0.8), abs=3)
    other = steps(300, 1)
    assert rmse(model.simulate(lag(other, delay=12)[:30], other), lag(other, delay=12)) < 0.015


def test_a_hidden_state_behind_a_bend_is_learned():
    def rig(inputs):
        return lag(np.tanh(lag(inputs)), pole=0.6)

    inputs, other = steps(800, 0), steps(300, 1)
    model = mg.fit(log({"y": rig(inputs) + noise(800, 0.01)}, {"u": inputs}), members=2)
    linear = np.polyval(np.polyfit(lag(lag(other), 0.6), rig(other), 1), lag(lag(other), 0.6))
    assert rmse(model.simulate(rig(other)[:20], other), rig(other)) < rmse(linear, rig(other)) / 4


def test_an_integrator_holds_far_outside_the_log():
    inputs, other = steps(600, 0), steps(2000, 1) + 0.3
    level = np.cumsum(np.append(0, inputs[:-1])) + noise(600, 0.05)
    model = mg.fit(log({"y": level}, {"u": inputs}), **QUICK)
    real = 500 + np.cumsum(np.append(0, other[:-1]))
    assert rmse(model.simulate(real[:20], other), real) < 0.01 * np.ptp(real)


def test_an_unstable_rig_is_found_from_a_closed_loop_log():
    model = mg.fit(closed_loop(steps(800, 0), 1.1, 0.2, proportional=2), **QUICK)
    assert abs(np.linalg.eigvals(model.linearize().A)).max() == pytest.approx(1.1, abs=0.02)
    assert model.trust.verdict != "unusable"
    assert np.isfinite(model.simulate([0.1], np.zeros(3000))).all()


def test_an_angle_that_goes_round_is_predicted_on_any_turn():
    def rig(inputs):
        angles = np.zeros(len(inputs))
        for row in range(1, len(inputs)):
            angles[row] = angles[row - 1] + 0.5 * inputs[row - 1] - 0.1 * np.sin(angles[row - 1])
        return angles

    inputs, other = steps(600, 0), steps(40, 1)
    wrapped = rig(inputs) % (2 * np.pi)
    model = mg.fit(log({"th": wrapped}, {"u": inputs}, angles="th=rad"), **QUICK)
    far = rig(other) + 2000 * np.pi
    assert rmse(model.simulate(far[:5], other), far) < 0.01


def test_a_log_that_needs_no_memory_gets_an_mlp():
    inputs = steps(200, 0)
    assert mg.fit(log({"y": lag(inputs)}, {"u": inputs}), **QUICK).kind == "mlp"


@pytest.mark.parametrize("kind", ["mlp", "rnn", "open-loop"])
def test_the_settings_are_kept(kind):
    inputs = steps(200, 0)
    model = mg.fit(
        log({"y": lag(inputs)}, {"u": inputs}), kind=kind, members=3, width=6, updates=60
    )
    assert (model.kind, model.architecture.members, model.architecture.width) == (kind, 3, 6)
    assert rmse(model.simulate([0.0], inputs), lag(inputs)) < 0.01


def test_a_cell_too_wide_for_gauss_newton_is_no_worse_for_it():
    inputs = steps(200, 0)
    model = mg.fit(log({"y": lag(inputs)}, {"u": inputs}), members=2, width=512, updates=10)
    assert rmse(model.simulate([0.0], inputs), lag(inputs)) < 0.01


def test_one_seed_gives_one_model():
    inputs = steps(150, 0)
    data = log({"y": np.tanh(lag(inputs)) + noise(150, 0.01)}, {"u": inputs})
    first, second = (mg.fit(data, members=2, updates=200).simulate([0], inputs) for _ in range(2))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("rows_in_episode", [2, 5, 21])
def test_the_shortest_logs_and_episodes_can_be_fitted(rows_in_episode, tmp_path):
    rows = {2: 60, 5: 60, 21: 21}[rows_in_episode]
    inputs = noise(rows, 1)
    columns = {"y": lag(inputs), "u": inputs, "run": np.arange(rows) // rows_in_episode}
    np.savez(tmp_path / "log.npz", **columns)
    model = mg.fit(
        mg.read(tmp_path / "log.npz", states="y", actions="u", episode="run"), updates=60
    )
    assert model.simulate([1.0], [1.0, 0.0])[1, 0] == pytest.approx(1.2, abs=0.02)
    assert model.trust.tried_for >= 1


def test_a_reward_column_is_learned_too(tmp_path):
    inputs = steps(300, 0)
    np.savez(tmp_path / "log.npz", y=lag(inputs), u=inputs, r=-(lag(inputs) ** 2))
    data = mg.read(tmp_path / "log.npz", states="y", actions="u", reward="r")
    real, predicted = reward_pairs(mg.fit(data, members=2, updates=300).ensemble)
    assert rmse(predicted, real) < 0.2 * real.std()


def test_the_observers_predictions_are_free_runs_of_one_step():
    data, random = log({"y": noise(40, 1)}, {"u": noise(40, 1, 1)}), np.random.default_rng(0)
    replay = Replay(data, Scaling.of(data), np.zeros(40, int))
    cell = Autoregression(replay, np.zeros((1, 0)), (2,), 3).cell(1).widened(2, random)
    cell.weights[:] += 0.1 * random.normal(size=len(cell.weights))
    along, one = (
        Segments.observed(replay, (2,), 5, 100),
        Segments.at(replay, np.array([9]), (2,), 9, 1, 1),
    )
    assert along.errors(cell)[0, 4] == pytest.approx(one.errors(cell)[0, 0])
    np.testing.assert_allclose(*(next(s.slopes(cell))[1][0, k] for s, k in ((along, 4), (one, 0))))


def test_feedback_against_a_drifting_load_does_not_hide_the_gain():
    """A fit to free runs gives about half of this gain."""
    loads, state, total, rows = noise(2400, 0.1, 3).cumsum(), 0.0, 0.0, []
    for load, sensor, set_point in zip(
        loads, noise(2400, 0.1), np.repeat([0, 3, -2, 1, -1, 2], 400), strict=True
    ):
        total += 0.1 * (error := set_point - state - sensor)
        rows.append((state + sensor, total + error))
        state += (total + error + load - state) / 10
    model = mg.fit(log(*({name: np.array(rows)[:, k]} for k, name in enumerate("yu"))), **QUICK)
    (gain,) = model.trust.responses.gains
    assert gain.value == pytest.approx(1, abs=0.15) and 0.01 < gain.margin < 0.4
    assert max(model.architecture.drift) > 0


def test_the_rows_behind_the_verdict_do_not_reach_the_member_that_predicts_them():
    inputs = steps(800, 0)
    reserved = np.arange(800) // 99 % 4 == 1
    model = mg.fit(
        log({"y": lag(inputs * (1 + 0.1 * reserved))}, {"u": inputs}), kind="mlp", **QUICK
    )
    assert (model.ensemble.holders() == np.where(reserved, 0, -1)).all()
    unseen, seen = (model.linearize(member=each).B[0, 0] for each in (0, 1))
    assert unseen == pytest.approx(0.4, rel=0.005) and seen > 0.402


def test_models_too_large_to_refine_still_differ():
    inputs = steps(400, 0)
    states = {f"y{k}": lag(inputs, pole=0.5 + k / 60) + noise(400, 0.05, k) for k in range(22)}
    trust = mg.fit(log(states, {"u": inputs}), members=2, updates=3, kind="mlp").trust
    assert all(gain.margin > 0 for gain in trust.responses.gains)


def test_dry_friction_is_found_and_holds_under_a_weaker_push():
    def rig(inputs):
        speed, places = 0.0, [0.0]
        for push in inputs[:-1]:
            speed += 0.05 * (push - speed - 0.3 * np.tanh(20 * speed))
            places.append(places[-1] + speed)
        return np.array(places)

    inputs, other = steps(1000, 0, 60), 0.5 * steps(400, 1, 60)
    model = mg.fit(log({"y": rig(inputs) + noise(1000, 0.005)}, {"u": inputs}), members=2)
    assert rmse(model.simulate(rig(other)[:20], other), rig(other)) < 0.03 * np.ptp(rig(other))


def test_changing_a_cells_form_keeps_what_it_predicts():
    inputs = steps(300, 0)
    data = log({"y": lag(inputs).cumsum()}, {"u": inputs})
    replay = Replay(data, Scaling.of(data), np.zeros(300, int))
    cell = Autoregression(replay, np.zeros((1, 0)), (0,), 4).cell(1)
    segments = Segments.observed(replay, (0,), 20, 1000)
    sheared = replace(cell.integrating(0), reads=cell.reads)
    assert abs(sheared.parts[1][1, 0]) < 1e-4 < abs(cell.parts[1][1, 0])
    for other in (cell.loaded(0, 100), cell.loaded(0, 100).unloaded(), cell.rubbing(), sheared):
        np.testing.assert_allclose(
            segments.errors(other)[:, 60:], segments.errors(cell)[:, 60:], atol=1e-6
        )


def test_a_few_wild_errors_hardly_change_the_usual_variance():
    errors = np.random.default_rng(0).normal(0, 0.1, (5000, 1))
    assert usual_variance(errors**2) == pytest.approx(0.01, rel=0.05)
    errors[::100] *= 100
    assert usual_variance(errors**2) == pytest.approx(0.01, rel=0.15)


def test_a_smooth_test_signal_is_not_taken_for_feedback():
    times, phases = np.arange(1000)[:, None], np.random.default_rng(0).uniform(0, 7, 14)
    inputs = np.sin(times * np.arange(1, 15) * 0.0123 + phases).sum(1).round(4)
    data = log({"y": lag(lag(inputs, 0.95), 0.9) + noise(1000, 0.001)}, {"u": inputs})
    assert not under_feedback(data, Scaling.of(data))


def test_the_first_guess_for_many_states_needs_little_memory():
    states = np.random.default_rng(0).normal(size=(400, 151)).cumsum(0)
    data = mg.read(pd.DataFrame(states), states=[*range(150)], actions=[150])
    replay = Replay(data, Scaling.of(data), np.full(400, -1))
    guess = Autoregression(replay, np.zeros((150, 0)), (0,), 1)
    tracemalloc.start()
    cell, peak = guess.cell(75), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(cell.stride) == 225 and peak < 100e6


@pytest.mark.parametrize("core", [4, 5, 9])
def test_the_kernels_derivatives_are_those_of_its_runs_at_any_order(core):
    random, span = np.random.default_rng(core), np.array([[-9.0], [9.0]]).repeat(core + 1, 1)
    weights, direction = 0.2 * random.normal(size=(2, core * (core + 4)))
    cell = Cell(
        weights, random.uniform(0.1, 0.5, core), np.ones(core), np.zeros((2, 0)), span, (0,)
    )
    given = random.normal(size=(2, 6, 2)), random.normal(size=(2, 9, 1)), np.array([0, 3])
    times, slopes = np.arange(-2, 4), np.empty((2, 6, 2, len(weights)))
    cell.run(*given, times, slopes)
    up, down = (
        replace(cell, weights=weights + step * direction).run(*given, times)
        for step in (1e-6, -1e-6)
    )
    np.testing.assert_allclose(slopes @ direction, (up - down) / 2e-6, atol=1e-7)
