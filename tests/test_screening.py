"""Screening finds a log's faults, and leaves the rig's own behaviour alone."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal

import modelgrad as mg
from modelgrad.identification.screening import screen
from modelgrad.report.log import whole_log
from modelgrad.results import evidence_of

ROWS = 3000
LAGS, SWING = np.poly([0.95, 0.8]), np.poly(0.99 * np.exp([0.06j, -0.06j]))


def loop(seed=0, off=range(0), stuck=range(0), set_points=(60, 63, 58, 61)):
    """Two lags and a dead time under a PI. In `off` there is no steam, in `stuck` no reading."""
    random, rows = np.random.default_rng(seed), []
    wall, y, total, load, pipe = 60.0, 60.0, 50.0, 0.0, [50.0] * 4
    for row, set_point in enumerate(np.repeat(set_points, ROWS // len(set_points))):
        measured = rows[-1][0] if row in stuck else y + random.normal(0, 0.1)
        total = np.clip(total + 0.06 * (set_point - measured), 0, 100)
        u = np.clip(total + 1.5 * (set_point - measured), 0, 100)
        rows.append((measured, u))
        pipe.append(0 if row in off else u)
        load = 0.998 * load + random.normal(0, 0.12)
        wall += (20 + 0.8 * pipe.pop(0) + load - wall) / 20
        y += (wall - y) / 5
    return pd.DataFrame(rows, columns=["y", "u"]).round(1)


def designed(poles=LAGS, noise=0.07, longest=150, seed=0):
    random = np.random.default_rng(seed)
    u = random.uniform(-35, 35, ROWS).repeat(random.integers(10, longest, ROWS))[:ROWS]
    y = signal.lfilter([0, np.sum(poles).real], np.real(poles), u) + random.normal(0, noise, ROWS)
    return pd.DataFrame({"y": 60 + y, "u": 50 + u}).round(2)


def screened(log, states="y", **options):
    """The screened log, the notes, and the rows that were bridged or left out."""
    data, notes = screen(mg.read(log, states=states, actions="u", **options))
    return data, " ".join(notes), [] if data.rejected_rows is None else data.rejected_rows.tolist()


CLEAN = {
    "a loop": loop,
    "one set point in whole degrees": lambda: loop(set_points=[60]).round({"y": 0}),
    "a step near the start": lambda: loop()[740:1240],
    "a step near the end": lambda: loop()[1020:1520],
    "every fifth row": lambda: loop()[::5],
    "a designed test": designed,
    "a swing": lambda: designed(SWING),
    "at rest with no noise": lambda: designed(noise=0, longest=900),
    "a saturated sensor": lambda: designed().assign(y=lambda log: log.y.clip(45, 75)),
    "steps with no lag": lambda: designed(np.array([1, 0])),
}


@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_log_comes_back_as_it_is(name):
    data = mg.read(CLEAN[name](), states="y", actions="u")
    result, notes = screen(data)
    assert notes == []
    assert result is data


@pytest.mark.parametrize("code", [9.9e37, -9999, 65535])
@pytest.mark.parametrize("column", ["y", "u"])
def test_a_code_for_no_value_is_bridged(code, column):
    log = loop()
    log.loc[1234, column] = code
    data, notes, rows = screened(log)
    assert rows == [1234]
    assert f'{column!r} holds a code for "no value": row 1234.' in notes
    assert data.columns == pytest.approx(loop().to_numpy(), abs=1)


@pytest.mark.parametrize(
    "spikes",
    [
        {100: 12, 2000: -30},
        {1276: -400, 1277: 400},
        {1276: 100, 1277: 40},
        {300: 5000, 900: 6},
        {753: 100, 758: 30},
    ],
    ids=["apart", "opposite neighbours", "unequal neighbours", "large and small", "after a step"],
)
def test_spikes_are_bridged(spikes):
    log = loop()
    log.loc[list(spikes), "y"] += list(spikes.values())
    data, _, rows = screened(log)
    assert rows == list(spikes)
    assert data.states[:, 0] == pytest.approx(loop().y, abs=0.6)


def test_a_cut_last_line_is_left_out(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(loop()[["u", "y"]].to_csv(index=False).rstrip()[:-3])
    data, _, rows = screened(path)
    assert rows == [ROWS + 1]
    assert data.states.min() > 50


@pytest.mark.parametrize("kind", ["noisy", "wide swing", "highest value"])
def test_a_frozen_sensor_is_left_out(kind):
    log = loop() if kind == "noisy" else designed(SWING)
    first = log.y.idxmax() if kind == "highest value" else 700
    log.loc[first : first + 100, "y"] = log.y[first]
    log.loc[50, "y"] += 3000
    data, notes, rows = screened(log)
    assert rows == [50, *range(first + 1, first + 101)]
    assert f"'y' is frozen: rows {first + 1} to {first + 100}." in notes
    assert len(data.lengths) == 2


def test_a_sensor_that_the_loop_also_saw_frozen_is_left_out():
    _, _, rows = screened(loop(stuck=range(800, 1000)))
    assert set(range(800, 1000)) <= set(rows) <= set(range(795, 1005))


def test_a_shutdown_is_left_out():
    _, notes, rows = screened(loop(off=range(1700, 1950)))
    assert "the states do not follow the actions" in notes
    assert set(range(1710, 1950)) <= set(rows) <= set(range(1690, 2000))


def test_an_impact_survives():
    """The force peaks for one row, as the speed turns round for good."""
    log, hits = designed(), np.isin(np.arange(ROWS), [500, 1400, 2100])
    log["force"] = 80 * hits + np.random.default_rng(1).normal(0, 0.1, ROWS)
    assert screened(log, ["y", "force"])[2] == [500, 1400, 2100]
    log["y"] -= signal.lfilter([20], [1, -0.97], hits)
    assert screened(log, ["y", "force"])[2] == []


@pytest.mark.parametrize("make", [loop, designed])
def test_a_log_with_its_newest_row_first_is_reversed(make):
    data, notes, _ = screened(make()[::-1])
    assert notes.startswith("Reversed the rows")
    assert np.array_equal(data.columns, make().to_numpy())


def test_a_time_column_settles_the_order():
    assert "Reversed" not in screened(loop()[::-1].assign(t=range(ROWS)), time="t")[1]


def test_a_saved_model_still_plots_what_was_left_out(tmp_path):
    log = designed()[:800].copy()
    log.loc[100, "y"], log.loc[400:500, "y"] = 9.9e37, log.y[400]
    mg.fit(mg.read(log, states="y", actions="u"), kind="mlp", updates=1).save(tmp_path / "run")
    [figure] = whole_log(evidence_of(mg.load(tmp_path / "run"))).figures
    used, band, logged = figure.plots[0].marks
    shaded = band.x[~np.isnan(band.y[0])]
    assert [shaded[0], shaded[1], shaded[2], shaded[-1]] == pytest.approx(
        [100, 100, 401, 500], abs=2
    )
    assert np.nanmax(used.y) < np.nanmax(logged.y) < 200
