"""Schedules, limits that move, preview, switches and planning, on a rig that is known."""

import json
from itertools import groupby

import logged
import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from test_export import InC, InOnnx

import modelgrad as mg
from modelgrad.cli.commands import main
from modelgrad.data.observation import ObservationLayout
from modelgrad.regulation.switches import Switches

DAY, PREVIEW = 24, 12
COLUMNS = {"states": "T", "actions": "heat", "disturbances": "outside", "schedules": "price,low"}
SAVING = {"reward": "-price * heat", "limits": {"T": ("low", 26)}, "preview": PREVIEW}
QUICK = {"horizon": 48, "updates": 20, "width": 8}
BOUNDS = {"bounds": {"heat": (0, 1)}}


def days(rows, dear=(12, 18)):
    hour = np.arange(rows) % DAY
    return pd.DataFrame(
        {
            "outside": 5 + 3 * np.sin(np.arange(rows) / 13),
            "price": np.where((dear[0] <= hour) & (hour < dear[1]), 3.0, 1.0),
            "low": np.where((hour >= 8) & (hour < 20), 20.0, 14.0),
        }
    )


def warmed(temperature, heat, outside):
    return temperature + (outside + 30 * heat - temperature) / 12


def house_log(heat):
    table, temperatures = days(len(heat)).assign(heat=heat), [18.0]
    for row in table.itertuples():
        temperatures.append(warmed(temperatures[-1], row.heat, row.outside))
    return table.assign(T=temperatures[:-1] + logged.noise(len(heat), 0.02))


def fitted(heat):
    return mg.fit(mg.read(house_log(heat), **COLUMNS), members=2, updates=100, width=4)


@pytest.fixture(scope="module")
def model():
    return fitted(0.5 + logged.steps(800, 0) / 2)


@pytest.fixture(scope="module")
def agent(model):
    return mg.control(model, **SAVING, **BOUNDS, horizon=72, updates=600)


@pytest.fixture(scope="module")
def relay():
    model = fitted(1.0 * (logged.steps(800, 0) > 0))
    return mg.control(
        model,
        **SAVING | {"limits": {"T": ("low", None)}},
        **QUICK | {"updates": 100},
        dwell={"heat": (2, 4)},
    )


def live(decide, known):
    """The bill, the mean distance below the limit, and the actions, after a day to settle in."""
    temperature, rows, known = 18.0, [], known.to_numpy()
    for row, (outside, price, low) in enumerate(known[:-PREVIEW]):
        (heat,) = decide([temperature, *known[row]], known[row + 1 : row + 1 + PREVIEW])
        rows.append((price * heat, max(low - temperature, 0), heat))
        temperature = warmed(temperature, heat, outside)
    bills, below, heats = np.array(rows[DAY:]).T
    return bills.sum(), below.mean(), heats


def acting(agent, sees=True):
    states = [None]

    def decide(observation, future):
        action, states[0] = agent.predict(observation, states[0], future=future if sees else None)
        return action

    return decide


def optimum(known):
    """The least bill within the limits, by linear programming."""
    from scipy.optimize import linprog

    outside, price, low = known.to_numpy()[:-PREVIEW].T
    ages = np.subtract.outer(*2 * [np.arange(len(price))])
    effects = np.tril((11 / 12) ** (ages - 1.0), -1) / 12
    free = 18 * (11 / 12) ** ages[:, 0] + effects @ outside
    sides, edges = np.vstack([-30 * effects, 30 * effects]), np.r_[free - low, 26 - free]
    return linprog(price, sides, edges, bounds=(0, 1)).x[DAY:] @ price[DAY:]


def test_the_model_never_reads_a_schedule(model):
    assert {gain.source for gain in model.trust.responses.gains} == {"heat", "outside"}
    assert model.data.schedules[12].tolist() == [3, 20]


def test_a_written_log_keeps_its_schedules(model, tmp_path):
    mg.write(model.data, tmp_path / "log.csv")
    again = mg.read(tmp_path / "log.csv")
    assert again.signals.schedules == ("price", "low")
    np.testing.assert_allclose(again.schedules, model.data.schedules)


@pytest.mark.parametrize("dear", [(12, 18), (6, 11)])
def test_the_bill_is_near_the_least_also_under_a_tariff_that_the_log_never_had(agent, dear):
    known = days(6 * DAY, dear)
    bill, below, _ = live(acting(agent), known)
    assert bill < 1.12 * optimum(known) and below < 0.03
    assert live(acting(agent, sees=False), known)[0] > 1.03 * bill


def test_where_the_future_is_missing_short_or_no_number_the_last_value_holds(agent):
    now, future = [17, 5, 1, 14], days(20).to_numpy()[4:16].copy()

    def action(given):
        return agent.predict(now, None, future=given)[0]

    assert action(None) == action([]) == action([now[1:]] * PREVIEW) != action(future)
    assert action(future[:6]) == action([*future[:6], *[future[5]] * 20])
    assert action(pd.DataFrame(future[:, ::-1], columns=["low", "price", "outside"])) == action(
        future
    )
    held, holed = future.copy(), future.copy()
    held[3:9, 2], held[:2, 0] = future[2, 2], now[1]
    holed[3:9, 2], holed[:2, 0] = np.nan, [np.inf, 65535]
    assert action(holed) == action(held) != action(future)


def test_the_preview_in_use_is_the_one_in_training(agent):
    course = torch.randn(1 + PREVIEW, 2, 3, generator=torch.Generator().manual_seed(0))
    guarded, layout = agent.guarded, agent.policy.layout
    raw = (course / guarded.gain[1:]).transpose(0, 1).flatten(1)
    seen = guarded._preview(torch.cat([raw[:, :1], raw[:, :3]], 1), raw[:, 3:])
    torch.testing.assert_close(seen, layout.pool(course)[0])
    torch.testing.assert_close(
        seen[:, -3:], course[layout.stretches[-1][0] + 1 :].mean(0) - course[0]
    )
    assert len(ObservationLayout(agent.data.signals, preview=1000).stretches) < 25


def test_a_two_valued_action_is_a_switch_that_keeps_its_dwell(relay):
    assert "taken for a switch" in json.dumps(relay.metrics)
    heats = live(acting(relay), days(10 * DAY))[2]
    runs = [(level, len(list(rows))) for level, rows in groupby(heats)][1:-1]
    assert {level for level, _ in runs} == {0, 1}
    assert all(rows >= (2 if level else 4) for level, rows in runs)


@pytest.mark.parametrize("demand", [0.0, 0.1, 0.45, 0.8, 1.0])
def test_switching_adds_up_to_the_demand_and_leaves_other_actions_alone(demand):
    switches, levels = Switches([[0, 0.3, 1], []], [[3, 5], [1, 1]]), [torch.zeros(1, 2)]
    record = torch.zeros(1, 4)
    for _ in range(1000):
        level, record = switches.switch(torch.full((1, 2), demand), levels[-1], record)
        levels.append(level)
    switched, other = torch.cat(levels[1:]).T
    assert switched.mean() == pytest.approx(demand, abs=0.02) and (other == demand).all()
    assert set(switched.tolist()) <= set(torch.tensor([0, 0.3, 1]).tolist())


def test_the_dwell_counts_from_a_switch_made_by_hand(relay):
    hot, state = [40, 5, 1, 14], None
    for heat in (0, 0, 0, 0, 1):
        state = relay.follow(hot, [heat], state)
    assert relay.predict(hot, state)[0] == 1


def test_levels_are_exact_and_track_a_set_point(model):
    levels = [0, 0.3, 0.9]
    agent = mg.control(model, track="T", levels={"heat": levels}, **QUICK)
    temperature, rows = 18.0, []
    for _ in range(200):
        (heat,) = agent.predict([temperature, 5, 1, 14, 21])[0]
        rows.append((temperature := warmed(temperature, heat, 5), heat))
    temperatures, heats = np.array(rows).T
    assert set(heats) <= set(np.float32(levels).tolist())
    assert temperatures[100:].mean() == pytest.approx(21, abs=0.1)


def test_resampling_keeps_a_switch_and_its_time_on():
    table = house_log(1.0 * (logged.steps(800, 0) > 0)).assign(t=np.arange(800))
    actions = mg.read(table, **COLUMNS, time="t", dt=5).actions
    assert set(actions.ravel()) == {0, 1}
    assert actions.mean() == pytest.approx(table.heat.mean(), abs=0.01)


def test_a_limit_that_moves_wins_over_a_set_point(model):
    agent = mg.control(model, track="T", limits={"T": ("low", None)}, **BOUNDS, **QUICK)
    for low, expected in ((14, 17), (22, 22)):
        temperature = 18.0
        for _ in range(150):
            temperature = warmed(temperature, agent.predict([temperature, 5, 1, low, 17])[0][0], 5)
        assert temperature == pytest.approx(expected, abs=0.15)


def test_a_preview_halves_the_error_on_a_moving_reference():
    inputs = logged.steps(800, 0)
    data = logged.log({"y": logged.lag(inputs, delay=3) + logged.noise(800, 0.01)}, {"u": inputs})
    model, course = mg.fit(data, members=2, updates=100), np.sin(np.arange(220) / 6)

    def error(preview):
        agent = mg.control(model, track="y", bounds={"u": (-2, 2)}, preview=preview, updates=300)
        state, pipe, errors = 0.0, [0.0] * 3, []
        for row in range(200):
            future = course[row + 1 :, None] if preview else None
            pipe.append(agent.predict([state, course[row]], future=future)[0][0])
            errors.append(abs(state - course[row]))
            state = 0.8 * state + 0.4 * pipe.pop(0)
        return np.mean(errors[20:])

    assert error(8) < 0.3 * error(0)


@pytest.mark.parametrize("name", ["agent", "relay"])
def test_exports_and_a_saved_run_act_as_predict_does(name, request, tmp_path):
    agent = request.getfixturevalue(name)
    agent.save(tmp_path / "run")
    assert "Looking ahead" in (tmp_path / "run" / "report.html").read_text()
    ours, loaded = acting(agent), acting(mg.load(tmp_path / "run"))
    in_c, in_onnx = InC(agent, tmp_path / "policy.c"), InOnnx(agent, tmp_path / "policy.onnx")
    state = in_onnx.state["state"]

    def decide(observation, future):
        nonlocal state
        future = np.where(np.arange(PREVIEW)[:, None] % 5 == 3, np.nan, future).astype(np.float32)
        action = ours(observation, future)
        inputs = {"obs": np.float32([observation]), "state": state, "future": future[None]}
        theirs, state = in_onnx.session.run(None, inputs)
        for other in (
            loaded(observation, future),
            in_c(np.r_[observation, future.ravel()]),
            theirs[0],
        ):
            assert other == pytest.approx(action, abs=1e-3)
        return action

    assert np.ptp(live(decide, days(3 * DAY))[2]) > 0.1


def test_the_report_sets_it_beside_a_pid(agent):
    (record,) = (each for each in agent.metrics if each["stage"] == "course")
    ours, pid = record["controller"], record["pid"]
    assert ours["outside"] < pid["outside"] / 3 and ours["reward"] > pid["reward"]
    assert "passes a moving limit" in str(agent.trust) or agent.trust.verdict == "good"


def test_a_planner_improves_on_a_rough_policy_and_keeps_its_levels(model, tmp_path):
    rough, known = {**SAVING, **QUICK, "levels": {"heat": [0, 0.5, 1]}}, days(4 * DAY)
    mg.control(model, **rough, method="mpc").save(tmp_path / "run")
    planner = mg.load(tmp_path / "run")
    (bill, below, heats), before = (
        live(acting(each), known) for each in (planner, mg.control(model, **rough))
    )
    assert set(heats) <= {0, 0.5, 1}
    assert bill < 0.97 * before[0] and below < 0.1
    assert planner.trust.verdict != "good"


def test_the_command_line_takes_them_all(tmp_path):
    house_log(0.5 + logged.steps(400, 0) / 2).to_csv(log := tmp_path / "house.csv")
    columns = [word for role, names in COLUMNS.items() for word in (f"--{role}", names)]
    asked = "--limits T=low:26 --levels heat=0,0.5,1 --dwell heat=2:3 --preview 6 --updates 5"
    for words in (
        ["fit", log, *columns, "--updates", 50, "--members", 2, "--out", tmp_path / "run"],
        ["control", tmp_path / "run", "--reward", "-price * heat", *asked.split()],
    ):
        result = CliRunner().invoke(main, list(map(str, words)))
        assert result.exit_code == 0, result.output
    agent = mg.load(tmp_path / "run")
    assert agent.settings["limits"] == {"T": ["low", 26]}
    assert [agent.policy.shape[name] for name in ("levels", "dwell", "preview")] == [
        [[0, 0.5, 1]],
        [[2, 3]],
        6,
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limits": {"T": ("lo", None)}}, "Did you mean 'low'"),
        ({"limits": {"T": ("low", 15)}}, "cross: in row .*20 and 15"),
        ({"limits": {"T": ("low", "price")}}, "cross"),
        ({"levels": {"heat": [0, 2]}, **BOUNDS}, "within its bounds"),
        ({"levels": {"heat": [1, 1]}}, "from 2 to 32 different"),
        ({"levels": {"heat": 2}}, "from 2 to 32 different"),
        ({"levels": {"heat": [0, 1]}, "safe": {"heat": 0.5}}, "none of its levels"),
        ({"levels": {"heat": [0, 1]}, "rates": {"heat": 0.5}}, "cannot apply to a switch"),
        ({"levels": {"heat": [0, 1]}, "dwell": {"heat": 1001}}, "from 1 to 1,000"),
        ({"levels": {"heat": [0, 1]}, "dwell": {"heat": (1, 2.5)}}, "whole number"),
        ({"dwell": {"heat": 2}}, "Give its levels"),
        ({"preview": 1001}, "from 0 to 1,000"),
    ],
)
def test_bad_options_are_named(model, options, message):
    with pytest.raises(mg.InputError, match=message):
        mg.control(model, **SAVING | options)


@pytest.mark.parametrize("future", [np.zeros(3), np.zeros((5, 2)), np.zeros((2, 5, 3)), "soon"])
def test_a_future_of_the_wrong_shape_is_refused(agent, future):
    with pytest.raises(mg.InputError, match=r"columns \['outside', 'price', 'low'\]"):
        agent.predict([19, 5, 1, 14], None, future=future)
