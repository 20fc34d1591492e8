import shlex
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from logged import closed_loop, lag, log, noise, steps

import modelgrad as mg
from modelgrad.analysis.verdict import correlated_errors, judge
from modelgrad.cli.commands import main
from modelgrad.data.scaling import Scaling
from modelgrad.identification.informativity import dependent_actions, twin_actions, under_feedback

QUICK = {"updates": 300}
SINES = np.sin(np.arange(800) / 9) + np.sin(np.arange(800) / 23)


def test_a_rich_log_is_good_and_its_gain_is_right(tmp_path):
    inputs = 10 * steps(600, 0)
    model = mg.fit(log({"y": lag(inputs, gain=-3) + noise(600, 0.1)}, {"u": inputs}), **QUICK)
    trust = model.trust
    (gain,) = trust.responses.gains
    assert (trust.verdict, trust.holds_for, trust.experiment) == ("good", trust.tried_for, "")
    assert (gain.name, gain.settles) == ("u->y", True)
    assert gain.value == pytest.approx(-3, rel=0.01)
    assert trust.responses.members[:, 1, 0, 0] == pytest.approx(-0.6, rel=0.05)
    assert trust.covered["u"] == (inputs.min(), inputs.max())
    model.save(tmp_path / "run")
    assert "What each input does" in (tmp_path / "run/report.html").read_text()
    assert mg.load(tmp_path / "run").trust.responses.gains == (gain,)


def test_a_gain_that_the_log_hardly_shows_is_named():
    first = steps(400, 0)
    second = first + 0.02 * steps(400, 1)
    data = log({"y": lag(first) + noise(400, 0.3)}, {"a": first, "b": second})
    trust = mg.fit(data, **QUICK).trust
    assert trust.verdict == "caution"
    assert any("from b to y is uncertain" in reason for reason in trust.reasons)


def test_a_stated_sign_is_kept_against_the_log():
    first, second = steps(400, 0), steps(400, 1)
    data = log(
        {"y": lag(first) + lag(second, gain=-0.1) + noise(400, 0.05)}, {"a": first, "b": second}
    )
    free, held = (mg.fit(data, signs=signs, **QUICK) for signs in (None, {"b -> y": 1}))
    assert free.trust.responses.gains[1].highest < 0 < held.trust.responses.gains[1].lowest
    assert held.trust.responses.gains[0].value == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(
    ("signs", "message"),
    [({"u->z": 1}, "Did you mean 'u->y'"), ({"u->y": 2}, "1 or -1"), ("u->y", "must be like")],
)
def test_a_senseless_sign_is_refused(signs, message):
    with pytest.raises(mg.InputError, match=message):
        mg.fit(log({"y": noise(50, 1)}, {"u": noise(50, 1, 1)}), signs=signs)


def test_an_action_that_never_moves_is_unusable():
    inputs = steps(200, 0)
    model = mg.fit(log({"y": lag(inputs)}, {"u": inputs, "fan": np.full(200, 0.1)}), updates=50)
    assert model.trust.verdict == "unusable"
    with pytest.raises(mg.InputError, match=r"fan never moves.*modelgrad excite"):
        mg.control(model, track=["y"])


def test_a_fixed_set_point_is_unusable_and_the_advice_can_be_run(tmp_path, monkeypatch):
    trust = mg.fit(closed_loop(np.ones(400), 0.9, 0.1, 2, 0.2), updates=50).trust
    assert trust.verdict == "unusable"
    command = trust.experiment.partition(": modelgrad ")[2].partition(". If")[0]
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(main, shlex.split(command)).exit_code == 0
    assert (tmp_path / "signal.csv").exists()


@pytest.mark.parametrize(
    ("set_points", "integral", "bound", "dependent"),
    [
        (np.ones(800), 0.0, np.inf, True),
        (np.ones(800), 0.2, np.inf, True),
        (np.ones(800), 0.2, 1.08, True),
        (steps(800, 0, 100), 0.2, np.inf, False),
        (np.repeat([0.0, 1.0], 400), 0.2, np.inf, False),
        (SINES, 0.2, np.inf, False),
    ],
)
def test_only_a_loop_whose_set_point_stands_still_is_dependent(
    set_points, integral, bound, dependent
):
    data = closed_loop(set_points, 0.9, 0.1, 2, integral, bound)
    assert dependent_actions(data, Scaling.of(data)) == ["u"] * dependent


@pytest.mark.parametrize("inputs", [SINES, np.repeat([0.0, 2, 1, 3], 200), noise(800, 1)])
@pytest.mark.parametrize("sensor", [0, 0.01])
def test_no_open_loop_signal_is_dependent(inputs, sensor):
    data = log({"y": lag(inputs) + noise(800, sensor, 5)}, {"u": inputs})
    assert dependent_actions(data, Scaling.of(data)) == twin_actions(data) == []


def test_actions_that_move_together_are_twins():
    first, other = steps(100, 0), steps(100, 1)
    assert twin_actions(log({"y": lag(first)}, {"a": first, "b": 3 - first, "c": other})) == [
        "a",
        "b",
    ]


def test_an_environments_model_is_judged_by_its_predictions():
    data = mg.collect("modelgrad/PointMass-v0", steps=300)
    assert mg.fit(data, kind="mlp", updates=50).trust.verdict == "good"
    np.random.default_rng(0).shuffle(data.states)
    assert mg.fit(data, kind="mlp", updates=50).trust.verdict == "caution"


@pytest.mark.parametrize(
    ("set_points", "dependent"), [(np.ones(2000), True), (np.repeat([1.0, 1.2], 1000), False)]
)
def test_rounding_is_no_excitation(set_points, dependent):
    data = closed_loop(set_points, 0.9, 0.1, 1.5, 0.06)
    data = replace(data, states=data.states.round(2), actions=data.actions.round(2))
    assert dependent_actions(data, Scaling.of(data)) == ["u"] * dependent
    assert under_feedback(data, Scaling.of(data))


def test_a_designed_test_is_not_under_feedback():
    data = log({"y": lag(steps(800, 0)) + noise(800, 0.01)}, {"u": steps(800, 0)})
    assert not under_feedback(data, Scaling.of(data))


def test_actions_that_explain_nothing_are_not_trusted_however_slowly_the_state_moves():
    trust = mg.fit(log({"y": noise(1500, 1).cumsum()}, {"u": steps(1500, 0)}), **QUICK).trust
    assert trust.verdict == "unusable" and "No action has an effect" in trust.reasons[0]


def test_a_model_that_only_holds_the_last_value_holds_for_no_step():
    inputs = steps(1500, 0, 200)
    model = mg.fit(log({"y": lag(inputs, pole=0.99)}, {"u": inputs}), **QUICK)
    assert model.trust.holds_for > 100
    for weights in model.ensemble.dynamics.parameters():
        weights.data.zero_()
    trust = judge(model.ensemble, None)
    assert trust.holds_for == 0 and "no better than holding" in trust.reasons[0]


def test_the_residual_tests_find_what_a_model_without_memory_misses():
    inputs = steps(600, 0)
    data = log({"y": lag(inputs) + lag(inputs, delay=5) / 3 + noise(600, 0.01)}, {"u": inputs})
    wrong, right = (mg.fit(data, kind=kind, members=2).ensemble for kind in ("mlp", "rnn"))
    assert ("y", "u") in correlated_errors(wrong)
    assert wrong.residuals.abs().max() > right.residuals.abs().max()
