"""The test signal keeps its limits and is rich enough to identify a rig."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from modelgrad.data.excitation import excite
from modelgrad.errors import InputError

BOUNDS = {"heater": (0, 100), "fan": (-0.3, 0.1)}


def holds(signal):
    return np.diff(np.flatnonzero(np.diff(signal)))


@pytest.mark.parametrize("seed", range(3))
def test_actions_cover_their_ranges_independently_on_several_time_scales(seed):
    signals = excite(BOUNDS, seed=seed)
    for name, bounds in BOUNDS.items():
        assert (signals[name].min(), signals[name].max()) == pytest.approx(bounds)
        assert np.histogram(signals[name], 4, bounds)[0].min() > 300
        assert holds(signals[name]).min() <= 3 and holds(signals[name]).max() >= 70
    assert abs(np.corrcoef(*signals.values())[0, 1]) < 0.3


def test_a_rate_limit_holds_and_the_range_is_still_reached():
    signals = excite(BOUNDS, rate={"heater": 2})
    assert np.abs(np.diff(signals["heater"])).max() <= 2
    assert np.ptp(signals["heater"]) > 90
    assert_array_equal(signals["fan"], excite(BOUNDS)["fan"])


def test_hold_time_and_seed():
    signals = excite(BOUNDS, rows=500, hold=10, dt=0.1)
    assert list(signals) == ["time", "heater", "fan"]
    assert signals["time"][[0, 3, -1]].tolist() == [0, 0.3, 49.9]
    assert holds(signals["fan"]).min() >= 10
    assert (excite(BOUNDS, seed=1)["fan"] != excite(BOUNDS)["fan"]).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": {}}, "at least one action"),
        ({"bounds": {"u": (1, 0)}}, "bounds of 'u'"),
        ({"bounds": {"u": (0, None)}}, "bounds of 'u'"),
        ({"rows": 1}, "rows must be"),
        ({"rows": 10**9}, "the limit is"),
        ({"hold": (5, 2)}, "hold must be"),
        ({"dt": 0}, "dt must be"),
        ({"rate": {"heatr": 1}}, "Did you mean 'heater'"),
        ({"rate": -1}, "rate of 'heater'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(InputError, match=message):
        excite(**{"bounds": BOUNDS, **options})
