"""Users' rewards under replay, and running without the replay engine."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import Slider

import modelgrad as mg
from modelgrad.compute.capture import Captured, as_python
from modelgrad.controllers.expression import parse

LEAVES = st.sampled_from(["x", "y", "x", "y", "0.5", "2", "pi"])
FORMS = [
    *["({} + {})", "({} - {})", "({} * {})", "({} / (1 + abs({})))", "min({}, {})", "max({}, {})"],
    *["-{}", "({})**2", "abs({})", "sin({})", "cos({})", "tanh({})", "exp(-abs({}))"],
    *["sqrt(1 + abs({}))", "log(1 + abs({}))", "(1 + abs({}))**0.7", "clip({}, -1, {})"],
    *["({} if x < y else {})", "({} if -1 < x <= 0.3 else {})", "((y > 0.1) * {})"],
]
EXPRESSIONS = st.recursive(
    LEAVES, lambda part: st.builds(str.format, st.sampled_from(FORMS), part, part), max_leaves=8
)


def with_slope(formula):
    def function(table):
        table = table.detach().requires_grad_()
        value = formula(table) + 0 * table.sum(0)
        return [value, *torch.autograd.grad((value * table[0].detach()).sum(), table)]

    return function


def assert_replays_as_it_runs(captured, plain):
    generator = torch.Generator().manual_seed(0)
    for shift in (0, 1, -1, 0):
        table = torch.randn(2, 40, generator=generator) + shift
        torch.testing.assert_close(list(captured(table)), plain(table), rtol=2e-3, atol=2e-3)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(EXPRESSIONS)
def test_a_random_expression_replays_as_it_runs(text):
    formula = parse(text, ["x", "y"])
    function = with_slope(lambda table: formula({"x": table[0], "y": table[1]}))
    assert_replays_as_it_runs(Captured(function), function)


def counting():
    calls = itertools.count()
    return lambda t: t[0] * next(calls)


FUNCTIONS = {
    "numpy": lambda: lambda t: t[0] * torch.from_numpy(np.sign(t[1].detach().numpy())),
    "tolist": lambda: lambda t: t[0] * max(t[1].tolist()),
    "branch": lambda: lambda t: t[0] ** 2 if t.mean() > 0.5 else -t[1],
    "float64": lambda: lambda t: t[0].double().square(),
    "no gradient": lambda: lambda t: t[0].detach().floor(),
    "a count": counting,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_users_function_is_run_in_every_replay(name):
    ours, plain = FUNCTIONS[name](), FUNCTIONS[name]()
    captured = Captured(with_slope(lambda table: as_python(ours, 2 * table)))
    assert_replays_as_it_runs(captured, with_slope(lambda table: plain(2 * table).float()))


def test_a_reward_through_numpy_gives_the_controller_that_pytorch_gives():
    def through_numpy(s0):
        s0 -= 0.5
        return -s0.double() * torch.from_numpy(np.sign(s0.detach().numpy()))

    model = mg.fit(mg.collect(Slider(), steps=200), kind="mlp", width=8, updates=300)
    ours, plain = (
        mg.control(model, reward=reward, updates=500).predict([[-0.5], [0.5], [1.2]])[0]
        for reward in (through_numpy, "-abs(s0 - 0.5)")
    )
    assert ours[0] > 0.3 > -0.3 > ours[2]
    np.testing.assert_allclose(ours, plain, atol=0.02)


def test_eager_learns_the_same_without_the_engine(monkeypatch, tmp_path):
    options = {"steps": 50, "width": 8, "horizon": 3}
    replayed = mg.train(Slider(), **options).predict([0.5])[0]
    monkeypatch.setattr("modelgrad.compute.capture.engine", lambda: pytest.fail("It was used."))
    agent = mg.train(Slider(), eager=True, out=tmp_path, **options)
    assert mg.load(tmp_path).predict([0.5])[0] == pytest.approx(replayed, abs=0.02)
    assert mg.evaluate(agent, Slider()).mean_return > -1


@pytest.mark.parametrize(
    "damage",
    [
        "import sys; sys.modules['numba'] = None",
        "import llvmlite.binding as b, numba; b.get_host_cpu_features = lambda: 1 / 0",
        "import torch.utils._pytree as p; del p.tree_map_only",
        "from modelgrad.compute.replay import kernels; kernels.run = lambda *_: None",
    ],
)
def test_a_broken_engine_costs_one_line_in_the_log(damage):
    script = f"""{damage}
import modelgrad as mg
model = mg.fit(mg.collect("modelgrad/PointMass-v0", steps=50), updates=9, kind="mlp")
print(mg.control(model, updates=2).predict([0, 0, 0, 0])[0].shape)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "(2,)\n"
    (line,) = done.stderr.splitlines()
    assert "Running as plain PyTorch" in line
