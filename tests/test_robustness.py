"""The closed-loop tests behind a regulator's verdict, and the set points that it accepts."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from logged import closed_loop, lag, log, noise, steps

import modelgrad as mg
from modelgrad.analysis import robustness
from modelgrad.analysis.margins import Loop, margins
from modelgrad.compute.runtime import Random
from modelgrad.regulating import _with_margins
from modelgrad.regulation.design import Design
from modelgrad.regulation.plant import _spans
from modelgrad.report.responses import stability
from modelgrad.results import evidence_of
from modelgrad.settings import ControlSettings

QUICK = {"track": ["y"], "horizon": 30, "updates": 60, "width": 8}
BOUNDS = {"bounds": {"u": (-5, 5)}}


def settled(agent, rig, set_point):
    state, memory = 0.0, None
    for sensor in noise(300, 0.005):
        action, memory = agent.predict([state + sensor, set_point], memory)
        state = rig(state, action[0])
    return state


@pytest.fixture(scope="module")
def model():
    inputs = steps(600, 0)
    return mg.fit(
        log({"y": lag(inputs, delay=2) + noise(600, 0.02)}, {"u": inputs}), members=2, updates=300
    )


@pytest.fixture(scope="module")
def agent(model):
    return mg.control(model, **QUICK, **BOUNDS)


@pytest.mark.parametrize("gain", [0.1, 0.5, 1.5])
def test_the_margins_of_an_integrator_under_a_gain(gain):
    loop = Loop(np.eye(1), np.eye(1), -gain * np.eye(1), 1)
    crossover = 2 * np.arcsin(gain / 2)
    phase = np.pi / 2 - crossover / 2
    assert margins(loop.response(0)) == pytest.approx(
        (2 / gain, np.degrees(phase), phase / crossover), rel=1e-3
    )
    assert (loop.growth(closed=False), loop.growth(closed=True)) == pytest.approx(
        (0, abs(1 - gain) - 1)
    )


def test_an_unstable_rig_has_a_margin_for_a_falling_gain():
    assert margins(
        Loop(1.2 * np.eye(1), np.eye(1), -0.3 * np.eye(1), 1).response(0)
    ).gain == pytest.approx(1.5, rel=1e-3)


def test_the_gain_margin_is_where_the_true_loop_begins_to_ring(agent):
    (record,) = (each for each in agent.metrics if each["stage"] == "verdict")
    assert record["verdict"] == agent.trust.verdict == "good"
    assert "Stability" in stability(evidence_of(agent)).title

    def swing(factor):
        states, actions, memory = [0.0], [0.0, 0.0], None
        for sensor in noise(500, 1e-3):
            (action,), memory = agent.predict([states[-1] + sensor, 0.3], memory)
            actions.append(action)
            states.append(0.8 * states[-1] + 0.4 * factor * actions[-3])
        return np.ptp(states[-50:])

    typical = record["margins"][0][0]
    assert swing(0.8 * typical) < 0.03 < swing(1.3 * typical)


def test_a_loop_that_rings_is_unusable_and_a_gentler_one_is_made(model, agent):
    settings = ControlSettings(**QUICK | {"updates": 900}, **BOUNDS)
    design, fierce = Design(model.ensemble, settings, Random(0)), copy.deepcopy(agent.policy)
    fierce.integral_gain += 3
    record = robustness.verdict_record(
        design.world, robustness.run_tests(design.world, fierce), model.trust
    )
    assert (
        record["verdict"] == "unusable"
        and "swings" in record["reasons"][0]
        and record["experiment"]
    )
    fierce = copy.deepcopy(agent.policy)
    fierce.authority *= 2.5
    before, after = robustness.run_tests(design.world, fierce), _with_margins(design, fierce)[1]
    assert before.shortfall > 1 and after.shortfall < before.shortfall and not after.unstable.any()


def test_an_unstable_rig_is_called_so(agent):
    model = mg.fit(closed_loop(steps(800, 0), 1.1, 0.2, proportional=2), members=2, updates=300)
    # A difference grows tenfold in log(10) / log(1.1) rows.
    assert model.architecture.runaway == pytest.approx(24, abs=4)
    assert "The rig is unstable" in str(mg.control(model, **QUICK, **BOUNDS).trust)
    assert "unstable" not in str(agent.trust)


def test_set_points_go_well_beyond_the_log_of_a_linear_rig_and_no_further(model, agent):
    def rig(state, action):
        return 0.8 * state + 0.4 * action

    top, width = model.data.states.max(), np.ptp(model.data.states)
    assert settled(agent, rig, top + width / 2) == pytest.approx(top + width / 2, abs=0.05)
    assert settled(agent, rig, 100) == pytest.approx(top + width, rel=0.05)


def test_set_points_hardly_go_beyond_the_log_of_a_rig_that_curves():
    def rig(state, action):
        return 0.8 * state + 0.2 * action + 0.04 * state**2

    inputs, states = steps(800, 0), [0.0]
    for action in inputs[:-1]:
        states.append(rig(states[-1], action))
    model = mg.fit(log({"y": states + noise(800, 0.005)}, {"u": inputs}), members=2, updates=600)
    assert settled(mg.control(model, **QUICK, **BOUNDS), rig, 4) < max(states) + 0.12 * np.ptp(
        states
    )


def test_a_rig_that_only_feedback_held_in_much_of_its_log_does_not_count_as_settling():
    rests = np.linspace(-1, 0, 40)[:, None]
    assert _spans(rests, np.linspace(-1, 0.05, 100)[:, None])
    assert not _spans(rests, np.linspace(-1, 1, 100)[:, None])
    assert not _spans(np.vstack([rests, [[2.0]]]), np.linspace(-1, 2, 100)[:, None])


def test_an_unstable_rig_leaves_no_room_for_doubt_about_its_model(model, agent):
    world = Design(model.ensemble, ControlSettings(**QUICK, **BOUNDS), Random(0)).world
    test, doubted = robustness.run_tests(world, agent.policy), replace(model.trust, holds_for=0)
    unstable = replace(test, rig_unstable=~test.rig_unstable)
    verdicts = [
        robustness.verdict_record(world, *each)["verdict"]
        for each in ((test, doubted), (unstable, model.trust), (unstable, doubted))
    ]
    assert [each == "unusable" for each in verdicts] == [False, False, True]
