"""Files as people save them give the values of a clean one, or an error that names the cause."""

import json
import math
import struct

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from modelgrad.data.tables import limits
from modelgrad.data.tables.reading import read
from modelgrad.errors import InputError

Y, U = [20.5, -1.25, 1234.5], [0.0, 50.0, 100.0]
CLEAN = "t,y,u\n0,20.5,0\n1,-1.25,50\n2,1234.5,100\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
BODY = CLEAN.removeprefix("t,y,u\n")
SAVED = {
    "clean": CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "spaces": CLEAN.replace(",", " "),
    "aligned": "  t       y    u \n  0    20.5    0 \n\n  1   -1.25   50 \n  2  1234.5  100 \n",
    "aligned, spaces in a name": "Time (s)  y  u\n0  20.5  0\n1 -1.25  50\n2  1234.5  100\n",
    "aligned by tabs": "t\t\ty\t\tu\n" + BODY.replace(",", "\t"),
    "lost power": CLEAN + "\0" * 8,
    "decimal commas": EUROPEAN,
    "decimal commas and spaces": EUROPEAN.replace(";", " "),
    "thousands points": EUROPEAN.replace("1234", "1.234"),
    "thousands spaces": EUROPEAN.replace("1234", "1\u00a0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "title": "Run 7 of the rig\nRate,100\n\n" + CLEAN,
    "channel list": "Channels,y,u\n" + CLEAN,
    "hash": "# " + CLEAN,
    "hash and spaces": "# " + CLEAN.replace(",", " "),
    "hash and tabs": "#\t" + CLEAN.replace(",", "\t"),
    "comments": CLEAN.replace("\n1,", "\n# pump on\n1,"),
    "units": "t,y,u\ns,degC,%\n" + BODY,
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": "t,y,u\n" + BODY.replace("\n", ",\n"),
    "capitals": CLEAN.upper(),
    "totals": CLEAN + "Total,1253.75,150\n",
}


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return tmp_path / "log.csv"

    return save


def assert_clean(data):
    assert_array_equal(data.states, np.c_[Y], strict=True)
    assert_array_equal(data.actions, np.c_[U], strict=True)
    assert data.lengths.tolist() == [3]


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_clean_values(saved, form):
    assert_clean(read(saved(SAVED[form]), states="y", actions="u"))


@pytest.mark.parametrize("form", SAVED)
def test_positions_find_the_same_values(saved, form):
    assert_clean(read(saved(SAVED[form]), states=[1], actions=["2"]))


@pytest.mark.parametrize("form", ["clean", "tabs", "spaces", "decimal commas", "bars"])
def test_a_file_with_no_header_keeps_its_first_row(saved, form):
    data = read(saved(SAVED[form].partition("\n")[2]), states="y=1", actions=2, time="0")
    assert_clean(data)
    assert (data.signals.states, data.signals.actions) == (("y",), ("column2",))
    assert (data.signals.dt, data.notes) == (1.0, ())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["T (°C)", "x (µm/s²)", "Füllhöhe", "ângulo"])
def test_encodings(saved, encoding, name):
    path = saved(CLEAN.replace("y", name), encoding)
    assert_clean(read(path, states=name, actions="u"))
    assert read(path, states=1, actions="u").signals.states == (name,)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("Температура", "cp1251"), ("Уровень", "koi8_r"), ("温度", "cp932"), ("温度", "gbk")],
)
def test_code_pages(saved, name, encoding):
    assert_clean(read(saved(CLEAN.replace("y", name), encoding), states=name, actions="u"))


def test_utf_8_is_taken_however_odd_its_text(saved):
    text = CLEAN.replace("y", "T (°C)").replace("\n", ",🔥⚙🙂\n")
    assert_clean(read(saved(text), states="T (°C)", actions="u"))


def test_row_names_and_a_header_of_digits(saved):
    named = '"y","u"\n' + "".join(f'"{k + 1}",{Y[k]},{U[k]}\n' for k in range(3))
    for text in (named, named.replace(",", " "), named.replace('"', ""), named.replace('"3', '"c')):
        assert_clean(read(saved(text), states="y", actions="u"))
    assert_clean(read(saved("x-axis,2,4\nsecond,Volt,Volt\n" + BODY), states="2", actions="4"))


def test_matlab_structs_and_version_7_3(tmp_path):
    channels = np.array([(Y,), (U,)], [("data", object)])
    scipy.io.savemat(tmp_path / "a.mat", {"run": {"out": {"y": Y}, "channels": channels}})
    assert_clean(read(tmp_path / "a.mat", states="run.out.y", actions="run.channels[1].data"))
    with h5py.File(tmp_path / "b.mat", "w", userblock_size=512) as file:
        file["run/y"], file["u"] = [Y], [U]
    with (tmp_path / "b.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    assert_clean(read(tmp_path / "b.mat", states="run.y", actions="u"))


def test_a_matlab_object_beside_the_vectors(tmp_path):
    def element(kind, content):
        return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)

    def matrix(kind, *parts):
        return element(14, element(6, struct.pack("<II", kind, 0)) + b"".join(parts))

    ids = matrix(13, element(5, struct.pack("<ii", 1, 1)), element(1, b""), element(6, bytes(4)))
    scipy.io.savemat(tmp_path / "a.mat", {"y": Y, "u": U})
    with (tmp_path / "a.mat").open("ab") as file:
        file.write(matrix(17, *(element(1, name) for name in (b"out", b"MCOS", b"table")), ids))
    assert_clean(read(tmp_path / "a.mat", states="y", actions="u"))


MODES = pd.DataFrame(
    {
        "y": [0, 1, "stopped", 3, 4, 5],
        "u": 1,
        "mode": [1, None, 0, 1, 1, 1],
        "Loop state": ["auto", "auto", "off", "auto", "auto", "hand"],
    }
)


@pytest.mark.parametrize(
    ("keep", "rows", "lengths"),
    [
        ("mode == 1", [0, 1, 3, 4, 5], [2, 3]),
        ("mode", [0, 1, 3, 4, 5], [2, 3]),
        ("`loop state` == 'auto'", [0, 1, 3, 4], [2, 2]),
        ("(`Loop state` not in ['off', 'hand']) and -1 < index <= 1", [0, 1], [2]),
        ("not index < 4 or mode > 1", [4, 5], [2]),
    ],
)
def test_keep_chooses_rows_and_no_episode_spans_the_others(keep, rows, lengths):
    for time in (None, "index"):
        data = read(MODES, states="y", actions="u", time=time, keep=keep)
        assert data.states.ravel().tolist() == data.row_numbers.tolist() == rows
        assert data.lengths.tolist() == lengths


def test_keep_takes_one_of_several_devices_that_share_a_file():
    frame = pd.DataFrame({"t": np.arange(8) // 2, "id": [1, 2] * 4, "y": range(8), "u": 0})
    data = read(frame, states="y", actions="u", time="t", keep="id == 2")
    assert (data.states.ravel().tolist(), data.lengths.tolist()) == ([1, 3, 5, 7], [4])


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        ("mod == 1", "Did you mean 'mode'"),
        ("mode = 1", "is not a condition"),
        ("mode.abs() == 1", "is not a condition"),
        ("1 == 1", "is not a condition"),
        ("mode == 7", "Kept the 0 of 6 rows"),
    ],
)
def test_a_bad_keep(keep, message):
    with pytest.raises(InputError, match=message):
        read(MODES, states="y", actions="u", keep=keep)


def test_other_formats(tmp_path):
    frame = pd.DataFrame({"y": Y, "u": U})
    frame.to_parquet(tmp_path / "a.parquet")
    np.savez(tmp_path / "a.npz", y=Y, u=U, gain=2.0, other=np.arange(7))
    scipy.io.savemat(tmp_path / "a.mat", {"y": np.c_[Y], "u": U, "gain": 2.0, "by": "me"})
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"notes": [1, 2]}).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Log", startrow=2, startcol=1)
    for source in (frame, *tmp_path.iterdir()):
        assert_clean(read(source, states="y", actions="u"))


def test_matrices_and_sheets_with_no_header(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"log": np.c_[Y, U]})
    pd.DataFrame(np.c_[Y, U]).to_excel(tmp_path / "a.xlsx", header=False, index=False)
    for source in (pd.DataFrame(np.c_[Y, U]), *tmp_path.iterdir()):
        assert_clean(read(source, states=0, actions=1))
    assert_clean(read(tmp_path / "a.mat", states="log[0]", actions="log[1]"))


@pytest.mark.parametrize(
    ("name", "states", "short"),
    [
        ("Temperature (degC)", "T=Temperature (degC)", "T"),
        ("Temperature (degC)", {"T": "temperature  (DEGC)"}, "T"),
        ("=1+1", "=1+1", "=1+1"),
        ("=1+1", "x==1+1", "x"),
        ("k=2", ["k=2"], "k=2"),
        ("level, lower", "level, lower", "level, lower"),
        ("level, lower", "h=level, lower", "h"),
        ("0", "0", "0"),
    ],
)
def test_ways_to_name_a_column(saved, name, states, short):
    data = read(saved(CLEAN.replace("y", f'"{name}"')), states=states, actions="u")
    assert_clean(data)
    assert data.signals.states == (short,)


@pytest.mark.parametrize("time", [0, "0", "", "Unnamed: 0"])
def test_ways_to_name_an_unnamed_column(saved, time):
    assert read(saved(CLEAN.removeprefix("t")), states="y", actions="u", time=time).signals.dt == 1


def test_letter_case_tells_two_columns_apart(saved):
    data = read(saved(CLEAN.replace("y", "T")), states="T,t", actions="u")
    assert data.states.T.tolist() == [Y, [0, 1, 2]]


def test_roles_episodes_and_switches():
    frame = pd.DataFrame(
        {"run": ["a", None, "b", "b"], "y": range(4), "u": ["ON", "off", True, 0], "d": 7, "r": 2}
    )
    data = read(frame, states="y", actions="u", disturbances="d", reward="r", episode="run")
    assert data.actions.ravel().tolist() == [1, 0, 1, 0]
    assert data.disturbances.ravel().tolist() == [7] * 4
    assert (data.lengths.tolist(), data.returns.tolist()) == ([2, 2], [2, 2])
    assert not data.terminated.any()


def test_the_saved_arguments_read_another_log_on_the_same_grid():
    first = pd.DataFrame({"ms": [0, 20, 40], "Level": [0, 1, 2], "u": 1})
    second = pd.DataFrame({"u": 1, "level": range(5), "ms": range(0, 50, 10)})
    signals = read(first, states="h=Level", actions="u", time="ms", time_unit="ms").signals
    data = read(second, **json.loads(json.dumps(signals.reading)))
    assert data.signals == signals
    assert (signals.dt, data.states.ravel().tolist()) == (0.02, [0, 2, 4])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("y", "level"), {"states": "levl"}, "no column 'levl'. Did you mean 'level'"),
        (SAVED["units"], {"states": None}, "--states and --actions.*'t', 'y', 'u'"),
        (BODY, {}, "no header, so give positions, from 0 to 2"),
        (CLEAN, {"states": 3}, "no column at position 3"),
        (CLEAN, {"states": "u"}, "'u' is given twice"),
        (CLEAN, {"states": 1.5}, "states takes column names"),
        (CLEAN.replace("t", "y"), {}, "several columns named 'y'"),
        ("Title\n\n" + CLEAN.replace("-1.25", "oops"), {}, "row 5, column 'y': 'oops' is not"),
        ("y;u\n1,234;1\n2,500;2\n", {}, "row 2, column 'y': '1,234' is ambiguous"),
        ("y;u\n1,5;1\n2.5;2\n", {}, "row 2, column 'y': '1,5' is ambiguous"),
        ("y,u\n1,2\n1,5,2\n3,4\n", {}, "row 3: there are more cells"),
        ("y,u\n" + "1,2\n" * 600 + "1,2,3,4,5\n", {}, "row 602: there are more cells"),
        ("y u t\n1 2 0\n  2 1\n1 2 2\n", {}, "row 3: there are fewer cells"),
        ("y,u\n1,\n2,\n", {}, "column 'u' has no values"),
        ("y,u\n20 C,5%\n21 C,6%\n", {}, "row 2, column 'y': '20 C' is not a number"),
        ("y;u\n1.000;1\n2.500;2\n", {}, "row 2, column 'y': '1.000' is ambiguous"),
        ("t y u\n[ 0 1 2;\n  1 1 2;\n  2 1 2]\n", {}, "inside brackets.*DataFrame"),
        ('"y,u"\n"1,2"\n"3,4"\n', {}, "each row is one quoted cell.*DataFrame"),
        ("y=1 u=2\ny=3 u=4\n", {}, "name=value pairs.*DataFrame"),
        ("10:00:01 -> y:1,u:2\n" * 3, {}, "name:value pairs.*DataFrame"),
        ("TDSm\x0e\0\0\0\x01\x02", {}, "not text.*DataFrame"),
        ("y,u\n", {}, "too few rows"),
        ("y,u\n1,2\n", {}, "too few rows"),
        ("", {}, "no rows of numbers"),
        (CLEAN, {"dt": -1}, "dt must be"),
        (CLEAN, {"time_unit": "sec"}, "Did you mean 's'"),
        (CLEAN, {"time": "t", "dt": 1e-9}, "rows, and the limit is"),
        (CLEAN, {"time": "t", "dt": 1e9}, "too few rows"),
        (",".join("1" * 5000), {}, "5,000 columns, and the limit is"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_names_its_cause(saved, text, options, message):
    with pytest.raises(InputError, match=message):
        read(saved(text), **{"states": "y", "actions": "u", **options})


def test_another_column_settles_what_a_comma_means(saved):
    assert read(saved("y;u\n1,234;0,5\n2,500;2\n"), states="y", actions="u").states[0] == 1.234
    assert read(saved("y;u\n990;0\n1.000;2\n"), states="y", actions="u").states[1] == 1000
    assert read(saved("y;u\n1,234;0.5\n2,500;2\n"), states="y", actions="u").states[0] == 1234


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.npz", "a.mat", "missing.csv"])
def test_an_unreadable_file_is_named(tmp_path, name):
    if name != "missing.csv":
        (tmp_path / name).write_text(CLEAN)
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        read(tmp_path / name, states="y", actions="u")


def test_a_file_past_the_size_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="bytes, and the limit is 10"):
        read(saved(CLEAN), states="y", actions="u")


finite = st.floats(-1e299, 1e299)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    rows=st.lists(st.tuples(finite, finite), min_size=2, max_size=8),
    style=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", "|."]),
    above=st.sampled_from(["", "# ", "A title\n\n"]),
    line_end=st.sampled_from(["\n", "\r\n"]),
)
def test_any_numbers_come_through_exactly(tmp_path_factory, rows, style, above, line_end):
    separator, mark = style
    lines = [("y", "u"), *(map(repr, row) for row in [*rows, (0.5, 0.5)])]
    text = above + "".join(separator.join(line).replace(".", mark) + line_end for line in lines)
    path = tmp_path_factory.getbasetemp() / "numbers.txt"
    path.write_bytes(text.encode())
    data = read(path, states="y", actions="u")
    assert_array_equal(np.c_[data.states, data.actions][:-1], rows)


CELLS = ["1", "2.5", "3,5", "-4", "", "NaN", "x", "#", '"', "12:30", "1/2/2024", "1e999", "y", "u"]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    rows=st.lists(st.lists(st.sampled_from(CELLS), max_size=4), max_size=6),
    separator=st.sampled_from(",; \t"),
    options=st.sampled_from(
        [{}, {"time": "t"}, {"episode": "t"}, {"states": 0, "actions": 1}, {"angles": "y"}]
    ),
)
def test_any_text_gives_finite_data_or_an_input_error(tmp_path_factory, rows, separator, options):
    path = tmp_path_factory.getbasetemp() / "text.csv"
    path.write_text("\n".join(separator.join(row) for row in [["y", "u", "t"], *rows]))
    try:
        data = read(path, **{"states": "y", "actions": "u", **options})
    except InputError as error:
        assert "text.csv" in str(error) or "angle" in str(error)
    else:
        assert math.isfinite(data.states.sum() + data.actions.sum())
        assert data.lengths.sum() == len(data.states)
