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

NAN, ROWS = math.nan, np.arange(40)
NEW_YEAR = pd.date_range("2023-12-31 20:00", periods=len(ROWS), freq="15min")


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
    assert_allclose(log(t, y, dt=10).states.ravel(), [0, 10, 20, 30], atol=1e-9)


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
        (["23:00:00", "24:00:00", "25:00:00"], 3600),
        (["23:00:00", "1 day, 0:00:00", "1 day, 1:00:00"], 3600),
        (["03/17 23:00:00", "03/17 24:00:00", "03/18 01:00:00"], 3600),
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
        (["08:00", "08:01", "08:02"], "hours and minutes, or minutes and seconds"),
        ([5, 5, 5], "too few rows"),
    ],
)
def test_bad_stamps(stamps, message):
    with pytest.raises(InputError, match=message):
        log(stamps)


@pytest.mark.parametrize(
    ("rest", "columns"), [("", (0, 1, 2)), ("", ("t", "y", "u")), ("\tok", ("t", "y", "u"))]
)
def test_the_space_within_a_date_is_no_separator_among_tabs(tmp_path, rest, columns):
    rows = "".join(f"2024-01-01 00:00:0{k}\t{k}.5\t1{rest}\n" for k in range(3))
    (tmp_path / "a.txt").write_text(f"t\ty\tu{rest}\n{rows}")
    data = read(tmp_path / "a.txt", time=columns[0], states=columns[1], actions=columns[2])
    assert (data.signals.dt, data.states.ravel().tolist()) == (1, [0.5, 1.5, 2.5])


def test_dates_in_aligned_columns(tmp_path):
    rows = "".join(f"2024-01-01 00:00:0{k}   {k}.5 -{k}\n" for k in range(3))
    (tmp_path / "a.txt").write_text("Time stamp    y  u\n" + rows)
    data = read(tmp_path / "a.txt", states="y", actions="u", time="Time stamp")
    assert (data.signals.dt, data.states.ravel().tolist()) == (1, [0.5, 1.5, 2.5])


@pytest.mark.parametrize(
    ("name", "t", "dt"),
    [
        *((name, 20 * ROWS, 0.02) for name in ("millis", "Time (ms)", "timems", "Время, мс")),
        *((name, 20 * ROWS, 2e-5) for name in ("Time [µs]", "TimeUS", "micros")),
        ("elapsed_min", ROWS / 2, 30),
        ("Time (hours)", ROWS / 4, 900),
        ("Time (sec)", 1.7e12 + ROWS, 1),
        ("items", ROWS, 1),
        ("Time (US/Eastern)", ROWS, 1),
        ("t", 1_700_000_000_000 + 50 * ROWS, 0.05),
        ("t", 1_700_000_000 * 10**9 + 10**8 * ROWS, 0.1),
        ("t", 45_000 + ROWS / 96, 900),
        ("t", (45_000 + ROWS / 1440).round(5), 60),
        ("Date", 45_000 + ROWS, 86_400),
        ("t", 739_000 + ROWS / 24, 3600),
        ("t", 45_000 + ROWS / 10, 0.1),
        ("t", NEW_YEAR.strftime("%Y%m%d%H%M%S").astype(int), 900),
        ("t", NEW_YEAR.strftime("%Y%m%d%H%M").astype(int), 900),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_name_or_the_size_of_a_time_says_its_unit(name, t, dt):
    data = read(pd.DataFrame({name: t, "y": ROWS, "u": 0}), states="y", actions="u", time=name)
    assert data.signals.dt == pytest.approx(dt, rel=1e-3)
    assert_allclose(data.states.ravel(), ROWS)


def test_time_unit_wins_and_settles_a_doubt():
    assert log(45_000 + ROWS / 24, time_unit="s").signals.dt == pytest.approx(1 / 24)
    assert log(["08:00", "08:01", "08:02"], time_unit="min").signals.dt == 60
    assert log(["08:00", "08:01", "08:02"], time_unit="s").signals.dt == 1
    with pytest.raises(InputError, match="may count seconds, or days"):
        log(45_000 + ROWS / 30)


@pytest.mark.parametrize(
    "form",
    [
        "%d.%m.%Y %H:%M",
        "%m/%d/%Y %I:%M:%S %p",
        "%Y/%m/%d %H:%M:%S.%f",
        "%Y.%m.%d, %H:%M:%S",
        "%H:%M:%S %d/%m/%Y",
        "%m/%d  %H:%M:%S",
        "%d/%m %H:%M",
        "%y-%m-%d %H:%M",
        "%b %d %H:%M:%S",
        "%a %b %d %H:%M:%S %Y",
        "%a %b %d %H:%M:%S CET %Y",
        "%Y-%m-%d %H:%M:%S PST",
        "%Y-%m-%d %H:%M:%S Europe/Berlin",
        "%d/%b/%Y %H:%M:%S +0100",
        "%H:%M",
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_spelled_dates_through_the_new_year_in_either_order(form, order):
    data = log(NEW_YEAR.strftime(form)[::order], y=ROWS[::order])
    assert (data.signals.dt, data.states.ravel().tolist()) == (900, ROWS.tolist())


@pytest.mark.parametrize("year", [2023, 2024])
def test_dates_with_no_year_have_a_leap_day_only_if_they_show_it(year):
    t = pd.date_range(f"{year}-02-28", periods=len(ROWS), freq="2h")
    data = log(t.strftime("%m/%d %H:%M:%S"))
    assert data.lengths.tolist() == [len(ROWS)]


def test_a_model_s_data_says_its_sample_time_in_words():
    assert "39 steps of 15 minutes" in repr(log(NEW_YEAR))


def test_time_format():
    assert log(["01/02/2024", "02/02/2024"], time_format="%d/%m/%Y").signals.dt == 86_400
    assert log(NEW_YEAR.strftime("%Hh%M"), time_format="%Hh%M").lengths.tolist() == [len(ROWS)]
    fields = pd.DataFrame({"d": 1 + ROWS // 24, "h": ROWS % 24, "y": ROWS, "u": 0})
    data = read(fields, states="y", actions="u", time=["d", "h"], time_format="%d %H")
    assert (data.signals.dt, len(data.lengths)) == (3600, 1)
    with pytest.raises(InputError, match=r"row 0, column 't': '1\.5' does not fit"):
        log(["1.5", "2.5"], time_format="%H:%M")


@pytest.mark.parametrize("ending", [".csv", ".xlsx"])
def test_two_columns_of_time_and_durations_past_a_day(tmp_path, ending):
    frame = pd.DataFrame({"Date": NEW_YEAR.date, "Time": NEW_YEAR.time, "y": ROWS, "u": 0})
    path, spent = tmp_path / f"a{ending}", pd.to_timedelta(ROWS, "h")
    if ending == ".csv":
        frame.assign(spent=spent).to_csv(path)
    else:
        with pd.ExcelWriter(path) as book:
            frame.assign(spent=ROWS / 24).to_excel(book)
            for cell in book.sheets["Sheet1"]["F"]:
                cell.number_format = "h:mm:ss"
    data = read(path, states="y", actions="u", time=["Date", "Time"])
    assert (data.signals.dt, data.lengths.tolist()) == (900, [len(ROWS)])
    assert read(path, **data.signals.reading).signals == data.signals
    data = read(path, states="y", actions="u", time="spent")
    assert (data.signals.dt, data.lengths.tolist()) == (3600, [len(ROWS)])


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M", "%d.%m.%Y %H:%M %Z"])
@pytest.mark.parametrize(("minutes", "order"), [(15, 1), (15, -1), (60, 1)])
def test_the_hour_that_repeats_in_autumn(form, minutes, order):
    t = pd.date_range("2024-10-27", periods=len(ROWS), freq=f"{minutes}min", tz="Europe/Berlin")
    data = log(t.strftime(form)[::order], y=ROWS[::order])
    assert (data.signals.dt, data.states.ravel().tolist()) == (60 * minutes, ROWS.tolist())


def arrivals(rows, share):
    """Rows are taken 0.1 s apart, and stamped when a share of them lets the queue through."""
    moments = np.flatnonzero(np.r_[np.random.default_rng(0).random(rows - 1) < share, True])
    return 0.1 * moments[np.searchsorted(moments, np.arange(rows))] + 2e-4 * np.arange(rows)


@pytest.mark.parametrize(
    ("t", "dt"),
    [
        ((0.01 * np.arange(20_000)).astype(np.float16).astype(float), 0.01),
        ((0.01 * np.arange(1500)).astype(np.float16).astype(float), 0.01),
        ([float(f"{each:.2e}") for each in 2.5e-5 * np.arange(-2000, 8000)], 2.5e-5),
        ((0.7 * np.arange(1000)).round(), 0.7),
        ((1.3 * np.arange(1000)).round(), 1.3),
        (np.floor(0.98 * np.arange(1000)), 0.98),
        (np.maximum.accumulate(np.arange(999) + np.random.default_rng(0).exponential(3, 999)), 1),
        (np.arange(5000) // 500, 0.002),
        (arrivals(3000, 0.3), 0.1002),
        (arrivals(3000, 0.05), 0.1002),
        (arrivals(3000, 0.8), 0.1002),
    ],
    ids=lambda value: str(value)[:9],
)
def test_rows_with_rounded_or_late_stamps_are_even_samples(t, dt):
    data = log(t)
    assert data.signals.dt == pytest.approx(dt, rel=0.012)
    assert_array_equal(data.states.ravel(), np.arange(len(t)))
    assert len(data.lengths) == 1


def test_stalls_that_follow_each_other_are_no_gaps():
    random, rows = np.random.default_rng(0), np.arange(20_000)
    late = random.uniform(5, 15, len(rows)) * (random.random(len(rows)) < 0.02)
    late[-1] = 15
    data = log(0.01 * np.maximum.accumulate(rows + late) + 1e-7 * rows)
    assert data.lengths[0] >= len(rows) - 1


def test_a_coarse_sensor_does_not_make_repeated_stamps_one_row():
    rows = np.arange(600)
    data = log((1457 + 1.7 * rows).astype(np.float16).astype(float), y=rows // 250)
    assert (data.signals.dt, data.lengths.tolist()) == (1.7, [600])


def test_a_real_gap_among_poor_stamps_is_still_one():
    data = log(np.r_[np.arange(300), 900 + np.arange(300)] // 10)
    assert (data.signals.dt, data.lengths.tolist()) == (0.1, [300, 300])


def test_runs_far_apart_and_rows_logged_twice_are_no_bursts():
    t = (0.01 * np.arange(200) + 600 * np.arange(20)[:, None]).ravel()
    runs = log(t, y=np.arange(4000) % 2)
    assert (runs.signals.dt, len(runs.lengths)) == (0.01, 20)
    twice = log(ROWS.repeat(2), y=ROWS.repeat(2))
    assert (twice.signals.dt, twice.states.ravel().tolist()) == (1, ROWS.tolist())


def runs(dt, rows, pause, count=12):
    return (dt * np.arange(rows) + (dt * rows + pause) * np.arange(count)[:, None]).ravel()


@pytest.mark.parametrize(
    ("dt", "rows", "pause"), [(1, 20, 5), (1, 40, 3600), (0.1, 10, 60), (0.01, 30, 9), (1e-4, 8, 1)]
)
def test_short_runs_with_pauses_keep_their_own_sample_time(dt, rows, pause):
    t = runs(dt, rows, pause)
    data = log(t, y=t)
    assert (data.signals.dt, data.lengths.tolist()) == (dt, [rows] * 12)


def test_short_runs_whose_values_do_not_show_the_pauses():
    for t in (runs(0.1, 30, 600), np.floor(4 * runs(0.1, 45, 600)) / 4):
        assert log(t).signals.dt == 0.1
    with pytest.raises(InputError, match=r"may be runs, 0\.01 s apart, .* Give dt"):
        log(runs(0.01, 30, 60))
    assert log(runs(0.01, 30, 60), dt=0.01).lengths.tolist() == [30] * 12


def test_pauses_that_a_coarse_clock_blurs_are_not_spread_over_the_rows():
    t = runs(0.2, 30, 2)
    with pytest.raises(InputError, match="others are missing between them"):
        log(np.floor(t), y=t)


def test_bursts_over_a_slow_link_are_no_runs():
    sizes = np.random.default_rng(0).integers(2, 12, 40)
    t = np.concatenate(
        [0.1 * sizes[: k + 1].sum() + 0.004 * np.arange(sizes[k]) for k in range(40)]
    )
    data = log(t)
    assert (data.signals.dt, data.lengths.tolist()) == (0.1, [len(t)])


@pytest.mark.parametrize("dt", [0.085, 0.117, 0.143, 0.23, 0.37, 0.84, 0.93, 1.06, 1.09, 1.45])
@pytest.mark.parametrize("resolution", [1, 17])
def test_sixty_rows_stamped_to_the_second(dt, resolution):
    rows = np.arange(60)
    for start in (0, 0.3, 0.7):
        data = log(np.floor(start + dt * rows), y=rows // resolution)
        assert data.signals.dt == pytest.approx(dt, rel=0.02)
        assert_array_equal(data.states.ravel(), rows // resolution)


@pytest.mark.parametrize("dt", [0.96, 1.04])
def test_the_values_tell_two_odd_steps_of_rounding_from_skipped_or_copied_rows(dt):
    t = np.floor(0.5 + dt * np.arange(60))
    assert log(t).signals.dt == pytest.approx(dt, rel=0.01)
    assert log(t, y=t).signals.dt == 1


def test_a_coarse_sensor_that_happens_to_move_with_the_clock_loses_no_row():
    rows = np.arange(60)
    assert log(rows // 3, y=rows // 15).signals.dt == pytest.approx(1 / 3, rel=0.01)


@pytest.mark.parametrize(
    ("t", "y", "cause"),
    [
        (np.arange(60) // 35, np.arange(60), "change too seldom"),
        (np.arange(60) // 23, np.arange(60), "too coarse for so few rows"),
        (np.arange(60) // 3, np.arange(60) // 15, "samples or copies"),
    ],
)
def test_stamps_that_cannot_show_the_sample_time_ask_for_it(t, y, cause):
    with pytest.raises(InputError, match=f"{cause}.* Give dt"):
        log(t, y, u=y)


def test_rows_that_are_skipped_in_a_pattern_are_no_rounding():
    t = np.flatnonzero(np.arange(60) % 5 < 4)
    assert log(t, y=t).signals.dt == 1


def test_rows_that_each_carry_one_state_are_merged():
    t = ROWS.repeat(2)
    frame = pd.DataFrame({"t": t, "a": t * np.tile([NAN, 1], 40), "b": t * np.tile([2, NAN], 40)})
    data = read(frame.assign(u=0), states="a,b", actions="u", time="t")
    assert (data.signals.dt, data.states.tolist()) == (1, np.c_[ROWS, 2 * ROWS].tolist())


def test_bursts_at_no_steady_rate_are_refused():
    with pytest.raises(InputError, match="sample time cannot be told"):
        log(np.r_[np.arange(500) // 5, 100 + np.arange(2000) // 20])


def test_a_longer_step_averages_hum_away():
    t = np.arange(2001) / 1000
    data = log(t, y=3 * t + np.sin(2 * np.pi * 50 * t + 1), dt=0.1)
    assert_allclose(data.states.ravel(), 0.3 * np.arange(21), atol=1e-9)


@pytest.mark.parametrize("last", ["2024-01-01 10:0", "20", "2024-01-01 10:03:00,"])
def test_a_cut_last_line_is_left_out(tmp_path, last):
    rows = "".join(f"2024-01-01 10:0{k}:00,{k},5\n" for k in range(3))
    (tmp_path / "a.csv").write_text(f"t,y,u\n{rows}{last}")
    data = read(tmp_path / "a.csv", states="y", actions="u", time="t")
    assert (data.signals.dt, data.states.ravel().tolist()) == (60, [0, 1, 2])


def test_files_with_their_own_columns_and_rates_are_joined():
    slow, fast = np.arange(10.0), np.arange(-8, 48) / 4
    frames = [
        pd.DataFrame({"t": fast, "u": fast // 2}),
        pd.DataFrame({"t": slow, "y": 3 * slow}),
        pd.DataFrame({"t": [-5, 5, 15], "d": [0, 10, 20]}),
    ]
    data = read(frames, states="y", actions="u", disturbances="d", time="t")
    assert data.signals.dt == 1
    assert_allclose(data.columns, np.c_[3 * slow, slow // 2, slow + 5])
    with pytest.raises(InputError, match="no stretch of time in common"):
        read([frames[0].assign(t=fast + 99), frames[1]], states="y", actions="u", time="t")


@pytest.mark.parametrize("sort_by", ["tag", "t"])
def test_a_long_table_of_values_logged_when_they_change(sort_by):
    wide = pd.DataFrame(
        {"t": NEW_YEAR, "y": np.r_[:15, [15] * 10, 16:31], "u": ROWS // 12, "mode": ROWS // 30}
    )
    long = wide.melt("t", var_name="tag").assign(quality="Good")
    long = long[long.value.diff() != 0].sort_values(sort_by, kind="stable")
    data = read(long, states="y", actions="u", time="t")
    assert (data.signals.dt, data.columns.tolist()) == (900, wide[["y", "u"]].values.tolist())
    kept = read(long, states="y", actions="u", time="t", keep="mode == 0")
    assert_array_equal(kept.columns, data.columns[:30])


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
