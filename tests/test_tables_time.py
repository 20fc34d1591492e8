"""Time stamps, gaps, missing cells and angles."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from modelgrad.data.tables.reading import read
from modelgrad.errors import InputError

NAN = math.nan


def log(t=None, y=None, u=None, **options):
    rows = np.arange(float(len(y if t is None else t)))
    frame = pd.DataFrame({"t": t, "y": rows if y is None else y, "u": rows if u is None else u})
    return read(frame, states="y", actions="u", time=None if t is None else "t", **options)


@pytest.mark.parametrize("start", [0.0, 1.7e9])
@pytest.mark.parametrize("dt", [0.001, 0.1, 0.025, 60.0])
def test_an_even_log_keeps_its_values(start, dt):
    y, u = np.random.default_rng(0).normal(size=(2, 500))
    data = log(start + dt * np.arange(500), y, u)
    assert_array_equal(np.c_[data.states, data.actions], np.c_[y, u])
    assert (data.signals.dt, data.notes) == (dt, ())


def test_rounded_stamps_change_no_value():
    data = log((np.arange(300) / 30).round(3))
    assert_array_equal(data.states.ravel(), np.arange(300))
    assert data.signals.dt == pytest.approx(1 / 30, rel=1e-3)


def test_jitter_moves_states_onto_the_grid_and_keeps_each_action_in_its_row():
    t = 0.1 * (np.arange(400) + np.r_[0, np.random.default_rng(0).uniform(-0.2, 0.2, 398), 0])
    data = log(t, y=3 * t)
    assert data.signals.dt == 0.1
    assert_allclose(data.states.ravel(), 0.3 * np.arange(400), atol=1e-6)
    assert_array_equal(data.actions.ravel(), np.arange(400))
    assert "even grid" in data.notes[0]


def test_a_short_gap_is_filled_and_a_long_one_starts_an_episode():
    t = [0, 1, 2, 4, 5, 50.5, 51.5, 52.5]
    data = log(t, y=t)
    assert data.lengths.tolist() == [6, 3]
    assert data.states.ravel().tolist() == [0, 1, 2, 3, 4, 5, 50.5, 51.5, 52.5]
    assert data.actions.ravel().tolist() == [0, 1, 2, 2, 3, 4, 5, 6, 7]
    assert "1 gap (at row 5)" in data.notes[0]


def test_a_repeated_stamp_keeps_the_last_values():
    data = log([0, 1, 1, 2, 3], y=[0, 5, NAN, 2, 3])
    assert np.c_[data.states, data.actions].T.tolist() == [[0, 5, 2, 3], [0, 2, 3, 4]]


def test_a_clock_coarser_than_the_sampling_loses_no_row():
    data = log(np.arange(3, 48) // 10)
    assert data.signals.dt == 0.1
    assert_array_equal(data.states.ravel(), np.arange(45))


@pytest.mark.parametrize(
    "t",
    [
        0.0156 * (np.arange(1000) // 1.56),
        0.01 * (np.arange(1000) + np.random.default_rng(0).uniform(-0.45, 0.45, 1000)),
        0.01 * np.flatnonzero(np.random.default_rng(0).random(1000) < 0.7),
        0.01
        * (np.arange(1000) + np.random.default_rng(0).uniform(-0.2, 0.2, 1000))[
            np.arange(1000) % 20 > 0
        ],
    ],
    ids=["coarse clock", "heavy jitter", "many skipped rows", "jitter and skipped rows"],
)
def test_the_sample_time_is_found_behind_poor_stamps(t):
    assert log(t).signals.dt == pytest.approx(0.01, rel=0.005)


def test_a_column_that_is_logged_less_often():
    t = np.arange(31)
    y = np.where(t % 10, NAN, t)
    with pytest.raises(InputError, match="its period as dt"):
        log(t, y)
    assert log(t, y, dt=10).states.ravel().tolist() == [0, 10, 20, 30]


def test_resampling():
    coarse = log(np.arange(7.0), u=[1, 3, 0.1, 0.1, 5, 7, 9], dt=2)
    assert coarse.states.ravel().tolist() == [0, 2, 4, 6]
    assert coarse.actions.ravel().tolist() == [2, 0.1, 6, 9]
    fine = log([0, 1, 2], dt=0.5)
    assert fine.states.ravel().tolist() == [0, 0.5, 1, 1.5, 2]
    assert fine.actions.ravel().tolist() == [0, 0, 1, 1, 2]


def test_without_a_time_column_dt_only_labels_the_rows():
    data = log(y=[1.0, 2.0, 3.0], dt=0.25)
    assert (data.signals.dt, data.states.ravel().tolist(), data.notes) == (0.25, [1, 2, 3], ())


def test_several_logs_share_the_slowest_grid():
    frames = [pd.DataFrame({"t": t, "y": t, "u": 0}) for t in (np.arange(5), 2 * np.arange(3))]
    data = read(frames, states="y", actions="u", time="t")
    assert (data.signals.dt, data.lengths.tolist()) == (2, [3, 3])
    assert data.states.ravel().tolist() == [0, 2, 4] * 2


def test_time_may_start_again_only_with_an_episode():
    frame = pd.DataFrame({"run": [1, 1, 2, 2], "t": [0, 1, 0, 1], "y": 1, "u": 1})
    assert read(frame, states="y", actions="u", time="t", episode="run").lengths.tolist() == [2, 2]
    with pytest.raises(InputError, match="row 2: time runs backwards"):
        read(frame, states="y", actions="u", time="t")


@pytest.mark.parametrize(
    ("stamps", "dt"),
    [
        (pd.date_range("2024-01-01", periods=3, freq="250ms", tz="UTC"), 0.25),
        (pd.to_timedelta([0, 2, 4], unit="min"), 120),
        (["2024-03-31T01:00+01:00", "2024-03-31T03:00+02:00", "2024-03-31T04:00+02:00"], 3600),
        (["23:59:59,5", "00:00:00,0", "00:00:00,5"], 0.5),
        (["0 days 00:00:01", "0 days 00:00:03", "0 days 00:00:05"], 2),
        ([f"2024-01-01 10:0{minute}:00 UTC" for minute in range(3)], 60),
        (["59:58.0", "59:59.0", "00:00.0"], 1),
        (["11:00 AM", "12:00 PM", "1:00 PM"], 3600),
        (["11/01/2024", "12/01/2024", "13/01/2024"], 86400),
        (["1/11/24", "1/12/24", "1/13/24"], 86400),
        (["01.02.2024", "02.02.2024", "03.02.2024"], 86400),
        (["01/02/2024 23:00", "02/02/2024 00:00", "02/02/2024 01:00"], 3600),
        (["01/02/2024 10:00", "01/02/2024 10:01", "01/02/2024 10:02"], 60),
        (["31 Jan 2024 23:00", "1 Feb 2024 0:00", "1 Feb 2024 1:00"], 3600),
        (["31-Jan-24 23:00:00", "01-Feb-24 00:00:00", "01-Feb-24 01:00:00"], 3600),
    ],
)
def test_dates_and_clocks(stamps, dt):
    data = log(stamps)
    assert (data.signals.dt, data.states.ravel().tolist()) == (dt, [0, 1, 2])


@pytest.mark.parametrize(
    ("stamps", "message"),
    [
        (["01/02/2024", "01/03/2024", "01/04/2024"], "'01/02/2024' is ambiguous"),
        (["2024-01-01", "2024-01-02", "soon"], "row 2, column 't': 'soon' is neither"),
        (["10:00:00", "10:00:01", "soon"], "row 2, column 't': 'soon' is neither"),
        (["a", "b", "c"], "row 0, column 't': 'a' is neither"),
        ([5, 5, 5], "too few rows"),
    ],
)
def test_bad_stamps(stamps, message):
    with pytest.raises(InputError, match=message):
        log(stamps)


def test_dates_in_aligned_columns(tmp_path):
    rows = "".join(f"2024-01-01 00:00:0{k}   {k}.5 -{k}\n" for k in range(3))
    (tmp_path / "a.txt").write_text("Time stamp    y  u\n" + rows)
    data = read(tmp_path / "a.txt", states="y", actions="u", time="Time stamp")
    assert (data.signals.dt, data.states.ravel().tolist()) == (1, [0.5, 1.5, 2.5])


def test_a_time_that_looks_like_another_unit_is_pointed_out():
    assert "time_unit='d'" in log(45_000 + np.arange(3) / 24).notes[0]
    assert log(45_000 + np.arange(3) / 24, time_unit="d").signals.dt == 3600


def test_short_holes_are_filled():
    data = log(y=[10, NAN, math.inf, 40, 50], u=[1, NAN, 3, 4, NAN])
    assert_allclose(data.states.ravel(), [10, 20, 30, 40, 50])
    assert data.actions.ravel().tolist() == [1, 1, 3, 4, 4]
    assert data.notes == (
        "Filled 2 missing cells (the first at row 1) of 'y' by interpolation.",
        "Filled 1 missing cell (at row 1) of 'u' by holding the last value.",
    )


def test_long_holes_split_the_log():
    data = log(y=[NAN, 1, 2, *[NAN] * 4, 7, *[NAN] * 4, 12, 13, NAN])
    assert (data.states.ravel().tolist(), data.lengths.tolist()) == ([1, 2, 12, 13], [2, 2])


@pytest.mark.parametrize("row", ["NaN,NaN", "NaN NaN", "#DIV/0!,n/a"])
def test_a_row_of_missing_cells_still_takes_its_time(tmp_path, row):
    separator = "," if "," in row else " "
    (tmp_path / "a.csv").write_text(f"y,u\n1,5\n{row}\n3,6\n".replace(",", separator))
    data = read(tmp_path / "a.csv", states="y", actions="u")
    assert np.c_[data.states, data.actions].tolist() == [[1, 5], [2, 5], [3, 6]]


@pytest.mark.parametrize(
    ("period", "angles"),
    [(math.tau, "y"), (360, ["y"]), (360, "y=deg"), (400, ["y=400"]), (1, {"y": 1})],
)
def test_angles_are_unwrapped_before_a_hole_is_filled(period, angles):
    turning = period * (0.03 + np.arange(40) / 10)
    wrapped = turning % period
    wrapped[10] = NAN
    data = log(y=wrapped, angles=angles)
    assert_allclose(data.states.ravel(), turning)
    assert data.signals.angles == data.signals.reading["angles"] == {"y": period}


@pytest.mark.parametrize(
    ("angles", "message"),
    [("y", "period of the angle 'y' is unclear"), ("u", "not a state"), ("y=0", "above 0")],
)
def test_bad_angles(angles, message):
    with pytest.raises(InputError, match=message):
        log(y=[0.0, 1.0, 2.0], angles=angles)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    steps=st.lists(st.sampled_from([0.9, 1, 1, 1.1, 2, 100]), max_size=20),
    holes=st.sets(st.integers(30, 50)),
    dt=st.sampled_from([None, 0.3, 1, 2.5]),
)
def test_no_step_crosses_a_gap(steps, holes, dt):
    t = np.cumsum([1] * 30 + steps, dtype=float)
    data = log(t, y=np.where(np.isin(np.arange(len(t)), list(holes)), NAN, t), dt=dt)
    # The state is the time itself, so each step shows how much time it spans.
    assert_allclose(np.diff(data.states.ravel())[data.step_rows], data.signals.dt, rtol=0.26)
